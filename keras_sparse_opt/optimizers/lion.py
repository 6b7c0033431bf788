"""Lion."""

from typing import Any

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.arguments import declared
from keras_sparse_opt.optimizers.base import Optimizer, Rate
from keras_sparse_opt.optimizers.config import register
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.rules.sign import LION_IDLE, lion


@register
class Lion(Optimizer):
    """Steps by the sign of the momentum, so it wants a smaller rate than Adam.

        w' = w - lr * sign(beta_1 * m + (1 - beta_1) * g)
        m' = beta_2 * m + (1 - beta_2) * g

    Idle rows stay. With `lazy=False` they move as in the dense rule, which takes a pass over the
    table unless you call `kso.attach`. State: one number an element.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        beta_1: The momentum's share in the direction.
        beta_2: The decay of the momentum.
        **kwargs: The arguments of `kso.Optimizer`.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.Lion(0.1)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> print(table.numpy().round(3))
    [1.  0.9]

    Reference: Chen et al. 2023, Symbolic discovery of optimization algorithms.
    """

    _checks = declared(beta_1=checks.live(checks.fraction), beta_2=checks.live(checks.fraction))

    def __init__(
        self, learning_rate: Rate = 0.001, beta_1: float = 0.9, beta_2: float = 0.99, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1 = beta_1
        self.beta_2 = beta_2

    def rule(self) -> Rule:
        return Rule(lion, [State("momentum", inertia="beta_1")], idle=LION_IDLE)
