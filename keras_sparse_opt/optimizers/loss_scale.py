"""Dynamic loss scaling that keeps tables on rows."""

from typing import Any

import keras

from keras_sparse_opt.core import checks
from keras_sparse_opt.parts.arguments import declared
from keras_sparse_opt.parts.router import LossScaler
from keras_sparse_opt.parts.wrapper import Wrapper
from keras_sparse_opt.saving.config import register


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
    _stepper_class = LossScaler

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
