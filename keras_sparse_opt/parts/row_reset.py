"""Resets some rows' state under any optimizer. It checks everything before it writes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_sparse_opt.core import keras_internals, per_table, stock
from keras_sparse_opt.core.tensors import Variable, path_of
from keras_sparse_opt.deferred import deferred_table_of
from keras_sparse_opt.parts.stepper import Stepper
from keras_sparse_opt.rules.formula import AVERAGE
from keras_sparse_opt.state.rows import RowArrays, padded
from keras_sparse_opt.state.table import TableState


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
    with deferred.writing(ids) if deferred else contextlib.nullcontext():
        yield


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
