"""Applies a variable's constraint after its step, on the rows that moved where that is right."""

import keras
from keras import ops

from keras_sparse_opt.core.gradients import Gradient, Rows
from keras_sparse_opt.core.tensors import Tensor, Variable, as_column, compute_dtype, dtype_of
from keras_sparse_opt.runtime.row_access import RowAccess

_NORMS = (keras.constraints.MaxNorm, keras.constraints.MinMaxNorm, keras.constraints.UnitNorm)


def couples_rows(variable: Variable) -> bool:
    """Whether the variable has a constraint that is not known to treat each row alone."""
    constraint = variable.constraint
    # Exact types: a subclass may compute anything.
    if constraint is None or type(constraint) is keras.constraints.NonNeg:
        return False
    if type(constraint) not in _NORMS or constraint.axis is None:
        return True
    axes = [constraint.axis] if isinstance(constraint.axis, int) else constraint.axis
    return any(axis in (0, -len(variable.shape)) for axis in axes)


def constrain(access: RowAccess, variable: Variable, gradient: Gradient) -> None:
    def constrained(value: Tensor) -> Tensor:
        value = variable.constraint(ops.cast(value, compute_dtype(variable)))
        return ops.cast(value, dtype_of(variable))

    by_row = not couples_rows(variable)
    if isinstance(gradient, Rows) and by_row:
        access.scatter(variable, gradient, constrained(access.gather(variable, gradient)))
        return
    before = access.storage.read(variable)
    after = constrained(before)
    if by_row and not isinstance(gradient, Rows) and gradient.mask is not None:
        after = ops.where(as_column(gradient.mask, len(variable.shape)), after, before)
    access.storage.write(variable, after)
