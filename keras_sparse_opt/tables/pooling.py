"""Pooling: turns bags that are padded, ragged or sparse into one vector each."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.core import pooled
from keras_sparse_opt.core.gradients import Pooling, Rows
from keras_sparse_opt.core.tensors import Tensor, compute_dtype, dtype_of
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.bags import Alarm
from keras_sparse_opt.runtime.row_access import are_inside, is_inside
from keras_sparse_opt.tables.table import Table


@dataclasses.dataclass(frozen=True)
class Pooler:
    """Gives one vector for each bag of a table's rows.

    Attributes:
        combiner: As for `EmbeddingBag`. `None` sums, for bags of one row.
        skips_zero: Row 0 is padding.
        lost_ids: The alarm for a training batch that has no row in the table, if one is wanted.
    """

    combiner: str | None
    skips_zero: bool
    lost_ids: Alarm | None

    def padded(self, table: Table, rows: Tensor, weights: Tensor | None, training: Any) -> Tensor:
        """Pools the last axis."""
        is_plain = weights is None and not self.skips_zero
        if not is_plain or (sums := table.full_sums(rows)) is None:
            return table.beside(self._padded, table, rows, weights, training)
        return current_backend().storage.tensor(
            self._divided_evenly(sums, rows.shape[1]), table.layer.compute_dtype
        )

    def _padded(self, table: Table, ids: Tensor, weights: Tensor | None, training: Any) -> Tensor:
        rows, shape = flattened(ids, weights, compute_dtype(table.variable))
        sums = self._pooled(table, rows, training)
        return sums if shape is None else ops.reshape(sums, (*shape, table.layer.output_dim))

    def joined(self, table: Table, parts: Sequence[Rows], training: Any) -> Tensor:
        """Pools each feature's bags in one look-up. An example's vectors come one after another."""
        if not parts[1:]:
            return self._pooled(table, parts[0], training)
        if current_backend().bags.needs_plain_ops():  # some converters can't number the bags
            return ops.stack([self._pooled(table, rows, training) for rows in parts], axis=1)
        pairs = [(rows.ids, rows.pooling) for rows in parts if rows.pooling]
        check_batches([pooling.size for _, pooling in pairs])
        bags = [pooled.bags_of(*pair) * len(pairs) + place for place, pair in enumerate(pairs)]
        weights = pooled.joined_weights(pairs, compute_dtype(table.variable))
        pooling = Pooling(pairs[0][1].size * len(pairs), ops.concatenate(bags), weights)
        rows = Rows(ops.concatenate([ids for ids, _ in pairs]), None, pooling=pooling)
        return self._pooled(table, rows, training)

    def _pooled(self, table: Table, given: Rows, training: Any) -> Tensor:
        backend, ids, size = current_backend(), given.ids, table.layer.input_dim
        known = backend.bags.known(ids)
        inside = known is not None and are_inside(known, size)
        if self.skips_zero and (known is None or not known.all()):
            # Every reader leaves out an id outside the table, so a masked id becomes one of those.
            ids, inside = ops.where((ids > 0) & (ids < size), ids, -1), False
        if training is True and self.lost_ids and not inside:
            ids = backend.bags.after_check(ids, given.ids, self.lost_ids)
        sums = table.sums(rows := Rows(ids, None, inside=inside, pooling=given.pooling))
        if self.combiner in ("mean", "sqrtn"):
            sums = self._divided(sums, rows, size)
        return backend.storage.tensor(sums, table.layer.compute_dtype)

    def _divided_evenly(self, sums: Tensor, length: int) -> Tensor:
        divisor = {"mean": length, "sqrtn": math.sqrt(length)}.get(self.combiner or "", 1)
        return sums / divisor if divisor > 1 else sums

    def _divided(self, sums: Tensor, rows: Rows, table_size: int) -> Tensor:
        """Divides each bag's sum by that of its weights, or by the root of their squares' sum."""
        assert rows.pooling
        (size, bags, weights, _), by_root = rows.pooling, self.combiner == "sqrtn"
        if rows.inside and bags is None and weights is None:
            return self._divided_evenly(sums, int(ops.shape(rows.ids)[0]) // max(int(size), 1))
        is_real, access = is_inside(rows.ids, table_size), current_backend().rows
        terms = (
            ops.cast(is_real, dtype_of(sums)) if weights is None else ops.where(is_real, weights, 0)
        )
        terms = terms * terms if by_root and weights is not None else terms
        totals = (
            pooled.run_sums(terms, size) if bags is None else access.sum_into(terms, bags, size)
        )
        is_empty = ops.equal(totals, 0)
        totals = ops.where(is_empty, 1, totals)  # before the division, whose gradient is NaN
        return sums * ops.where(is_empty, 0, ops.rsqrt(totals) if by_root else 1 / totals)[:, None]


def check_batches(sizes: Sequence[Any]) -> None:
    known = [size for size in sizes if isinstance(size, int)]
    if len(set(known)) > 1:
        raise ValueError(f"Expected one batch size for all features. Received: {known}")


def are_alike(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    """Whether two shapes may be the same, as far as their sizes are known."""
    differ = (type(a) is type(b) is int and a != b for a, b in zip(first, second, strict=False))
    return len(first) == len(second) and not any(differ)


def check_shapes(shape: tuple[Any, ...], weights: Any) -> None:
    """Checks the shape of some bags against their weights, which may be symbolic."""
    if len(shape) < 2:
        raise ValueError(
            f"Expected ids of shape (batch, ..., bag). Received: shape {shape}. For bags of one "
            "id, add an axis with `ids[:, None]`."
        )
    if weights is not None and not are_alike(shape, given := tuple(weights.shape)):
        raise ValueError(
            f"Expected one weight for each id, in shape {shape}. Received: shape {given}. Reshape "
            "or broadcast the weights."
        )


def as_integers(ids: Tensor) -> Tensor:
    """Casts ids to int32 or int64, so that none wraps round into the table. NaN is padding."""
    if (dtype := dtype_of(ids)) in ("int32", "int64"):
        return ids
    is_wide = dtype in ("uint64", "float32", "float64") and keras.backend.backend() != "jax"
    if "float" in dtype:
        ids = ops.where(ops.isnan(ids), -ops.ones_like(ids), ids)
    return ops.cast(ids, "int64" if is_wide else "int32")


def flattened(
    ids: Tensor, weights: Tensor | None, dtype: str, id_shape: tuple[int, ...] = ()
) -> tuple[Rows, tuple[Tensor, ...] | None]:
    """Returns bags of any kind as one list of ids, and their layout unless that is a vector."""
    backend, rank, layout = current_backend().bags, len(ids.shape) - len(id_shape), None
    entries, factors = backend.entries(ids), None if weights is None else backend.entries(weights)
    if weights is not None and (factors is None) != (entries is None):
        raise ValueError(
            "Expected ids and weights of one kind: both padded, both ragged or both sparse. "
            f"Received: {type(ids).__name__} and {type(weights).__name__}. Convert the weights."
        )
    check_shapes(tuple(ids.shape)[:rank], weights)
    if entries is None:
        *leading, _ = whole = ops.shape(ids)[:rank]
        # A graph may learn only now that the shapes differ.
        weights = None if weights is None else ops.broadcast_to(weights, whole)
        pooling = Pooling(math.prod(leading), is_single=ids.shape[rank - 1] == 1)
        layout = tuple(leading) if leading[1:] else None
    elif rank == 2:
        ids, pooling = entries.values, Pooling(entries.size, entries.bags)
        weights = None if factors is None else backend.if_aligned(factors, entries)
    else:
        raise ValueError(
            f"Expected ragged or sparse ids of shape (batch, bag). Received: shape {ids.shape}. "
            "Merge the outer axes, or pad the ids."
        )
    ids = ops.reshape(ids, (-1, *id_shape)) if id_shape else backend.flat(as_integers(ids))
    if entries and entries.is_real is not None:
        ids = ops.where(entries.is_real, ids, -1)
    if weights is not None:
        pooling = pooling._replace(weights=backend.flat(ops.cast(weights, dtype)))
    return Rows(ids, None, pooling=pooling), layout


def laid_out_as(other: Tensor, values: Tensor, *last: Any) -> Tensor:
    """`values`, in all axes of the other but its last. ONNX can't always name the batch's size."""
    first, *inner, _ = ops.shape(other)
    is_known = all(isinstance(size, int) and size for size in inner)
    return ops.reshape(values, (-1 if is_known else first, *inner, *last))


def lost_ids(expected: str, size: int, masks_zero: bool) -> Alarm:
    """Returns the alarm for a training batch that has ids outside the table, and none inside."""

    def are_all_lost(ids: Tensor) -> Tensor:
        if (is_known := isinstance(ids, np.ndarray)) and are_inside(ids, size):
            return False
        any_of = np.any if is_known else ops.any
        is_found = any_of((ids >= int(masks_zero)) & (ids < size))
        return ~is_found & any_of((ids < -1) | (ids >= size))

    message = "Received: a training batch whose ids are all outside, so no row trains."
    return Alarm(
        f"Expected {expected}. {message} Map the ids to rows, and pad with -1.", are_all_lost
    )
