"""The stepper of a rule's optimizer. It owns the tables' state, and follows the arguments."""

import functools
import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import keras

from keras_sparse_opt.core import causes, checks, interrupts, precision, settings, stock
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows
from keras_sparse_opt.core.tensors import (
    SIXTEEN_BIT,
    SMALL_TABLE,
    Variable,
    dtype_of,
    is_large,
    path_of,
    size_of,
)
from keras_sparse_opt.deferred import DeferredSteps
from keras_sparse_opt.parts import common_arguments
from keras_sparse_opt.parts.arguments import Arguments
from keras_sparse_opt.parts.builder import Builder
from keras_sparse_opt.parts.stepper import Stepper
from keras_sparse_opt.rules.declaration import Rule
from keras_sparse_opt.rules.formula import AVERAGE
from keras_sparse_opt.runtime.intake import take_in
from keras_sparse_opt.runtime.patches import Patches
from keras_sparse_opt.saving.layout import Layout
from keras_sparse_opt.saving.store import Role, Store
from keras_sparse_opt.state.counters import CounterWatch
from keras_sparse_opt.state.hyperparameters import Hyperparameters
from keras_sparse_opt.state.plan import PER_TABLE, Plan, check_patterns, is_row_wise, make_plans
from keras_sparse_opt.state.table import TableState, live_states
from keras_sparse_opt.training import averaging, constraints
from keras_sparse_opt.training.accumulation import PRESENT, Accumulator
from keras_sparse_opt.training.diagnosis import diagnose
from keras_sparse_opt.training.pipeline import Pipeline
from keras_sparse_opt.training.report import Report, VariableSummary


