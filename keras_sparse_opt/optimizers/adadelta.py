"""Adadelta."""

from typing import Any

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.base import Optimizer, Rate
from keras_sparse_opt.parts.arguments import declared
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.rules.rms import adadelta
from keras_sparse_opt.saving.config import register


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

    _checks = declared(rho=checks.live(checks.fraction), epsilon=checks.live(checks.non_negative))

    def __init__(
        self, learning_rate: Rate = 0.001, rho: float = 0.95, epsilon: float = 1e-7, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.rho = rho
        self.epsilon = epsilon

    def rule(self) -> Rule:
        state = [State(n, idle_decay="rho") for n in ("accumulated_grad", "accumulated_delta_var")]
        return Rule(adadelta, state, still_when_idle=True)
