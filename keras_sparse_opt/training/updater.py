"""Owns the state of an optimizer that has a rule: builds it, steps it, and follows changes."""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from keras_sparse_opt.core import checks, interrupts
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.tensors import SIXTEEN_BIT, Variable, dtype_of, keeping_float64
from keras_sparse_opt.deferred.steps import DeferredSteps
from keras_sparse_opt.rules.declaration import Rule
from keras_sparse_opt.rules.formula import AVERAGE
from keras_sparse_opt.runtime.engine import forced_path
from keras_sparse_opt.runtime.intake import take_in
from keras_sparse_opt.runtime.interface import Findings
from keras_sparse_opt.runtime.patches import Patches
from keras_sparse_opt.state.counters import CounterWatch
from keras_sparse_opt.state.hybrid import keras_side_of
from keras_sparse_opt.state.hyperparameters import Hyperparameters
from keras_sparse_opt.state.plan import PER_TABLE, Plan, check_patterns, make_plans
from keras_sparse_opt.state.table import TableState, live_states
from keras_sparse_opt.training import constraints, diagnosis, pipeline
from keras_sparse_opt.training.accumulation import PRESENT, Accumulator
from keras_sparse_opt.training.arguments import Arguments
from keras_sparse_opt.training.builder import Builder
from keras_sparse_opt.training.pipeline import Pipeline
from keras_sparse_opt.training.report import Report


class Updater:
    """The inside of a `kso.Optimizer`. `parameters`, `deferred` and `pipeline` exist from `build`.

    Attributes:
        states: One for each variable that takes steps, by the optimizer's key for it.
        spared: The keys of the variables that a loaded file has excluded from weight decay.
        follows_saved_laziness: `lazy` was not chosen, so a run that is resumed keeps its own.
    """

    parameters: Hyperparameters
    deferred: DeferredSteps
    pipeline: Pipeline

    def __init__(self, arguments: Arguments) -> None:
        self.arguments, self.optimizer = arguments, arguments.optimizer
        self.backend = arguments.backend
        self.builder, self.report = Builder(self.optimizer, self.backend.storage), Report()
        self.states: dict[Any, TableState] = {}
        self.spared, self.follows_saved_laziness, self._watches = set[Any](), False, Patches()

    @property
    def is_built(self) -> bool:
        return "pipeline" in vars(self)

    def decays(self, variable: Variable) -> bool:
        """Whether neither the optimizer nor a loaded file excludes a variable from weight decay."""
        is_spared = internals.key_of(self.optimizer, variable) in self.spared
        return not is_spared and internals.uses_weight_decay(self.optimizer, variable)

    def carried(self) -> list[Variable]:
        """The bookkeeping that a step needs among the variables, to get it from one to the next."""
        if not self.is_built:
            return []
        accumulator = self.pipeline.accumulator
        logs = (
            [v for log in accumulator.logs.values() for v in log.variables] if accumulator else []
        )
        is_carried = any(map(self.backend.steps.carries, self.deferred.tables.values()))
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
        stepped, shared = self.stepped(variables), dict[str, Variable]()
        parameters = Hyperparameters(optimizer, backend.storage, optimizer.rule(), shared)
        for variable in stepped:  # like all checks, before any state exists
            checks.trainable(variable)
            backend.storage.check_supported(variable)
            constraints.check_claim(backend.storage, variable)
            if side := keras_side_of(optimizer):
                side.check(variable)
        make_plans(parameters, stepped)
        check_patterns(optimizer, stepped)
        with keeping_float64(stepped):
            build_keras()
            plans = self._plans(parameters, stepped)
            arrays = [builder.arrays_for(plan) for plan in plans]
            dtype = max((plan.formula.dtype for plan in plans), default="float32")
            for each in parameters.rule.shared:
                shared[each.name] = builder.shared(each.name, (), each.initial, dtype)
        decays = _idle_decays(parameters, plans)
        states = [
            TableState(backend, optimizer, *pair, decays)
            for pair in zip(plans, arrays, strict=True)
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

    def stepped(self, variables: Sequence[Variable]) -> list[Variable]:
        return [v for v in variables if not internals.is_overwritten(self.optimizer, v)]

    def _plans(self, parameters: Hyperparameters, variables: Sequence[Variable]) -> list[Plan]:
        return make_plans(parameters, variables, {id(v) for v in variables if self.decays(v)})

    # Changes after `build`

    def follow_argument(self, name: str, old: Any) -> None:
        optimizer, states = self.optimizer, self.states.values()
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
            self._require(internals.step_count(optimizer) % old == 0, name)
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

    def apply(
        self, grads: list[Any], variables: list[Variable], findings: Findings, may_be_empty: bool
    ) -> None:
        """Takes a step. With no gradient on any replica it raises, unless it `may_be_empty`."""
        optimizer, backend, forced = self.optimizer, self.backend, forced_path()
        stepped, overwritten = {}, []
        with backend.guard.stored(self.deferred.tables.values()):
            for grad, variable in zip(grads, variables, strict=True):
                if state := self.state_for(variable):
                    stepped[state] = take_in(backend, grad, variable, findings, forced)
                elif grad is not None:
                    overwritten.append((grad, variable))
            trained = [state.variable for state in stepped]
            arrived = backend.replicas.exchange(list(stepped.values()), trained)
            gradients = {s: g for s, g in zip(stepped, arrived, strict=True) if g is not None}
            if len(gradients) < len(stepped) and not overwritten:
                if may_be_empty and not gradients:
                    return
                internals.complain_of_missing(optimizer, arrived, trained)

            def step() -> None:
                if late := [state for state, _ in self.builder.late_copies]:
                    is_first = backend.storage.read(internals.step_variable(optimizer)) == 0
                    backend.control.run_if(is_first, self.builder.make_late_copies, late)
                self.pipeline.step(gradients, forced)
                if overwritten:
                    internals.overwrite(optimizer, *zip(*overwritten, strict=True))
                self.arguments.count_step()

            run = functools.partial(backend.control.locked, step) if optimizer.use_locking else step
            with self.deferred.locked(), keeping_float64(variables):
                diagnosis.assess(self.deferred, self.report, gradients)
                with interrupts.held_back():
                    backend.replicas.on_each(run, variables)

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
                pipeline.overwrite_if(backend.storage.read(step) > 0, states, self.deferred)

            with keeping_float64(variables):
                backend.replicas.on_each(overwrite, variables)

    def after_restore(
        self, loaded: Container[int] | None = None, decays: Mapping[str, float] | None = None
    ) -> None:
        """Makes the state whole and consistent, once something else has set its variables.

        Args:
            loaded: The `id` of each variable that was set, if not all were.
            decays: The idle decays of their source.
        """
        states, self.report.is_resumed = list(self.states.values()), True
        plans = self._plans(self.parameters, [state.variable for state in states])
        before = [state.plan.formula.has_weight_decay for state in states]
        if before != [plan.formula.has_weight_decay for plan in plans]:  # by `spared`
            self.arguments.traces.forget()
            self._replan("weight_decay")
        for state in states:
            given = [role for role, v in state.arrays.items() if loaded is None or id(v) in loaded]
            state.complete(given, decays)
        if self.pipeline.accumulator:
            self.pipeline.accumulator.forget_ids()


def _idle_decays(parameters: Hyperparameters, plans: Sequence[Plan]) -> dict[str, float] | None:
    return parameters.idle_decays() if any(plan.formula.has_last_step for plan in plans) else {}
