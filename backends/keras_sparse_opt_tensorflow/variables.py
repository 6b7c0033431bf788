"""Reaches the running replica's own copy of a variable."""

import keras
import tensorflow as tf

from keras_sparse_opt.tensors import Variable
from keras_sparse_opt_tensorflow.internals import is_in_xla


def native(variable: Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def device_type(variable: Variable) -> str:
    return tf.DeviceSpec.from_string(native(variable).device).device_type or ""


def stop_copying(variable: Variable) -> None:
    """After a sparse access a variable copies itself at each dense read, as `Embedding` makes."""
    if not is_in_xla():
        tf.raw_ops.DisableCopyOnRead(resource=native(variable).handle)
