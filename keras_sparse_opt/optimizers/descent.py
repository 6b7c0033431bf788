"""Gradient descent: plain, with either form of momentum, or with a proximal step."""

from __future__ import annotations

from typing import Any

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.arguments import Flag, Fraction, NonNegative, Rate
from keras_sparse_opt.optimizers.base import Optimizer
from keras_sparse_opt.rules import descent as rules
from keras_sparse_opt.rules.declaration import Rule, State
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

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        momentum: Fraction = 0.9,
        nesterov: Flag = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self._keep(locals())

    def rule(self) -> Rule:
        state = [State("momentum", inertia="momentum")]
        return Rule(rules.keras_momentum, state, idle=rules.KERAS_MOMENTUM_IDLE)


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
            return Rule(rules.gradient_descent, still_when_idle=True)
        return super().rule()


@register
class Momentum(Optimizer):
    """Momentum that sums raw gradients, so a change of rate acts at once.

        a' = momentum * a + g
        w' = w - lr * a'                    (Nesterov: w - lr * (g + momentum * a'))

    Idle rows keep their weight and sum. With `lazy=False` they move as in the dense rule, which
    takes a pass over the table unless you call `kso.attach`. State: one number an element.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        momentum: The share of the sum that is kept, in [0, 1].
        nesterov: Look one step ahead.
        **kwargs: The arguments of `kso.Optimizer`.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.Momentum(0.1)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> print(table.numpy().round(3))
    [1.  0.3]

    Reference: Sutskever et al. 2013, On the importance of initialization and momentum in deep
    learning.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        momentum: Fraction = 0.9,
        nesterov: Flag = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self._keep(locals())

    def rule(self) -> Rule:
        state = [State("accumulator", inertia="momentum")]
        return Rule(rules.classical_momentum, state, idle=rules.CLASSICAL_MOMENTUM_IDLE)


@register
class ProximalSGD(Optimizer):
    """Gradient descent with exact l1 and l2 shrinkage, for sparse models with no state.

        w' = soft(w - lr * g, lr * l1) / (1 + lr * l2)
        soft(x, t) = sign(x) * max(|x| - t, 0)

    Idle rows don't shrink. With `lazy=False` they move as in the dense rule, which takes a pass
    over the table unless you call `kso.attach`.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        l1_regularization_strength: l1. It drives small weights to exactly zero.
        l2_regularization_strength: l2. It shrinks weights towards zero.
        **kwargs: The arguments of `kso.Optimizer`.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.ProximalSGD(0.1, l1_regularization_strength=1.0)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> print(table.numpy().round(3))
    [1.  0.2]

    Reference: Duchi and Singer 2009, Efficient learning using forward-backward splitting.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        l1_regularization_strength: NonNegative = 0.0,
        l2_regularization_strength: NonNegative = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self._keep(locals())

    def rule(self) -> Rule:
        return Rule(rules.proximal_descent, (), rules.strengths, idle=rules.PROXIMAL_DESCENT_IDLE)
