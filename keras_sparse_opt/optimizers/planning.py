"""Makes an optimizer's plans and state at `build`, and keeps the plans true to its arguments."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_sparse_opt.core import checks, precision, stock
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt.optimizers.arguments import held_elsewhere
from keras_sparse_opt.optimizers.choices import PER_TABLE, check_patterns, choices_for
from keras_sparse_opt.optimizers.row_optimizer import RowOptimizer
from keras_sparse_opt.optimizers.saved_state import Array, Filled
from keras_sparse_opt.rules import rounding
from keras_sparse_opt.rules.declaration import Rule
from keras_sparse_opt.rules.formula import LAST_STEP, Formula
from keras_sparse_opt.training import (
    accumulation,
    averaging,
    constraints,
    counters,
    saving,
    scalars,
)
from keras_sparse_opt.training.lag import Lag
from keras_sparse_opt.training.options import options_of
from keras_sparse_opt.training.pipeline import Pipeline
from keras_sparse_opt.training.plans import Plan, StateSpec, make_plans


class Planning(RowOptimizer):
    """The part of `Optimizer` that decides what each variable keeps, and which formula it gets."""

    def rule(self) -> Rule:
        raise NotImplementedError

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        if self.built:  # Keras itself refuses from 3.16 on
            raise ValueError(
                "Expected `exclude_from_weight_decay` before the optimizer is built. Received: a "
                "call after it. Call it before `fit`."
            )
        super().exclude_from_weight_decay(var_list, var_names)

    # Building

    def _create_state(self, variables: list[Variable]) -> None:
        rule, stepped = self.rule(), self._stepped(variables)
        scalars.flags_of(options_of(self), rule)  # like all checks, before any state exists
        for variable in stepped:
            checks.trainable(variable)
            self._backend.storage.check_supported(variable)
            constraints.check_claim(self._backend.storage, variable)
            choices_for(self, self._backend.storage, variable, False)
        check_patterns(self, stepped)
        with precision.keeping_float64(stepped):
            super()._create_state(variables)
            plans = self._plans_for(stepped, rule)
            for plan in plans:
                # Frozen rows' counters are stopped below, and a graph may make its variables later.
                with self._backend.storage.eagerly() if plan.frozen else contextlib.nullcontext():
                    self._give_state(plan)
            dtype = max((plan.formula.dtype for plan in plans), default="float32")
            shared_state = {
                state.name: self.add_variable((), Filled(state.initial), dtype, name=state.name)
                for state in rule.shared
            }
            accumulator = None
            if self.gradient_accumulation_steps:
                name = accumulation.PRESENT
                present = self.add_variable((len(plans),), dtype="float32", name=name)
                accumulator = accumulation.Accumulator(self._backend, plans, present)
        self._pipeline = Pipeline(self._backend, rule, plans, shared_state, accumulator)
        self._positions = {internals.key_of(self, v): i for i, v in enumerate(stepped)}
        self._pipeline.set_idle_decays(self._decays_under(rule))
        with self._backend.storage.eagerly():
            self._follow_frozen([plan for plan in plans if plan.frozen])
        self._renew_lags()

    def _stepped(self, variables: Sequence[Variable]) -> list[Variable]:
        return [variable for variable in variables if not internals.is_overwritten(self, variable)]

    def _plans_for(self, variables: Sequence[Variable], rule: Rule) -> list[Plan]:
        decays = self.built and not (self.weight_decay is None or checks.is_zero(self.weight_decay))
        storage = self._backend.storage
        plans = make_plans(
            Formula(rule, "float32", scalars.flags_of(options_of(self), rule)),
            self.lazy,
            [(v, choices_for(self, storage, v, decays and self._decays(v))) for v in variables],
        )
        for plan in plans if self.built else ():
            plan.salt = rounding.salt(self.seed, internals.position_of(self, plan.variable))
        return plans

    def _give_state(self, plan: Plan) -> None:
        variable, seen = plan.variable, accumulation.SEEN
        for name, rank, initial, dtype in plan.state_specs:
            plan.state[name] = self._add_state(variable, name, rank, Filled(initial), dtype)
        if self.use_ema:
            plan.extra[averaging.AVERAGE] = internals.average_of(self, variable)
        if self.gradient_accumulation_steps:
            plan.extra[accumulation.BUFFER] = internals.accumulator_of(self, variable)
            plan.extra[seen] = self._add_state(variable, seen, 1, Filled(0.0), "float32")
        if plan.table:
            self._backend.storage.tune_memory([variable, *plan.state.values()])

    def _foreseen(self, model: keras.Model) -> tuple[list[Variable], list[Array]] | None:
        compiled_with = getattr(model, "optimizer", None)
        if not (variables := stock.share_of(self, compiled_with, model.trainable_variables)):
            return None
        rule, arrays = self.rule(), []
        plans = self._plans_for(self._stepped(variables), rule)
        for plan in plans:
            shape = plan.variable.shape
            shapes = {spec.name: shape[: spec.rank] for spec in plan.state_specs}
            if self.use_ema:
                shapes[averaging.AVERAGE] = shape
            if self.gradient_accumulation_steps:
                shapes[accumulation.SEEN] = shape[:1]
            arrays += [Array(role, own, plan.variable) for role, own in shapes.items()]
        if self.gradient_accumulation_steps:
            arrays += [Array(accumulation.BUFFER, v.shape, v) for v in variables]
            arrays.append(Array(accumulation.PRESENT, [len(plans)]))
        return variables, arrays + [Array(state.name, ()) for state in rule.shared]

    # Changes after `build`

    def _keeps(self, name: str) -> bool:
        """Whether the optimizer has been built with state of that name."""
        return self.built and any(slot.name == name for slot in self._pipeline.rule.slots)

    def _accept(self, name: str, old: Any) -> None:
        if not self.built:
            return
        if name == "use_ema" and self.use_ema:
            plans = self._pipeline.plans
            self._require(all(averaging.AVERAGE in plan.extra for plan in plans), name)
        elif name == "gradient_accumulation_steps":
            # Counters and a half-full buffer are both measured in the old number of steps.
            self._require(bool(old and getattr(self, name)) and not self._counted(), name)
            self._require(self._current_step(name) % old == 0, name)
        elif name in ("tables", *PER_TABLE):
            check_patterns(self, [plan.variable for plan in self._pipeline.plans])
        self._replan(name)

    def _replan(self, name: str) -> None:
        pipeline, rule = self._pipeline, self.rule()
        plans = self._plans_for([plan.variable for plan in pipeline.plans], rule)
        pairs = list(zip(pipeline.plans, plans, strict=True))
        # An argument that gives nothing but a state's first value can have no effect any more.
        is_read = name in rule.inputs or name in rule.prepare_inputs

        def specs(plan: Plan) -> list[StateSpec]:
            return [spec._replace(initial=0) if is_read else spec for spec in plan.state_specs]

        has_same_state = all(specs(old) == specs(new) for old, new in pairs)
        self._require(has_same_state and rule.shared == pipeline.rule.shared, name)
        if rule.prepare and self._counted() and not self._holds_state():
            raise held_elsewhere(name)  # `prepare` may read the step
        refrozen = [old for old, new in pairs if old.frozen != new.frozen and counters.of(old)]
        if self._lags() or refrozen:
            self._current_step(name)
            self.catch_up()
        decays = self._decays_under(rule)
        if pipeline.idle_decays and decays != pipeline.idle_decays:
            self._current_step(name)
            self._catch_up(self._counted(), pipeline.idle_decays)
        pipeline.rule = rule
        for old, new in pairs:
            old.table, old.lazy, old.formula, old.salt = new.table, new.lazy, new.formula, new.salt
            old.l2, old.frozen = new.l2, new.frozen
        pipeline.set_idle_decays(decays)
        self._follow_frozen(refrozen)
        self._renew_lags()

    def _require(self, is_possible: bool, name: str) -> None:
        if not is_possible:
            hint = "A number that must start at 0 can be a `keras.Variable`."
            if name == "table_l2":
                hint = "A table that starts with a strength of 0 may be given another later."
            raise ValueError(
                f"Expected `{name}` to be set before `build`, as the optimizer's state depends on "
                f"it. Received: {name}={getattr(self, name)!r} after it. Pass it to a new "
                f"optimizer. {hint}"
            )

    def _current_step(self, name: str) -> int:
        """Raises unless the optimizer's variables hold its state."""
        if not self._holds_state() or self._is_tracing():
            raise held_elsewhere(name)
        return int(internals.step_variable(self).numpy())

    # Lagging rows

    @property
    def variables(self) -> list[Variable]:
        return [*super().variables, *self._unsaved()]

    def _unsaved(self) -> list[Variable]:
        return self._pipeline.keeper.variables if "_pipeline" in vars(self) else []

    def _lags(self) -> list[Lag]:
        return self._pipeline.keeper.lags if "_pipeline" in vars(self) else []

    def _serve(self, model: int, tables: set[int] | None) -> None:
        served = self._pipeline.keeper.served
        if served.get(model) != tables:
            served.pop(model, None)
            served.update({} if tables is None else {model: tables})
            self._renew_lags()

    def _renew_lags(self) -> None:
        with precision.keeping_float64([plan.variable for plan in self._pipeline.plans]):
            self._pipeline.keeper.renew(options_of(self))

    def _warn_again(self) -> None:
        for plan in self._pipeline.plans:
            plan.warned = False

    # Counters

    def _counted(self) -> list[Plan]:
        return [plan for plan in self._pipeline.plans if plan.formula.catches_up]

    def _decays_under(self, rule: Rule) -> dict[str, float] | None:
        if not self._counted():
            return {}
        options, storage = options_of(self), self._backend.storage
        return scalars.idle_decays(options, storage, rule, self._pipeline.shared_state)

    def _idle_decays(self) -> dict[str, float] | None:
        return self._pipeline.idle_decays

    def _catch_up(self, plans: Sequence[Plan], decays: dict[str, float]) -> None:
        storage = self._backend.storage
        self._on_each(plans, lambda plan: counters.catch_up(storage, plan, decays, self.iterations))

    def _follow_frozen(self, plans: Sequence[Plan]) -> None:
        storage, decays = self._backend.storage, self._pipeline.idle_decays
        self._on_each(
            [plan for plan in plans if plan.formula.counters],
            lambda plan: counters.follow_frozen(storage, plan, decays, self.iterations),
        )

    def _on_each(self, plans: Sequence[Plan], function: Callable[[Plan], None]) -> None:
        def run() -> None:
            for plan in plans:
                with self._backend.storage.on_device_of(plan.variable):
                    function(plan)

        if variables := [plan.variable for plan in plans]:
            with precision.keeping_float64(variables):
                self._backend.replicas.on_each(run, variables)

    # Loading

    def _restored(self, layout: saving.Layout, loaded: set[int]) -> None:
        storage, plans = self._backend.storage, self._pipeline.plans
        decayed = [plan.formula.decays for plan in plans]
        self._replan("weight_decay")  # the file may have brought exclusions
        if decayed != [plan.formula.decays for plan in plans]:
            self._forget_traces("weight_decay")

        lagging = [plan for plan in self._counted() if id(plan.state[LAST_STEP]) in loaded]
        if layout.idle_decays and layout.idle_decays != self._pipeline.idle_decays:
            self._catch_up(lagging, layout.idle_decays)

        def restart(plan: Plan) -> None:
            """What the file lacks must agree with the weights and the step that it brought."""
            for own in counters.of(plan):
                if id(own) not in loaded:
                    counters.restart(storage, own, self.iterations)
            average = plan.extra.get(averaging.AVERAGE)
            if average is not None and id(average) not in loaded:
                storage.write(average, averaging.initial(storage, plan.variable))

        if any(id(v) not in loaded for plan in plans for v in plan.all_state):
            self._on_each(plans, restart)
        self._follow_frozen(plans)
