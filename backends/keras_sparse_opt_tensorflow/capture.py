"""Capture on TensorFlow, whose look-ups give `IndexedSlices` by themselves."""

from typing import Any

import tensorflow as tf

from keras_sparse_opt.core import causes
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows
from keras_sparse_opt.core.tensors import Variable, compute_dtype, is_large
from keras_sparse_opt.runtime.interface import Capture, Findings
from keras_sparse_opt_tensorflow import ordering
from keras_sparse_opt_tensorflow.broadcasts import pooled_rows
from keras_sparse_opt_tensorflow.internals import is_in_xla


class TensorFlowCapture(Capture):
    def find(self, gradient: Any, variable: Variable, findings: Findings, is_on: bool) -> Gradient:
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
