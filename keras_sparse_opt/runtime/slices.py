"""Passes over a whole table a slice at a time, so that its temporaries stay small."""

import math
from collections.abc import Callable, Sequence

from keras import ops

from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import ITEM_BYTES, Tensor, Variable, dtype_of, size_of
from keras_sparse_opt.runtime.backend import Backend

_SHARE = 0.04  # of the table's bytes, for the temporaries of one slice
_LEAST_BYTES = 2**20  # smaller slices would spend their time in Python


def slice_at(start: Tensor, count: int, size: int) -> Rows:
    """`count` rows from `start` on, wrapping round at the table's end. It has no values."""
    ids = ops.arange(count, dtype="int32") + (start - size)  # a sum might overflow int32
    return Rows(ids % size, ops.zeros((0,)), distinct=True, inside=True)


def for_each_slice(
    backend: Backend,
    function: Callable[[Rows], None],
    table: Variable,
    written: Sequence[Variable],
    bytes_per_row: int,
) -> None:
    """Calls a function on slices that cover the table. The last may take some rows again.

    Args:
        written: The variables that the function writes.
        bytes_per_row: What the function allocates for each row of its slice.
    """
    size = table.shape[0]
    allowed = max(_SHARE * size_of(table) * ITEM_BYTES[dtype_of(table)], _LEAST_BYTES)
    slices = math.ceil(size / max(allowed // bytes_per_row, 2))  # XLA copies for a lone id
    count = math.ceil(size / slices)

    def run(index: Tensor) -> None:
        with backend.storage.on_device_of(table):
            function(slice_at(index * count, count, size))

    backend.control.repeat(slices, run, written)
