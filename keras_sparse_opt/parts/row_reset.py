"""Resets some rows' state under any optimizer. It checks everything before it writes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_sparse_opt.core import interrupts, keras_internals, per_table, stock
from keras_sparse_opt.core.tensors import Variable, path_of
from keras_sparse_opt.deferred import deferred_table_of
from keras_sparse_opt.parts.stepper import Stepper
from keras_sparse_opt.rules.formula import AVERAGE
from keras_sparse_opt.runtime import backend
from keras_sparse_opt.state.rows import RowArrays, padded
from keras_sparse_opt.state.table import TableState, live_states


def reset_rows(stepper: Stepper, table: Variable, ids: Any) -> None:
    """`Optimizer.reset_rows`."""
    if not (hasattr(table, "assign") and len(table.shape)):
        raise ValueError(
            f"`table` must be a variable that has rows. Received: {table!r}. For a layer, pass "
            "`layer.embeddings`."
        )
    keras_internals.check_known(stepper.optimizer, [table])
    stepper.arguments.require_state("`reset_rows`")
    size, ids = table.shape[0], np.unique(per_table.id_vector("ids", ids, 0, any_shape=True))
    if ids.max(initial=-1) >= size:
        raise ValueError(
            f"`ids` must be in [0, {size}), as '{path_of(table)}' has {size} rows. Received: id "
            f"{ids.max()}. Nothing was written."
        )
    if (state := stepper.state_for(table)) is not None and ids.size:
        check_resettable(state)
        with rows_caught_up(state.variable, own := padded(ids, size)):
            state.reset_rows(own)


@contextlib.contextmanager
def rows_caught_up(table: Variable, ids: np.ndarray) -> Iterator[None]:
    """A scope in which those rows and their state may be written, at no cost for the others."""
    deferred = deferred_table_of(table)
    with interrupts.held_back(), deferred.writing(ids) if deferred else contextlib.nullcontext():
        yield


def follow_keys(table: Variable, freed: np.ndarray, passed_on: np.ndarray) -> None:
    """Resets the state of the rows that an assignment of a table's keys takes from their owners.

    Args:
        freed: The rows that will have no key.
        passed_on: Those that will have another. State that has just been restored is theirs.
    """
    own = backend.current()
    states: list[RowArrays] = [state for state in live_states if state.variable is table]
    # A stock optimizer can be found only by way of the model whose weights are being set.
    callers = {id(each): each for each in keras_internals.callers("self")}.values()
    for model in (each for each in callers if isinstance(each, keras.Model) and each.compiled):
        for leaf in stock.leaves_of(model.optimizer) if model.optimizer else ():
            is_trained = leaf.built and stock.trained_by(leaf, [table])
            if is_trained and stock.initial_values(leaf, [""]):
                states.append(RowArrays(own, leaf, table, stock.stock_state(leaf, table)))
    for state in states:
        if not own.storage.is_current(step := keras_internals.step_variable(state.optimizer)):
            continue
        is_stale = isinstance(state, TableState) and state.restored_at != int(step.numpy())
        if (rows := np.union1d(freed, passed_on) if is_stale else freed).size:
            with rows_caught_up(table, ids := padded(rows, table.shape[0])):
                state.reset_rows(ids)


def check_resettable(state: RowArrays) -> None:
    if not isinstance(state, TableState):
        stock.check_state_is_named(state.optimizer)
    known, rows = {*state.initial_values, AVERAGE}, state.variable.shape[:1]
    if unknown := [r for r, a in state.arrays.items() if r not in known or a.shape[:1] != rows]:
        raise ValueError(
            f"Expected state for each row of '{path_of(state.variable)}', whose first value is "
            f"known. Received: {unknown} of `{type(state.optimizer).__name__}`. Nothing was "
            "written. Train the table with an optimizer from keras_sparse_opt."
        )
