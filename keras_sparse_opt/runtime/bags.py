"""What differs between frameworks in a pooled look-up: its kinds of ids, and its gradient."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from keras import ops

from keras_sparse_opt.core.gradients import Pooling, Rows
from keras_sparse_opt.core.pooled import length_of
from keras_sparse_opt.core.tensors import Tensor, Variable, compute_dtype
from keras_sparse_opt.rules.formula import Task
from keras_sparse_opt.runtime.row_access import RowAccess

# `Engine.read` on the table, for "sum" and "dot".
Reader: TypeAlias = Callable[[Task, Rows], Tensor]

MISPLACED = (
    "Expected a weight wherever there is an id. Received: ragged or sparse weights whose entries "
    "are in other places. Build both from the same lengths or indices, and keep weights of zero."
)


class Entries(NamedTuple):
    """A ragged or sparse matrix, whose rows are bags.

    Attributes:
        bags: The int32 row of each of `values`.
        size: The number of rows.
        places: Equal for two matrices that have their entries in the same places.
        is_real: Which entries aren't the framework's own padding, if it has any.
    """

    values: Tensor
    bags: Tensor
    size: Tensor
    places: Tensor
    is_real: Tensor | None = None


class Bags:
    """The answers here serve a backend that has neither ragged tensors nor gradients."""

    def __init__(self, rows: RowAccess) -> None:
        self.rows = rows

    def entries(self, tensor: Tensor) -> Entries | None:
        """`None` for a plain tensor."""
        return None

    def if_aligned(self, weights: Entries, ids: Entries) -> Tensor:
        """The weights' values. Unless they are in the ids' places it raises, or else gives NaN."""
        places = weights.places, ids.places
        if places[0].shape != places[1].shape:
            raise ValueError(MISPLACED)
        is_aligned = ops.all(ops.equal(*places))
        if (known := self.known(is_aligned, waits=True)) is not None and not known:
            raise ValueError(MISPLACED)
        return ops.where(is_aligned, weights.values, math.nan)

    def flat(self, tensor: Tensor) -> Tensor:
        return ops.reshape(tensor, (-1,))

    def known(self, tensor: Tensor, waits: bool = False) -> np.ndarray | None:
        """Its value, if that is at hand or waited for, and no trace is being recorded."""
        storage = self.rows.storage
        return storage.awaited(tensor) if waits else storage.host_value(tensor)

    def full_sums(self, table: Variable, ids: Tensor) -> Tensor | None:
        """The bags' sums by a short cut, if there is one and no id in the matrix is left out.

        It is for a backend that runs the layer's Python at every step. The table must not lag.
        """
        return None

    def pool(self, table: Variable, rows: Rows, read: Reader, is_stored: bool) -> Tensor:
        """`read("sum", rows)`, with gradients for the table and for the ids' weights.

        The table's must be right for any optimizer, and `Capture` must find it pooled.

        Args:
            is_stored: `read` gives the table's rows as they are, and catches up nothing.
        """
        return read("sum", rows)

    def plain_sums(self, table: Variable, rows: Rows) -> Tensor:
        """`pool` in ops that any transform of the framework can take. It expands the rows."""
        assert rows.pooling
        access, (size, bags, weights, _) = RowAccess(self.rows.storage), rows.pooling
        matrix, dtype = access.storage.read(table), compute_dtype(table)
        if bags is not None:
            return access.pool(matrix, rows.ids, rows.pooling, dtype)
        # Keras's scatter works in place on torch, which a `vmap` refuses.
        singly = Pooling(ops.shape(rows.ids)[0], None, weights, is_single=True)
        each = access.pool(matrix, rows.ids, singly, dtype)
        return ops.sum(ops.reshape(each, (size, length_of(rows.ids, size), table.shape[1])), axis=1)
