"""Adagrad by dual averaging."""

from typing import Any

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.base import Optimizer, Rate
from keras_sparse_opt.parts.arguments import declared
from keras_sparse_opt.rules.adagrad import adagrad_da
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.rules.descent import strengths
from keras_sparse_opt.saving.config import register


@register
class AdagradDA(Optimizer):
    """Solves for the weight from the sums of all gradients so far. For sparse linear models.

        s' = s + g
        q' = q + g**2
        w' = -lr * soft(s', l1 * t) / (l2 * t * lr + sqrt(q'))
        soft(x, y) = sign(x) * max(|x| - y, 0)

    t is the optimizer's step, from 1. The old weight plays no part, so a row loses its initial
    value at its first use. Idle rows stay. With `lazy=False` they move as in the dense rule, which
    takes a pass over the table. State: two numbers an element.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        initial_accumulator_value: The sum of squares before the first step.
        l1_regularization_strength: l1. It drives small weights to exactly zero.
        l2_regularization_strength: l2. It shrinks weights towards zero.
        **kwargs: The arguments of `kso.Optimizer`.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.AdagradDA(0.1, initial_accumulator_value=0.0)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> print(table.numpy().round(3))
    [ 1.  -0.1]

    Reference: Duchi et al. 2011, Adaptive subgradient methods for online learning and stochastic
    optimization.
    """

    _checks = declared(
        initial_accumulator_value=checks.non_negative,
        l1_regularization_strength=checks.live(checks.non_negative),
        l2_regularization_strength=checks.live(checks.non_negative),
    )

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.initial_accumulator_value = initial_accumulator_value
        self.l1_regularization_strength = l1_regularization_strength
        self.l2_regularization_strength = l2_regularization_strength

    def rule(self) -> Rule:
        squares = State("squared_accumulator", self.initial_accumulator_value)
        return Rule(adagrad_da, [State("gradient_sum", inertia=0), squares], prepare=strengths)
