"""The steppers of `LossScaleOptimizer` and `MultiOptimizer`, which hand gradients on to others."""

import abc
import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_sparse_opt.core import interrupts, settings, stock
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows, with_values
from keras_sparse_opt.core.per_table import is_table
from keras_sparse_opt.core.tensors import ITEM_BYTES, Tensor, Variable, dtype_of, path_of
from keras_sparse_opt.parts.interface import RowOptimizer, parts_of
from keras_sparse_opt.parts.stepper import Stepper
from keras_sparse_opt.parts.updater import Updater
from keras_sparse_opt.runtime import backend
from keras_sparse_opt.runtime.intake import take_in
from keras_sparse_opt.runtime.row_access import is_inside
from keras_sparse_opt.state.rows import RowArrays
from keras_sparse_opt.training.report import VariableSummary


class Router(Stepper):
    """The inner optimizers may be ours or stock."""

    @abc.abstractmethod
    def route(self, gradients: list[Any], variables: list[Variable]) -> None:
        """Takes the step, with gradients that have all been checked."""

    def apply(self, grads: list[Any], variables: Sequence[Variable] | None) -> None:
        backend, forced = self.backend, settings.forced_path()
        variables = self.checked_variables(grads, variables)
        with backend.guard.stored(self.deferred_tables()):
            gradients = [
                grad
                if internals.is_overwritten(self.optimizer, variable)
                else take_in(backend, grad, variable, self.findings, forced)
                for grad, variable in zip(grads, variables, strict=True)
            ]
            with interrupts.held_back():
                self.route(gradients, variables)

    def hand_on(self, inner: Any, gradients: list[Any], variables: list[Variable]) -> None:
        if isinstance(inner, RowOptimizer):
            return inner.apply(gradients, variables)
        # Stock optimizers take repeated ids wrongly on TensorFlow, and no rows elsewhere.
        gradients = [self._plain(g, v) for g, v in zip(gradients, variables, strict=True)]
        with self.backend.guard.foreign():
            inner.apply(gradients, variables)

    def _plain(self, gradient: Gradient | Tensor, variable: Variable) -> Tensor:
        if isinstance(gradient, Rows):
            gradient = Dense(self.backend.rows.densify(gradient, variable))
        if isinstance(gradient, Dense):
            return ops.cast(gradient.values, dtype_of(variable))
        return gradient

    def follow_argument(self, name: str, old: Any) -> None:
        pass

    def _leaves(self) -> list[keras.optimizers.Optimizer]:
        return [leaf for leaf in stock.leaves_of(self.optimizer) if leaf.built]

    def updaters(self) -> list[Updater]:
        ours = [leaf for leaf in self._leaves() if isinstance(leaf, RowOptimizer)]
        return [updater for leaf in ours for updater in parts_of(leaf).stepper.updaters()]

    def finalize(self, variables: Sequence[Variable]) -> None:
        for leaf in self._leaves():
            # If every step overflowed, a stock optimizer's averages are still zeros.
            averages = leaf.use_ema and not isinstance(leaf, RowOptimizer)
            if not averages or internals.step_variable(leaf).numpy() > 0:
                leaf.finalize_variable_values(stock.trained_by(leaf, variables))

    def state_for(self, variable: Variable) -> RowArrays | None:
        (leaf,) = [leaf for leaf in self._leaves() if stock.trained_by(leaf, [variable])]
        return state_in(leaf, variable)

    def summary_lines(self) -> list[VariableSummary]:
        return [line for leaf in self._leaves() for line in _lines_of(leaf)]


def state_in(leaf: keras.optimizers.Optimizer, variable: Variable) -> RowArrays | None:
    """The state that a built optimizer, ours or stock, keeps for one of its variables."""
    if isinstance(leaf, RowOptimizer):
        return parts_of(leaf).stepper.state_for(variable)
    if internals.is_overwritten(leaf, variable):
        return None
    return RowArrays(backend.current(), leaf, variable, stock.stock_state(leaf, variable))


