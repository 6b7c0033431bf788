"""Proximal gradient descent."""

from typing import Any

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.base import Optimizer, Rate
from keras_sparse_opt.parts.arguments import declared
from keras_sparse_opt.rules.declaration import Rule
from keras_sparse_opt.rules.descent import PROXIMAL_DESCENT_IDLE, proximal_descent, strengths
from keras_sparse_opt.saving.config import register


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

    _checks = declared(
        l1_regularization_strength=checks.live(checks.non_negative),
        l2_regularization_strength=checks.live(checks.non_negative),
    )

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.l1_regularization_strength = l1_regularization_strength
        self.l2_regularization_strength = l2_regularization_strength

    def rule(self) -> Rule:
        return Rule(proximal_descent, prepare=strengths, idle=PROXIMAL_DESCENT_IDLE)
