"""`frozen_rows`: tells which ids are frozen, at the cost of the ids, and keeps those rows still."""

import dataclasses

import numpy as np
from keras import ops

from keras_sparse_opt.core.gradients import Gradient, Rows
from keras_sparse_opt.core.shards import Shard, is_local, shard_of, whole_shape
from keras_sparse_opt.core.tensors import Tensor, Variable, as_column, dtype_of, path_of
from keras_sparse_opt.runtime.interface import Storage


@dataclasses.dataclass(frozen=True)
class Frozen:
    """The frozen ones among a table's `size` rows.

    Attributes:
        rows: Their ids, rising. There is at least one.
        shard: If the table is one, the methods go by places in it.
        bits: Unless the ids are evenly spaced, one bit for each row from the first to the last.
    """

    rows: range | tuple[int, ...]
    size: int
    shard: Shard | None
    bits: Tensor | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, storage: Storage, table: Variable, rows: range | tuple[int, ...]) -> "Frozen":
        size, first, last = whole_shape(table)[0], rows[0], rows[-1]
        if last >= size:
            raise ValueError(
                f"`frozen_rows` must be in [0, {size}) for '{path_of(table)}', as it has {size} "
                f"rows. Received: row {last}. Give each table its own rows in a dict."
            )
        size, shard = table.shape[0], shard_of(table) if is_local(table) else None
        if isinstance(rows, range):
            return cls(rows, size, shard)
        spaced = range(first, last + 1, rows[1] - first if len(rows) > 1 else 1)
        if len(spaced) == len(rows) and tuple(spaced) == rows:
            return cls(spaced, size, shard)
        flags = np.zeros((last - first) // 32 * 32 + 32, bool)
        flags[np.array(rows) - first] = True
        words = np.packbits(flags, bitorder="little").view("<i4").astype("int32")
        with storage.on_device_of(table):
            return cls(rows, size, shard, storage.constant(words))

    def holds(self, ids: Tensor) -> Tensor:
        ids = self.shard.rows(ids) if self.shard else ids
        offsets, span = ids - self.rows[0], self.rows[-1] - self.rows[0]
        within = (offsets >= 0) & (offsets <= span)
        if isinstance(self.rows, range):
            return within & ops.equal(offsets % self.rows.step, 0) if self.rows.step > 1 else within
        offsets = ops.cast(ops.clip(offsets, 0, span), "int32")
        words = ops.take(self.bits, offsets // 32, axis=0)
        return within & ops.equal(ops.right_shift(words, offsets % 32) & 1, 1)

    def mask(self) -> Tensor:
        return self.holds(ops.arange(self.size, dtype="int32"))

    def keep(self, before: Tensor, after: Tensor) -> Tensor:
        """`after`, with the frozen rows of `before`."""
        return ops.where(as_column(self.mask(), len(after.shape)), before, after)

    def left_out_of(self, gradient: Gradient) -> Gradient:
        """The gradient of the other rows. These take no step, and add nothing to its norm."""
        if isinstance(gradient, Rows):  # every engine drops an id outside the table
            ids = gradient.ids
            ids = ids + ops.cast(self.holds(ids), dtype_of(ids)) * (self.size - ids)
            return Rows(ids, gradient.values, cause=gradient.cause, pooling=gradient.pooling)
        others = ~self.mask()
        values = ops.where(as_column(others, len(gradient.values.shape)), gradient.values, 0.0)
        mask = others if gradient.mask is None else gradient.mask & others
        return dataclasses.replace(gradient, values=values, mask=mask)
