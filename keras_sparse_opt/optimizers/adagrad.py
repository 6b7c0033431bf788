"""Adagrad and its relatives, which keep the sum of all squared gradients."""

from __future__ import annotations

import functools
from typing import Annotated, Any

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.arguments import Flag, Initial, NonNegative, Rate
from keras_sparse_opt.optimizers.base import Optimizer
from keras_sparse_opt.rules import adagrad as rules
from keras_sparse_opt.rules.common import square
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.rules.descent import strengths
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

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        initial_accumulator_value: Initial = 0.1,
        epsilon: NonNegative = 1e-7,
        update_slots: Flag = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self._keep(locals())

    def rule(self) -> Rule:
        accumulator = State("accumulator", self.initial_accumulator_value)
        return Rule(rules.adagrad, [accumulator], still_when_idle=True)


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
        return Rule(rules.rowwise_adagrad, [accumulator], row_mean=square, still_when_idle=True)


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

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        initial_accumulator_value: Initial = 0.1,
        l1_regularization_strength: NonNegative = 0.0,
        l2_regularization_strength: NonNegative = 0.0,
        shrinkage: Annotated[str, checks.choice("adaptive", "constant")] = "adaptive",
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self._keep(locals())

    def rule(self) -> Rule:
        accumulator = State("accumulator", self.initial_accumulator_value)
        has_l2 = not checks.is_zero(self.l2_regularization_strength)
        idle = rules.proximal_adagrad_idle(self.shrinkage, has_l2)
        return Rule(rules.proximal_adagrad, [accumulator], prepare=strengths, idle=idle)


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

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        initial_accumulator_value: Initial = 0.1,
        l1_regularization_strength: NonNegative = 0.0,
        l2_regularization_strength: NonNegative = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self._keep(locals())

    def rule(self) -> Rule:
        squares = State("squared_accumulator", self.initial_accumulator_value)
        return Rule(
            rules.adagrad_da, [State("gradient_sum", inertia=0), squares], prepare=strengths
        )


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

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        learning_rate_power: Annotated[Rate, checks.live(checks.non_positive)] = -0.5,
        initial_accumulator_value: Initial = 0.1,
        l1_regularization_strength: NonNegative = 0.0,
        l2_regularization_strength: NonNegative = 0.0,
        l2_shrinkage_regularization_strength: NonNegative = 0.0,
        beta: NonNegative = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self._keep(locals())

    def rule(self) -> Rule:
        state = [State("accumulator", self.initial_accumulator_value), State("linear", inertia=0)]
        is_root = isinstance(self.learning_rate_power, float) and self.learning_rate_power == -0.5
        return Rule(functools.partial(rules.ftrl, is_root=is_root), state, rules.ftrl_scalars)
