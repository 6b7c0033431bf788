"""Makes a table's update wait for look-ups that its gradient doesn't need.

A look-up that feeds only a metric, or a linear loss, is not upstream of the gradient. It may then
still hold the table when the update starts, and TensorFlow would copy the table at each step.
"""

from collections.abc import Sequence

import tensorflow as tf

from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt_tensorflow.internals import is_in_xla
from keras_sparse_opt_tensorflow.storage import tf_variable

_FORMS = ("ReadVariableOp", "Identity", "Cast", "StopGradient")
_GATHERS = ("GatherV2", "GatherNd", "ResourceGather")
_LOOKUPS = (*_GATHERS, "PyFunc", "PartitionedCall", "StatefulPartitionedCall")


def after_lookups(values: tf.Tensor, variable: Variable) -> tf.Tensor:
    """The same values, once the graph's earlier look-ups of the variable have run."""
    if not tf.inside_function():
        return values
    lookups, stack = [], [tf.compat.v1.get_default_graph().capture(tf_variable(variable).handle)]
    while stack:
        for op in stack.pop().consumers():
            if op.type in _FORMS:
                stack.append(op.outputs[0])
            elif op.type in _LOOKUPS:
                lookups.append(op)
    if not is_in_xla():
        with tf.control_dependencies(lookups):
            return tf.identity(values)
    rows = [op.outputs[0] for op in lookups if op.type in _GATHERS]
    # Rows that have been caught up replace the stored ones in an `IdentityN`. They read state too.
    rows += [op.outputs[0] for each in rows for op in each.consumers() if op.type == "IdentityN"]
    return after(values, rows)


def after(value: tf.Tensor, others: Sequence[tf.Tensor]) -> tf.Tensor:
    """XLA heeds the data flow alone. It can't know this zero without reading all of `others`."""
    for other in others:
        if other.dtype.is_floating:
            count = tf.reduce_sum(tf.cast(tf.math.is_nan(other), tf.int32))
            value = value - tf.cast(tf.minimum(count, 0), value.dtype)
    return value
