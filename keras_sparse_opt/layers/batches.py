"""Turns a batch of bags, padded, ragged or sparse, into one vector of ids, and weighs each bag."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.core import pooled
from keras_sparse_opt.core.gradients import Pooling, Rows
from keras_sparse_opt.core.tensors import Tensor, dtype_of
from keras_sparse_opt.runtime.bags import Alarm, Bags
from keras_sparse_opt.runtime.row_access import RowAccess, are_inside, is_inside

# The integer up to which each kind of float holds them all.
_EXACT = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24}


def check_shapes(ids: Any, weights: Any) -> None:
    """For symbolic tensors too."""
    shape = tuple(ids.shape)
    if len(shape) < 2:
        raise ValueError(
            f"Expected ids of shape (batch, ..., bag). Received: shape {shape}. For bags of one "
            "id, add an axis with `ids[:, None]`."
        )
    if weights is None:
        return
    sizes = zip(shape, own := tuple(weights.shape), strict=False)
    if len(own) != len(shape) or any(type(a) is type(b) is int and a != b for a, b in sizes):
        raise ValueError(
            f"Expected one weight for each id, in shape {shape}. Received: shape {own}. Reshape or "
            "broadcast the weights."
        )


def check_precision(ids: Any, size: int) -> None:
    """Raises for ids that Keras has rounded, or is about to. `size` is the table's rows."""
    if isinstance(ids, keras.KerasTensor):  # a saved model must load, whatever it is then given
        return
    dtype = dtype_name(ids)
    # On JAX and torch, Keras cuts NumPy's numbers to 32 bits.
    is_cut = isinstance(ids, np.ndarray) and keras.backend.backend() != "tensorflow"
    exact = _EXACT.get("float32" if is_cut and dtype == "float64" else dtype, size)
    if size > exact:
        raise ValueError(
            f"Expected ids as integers, since for {size:,} rows these floats are too coarse: they "
            f"round those above {exact:,}. Received: {dtype}. Give the model a "
            '`keras.Input(..., dtype="int32")` and integer data. Under a mixed policy, each layer '
            "or model that floats pass through casts them to 16 bits."
        )
    is_wide = is_cut and dtype in ("int64", "uint64") and ids.size
    if is_wide and not -(2**31) <= ids.min() <= ids.max() < 2**31:
        raise ValueError(
            "Expected ids that fit in 32 bits, to which Keras cuts an array on this backend. "
            f"Received: ids from {ids.min()} to {ids.max()}. Give -1 for those outside the table."
        )


def dtype_name(ids: Any) -> str:
    """Returns the name of an array's or any framework's dtype, and "" for what has none."""
    dtype = getattr(ids, "dtype", "")
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def as_integers(ids: Tensor) -> Tensor:
    """In int32 or int64, so that no id outside a table wraps round into it. NaN is padding."""
    if (dtype := dtype_of(ids)) in ("int32", "int64"):
        return ids
    is_wide = dtype in ("uint64", "float32", "float64") and keras.backend.backend() != "jax"
    if "float" in dtype:
        ids = ops.where(ops.isnan(ids), -ops.ones_like(ids), ids)
    return ops.cast(ids, "int64" if is_wide else "int32")


def flattened(
    backend: Bags, ids: Tensor, weights: Tensor | None, dtype: str
) -> tuple[Rows, tuple[Tensor, ...] | None]:
    """The pooled ids. Also the shape that the bags are laid out in, unless that is a vector."""
    entries, shape = backend.entries(ids), None
    own = None if weights is None else backend.entries(weights)
    if weights is not None and (own is None) != (entries is None):
        raise ValueError(
            "Expected ids and weights of one kind: both padded, both ragged or both sparse. "
            f"Received: {type(ids).__name__} and {type(weights).__name__}. Convert the weights."
        )
    check_shapes(ids, weights)
    if entries is None:
        *leading, _ = whole = ops.shape(ids)
        # A graph may learn only now that the shapes differ.
        weights = None if weights is None else ops.broadcast_to(weights, whole)
        pooling = Pooling(math.prod(leading), is_single=ids.shape[-1] == 1)
        shape = tuple(leading) if leading[1:] else None
    else:
        _check_rank(ids)
        ids, pooling = entries.values, Pooling(entries.size, entries.bags)
        weights = None if own is None else backend.if_aligned(own, entries)
    ids = backend.flat(as_integers(ids))
    if entries and entries.is_real is not None:
        ids = ops.where(entries.is_real, ids, -1)
    if weights is not None:
        pooling = pooling._replace(weights=backend.flat(ops.cast(weights, dtype)))
    return Rows(ids, None, pooling=pooling), shape


def _check_rank(ids: Tensor) -> None:
    if len(ids.shape) != 2:
        raise ValueError(
            f"Expected ragged or sparse ids of shape (batch, bag). Received: shape {ids.shape}. "
            "Merge the outer axes, or pad the ids."
        )


def laid_out_as(other: Tensor, values: Tensor, *last: Any) -> Tensor:
    """`values`, in all axes of the other but its last. ONNX can't always name the batch's size."""
    first, *inner, _ = ops.shape(other)
    is_known = all(isinstance(size, int) and size for size in inner)
    return ops.reshape(values, (-1 if is_known else first, *inner, *last))


def lost_ids(expected: str, size: int, masks_zero: bool) -> Alarm:
    """For a training batch that has ids outside the table, and none inside. Padding is neither."""

    def are_all_lost(ids: Tensor) -> Tensor:
        any_of = np.any if isinstance(ids, np.ndarray) else ops.any
        is_found = any_of((ids >= int(masks_zero)) & (ids < size))
        return ~is_found & any_of((ids < -1) | (ids >= size))

    message = "Received: a training batch whose ids are all outside, so no row trains."
    return Alarm(
        f"Expected {expected}. {message} Map the ids to rows, and pad with -1.", are_all_lost
    )


def masked(backend: Bags, rows: Rows, masks_zero: bool, size: int) -> Rows:
    """Every reader leaves out an id outside the table, so a masked id becomes one of those."""
    ids, known = rows.ids, backend.known(rows.ids)
    if masks_zero and (known is None or not known.all()):
        return Rows(ops.where((ids > 0) & (ids < size), ids, -1), None, pooling=rows.pooling)
    inside = known is not None and are_inside(known, size)
    return Rows(ids, None, inside=inside, pooling=rows.pooling)


def divided_evenly(sums: Tensor, length: int, by_root: bool) -> Tensor:
    """`divided`, for bags that each have `length` ids of weight 1."""
    return sums / (math.sqrt(length) if by_root else length) if length > 1 else sums


def divided(access: RowAccess, sums: Tensor, rows: Rows, table_size: int, by_root: bool) -> Tensor:
    """Each bag's sum over that of its weights, or over the root of that of their squares."""
    assert rows.pooling
    (size, bags, weights, _), count = rows.pooling, ops.shape(rows.ids)[0]
    if rows.inside and bags is None and weights is None:
        return divided_evenly(sums, int(count) // max(int(size), 1), by_root)
    is_real = is_inside(rows.ids, table_size)
    terms = ops.cast(is_real, dtype_of(sums)) if weights is None else ops.where(is_real, weights, 0)
    terms = terms * terms if by_root and weights is not None else terms
    totals = pooled.run_sums(terms, size) if bags is None else access.sum_into(terms, bags, size)
    is_empty = ops.equal(totals, 0)
    totals = ops.where(is_empty, 1, totals)  # before the division, or its gradient would be NaN
    return sums * ops.where(is_empty, 0, ops.rsqrt(totals) if by_root else 1 / totals)[:, None]
