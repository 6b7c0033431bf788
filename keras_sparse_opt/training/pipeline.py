"""One step of an optimizer: unscale, accumulate, freeze, clip, update, constrain and average."""

import dataclasses
import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from keras import ops

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows, with_values
from keras_sparse_opt.core.tensors import Tensor, dtype_of
from keras_sparse_opt.cpu.engine import CpuEngine
from keras_sparse_opt.deferred.steps import DeferredSteps
from keras_sparse_opt.rules.common import blend
from keras_sparse_opt.rules.formula import AVERAGE, L2, LIMIT, Formula
from keras_sparse_opt.runtime import dispatch
from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt.runtime.engine import Job, Update
from keras_sparse_opt.state.hybrid import KerasSide
from keras_sparse_opt.state.hyperparameters import Hyperparameters, as_scalar
from keras_sparse_opt.state.table import TableState
from keras_sparse_opt.training import constraints
from keras_sparse_opt.training.accumulation import Accumulator, Logged, with_idle_rows
from keras_sparse_opt.training.clipping import clip_of
from keras_sparse_opt.training.report import Report

Gradients: TypeAlias = Mapping[TableState, Gradient]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Takes the steps. It reads the options from the optimizer's attributes, anew each time."""

    backend: Backend
    parameters: Hyperparameters
    states: Sequence[TableState]
    deferred: DeferredSteps
    accumulator: Accumulator | None
    report: Report

    def step(self, gradients: Gradients, forced: str) -> None:
        """Takes one step. `forced` is the value of `forced_path()`."""
        gradients = {state: self._prepared(state, each) for state, each in gradients.items()}
        if self.accumulator:
            self._accumulate(self.accumulator, gradients, forced)
        else:
            self._update(gradients, forced)
            for state in self.states:
                if state not in gradients:
                    state.sit_out(True)
        if self.parameters.optimizer.use_ema:
            _average(self.parameters, self.states, self.deferred)

    def _prepared(self, state: TableState, gradient: Gradient) -> Gradient:
        """The gradient unscaled, and with its idle rows marked if it is a table's and dense."""
        storage, scale = self.backend.storage, self.parameters.optimizer.loss_scale_factor
        if isinstance(gradient, Dense) and state.plan.is_table:
            gradient = with_idle_rows(state, gradient)
        if scale is None:
            return gradient
        scale = as_scalar(storage, "loss_scale_factor", scale, dtype_of(gradient.values))
        return with_values(gradient, gradient.values / storage.to_device_of(scale, state.variable))

    def _accumulate(self, accumulator: Accumulator, gradients: Gradients, forced: str) -> None:
        optimizer = self.parameters.optimizer
        steps = optimizer.gradient_accumulation_steps
        deferring = set(filter(self.deferred.defers, self.states))

        def update(logged: Logged) -> None:
            listed = {s: accumulator.logs[s].listed(*logged[s]) for s in logged}
            listed = {s: rows for s, rows in listed.items() if self._reads_buffer(s, rows, forced)}
            others = [state for state in self.states if state not in listed]
            means = accumulator.means(others, logged, gradients, deferring)
            self._update({s: listed.get(s) or means[s] for s in self.states}, forced, listed)
            for state in self.states:
                if state not in gradients:
                    state.sit_out(ops.logical_not(accumulator.was_present(state)))
            accumulator.reset(means)

        self.report.note_paths(gradients, accumulator.add(gradients, steps, forced))
        is_due = ops.equal((keras_internals.step_variable(optimizer) + 1) % steps, 0)
        written = [*(state.variable for state in self.states), *optimizer.variables]
        for flag, logged in accumulator.ways_to_update(gradients, deferring):
            run = functools.partial(update, logged)
            self.backend.control.run_if(ops.logical_and(is_due, flag), run, written)

    def _reads_buffer(self, state: TableState, rows: Rows, forced: str) -> bool:
        """Whether the CPU kernel can take the mean from its buffer, as nothing else needs it."""
        is_needed = state.plan.frozen or state.variable.constraint is not None
        if is_needed or clip_of(self.parameters.optimizer) or forced not in ("auto", "fused"):
            return False
        table = self.deferred.tables[state] if self.deferred.defers(state) else None
        if table and table.needs_gradient:
            return False
        formula = (table.formulas.step if table else state.plan.formula).from_buffer
        trial = Update(formula, state.variables_for(formula), rows, {}, table=True)
        kernels = [each for each in self.backend.engines if isinstance(each, CpuEngine)]
        answers = [answer for kernel in kernels for answer in kernel.prepare([trial], forced)]
        return any(isinstance(each, Job) for each in answers)

    def _update(self, gradients: Gradients, forced: str, buffered: Container[Any] = ()) -> None:
        """Steps all variables. For those that are `buffered`, the gradient only names the rows."""
        backend, storage = self.backend, self.backend.storage
        scalars, clip = self._scalars(gradients), clip_of(self.parameters.optimizer)
        moments = self.deferred.begin(scalars)
        pairs = [(state.variable, self._unfrozen(state, each)) for state, each in gradients.items()]
        clipped = clip.of(backend, forced, pairs) if clip and pairs else [each for _, each in pairs]
        constrained, updates, afterwards = dict[TableState, Gradient](), {}, []
        for state, gradient in zip(gradients, clipped, strict=True):
            limit = clip and clip.limit_for(storage, state.variable, gradient)
            if limit and state.keras_side:
                gradient, limit = _limited(state, gradient, limit), None
            if self.deferred.defers(state):
                table = self.deferred.tables[state]
                update = table.step(gradient, moments[table.history])
            elif state.keras_side:
                dense = self._step_by_keras(state.keras_side, state, gradient)
                constrained |= {} if state.variable.constraint is None else {state: dense}
                continue
            else:
                if isinstance(gradient, Rows) and state.moves_idle_rows:
                    gradient = _on_all_rows(state, gradient)
                update, *others = _updates(state, gradient, scalars[state.plan.formula.dtype])
                afterwards += others
            if state.plan.formula.has_l2:
                update.scalars = {**update.scalars, L2: state.plan.l2}
            if limit:
                assert isinstance(update.formula, Formula)
                update.formula = update.formula.with_limit
                update.scalars = {**update.scalars, LIMIT: limit}
            if norm := constraints.as_scalars(state, gradient):
                assert isinstance(update.formula, Formula)
                update.formula = update.formula.with_norm
                update.scalars = {**update.scalars, **norm}
            elif state.variable.constraint is not None:
                constrained[state] = gradient
            elif state in buffered:
                assert isinstance(update.formula, Formula)
                update.formula = update.formula.from_buffer
                update.variables = state.variables_for(update.formula)
            updates[state] = update
        paths = dispatch.run(
            backend, [*updates.values(), *afterwards, *self.deferred.upkeep(moments)], forced
        )
        self.report.note_paths(updates, paths[: len(updates)])
        self.deferred.end(moments)
        for state, gradient in constrained.items():
            with storage.on_device_of(state.variable):
                constraints.constrain(state, gradient)
        widest = scalars.get("float64") or scalars.get("float32", {})
        for name, variable in self.parameters.shared_state.items():
            if name in widest:
                storage.write(variable, storage.tensor(widest[name], dtype_of(variable)))

    def _step_by_keras(self, side: KerasSide, state: TableState, gradient: Gradient) -> Dense:
        optimizer, variable = state.optimizer, state.variable
        dense = _on_all_rows(state, gradient) if isinstance(gradient, Rows) else gradient
        self.report.note_paths([state], [dispatch.Path("stock")])
        if dense.mask is None:  # or else the last micro-step had no gradient, which Keras skips
            with self.backend.guard.foreign():
                rate = optimizer.learning_rate
            decays = keras_internals.uses_weight_decay(optimizer, variable)
            side.step(variable, dense.values, rate, decays)
        return dense

    def _scalars(self, states: Iterable[TableState]) -> dict[str, dict[str, Tensor]]:
        """Returns the scalars that the step's formulas read, by dtype."""
        formulas = dict.fromkeys(state.plan.formula for state in states)
        wanted = [(f.dtype, name) for f in formulas for name in f.scalar_names if name != L2]
        names: dict[str, dict[str, None]] = {formula.dtype: {} for formula in formulas}
        for dtype, name in wanted + self.deferred.scalar_names():
            names[dtype][name] = None
        with self.backend.guard.foreign():
            return {dtype: self.parameters.scalars(group, dtype) for dtype, group in names.items()}

    def _unfrozen(self, state: TableState, gradient: Gradient) -> Gradient:
        if not (frozen := state.plan.frozen):
            return gradient
        with self.backend.storage.on_device_of(state.variable):
            return frozen.left_out_of(gradient)


