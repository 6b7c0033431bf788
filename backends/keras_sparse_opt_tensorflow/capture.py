"""Capture on TensorFlow, whose look-ups give `IndexedSlices` by themselves.

It also finds their pooled form, as behind a sum, a mean or an `EmbeddingBag`. The graph then drops
the ops that would expand it. The match is strict: anything else is left be.
"""

import dataclasses
from typing import Any

import tensorflow as tf
from keras import ops

from keras_sparse_opt.core import causes, pooled
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows
from keras_sparse_opt.core.pooled import Spread
from keras_sparse_opt.core.tensors import Variable, compute_dtype, is_large
from keras_sparse_opt.runtime.interface import Capture, Findings
from keras_sparse_opt_tensorflow import bridge, ordering
from keras_sparse_opt_tensorflow.internals import is_in_xla

_NOTE = "_keras_sparse_opt_pooled"


class TensorFlowCapture(Capture):
    def find(self, gradient: Any, variable: Variable, findings: Findings, is_on: bool) -> Gradient:
        bridge.join_reads()  # the forward pass is over
        if isinstance(gradient, tf.SparseTensor):
            return Dense(tf.scatter_nd(gradient.indices, gradient.values, gradient.dense_shape))
        if not isinstance(gradient, tf.IndexedSlices):
            is_wide = is_large(variable) and _has_a_sparse_product(gradient)
            return Dense(gradient, cause=causes.SPARSE_INPUT if is_wide else None)
        ids, values = tf.convert_to_tensor(gradient.indices), tf.convert_to_tensor(gradient.values)
        if ids.shape.rank is None:
            ids = tf.ensure_shape(ids, [None])
        # The gradient of a look-up ends in a reshape, unless the table was cast before it.
        op = values.op if tf.is_symbolic_tensor(values) else None
        was_cast = op is not None and op.type == "Cast" and "gradient_tape/" in op.name
        cause = causes.CAST if was_cast and not is_in_xla() else None
        may_be_pooled = is_on and op is not None and len(variable.shape) == 2
        rows = pooled_rows(ids, values, compute_dtype(variable)) if may_be_pooled else None
        if rows is None:
            rows = Rows(ids, values, cause=cause)
        rows.ids, rows.values = ordering.after_lookups(rows.ids, rows.values, variable)
        return rows


def _has_a_sparse_product(gradient: Any) -> bool:
    """Whether one is among the terms of a graph's gradient. Keras's own is a sum of rows."""
    if not tf.is_symbolic_tensor(gradient):
        return False
    op = gradient.op
    is_rows = op.type == "UnsortedSegmentSum" and "embedding_lookup_sparse" in op.inputs[0].op.name
    terms = op.inputs if op.type in ("AddN", "AddV2", "Cast", "Identity", "Transpose") else ()
    return is_rows or op.type == "SparseTensorDenseMatMul" or any(map(_has_a_sparse_product, terms))


def note(ids: tf.Tensor, values: tf.Tensor, rows: Rows) -> None:
    """Says that these slices add up to the same gradient as `rows`."""
    if tf.is_symbolic_tensor(values):
        setattr(values, _NOTE, (ids, rows))


def pooled_rows(ids: tf.Tensor, values: tf.Tensor, dtype: str) -> Rows | None:
    noted_ids, rows = getattr(values, _NOTE, (None, None))
    if rows and noted_ids is ids:
        return dataclasses.replace(rows)
    if not (tf.is_symbolic_tensor(ids) and tf.is_symbolic_tensor(values)):
        return None
    if values.op.type == ids.op.type == "ConcatV2":
        return _joined(ids.op, values.op, dtype)
    count, width = values.shape if values.shape.rank == 2 else (0, 0)
    if values.op.type != "Reshape" or not width or (count or 2**31) * width <= pooled.SMALL_BATCH:
        return None
    source = values.op.inputs[0]
    if not (source.shape.rank and source.shape[-1] == width):
        return None
    if (summed := _before_unbroadcast(source)) is None:
        return (spread := _spread_of(source)) and spread.at(ids, dtype)
    # The look-up's result may have been broadcast, which is to look up its ids more than once.
    ids = tf.reshape(ids, source.op.inputs[1][:-1])
    spread = _spread_of(summed)
    return spread and spread.at(tf.broadcast_to(ids, tf.shape(spread.bags)), dtype)


def _joined(ids: tf.Operation, values: tf.Operation, dtype: str) -> Rows | None:
    """A table that was looked up more than once."""
    *pairs, axes = zip(ids.inputs, values.inputs, strict=False)
    if len(ids.inputs) != len(values.inputs) or any(tf.get_static_value(a) != 0 for a in axes):
        return None
    found = [pooled_rows(*pair, dtype) for pair in pairs]
    plain = [Rows(part, tf.cast(rows, dtype)) for part, rows in pairs]
    return (
        pooled.joined([a or b for a, b in zip(found, plain, strict=True)]) if any(found) else None
    )


def _before_unbroadcast(tensor: tf.Tensor) -> tf.Tensor | None:
    """Skips the sum over broadcast axes that a gradient has where shapes aren't static."""
    if tensor.op.type != "Reshape" or (total := tensor.op.inputs[0].op).type != "Sum":
        return None
    summed, axes = total.inputs
    is_own = axes.op.type == "BroadcastGradientArgs"
    is_own = is_own and axes.op.inputs[axes.value_index] is tensor.op.inputs[1]
    is_alike = summed.shape.rank == tensor.shape.rank and summed.shape[-1] == tensor.shape[-1]
    return summed if is_own and is_alike else None


def _spread_of(tensor: tf.Tensor) -> Spread | None:
    kind, inputs, rank = tensor.op.type, list(tensor.op.inputs), tensor.shape.rank
    if kind == "BroadcastTo" and inputs[0].shape.rank == rank:
        return Spread.of(inputs[0], (*tf.unstack(inputs[1][:-1], rank - 1), tensor.shape[-1]))
    if kind == "Tile" and tensor.shape.is_fully_defined():
        is_broadcast = all(a in (1, b) for a, b in zip(inputs[0].shape, tensor.shape, strict=True))
        return Spread.of(inputs[0], tuple(tensor.shape)) if is_broadcast else None
    if kind == "RealDiv" and inputs[1].shape.rank == 0 and (spread := _spread_of(inputs[0])):
        return spread._replace(values=spread.values / inputs[1])
    if kind == "Mul":
        for rows, factors in (inputs, inputs[::-1]):
            if spread := _spread_against(rows, factors):
                return spread.weighted(factors[..., 0])
    is_mask = kind == "SelectV2" and _is_zero(inputs[2])
    if is_mask and (spread := _spread_against(inputs[1], inputs[0])):
        return spread.masked(inputs[0][..., 0])
    return None


def _spread_against(rows: tf.Tensor, other: tf.Tensor) -> Spread | None:
    """The spread of `rows`, broadcast against a tensor that has one element for each id."""
    rank = rows.shape.rank
    if not (rank and other.shape.rank == rank and other.shape[-1] == 1 and rows.shape[-1]):
        return None
    if (spread := _spread_of(rows)) is None:
        return None
    shape = tf.broadcast_dynamic_shape(tf.shape(spread.bags), tf.shape(other)[:-1])
    return spread._replace(bags=ops.broadcast_to(spread.bags, shape))


def _is_zero(tensor: tf.Tensor) -> Any:
    return tensor.shape.rank == 0 and tf.get_static_value(tensor) == 0
