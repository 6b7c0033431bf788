"""Dynamic loss scaling that keeps tables on rows."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_sparse_opt.core import checks, keras_internals
from keras_sparse_opt.core.gradients import Dense, Rows, with_values
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of
from keras_sparse_opt.optimizers.arguments import declared
from keras_sparse_opt.optimizers.config import register
from keras_sparse_opt.optimizers.wrapping import Wrapper
from keras_sparse_opt.runtime.row_access import is_inside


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

    _checks = declared(initial_scale=checks.positive, dynamic_growth_steps=checks.at_least(1))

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
        """Keras's callbacks look for `optimizers` to reach the rates inside a `MultiOptimizer`.

        A property would show in `dir`, and Keras would then load each of them a second time.
        """
        if name == "optimizers":
            return self.inner_optimizer.optimizers
        return object.__getattribute__(self, name)

    def _accept(self, name: str, old: Any) -> None:
        if self.built and name in ("initial_scale", "inner_optimizer"):
            raise ValueError(
                f"Expected `{name}` to be set before `build`. Received: a new value after it. "
                "Assign to `dynamic_scale`, or make a new optimizer."
            )

    def _inner(self) -> list[keras.optimizers.Optimizer]:
        return [self.inner_optimizer]

    def _apply(self, grads: list[Any], variables: Sequence[Variable] | None) -> None:
        backend, variables = self._backend, self._variables_for(grads, variables)
        gradients = self._taken_in(grads, variables)
        probe = ops.zeros((), "float32")
        for gradient, variable in zip(gradients, variables, strict=True):
            if gradient is not None:
                with backend.storage.on_device_of(variable):
                    own = _nan_unless_finite(gradient, variable)
                probe = ops.add(probe, own)

        def step() -> None:
            scale, moved = backend.storage.read(self.dynamic_scale), backend.storage.to_device_of
            unscaled = [
                with_values(g, g.values / moved(ops.cast(scale, dtype_of(g.values)), variable))
                if isinstance(g, Rows | Dense)
                else g
                for g, variable in zip(gradients, variables, strict=True)
            ]
            self._hand_on(self.inner_optimizer, unscaled, variables)

        written = [*keras_internals.trained_variables(self), *self.variables]
        finite = backend.replicas.run_if_all(backend.control, probe == 0, step, written)
        backend.replicas.on_each(functools.partial(self._adjust_scale, finite), variables)

    def _adjust_scale(self, finite: Tensor) -> None:
        backend = self._backend
        streak, scale = (
            backend.storage.read(self.step_counter) + 1,
            backend.storage.read(self.dynamic_scale),
        )
        grows = streak >= self.dynamic_growth_steps
        goes_on = ops.logical_and(finite, ops.logical_not(grows))
        backend.storage.write(self.step_counter, ops.where(goes_on, streak, 0))
        backend.storage.write(
            self.dynamic_scale, ops.where(finite, ops.where(grows, scale * 2, scale), scale / 2)
        )


def _nan_unless_finite(gradient: Any, variable: Variable) -> Tensor:
    """Zero times a value is NaN just where the value is not finite."""
    total = ops.sum((gradient.values if isinstance(gradient, Rows | Dense) else gradient) * 0)
    if isinstance(gradient, Rows) and gradient.pooling and gradient.pooling.weights is not None:
        is_real = is_inside(gradient.ids, variable.shape[0])
        total += ops.sum(ops.where(is_real, gradient.pooling.weights, 0.0) * 0)
    return ops.cast(total, "float32")
