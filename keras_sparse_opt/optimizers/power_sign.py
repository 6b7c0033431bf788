"""PowerSign."""

import math
from typing import Any

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.base import Optimizer, Rate
from keras_sparse_opt.parts.arguments import declared
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.rules.sign import power_sign, power_sign_scalars
from keras_sparse_opt.saving.config import register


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

    _checks = declared(
        base=checks.live(checks.positive),
        beta=checks.live(checks.fraction),
        sign_decay=checks.live(checks.number),
    )

    def __init__(
        self,
        learning_rate: Rate = 0.1,
        base: float = math.e,
        beta: float = 0.9,
        sign_decay: Rate = 1.0,
        *,
        lazy: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, lazy=lazy, **kwargs)
        self.base = base
        self.beta = beta
        self.sign_decay = sign_decay

    def rule(self) -> Rule:
        state = [State("momentum", idle_decay="beta")]
        return Rule(power_sign, state, prepare=power_sign_scalars, still_when_idle=True)