def _lines_of(leaf: keras.optimizers.Optimizer) -> list[VariableSummary]:
    if isinstance(leaf, RowOptimizer):
        return parts_of(leaf).stepper.summary_lines()
    lines, reason = [], f"Keras's {type(leaf).__name__} updates it"
    for variable in internals.trained_variables(leaf):
        arrays = stock.stock_state(leaf, variable).values()
        size = sum(math.prod(array.shape) * ITEM_BYTES[dtype_of(array)] for array in arrays)
        idle_rows = "stepped" if is_table(variable, None) else None
        lines.append(VariableSummary(path_of(variable), "dense", "stock", size, reason, idle_rows))
    return lines


class MultiRouter(Router):
    """Gives each inner optimizer its own variables."""

    def route(self, gradients: list[Any], variables: list[Variable]) -> None:
        owners = [internals.owner_of(self.optimizer, variable) for variable in variables]
        for index, inner in enumerate(self.optimizer.optimizers):
            own = [i for i, owner in enumerate(owners) if owner == index]
            own_gradients, own_variables = [gradients[i] for i in own], [variables[i] for i in own]
            if any(gradient is not None for gradient in own_gradients):
                self.hand_on(inner, own_gradients, own_variables)
            elif own and isinstance(inner, RowOptimizer):  # another replica may have rows for them
                for updater in parts_of(inner).stepper.updaters():
                    updater.apply(own_gradients, own_variables, may_be_empty=True)
        if all(gradient is None for gradient in gradients):
            internals.complain_of_missing(self.optimizer, gradients, variables)  # raises
        self.backend.replicas.on_each(self.count_step, variables)


class LossScaler(Router):
    """Unscales the gradients, and hands them on if they are finite on every replica."""

    def follow_argument(self, name: str, old: Any) -> None:
        if self.optimizer.built and name in ("initial_scale", "inner_optimizer"):
            raise ValueError(
                f"Expected `{name}` to be set before `build`. Received: a new value after it. "
                "Assign to `dynamic_scale`, or make a new optimizer."
            )

    def route(self, gradients: list[Any], variables: list[Variable]) -> None:
        optimizer, backend, storage = self.optimizer, self.backend, self.backend.storage
        probe = ops.zeros((), "float32")
        for gradient, variable in zip(gradients, variables, strict=True):
            if gradient is not None:
                with storage.on_device_of(variable):
                    own = _nan_unless_finite(gradient, variable)
                probe = ops.add(probe, own)

        def step() -> None:
            scale, moved = storage.read(optimizer.dynamic_scale), storage.to_device_of
            unscaled = [
                with_values(g, g.values / moved(ops.cast(scale, dtype_of(g.values)), variable))
                if isinstance(g, Rows | Dense)
                else g
                for g, variable in zip(gradients, variables, strict=True)
            ]
            self.hand_on(optimizer.inner_optimizer, unscaled, variables)

        written = [*internals.trained_variables(optimizer), *optimizer.variables]
        finite = backend.replicas.run_if_all(backend.control, probe == 0, step, written)
        backend.replicas.on_each(functools.partial(self._adjust_scale, finite), variables)

    def _adjust_scale(self, finite: Tensor) -> None:
        optimizer, storage = self.optimizer, self.backend.storage
        streak, scale = (
            storage.read(optimizer.step_counter) + 1,
            storage.read(optimizer.dynamic_scale),
        )
        grows = streak >= optimizer.dynamic_growth_steps
        goes_on = ops.logical_and(finite, ops.logical_not(grows))
        storage.write(optimizer.step_counter, ops.where(goes_on, streak, 0))
        scale = ops.where(finite, ops.where(grows, scale * 2, scale), scale / 2)
        storage.write(optimizer.dynamic_scale, scale)
        skipped = internals.step_variable(optimizer)  # Keras's wrapper has no other use for it
        count = storage.read(skipped)
        storage.write(skipped, ops.cast(ops.where(finite, count, count + 1), dtype_of(skipped)))
        self.arguments.traces.mark(optimizer.step_counter)


def _nan_unless_finite(gradient: Any, variable: Variable) -> Tensor:
    """Zero times a value is NaN just where the value is not finite."""
    total = ops.sum((gradient.values if isinstance(gradient, Rows | Dense) else gradient) * 0)
    if isinstance(gradient, Rows) and gradient.pooling and gradient.pooling.weights is not None:
        is_real = is_inside(gradient.ids, variable.shape[0])
        total += ops.sum(ops.where(is_real, gradient.pooling.weights, 0.0) * 0)
    return ops.cast(total, "float32")
