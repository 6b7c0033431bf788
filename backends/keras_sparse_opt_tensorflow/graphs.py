"""Notes what a `tf.function`'s graph does to deferred tables, and brackets each call of it.

A graph runs long after Python has traced it, and must hold nothing that an export can't. So one
that reads a table is caught up for by Python, before each call. One that steps runs under the
table's lock. A call from inside another graph hands the notes on to that one.
"""

import contextlib
import dataclasses
import functools
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import transform

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.runtime.guard import Deferred
from keras_sparse_opt.runtime.interface import OUTDATED_TRACE, Traces
from keras_sparse_opt.runtime.patches import Patches
from keras_sparse_opt_tensorflow.internals import is_in_xla

KERNEL_CALL = "keras_sparse_opt_kernel"  # the name of its op
_NOTES, _CACHE = "_keras_sparse_opt_notes", "_keras_sparse_opt_cache"


class TensorFlowTraces(Traces):
    """An optimizer's compiled steps, with the lock that keeps a catch-up apart from them.

    Attributes:
        running: The graphs that are being called, and that step.
        functions: The concrete ones that hold the optimizer's values. Each knows its cache.
    """

    def __init__(self) -> None:
        self.version, self.running = 0, list[tf.Graph]()
        self.functions: weakref.WeakSet[Any] = weakref.WeakSet()
        self._locks: list[tf.Tensor] = []

    def note(self) -> None:
        if notes := current_notes():
            notes.versions[self] = self.version

    def retrace(self) -> bool:
        """Like `forget`, but a concrete function that someone holds stays right."""
        functions, self.functions = list(self.functions), weakref.WeakSet()
        for function in functions:
            if (cache := vars(function)[_CACHE]) is not None:
                cache.clear()
        return bool(functions)

    def forget(self) -> bool:
        self.version += 1
        return self.retrace()

    @functools.cached_property
    def _mutex(self) -> tf.Tensor:
        with tf.init_scope():
            return tf.raw_ops.MutexV2(shared_name=f"keras_sparse_opt_{uuid.uuid4().hex}")

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """Waits for the step that a running graph is taking, and holds back its next one."""
        if not self.running or self._locks:  # only the holder of the tables' lock comes here
            yield
            return
        self._locks.append(tf.raw_ops.MutexLock(mutex=self._mutex))
        try:
            yield
        finally:
            self._locks.clear()  # which releases it

    def locked_call(self, call: Callable[[], Any], inputs: list[tf.Tensor]) -> Any:
        """Puts the call of a step into a graph, under the same mutex."""
        graph = tf.compat.v1.get_default_graph()
        with tf.control_dependencies(inputs):  # their source may be waiting to read the table
            lock = tf.raw_ops.MutexLock(mutex=self._mutex)
        known = len(graph.get_operations())
        with tf.control_dependencies([lock]):
            result = call()
        with tf.control_dependencies(graph.get_operations()[known:]):
            tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        return result


@dataclasses.dataclass(eq=False)
class Notes:
    """The effects of one graph, its own and those of the graphs that it calls.

    Attributes:
        reads: The guard's watches of the variables that it uses as if no step were pending.
        steps: The tables on which it may leave steps pending. It catches up before it reads those.
        looks_up: The tables whose look-ups it catches up, by their stamps.
        current: Each (graph or branch, replica, table) that it has caught up since its last step.
        versions: The optimizers whose Python values it holds.
        needs_lock: It does either outside `locked_call`, so all of its call must hold their lock.
        has_mutex: It has a `locked_call`.
        after_call: What to call after each call of it.
    """

    reads: set[Any] = dataclasses.field(default_factory=set)
    steps: dict[Deferred, None] = dataclasses.field(default_factory=dict)
    looks_up: dict[Deferred, None] = dataclasses.field(default_factory=dict)
    current: set[Any] = dataclasses.field(default_factory=set)
    versions: dict[TensorFlowTraces, int] = dataclasses.field(default_factory=dict)
    needs_lock: bool = False
    has_mutex: bool = False
    after_call: set[Callable[[], None]] = dataclasses.field(default_factory=set)

    @property
    def tables(self) -> list[Deferred]:
        return list(self.steps | self.looks_up)

    def claim(self, table: Deferred) -> bool:
        """Whether it may leave steps pending. An earlier read could be in a loop with the step."""
        if not any(watch.table is table for watch in self.reads):
            self.steps[table] = None
            self.current.clear()
            table.traces.note()
        return table in self.steps


