"""The optimizers that divide by a root mean square."""

from __future__ import annotations

from typing import Any

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.arguments import Flag, Fraction, NonNegative, Rate
from keras_sparse_opt.optimizers.base import Optimizer
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.rules.rms import RMSPROP_MOMENTUM_IDLE, adadelta, rmsprop
from keras_sparse_opt.saving.config import register


@register
class RMSprop(Optimizer):
    """Divides the gradient by the root of its running mean square.

        s' = rho * s + (1 - rho) * g**2
        c' = rho * c + (1 - rho) * g        (centered; otherwise 0)
        p' = momentum * p + lr * g / sqrt(s' - c'**2 + epsilon)
        w' = w - p'

    Idle rows stay. With `lazy=False` their state decays, still in O(batch): one integer a row
    records its last step, and the missed decay is applied at its next use. With momentum they move
    too, which takes a pass over the table unless you call `kso.attach`. State: one number an
    element, and one more for each of momentum and centering.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        rho: The decay of the running means, in [0, 1].
        momentum: The share of the velocity that is kept, in [0, 1].
        epsilon: Added inside the root.
        centered: Divide by an estimate of the standard deviation instead.
        **kwargs: The arguments of `kso.Optimizer`.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.RMSprop(0.1)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> print(table.numpy().round(3))
    [1.    0.684]

    Reference: Tieleman and Hinton 2012, Neural networks for machine learning, lecture 6.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        rho: Fraction = 0.9,
        momentum: Fraction = 0.0,
        epsilon: NonNegative = 1e-7,
        centered: Flag = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self._keep(locals())

    def rule(self) -> Rule:
        has_momentum = not checks.is_zero(self.momentum) or self._has_state("momentum")
        state = [
            State("velocity", idle_decay="rho"),
            State("momentum", inertia="momentum") if has_momentum else None,
            State("average_gradient", idle_decay="rho") if self.centered else None,
        ]
        idle = RMSPROP_MOMENTUM_IDLE if has_momentum else None
        return Rule(rmsprop, state, still_when_idle=not has_momentum, idle=idle)


@register
class Adadelta(Optimizer):
    """Scales each step by the size of recent steps. The paper's learning rate is 1.

        a' = rho * a + (1 - rho) * g**2
        d = g * sqrt(u + epsilon) / sqrt(a' + epsilon)
        u' = rho * u + (1 - rho) * d**2
        w' = w - lr * d

    Idle rows never move. With `lazy=False` their state decays, still in O(batch): one integer a row
    records its last step, and the missed decay is applied at its next use. State: two numbers an
    element.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        rho: The decay of the running means, in [0, 1].
        epsilon: Added inside both roots. It sets the size of the first steps.
        **kwargs: The arguments of `kso.Optimizer`.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.Adadelta(1.0, epsilon=1e-4)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> print(table.numpy().round(3))
    [1.    0.955]

    Reference: Zeiler 2012, ADADELTA: an adaptive learning rate method.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        rho: Fraction = 0.95,
        epsilon: NonNegative = 1e-7,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self._keep(locals())

    def rule(self) -> Rule:
        state = [State(n, idle_decay="rho") for n in ("accumulated_grad", "accumulated_delta_var")]
        return Rule(adadelta, state, still_when_idle=True)
