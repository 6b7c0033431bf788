"""Adamax."""

from typing import Any

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.base import Optimizer, Rate
from keras_sparse_opt.parts.arguments import declared
from keras_sparse_opt.rules.adam import adamax, adamax_idle, adamax_scalars
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.saving.config import register


@register
class Adamax(Optimizer):
    """Adam with a decaying maximum in place of the second moment.

        m' = beta_1 * m + (1 - beta_1) * g
        v' = max(beta_2 * v, |g|)
        w' = w - lr * m' / ((1 - beta_1**t) * (v' + epsilon))

    Idle rows move as in the dense rule, at a pass over the table unless you call `kso.attach`. With
    `lazy=True` they stay, which is another algorithm. State: two numbers an element.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        beta_1: The decay of the mean of the gradient.
        beta_2: The decay of the maximum.
        epsilon: Added to the maximum.
        **kwargs: The arguments of `kso.Optimizer`.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.Adamax(0.1)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> print(table.numpy().round(3))
    [1.  0.9]

    Reference: Kingma and Ba 2015, Adam: a method for stochastic optimization.
    """

    _checks = declared(
        beta_1=checks.live(checks.below_one),
        beta_2=checks.live(checks.fraction),
        epsilon=checks.live(checks.non_negative),
    )
    _is_lazy_by_default = False

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon

    def rule(self) -> Rule:
        idle = None if self.lazy else adamax_idle(self.beta_1, self.beta_2, self.epsilon)
        state = [State("momentum", inertia="beta_1"), State("norm")]
        return Rule(adamax, state, prepare=adamax_scalars, idle=idle)
