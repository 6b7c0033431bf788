"""The base class of all our optimizers, and of users' own."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import keras

from keras_sparse_opt.core import causes, precision, settings, stock
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense, Gradient
from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt.optimizers import common_arguments
from keras_sparse_opt.optimizers.config import arguments_of, deserialised, serialised
from keras_sparse_opt.optimizers.planning import Planning
from keras_sparse_opt.rules.declaration import Rule
from keras_sparse_opt.runtime.intake import take_in
from keras_sparse_opt.training import averaging, report
from keras_sparse_opt.training.diagnosis import diagnose
from keras_sparse_opt.training.options import options_of
from keras_sparse_opt.training.plans import Plan

# A number, a `LearningRateSchedule` or, for the learning rate, a function of no arguments.
Rate: TypeAlias = float | Callable[..., Any]


class Optimizer(Planning):
    """A Keras optimizer that updates only the rows that a batch looked up.

    Subclass it and define `rule` to get row capture, every path, the training options and saving
    for a rule of your own. Keep each constructor argument in an attribute of the same name.

    Wherever a rule reads a number at each step, it takes a schedule, a variable or a tensor too. An
    argument may be assigned later. That takes effect at the next step, or raises at once.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        lazy: If true, a row that wasn't looked up stays bit for bit as it was, with its state.
            If false, the result is the dense rule's, which `kso.attach` makes about as cheap.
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

    _checks = common_arguments.CHECKS

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        *,
        lazy: bool = True,
        tables: Sequence[str] | None = None,
        use_locking: bool = False,
        seed: int = 0,
        table_l2: float | Mapping[str, float] | None = None,
        frozen_rows: Iterable[int] | Mapping[str, Iterable[int]] | None = None,
        **kwargs: Any,
    ) -> None:
        rate = common_arguments.checked_rate(learning_rate)
        is_variable = isinstance(rate, keras.Variable)
        super().__init__(learning_rate=0.0 if is_variable else rate, **kwargs)
        if is_variable:
            internals.adopt_rate(self, rate)
        common_arguments.check_combination(self)
        self.lazy, self.tables, self.use_locking, self.seed = lazy, tables, use_locking, seed
        self.table_l2, self.frozen_rows = table_l2, frozen_rows

    def rule(self) -> Rule:
        """Returns the optimizer's rule. It is called at `build`, and when an argument changes."""
        raise NotImplementedError(
            f"`{type(self).__name__}` must define `rule(self)`, which returns a `kso.Rule`."
        )

    def _accept(self, name: str, old: Any) -> None:
        common_arguments.check_combination(self)
        super()._accept(name, old)

    def _apply(
        self, grads: list[Any], variables: Sequence[Variable] | None, may_be_empty: bool = False
    ) -> None:
        backend, variables = self._backend, self._variables_for(grads, variables)
        forced, stepped, overwritten = settings.forced_path(), {}, []
        for grad, variable in zip(grads, variables, strict=True):
            if (at := self._positions.get(internals.key_of(self, variable))) is not None:
                stepped[at] = take_in(backend, grad, variable, self._findings, forced)
            elif grad is not None:
                overwritten.append((grad, variable))
        own = [self._pipeline.plans[at].variable for at in stepped]
        arrived = backend.replicas.exchange(list(stepped.values()), own)
        gradients = {at: g for at, g in zip(stepped, arrived, strict=True) if g is not None}
        if len(gradients) < len(stepped) and not overwritten:
            if may_be_empty and not gradients:
                return
            internals.complain_of_missing(self, arrived, own)
        self._note_costs(gradients)

        def step() -> None:
            self._pipeline.step(options_of(self, forced), gradients)
            if overwritten:
                internals.overwrite(self, *zip(*overwritten, strict=True))
            self._advance()

        run = functools.partial(backend.control.locked, step) if self.use_locking else step
        with precision.keeping_float64(variables):
            backend.replicas.on_each(run, variables)

    def _note_costs(self, gradients: dict[int, Gradient]) -> None:
        """Notes each variable's cost and warns of dense gradients, before anything is written."""
        plans, capture = self._pipeline.plans, self._backend.capture
        # Where rows need `scale_loss`, which Keras's wrappers don't pass on, they rule those out.
        may_be_wrapped = not capture.needs_watch or any(
            plans[at].table and isinstance(gradient, Dense) for at, gradient in gradients.items()
        )
        wrapper = stock.calling_wrapper() if may_be_wrapped else None
        for at, plan in enumerate(plans):
            gradient = gradients.get(at)
            if plan.table and isinstance(gradient, Dense) and gradient.no_rows:
                gradient = gradients[at] = gradient.no_rows
            idling = self._pipeline.keeper.decide(plan, gradient)
            if gradient is not None:
                plan.had_rows = not isinstance(gradient, Dense)
                plan.dense_cause = diagnose(plan, plans, gradient, idling, wrapper, capture.failure)
                if plan.had_rows and not plan.dense_cause:
                    plan.dense_cause = self._backend.rows.detour(plan.written)
                report.warn_if_dense(plan)
            elif plan.formula.catches_up or plan.lag:
                plan.dense_cause = causes.SAT_OUT

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        self.catch_up()
        backend, step = self._backend, internals.step_variable(self)
        # JAX's `fit` also calls this after an error that has left the variables without values.
        if not (self.use_ema and self.built and backend.storage.is_current(step)):
            return
        keys = {internals.key_of(self, variable) for variable in var_list}
        plans = [p for p in self._pipeline.plans if internals.key_of(self, p.variable) in keys]
        with precision.keeping_float64(var_list):
            backend.replicas.on_each(
                lambda: averaging.overwrite_if(backend, backend.storage.read(step) > 0, plans),
                var_list,
            )

    def _state_of(self, variable: Variable) -> dict[str, Variable]:
        position = self._positions.get(internals.key_of(self, variable))
        return {} if position is None else dict(self._pipeline.plans[position].state)

    def _summary_lines(self) -> list[report.VariableSummary]:
        return [
            report.summarise(plan, *self._passing_option(plan)) for plan in self._pipeline.plans
        ]

    def _passing_option(self, plan: Plan) -> tuple[Cause | None, bool]:
        """The option that passes over the table in some steps, and whether it did in the latest."""
        if self.use_ema and not plan.coasts:
            return causes.AVERAGING, True
        cause, period = causes.ACCUMULATION, self.gradient_accumulation_steps
        if self.use_ema:
            cause, period = causes.OVERWRITING, self.ema_overwrite_frequency
        if not period:
            return None, False
        step = internals.step_variable(self)
        count = int(step.numpy()) if self._backend.storage.is_current(step) else period
        return cause, count > 0 and count % period == 0

    def _tables(self) -> list[Variable]:
        return [plan.variable for plan in self._pipeline.plans if plan.table]

    def get_config(self) -> dict[str, Any]:
        return serialised(arguments_of(self, super().get_config()), self._checks)

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> "Optimizer":
        return cls(**deserialised(config, custom_objects))
