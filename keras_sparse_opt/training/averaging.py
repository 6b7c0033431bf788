"""Keras's moving average of the weights (`use_ema`), kept in float32 for 16-bit variables."""

from collections.abc import Sequence

from keras import ops

from keras_sparse_opt.core.tensors import Tensor, dtype_of
from keras_sparse_opt.deferred import DeferredSteps
from keras_sparse_opt.rules.common import blend
from keras_sparse_opt.rules.formula import AVERAGE
from keras_sparse_opt.state.hyperparameters import Hyperparameters
from keras_sparse_opt.state.table import TableState


def update(
    parameters: Hyperparameters, states: Sequence[TableState], deferred: DeferredSteps
) -> None:
    """Runs after the weights' step and before `iterations` advances, as in Keras."""
    optimizer, storage = parameters.optimizer, parameters.storage
    for state in states:
        if not deferred.defers(state):  # or else its formula has done this
            average, dtype, frozen = (
                state.arrays[AVERAGE],
                state.plan.formula.dtype,
                state.plan.frozen,
            )
            weight = ops.cast(storage.read(state.variable), dtype)
            share = storage.to_device_of(parameters.average_momentum(dtype), average)
            with storage.on_device_of(average):
                new = blend(storage.read(average), weight, share)
                storage.write(average, frozen.keep(weight, new) if frozen else new)
    if frequency := optimizer.ema_overwrite_frequency:
        overwrite_if(ops.equal((optimizer.iterations + 1) % frequency, 0), states, deferred)


def overwrite_if(flag: Tensor, states: Sequence[TableState], deferred: DeferredSteps) -> None:
    """Sets the weights to their averages."""
    backend, storage = deferred.backend, deferred.backend.storage
    tables = [deferred.tables[state] for state in states if deferred.defers(state)]

    def overwrite() -> None:
        for table in tables:
            backend.guard.make_current(table)
        for state in states:
            variable, frozen = state.variable, state.plan.frozen
            with storage.on_device_of(variable):
                # On JAX the two would otherwise share a buffer, which a step can't donate twice.
                new = ops.cast(ops.copy(storage.read(state.arrays[AVERAGE])), dtype_of(variable))
                storage.write(variable, frozen.keep(storage.read(variable), new) if frozen else new)

    written = [state.variable for state in states]
    written += [variable for table in tables for variable in (*table.variables[1:], table.flag)]
    backend.control.run_if(flag, overwrite, written)
