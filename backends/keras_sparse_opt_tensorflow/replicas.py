"""`tf.distribute`: every replica gets the summed gradients, and steps its own copy."""

import contextvars
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows, with_values
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.interface import Control, Replicas
from keras_sparse_opt.runtime.row_access import RowAccess
from keras_sparse_opt.runtime.shards import Shards
from keras_sparse_opt_tensorflow.storage import is_mirrored, tf_variable


class TensorFlowShards(Shards):
    def placement(self, size: int, block: int) -> None:
        if tf.distribute.has_strategy():
            raise NotImplementedError(
                "Expected `sharded=True` on torch or JAX. Received: a `tf.distribute` strategy, "
                "and those that Keras's `fit` works with keep a whole copy of each variable. Use "
                "one of those backends, or leave `sharded` out."
            )


class TensorFlowReplicas(Replicas):
    def __init__(self, rows: RowAccess) -> None:
        self.rows = rows

    def prepare_averages(self, optimizer: keras.optimizers.Optimizer) -> None:
        keras_internals.wrap_strategy(optimizer, SwappingStrategy)

    def exchange(
        self, gradients: Sequence[Gradient | None], variables: Sequence[Variable]
    ) -> Sequence[Gradient | None]:
        if (replica := _context()) is None:
            return gradients
        dense = [gradient.values for gradient in gradients if isinstance(gradient, Dense)]
        sums = iter(replica.all_reduce(tf.distribute.ReduceOp.SUM, dense) if dense else ())
        result: list[Gradient | None] = []
        for gradient, variable in zip(gradients, variables, strict=True):
            if isinstance(gradient, Rows):
                rows = self.rows.merge(gradient, variable.shape[0])
                ids, values = replica.all_gather((tf.cast(rows.ids, tf.int64), rows.values), axis=0)
                result.append(Rows(ids, values, inside=rows.inside, cause=gradient.cause))
            else:
                result.append(gradient and with_values(gradient, next(sums)))
        return result

    def see_different_batches(self) -> bool:
        return _context() is not None

    def spans_processes(self, variable: Variable) -> bool:
        return _of_several_workers(variable) is not None

    def is_chief(self, variable: Variable) -> bool:
        strategy = _of_several_workers(variable)
        return strategy is None or strategy.extended.should_checkpoint

    def wait_for_all(self, variable: Variable) -> None:
        if strategy := _of_several_workers(variable):
            strategy.reduce("SUM", strategy.run(lambda: tf.constant(0.0)), axis=None).numpy()

    def on_each(self, function: Callable[[], None], variables: Sequence[Variable]) -> None:
        if not variables:
            return function()
        replica, first = _context(), variables[0]
        if is_mirrored(first):
            is_inside_run = tf.distribute.has_strategy() and tf.distribute.get_replica_context()
            if is_inside_run:
                function()
            else:
                tf_variable(first).distribute_strategy.run(_for_any_thread(function))
        # With one copy for all replicas, as under `CentralStorageStrategy`, one of them steps it.
        elif replica is None or tf.get_static_value(replica.replica_id_in_sync_group) == 0:
            function()

    def run_if_all(
        self,
        control: Control,
        flag: Tensor,
        function: Callable[[], None],
        variables: Sequence[Variable],
    ) -> Tensor:
        if (replica := _context()) is None:
            return super().run_if_all(control, flag, function, variables)
        failures = replica.all_reduce(tf.distribute.ReduceOp.SUM, 1 - tf.cast(flag, tf.float32))

        # A replica can't branch around an exchange, so all of them branch together.
        def branch(strategy: Any, failures: Any, functions: Any) -> None:
            def run() -> None:
                strategy.extended.call_for_each_replica(lambda call: call(), args=(functions,))

            tf.cond(strategy.experimental_local_results(failures)[0] == 0, run, lambda: None)

        replica.merge_call(branch, args=(failures, _for_any_thread(function)))
        return failures == 0


def _for_any_thread(function: Callable[[], None]) -> Callable[[], None]:
    """A strategy runs each replica in a thread of its own, which lacks our context variables."""
    context = contextvars.copy_context()
    return lambda: context.copy().run(function)


def _of_several_workers(variable: Variable) -> Any:
    strategy = tf_variable(variable).distribute_strategy if is_mirrored(variable) else None
    return strategy if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) else None


def _context() -> Any:
    """The replica context, if this is one of several replicas."""
    context = tf.distribute.get_replica_context()
    return context if context is not None and context.num_replicas_in_sync > 1 else None


class _Proxy:
    def __init__(self, target: Any) -> None:
        self.target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)


class SwappingStrategy(_Proxy):
    """Lets `SwapEMAWeights` swap a 16-bit variable with its float32 average.

    On TensorFlow that callback adds and subtracts the two, through the optimizer's strategy. So
    this proxy's `extended.update` takes variables of two dtypes.
    """

    def __init__(self, strategy: Any) -> None:
        super().__init__(strategy)
        self.extended = _Extended(strategy.extended)


class _Extended(_Proxy):
    def __init__(self, extended: Any) -> None:
        super().__init__(extended)
        self.is_last = itertools.cycle([False, False, True])

    def update(
        self, variable: Any, function: Callable[..., Any], args: Any = (), **options: Any
    ) -> Any:
        if all(getattr(each, "dtype", variable.dtype) == variable.dtype for each in args):
            return self.target.update(variable, function, args, **options)
        (other,) = args
        if variable.dtype == tf.float32:  # the average takes the weight's value
            return self.target.update(variable, function, [tf.cast(other, tf.float32)], **options)
        if next(self.is_last):  # 16 bits would round the swap's three sums, so none is taken
            weight, average = tf.cast(variable, tf.float32), tf.cast(other, variable.dtype)
            variable.assign(average)
            other.assign(weight)
        return None
