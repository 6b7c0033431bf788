"""The counters with which a row makes up for its idle steps only when it is next used.

`last_step` serves state that decays, and `last_charged` serves `table_l2`. A frozen row's counters
are *stopped*, so that it owes nothing for that time when it thaws.
"""

from collections.abc import Mapping

from keras import ops

from keras_sparse_opt.core.tensors import Tensor, Variable, as_column, dtype_of
from keras_sparse_opt.rules.formula import LAST_STEP, after_idling
from keras_sparse_opt.runtime.interface import Storage
from keras_sparse_opt.training.plans import Plan

STOPPED = -1


def of(plan: Plan) -> list[Variable]:
    return [plan.state[name] for name in plan.formula.counters]


def catch_up(storage: Storage, plan: Plan, decays: Mapping[str, float], step: Tensor) -> None:
    """Applies all the decay that the rows have missed up to `step`, in a pass over the state."""
    _decay(storage, plan, decays, step, True)
    restart(storage, plan.state[LAST_STEP], step)


def restart(storage: Storage, counters: Variable, step: Tensor) -> None:
    """Marks every row whose counter runs as up to date at `step`."""
    _set(storage, counters, storage.read(counters) > STOPPED, step)


def sit_out(storage: Storage, plan: Plan, flag: Tensor) -> None:
    """Keras skips a variable that has no gradient, so that step is no missed decay."""
    if plan.formula.catches_up:
        counters = plan.state[LAST_STEP]
        old = storage.read(counters)
        steps = storage.to_device_of(ops.cast(flag, dtype_of(counters)), counters)
        _set(storage, counters, old > STOPPED, old + steps)


def follow_frozen(
    storage: Storage, plan: Plan, decays: Mapping[str, float] | None, step: Tensor
) -> None:
    """Stops the counters of the rows that are frozen, and starts those of the rows that were."""
    if plan.frozen and plan.formula.catches_up and decays:
        _decay(storage, plan, decays, step, plan.frozen.mask())
    for counters in of(plan):
        _set(storage, counters, storage.read(counters) <= STOPPED, step)
        if plan.frozen:
            _set(storage, counters, plan.frozen.mask(), STOPPED)


def _decay(
    storage: Storage, plan: Plan, decays: Mapping[str, float], step: Tensor, where: Tensor
) -> None:
    last, dtype = storage.read(plan.state[LAST_STEP]), dtype_of(plan.state[LAST_STEP])
    step = storage.to_device_of(ops.cast(step, dtype), plan.variable)
    missed = (step - last) * ops.cast((last > STOPPED) & where, dtype)
    for slot in plan.formula.rule.slots:
        if slot.idle_decay:
            state, decay = plan.state[slot.name], decays[slot.idle_decay]
            column = as_column(missed, len(state.shape))
            storage.write(state, after_idling(storage.read(state), decay, column, plan.formula))


def _set(storage: Storage, counters: Variable, where: Tensor, value: Tensor) -> None:
    dtype = dtype_of(counters)
    with storage.on_device_of(counters):
        new = ops.where(where, ops.cast(value, dtype), storage.read(counters))
    storage.write(counters, ops.cast(new, dtype))
