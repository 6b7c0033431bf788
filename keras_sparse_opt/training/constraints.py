"""Applies a variable's constraint after its step, on the rows that moved where that is right."""

import numbers
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.core.gradients import Gradient, Rows
from keras_sparse_opt.core.tensors import (
    Tensor,
    Variable,
    as_column,
    compute_dtype,
    dtype_of,
    path_of,
)
from keras_sparse_opt.rules.formula import NORM
from keras_sparse_opt.runtime.interface import Storage
from keras_sparse_opt.runtime.row_access import RowAccess
from keras_sparse_opt.state.table import TableState

_NORMS = (keras.constraints.MaxNorm, keras.constraints.MinMaxNorm, keras.constraints.UnitNorm)


def couples_rows(constraint: Any, rank: int = 2) -> bool:
    """Whether there is a constraint, and it is not known to treat each row alone."""
    # Exact types: a subclass may compute anything.
    if (
        constraint is None
        or _claims_rows(constraint)
        or type(constraint) is keras.constraints.NonNeg
    ):
        return False
    if type(constraint) not in _NORMS or constraint.axis is None:
        return True
    axes = [constraint.axis] if isinstance(constraint.axis, int) else constraint.axis
    return any(axis in (0, -rank) for axis in axes)


def _claims_rows(constraint: Any) -> bool:
    return getattr(constraint, "row_wise", False) is True


def check_claim(storage: Storage, variable: Variable) -> None:
    """Tries a constraint that is declared `row_wise`, since a false claim would go unnoticed."""
    if not (_claims_rows(variable.constraint) and len(variable.shape)):
        return
    sample = np.random.default_rng(0).normal(size=(5, *variable.shape[1:])) * 3
    with storage.eagerly():
        rows = storage.tensor(sample, compute_dtype(variable))
        parts = ops.concatenate([variable.constraint(rows[:2]), variable.constraint(rows[2:])])
        whole, joined = map(storage.awaited, (variable.constraint(rows), parts))
    if whole is None or joined is None:
        return
    if not np.allclose(whole, joined, 1e-4, 1e-6, equal_nan=True):
        raise ValueError(
            "Expected a constraint with `row_wise = True` to give each row the same result, "
            f"whichever rows come with it. Received: one on '{path_of(variable)}' that doesn't. "
            "Remove `row_wise`."
        )


def as_scalars(state: TableState, gradient: Gradient) -> dict[str, float] | None:
    """Returns the scalars with which the formula applies the constraint itself, if it can."""
    variable, constraint = state.variable, state.variable.constraint
    if type(constraint) not in _NORMS or len(variable.shape) != 2 or couples_rows(constraint):
        return None
    if (
        state.plan.formula.rounding
        or not isinstance(gradient, Rows)
        or not np.size(constraint.axis)
    ):
        return None
    most = getattr(constraint, "max_value", 1.0)
    least = getattr(constraint, "min_value", float(type(constraint) is keras.constraints.UnitNorm))
    values = (
        least,
        most,
        getattr(constraint, "rate", 1.0),
        keras.config.epsilon(),
        variable.shape[1],
    )
    is_plain = all(isinstance(value, numbers.Real) for value in values)
    return dict(zip(NORM, map(float, values), strict=True)) if is_plain else None


def constrain(state: TableState, gradient: Gradient) -> None:
    variable, frozen, access = state.variable, state.plan.frozen, state.backend.rows

    def constrained(value: Tensor) -> Tensor:
        with state.backend.guard.foreign():
            value = variable.constraint(ops.cast(value, compute_dtype(variable)))
        return ops.cast(value, dtype_of(variable))

    by_row = not couples_rows(variable.constraint, len(variable.shape))
    if isinstance(gradient, Rows) and by_row:

        def on_rows(access: RowAccess) -> None:
            access.scatter(variable, gradient, constrained(access.gather(variable, gradient)))

        return state.backend.shards.in_place(access, variable, gradient, on_rows)
    before = access.storage.read(variable)
    after = constrained(before)
    if by_row and not isinstance(gradient, Rows) and gradient.mask is not None:
        after = ops.where(as_column(gradient.mask, len(variable.shape)), after, before)
    access.storage.write(variable, frozen.keep(before, after) if frozen else after)
