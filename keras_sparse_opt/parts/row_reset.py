"""`Optimizer.reset_rows`: checks everything, and then writes."""

from typing import Any

import numpy as np

from keras_sparse_opt.core import keras_internals, per_table, stock
from keras_sparse_opt.core.tensors import Variable, path_of
from keras_sparse_opt.deferred import deferred_table_of
from keras_sparse_opt.parts.stepper import Stepper
from keras_sparse_opt.rules.formula import AVERAGE
from keras_sparse_opt.state.rows import RowArrays
from keras_sparse_opt.state.table import TableState


def reset_rows(stepper: Stepper, table: Variable, ids: Any) -> None:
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
    if (state := stepper.state_for(table)) is None or not ids.size:
        return
    _check_resettable(state)
    # JAX compiles for each count of ids, so there are few counts. It would copy for a lone id.
    padded = np.pad(ids, (0, 2 ** len(ids).bit_length() - len(ids)), constant_values=size)
    deferred = deferred_table_of(state.variable)
    (deferred if deferred and deferred.state is state else state).reset_rows(padded.astype("int32"))


def _check_resettable(state: RowArrays) -> None:
    if not isinstance(state, TableState):
        stock.check_state_is_named(state.optimizer)
    known, rows = {*state.initial_values, AVERAGE}, state.variable.shape[:1]
    if unknown := [r for r, a in state.arrays.items() if r not in known or a.shape[:1] != rows]:
        raise ValueError(
            f"Expected state for each row of '{path_of(state.variable)}', whose first value is "
            f"known. Received: {unknown} of `{type(state.optimizer).__name__}`. Nothing was "
            "written. Train the table with an optimizer from keras_sparse_opt."
        )
