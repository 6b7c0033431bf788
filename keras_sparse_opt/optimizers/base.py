"""The base class of all our optimizers, and of users' own."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import keras

from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.stock import set_starting_value
from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt.optimizers import arguments
from keras_sparse_opt.optimizers.arguments import Rate
from keras_sparse_opt.optimizers.interface import RowOptimizer
from keras_sparse_opt.rules.declaration import Rule
from keras_sparse_opt.saving.config import arguments_of, serialised


class Optimizer(RowOptimizer):
    """A Keras optimizer that updates only the rows that a batch looked up.

    Subclass it and define `rule` to get row capture, every path, the training options and saving
    for a rule of your own. Keep each constructor argument in an attribute of the same name.

    Wherever a rule reads a number at each step, it takes a schedule, a variable or a tensor too. An
    argument may be assigned later. That takes effect at the next step, or raises at once.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        lazy: If true, a row that wasn't looked up stays bit for bit as it was, with its state.
            If false, the result is the dense rule's, which `kso.attach` makes about as cheap.
            Each class has its own default.
        tables: Regular expressions. A variable is a table if one of them is found in its path, or
            if it is named `embeddings`. Tables alone get per-row state and stochastic rounding,
            and stay lazy when their gradient is dense.
        use_locking: Concurrent calls to `apply` lose no update.
        seed: Seeds the stochastic rounding of 16-bit tables.
        table_l2: The λ of `embeddings_regularizer=L2(λ)`, which it replaces. A row pays when it is
            looked up, for the steps since it last did. Like `frozen_rows`, it is one value for all
            tables, or a dict from patterns of their paths to values.
        frozen_rows: Ids or a `range`. Those rows and their state stay bit for bit as they are.
        **kwargs: Keras's common arguments: `weight_decay`, `clipnorm`, `clipvalue`,
            `global_clipnorm`, `use_ema`, `ema_momentum`, `ema_overwrite_frequency`,
            `loss_scale_factor`, `gradient_accumulation_steps` and `name`.

    Example:

    >>> def signum(weight, m, gradient, learning_rate, beta):
    ...     m = beta * m + (1 - beta) * gradient
    ...     return weight - learning_rate * keras.ops.sign(m), m
    >>> class Signum(kso.Optimizer):
    ...     def __init__(self, learning_rate=0.01, beta=0.9, **kwargs):
    ...         super().__init__(learning_rate, **kwargs)
    ...         self.beta = beta
    ...
    ...     def rule(self):
    ...         return kso.Rule(signum, [kso.State("momentum")])
    >>> table = keras.Variable([1.0, 1.0])
    >>> Signum(0.25).apply([kso.RowGradient([1], [3.0])], [table])
    >>> print(table.numpy())
    [1.   0.75]
    """

    _checks = arguments.CHECKS
    _has_rule = True
    _is_lazy_by_default: ClassVar[bool] = True

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        *,
        lazy: bool | None = None,
        tables: Sequence[str] | None = None,
        use_locking: bool = False,
        seed: int = 0,
        table_l2: float | Mapping[str, float] | None = None,
        frozen_rows: Iterable[int] | Mapping[str, Iterable[int]] | None = None,
        **kwargs: Any,
    ) -> None:
        rate = arguments.checked_rate(learning_rate)
        is_variable = isinstance(rate, keras.Variable)
        super().__init__(learning_rate=0.0 if is_variable else rate, **kwargs)
        if is_variable:
            internals.adopt_rate(self, rate)
        elif isinstance(rate, float):
            set_starting_value(internals.stored_rate(self), rate)
        arguments.check_combination(self)
        self.lazy = self._is_lazy_by_default if lazy is None else lazy
        self.tables, self.use_locking, self.seed = tables, use_locking, seed
        self.table_l2, self.frozen_rows = table_l2, frozen_rows
        self._updater.follows_saved_laziness = lazy is None and not self.lazy

    def rule(self) -> Rule:
        """Returns the optimizer's rule. It is called at `build`, and when an argument changes."""
        raise NotImplementedError(
            f"`{type(self).__name__}` must define `rule(self)`, which returns a `kso.Rule`."
        )

    def _keep(self, given: Mapping[str, Any]) -> None:
        """Sets an attribute for each annotated argument among a constructor's `locals()`."""
        for name in given:
            if name in self._checks and name not in arguments.CHECKS:
                setattr(self, name, given[name])

    def _follow_argument(self, name: str, old: Any) -> None:
        arguments.check_combination(self)
        self._updater.follow_argument(name, old)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        self._updater.finalize(var_list)

    def _has_state(self, name: str) -> bool:
        """Whether the optimizer has been built with state of that name."""
        return any(name in state.arrays for state in self._updater.states.values())

    @property
    def variables(self) -> list[Variable]:
        return [*super().variables, *self._updater.carried()]

    def add_variable_from_reference(
        self, reference_variable: Variable, name: str | None = None, initializer: Any = "zeros"
    ) -> Variable:
        """Adds an average or an accumulated gradient, as Keras's `build` asks."""
        if initializer != "zeros":
            return super().add_variable_from_reference(reference_variable, name, initializer)
        return self._updater.builder.for_keras(reference_variable, name or "var")

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        if self.built:  # Keras itself refuses from 3.16 on
            raise ValueError(
                "Expected `exclude_from_weight_decay` before the optimizer is built. Received: a "
                "call after it. Call it before `fit`."
            )
        super().exclude_from_weight_decay(var_list, var_names)

    def get_config(self) -> dict[str, Any]:
        return serialised(arguments_of(self, super().get_config()), self._checks)
