"""Adam and its relatives, which keep two moments of the gradient."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.arguments import BelowOne, Flag, Fraction, NonNegative, Rate
from keras_sparse_opt.optimizers.base import Optimizer
from keras_sparse_opt.rules import adam as rules
from keras_sparse_opt.rules.common import square
from keras_sparse_opt.rules.declaration import Idle, Rule, State
from keras_sparse_opt.saving.config import register

_DECAY = checks.live(checks.non_negative)


@register
class Adam(Optimizer):
    """Adam, with Keras's numbers.

        m' = beta_1 * m + (1 - beta_1) * g
        v' = beta_2 * v + (1 - beta_2) * g**2
        w' = w - lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m' / (sqrt(v') + epsilon)

    Idle rows move as in the dense rule, at a pass over the table unless you call `kso.attach`. With
    `lazy=True` they stay, which is another algorithm. State: two numbers an element.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        beta_1: The decay of the mean of the gradient.
        beta_2: The decay of the mean of its square.
        epsilon: Added outside the root.
        amsgrad: Divide by the largest v so far, which is kept as more state.
        **kwargs: The arguments of `kso.Optimizer`.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.Adam(0.1)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> print(table.numpy().round(3))
    [1.  0.9]

    Reference: Kingma and Ba 2015, Adam: a method for stochastic optimization.
    """

    _is_lazy_by_default = False

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_1: BelowOne = 0.9,
        beta_2: BelowOne = 0.999,
        epsilon: NonNegative = 1e-7,
        amsgrad: Flag = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self._keep(locals())

    def rule(self) -> Rule:
        return Rule(rules.adam, self._state("element"), rules.adam_scalars, idle=self._idle())

    def _idle(self) -> Idle | str | None:
        if self.lazy:
            return None
        return rules.adam_idle(self.beta_1, self.beta_2, self.epsilon, self.amsgrad)

    def _state(self, per: Literal["element", "row"]) -> list[State | None]:
        largest = State("velocity_hat", per=per) if self.amsgrad else None
        return [State("momentum", inertia="beta_1"), State("velocity", per=per), largest]


@register
class LazyAdam(Adam):
    """`Adam` on the rows that a batch looked up, and on no others. It takes the same arguments.

    Idle rows keep their weight and moments, where dense Adam lets them drift on, so this is another
    algorithm. t is the optimizer's step, not the row's. State: two numbers an element.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.LazyAdam(0.1)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> optimizer.apply([kso.RowGradient([0], [0.0])], [table])
    >>> print(table.numpy().round(3))
    [1.  0.9]

    Reference: TensorFlow Addons' `LazyAdam`.
    """

    _is_lazy_by_default = True


@register
class AdamW(Adam):
    """`Adam` with decoupled weight decay by default.

        w <- w - lr * weight_decay * w, then Adam's step

    Idle rows move as in the dense rule, at a pass over the table unless you call `kso.attach`. With
    `lazy=True` they stay, which is another algorithm. State: two numbers an element.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        weight_decay: The share of the weight that a step removes, times the rate.
        beta_1: The decay of the mean of the gradient.
        beta_2: The decay of the mean of its square.
        epsilon: Added outside the root.
        amsgrad: Divide by the largest v so far, which is kept as more state.
        **kwargs: The arguments of `kso.Adam`.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.AdamW(0.1, weight_decay=0.5)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> print(table.numpy().round(3))
    [0.95 0.85]

    Reference: Loshchilov and Hutter 2019, Decoupled weight decay regularization.
    """

    # The constructor refuses `None`, as Keras's does, so the config must not hold one.
    _checks: ClassVar = {
        "weight_decay": lambda name, value: _DECAY(name, 0 if value is None else value)
    }

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        weight_decay: float = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs["weight_decay"] = _DECAY("weight_decay", weight_decay)
        super().__init__(learning_rate, beta_1, beta_2, epsilon, amsgrad, **kwargs)


@register
class RowwiseAdam(Adam):
    """Adam with one second moment a table row, which saves a third of table plus state.

        v' = beta_2 * v + (1 - beta_2) * mean(g**2 over the row), and the rest as Adam

    It takes the arguments of `Adam`, and is `Adam` on variables that aren't tables. Idle rows stay.
    With `lazy=False` they move as in the dense rule, which takes a pass over the table unless you
    call `kso.attach`. State: one number an element and one a row.

    Example:

    >>> table = keras.Variable([[1.0, 1.0], [1.0, 1.0]], name="embeddings")
    >>> kso.RowwiseAdam(0.1).apply([kso.RowGradient([1], [[1.0, 7.0]])], [table])
    >>> print(table.numpy().round(3).ravel())
    [1.   1.   0.98 0.86]

    Reference: FBGEMM's `PARTIAL_ROWWISE_ADAM`.
    """

    _is_lazy_by_default = True

    def rule(self) -> Rule:
        state = self._state("row")
        return Rule(rules.rowwise_adam, state, rules.adam_scalars, square, idle=self._idle())


@register
class Adamax(Optimizer):
    """Adam with a decaying maximum in place of the second moment.

        m' = beta_1 * m + (1 - beta_1) * g
        v' = max(beta_2 * v, |g|)
        w' = w - lr * m' / ((1 - beta_1**t) * (v' + epsilon))

    Idle rows move as in the dense rule, at a pass over the table unless you call `kso.attach`. With
    `lazy=True` they stay, which is another algorithm. State: two numbers an element.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        beta_1: The decay of the mean of the gradient.
        beta_2: The decay of the maximum.
        epsilon: Added to the maximum.
        **kwargs: The arguments of `kso.Optimizer`.

    Example:

    >>> table = keras.Variable([1.0, 1.0], name="embeddings")
    >>> optimizer = kso.Adamax(0.1)
    >>> optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
    >>> print(table.numpy().round(3))
    [1.  0.9]

    Reference: Kingma and Ba 2015, Adam: a method for stochastic optimization.
    """

    _is_lazy_by_default = False

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_1: BelowOne = 0.9,
        beta_2: Fraction = 0.999,
        epsilon: NonNegative = 1e-7,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self._keep(locals())

    def rule(self) -> Rule:
        idle = None if self.lazy else rules.adamax_idle(self.beta_1, self.beta_2, self.epsilon)
        state = [State("momentum", inertia="beta_1"), State("norm")]
        return Rule(rules.adamax, state, prepare=rules.adamax_scalars, idle=idle)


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

    _is_lazy_by_default = False

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_1: BelowOne = 0.9,
        beta_2: BelowOne = 0.999,
        epsilon: NonNegative = 1e-7,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self._keep(locals())

    def rule(self) -> Rule:
        state = [
            State("momentum", inertia="beta_1"),
            State("velocity"),
            State("u_product", 1.0, per="optimizer"),
        ]
        idle = None if self.lazy else rules.nadam_idle(self.beta_1, self.beta_2, self.epsilon)
        return Rule(rules.nadam, state, prepare=rules.nadam_scalars, idle=idle)
