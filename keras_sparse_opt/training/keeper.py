"""Decides which of an optimizer's tables may lag behind, and makes what they need for it."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_sparse_opt.core import causes, keras_internals
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Gradient, Rows
from keras_sparse_opt.core.tensors import Variable, path_of, size_of
from keras_sparse_opt.rules.coasting import Coasting
from keras_sparse_opt.rules.declaration import Idle
from keras_sparse_opt.rules.formula import FROZEN
from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt.training import history, report
from keras_sparse_opt.training.averaging import AVERAGE
from keras_sparse_opt.training.history import History
from keras_sparse_opt.training.idle_check import agrees
from keras_sparse_opt.training.lag import Formulas, Lag
from keras_sparse_opt.training.options import Options
from keras_sparse_opt.training.plans import Plan

_CONSTRAINED = "its constraint acts on them at each step"
_OURS = "keras_sparse_opt."


class Keeper:
    """Its variables are never saved, as a table that is up to date has no use for their values.

    Attributes:
        served: For each attached model, the `id` of each table whose look-ups we see.
        variables: The stamps, flags and histories.
    """

    def __init__(
        self, backend: Backend, plans: Sequence[Plan], shared_state: Mapping[str, Variable]
    ) -> None:
        self.backend, self.plans, self.shared_state = backend, plans, shared_state
        self.served: dict[Hashable, set[int]] = {}
        self.variables: list[Variable] = []
        self._made_for: Any = []

    @property
    def lags(self) -> list[Lag]:
        return [plan.lag for plan in self.plans if plan.lag]

    def renew(self, options: Options) -> None:
        """Follows a change of the plans or of `served`. Every table ends up to date."""
        tables = [lag.table for lag in self.lags]
        for plan in self.plans:
            if plan.lag:
                plan.lag.release()
            plan.lag, plan.obstacle = None, self._obstacle(plan, options)
        groups = self._groups(options)
        layout = [(list(c.start.items()), [(id(p), p.frozen) for p in own]) for c, own in groups]
        if layout != self._made_for:
            self._made_for = layout
            for plan in self.plans:
                plan.coasts = False
            self.variables = [v for group in groups for v in self._new_variables(*group)]
            tables += [plan.variable for _, plans in groups for plan in plans]
            self.backend.guard.forget_readers(tables)
        variables = iter(self.variables)
        for coasting, plans in groups:
            advance = dataclasses.replace(
                plans[0].formula, coasting=coasting, task="advance", rounding=None
            )
            own = History(coasting, advance, next(variables), next(variables))
            formulas = functools.cache(functools.partial(Formulas.of, history=own))
            for plan in plans:
                average = [plan.extra[AVERAGE]] if coasting.averages else []
                plan.lag = Lag(
                    self.backend,
                    formulas(plan.formula),
                    own,
                    [plan.variable, *plan.state.values(), *average, next(variables)],
                    next(variables),
                    options.calls,
                    plan.salt,
                    options.argument("use_locking", False),
                    functools.partial(_report_read, plan),
                    functools.partial(self._give_up, plan, options),
                )

    def decide(self, plan: Plan, gradient: Gradient | None) -> Cause | None:
        """Settles whether the plan coasts in this step. Returns what stops it, if it should."""
        cause, plan.coasts = None, False
        if plan.lag is None:
            if plan.moves_idle_rows:
                cause = causes.NOT_SERVED if self.served else causes.NOT_ATTACHED
        elif plan.variable.constraint is not None:  # it has been given one since
            cause = causes.not_lazy(_CONSTRAINED, warns=True)
        elif not plan.lag.is_in_step:
            cause = causes.READ_IN_STEP if plan.lag.was_read else causes.OUTSIDE_STEP
        elif isinstance(gradient, Rows):
            plan.coasts = self.backend.guard.may_lag(plan.variable)
            cause = None if plan.coasts else causes.READ_IN_STEP
        return cause

    def _obstacle(self, plan: Plan, options: Options) -> Cause | None:
        """Why the idle rows of this variable can't be put off, attached or not."""
        rule, warns = plan.formula.rule, bool(self.served)
        if plan.decay_varies:
            return causes.VARYING_DECAY
        if not plan.table:
            return causes.not_lazy("it is no table", warns=True)
        if options.accumulation_steps:
            return causes.not_lazy("`gradient_accumulation_steps` steps all rows at once", warns)
        if plan.variable.constraint is not None:
            return causes.not_lazy(_CONSTRAINED, warns)
        if plan.lazy or rule.still_when_idle:
            return None
        if not isinstance(rule.idle, Idle):
            return causes.not_lazy(rule.idle or "the rule doesn't state its idle steps", warns)
        if options.ema_momentum is not None and not rule.idle.is_linear:
            return causes.not_lazy("`use_ema` has no closed form under this rule", warns)
        # A subclass that changes `update` alone would inherit the idle steps of another rule.
        if self.served and not options.argument("rule", None).__module__.startswith(_OURS):
            with self.backend.storage.eagerly(), keras_internals.outside_stateless_scope():
                if not agrees(self.backend.storage, options, self.shared_state, plan.formula):
                    return causes.WRONG_IDLE
        return None

    def _groups(self, options: Options) -> list[tuple[Coasting, list[Plan]]]:
        served, averages = set().union(*self.served.values()), options.ema_momentum is not None
        groups: dict[Any, tuple[Coasting, list[Plan]]] = {}
        for plan in self.plans:
            formula = plan.formula
            is_served = id(plan.variable) in served and size_of(plan.variable)
            if is_served and not plan.obstacle and (plan.moves_idle_rows or averages):
                idle = formula.rule.idle if plan.moves_idle_rows else None
                decays = formula.decays and plan.moves_idle_rows
                assert not isinstance(idle, str)
                coasting = Coasting(history.LENGTH, idle, decays, averages)
                key = formula.dtype, decays, self.backend.storage.other_device(plan.variable)
                groups.setdefault(key, (coasting, []))[1].append(plan)
        return list(groups.values())

    def _new_variables(self, coasting: Coasting, plans: Sequence[Plan]) -> list[Variable]:
        storage = self.backend.storage

        def new(table: Variable, name: str, value: np.ndarray, dtype: str, rank: int) -> Variable:
            with storage.eagerly(), storage.scope_for_state_of(table):
                name = f"{path_of(table).replace('/', '_')}_{name}"
                layout = storage.layout(table, rank)
                return keras.Variable(value, dtype=dtype, trainable=False, name=name, layout=layout)

        first, entries = plans[0], np.tile(list(coasting.start.values()), (coasting.length, 1))
        # "int" is int64 on TensorFlow, which can't keep an int32 variable on a GPU.
        variables = [
            new(first.variable, "history", entries, first.formula.dtype, 0),
            new(first.variable, "clock", np.zeros((), "int32"), "int", 0),
        ]
        for plan in plans:
            table, stamps = plan.variable, np.zeros(plan.variable.shape[0], "int32")
            stamps[list(plan.frozen.rows if plan.frozen else ())] = FROZEN
            variables.append(new(table, "stamp", stamps, "int", 1))
            variables.append(new(table, "lags", np.zeros((), "int32"), "int", 0))
        return variables

    def _give_up(self, plan: Plan, options: Options) -> None:
        for tables in self.served.values():
            tables.discard(id(plan.variable))
        self.renew(options)


def _report_read(plan: Plan) -> None:
    plan.dense_cause = plan.dense_cause or causes.READ_IN_STEP
    report.warn_if_dense(plan)
