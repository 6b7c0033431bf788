"""Tells the idle rows in a table's dense gradient from the others."""

from keras import ops

from keras_sparse_opt.core.gradients import Dense
from keras_sparse_opt.state.table import TableState


def with_idle_rows(state: TableState, gradient: Dense) -> Dense:
    """Marks the all-zero rows as idle, where that makes a difference."""
    plan, values = state.plan, gradient.values
    if not plan.is_table or (state.moves_idle_rows and not plan.formula.has_l2):
        return gradient
    with state.backend.storage.on_device_of(state.variable):
        axes, used = tuple(range(1, len(state.variable.shape))), values != 0
        used = ops.any(used, axes) if axes else used
    return Dense(values, used=used) if state.moves_idle_rows else Dense(values, mask=used)
