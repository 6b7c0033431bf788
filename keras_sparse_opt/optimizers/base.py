"""The base class of all our optimizers, and of users' own."""

import functools
import numbers
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras

from keras_sparse_opt import accumulation, averaging, causes, checks, precision, report, rounding
from keras_sparse_opt.formula import Formula
from keras_sparse_opt.gradients import Dense, Gradient, Rows
from keras_sparse_opt.intake import take_in
from keras_sparse_opt.optimizers.common import Common
from keras_sparse_opt.optimizers.config import arguments_of, revived
from keras_sparse_opt.optimizers.stateful import Filled
from keras_sparse_opt.pipeline import Pipeline
from keras_sparse_opt.plans import Plan, make_plan
from keras_sparse_opt.rule import Rule
from keras_sparse_opt.scalars import flags_of
from keras_sparse_opt.tensors import Variable, path_of

# A number, a `LearningRateSchedule` or, for the learning rate, a function of no arguments.
Rate: TypeAlias = float | Callable[..., Any]


class Optimizer(Common):
    """A Keras optimizer that updates only the rows that a batch looked up.

    Subclass it and define `rule` to get row capture, every path, the training options and saving
    for a rule of your own. Keep each constructor argument in an attribute of the same name.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function of no arguments.
        lazy: If true, a row that wasn't looked up stays bit for bit as it was, with its state.
            If false, the result is the dense rule's.
        tables: Regular expressions. A variable is a table if one of them is found in its path, or
            if it is named `embeddings`. Tables alone get per-row state and stochastic rounding,
            and stay lazy when their gradient is dense.
        use_locking: Concurrent calls to `apply` lose no update.
        seed: Seeds the stochastic rounding of 16-bit tables.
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

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        *,
        lazy: bool = True,
        tables: Sequence[str] | None = None,
        use_locking: bool = False,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        if not callable(learning_rate):
            learning_rate = checks.non_negative("learning_rate", learning_rate)
        for name in ("weight_decay", "clipnorm", "clipvalue", "global_clipnorm"):
            if isinstance(kwargs.get(name), numbers.Real):
                checks.non_negative(name, kwargs[name])
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.lazy = checks.flag("lazy", lazy)
        self.tables = None if tables is None else checks.patterns("tables", tables)
        self.use_locking = checks.flag("use_locking", use_locking)
        self.seed = checks.integer("seed", seed)
        self._wrapper_cause: str | None = None

    def rule(self) -> Rule:
        """Returns the optimizer's rule. It is called once, by `build`."""
        raise NotImplementedError(
            f"`{type(self).__name__}` must define `rule(self)`, which returns a `kso.Rule`."
        )

    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            return
        variables = list(variables)
        rule = self.rule()
        formula = Formula(rule, "float32", flags_of(self, rule))
        stepped = [v for v in variables if not self._overwrite_variable_with_gradient(v)]
        for variable in stepped:
            checks.trainable(variable)
            self._backend.check_supported(variable)
        for pattern in self.tables or ():
            if not any(re.search(pattern, path_of(variable)) for variable in stepped):
                paths = [path_of(variable) for variable in stepped]
                warnings.warn(
                    f"`tables` pattern {pattern!r} matches none of {paths}.", stacklevel=2
                )

        count_before = len(self._variables)
        with precision.kept(stepped):
            super().build(variables)
            self._pipeline = self._make_pipeline(stepped, formula)
        self._positions = {self._var_key(v): i for i, v in enumerate(stepped)}
        self._finish_build(count_before)

    def _make_pipeline(self, variables: list[Variable], formula: Formula) -> Pipeline:
        plans = [self._plan(variable, formula) for variable in variables]
        dtype = max((plan.formula.dtype for plan in plans), default="float32")
        shared_state = {
            s.name: self.add_variable((), Filled(s.initial), dtype, name=s.name)
            for s in formula.rule.state
            if s and s.per == "optimizer"
        }
        accumulator = None
        if self.gradient_accumulation_steps:
            present = self.add_variable((len(plans),), dtype="float32", name="present")
            accumulator = accumulation.Accumulator(self._backend, plans, present)
        return Pipeline(self._backend, formula.rule, plans, shared_state, accumulator)

    def _plan(self, variable: Variable, formula: Formula) -> Plan:
        index = self._get_variable_index(variable)
        add_state = functools.partial(self._add_state, variable)
        salt = rounding.salt(self.seed, index)
        plan = make_plan(variable, formula, self._is_table(variable), self.lazy, salt, add_state)
        if self.use_ema:
            plan.extra[averaging.AVERAGE] = self._model_variables_moving_average[index]
        if self.gradient_accumulation_steps:
            plan.extra[accumulation.BUFFER] = self._accumulated_gradients[index]
            plan.extra[accumulation.SEEN] = add_state(accumulation.SEEN, 1, 0.0, "float32")
        if plan.table:
            self._backend.settle([variable, *plan.state.values()])
        return plan

    def _is_table(self, variable: Variable) -> bool:
        path = path_of(variable)
        is_named = path.rpartition("/")[2] == "embeddings"
        is_matched = any(re.search(pattern, path) for pattern in self.tables or ())
        return len(variable.shape) > 0 and (is_named or is_matched)

    def _apply(
        self, grads: list[Any], variables: Sequence[Variable] | None, may_be_empty: bool = False
    ) -> None:
        backend, variables = self._backend, self._variables_for(grads, variables)
        stepped, overwritten = {}, []
        for grad, variable in zip(grads, variables, strict=True):
            if (at := self._positions.get(self._var_key(variable))) is not None:
                stepped[at] = take_in(backend, grad, variable)
            elif grad is not None:
                overwritten.append((grad, variable))
        own = [self._pipeline.plans[at].variable for at in stepped]
        arrived = backend.exchange(list(stepped.values()), own)
        gradients = {at: g for at, g in zip(stepped, arrived, strict=True) if g is not None}
        if len(gradients) < len(stepped) and not overwritten:
            if may_be_empty and not gradients:
                return
            self._filter_empty_gradients(arrived, own)  # Keras's warning, or its error
        self._review(gradients)

        def step() -> None:
            self._pipeline.step(self, gradients)
            if overwritten:
                self._overwrite_variables_directly_with_gradients(*zip(*overwritten, strict=True))
            self._advance()

        run = functools.partial(backend.locked, step) if self.use_locking else step
        with precision.kept(variables):
            backend.on_replicas(run, variables)

    def _review(self, gradients: dict[int, Gradient]) -> None:
        """Brings the plans up to date and warns of dense gradients, before anything is written."""
        has_decay = self.weight_decay is not None and not checks.is_zero(self.weight_decay)
        for plan in self._pipeline.plans:
            plan.set_decay(has_decay and self._use_weight_decay(plan.variable))
        if self._wrapper_cause is None:
            self._wrapper_cause = causes.stock_wrapper()
        for at, gradient in gradients.items():
            plan = self._pipeline.plans[at]
            if plan.table and isinstance(gradient, Dense) and gradient.is_zero:
                gradient = gradients[at] = Rows(keras.ops.zeros(0, "int32"), gradient.values[:0])
            plan.diagnose(gradient, self._wrapper_cause)
            report.warn_if_dense(plan)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        if self.use_ema and self.built:
            keys = {self._var_key(variable) for variable in var_list}
            plans = [p for p in self._pipeline.plans if self._var_key(p.variable) in keys]
            overwrite = functools.partial(averaging.overwrite, self._backend, plans)
            with precision.kept(var_list):
                self._backend.on_replicas(overwrite, var_list)

    def state_of(self, variable: Variable) -> dict[str, Variable]:
        """The rule's state for one variable, by name."""
        self._check_built("state_of")
        self._check_variables_are_known([variable])
        position = self._positions.get(self._var_key(variable))
        return {} if position is None else dict(self._pipeline.plans[position].state)

    def _summary_lines(self) -> list[report.VariableSummary]:
        return [report.summarise(plan) for plan in self._pipeline.plans]

    def _tables(self) -> list[Variable]:
        return [plan.variable for plan in self._pipeline.plans if plan.table]

    def get_config(self) -> dict[str, Any]:
        return arguments_of(self, super().get_config())

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> "Optimizer":
        return cls(**revived(config, custom_objects))
