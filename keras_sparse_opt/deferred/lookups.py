"""Sees `keras.ops.take` on an attached table, whichever layer calls it."""

from collections.abc import Callable
from typing import Any

from keras import ops

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of
from keras_sparse_opt.deferred.table import deferred_table_of
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.patches import CopiedPlain, Patches


class _Attached(CopiedPlain):
    """Marks a table. `take` treats any other operand as it always does."""


def watch_look_ups(table: Variable, patches: Patches) -> None:
    module = keras_internals.numpy_ops
    patches.share(module, "take", lambda shared: shared.wrap(module, "take", _take))
    patches.extend(table, _Attached)


def _take(take: Callable[..., Tensor], x: Any, indices: Any, axis: int | None = None) -> Tensor:
    if isinstance(x, _Attached):
        return current_backend().control.uncompiled(_look_up, take, x, indices, axis)
    return take(x, indices, axis=axis)


def _look_up(take: Callable[..., Tensor], table: Variable, ids: Any, axis: int | None) -> Tensor:
    """The rows are cast to a mixed policy's dtype and moved to Keras's device, not the table."""
    rank, dtype, storage = len(table.shape), table.dtype, current_backend().storage
    if axis not in (0, -rank) and (axis, rank) != (None, 1):
        return take(table, ids, axis=axis)
    deferred = deferred_table_of(table)
    if deferred and dtype == dtype_of(table) and (rows := deferred.by_short_cut(ids)) is not None:
        return rows

    def rows_at(ids: Any) -> Tensor:
        ids = ids if ops.is_tensor(ids) else ops.convert_to_tensor(ids)
        if dtype_of(ids) in ("int8", "int16", "uint8", "uint16"):
            ids = ops.cast(ids, "int32")
        if deferred and dtype_of(ids) in ("int32", "int64") and deferred.can_look_up(ids):
            rows = deferred.look_up(ids)
        elif deferred or (rows := current_backend().steps.stored_rows(table, ids)) is None:
            rows = take(table, ids, axis=0)
        return rows if dtype_of(table) == dtype else ops.cast(rows, dtype)

    with keras_internals.no_autocast():
        return storage.call_on_device_of(table, rows_at, ids)
