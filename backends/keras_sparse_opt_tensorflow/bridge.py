"""Lends the variables' own memory to the CPU kernel."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.cpu.call import Call, Operands, Result, data_of
from keras_sparse_opt.cpu.engine import NOT_ON_CPU, CpuEngine, result_of
from keras_sparse_opt.runtime.engine import Job, Read, Runner
from keras_sparse_opt.runtime.row_access import are_inside
from keras_sparse_opt_tensorflow.graphs import KERNEL_CALL
from keras_sparse_opt_tensorflow.internals import is_in_xla, is_saving, set_first_input, untaped
from keras_sparse_opt_tensorflow.storage import (
    buffer,
    device_of,
    device_type,
    is_mirrored,
    owned_buffer,
    stop_copying,
    tf_variable,
)

Arrays: TypeAlias = Sequence[np.ndarray]

_ALIGNMENT = 64
_FORWARD = "look_up", "sum"
_READS = "_keras_sparse_opt_reads"  # of a graph: for each call, its job and the op that takes it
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

    def runner(self, jobs: Sequence[Job], forced: str) -> Runner:
        (work, compiled), *_ = jobs
        if tf.executing_eagerly() or not isinstance(work, Read) or work.kind not in _FORWARD:
            return super().runner(jobs, forced)

        def read(works: Sequence[Read]) -> tf.Tensor:
            job = Job(dataclasses.replace(work, variables=[*map(buffer, work.variables)]), compiled)
            (rows,) = _read([job])
            known = getattr(rows.graph, _READS, {})
            setattr(rows.graph, _READS, {**known, rows.op.inputs[0].op: (job, rows.op)})
            return rows

        return read

    def call(
        self, launch: Call, operands: Operands, results: Sequence[Result], writes: bool
    ) -> Sequence[Tensor]:
        if not writes:
            return _called(launch, list(map(buffer, operands.variables)), operands, results)
        # Only once the gradients exist has the forward pass let go of the tables.
        # They go through one op, as an edge from each to each table would outgrow the memory.
        ready = tf.group(operands.inputs, operands.histories)
        with tf.control_dependencies([ready] if ready else []):
            tables = [owned_buffer(variable) for variable in operands.variables]
        done = _called(launch, tables, operands, results, _check_lent)
        # This copies nothing, and makes later reads wait for the write. A gather from another
        # thread may also have moved the variable to a copy meanwhile, which lacks the step.
        with tf.control_dependencies(done):
            for variable, table in zip(operands.variables, tables, strict=True):
                stop_copying(variable)
                tf.raw_ops.AssignVariableOp(resource=tf_variable(variable).handle, value=table)
        return done


def join_reads() -> None:
    """Has one call serve the graph's look-ups so far, as each call waits for the interpreter.

    Any that must wait for another keeps its own call. The graph drops those that are replaced.
    """
    graph = tf.compat.v1.get_default_graph() if tf.inside_function() else None
    if graph is None or len(reads := getattr(graph, _READS, {})) < 2:
        return
    setattr(graph, _READS, {})
    later, is_ordered, joined = set[tf.Operation](), False, []
    for op in graph.get_operations():
        # A function runs its stateful ops in their order, by edges that it has yet to add.
        is_stateful = op.op_def.is_stateful
        sources = [*op.control_inputs, *(each.op for each in op.inputs)]
        if not later.isdisjoint(sources) or (is_ordered and is_stateful):
            later.add(op)
            is_ordered |= is_stateful
        elif op in reads:
            later.add(op)
            joined.append(reads[op])
    with untaped(), tf.control_dependencies(None):
        for (_, consumer), rows in zip(joined, _read([job for job, _ in joined]), strict=True):
            set_first_input(consumer, rows)


def _read(jobs: Sequence[Job]) -> list[tf.Tensor]:
    """Takes reads of tensors, and not of variables, so the call is free to move in the graph."""
    from keras_sparse_opt.cpu.launch import Plan

    works = [job.work for job in jobs]
    launch, operands = Plan(jobs).bind(works)
    places = {id(tensor): place for place, tensor in enumerate(operands.inputs)}
    sizes = [
        (places[id(w.batch.ids)], w.variables[0].shape[0]) for w in works if not w.batch.pooling
    ]

    def check(tables: Arrays, inputs: Arrays) -> None:
        for place, size in sizes:  # the plain look-up would raise, but the graph drops it as unused
            if not are_inside(ids := inputs[place], size) and not are_inside(ids + size, 2 * size):
                outside = ids[(ids < -size) | (ids >= size)][0]
                raise ValueError(f"Expected ids in [0, {size}). Received: {outside}")

    return _called(launch, operands.variables, operands, list(map(result_of, works)), check, False)


def _check_lent(tables: Arrays, inputs: Arrays) -> None:
    if any(array.flags.owndata for array in tables):
        raise RuntimeError(
            "The CPU kernel expected the variables' own memory. Received: a copy, so "
            "nothing was written. Set KERAS_SPARSE_OPT_PATH=native."
        )


def _called(
    launch: Call,
    tables: list[tf.Tensor],
    operands: Operands,
    results: Sequence[Result],
    check: Callable[[Arrays, Arrays], None] | None = None,
    is_stateful: bool = True,
) -> list[tf.Tensor]:
    """Calls on views of the tensors' memory. With no result, a scalar stands for the end."""
    dtypes = [tf.as_dtype(result.dtype) for result in results]

    def run(tables: Any, inputs: Any, scalars: Any, histories: Any, shapes: Any) -> Arrays:
        if check:
            check(tables, inputs)
        new = [_aligned(shape.tolist(), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        launch.on_arrays([*tables, *inputs, *new, *histories], scalars)
        return new or [np.empty((), np.int32)]

    groups = [tables, *operands[1:], [tf.stack(result.shape) for result in results]]
    ends = list(itertools.accumulate(map(len, groups), initial=0))

    def callback(*arrays: np.ndarray) -> Arrays:
        return run(*(arrays[start:end] for start, end in itertools.pairwise(ends)))

    tensors = list(itertools.chain(*groups))
    with tf.device(device := device_of(operands.variables[0])):
        if tf.executing_eagerly():  # where `numpy_function` would hand us copies
            # A gradient may be on a GPU.
            tensors = [t if t.backing_device == device else tf.identity(t) for t in tensors]
            return list(map(tf.constant, callback(*map(_view, tensors))))
        new = tf.numpy_function(callback, tensors, dtypes or [tf.int32], is_stateful, KERNEL_CALL)
    _refuse_saving((new := tf.nest.flatten(new))[0].graph)
    shapes = [[each if isinstance(each, int) else None for each in r.shape] for r in results]
    return list(map(tf.ensure_shape, new, shapes or [[]]))


def _aligned(shape: list[int], dtype: tf.DType) -> np.ndarray:
    """An empty array that TensorFlow can take as it is. It copies one that is less aligned."""
    memory = np.empty(math.prod(shape) * dtype.size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype.as_numpy_dtype, memory, -data_of(memory) % _ALIGNMENT)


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
