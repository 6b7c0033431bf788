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
_LOOKUPS = (*_GATHERS, "PyFunc", "IdentityN", "PartitionedCall", "StatefulPartitionedCall")


def after_lookups(
    ids: tf.Tensor, values: tf.Tensor, variable: Variable
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the ids and values, once the graph's earlier look-ups of the variable have run."""
    if not tf.inside_function():
        return ids, values
    lookups, stack = [], [tf.compat.v1.get_default_graph().capture(tf_variable(variable).handle)]
    while stack:
        for op in stack.pop().consumers():
            if op.type in _FORMS:
                stack.append(op.outputs[0])
            elif op.type in _LOOKUPS or (
                op.type == "PyFuncStateless" and op.outputs[0].consumers()
            ):
                lookups.append(op)
    rows = [op.outputs[0] for op in lookups if op.type in _GATHERS]
    # Rows that have been caught up replace the stored ones in an `IdentityN`. They read state too.
    caught_up = [
        op.outputs[0] for each in rows for op in each.consumers() if op.type == "IdentityN"
    ]
    sums = [op.outputs[0] for op in lookups if op.type == "IdentityN"]  # an `EmbeddingBag`'s
    caught_up += [each for each in sums if each.dtype.is_floating]
    if is_in_xla():
        return ids, after(values, rows + caught_up)
    # The graph's optimiser has been seen to drop the control edge from a gather of that state to
    # its write. An edge that carries data stays, and outside XLA one element is enough.
    ids = after(ids, [tf.reshape(each, [-1])[:1] for each in caught_up])
    with tf.control_dependencies(lookups):
        return ids, tf.identity(values)


def after(value: tf.Tensor, others: Sequence[tf.Tensor]) -> tf.Tensor:
    """The value less a zero that no compiler can know without reading all of `others`."""
    for other in others:
        if other.dtype.is_floating:
            count = tf.reduce_sum(tf.cast(tf.math.is_nan(other), tf.int32))
            value = value - tf.cast(tf.minimum(count, 0), value.dtype)
    return value
