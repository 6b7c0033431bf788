"""Follow the regularised leader."""

import functools
from typing import Any

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.base import Optimizer, Rate
from keras_sparse_opt.parts.arguments import declared
from keras_sparse_opt.rules.adagrad import ftrl, ftrl_scalars
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.saving.config import register


@register
class Ftrl(Optimizer):
    """FTRL-Proximal, the standard for large sparse linear models.

        a' = a + g**2
        z' = z + g + 2 * l2_shrinkage * w - (a'**p - a**p) * w / lr
        w' = -soft(z', l1) / ((a'**p + beta) / lr + 2 * l2)
        soft(x, t) = sign(x) * max(|x| - t, 0)

    Idle rows stay, where Keras's `Ftrl` zeroes those that it has never seen. With `lazy=False` they
    move as in the dense rule, which takes a pass over the table. At a rate of zero the weights
    stay. State: two numbers an element.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        learning_rate_power: Minus p; zero or less. -0.5 is much the fastest.
        initial_accumulator_value: The sum of squares before the first step.
        l1_regularization_strength: l1. It drives small weights to exactly zero.
        l2_regularization_strength: l2. It shrinks weights towards zero.
        l2_shrinkage_regularization_strength: A penalty on the size of the weights that are in use.
        beta: Damps the first steps.
        **kwargs: The arguments of `kso.Optimizer`.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.Ftrl(0.1, initial_accumulator_value=0.0)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> print(table.numpy().round(3))
    [1.  0.9]

    Reference: McMahan et al. 2013, Ad click prediction: a view from the trenches.
    """

    _checks = declared(
        learning_rate_power=checks.live(checks.non_positive),
        initial_accumulator_value=checks.non_negative,
        l1_regularization_strength=checks.live(checks.non_negative),
        l2_regularization_strength=checks.live(checks.non_negative),
        l2_shrinkage_regularization_strength=checks.live(checks.non_negative),
        beta=checks.live(checks.non_negative),
    )

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.learning_rate_power = learning_rate_power
        self.initial_accumulator_value = initial_accumulator_value
        self.l1_regularization_strength = l1_regularization_strength
        self.l2_regularization_strength = l2_regularization_strength
        self.l2_shrinkage_regularization_strength = l2_shrinkage_regularization_strength
        self.beta = beta

    def rule(self) -> Rule:
        state = [State("accumulator", self.initial_accumulator_value), State("linear", inertia=0)]
        is_root = isinstance(self.learning_rate_power, float) and self.learning_rate_power == -0.5
        return Rule(functools.partial(ftrl, is_root=is_root), state, prepare=ftrl_scalars)