class Updater(Stepper):
    """All but `builder` and `report` exist from `build` on.

    Attributes:
        states: One for each variable that takes steps, by the optimizer's key for it.
        follows_saved_laziness: `lazy` was not chosen, so a run that is resumed keeps its own.
    """

    parameters: Hyperparameters
    deferred: DeferredSteps
    pipeline: Pipeline

    def __init__(self, arguments: Arguments, store: Store) -> None:
        super().__init__(arguments, store)
        self.builder, self.report = Builder(self.optimizer, self.backend.storage, store), Report()
        self.states: dict[Any, TableState] = {}
        self.follows_saved_laziness = self._is_resumed = False
        self._watches = Patches()
        store.rule = self

    @property
    def is_built(self) -> bool:
        return "pipeline" in vars(self)

    def updaters(self) -> list["Updater"]:
        return [self] if self.is_built else []

    def carried(self) -> list[Variable]:
        """The bookkeeping that a step needs among the variables, to get it from one to the next."""
        if not self.is_built:
            return []
        accumulator = self.pipeline.accumulator
        logs = (
            [v for log in accumulator.logs.values() for v in log.variables] if accumulator else []
        )
        is_carried = any(map(self.backend.steps.carries, self.deferred_tables()))
        return logs + self.deferred.bookkeeping if is_carried else logs

    def release(self) -> None:
        """Leaves the state as the dense rule has it, in plain variables, for another optimizer."""
        self.deferred.release()
        for state in self.states.values():
            state.settle(state.idle_decays)
            live_states.discard(state)
        self._watches.undo()

    def state_for(self, variable: Variable) -> TableState | None:
        return self.states.get(internals.key_of(self.optimizer, variable))

    # Building

    def build(self, variables: list[Variable], build_keras: Callable[[], None]) -> None:
        optimizer, backend, builder = self.optimizer, self.backend, self.builder
        stepped, shared = self._stepped(variables), dict[str, Variable]()
        parameters = Hyperparameters(optimizer, backend.storage, optimizer.rule(), shared)
        for variable in stepped:  # like all checks, before any state exists
            checks.trainable(variable)
            backend.storage.check_supported(variable)
            constraints.check_claim(backend.storage, variable)
        make_plans(parameters, stepped)
        check_patterns(optimizer, stepped)
        with precision.keeping_float64(stepped):
            build_keras()
            plans = self._plans(parameters, stepped)
            arrays = [builder.arrays_for(plan) for plan in plans]
            dtype = max((plan.formula.dtype for plan in plans), default="float32")
            for each in parameters.rule.shared:
                shared[each.name] = builder.shared(each.name, (), each.initial, dtype)
        decays = _idle_decays(parameters, plans)
        states = [
            TableState(backend, optimizer, *own, decays) for own in zip(plans, arrays, strict=True)
        ]
        self.states = {internals.key_of(optimizer, state.variable): state for state in states}
        self.parameters, accumulator = parameters, None
        if optimizer.gradient_accumulation_steps:
            present = builder.shared(PRESENT, (len(plans),), 0.0, "float32")
            accumulator = Accumulator(backend, states, present, self._watches)
        with backend.storage.eagerly():
            for state in states:
                if state.plan.frozen:
                    state.mark_frozen()
        if optimizer.use_ema and any(dtype_of(variable) in SIXTEEN_BIT for variable in stepped):
            backend.replicas.prepare_averages(optimizer)
        if any(state.counters for state in states):
            CounterWatch(optimizer, states, self._watches)
        traces, report = self.arguments.traces, self.report
        self.deferred = DeferredSteps(backend, states, parameters, traces, report.note_pass)
        self.pipeline = Pipeline(backend, parameters, states, self.deferred, accumulator, report)

    def _stepped(self, variables: Sequence[Variable]) -> list[Variable]:
        return [v for v in variables if not internals.is_overwritten(self.optimizer, v)]

    def _plans(self, parameters: Hyperparameters, variables: Sequence[Variable]) -> list[Plan]:
        return make_plans(parameters, variables, {id(v) for v in variables if self.store.decays(v)})

    # Changes after `build`

    def follow_argument(self, name: str, old: Any) -> None:
        optimizer, states = self.optimizer, self.states.values()
        common_arguments.check_combination(optimizer)
        if name == "lazy":
            self.follows_saved_laziness = False
        if not self.is_built:
            return
        if name == "use_ema" and optimizer.use_ema:
            self._require(all(AVERAGE in state.arrays for state in states), name)
        elif name == "gradient_accumulation_steps":
            # Counters and a half-full buffer are both measured in the old number of steps.
            is_counted = any(state.counters for state in states)
            self._require(bool(old and getattr(optimizer, name)) and not is_counted, name)
            self.arguments.require_state(f"a change of `{name}`")
            self._require(int(internals.step_variable(optimizer).numpy()) % old == 0, name)
        elif name in ("tables", *PER_TABLE):
            check_patterns(optimizer, [state.variable for state in states])
        self._replan(name)

    def _replan(self, name: str) -> None:
        rule: Rule = self.optimizer.rule()
        states, shared = list(self.states.values()), self.parameters.shared_state
        parameters = Hyperparameters(self.optimizer, self.backend.storage, rule, shared)
        plans = self._plans(parameters, [state.variable for state in states])
        pairs = list(zip(states, plans, strict=True))
        # An argument that gives nothing but a state's first value can have no effect any more.
        is_read = name in rule.inputs or name in rule.prepare_inputs

        def specs(plan: Plan) -> list[Any]:
            return [spec._replace(initial=0) if is_read else spec for spec in plan.specs]

        has_same_state = all(specs(state.plan) == specs(plan) for state, plan in pairs)
        self._require(has_same_state and rule.shared == self.parameters.rule.shared, name)
        require_state = functools.partial(self.arguments.require_state, f"a change of `{name}`")
        if self.deferred.tables or (rule.prepare and any(p.formula.has_last_step for p in plans)):
            require_state()  # `prepare` may read the step
        decays = _idle_decays(parameters, plans)
        if any(state.needs_settling(plan, decays) for state, plan in pairs):
            require_state()
        self.deferred.release()
        self.parameters.rule = rule
        for state, plan in pairs:
            state.replan(plan, decays)
        self.deferred.renew()

    def _require(self, is_possible: bool, name: str) -> None:
        if not is_possible:
            hint = "A number that must start at 0 can be a `keras.Variable`."
            if name == "table_l2":
                hint = "A table that starts with a strength of 0 may be given another later."
            raise ValueError(
                f"Expected `{name}` to be set before `build`, as the optimizer's state depends on "
                f"it. Received: {name}={getattr(self.optimizer, name)!r} after it. Pass it to a "
                f"new optimizer. {hint}"
            )

    # Steps

    def worth_capturing(self) -> list[Variable]:
        """All variables but the small ones that step whole, whatever their gradients' form."""
        variables = []
        for state in self.states.values():
            cost, is_small = (
                self.report.costs[state],
                self.deferred.obstacles[state] is causes.SMALL,
            )
            if not state.plan.is_table:  # one step shows whether it is looked up
                is_small = bool(cost.path) and not (cost.had_rows or is_large(state.variable))
            if not (is_small and state.moves_idle_rows) or state.plan.formula.has_l2:
                variables.append(state.variable)
        return variables

    def apply(
        self, grads: list[Any], variables: Sequence[Variable] | None, may_be_empty: bool = False
    ) -> None:
        optimizer, backend, forced = self.optimizer, self.backend, settings.forced_path()
        variables, stepped, overwritten = self.checked_variables(grads, variables), {}, []
        with backend.guard.stored(self.deferred.tables.values()):
            for grad, variable in zip(grads, variables, strict=True):
                if state := self.state_for(variable):
                    stepped[state] = take_in(backend, grad, variable, self.findings, forced)
                elif grad is not None:
                    overwritten.append((grad, variable))
            own = [state.variable for state in stepped]
            arrived = backend.replicas.exchange(list(stepped.values()), own)
            gradients = {s: g for s, g in zip(stepped, arrived, strict=True) if g is not None}
            if len(gradients) < len(stepped) and not overwritten:
                if may_be_empty and not gradients:
                    return
                internals.complain_of_missing(optimizer, arrived, own)

            def step() -> None:
                self.pipeline.step(gradients, forced)
                if overwritten:
                    internals.overwrite(optimizer, *zip(*overwritten, strict=True))
                self.count_step()

            run = functools.partial(backend.control.locked, step) if optimizer.use_locking else step
            with self.deferred.locked(), precision.keeping_float64(variables):
                self._assess(gradients)
                with interrupts.held_back():
                    backend.replicas.on_each(run, variables)

    def _assess(self, gradients: dict[TableState, Gradient]) -> None:
        """Settles how each variable steps, and warns or raises, before anything is written."""
        states, capture = list(self.states.values()), self.backend.capture
        # Where rows need `scale_loss`, which Keras's wrappers don't pass on, they rule those out.
        may_be_wrapped = not capture.needs_watch or any(
            state.plan.is_table and isinstance(each, Dense) for state, each in gradients.items()
        )
        wrapper = stock.calling_wrapper() if may_be_wrapped else None
        for state in states:
            gradient, cost = gradients.get(state), self.report.costs[state]
            if state.plan.is_table and isinstance(gradient, Dense) and gradient.no_rows:
                gradient = gradients[state] = gradient.no_rows
            if isinstance(gradient, Rows) and not state.plan.is_table:
                self._check_row_wise(state.variable)
            idling = self.deferred.decide(state, gradient)
            if gradient is not None:
                self._diagnose(state, gradient, idling, wrapper)
            elif state.plan.formula.has_last_step or state in self.deferred.tables:
                cost.cause, cost.facts = causes.SAT_OUT, None

    def _diagnose(
        self, state: TableState, gradient: Gradient, idling: Cause | None, wrapper: Cause | None
    ) -> None:
        cost, variable = self.report.costs[state], state.variable
        obstacle = self.deferred.obstacles[state] if state.moves_idle_rows else None
        cost.had_rows = isinstance(gradient, Rows)
        options = variable.constraint, getattr(variable, "regularizer", None), state.plan
        facts = cost.had_rows, gradient.cause, obstacle, idling, wrapper, cost.cause, *options
        if facts == cost.facts and self.backend.control.is_eager:
            return
        states, cost.facts = list(self.states.values()), facts
        cost.cause = diagnose(state, states, gradient, obstacle, idling, wrapper, cost.cause)
        if cost.cause:
            self.report.warn_once(state, cost.cause)

    def _check_row_wise(self, variable: Variable) -> None:
        """A row-wise rule is another rule on a variable that is no table."""
        is_chosen = self.optimizer.tables is not None or self._is_resumed
        if (
            is_row_wise(self.parameters.rule)
            and not is_chosen
            and any(n > 1 for n in variable.shape[1:])
        ):
            raise ValueError(
                "Expected each looked-up variable to be a table, as tables alone get the row-wise "
                f"state of `{type(self.optimizer).__name__}`. Received: '{path_of(variable)}', "
                f"which isn't named `embeddings`. Pass `tables={[variable.name]}`, or `tables=[]` "
                "to give it state for each element."
            )

    def finalize(self, variables: Sequence[Variable]) -> None:
        optimizer, backend = self.optimizer, self.backend
        step = internals.step_variable(optimizer)
        # JAX's `fit` also calls this after an error that has left the variables without values.
        if not (self.is_built and backend.storage.is_current(step)):
            return
        optimizer.catch_up()
        if optimizer.use_ema:
            states = [state for state in map(self.state_for, variables) if state]

            def overwrite() -> None:
                averaging.overwrite_if(backend.storage.read(step) > 0, states, self.deferred)

            with precision.keeping_float64(variables):
                backend.replicas.on_each(overwrite, variables)

    def summary_lines(self) -> list[VariableSummary]:
        return [
            self.report.line(state, self.deferred.tables.get(state), *self._passing_option(state))
            for state in self.states.values()
        ]

    def _passing_option(self, state: TableState) -> tuple[Cause | None, bool]:
        """The option that passes over the table in some steps, and whether it did in the latest."""
        optimizer = self.optimizer
        if self.deferred.obstacles[state] is causes.SMALL and optimizer.use_ema:
            return causes.SMALL, False
        if optimizer.use_ema and not self.deferred.defers(state):
            return causes.AVERAGING, True
        cause, period = causes.OVERWRITING, optimizer.use_ema and optimizer.ema_overwrite_frequency
        if not (period or state.plan.is_table) and size_of(state.variable) > SMALL_TABLE:
            cause, period = causes.ACCUMULATION, optimizer.gradient_accumulation_steps
        if not period:
            return None, False
        step = internals.step_variable(optimizer)
        count = int(step.numpy()) if self.backend.storage.is_current(step) else period
        return cause, count > 0 and count % period == 0

    # For the store

    def details(self) -> dict[str, Any]:
        decays = next((state.idle_decays for state in self.states.values()), None)
        return {"idle_decays": decays, "lazy": self.optimizer.lazy}

    def foreseen(self, model: keras.Model) -> tuple[list[Variable], list[Role]] | None:
        optimizer, compiled_with = self.optimizer, getattr(model, "optimizer", None)
        if not (variables := stock.share_of(optimizer, compiled_with, model.trainable_variables)):
            return None
        parameters = Hyperparameters(optimizer, self.backend.storage, optimizer.rule(), {})
        plans = make_plans(parameters, self._stepped(variables))
        return variables, self.builder.foreseen(variables, plans)

    def before_restore(self, saved: Layout) -> None:
        # Files that don't say are from releases in which these rules were lazy unless told.
        was_lazy = saved.lazy is not False
        if self.follows_saved_laziness and saved.built and was_lazy != self.optimizer.lazy:
            self.optimizer.lazy, self.follows_saved_laziness = was_lazy, True
            warnings.warn(
                f"'{self.optimizer.name}' goes on with `lazy={was_lazy}`, as the run that it "
                "resumes did unless it chose otherwise. Pass `lazy` to choose for yourself.",
                stacklevel=2,
            )

    def after_restore(self, loaded: Container[int], decays: Mapping[str, float] | None) -> None:
        states, self._is_resumed = list(self.states.values()), True
        plans = self._plans(self.parameters, [state.variable for state in states])
        before = [state.plan.formula.has_weight_decay for state in states]
        if before != [plan.formula.has_weight_decay for plan in plans]:  # by the file's exclusions
            self.arguments.traces.forget()
            self._replan("weight_decay")
        count = int(internals.step_variable(self.optimizer).numpy())
        for state in states:
            state.complete([role for role, v in state.arrays.items() if id(v) in loaded], decays)
            state.restored_at = count
        if self.pipeline.accumulator:
            self.pipeline.accumulator.forget_ids()


def _idle_decays(parameters: Hyperparameters, plans: Sequence[Plan]) -> dict[str, float] | None:
    return parameters.idle_decays() if any(plan.formula.has_last_step for plan in plans) else {}