def _on_all_rows(state: TableState, rows: Rows) -> Dense:
    """The gradient with which the idle rows take the step too."""
    plan, variable, access = state.plan, state.variable, state.backend.rows
    with access.storage.on_device_of(variable):
        used = access.named(rows, variable) if plan.formula.has_l2 else None
        mask = ~plan.frozen.mask() if plan.frozen else None
        return Dense(access.densify(rows, variable), mask, used=used)


def _limited(state: TableState, gradient: Gradient, limit: float) -> Gradient:
    with state.backend.storage.on_device_of(state.variable):
        if isinstance(gradient, Rows) and not gradient.distinct:
            gradient = state.backend.rows.merge(gradient, state.variable.shape[0])
        return with_values(gradient, ops.clip(gradient.values, -limit, limit))


def _updates(state: TableState, gradient: Gradient, scalars: Mapping[str, Tensor]) -> list[Update]:
    """Returns one update, or two if idle rows step as well and must not pay `table_l2`."""
    plan = state.plan

    def update(formula: Formula, gradient: Gradient) -> Update:
        variables = state.variables_for(formula)
        return Update(formula, variables, gradient, scalars, plan.salt, plan.is_table)

    if isinstance(gradient, Rows) or gradient.used is None:
        return [update(plan.formula, gradient)]
    shares = {plan.formula: gradient.used, plan.formula.without_l2: ~gradient.used}
    if gradient.mask is not None:
        shares = {formula: rows & gradient.mask for formula, rows in shares.items()}
    return [update(formula, Dense(gradient.values, rows)) for formula, rows in shares.items()]


