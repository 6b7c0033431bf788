"""Pooled rows, which hold one row of values for each bag of ids, and their plain form."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from keras_sparse_opt.core.gradients import Pooling, Rows
from keras_sparse_opt.core.tensors import Tensor, dtype_of

# Up to this many elements, one row for each id is quicker to handle than the pooled form.
SMALL_BATCH = 2**16


def positions(ids: Tensor) -> Tensor:
    return ops.arange(ops.shape(ids)[0], dtype="int32")


def length_of(ids: Tensor, size: Tensor) -> Tensor:
    """Returns the length of each of `size` equal runs."""
    return ops.shape(ids)[0] // (
        ops.maximum(size, 1) if ops.is_tensor(size) else size + (size == 0)
    )


def run_sums(values: Tensor, size: Tensor) -> Tensor:
    """The sum of each of `size` equal runs of rows."""
    length = length_of(values, size)
    is_fixed = isinstance(length, int) and length > 0  # ONNX can't always name the other size
    return ops.sum(ops.reshape(values, (-1 if is_fixed else size, length, *values.shape[1:])), 1)


def bags_of(ids: Tensor, pooling: Pooling) -> Tensor:
    if pooling.bags is not None:
        return pooling.bags
    bags, length = ops.arange(pooling.size, dtype="int32"), length_of(ids, pooling.size)
    return ops.reshape(ops.broadcast_to(bags[:, None], (pooling.size, length)), ops.shape(ids))


def expanded(ids: Tensor, values: Tensor, pooling: Pooling) -> Tensor:
    """Returns pooled values as one row for each id."""
    values = ops.take(values, bags_of(ids, pooling), axis=0)
    return values if pooling.weights is None else values * pooling.weights[:, None]


def unpooled(rows: Rows) -> Rows:
    if rows.pooling is None:
        return rows
    values = expanded(rows.ids, rows.values, rows.pooling)
    return dataclasses.replace(rows, values=values, pooling=None)


class Spread(NamedTuple):
    """The gradient of a look-up's result, where that is a smaller tensor which has been broadcast.

    Attributes:
        values: The smaller tensor's rows.
        bags, weights: As in `Pooling`, but shaped like the look-up's ids.
    """

    values: Tensor
    bags: Tensor
    weights: Tensor | None = None

    @classmethod
    def of(cls, source: Tensor, shape: Sequence[Tensor]) -> "Spread":
        """`source`, broadcast to a shape of its own rank."""
        leading = tuple(ops.shape(source)[:-1])
        values = ops.reshape(ops.broadcast_to(source, (*leading, shape[-1])), (-1, shape[-1]))
        return cls(values, ops.broadcast_to(ops.reshape(positions(values), leading), shape[:-1]))

    def weighted(self, factors: Tensor) -> "Spread":
        factors = ops.broadcast_to(factors, ops.shape(self.bags))
        return self._replace(weights=factors if self.weights is None else self.weights * factors)

    def masked(self, mask: Tensor) -> "Spread":
        """Moves the masked ids to a bag of zeros, where they still count as looked up."""
        bags = ops.where(mask, self.bags, ops.cast(ops.shape(self.values)[0], "int32"))
        weights = None if self.weights is None else ops.where(mask, self.weights, 0.0)
        return Spread(ops.pad(self.values, [(0, 1), (0, 0)]), bags, weights)

    def at(self, ids: Tensor, dtype: str) -> Rows:
        bags, weights = ops.reshape(self.bags, (-1,)), self.weights
        weights = None if weights is None else ops.cast(ops.reshape(weights, (-1,)), dtype)
        pooling = Pooling(ops.shape(self.values)[0], bags, weights)
        return Rows(ops.reshape(ids, (-1,)), ops.cast(self.values, dtype), pooling=pooling)


def joined(parts: Sequence[Rows]) -> Rows:
    """The sum of several gradients of one table. It is pooled if any of them is."""
    if len(parts) == 1:
        return parts[0]
    dtype = max(dtype_of(part.ids) for part in parts)
    ids = ops.concatenate([ops.cast(part.ids, dtype) for part in parts])
    values = ops.concatenate([part.values for part in parts])
    if all(part.pooling is None for part in parts):
        return Rows(ids, values)
    sizes = [ops.shape(part.values)[0] for part in parts]
    *starts, size = itertools.accumulate(sizes, initial=0)
    pairs = [(part.ids, part.pooling or Pooling(n)) for part, n in zip(parts, sizes, strict=True)]
    bags = ops.concatenate([bags_of(*p) + start for p, start in zip(pairs, starts, strict=True)])
    return Rows(ids, values, pooling=Pooling(size, bags, joined_weights(pairs, dtype_of(values))))


def joined_weights(pairs: Sequence[tuple[Tensor, Pooling]], dtype: str) -> Tensor | None:
    """Returns the weights of several lists of ids in one vector, or `None` if none has any."""
    if all(pooling.weights is None for _, pooling in pairs):
        return None
    parts = [ops.ones_like(ids, dtype) if p.weights is None else p.weights for ids, p in pairs]
    return ops.concatenate(parts)
