"""Works out why a step passes over the whole of a variable, the likeliest cause first."""

import re
from collections.abc import Sequence
from typing import Any

import keras

from keras_sparse_opt.core import causes, keras_internals
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense, Gradient
from keras_sparse_opt.core.tensors import Variable, is_large, path_of
from keras_sparse_opt.state.plan import Plan
from keras_sparse_opt.state.table import TableState
from keras_sparse_opt.training import constraints


def diagnose(
    state: TableState,
    states: Sequence[TableState],
    gradient: Gradient,
    obstacle: Cause | None,
    idling: Cause | None,
    wrapper: Cause | None,
    previous: Cause | None,
) -> Cause | None:
    """`None` if the step is on rows, or if the variable has no rows to be on.

    Args:
        states: All of the optimizer's.
        obstacle: Why the steps of its idle rows can never be deferred.
        idling: Why they aren't in this step.
        wrapper: The cause for the stock wrapper that is calling the optimizer, if one is.
        previous: The result for the step before.
    """
    plan, backend, is_dense = state.plan, state.backend, isinstance(gradient, Dense)
    is_wide = is_dense and not plan.is_table
    if is_wide and not _is_behind_a_sparse_input(plan.variable, gradient):
        return None
    if obstacle is causes.SMALL:
        return obstacle
    if obstacle and (is_wide or not is_dense):
        return obstacle
    if constraints.couples_rows(plan.variable):
        return causes.CONSTRAINT
    if not is_dense:
        cause = wrapper if wrapper is causes.STOCK_LOSS_SCALE else gradient.cause or idling
        return cause or backend.rows.detour([plan.variable, *state.arrays.values()])
    if _regularizer(plan) is not None:
        return causes.regularizer(_replacement(plan, [each.plan for each in states]))
    if is_wide:
        return causes.TURNED_OFF if gradient.cause is causes.TURNED_OFF else causes.SPARSE_INPUT
    if wrapper is causes.STOCK_LOSS_SCALE or gradient.cause is causes.NO_SCALE_LOSS:
        return wrapper or gradient.cause
    if gradient.cause not in (None, causes.USED_WHOLE):
        return gradient.cause
    is_known = previous is causes.USED_WHOLE  # so that capture isn't tried out at each step
    return causes.USED_WHOLE if is_known else backend.capture.failure() or causes.USED_WHOLE


def _is_behind_a_sparse_input(variable: Variable, gradient: Gradient) -> bool:
    """An eager gradient doesn't show where it came from, but a functional model's graph does."""
    if not is_large(variable):
        return False
    return gradient.cause is causes.SPARSE_INPUT or any(
        path_of(weight) == path_of(variable)
        for layer in keras_internals.layers_fed_sparse_tensors()
        for weight in layer.weights
    )


def _regularizer(plan: Plan) -> Any:
    return getattr(plan.variable, "regularizer", None)


def _strength(regularizer: Any) -> float | None:
    """`None` unless it is a plain L2 penalty. The types are exact, as a subclass may be any."""
    kind = type(regularizer)
    is_l2 = kind is keras.regularizers.L2 or (
        kind is keras.regularizers.L1L2 and not regularizer.l1
    )
    return float(regularizer.l2) if is_l2 else None


def _replacement(plan: Plan, plans: Sequence[Plan]) -> str | None:
    """The arguments that give this variable and the tables the L2 penalties that they have."""
    if _strength(_regularizer(plan)) is None:
        return None
    strengths = {
        f"(^|/){re.escape('/'.join(path_of(each.variable).split('/')[-2:]))}": (
            each.l2 if each.l2 is not None else _strength(_regularizer(each))
        )
        for each in [*(other for other in plans if other.is_table and other is not plan), plan]
    }
    values, own = set(strengths.values()), list(strengths)[-1]
    by_table = {pattern: value for pattern, value in strengths.items() if value is not None}
    line = f"table_l2={values.pop() if len(values) == 1 else by_table}"
    return line if plan.is_table else f"tables={[own]}, {line}"