def current_notes() -> Notes | None:
    """Returns the notes of the innermost function that is being traced, if one is."""
    if not tf.inside_function():
        return None
    graph = tf.compat.v1.get_default_graph()
    while graph.is_control_flow_graph and graph.outer_graph.building_function:
        graph = graph.outer_graph
    if not hasattr(graph, _NOTES):
        setattr(graph, _NOTES, Notes())
    return getattr(graph, _NOTES)


def traces_of(table: Deferred) -> TensorFlowTraces:
    return cast(TensorFlowTraces, table.traces)


@functools.cache
def install() -> None:
    transform.CONCRETE_FUNCTION_CALLBACKS.append(_bracket)


def _bracket(function: Any) -> None:
    """Wraps each new concrete function that has notes. TensorFlow calls it back."""
    if (notes := getattr(function.graph, _NOTES, None)) is None:
        return
    options = next(
        f.f_locals["tracing_options"]
        for f in keras_internals.frames()
        if "tracing_options" in f.f_code.co_varnames
    )
    for traces in notes.versions:
        notes.versions[traces] = traces.version  # the trace may have built the optimizer
        traces.functions.add(function)
        vars(function)[_CACHE] = options.function_cache
    Patches().extend(function, _Bracketed)


class _Bracketed:
    def _call_flat(self: Any, tensor_inputs: list[tf.Tensor], *args: Any, **kwargs: Any) -> Any:
        notes = getattr(self.graph, _NOTES)
        if any(traces.version != version for traces, version in notes.versions.items()):
            raise ValueError(OUTDATED_TRACE)
        call = functools.partial(super()._call_flat, tensor_inputs, *args, **kwargs)  # type: ignore[misc]
        for watch in notes.reads:
            watch.before_access()
        if outer := current_notes():
            return _add_call(outer, notes, call, tensor_inputs)
        result = _run_steps(self.graph, notes, call) if notes.tables else call()
        for function in notes.after_call:
            function()
        return result


def _run_steps(graph: tf.Graph, notes: Notes, call: Callable[[], Any]) -> Any:
    """A graph that waits for data between steps lets go of the lock, or its source might hang."""
    with contextlib.ExitStack() as running, contextlib.ExitStack() as locks:
        for table in notes.tables:
            locks.enter_context(table.lock)
        for table in notes.steps:
            running.enter_context(table.running_step())
        for traces in {traces_of(table) for table in notes.tables}:
            if notes.needs_lock and not notes.has_mutex and traces.running:
                locks.enter_context(traces.between_steps())
            traces.running.append(graph)
            running.callback(traces.running.remove, graph)
        if not notes.needs_lock:
            locks.close()
        return call()


def _add_call(outer: Notes, notes: Notes, call: Callable[[], Any], inputs: list[tf.Tensor]) -> Any:
    outer.versions.update(notes.versions)
    outer.looks_up.update(notes.looks_up)
    outer.after_call.update(notes.after_call)
    refused = [table for table in notes.steps if not outer.claim(table)]
    in_replica = tf.distribute.has_strategy() and tf.distribute.get_replica_context()
    if notes.needs_lock and not (notes.has_mutex or refused or is_in_xla() or in_replica):
        outer.has_mutex = True
        for traces in sorted({traces_of(table) for table in notes.tables}, key=id):
            call = functools.partial(traces.locked_call, call, inputs)
    else:
        outer.needs_lock |= notes.needs_lock or bool(refused)
        outer.has_mutex |= notes.has_mutex
    result = call()
    for table in refused:
        table.trace_catch_up()
    return result


def calls_python(graph: tf.Graph) -> bool:
    """Whether a step in it may wait for Python code other than ours."""
    definition, notes = graph.as_graph_def(), getattr(graph, _NOTES)
    nodes = [*definition.node, *(n for each in definition.library.function for n in each.node_def)]
    kinds = ("PyFunc", "EagerPyFunc", *["IteratorGetNext"] * notes.needs_lock)
    return any(node.op.startswith(kinds) and KERNEL_CALL not in node.name for node in nodes)
