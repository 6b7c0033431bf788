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

    def is_initialized(self, variable: Variable) -> bool:
        with tf.init_scope():
            native = copies_of(variable)[0] if isinstance(variable, keras.Variable) else variable
            return not tf.executing_eagerly() or bool(native.is_initialized())

    def scope_for_state_of(self, variable: Variable) -> contextlib.AbstractContextManager[Any]:
        native = tf_variable(variable)
        if not is_mirrored(variable):
            return tf.device(native.device)
        if tf.distribute.has_strategy():
            return contextlib.nullcontext()
        return native.distribute_strategy.scope()

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        return tf.init_scope()

    def read(self, variable: Variable) -> Tensor:
        return tf.convert_to_tensor(tf_variable(variable))

    def to_host(self, variable: Variable, rows: Any) -> np.ndarray:
        native = copies_of(variable)[0]
        stop_copying(native)
        whole = buffer(native)
        return np.asarray(tf.gather(whole, rows) if isinstance(rows, np.ndarray) else whole[rows])

    def write(self, variable: Variable, value: Tensor) -> None:
        tf.raw_ops.AssignVariableOp(resource=tf_variable(variable).handle, value=value)


def tf_variable(variable: Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def copies_of(variable: Variable) -> list[tf.Variable]:
    native = stored_value(variable)
    if isinstance(native, tf.distribute.DistributedValues):
        return list(native.values)
    return [native.get() if hasattr(native, "_v") else native]  # `CentralStorageStrategy`'s


def is_mirrored(variable: Variable) -> bool:
    return isinstance(tf_variable(variable), tf.distribute.DistributedValues)


def device_of(variable: Variable) -> str:
    return (stored_value(variable) if isinstance(variable, keras.Variable) else variable).device


def device_type(variable: Variable) -> str:
    return tf.DeviceSpec.from_string(device_of(variable)).device_type or ""


def stop_copying(variable: Variable) -> None:
    """Ends the mode, begun by a sparse access, in which each dense read copies a variable."""
    if not is_in_xla():
        tf.raw_ops.DisableCopyOnRead(resource=tf_variable(variable).handle)


def buffer(variable: Variable) -> tf.Tensor:
    if not isinstance(native := tf_variable(variable), tf.Variable):  # a stateless scope's value
        return native
    return tf.raw_ops.ReadVariableOp(resource=native.handle, dtype=native.dtype)


def owned_buffer(variable: Variable) -> tf.Tensor:
    """Returns a buffer that may be written. An empty scatter copies it first if it is shared."""
    native = tf_variable(variable)
    tf.raw_ops.ResourceScatterUpdate(
        resource=native.handle,
        indices=np.zeros(0, "int32"),
        updates=tf.constant([], native.dtype, [0, *native.shape[1:]]),
    )
    stop_copying(variable)
    return buffer(variable)
