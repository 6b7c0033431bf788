"""The optimizers that go by the sign of the momentum."""

from __future__ import annotations

import math
from typing import Annotated, Any

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.arguments import Fraction, Number, Rate
from keras_sparse_opt.optimizers.base import Optimizer
from keras_sparse_opt.rules import sign as rules
from keras_sparse_opt.rules.declaration import Idle, Rule, State
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.saving.config import register


@register
class AddSign(Optimizer):
    """Steps further where the gradient agrees in sign with its running mean, and less where not.

        m' = beta * m + (1 - beta) * g
        w' = w - lr * (alpha + sign_decay * sign(g) * sign(m')) * g

    Keras's `PolynomialDecay`, `CosineDecay` and `CosineDecayRestarts` give the paper's linear,
    cosine and restart decays. Idle rows never move. With `lazy=False` their state decays, still in
    O(batch): one integer a row records its last step, and the missed decay is applied at its next
    use. State: one number an element.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        alpha: The factor on the step before the signs have their say.
        beta: The decay of the mean of the gradient.
        sign_decay: A number, or a `LearningRateSchedule` read at the count of steps taken so far.
        lazy: False by default, as TensorFlow's op is dense.
        **kwargs: The arguments of `kso.Optimizer`.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.AddSign(0.05)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> print(table.numpy().round(3))
    [1.  0.3]

    Reference: Bello et al. 2017, Neural optimizer search with reinforcement learning.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.1,
        alpha: Number = 1.0,
        beta: Fraction = 0.9,
        sign_decay: Number = 1.0,
        *,
        lazy: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, lazy=lazy, **kwargs)
        self._keep(locals())

    def rule(self) -> Rule:
        return Rule(rules.add_sign, [State("momentum", idle_decay="beta")], still_when_idle=True)


@register
class PowerSign(Optimizer):
    """Multiplies the step by `base` where gradient and running mean agree, and divides where not.

        m' = beta * m + (1 - beta) * g
        w' = w - lr * base**(sign_decay * sign(g) * sign(m')) * g

    Keras's `PolynomialDecay`, `CosineDecay` and `CosineDecayRestarts` give the paper's linear,
    cosine and restart decays. Idle rows never move. With `lazy=False` their state decays, still in
    O(batch): one integer a row records its last step, and the missed decay is applied at its next
    use. State: one number an element.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        base: A positive number.
        beta: The decay of the mean of the gradient.
        sign_decay: A number, or a `LearningRateSchedule` read at the count of steps taken so far.
        lazy: False by default, as TensorFlow's op is dense.
        **kwargs: The arguments of `kso.Optimizer`.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.PowerSign(0.05, base=2.0)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> print(table.numpy().round(3))
    [1.  0.3]

    Reference: Bello et al. 2017, Neural optimizer search with reinforcement learning.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.1,
        base: Annotated[Rate, checks.live(checks.positive)] = math.e,
        beta: Fraction = 0.9,
        sign_decay: Number = 1.0,
        *,
        lazy: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, lazy=lazy, **kwargs)
        self._keep(locals())

    def rule(self) -> Rule:
        state = [State("momentum", idle_decay="beta")]
        return Rule(rules.power_sign, state, prepare=rules.power_sign_scalars, still_when_idle=True)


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

    _is_lazy_by_default = False

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_1: Fraction = 0.9,
        beta_2: Fraction = 0.99,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self._keep(locals())

    def rule(self) -> Rule:
        idle: Idle | str = rules.LION_IDLE_UNTIL_UNDERFLOW
        if not current_backend().storage.flushes_denormals:
            betas = self.beta_1, self.beta_2
            sticks = all(isinstance(beta, float) and not 0 < beta <= 0.5 for beta in betas)
            reason = "a beta of 0.5 or less, or a variable, may stop a row"
            idle = rules.LION_IDLE if sticks else reason
        return Rule(rules.lion, [State("momentum", inertia="beta_1")], idle=idle)
