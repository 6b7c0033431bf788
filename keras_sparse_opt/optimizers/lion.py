"""Lion."""

from numbers import Real
from typing import Any

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.base import Optimizer, Rate
from keras_sparse_opt.parts.arguments import declared
from keras_sparse_opt.rules.declaration import Idle, Rule, State
from keras_sparse_opt.rules.sign import LION_IDLE, LION_IDLE_UNTIL_UNDERFLOW, lion
from keras_sparse_opt.runtime import backend
from keras_sparse_opt.saving.config import register


@register
class Lion(Optimizer):
    """Steps by the sign of the momentum, so it wants a smaller rate than Adam.

        w' = w - lr * sign(beta_1 * m + (1 - beta_1) * g)
        m' = beta_2 * m + (1 - beta_2) * g

    Idle rows move as in the dense rule, at a pass over the table unless you call `kso.attach`. With
    `lazy=True` they stay, which is another algorithm. State: one number an element.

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
    _is_lazy_by_default = False

    def __init__(
        self, learning_rate: Rate = 0.001, beta_1: float = 0.9, beta_2: float = 0.99, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1 = beta_1
        self.beta_2 = beta_2

    def rule(self) -> Rule:
        idle: Idle | str = LION_IDLE_UNTIL_UNDERFLOW
        if not backend.current().storage.flushes_denormals:
            betas = self.beta_1, self.beta_2
            sticks = all(isinstance(beta, Real) and not 0 < beta <= 0.5 for beta in betas)
            idle = LION_IDLE if sticks else "a beta of 0.5 or less, or a variable, may stop a row"
        return Rule(lion, [State("momentum", inertia="beta_1")], idle=idle)
