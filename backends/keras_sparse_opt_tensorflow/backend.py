"""The backend interface on TensorFlow."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from keras_sparse_opt import backend, causes
from keras_sparse_opt.formula import Update
from keras_sparse_opt.gradients import Dense, Gradient, Rows
from keras_sparse_opt.tensors import Tensor, Variable
from keras_sparse_opt_tensorflow import bridge, ordering, replicas, resource_ops, retracing
from keras_sparse_opt_tensorflow.internals import is_in_xla, is_saving
from keras_sparse_opt_tensorflow.rows import TensorFlowRows
from keras_sparse_opt_tensorflow.variables import device_type, native

if TYPE_CHECKING:
    from keras_sparse_opt.kernel.launch import Launch, Operands


class Backend(backend.Backend):
    row_access = TensorFlowRows

    def __init__(self) -> None:
        super().__init__()
        with tf.init_scope():  # a Python lock would guard a graph's tracing, and not its runs
            self._section = tf.CriticalSection(shared_name="keras_sparse_opt")

    def capture(self, gradient: Any, variable: Variable, findings: backend.Findings) -> Gradient:
        if isinstance(gradient, tf.SparseTensor):
            return Dense(tf.scatter_nd(gradient.indices, gradient.values, gradient.dense_shape))
        if not isinstance(gradient, tf.IndexedSlices):
            return Dense(gradient)
        ids, values = tf.convert_to_tensor(gradient.indices), tf.convert_to_tensor(gradient.values)
        if ids.shape.rank is None:
            ids = tf.ensure_shape(ids, [None])
        # The gradient of a look-up ends in a reshape, unless the table was cast before it.
        op = values.op if tf.is_symbolic_tensor(values) else None
        was_cast = op is not None and op.type == "Cast" and "gradient_tape/" in op.name
        cause = causes.CAST if was_cast and not is_in_xla() else None
        return Rows(ids, ordering.after_lookups(values, variable), cause=cause)

    def tensor(self, value: Any, dtype: str | None = None) -> Tensor:
        if isinstance(value, tf.Tensor):
            return tf.cast(value, dtype) if dtype else value
        return tf.convert_to_tensor(super().tensor(value, dtype))  # a cast leaves a variable be

    def at_hand(self, tensor: Tensor) -> np.ndarray | None:
        return np.asarray(tensor) if tf.executing_eagerly() else None

    def beside(self, variable: Variable) -> contextlib.AbstractContextManager[Any]:
        own = native(variable)
        if not replicas.is_mirrored(variable):
            return tf.device(own.device)
        return (
            contextlib.nullcontext()
            if tf.distribute.has_strategy()
            else own.distribute_strategy.scope()
        )

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        return tf.init_scope()

    def read(self, variable: Variable) -> Tensor:
        return tf.convert_to_tensor(native(variable))

    def write(self, variable: Variable, value: Tensor) -> None:
        tf.raw_ops.AssignVariableOp(resource=native(variable).handle, value=value)

    def kernel_obstacle(self, update: Update) -> str:
        if is_in_xla():
            return "XLA can't call the CPU kernel"
        if is_saving():
            return "a SavedModel can't hold a call to the CPU kernel"
        if tf.distribute.has_strategy() or any(map(replicas.is_mirrored, update.variables)):
            return "the CPU kernel doesn't run under `tf.distribute`"
        if any(device_type(variable) != "CPU" for variable in update.variables):
            return "the CPU kernel serves the CPU alone"
        return ""

    def run_kernel(
        self, launch: "Launch", operands: "Operands", native: Callable[[], None]
    ) -> None:
        bridge.run(launch, operands)

    def run_own(self, updates: Sequence[Update], generic: Callable[[Update], None]) -> None:
        for update in updates:
            resource_ops.run(update, generic)

    @tf.autograph.experimental.do_not_convert
    def uncompiled(self, function: Callable[..., backend.Result], *args: Any) -> backend.Result:
        return function(*args)

    def is_tracing(self, variable: Variable) -> bool:
        return tf.inside_function()

    def forget_traces(self, variables: Sequence[Variable]) -> None:
        retracing.forget_traces_of(variables)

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

    def exchange(
        self, gradients: Sequence[Gradient | None], variables: Sequence[Variable]
    ) -> Sequence[Gradient | None]:
        return replicas.exchange(self.rows, gradients, variables)

    def on_replicas(self, function: Callable[[], None], variables: Sequence[Variable]) -> None:
        replicas.on_each(function, variables)

    def run_if_all(
        self, flag: Tensor, function: Callable[[], None], variables: Sequence[Variable]
    ) -> Tensor:
        if replica := replicas.context():
            return replicas.run_if_all(replica, flag, function)
        return super().run_if_all(flag, function, variables)
