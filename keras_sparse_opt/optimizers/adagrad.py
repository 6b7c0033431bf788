"""Adagrad, with an accumulator for each element or for each row."""

from typing import Any

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.base import Optimizer, Rate
from keras_sparse_opt.parts.arguments import declared
from keras_sparse_opt.rules.adagrad import adagrad, rowwise_adagrad
from keras_sparse_opt.rules.common import square
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.saving.config import register


@register
class Adagrad(Optimizer):
    """Gives rare rows large steps and frequent rows small ones. The usual choice for tables.

        a' = a + g**2
        w' = w - lr * g / sqrt(a' + epsilon)

    Idle rows never move, so `lazy` matters only for weight decay and constraints. State: one number
    an element.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        initial_accumulator_value: The sum of squares before the first step.
        epsilon: Added inside the root.
        update_slots: False freezes the accumulator. The weights still move.
        **kwargs: The arguments of `kso.Optimizer`.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.Adagrad(0.1, initial_accumulator_value=0.0)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> print(table.numpy().round(3))
    [1.  0.9]

    Reference: Duchi et al. 2011, Adaptive subgradient methods for online learning and stochastic
    optimization.
    """

    _checks = declared(
        initial_accumulator_value=checks.non_negative,
        epsilon=checks.live(checks.non_negative),
        update_slots=checks.flag,
    )

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        update_slots: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.initial_accumulator_value = initial_accumulator_value
        self.epsilon = epsilon
        self.update_slots = update_slots

    def rule(self) -> Rule:
        accumulator = State("accumulator", self.initial_accumulator_value)
        return Rule(adagrad, [accumulator], still_when_idle=True)


@register
class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator a table row, which halves the memory of table plus state.

        a' = a + mean(g**2 over the row)
        w' = w - lr * g / sqrt(a' + epsilon)

    It takes the arguments of `Adagrad`, and is `Adagrad` on variables that aren't tables. Idle rows
    never move. State: one number a row.

    Example:

    >>> table = keras.Variable([[1.0, 1.0], [1.0, 1.0]], name="embeddings")
    >>> kso.RowwiseAdagrad(0.1, 0.0).apply([kso.RowGradient([1], [[1.0, 7.0]])], [table])
    >>> print(table.numpy().round(3).ravel())
    [1.   1.   0.98 0.86]

    Reference: FBGEMM's `EXACT_ROWWISE_ADAGRAD`, which adds epsilon outside the root.
    """

    def rule(self) -> Rule:
        accumulator = State("accumulator", self.initial_accumulator_value, per="row")
        return Rule(rowwise_adagrad, [accumulator], row_mean=square, still_when_idle=True)
