"""Adam, with weight decay, and with a second moment for each row."""

from typing import Any, Literal

from keras_sparse_opt.core import checks
from keras_sparse_opt.optimizers.base import Optimizer, Rate
from keras_sparse_opt.parts.arguments import declared
from keras_sparse_opt.rules.adam import adam, adam_idle, adam_scalars, rowwise_adam
from keras_sparse_opt.rules.common import square
from keras_sparse_opt.rules.declaration import Idle, Rule, State
from keras_sparse_opt.saving.config import register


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

    _checks = declared(
        beta_1=checks.live(checks.below_one),
        beta_2=checks.live(checks.below_one),
        epsilon=checks.live(checks.non_negative),
        amsgrad=checks.flag,
    )
    _is_lazy_by_default = False

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.amsgrad = amsgrad

    def rule(self) -> Rule:
        return Rule(adam, self._state("element"), prepare=adam_scalars, idle=self._idle())

    def _idle(self) -> Idle | str | None:
        if self.lazy:
            return None
        return adam_idle(self.beta_1, self.beta_2, self.epsilon, self.amsgrad)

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
    _checks = declared(
        weight_decay=lambda name, value: checks.live(checks.non_negative)(
            name, 0.0 if value is None else value
        )
    )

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
        kwargs["weight_decay"] = checks.live(checks.non_negative)("weight_decay", weight_decay)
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
        return Rule(rowwise_adam, self._state("row"), adam_scalars, square, idle=self._idle())
