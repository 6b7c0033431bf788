"""The `last_step` counters, with which a row's idle state decays only when the row is next used."""

from collections.abc import Mapping

from keras import ops

from keras_sparse_opt.core.tensors import Tensor, as_column, dtype_of
from keras_sparse_opt.rules.formula import LAST_STEP, after_idling
from keras_sparse_opt.runtime.interface import Storage
from keras_sparse_opt.training.plans import Plan


def catch_up(storage: Storage, plan: Plan, decays: Mapping[str, float], step: Tensor) -> None:
    """Applies all the decay that the rows have missed up to `step`, in a pass over the state."""
    counters = plan.state[LAST_STEP]
    missed = ops.cast(step, dtype_of(counters)) - storage.read(counters)
    for slot in plan.formula.rule.slots:
        if slot.idle_decay:
            state, decay = plan.state[slot.name], decays[slot.idle_decay]
            column = as_column(missed, len(state.shape))
            storage.write(state, after_idling(storage.read(state), decay, column, plan.formula))
    restart(storage, plan, step)


def restart(storage: Storage, plan: Plan, step: Tensor) -> None:
    """Marks every row as up to date at `step`."""
    counters = plan.state[LAST_STEP]
    storage.write(counters, storage.read(counters) * 0 + ops.cast(step, dtype_of(counters)))


def sit_out(storage: Storage, plan: Plan, flag: Tensor) -> None:
    """Keras skips a variable that has no gradient, so that step is no missed decay."""
    if plan.formula.catches_up:
        counters = plan.state[LAST_STEP]
        storage.write(counters, storage.read(counters) + ops.cast(flag, dtype_of(counters)))
