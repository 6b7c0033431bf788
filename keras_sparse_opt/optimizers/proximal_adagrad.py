"""Adagrad with proximal shrinkage."""

from typing import Any

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.base import Optimizer, Rate
from keras_sparse_opt.parts.arguments import declared
from keras_sparse_opt.rules.adagrad import proximal_adagrad, proximal_adagrad_idle
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.rules.descent import strengths
from keras_sparse_opt.saving.config import register


@register
class ProximalAdagrad(Optimizer):
    """Adagrad with exact l1 and l2 shrinkage, for models in which most weights should be zero.

        a' = a + g**2
        r = lr / sqrt(a')
        w' = soft(w - r * g, r * l1) / (1 + r * l2)
        soft(x, t) = sign(x) * max(|x| - t, 0)

    Idle rows don't shrink. With `lazy=False` they move as in the dense rule, which takes a pass
    over the table unless you call `kso.attach`. With an l2 and adaptive shrinkage it always does.
    State: one number an element.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        initial_accumulator_value: The sum of squares before the first step.
        l1_regularization_strength: l1. It drives small weights to exactly zero.
        l2_regularization_strength: l2. It shrinks weights towards zero.
        shrinkage: `"adaptive"` shrinks by r, as TensorFlow's kernel does. `"constant"` shrinks by
            lr, as its documentation says.
        **kwargs: The arguments of `kso.Optimizer`.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.ProximalAdagrad(0.1, 0.0, l1_regularization_strength=7.0)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> print(table.numpy().round(3))
    [1.  0.8]

    Reference: Duchi and Singer 2009, Efficient learning using forward-backward splitting.
    """

    _checks = declared(
        initial_accumulator_value=checks.non_negative,
        l1_regularization_strength=checks.live(checks.non_negative),
        l2_regularization_strength=checks.live(checks.non_negative),
        shrinkage=checks.choice("adaptive", "constant"),
    )

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        shrinkage: str = "adaptive",
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.initial_accumulator_value = initial_accumulator_value
        self.l1_regularization_strength = l1_regularization_strength
        self.l2_regularization_strength = l2_regularization_strength
        self.shrinkage = shrinkage

    def rule(self) -> Rule:
        accumulator = State("accumulator", self.initial_accumulator_value)
        has_l2 = not checks.is_zero(self.l2_regularization_strength)
        idle = proximal_adagrad_idle(self.shrinkage, has_l2)
        return Rule(proximal_adagrad, [accumulator], prepare=strengths, idle=idle)
