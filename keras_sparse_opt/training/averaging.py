"""Keras's moving average of the weights (`use_ema`), kept in float32 for 16-bit variables."""

from collections.abc import Sequence

from keras import ops

from keras_sparse_opt.core.tensors import Tensor, Variable, compute_dtype, dtype_of
from keras_sparse_opt.rules.common import blend
from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt.runtime.interface import Storage
from keras_sparse_opt.training.options import Options
from keras_sparse_opt.training.plans import Plan
from keras_sparse_opt.training.scalars import as_scalar

AVERAGE = "average"


def momentum(storage: Storage, options: Options, dtype: str) -> Tensor:
    """The first step copies the weight."""
    later = as_scalar(storage, "ema_momentum", options.ema_momentum, dtype)
    return ops.cast(ops.not_equal(options.iterations, 0), dtype) * later


def update(backend: Backend, options: Options, plans: Sequence[Plan]) -> None:
    """Runs after the weights' step and before `iterations` advances, as in Keras."""
    storage = backend.storage
    for plan in plans:
        if not plan.coasts:  # or else its formula has done this
            average, dtype = plan.extra[AVERAGE], plan.formula.dtype
            weight = ops.cast(storage.read(plan.variable), dtype)
            share = storage.to_device_of(momentum(storage, options, dtype), average)
            with storage.on_device_of(average):
                new = blend(storage.read(average), weight, share)
                storage.write(average, plan.frozen.keep(weight, new) if plan.frozen else new)
    if options.ema_overwrite_frequency:
        is_due = ops.equal((options.iterations + 1) % options.ema_overwrite_frequency, 0)
        overwrite_if(backend, is_due, plans)


def initial(storage: Storage, variable: Variable) -> Tensor:
    """An average starts at the weight, so one that has seen no step does no harm if it is used."""
    return ops.copy(ops.cast(ops.stop_gradient(storage.read(variable)), compute_dtype(variable)))


def _overwrite(storage: Storage, plan: Plan) -> None:
    # On JAX the two would otherwise share a buffer, which a step can't donate twice.
    average = ops.cast(ops.copy(storage.read(plan.extra[AVERAGE])), dtype_of(plan.variable))
    if plan.frozen:
        average = plan.frozen.keep(storage.read(plan.variable), average)
    storage.write(plan.variable, average)


def overwrite_if(backend: Backend, flag: Tensor, plans: Sequence[Plan]) -> None:
    def overwrite() -> None:
        for plan in plans:
            if plan.lag:
                plan.lag.catch_up()
            with backend.storage.on_device_of(plan.variable):
                _overwrite(backend.storage, plan)

    variables = [v for plan in plans for v in (plan.variable, plan.extra[AVERAGE])]
    variables += [v for plan in plans if plan.lag for v in plan.lag.guarded]
    backend.control.run_if(flag, overwrite, list({id(v): v for v in variables}.values()))
