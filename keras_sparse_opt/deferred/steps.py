"""The deferred steps of one optimizer: which tables defer, and their share of each step."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from keras_sparse_opt.core import causes
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Gradient, Rows
from keras_sparse_opt.core.tensors import Tensor, Variable, keeping_float64, size_of
from keras_sparse_opt.deferred import eligibility, history
from keras_sparse_opt.deferred.factored import FactoredTable
from keras_sparse_opt.deferred.history import History, Moment
from keras_sparse_opt.deferred.table import DeferredTable, Formulas, deferred_table_of
from keras_sparse_opt.rules.formula import NOW, CatchUp, CurrentWeight, Formula
from keras_sparse_opt.rules.idle_steps import IdleSteps
from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt.runtime.engine import Update
from keras_sparse_opt.runtime.interface import Traces
from keras_sparse_opt.runtime.patches import Patches
from keras_sparse_opt.runtime.steps import current_step
from keras_sparse_opt.state.hyperparameters import Hyperparameters
from keras_sparse_opt.state.table import TableState


class DeferredSteps:
    """Creates and owns the bookkeeping of the tables whose idle steps are deferred.

    None of it is among the optimizer's state, because tables are brought up to date first.

    Attributes:
        tables: Those that can defer, by their state.
        obstacles: For each variable, why it doesn't, even if it is attached.
        lock: Held while anything writes the tables, or reads them with their stamps.
        traces: The compiled steps, which hold the stamps and the history.
        report: Tells the user that a table's steps pass over all of it.
    """

    def __init__(
        self,
        backend: Backend,
        states: Sequence[TableState],
        parameters: Hyperparameters,
        traces: Traces,
        report: Callable[[TableState, Cause], None],
    ) -> None:
        self.backend, self.states, self.parameters = backend, states, parameters
        self.tables: dict[TableState, DeferredTable] = {}
        self.obstacles: dict[TableState, Cause | None] = {}
        self.lock, self.traces, self.report = threading.RLock(), traces, report
        self._looked_up: dict[Hashable, set[int]] = {}
        self._watches = Patches()
        self.renew()

    @property
    def bookkeeping(self) -> list[Variable]:
        each = [variable for table in self.tables.values() for variable in table.bookkeeping]
        return list({id(variable): variable for variable in each}.values())

    def attach(self, model: Hashable, tables: set[int] | None) -> None:
        """Takes the `id`s of the tables whose look-ups an attached model shows. `None` detaches."""
        if self._looked_up.get(model) != tables:
            self._looked_up.pop(model, None)
            self._looked_up.update({} if tables is None else {model: tables})
            self.renew()

    def release(self) -> None:
        """Catches up every table, and stops deferring until `renew`."""
        if self.tables:
            self.traces.forget()
        while self.tables:
            table = self.tables.popitem()[1]
            for variable in table.guarded:  # so that no graph that reads it is forgotten meanwhile
                self.backend.guard.watch(variable, None, self._watches)
            table.release()

    def renew(self) -> None:
        """Starts afresh, after a change of the plans or of the attached models."""
        self.release()
        attached = bool(self._looked_up)
        looked_up = set().union(*self._looked_up.values())
        averages = self.parameters.optimizer.use_ema
        histories: dict[Any, History] = {}
        formulas_of = functools.cache(_formulas)
        with keeping_float64([state.variable for state in self.states]):
            for state in self.states:
                obstacle = eligibility.obstacle(state, self.parameters, attached)
                obstacle = obstacle or self.backend.guard.blindness
                is_seen, formula = id(state.variable) in looked_up, state.plan.formula
                if is_seen and size_of(state.variable) <= self.backend.steps.smallest_table:
                    obstacle = obstacle or causes.SMALL
                self.obstacles[state] = obstacle
                if obstacle or not is_seen or not (state.moves_idle_rows or averages):
                    continue
                decays = formula.has_weight_decay and state.moves_idle_rows
                key = formula.dtype, decays, self.backend.storage.other_device(state.variable)
                if key not in histories:
                    idle: Any = formula.rule.idle if state.moves_idle_rows else None
                    steps = IdleSteps(history.LENGTH, idle, decays, averages)
                    step = formulas_of(formula, steps).step
                    histories[key] = History(self.backend.storage, step, state.variable)
                formulas = formulas_of(formula, histories[key].steps)
                is_factored = state.keras_side and state.keras_side.is_factored
                cls = FactoredTable if is_factored else DeferredTable
                self.tables[state] = cls(state, formulas, histories[key], self)
        self._watches.undo()
        if self.tables:
            self.traces.forget()

    def give_up(self, state: TableState) -> None:
        """Stops deferring a table's steps, since another optimizer is about to."""
        for tables in self._looked_up.values():
            tables.discard(id(state.variable))
        self.renew()

    # A step

    def locked(self) -> contextlib.AbstractContextManager[Any]:
        """Keeps other threads' catch-ups out, from `decide` to `end`."""
        return self.lock if self.tables else contextlib.nullcontext()

    def defers(self, state: TableState) -> bool:
        return state in self.tables and self.tables[state].defers

    def decide(self, state: TableState, gradient: Gradient | None) -> Cause | None:
        """Settles whether a table defers this step. Returns what stops it, if it should."""
        if (table := self.tables.get(state)) is None:
            if another_optimizers := deferred_table_of(state.variable):
                another_optimizers.before_access()
            if not state.moves_idle_rows:
                return None
            return causes.NOT_LOOKED_UP if self._looked_up else causes.NOT_ATTACHED
        guard, cause = self.backend.guard, None
        if state.variable.constraint is not None:  # it has been given one since
            cause = causes.not_deferrable(eligibility.CONSTRAINED)
        elif (step := current_step.get()).trains and not (step.tables or table.was_read):
            cause = causes.FIRST_STEP
        elif not (table.is_in_step and step.trains):
            cause = causes.READ_IN_STEP if table.was_read else causes.OUTSIDE_STEP
        elif isinstance(gradient, Rows):
            table.set_exposure(guard.exposure(table))
            cause = table.exposure or guard.obstacle(table)
        table.defers = isinstance(gradient, Rows) and cause is None
        if not table.defers:
            guard.make_current(table)
        return cause

    @property
    def histories(self) -> list[History]:
        """The histories that this step advances."""
        return list(dict.fromkeys(t.history for t in self.tables.values() if t.defers))

    def scalar_names(self) -> list[tuple[str, str]]:
        """The dtype and name of each scalar that this step's deferral reads."""
        formulas = [each.formula for each in self.histories]
        return [(f.dtype, name) for f in formulas for name in f.scalar_names if name != NOW]

    def begin(self, scalars: Mapping[str, Mapping[str, Tensor]]) -> dict[History, Moment]:
        """Returns each history's moment for this step, from the step's scalars by dtype."""
        return {each: each.moment(scalars[each.formula.dtype]) for each in self.histories}

    def upkeep(self, moments: Mapping[History, Moment]) -> list[Update]:
        """Returns the updates that add this step to each history, and that sweep each table."""
        shares: dict[Any, Rows] = {}
        sweeps = [t.sweep(moments[t.history], shares) for t in self.tables.values() if t.defers]
        return [*(each.advance(moment) for each, moment in moments.items()), *sweeps]

    def end(self, moments: Mapping[History, Moment]) -> None:
        """Records the time of the step that the idle rows have just missed."""
        tables = [table for table in self.tables.values() if table.history in moments]
        times = {each: each.set_clock(moment) for each, moment in moments.items()}
        for table in tables:
            table.follow_clock(times[table.history])


def _formulas(plain: Formula, steps: IdleSteps) -> Formulas:
    step = dataclasses.replace(plain, deferred=steps)
    return Formulas(step, CatchUp(step), CurrentWeight(step))
