"""Guards lagging variables from graphs, which read them long after Python has traced the read.

A graph that only reads gets a call-time capture: Python catches up before each call, and the graph
holds nothing of it, so it can be exported. A graph that also steps must catch up inside itself.

Private API: a graph's `capture_call_time_value`, `function_captures` and `is_control_flow_graph`.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt.runtime import guard
from keras_sparse_opt_tensorflow import retracing
from keras_sparse_opt_tensorflow.internals import eager_mode, is_saving

_STEPS = "keras_sparse_opt steps"


class TensorFlowGuard(guard.Guard):
    is_eager = False

    def covered(self, cls: type) -> type:
        return _covered(cls)

    def serve(self, table: Variable, catch_up: Callable[[], None], in_step: bool) -> None:
        if in_step or is_saving() or not tf.inside_function() or _is_marked(_STEPS):
            return catch_up()
        with tf.init_scope():
            catch_up()
        _mark(_reads(table), functools.partial(guard.call_back, table))

    @contextlib.contextmanager
    def catching_up(self) -> Iterator[None]:
        with super().catching_up(), eager_mode() if is_saving() else contextlib.nullcontext():
            yield

    def may_lag(self, table: Variable) -> bool:
        """A read that is served only before the graph's call could be in a loop with the step."""
        if not super().may_lag(table) or _is_marked(_reads(table)):
            return False
        _mark(_STEPS, lambda: None)
        return True

    def forget_readers(self, tables: Sequence[Variable]) -> None:
        retracing.forget_traces_of(tables)


@functools.cache
def _covered(cls: type) -> type:
    class Covered(guard.covered(cls)):  # type: ignore[misc]
        @property
        def handle(self) -> Any:
            """A gradient tape asks for this just to identify the variable."""
            return keras_internals.stored_value(self).handle

    Covered.__name__ = Covered.__qualname__ = cls.__name__
    return Covered


def _reads(table: Variable) -> str:
    return f"keras_sparse_opt reads {id(table)}"


def _functions() -> Iterator[Any]:
    """The graphs of the `tf.function`s that are being traced."""
    graph = tf.compat.v1.get_default_graph()
    while tf.inside_function() and graph.building_function:
        if not graph.is_control_flow_graph:
            yield graph
        graph = graph.outer_graph


def _mark(key: Hashable, before_each_call: Callable[[], None]) -> None:
    """TensorFlow hands the mark on to any function that calls one of these."""
    with tf.init_scope():
        unused = tf.constant(0.0)

    def closure() -> tf.Tensor:
        before_each_call()
        return unused

    for graph in list(_functions()):
        with graph.as_default():
            graph.capture_call_time_value(closure, tf.TensorSpec(()), key, default_value=unused)


def _is_marked(key: Hashable) -> bool:
    return any(key in graph.function_captures.by_ref_external for graph in _functions())
