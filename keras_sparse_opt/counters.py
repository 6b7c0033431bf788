"""The `last_step` counters, with which a row's idle state decays only when the row is next used."""

from collections.abc import Mapping

from keras import ops

from keras_sparse_opt.backend import Backend
from keras_sparse_opt.formula import after_idling
from keras_sparse_opt.plans import LAST_STEP, Plan
from keras_sparse_opt.tensors import Tensor, as_column, dtype_of


def catch_up(backend: Backend, plan: Plan, decays: Mapping[str, float], step: Tensor) -> None:
    """Applies all the decay that the rows have missed up to `step`, in a pass over the state."""
    counters = plan.state[LAST_STEP]
    missed = ops.cast(step, dtype_of(counters)) - backend.read(counters)
    for slot in plan.formula.rule.slots:
        if slot.idle_decay:
            state, decay = plan.state[slot.name], decays[slot.idle_decay]
            column = as_column(missed, len(state.shape))
            backend.write(state, after_idling(backend.read(state), decay, column, plan.formula))
    restart(backend, plan, step)


def restart(backend: Backend, plan: Plan, step: Tensor) -> None:
    """Marks every row as up to date at `step`."""
    counters = plan.state[LAST_STEP]
    backend.write(counters, backend.read(counters) * 0 + ops.cast(step, dtype_of(counters)))


def sit_out(backend: Backend, plan: Plan, flag: Tensor) -> None:
    """Keras skips a variable that has no gradient, so that step is no missed decay."""
    if plan.formula.catches_up:
        counters = plan.state[LAST_STEP]
        backend.write(counters, backend.read(counters) + ops.cast(flag, dtype_of(counters)))
