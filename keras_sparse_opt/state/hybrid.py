"""Keras's share of a *hybrid*: one of its optimizers, of which we step only the deferred tables."""

import functools
from typing import Any

import keras
from keras import ops

from keras_sparse_opt.core import stock
from keras_sparse_opt.core.tensors import SIXTEEN_BIT, Tensor, Variable, dtype_of
from keras_sparse_opt.runtime.backend import current_backend


class KerasSide:
    """Finds the state that Keras's `build` has made, and takes Keras's own step.

    Attributes:
        decay: The argument that is a table's weight decay.
        copies: The roles of the state that starts as a copy of the weights.
        is_factored: A step needs sums over the whole table.
    """

    decay = "weight_decay"
    copies: tuple[str, ...] = ()
    is_factored = False

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self.optimizer = optimizer

    def arrays_of(self, variable: Variable) -> dict[str, Variable]:
        return stock.stock_state(self.optimizer, variable)

    def check(self, variable: Variable) -> None:
        """Raises for a variable that the rule can't train."""

    def obstacle(self, variable: Variable) -> str | None:
        """Why our rule can't stand in for Keras's step on a table, if it can't."""
        is_narrow = dtype_of(variable) in SIXTEEN_BIT
        return "Keras rounds its state to 16 bits at each step" if is_narrow else None

    def decay_of(self, variable: Variable) -> Any:
        return getattr(self.optimizer, self.decay)

    def step(self, variable: Variable, gradient: Tensor, rate: Tensor, decays: bool) -> None:
        dtype, storage = dtype_of(variable), current_backend().storage
        with storage.on_device_of(variable):
            if decays and (decay := self.decay_of(variable)) is not None:
                weight, decay = storage.read(variable), ops.cast(decay, dtype)
                storage.write(variable, weight - weight * decay * ops.cast(rate, dtype))
            # The same attributes, under a class that writes as the rest of our step does.
            writer: Any = object.__new__(_writing(self.optimizer.__class__))
            object.__setattr__(writer, "__dict__", vars(self.optimizer))
            writer.update_step(storage.tensor(gradient, dtype), variable, rate)


class _Writer:
    """Writes the running replica's own copy of a variable."""

    def assign(self, variable: Variable, value: Tensor) -> None:
        storage = current_backend().storage
        storage.write(variable, storage.tensor(value, dtype_of(variable)))

    def assign_add(self, variable: Variable, value: Tensor) -> None:
        self.assign(variable, ops.add(variable, value))

    def assign_sub(self, variable: Variable, value: Tensor) -> None:
        self.assign(variable, ops.subtract(variable, value))


@functools.cache
def _writing(cls: type) -> type:
    return type(cls.__name__, (_Writer, cls), {})


def keras_side_of(optimizer: keras.optimizers.Optimizer) -> KerasSide | None:
    return vars(optimizer).get("_keras_side")
