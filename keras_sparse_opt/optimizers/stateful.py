"""The part of an optimizer that creates, saves and restores its variables."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_sparse_opt import backend, saving
from keras_sparse_opt.tensors import Tensor, Variable, compute_dtype, path_of


class Filled(keras.initializers.Constant):
    """Keras's `Constant` rounds its value to float32, and allocates the tensor twice."""

    def __call__(self, shape: Sequence[int], dtype: str | None = None) -> Tensor:
        if dtype == "float64":
            return keras.ops.convert_to_tensor(np.full(shape, self.value), dtype)
        return keras.ops.full(shape, self.value, dtype)


class Stateful(keras.optimizers.Optimizer):
    """Gives each variable a role, and checks saved state against the roles before loading it.

    State that is loaded before `build` waits, and is assigned when its variables exist.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._backend = backend.current()
        self._ledger = _Ledger()

    def _add_state(
        self, variable: Variable, name: str, rank: int, initial: float, dtype: str
    ) -> Variable:
        """Adds state that has the first `rank` axes of `variable`, and lives where it does."""
        with self._backend.beside(variable):
            state = self.add_variable(
                tuple(variable.shape[:rank]),
                Filled(initial),
                dtype,
                layout=self._backend.layout(variable, rank),
                name=f"{path_of(variable).replace('/', '_')}_{name}",
            )
        self._ledger.roles[id(state)] = name
        return state

    def add_variable_from_reference(
        self, reference_variable: Variable, name: str | None = None, initializer: Any = "zeros"
    ) -> Variable:
        """Keras's `build` calls this for the averages and the accumulated gradients."""
        if initializer != "zeros":
            return super().add_variable_from_reference(reference_variable, name, initializer)
        rank, dtype = len(reference_variable.shape), compute_dtype(reference_variable)
        return self._add_state(reference_variable, name or "var", rank, 0.0, dtype)

    def _layout(self) -> saving.Layout:
        roles = self._ledger.roles
        arrays = [(roles.get(id(v), v.name), list(v.shape)) for v in self._variables]
        variables = enumerate(self._trainable_variables)
        no_decay = [i for i, variable in variables if not self._use_weight_decay(variable)]
        return saving.Layout(type(self).__name__, arrays, self.built, no_decay)

    def save_own_variables(self, store: Any) -> None:
        # The store reads one variable at a time, so no second copy of all state is held.
        saving.write(store, self._ledger.waiting or saving.Saved(self._layout(), self._variables))

    def load_own_variables(self, store: Any) -> None:
        saved = saving.read(store, type(self).__name__)
        if saved is None:
            message = f"The file holds no state for optimizer '{self.name}', which keeps its own."
            warnings.warn(message, stacklevel=2)
        else:
            self._restore(saved)

    def _restore(self, saved: saving.Saved) -> None:
        saving.check_fit(saved, self._layout())
        with self._backend.eagerly():
            for variable, array in zip(self._variables, saved.arrays, strict=False):
                variable.assign(array)
        self._ledger.waiting = saved if saved.layout.built and not self.built else None
        if self.built and saved.layout.built and not hasattr(self, "_exclude_from_weight_decay"):
            for index, variable in enumerate(self._trainable_variables):
                decays = index not in saved.layout.no_decay
                self._weight_decay_by_var_key[self._var_key(variable)] = decays

    def _finish_build(self, count_before: int) -> None:
        """Assigns the waiting state. `count_before` variables existed, and may have been set."""
        if waiting := self._ledger.waiting:
            self._ledger.waiting = None
            arrays = [*self._variables[:count_before], *waiting.arrays[count_before:]]
            self._restore(saving.Saved(waiting.layout, arrays))

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Sets all of `variables`, or raises and sets none."""
        if not self.built:
            super().set_weights(weights)  # raises
        expected = [tuple(variable.shape) for variable in self.variables]
        received = [tuple(np.shape(weight)) for weight in weights]
        if received != expected:
            raise ValueError(
                f"Expected one array for each of `optimizer.variables`, of shapes {expected}. "
                f"Received: shapes {received}"
            )
        for variable, weight in zip(self.variables, weights, strict=True):
            variable.assign(weight)


class _Ledger:
    """Plain storage, which Keras's attribute tracking leaves alone."""

    def __init__(self) -> None:
        self.roles: dict[int, str] = {}
        self.waiting: saving.Saved | None = None
