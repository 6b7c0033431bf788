"""Tells whether a table's idle steps can be deferred under its rule and options."""

import dataclasses
from typing import Any

import numpy as np
from keras import ops

from keras_sparse_opt.core import causes, keras_internals
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.rules import idle_steps
from keras_sparse_opt.rules.declaration import Idle
from keras_sparse_opt.rules.formula import Context, Formula
from keras_sparse_opt.state.hyperparameters import Hyperparameters
from keras_sparse_opt.state.table import TableState

CONSTRAINED = "its constraint acts on them at each step"

_TRIAL_STEPS = 4
_TRIAL_SCALARS = {"learning_rate": 0.125, "weight_decay": 0.5}  # the real ones may be near zero


def obstacle(state: TableState, parameters: Hyperparameters, is_attached: bool) -> Cause | None:
    """Why the variable's idle steps can't be deferred, attached or not."""
    optimizer, plan, rule = parameters.optimizer, state.plan, parameters.rule
    if state.has_varying_decay:
        return causes.VARYING_DECAY
    if not plan.is_table:
        return causes.NO_TABLE
    if optimizer.gradient_accumulation_steps and optimizer.use_ema:
        reason = "under accumulation, `use_ema` averages between the updates too"
    elif state.variable.constraint is not None:
        reason = CONSTRAINED
    elif state.keras_side and (problem := state.keras_side.obstacle(state.variable)):
        reason = problem
    elif plan.is_lazy or rule.still_when_idle:
        return None
    elif not isinstance(rule.idle, Idle):
        reason = rule.idle or "the rule doesn't state its idle steps"
    elif optimizer.use_ema and not rule.idle.is_linear:
        reason = "`use_ema` has no closed form under this rule"
    else:
        # A subclass that changes `update` alone would inherit the idle steps of another rule.
        is_ours = optimizer.rule.__module__.startswith("keras_sparse_opt.")
        is_trusted = is_ours or not is_attached or _agrees(parameters, plan.formula)
        return None if is_trusted else causes.WRONG_IDLE
    cause = causes.not_deferrable(reason)
    return dataclasses.replace(cause, way_out="") if state.keras_side else cause


def _agrees(parameters: Hyperparameters, formula: Formula) -> bool:
    """Whether, after one real step, `Idle` and `update` give the same for a few zero gradients."""
    rule, storage = formula.rule, parameters.storage
    assert isinstance(rule.idle, Idle)
    plain = dataclasses.replace(formula, row_wise=False, rounding=None, has_l2=False)
    steps = idle_steps.IdleSteps(1, rule.idle, formula.has_weight_decay, averages=False)

    def vector(*numbers: float) -> Tensor:
        return storage.tensor(np.resize(numbers, 3), formula.dtype)

    def same(function: Any) -> Any:
        return function

    with storage.eagerly(), keras_internals.outside_stateless_scope():
        names = [*plain.scalar_names, *steps.scalar_names]
        context = Context(same, same, tuple, same)
        scalars = parameters.scalars(names, formula.dtype, **_TRIAL_SCALARS)
        first = [vector(1.0, -2.0, 0.5), *(vector(slot.initial) for slot in rule.slots)]
        stepped = start = plain.evaluate(context, first, vector(0.5, 0.25, -1.0), scalars)
        past = {name: vector(value) for name, value in steps.start.items()}
        for _ in range(_TRIAL_STEPS):
            stepped = plain.evaluate(context, stepped, vector(0.0), scalars)
            past = idle_steps.advance(steps, same, past, scalars)
        kept = iter(start)
        values = [next(kept), *(next(kept) if slot else None for slot in rule.arguments)]
        caught_up, _ = idle_steps.catch_up(steps, same, past, values, None)
        claimed = [value for value in caught_up if value is not None]
        changes = [
            [ops.convert_to_numpy(after - before) for before, after in zip(start, end, strict=True)]
            for end in (claimed, stepped)
        ]
    return np.allclose(changes[0], changes[1], rtol=1e-3, atol=1e-6)
