"""Lends the variables' own memory to the CPU kernel."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.cpu.call import Call, Operands, Result
from keras_sparse_opt.cpu.engine import NOT_ON_CPU, CpuEngine
from keras_sparse_opt_tensorflow.graphs import KERNEL_CALL
from keras_sparse_opt_tensorflow.internals import is_in_xla, is_saving
from keras_sparse_opt_tensorflow.storage import (
    buffer,
    device_of,
    device_type,
    is_mirrored,
    owned_buffer,
    stop_copying,
    tf_variable,
)

_ALIGNMENT = 64
_UNDER_XLA = Cause("XLA can't call the CPU kernel")
_SAVING = Cause("a SavedModel can't hold a call to the CPU kernel")
_STATELESS = Cause("a stateless call has no variable to lend")
_DISTRIBUTED = Cause("the CPU kernel doesn't run under `tf.distribute`")


class TensorFlowCpuEngine(CpuEngine):
    smallest_table = 2**16

    def out_of_reach(
        self, variables: Sequence[Variable], given: Tensor | None, writes: bool
    ) -> Cause | None:
        if is_in_xla():
            return _UNDER_XLA
        if is_saving():
            return _SAVING
        if tf.distribute.has_strategy() or any(map(is_mirrored, variables)):
            return _DISTRIBUTED
        if writes and not isinstance(tf_variable(variables[0]), tf.Variable):
            return _STATELESS
        is_on_cpu = all(device_type(variable) == "CPU" for variable in variables)
        return None if is_on_cpu else NOT_ON_CPU

    def call(self, launch: Call, operands: Operands, result: Result | None, writes: bool) -> Tensor:
        if not writes:
            return _called(launch, list(map(buffer, operands.variables)), operands, result, writes)
        # Only once the gradients exist has the forward pass let go of the tables.
        # They go through one op, as an edge from each to each table would outgrow the memory.
        ready = tf.group(operands.inputs, operands.histories)
        with tf.control_dependencies([ready] if ready else []):
            tables = [owned_buffer(variable) for variable in operands.variables]
        done = _called(launch, tables, operands, result, writes)
        # This copies nothing, and makes later reads wait for the write. A gather from another
        # thread may also have moved the variable to a copy meanwhile, which lacks the step.
        with tf.control_dependencies([done]):
            for variable, table in zip(operands.variables, tables, strict=True):
                stop_copying(variable)
                tf.raw_ops.AssignVariableOp(resource=tf_variable(variable).handle, value=table)
        return done if result else None


def _called(
    launch: Call, tables: list[tf.Tensor], operands: Operands, result: Result | None, writes: bool
) -> tf.Tensor:
    """The call's result, or else a scalar that stands for its end."""
    size, dtype = operands.variables[0].shape[0] if result else 0, tf.int32
    is_look_up, has_result = bool(result and result.stored is not None), bool(result)
    inputs = operands.inputs
    shape: Sequence[Any] = ()
    if result:
        dtype, shape = tf.as_dtype(result.dtype), result.shape
        inputs = [*inputs, tf.stack(shape)]

    def run(tables: Any, inputs: Any, scalars: Any, histories: Any) -> np.ndarray:
        if writes and any(array.flags.owndata for array in tables):
            raise RuntimeError(
                "The CPU kernel expected the variables' own memory. Received: a copy, so "
                "nothing was written. Set KERAS_SPARSE_OPT_PATH=native."
            )
        # The plain look-up would raise, but the graph drops it as unused.
        if is_look_up and (outside := inputs[0][(inputs[0] < -size) | (inputs[0] >= size)]).size:
            raise ValueError(f"Expected ids in [0, {size}). Received: {outside[0]}")
        new = _aligned(inputs[-1].tolist(), dtype) if has_result else np.empty((), np.int32)
        given = [*inputs[:-1], new] if has_result else inputs
        launch.on_arrays([*tables, *given, *histories], scalars)
        return new

    new = _on_memory(run, tables, inputs, operands, dtype)
    return tf.ensure_shape(new, [each if isinstance(each, int) else None for each in shape])


def _aligned(shape: list[int], dtype: tf.DType) -> np.ndarray:
    """An empty array that TensorFlow can take as it is. It copies one that is less aligned."""
    memory = np.empty(math.prod(shape) * dtype.size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype.as_numpy_dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def _on_memory(
    function: Callable[..., np.ndarray],
    tables: list[tf.Tensor],
    inputs: list[tf.Tensor],
    operands: Operands,
    dtype: tf.DType,
) -> tf.Tensor:
    """Calls `function(tables, inputs, scalars, histories)` on views of the tensors' memory."""
    groups = [tables, inputs, operands.scalars, operands.histories]
    device = device_of(operands.variables[0])
    if tf.executing_eagerly():  # where `numpy_function` would hand us copies
        with tf.device(device):  # a gradient may be on a GPU
            groups = [
                [t if t.backing_device == device else tf.identity(t) for t in tensors]
                for tensors in groups
            ]
        return tf.constant(function(*([_view(tensor) for tensor in group] for group in groups)))
    ends = list(itertools.accumulate(map(len, groups), initial=0))

    def callback(*arrays: np.ndarray) -> np.ndarray:
        return function(*(arrays[start:end] for start, end in itertools.pairwise(ends)))

    with tf.device(device):
        inputs = list(itertools.chain(*groups))
        result = tf.numpy_function(callback, inputs, dtype, name=KERNEL_CALL)
    _refuse_saving(result.graph)
    return result


def _refuse_saving(graph: tf.Graph) -> None:
    """The callback lives in this process, so a SavedModel that held it would fail in any other."""
    while graph.building_function:
        graph.mark_as_unsaveable(
            "Expected a training step that needs no Python. Received: one that calls the CPU "
            "kernel of keras_sparse_opt. Save the `tf.function` itself, and not a concrete "
            "function of it, or trace it with KERAS_SPARSE_OPT_PATH=native."
        )
        graph = graph.outer_graph


def _view(tensor: tf.Tensor) -> np.ndarray:
    bits = tf.bitcast(tensor, tf.uint16) if tensor.dtype == tf.bfloat16 else tensor
    # DLPack is the documented way to share memory, but TensorFlow 2.19's tensors lack it.
    return np.from_dlpack(bits) if hasattr(bits, "__dlpack__") else np.asarray(memoryview(bits))
