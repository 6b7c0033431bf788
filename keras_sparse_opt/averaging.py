"""Keras's moving average of the weights (`use_ema`), kept in float32 for 16-bit variables."""

from collections.abc import Sequence

import keras
from keras import ops

from keras_sparse_opt.backend import Backend
from keras_sparse_opt.plans import Plan
from keras_sparse_opt.scalars import as_scalar
from keras_sparse_opt.tensors import Tensor, Variable, compute_dtype, dtype_of

AVERAGE = "average"


def update(optimizer: keras.optimizers.Optimizer, backend: Backend, plans: Sequence[Plan]) -> None:
    """Runs after the weights' step and before `iterations` advances, as in Keras."""
    for plan in plans:
        average, dtype = plan.extra[AVERAGE], plan.formula.dtype
        momentum = as_scalar(backend, "ema_momentum", optimizer.ema_momentum, dtype)
        momentum = ops.cast(ops.not_equal(optimizer.iterations, 0), dtype) * momentum
        weight = ops.cast(backend.read(plan.variable), dtype)
        backend.write(average, momentum * backend.read(average) + (1 - momentum) * weight)
    if optimizer.ema_overwrite_frequency:
        is_due = ops.equal((optimizer.iterations + 1) % optimizer.ema_overwrite_frequency, 0)
        overwrite_if(backend, is_due, plans)


def initial(backend: Backend, variable: Variable) -> Tensor:
    """An average starts at the weight, so one that has seen no step does no harm if it is used."""
    return ops.copy(ops.cast(ops.stop_gradient(backend.read(variable)), compute_dtype(variable)))


def overwrite_if(backend: Backend, flag: Tensor, plans: Sequence[Plan]) -> None:
    def overwrite() -> None:
        for plan in plans:
            # On JAX the two would otherwise share a buffer, which a step can't donate twice.
            average = ops.copy(backend.read(plan.extra[AVERAGE]))
            backend.write(plan.variable, ops.cast(average, dtype_of(plan.variable)))

    backend.run_if(flag, overwrite, [v for p in plans for v in (p.variable, p.extra[AVERAGE])])
