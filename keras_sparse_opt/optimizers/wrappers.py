"""The optimizers that hand their variables on to others, ours or stock."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
from keras import ops

from keras_sparse_opt.core import checks, interrupts, stock
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows, with_values
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of
from keras_sparse_opt.optimizers.interface import RowOptimizer, deferred_tables_in, updaters_in
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.engine import forced_path
from keras_sparse_opt.runtime.intake import take_in
from keras_sparse_opt.runtime.row_access import is_inside
from keras_sparse_opt.saving.config import register, serialised, with_public_names

_OPTIONS = (
    *("weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "ema_overwrite_frequency"),
    *("loss_scale_factor", "gradient_accumulation_steps", "table_l2", "frozen_rows"),
)


def _belongs_inside(default: Any = None) -> checks.Check:
    def check(name: str, value: Any) -> Any:
        if value is not default and (default is None or value != default):
            raise ValueError(
                f"Expected `{name}` to be set on an inner optimizer, which takes the step. "
                f"Received: {name}={value!r} on its wrapper."
            )
        return value

    return check


class Wrapper(RowOptimizer):
    """An optimizer that hands its variables on to others, ours or stock."""

    _checks: ClassVar = {
        **dict.fromkeys(_OPTIONS, _belongs_inside()),
        "use_ema": _belongs_inside(False),
        "ema_momentum": _belongs_inside(0.99),
    }

    def build(self, var_list: Sequence[Variable]) -> None:
        super().build(var_list)

    @property
    def variables(self) -> list[Variable]:
        """The variables, each once, though inner optimizers may share an argument's."""
        return list({id(variable): variable for variable in super().variables}.values())

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in internals.ALIASES]

    def get_config(self) -> dict[str, Any]:
        return with_public_names(serialised(super().get_config(), self._checks))

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        for leaf in (leaf for leaf in stock.leaves_of(self) if leaf.built):
            # If every step overflowed, a stock optimizer's averages are still zeros.
            if isinstance(leaf, RowOptimizer) or not leaf.use_ema or internals.step_count(leaf):
                leaf.finalize_variable_values(stock.trained_by(leaf, var_list))

    def _step(self, grads: list[Any], variables: list[Variable], may_be_empty: bool) -> None:
        backend, forced = current_backend(), forced_path()
        with backend.guard.stored(deferred_tables_in(self)):
            gradients = [
                grad
                if internals.is_overwritten(self, variable)
                else take_in(backend, grad, variable, self._findings, forced)
                for grad, variable in zip(grads, variables, strict=True)
            ]
            with interrupts.held_back():
                self._route(gradients, variables)


def _hand_on(inner: Any, gradients: list[Any], variables: list[Variable]) -> None:
    if isinstance(inner, RowOptimizer):
        return inner.apply(gradients, variables)
    # Stock optimizers take repeated ids wrongly on TensorFlow, and no rows elsewhere.
    gradients = list(map(_plain, gradients, variables))
    with current_backend().guard.foreign():
        inner.apply(gradients, variables)


def _plain(gradient: Gradient | Tensor, variable: Variable) -> Tensor:
    if isinstance(gradient, Rows):
        gradient = Dense(current_backend().rows.densify(gradient, variable))
    return (
        ops.cast(gradient.values, dtype_of(variable)) if isinstance(gradient, Dense) else gradient
    )


