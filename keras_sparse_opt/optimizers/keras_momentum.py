"""Gradient descent with Keras's form of momentum, or with none."""

from typing import Any

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.base import Optimizer, Rate
from keras_sparse_opt.parts.arguments import declared
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.rules.descent import KERAS_MOMENTUM_IDLE, gradient_descent, keras_momentum
from keras_sparse_opt.saving.config import register


@register
class KerasMomentum(Optimizer):
    """Momentum whose velocity includes the learning rate, as in Keras.

        a' = momentum * a - lr * g
        w' = w + a'                         (Nesterov: w + momentum * a' - lr * g)

    Idle rows keep their weight and velocity. With `lazy=False` they move as in the dense rule,
    which takes a pass over the table unless you call `kso.attach`. State: one number an element.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        momentum: The share of the velocity that is kept, in [0, 1].
        nesterov: Look one step ahead.
        **kwargs: The arguments of `kso.Optimizer`.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.KerasMomentum(0.1)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> print(table.numpy().round(3))
    [1.  0.3]

    Reference: Sutskever et al. 2013, On the importance of initialization and momentum in deep
    learning.
    """

    _checks = declared(momentum=checks.live(checks.fraction), nesterov=checks.flag)

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        momentum: float = 0.9,
        nesterov: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.momentum = momentum
        self.nesterov = nesterov

    def rule(self) -> Rule:
        state = [State("momentum", inertia="momentum")]
        return Rule(keras_momentum, state, idle=KERAS_MOMENTUM_IDLE)


@register
class SGD(KerasMomentum):
    """`KerasMomentum` with no momentum by default, and then no state.

        w' = w - lr * g

    Without momentum idle rows never move, so `lazy` matters only for weight decay and constraints.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        momentum: The share of the velocity that is kept, in [0, 1].
        nesterov: Look one step ahead.
        **kwargs: The arguments of `kso.KerasMomentum`.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.SGD(0.1)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> print(table.numpy().round(3))
    [1.  0.3]

    Reference: Robbins and Monro 1951, A stochastic approximation method.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, momentum, nesterov, **kwargs)

    def rule(self) -> Rule:
        if checks.is_zero(self.momentum) and not self._has_state("momentum"):
            return Rule(gradient_descent, still_when_idle=True)
        return super().rule()
