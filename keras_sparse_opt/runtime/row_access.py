"""Merging, reading and writing rows in `keras.ops`: the portable path, and the reference."""

from collections.abc import Iterable, Sequence

import numpy as np
from keras import ops

from keras_sparse_opt.core import pooled
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Pooling, Rows
from keras_sparse_opt.core.tensors import Tensor, Variable, as_column, dtype_of
from keras_sparse_opt.runtime.interface import Storage


class RowAccess:
    """The row primitives. All of them drop ids outside the table, and keep shapes static."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def needs_static_shapes(self) -> bool:
        """Whether a tensor's size can't depend on another's values, as under XLA."""
        return False

    def merge(self, rows: Rows, size: int) -> Rows:
        """Sums repeated ids, and pads the result with the id `size`."""
        rows = pooled.unpooled(rows)
        if rows.ids.shape[0] == 0:
            return Rows(rows.ids, rows.values, distinct=True, inside=True)
        count = ops.shape(rows.ids)[0]
        ids = ops.where(is_inside(rows.ids, size), rows.ids, size)
        order = ops.argsort(ids)
        ids = ops.take(ids, order, axis=0)
        positions = ops.arange(count, dtype="int32")
        first = ops.logical_or(positions == 0, ids != ops.roll(ids, 1, axis=0))
        segments = ops.cumsum(ops.cast(first, "int32")) - 1
        sums = self.sum_into(ops.take(rows.values, order, axis=0), segments, count)
        sums = ops.take(sums, segments, axis=0)
        keep = ops.logical_and(first, ids < size)
        sums = ops.where(as_column(keep, len(sums.shape)), sums, ops.zeros_like(sums))
        return Rows(ops.where(keep, ids, size), sums, distinct=True)

    def sum_into(self, values: Tensor, ids: Tensor, size: int) -> Tensor:
        """`size` rows of zeros, plus each row of `values` at its id."""
        inside = is_inside(ids, size)
        values = ops.where(as_column(inside, len(values.shape)), values, ops.zeros_like(values))
        return ops.scatter(ops.where(inside, ids, 0)[:, None], values, (size, *values.shape[1:]))

    def pool(self, matrix: Tensor, ids: Tensor, pooling: Pooling, dtype: str) -> Tensor:
        """Returns each bag's weighted sum of the matrix's rows at its ids."""
        size = ops.shape(matrix)[0]
        rows = ops.cast(ops.take(matrix, ops.clip(ids, 0, size - 1), axis=0), dtype)
        rows = rows if pooling.weights is None else rows * pooling.weights[:, None]
        if pooling.is_single:
            return ops.where(is_inside(ids, size)[:, None], rows, 0.0)
        bags = ops.where(is_inside(ids, size), pooled.bags_of(ids, pooling), -1)
        return self.sum_into(rows, bags, pooling.size)

    def sum_rows(self, rows: Rows, places: Tensor, size: int) -> Tensor:
        """`sum_into` for the gradient of each id, pooled or not."""
        if (pooling := rows.pooling) is None:
            return self.sum_into(rows.values, places, size)
        # This is pooling the other way round: each place sums up some of the bags' gradients.
        inside = is_inside(places, size)
        bags = ops.where(inside, pooled.bags_of(rows.ids, pooling), -1)
        by_place = Pooling(size, ops.cast(ops.where(inside, places, 0), "int32"), pooling.weights)
        return self.pool(rows.values, bags, by_place, dtype_of(rows.values))

    def gather(self, variable: Variable, rows: Rows) -> Tensor:
        """The rows at the ids. What it gives for an id outside the table is arbitrary."""
        ids = ops.clip(rows.ids, 0, variable.shape[0] - 1)
        return ops.take(self.storage.read(variable), ids, axis=0)

    def scatter(self, variable: Variable, rows: Rows, values: Tensor) -> None:
        """Writes `values` at the ids. Repeats of an id must carry the same values."""
        table = self.storage.read(variable)
        ids, values = _redirect_outside_ids(table, rows, values)
        self.storage.write(variable, ops.scatter_update(table, ids[:, None], values))

    def detour(self, variables: Iterable[Variable]) -> Cause | None:
        """Why `scatter` would send one of these through the host, if it would."""
        return None

    def after(self, value: Tensor, others: Sequence[Tensor]) -> Tensor:
        """Returns the value, which a compiler that orders by data flow computes after `others`."""
        return value

    def take(self, tensor: Tensor, ids: Tensor) -> Tensor:
        """The rows of a tensor of any rank and dtype, at ids inside it."""
        return ops.take(tensor, ids, axis=0)

    def top_k(self, matrix: Tensor, k: int, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns each row's `k` highest values, falling, and their columns or `ids`."""
        values, places = ops.top_k(matrix, k)
        return values, places if ids is None else ops.take_along_axis(ids, places, axis=1)

    def sampled_losses(
        self, hidden: Tensor, rows: Tensor, offsets: Tensor, left_out: Tensor | None
    ) -> Tensor | None:
        """Returns a sampled softmax's losses by a short cut, if there is one.

        Args:
            rows, offsets: Those of each hidden vector's label, and then those of the negatives.
            left_out: For each vector and negative, whether that doesn't count.
        """
        return None

    def divided(self, ids: Tensor, divisor: Tensor | int) -> tuple[Tensor, Tensor]:
        """`divmod` of integers that aren't negative."""
        return ids // divisor, ids % divisor

    def densify(self, rows: Rows, variable: Variable) -> Tensor:
        return self.sum_rows(rows, rows.ids, variable.shape[0])

    def named(self, rows: Rows, variable: Variable) -> Tensor:
        """Returns whether each of the variable's rows is among the ids."""
        return self.sum_into(ops.ones_like(rows.ids, "float32"), rows.ids, variable.shape[0]) > 0


def are_inside(ids: np.ndarray, size: int) -> bool:
    """Whether all are, in one pass: read as unsigned, a negative id is huge."""
    unsigned = ids.view(f"u{ids.itemsize}")
    return not ids.size or unsigned.item(unsigned.argmax()) < size  # `max` is slower to start


def is_inside(ids: Tensor, size: int) -> Tensor:
    return (ids >= 0) & (ids < size)


def _redirect_outside_ids(table: Tensor, rows: Rows, values: Tensor) -> tuple[Tensor, Tensor]:
    """Makes a write safe for a scatter that can't drop ids, without knowing their values.

    Each write outside the table becomes a repeat of one inside it. If there is none inside, it
    rewrites row 0 with its own contents.
    """
    if rows.inside or rows.ids.shape[0] == 0:
        return rows.ids, values
    rank = len(values.shape)
    inside = is_inside(rows.ids, table.shape[0])
    # One extra entry, taken only when no id is inside, and present even when there are no ids.
    choice = ops.argmax(ops.pad(ops.cast(inside, "int32"), [(0, 1)], constant_values=1))
    choice = ops.reshape(choice, (1,))
    spare_id = ops.take(ops.pad(rows.ids, [(0, 1)]), choice, axis=0)
    spare_row = ops.take(ops.concatenate([values, table[:1]]), choice, axis=0)
    return (
        ops.where(inside, rows.ids, spare_id),
        ops.where(as_column(inside, rank), values, spare_row),
    )
