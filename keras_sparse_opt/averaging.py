"""Keras's moving average of the weights (`use_ema`), kept in float32 for 16-bit variables."""

from collections.abc import Sequence

import keras
from keras import ops

from keras_sparse_opt.backend import Backend
from keras_sparse_opt.plans import Plan
from keras_sparse_opt.tensors import dtype_of

AVERAGE = "average"


def update(optimizer: keras.optimizers.Optimizer, backend: Backend, plans: Sequence[Plan]) -> None:
    """Runs after the weights' step and before `iterations` advances, as in Keras."""
    for plan in plans:
        average, dtype = plan.extra[AVERAGE], plan.formula.dtype
        momentum = ops.cast(ops.not_equal(optimizer.iterations, 0), dtype) * optimizer.ema_momentum
        weight = ops.cast(backend.read(plan.variable), dtype)
        backend.write(average, momentum * backend.read(average) + (1 - momentum) * weight)
    if optimizer.ema_overwrite_frequency:
        is_due = ops.equal((optimizer.iterations + 1) % optimizer.ema_overwrite_frequency, 0)
        variables = [v for plan in plans for v in (plan.variable, plan.extra[AVERAGE])]
        backend.run_if(is_due, lambda: overwrite(backend, plans), variables)


def overwrite(backend: Backend, plans: Sequence[Plan]) -> None:
    for plan in plans:
        # On JAX the two would otherwise share a buffer, which the next step can't donate twice.
        average = ops.copy(backend.read(plan.extra[AVERAGE]))
        backend.write(plan.variable, ops.cast(average, dtype_of(plan.variable)))