def _average(
    parameters: Hyperparameters, states: Sequence[TableState], deferred: DeferredSteps
) -> None:
    """Updates the averages of `use_ema`: after the step and before its count, as Keras does."""
    optimizer, storage = parameters.optimizer, parameters.storage
    for state in states:
        if not deferred.defers(state):  # or else its formula has done this
            average, frozen = state.arrays[AVERAGE], state.plan.frozen
            dtype = state.plan.formula.dtype
            weight = ops.cast(storage.read(state.variable), dtype)
            share = storage.to_device_of(parameters.average_momentum(dtype), average)
            with storage.on_device_of(average):
                new = blend(storage.tensor(storage.read(average), dtype), weight, share)
                new = frozen.keep(weight, new) if frozen else new
                storage.write(average, storage.tensor(new, dtype_of(average)))
    if frequency := optimizer.ema_overwrite_frequency:
        overwrite_if(ops.equal((optimizer.iterations + 1) % frequency, 0), states, deferred)


def overwrite_if(flag: Tensor, states: Sequence[TableState], deferred: DeferredSteps) -> None:
    """Sets the weights to their averages."""
    backend, storage = deferred.backend, deferred.backend.storage
    tables = [deferred.tables[state] for state in states if deferred.defers(state)]

    def overwrite() -> None:
        for table in tables:
            backend.guard.make_current(table)
        for state in states:
            variable, frozen = state.variable, state.plan.frozen
            with storage.on_device_of(variable):
                # On JAX the two would otherwise share a buffer, which a step can't donate twice.
                new = ops.cast(ops.copy(storage.read(state.arrays[AVERAGE])), dtype_of(variable))
                storage.write(variable, frozen.keep(storage.read(variable), new) if frozen else new)

    written = [state.variable for state in states]
    written += [variable for table in tables for variable in table.written[1:]]
    backend.control.run_if(flag, overwrite, written)
