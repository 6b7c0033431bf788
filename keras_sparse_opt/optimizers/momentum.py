"""Momentum as in TensorFlow 1 and torch."""

from typing import Any

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.base import Optimizer, Rate
from keras_sparse_opt.parts.arguments import declared
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.rules.descent import CLASSICAL_MOMENTUM_IDLE, classical_momentum
from keras_sparse_opt.saving.config import register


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
        state = [State("accumulator", inertia="momentum")]
        return Rule(classical_momentum, state, idle=CLASSICAL_MOMENTUM_IDLE)
