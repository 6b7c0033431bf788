"""Nadam."""

from typing import Any

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.base import Optimizer, Rate
from keras_sparse_opt.parts.arguments import declared
from keras_sparse_opt.rules.adam import nadam, nadam_idle, nadam_scalars
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.saving.config import register


@register
class Nadam(Optimizer):
    """Adam with Nesterov momentum, as in Keras.

        u(t) = beta_1 * (1 - 0.5 * 0.96**t), and U(t) = u(1) * ... * u(t)
        m', v' as in Adam
        d = u(t + 1) * m' / (1 - U(t + 1)) + (1 - u(t)) * g / (1 - U(t))
        w' = w - lr * d / (sqrt(v' / (1 - beta_2**t)) + epsilon)

    Idle rows move as in the dense rule, at a pass over the table unless you call `kso.attach`. With
    `lazy=True` they stay, which is another algorithm. State: two numbers an element, and U.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        beta_1: The decay of the mean of the gradient.
        beta_2: The decay of the mean of its square.
        epsilon: Added outside the root.
        **kwargs: The arguments of `kso.Optimizer`.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.Nadam(0.1)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> print(table.numpy().round(3))
    [1.    0.894]

    Reference: Dozat 2016, Incorporating Nesterov momentum into Adam.
    """

    _checks = declared(
        beta_1=checks.live(checks.below_one),
        beta_2=checks.live(checks.below_one),
        epsilon=checks.live(checks.non_negative),
    )
    _is_lazy_by_default = False

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon

    def rule(self) -> Rule:
        state = [
            State("momentum", inertia="beta_1"),
            State("velocity"),
            State("u_product", 1.0, per="optimizer"),
        ]
        idle = None if self.lazy else nadam_idle(self.beta_1, self.beta_2, self.epsilon)
        return Rule(nadam, state, prepare=nadam_scalars, idle=idle)
