"""Branches, locks and compiled steps on TensorFlow."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.interface import Control, Result, Traces
from keras_sparse_opt_tensorflow.graphs import TensorFlowTraces
from keras_sparse_opt_tensorflow.internals import is_in_xla

_MOST_EAGER_TRIPS = 50  # more take longer than to trace the loop


class TensorFlowControl(Control):
    transform_modules = tuple(
        f"tensorflow.python.ops.{n}" for n in ("custom_gradient", "parallel_for")
    )

    @functools.cached_property
    def _section(self) -> tf.CriticalSection:
        with tf.init_scope():  # a Python lock would guard a graph's tracing, and not its runs
            return tf.CriticalSection(shared_name="keras_sparse_opt")

    @tf.autograph.experimental.do_not_convert
    def uncompiled(self, function: Callable[..., Result], *args: Any) -> Result:
        return function(*args)

    def is_tracing(self, variable: Variable) -> bool:
        return tf.inside_function()

    def new_traces(self) -> Traces:
        return TensorFlowTraces()

    def repeat(
        self, count: int, function: Callable[[Tensor], None], variables: Sequence[Variable]
    ) -> None:
        def body(index: Tensor) -> list[Tensor]:
            function(index)
            return [index + 1]

        def loop() -> None:
            tf.while_loop(lambda index: index < count, body, [0], parallel_iterations=1)

        if count == 1 or (tf.executing_eagerly() and count <= _MOST_EAGER_TRIPS):
            return super().repeat(count, function, variables)
        (tf.function(loop, autograph=False) if tf.executing_eagerly() else loop)()

    def locked(self, function: Callable[[], None]) -> None:
        if is_in_xla():  # an XLA program locks its variables while it runs
            return function()

        def run() -> tf.Tensor:
            graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
            known = len(graph.get_operations()) if graph else 0
            function()
            # The lock is held until the result exists, so the result must wait for every write.
            with tf.control_dependencies(graph.get_operations()[known:] if graph else []):
                return tf.identity(tf.constant(0))

        self._section.execute(run, exclusive_resource_access=False)

    def run_if(
        self, flag: Tensor, function: Callable[[], None], variables: Sequence[Variable]
    ) -> None:
        if not is_in_xla():
            return tf.cond(flag, function, lambda: None)

        # A loop that runs at most once updates in place, where XLA copies the operands of a cond.
        def once(flag: Tensor) -> list[bool]:
            function()
            return [False]

        tf.while_loop(lambda flag: flag, once, [flag])
