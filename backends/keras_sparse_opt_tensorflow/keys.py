"""`kso.keys` of a TensorFlow tensor, as inside `tf.data`. Keras may be on any backend."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_sparse_opt.core.key_format import ID_OF_2_TO_THE_63, PADDING_ID

stack = tf.stack


def keys_of(values: Any, padding: int, on_host: Callable[[Any], np.ndarray]) -> Any:
    if isinstance(values, tf.SparseTensor):
        values = tf.RaggedTensor.from_value_rowids(
            values.values, values.indices[:, 0], tf.ensure_shape(values.dense_shape, [2])[0]
        )
    if isinstance(values, tf.RaggedTensor):
        return values.with_flat_values(keys_of(values.flat_values, padding, on_host))
    values = tf.convert_to_tensor(values)
    if values.dtype.is_integer:
        ids = tf.cast(values, tf.int64)
        if values.dtype == tf.uint64:
            ids = tf.where(ids == PADDING_ID, tf.constant(ID_OF_2_TO_THE_63, tf.int64), ids)
        flipped = tf.bitwise.bitwise_xor(ids, tf.constant(PADDING_ID, tf.int64))
        return tf.bitcast(tf.where(ids == padding, tf.zeros_like(ids), flipped), tf.int32)
    if tf.executing_eagerly():
        return tf.constant(on_host(values.numpy()))
    keys = tf.numpy_function(on_host, [values], tf.int32, stateful=False)
    return tf.ensure_shape(keys, values.shape.concatenate([2]))
