"""Works out why a step passes over the whole of a variable, the likeliest cause first."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_sparse_opt.core import causes, keras_internals, stock
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows
from keras_sparse_opt.core.shards import is_local
from keras_sparse_opt.core.tensors import Variable, is_large, path_of
from keras_sparse_opt.deferred.steps import DeferredSteps
from keras_sparse_opt.state.plan import Plan, is_row_wise
from keras_sparse_opt.state.table import TableState
from keras_sparse_opt.training import constraints
from keras_sparse_opt.training.report import Report


def assess(deferred: DeferredSteps, report: Report, gradients: dict[TableState, Gradient]) -> None:
    """Settles how each variable steps, and warns or raises, before anything is written."""
    # Where rows need `scale_loss`, which Keras's wrappers don't pass on, they rule those out.
    may_be_wrapped = not deferred.backend.capture.needs_watch or any(
        state.plan.is_table and isinstance(each, Dense) for state, each in gradients.items()
    )
    wrapper = stock.calling_wrapper() if may_be_wrapped else None
    for state in deferred.states:
        gradient, cost = gradients.get(state), report.costs[state]
        if state.plan.is_table and isinstance(gradient, Dense) and gradient.no_rows:
            gradient = gradients[state] = gradient.no_rows
        if isinstance(gradient, Rows) and not (state.plan.is_table or report.is_resumed):
            _check_row_wise(state)
        idling = deferred.decide(state, gradient)
        if gradient is not None:
            cost.had_rows = isinstance(gradient, Rows)
            cost.cause = _cause_of(deferred, state, gradient, idling, wrapper, cost.cause)
            if cost.cause:
                report.warn_once(state, cost.cause)
        elif state.plan.formula.has_last_step or state in deferred.tables:
            cost.cause = causes.SAT_OUT


def worth_capturing(deferred: DeferredSteps, report: Report) -> Iterator[Variable]:
    """Yields all variables but the small ones that step whole, whatever their gradients' form."""
    for state in deferred.states:
        cost, is_small = report.costs[state], deferred.obstacles[state] is causes.SMALL
        if not state.plan.is_table:  # one step shows whether it is looked up
            is_small = bool(cost.path) and not (cost.had_rows or is_large(state.variable))
        is_needed = state.plan.formula.has_l2 or is_local(state.variable)
        if not (is_small and state.moves_idle_rows) or is_needed:
            yield state.variable


def _check_row_wise(state: TableState) -> None:
    """A row-wise rule is another rule on a variable that is no table."""
    optimizer, variable, rule = state.optimizer, state.variable, state.plan.formula.rule
    is_wide = any(n > 1 for n in variable.shape[1:]) and not state.keras_side
    if is_row_wise(rule) and optimizer.tables is None and is_wide:
        raise ValueError(
            "Expected each looked-up variable to be a table, as tables alone get the row-wise "
            f"state of `{type(optimizer).__name__}`. Received: '{path_of(variable)}', which isn't "
            f"named `embeddings`. Pass `tables={[variable.name]}`, or `tables=[]` to give it state "
            "for each element."
        )


def _cause_of(
    deferred: DeferredSteps,
    state: TableState,
    gradient: Gradient,
    idling: Cause | None,
    wrapper: Cause | None,
    previous: Cause | None,
) -> Cause | None:
    """Returns `None` if the step is on rows, or if the variable has no rows to be on.

    Args:
        idling: Why the steps of its idle rows aren't deferred in this step.
        wrapper: The cause for the stock wrapper that is calling the optimizer, if one is.
        previous: The result for the step before.
    """
    plan, backend, is_dense = state.plan, state.backend, isinstance(gradient, Dense)
    is_wide = is_dense and not plan.is_table
    if is_wide and not _is_behind_a_sparse_input(plan.variable, gradient):
        return None
    obstacle = deferred.obstacles[state] if state.moves_idle_rows else None
    if obstacle is causes.SMALL:
        return obstacle
    if obstacle and (is_wide or not is_dense):
        return obstacle
    if constraints.couples_rows(plan.variable.constraint, len(plan.variable.shape)):
        return causes.CONSTRAINT
    if not is_dense:
        cause = wrapper if wrapper is causes.STOCK_LOSS_SCALE else gradient.cause or idling
        return cause or backend.rows.detour([plan.variable, *state.arrays.values()])
    if _regularizer(plan) is not None:
        return causes.regularizer(_replacement(plan, [each.plan for each in deferred.states]))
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
    """Returns the strength of a plain L2 penalty, or `None`, as for any subclass."""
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
    values, last = set(strengths.values()), list(strengths)[-1]
    by_table = {pattern: value for pattern, value in strengths.items() if value is not None}
    line = f"table_l2={values.pop() if len(values) == 1 else by_table}"
    return line if plan.is_table else f"tables={[last]}, {line}"