@register
class LossScaleOptimizer(Wrapper, keras.optimizers.LossScaleOptimizer):
    """Keras's `LossScaleOptimizer`, without its passes over the table.

    Use it under `mixed_float16`, where `compile` would otherwise add Keras's own, and build each
    table as `Embedding(..., dtype="float32")`. A step with a gradient that isn't finite, on any
    replica, halves the scale and changes nothing else.

    Args:
        inner_optimizer: One of our optimizers, or a `kso.MultiOptimizer`.
        initial_scale: The scale to start from.
        dynamic_growth_steps: The number of finite steps in a row after which the scale doubles.
        name: The optimizer's name.
        **kwargs: Keras's common arguments at their defaults, as its older configs hold them.

    Example:

    >>> table = keras.Variable([1.0, 1.0])
    >>> optimizer = kso.LossScaleOptimizer(kso.SGD(0.5), initial_scale=1024.0)
    >>> optimizer.apply([kso.RowGradient([1], [1024.0])], [table])
    >>> optimizer.apply([kso.RowGradient([0], [float("inf")])], [table])
    >>> print(table.numpy(), optimizer.dynamic_scale.numpy())
    [1.  0.5] 512.0
    """

    # Keras's wrapper has a version of its own, which branches on dense gradients.
    stateless_apply = keras.optimizers.Optimizer.stateless_apply

    _checks: ClassVar = {
        "initial_scale": checks.positive,
        "dynamic_growth_steps": checks.at_least(1),
    }

    def __init__(
        self,
        inner_optimizer: keras.optimizers.Optimizer,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(inner_optimizer, initial_scale, dynamic_growth_steps, name, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Passes on `optimizers`, by which Keras's callbacks reach a `MultiOptimizer`'s rates.

        A property would show in `dir`, and Keras would then load each of them a second time.
        """
        if name == "optimizers":
            return self.inner_optimizer.optimizers
        return super().__getattr__(name)

    def _follow_argument(self, name: str, old: Any) -> None:
        if self.built and name in ("initial_scale", "inner_optimizer"):
            raise ValueError(
                f"Expected `{name}` to be set before `build`. Received: a new value after it. "
                "Assign to `dynamic_scale`, or make a new optimizer."
            )

    def _route(self, gradients: list[Any], variables: list[Variable]) -> None:
        backend, storage = current_backend(), current_backend().storage
        probes = []
        for gradient, variable in zip(gradients, variables, strict=True):
            if gradient is not None:
                with storage.on_device_of(variable):
                    probes.append(_nan_unless_finite(gradient, variable))
        probe = ops.sum(ops.stack(probes)) if probes else ops.zeros(())

        def step() -> None:
            scale, moved = storage.read(self.dynamic_scale), storage.to_device_of
            unscaled = [
                with_values(
                    g, g.values / moved(storage.tensor(scale, dtype_of(g.values)), variable)
                )
                if isinstance(g, Rows | Dense)
                else g
                for g, variable in zip(gradients, variables, strict=True)
            ]
            _hand_on(self.inner_optimizer, unscaled, variables)

        written = [*internals.trained_variables(self), *self.variables]
        finite = backend.replicas.run_if_all(backend.control, probe == 0, step, written)
        backend.replicas.on_each(functools.partial(self._adjust_scale, finite), variables)

    def _adjust_scale(self, finite: Tensor) -> None:
        storage = current_backend().storage
        streak, scale = storage.read(self.step_counter) + 1, storage.read(self.dynamic_scale)
        grows = streak >= self.dynamic_growth_steps
        count = storage.read(skipped := internals.step_variable(self))  # Keras's has no other use
        storage.write(self.step_counter, streak * storage.tensor(finite & ~grows, dtype_of(streak)))
        storage.write(
            self.dynamic_scale, scale * ops.where(finite, ops.where(grows, 2.0, 1.0), 0.5)
        )
        storage.write(skipped, count + storage.tensor(~finite, dtype_of(count)))
        self._arguments.traces.mark(self.step_counter)


def _nan_unless_finite(gradient: Any, variable: Variable) -> Tensor:
    """Zero times a value is NaN just where the value is not finite."""
    total = ops.sum((gradient.values if isinstance(gradient, Rows | Dense) else gradient) * 0)
    if isinstance(gradient, Rows) and gradient.pooling and gradient.pooling.weights is not None:
        is_real = is_inside(gradient.ids, variable.shape[0])
        total += ops.sum(ops.where(is_real, gradient.pooling.weights, 0.0) * 0)
    return current_backend().storage.tensor(total, "float32")


@register
class MultiOptimizer(Wrapper, stock.MultiOptimizer):
    """Keras's `MultiOptimizer`, which also keeps tables on rows on torch.

    As in Keras, the learning rate, clipping and weight decay belong to each inner optimizer: this
    one has no `learning_rate`, and a `global_clipnorm` spans one inner optimizer's variables.

    Args:
        optimizer_map: A `kso.OptimizerMap`, or a function from a variable to its
            optimizer.
        loss_scale_factor: A fixed loss scale, which replaces those of the inner optimizers.
        name: The optimizer's name.

    Example:

    >>> rules = kso.OptimizerMap(keras.optimizers.Adam())
    >>> rules[".*embeddings"] = kso.Adagrad(0.05)
    >>> model = keras.Sequential([keras.layers.Embedding(100, 8), keras.layers.Dense(1)])
    >>> model.compile(optimizer=kso.MultiOptimizer(rules), loss="mse")
    """

    _checks: ClassVar = {"loss_scale_factor": checks.loss_scale}

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        if self._store.waiting and not self.optimizers:
            warnings.warn(
                f"The inner optimizers of '{self.name}' keep their own state, since a function "
                "chooses them at `build`. Call `optimizer.build` before `load_weights`.",
                stacklevel=2,
            )

    def _route(self, gradients: list[Any], variables: list[Variable]) -> None:
        owners = [internals.owner_of(self, variable) for variable in variables]
        for index, inner in enumerate(self.optimizers):
            places = [place for place, owner in enumerate(owners) if owner == index]
            share = [gradients[i] for i in places], [variables[i] for i in places]
            if any(gradient is not None for gradient in share[0]):
                _hand_on(inner, *share)
            elif places and isinstance(inner, RowOptimizer):  # another replica may have their rows
                for updater in updaters_in(inner):
                    updater.optimizer._checked_step(*share, may_be_empty=True)
        if all(gradient is None for gradient in gradients):
            internals.complain_of_missing(self, gradients, variables)  # raises
        current_backend().replicas.on_each(self._arguments.count_step, variables)
