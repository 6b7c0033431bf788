"""Each framework's share of a pooled look-up: its kinds of ids, and its gradient."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from keras import ops

from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.pooled import run_sums
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.engine import ReadKind
from keras_sparse_opt.runtime.row_access import RowAccess, are_inside

# `Engine.read` on the table, for "sum" and "dot".
Reader: TypeAlias = Callable[[ReadKind, Rows], Tensor]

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


class Alarm:
    """A warning that a layer gives once, at the first step in which a tensor shows its cause.

    Attributes:
        is_due: Takes that tensor, or its value on the host.
        is_checked: It has been looked at on the host.
    """

    def __init__(self, message: str, is_due: Callable[[Tensor], Tensor]) -> None:
        self.message, self.is_due = message, is_due
        self.is_checked = self._has_warned = False

    def warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(self.message, stacklevel=2)


class Bags:
    """Pools bags. These defaults serve a backend that has neither ragged tensors nor gradients."""

    def __init__(self, rows: RowAccess) -> None:
        self.rows = rows

    def entries(self, tensor: Tensor) -> Entries | None:
        """Takes a ragged or sparse matrix apart. Returns `None` for a plain tensor."""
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
        """Returns a tensor's value, if it is at hand or waited for, and no trace is running."""
        storage = self.rows.storage
        return storage.awaited(tensor) if waits else storage.host_value(tensor)

    def shifted(
        self, ids: Tensor, first: Tensor, sizes: tuple[int, ...], checked: Callable[[], Tensor]
    ) -> Tensor:
        """`ids + first` if each feature's are seen to be below its size, and else `checked()`.

        The ids have the shape `(batch, features, bag)`.
        """
        if (known := self.known(ids)) is None:
            return checked()
        unsigned = known.view(f"u{known.itemsize}")
        fit = are_inside(known, min(sizes)) or (unsigned.max((0, 2)) < sizes).all()
        return ids + first if fit else checked()

    def after_check(self, value: Tensor, tensor: Tensor, alarm: Alarm) -> Tensor:
        """`value`, once the alarm has seen the tensor. It waits for a device just once."""
        if (known := self.known(tensor, waits=not alarm.is_checked)) is not None:
            alarm.is_checked = True
            if alarm.is_due(known):
                alarm.warn()
        return value

    def on_gradient(self, value: Tensor, callback: Callable[[], None]) -> Tensor:
        """Returns `value`, and calls back whenever a gradient is taken through it."""
        return value

    def needs_plain_ops(self) -> bool:
        """Whether the running code may be for an export, which takes none of our kernels."""
        return False

    def full_sums(self, table: Variable, ids: Tensor) -> Tensor | None:
        """The bags' sums by a short cut, if there is one and no id in the matrix is left out.

        It is for a backend that runs the layer's Python at every step. No step may be pending.
        """
        return None

    def pool(
        self, table: Variable, rows: Rows, read: Reader, others: Sequence[Variable] = ()
    ) -> Tensor:
        """`read("sum", rows)`, with gradients for the table and for the ids' weights.

        The table's must be right for any optimizer, and `Capture` must find it pooled.

        Args:
            others: The variables that `read` uses beside the table, if it catches rows up.
        """
        return read("sum", rows)

    def plain_sums(self, matrix: Tensor, rows: Rows, dtype: str) -> Tensor:
        """`pool` in ops that any transform or export can take. It expands the rows."""
        assert rows.pooling
        size, bags, weights, _ = rows.pooling
        ids = ops.clip(rows.ids, 0, matrix.shape[0] - 1)
        each = ops.cast(ops.take(matrix, ops.cast(ids, "int32"), axis=0), dtype)
        each = each if weights is None else each * weights[:, None]
        each = ops.where(ops.equal(ids, rows.ids)[:, None], each, 0.0)
        if bags is not None:
            return self.rows.sum_into(each, bags, size)
        return run_sums(each, size)
