"""Variables on TensorFlow. Under a strategy, these reach the running replica's own copy."""

import contextlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_sparse_opt.core.keras_internals import stored_value
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.interface import Storage
from keras_sparse_opt_tensorflow.internals import is_in_xla


class TensorFlowStorage(Storage):
    flushes_denormals = True

    def tensor(self, value: Any, dtype: str | None = None) -> Tensor:
        if isinstance(value, tf.Tensor):
            return tf.cast(value, dtype) if dtype else value
        return tf.convert_to_tensor(super().tensor(value, dtype))  # a cast leaves a variable be

    @property
    def narrow_integer(self) -> str:  # type: ignore[override]
        return "int64" if tf.config.get_visible_devices("GPU") else "int32"

    def host_value(self, tensor: Tensor) -> np.ndarray | None:
        return np.asarray(tensor) if tf.executing_eagerly() else None

    def scope_for_state_of(self, variable: Variable) -> contextlib.AbstractContextManager[Any]:
        own = tf_variable(variable)
        if not is_mirrored(variable):
            return tf.device(own.device)
        if tf.distribute.has_strategy():
            return contextlib.nullcontext()
        return own.distribute_strategy.scope()

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        return tf.init_scope()

    def read(self, variable: Variable) -> Tensor:
        return tf.convert_to_tensor(tf_variable(variable))

    def to_host(self, variable: Variable, rows: Any) -> np.ndarray:
        own = copies_of(variable)[0]
        stop_copying(own)
        whole = buffer(own)
        return np.asarray(tf.gather(whole, rows) if isinstance(rows, np.ndarray) else whole[rows])

    def write(self, variable: Variable, value: Tensor) -> None:
        tf.raw_ops.AssignVariableOp(resource=tf_variable(variable).handle, value=value)


def tf_variable(variable: Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def copies_of(variable: Variable) -> list[tf.Variable]:
    own = stored_value(variable)
    if isinstance(own, tf.distribute.DistributedValues):
        return list(own.values)
    return [own.get() if hasattr(own, "_v") else own]  # as `CentralStorageStrategy` wraps it


def is_mirrored(variable: Variable) -> bool:
    return isinstance(tf_variable(variable), tf.distribute.DistributedValues)


def device_of(variable: Variable) -> str:
    return (stored_value(variable) if isinstance(variable, keras.Variable) else variable).device


def device_type(variable: Variable) -> str:
    return tf.DeviceSpec.from_string(device_of(variable)).device_type or ""


def stop_copying(variable: Variable) -> None:
    """After a sparse access a variable copies itself at each dense read, as `Embedding` makes."""
    if not is_in_xla():
        tf.raw_ops.DisableCopyOnRead(resource=tf_variable(variable).handle)


def buffer(variable: Variable) -> tf.Tensor:
    if not isinstance(own := tf_variable(variable), tf.Variable):  # a stateless scope's value
        return own
    return tf.raw_ops.ReadVariableOp(resource=own.handle, dtype=own.dtype)


def owned_buffer(variable: Variable) -> tf.Tensor:
    """One that may be written. The empty scatter copies it first if any other tensor shares it."""
    own = tf_variable(variable)
    tf.raw_ops.ResourceScatterUpdate(
        resource=own.handle,
        indices=tf.zeros([0], tf.int32),
        updates=tf.zeros([0, *own.shape[1:]], own.dtype),
    )
    stop_copying(variable)
    return buffer(variable)
