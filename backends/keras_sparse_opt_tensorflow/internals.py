"""The private TensorFlow API that we lean on."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.impl.api import autograph_artifact
from tensorflow.python.eager import record
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from keras_sparse_opt.core.keras_internals import is_called_from


def is_in_xla() -> bool:
    """Whether XLA will compile the graph being traced. What is safe there is safe anywhere."""
    if tf.executing_eagerly():
        return False
    try:
        return tf.__internal__.get_enclosing_xla_context() is not None
    except AttributeError:
        return True


def is_vectorized() -> bool:
    """Whether `tf.vectorized_map` is tracing. It copies the ops, and drops custom gradients."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph and "loop_body" not in graph.get_name_scope():
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def is_saving() -> bool:
    """Whether `tf.saved_model.save` is tracing. If we can't tell, it refuses the kernel's call."""
    try:
        from tensorflow.python.saved_model.save_context import in_save_context
    except ImportError:
        return False
    return in_save_context()


def skipped_by_autograph(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Unlike `do_not_convert`, it leaves AutoGraph on for `as_autograph_would` inside."""
    return autograph_artifact(wrapper)


def as_autograph_would(function: Callable[..., Any]) -> Callable[..., Any]:
    """The user's function, converted if its caller would have been."""

    def call(*args: Any, **kwargs: Any) -> Any:
        autograph = tf.__internal__.autograph
        converted = autograph.tf_convert(function, autograph.control_status_ctx(), False)
        return converted(*args, **kwargs)

    return call


def is_deterministic() -> bool:
    try:
        from tensorflow.python.framework.config import is_op_determinism_enabled
    except ImportError:
        return True
    return is_op_determinism_enabled()


def is_under_a_tape() -> bool:
    return record.could_possibly_record()


def untaped() -> contextlib.AbstractContextManager[None]:
    return record.stop_recording()


def set_first_input(op: tf.Operation, tensor: tf.Tensor) -> None:
    op._update_input(0, tensor)


def is_in_callback() -> bool:
    """Whether a graph is calling the running Python code, as by `tf.py_function`."""
    return is_called_from("tensorflow.python.ops.script_ops")


def is_in_keras_trainer() -> bool:
    """Whether the running code is for `fit`, `evaluate` or `predict`, and so for no export."""
    return not is_saving() and is_called_from("keras.src.backend.tensorflow.trainer")


def scratch_variable(dtype: tf.DType) -> tf.Variable:
    """Makes a variable of any shape. `tf.function` refuses a `tf.Variable` from a later trace."""
    # A GPU holds no variable of int32.
    with tf.init_scope(), tf.device("CPU" if dtype == tf.int32 else None):
        return ResourceVariable(0, trainable=False, dtype=dtype, shape=tf.TensorShape(None))


def with_gradient(
    value: tf.Tensor, inputs: list[tf.Tensor], backward: Callable[[tf.Tensor], list[Any]]
) -> tf.Tensor:
    """`value`, whose gradient goes to `inputs` as `backward` shares it out.

    `tf.custom_gradient` would keep each graph, and so its tables, in a registry for good. Where a
    transform copies the ops and drops this, the gradient goes to `value` itself.
    """

    def of_op(op: tf.Operation, gradient: Any, *others: Any) -> list[Any]:
        return [None, *backward(tf.convert_to_tensor(gradient))]

    graph = tf.compat.v1.get_default_graph()
    with untaped():
        if tf.executing_eagerly():
            result = tf.identity(value)
        else:
            with graph._override_gradient_function({"IdentityN": of_op}):
                result = tf.identity_n([value, *inputs])[0]
    record.record_operation(
        "WithGradient", [result], inputs, lambda g: backward(tf.convert_to_tensor(g))
    )
    return result


@functools.cache
def has_kernel(op: str, device_type: str, dtype: tf.DType) -> bool:
    try:
        from tensorflow.python.framework.kernels import get_registered_kernels_for_op
    except ImportError:
        return False
    return any(
        kernel.device_type == device_type
        and constraint.name == "T"
        and dtype.as_datatype_enum in constraint.allowed_values.list.type
        for kernel in get_registered_kernels_for_op(op).kernel
        for constraint in kernel.constraint
    )


@contextlib.contextmanager
def eager_mode() -> Iterator[None]:
    """`init_scope` alone would stop at the plain graph in which a SavedModel is put together."""
    with tf.init_scope(), tf.__internal__.eager_context.eager_mode():
        yield
