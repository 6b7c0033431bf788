"""The private TensorFlow API that we lean on. Each question has a safe default."""

import contextlib
import functools
from collections.abc import Iterator

import tensorflow as tf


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


def is_deterministic() -> bool:
    try:
        from tensorflow.python.framework.config import is_op_determinism_enabled
    except ImportError:
        return True
    return is_op_determinism_enabled()


def is_under_a_tape() -> bool:
    try:
        from tensorflow.python.eager.record import could_possibly_record
    except ImportError:
        return False
    return could_possibly_record()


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
