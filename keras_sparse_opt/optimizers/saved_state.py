"""The part of an optimizer that creates, saves and restores its variables."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.tensors import Tensor, Variable, compute_dtype, path_of
from keras_sparse_opt.optimizers.arguments import LiveArguments
from keras_sparse_opt.training import averaging, matching, saving

_FIX = (
    "Compile with the optimizer that was saved, or load the weights before `compile` to start with "
    "fresh optimizer state."
)


class Filled(keras.initializers.Constant):
    """Keras's `Constant` rounds its value to float32, and allocates the tensor twice."""

    def __call__(self, shape: Sequence[int], dtype: str | None = None) -> Tensor:
        if dtype == "float64":
            return keras.ops.convert_to_tensor(np.full(shape, self.value), dtype)
        return keras.ops.full(shape, self.value, dtype)


class _Given(keras.initializers.Initializer):
    def __init__(self, value: Callable[[], Tensor]) -> None:
        self.value = value

    def __call__(self, shape: Sequence[int], dtype: str | None = None) -> Tensor:
        return self.value()


class Array(NamedTuple):
    """What one of an optimizer's variables is for. `owner` is the variable whose state it is."""

    role: str
    shape: Sequence[int]
    owner: Variable | None = None


@dataclasses.dataclass
class _Waiting:
    """State that was loaded before `build`, with the places that the model gave its variables."""

    layout: saving.Layout
    arrays: list[np.ndarray]
    places: dict[Any, int]
    reported: str


@dataclasses.dataclass
class _Ledger:
    """Plain storage, which Keras's attribute tracking leaves alone.

    Attributes:
        arrays: By `id`, the variables that are another's state.
        no_decay: The keys of the variables that a loaded file excluded from weight decay.
        after_build: For each attached model, what to call once there are variables.
        left_behind: The step's value in its variable, when a stateless step was last traced.
    """

    arrays: dict[int, Array] = dataclasses.field(default_factory=dict)
    no_decay: set[Any] = dataclasses.field(default_factory=set)
    waiting: _Waiting | None = None
    after_build: dict[int, Callable[[], None]] = dataclasses.field(default_factory=dict)
    left_behind: Any = None


class SavedState(LiveArguments):
    """Gives each variable a role, and checks saved state against the roles before loading it.

    State that is loaded before `build` waits, and is assigned when its variables exist.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._ledger = _Ledger()

    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            return
        count_before = len(internals.own_variables(self))
        self._create_state(list(variables))
        if waiting := self._ledger.waiting:
            self._ledger.waiting = None
            fit = matching.match(waiting.layout, self._saved_layout(waiting.places))
            if fit.problem != waiting.reported:
                _warn(fit)
            # The earlier variables were assigned at loading, and may have been set since.
            self._restore(waiting.layout, fit, waiting.arrays.__getitem__, count_before)
        for function in self._ledger.after_build.values():
            function()

    def _note_tracing(self) -> None:
        if self._is_tracing():
            self._is_traced = True
            if internals.stateless_scope() is not None:
                self._ledger.left_behind = internals.stored_value(internals.step_variable(self))

    def _holds_state(self) -> bool:
        """False while a JAX loop carries the state, and has not assigned it back."""
        step = internals.step_variable(self)
        is_stale = internals.stored_value(step) is self._ledger.left_behind
        return self._backend.storage.is_current(step) and not is_stale

    def _create_state(self, variables: list[Variable]) -> None:
        super().build(variables)

    def _foreseen(self, model: keras.Model) -> tuple[list[Variable], list[Array]] | None:
        """The variables that `fit` would build the optimizer on and the state that it would add."""
        return None

    def _unsaved(self) -> list[Variable]:
        """Those of `variables` that only keep track of lagging rows."""
        return []

    def _idle_decays(self) -> dict[str, float] | None:
        return None

    def _restored(self, layout: saving.Layout, loaded: set[int]) -> None:
        """Follows the loading of a built optimizer. `loaded` has the `id` of each variable set."""

    def _add_state(
        self, variable: Variable, name: str, rank: int, initializer: Any, dtype: str
    ) -> Variable:
        """Adds state that has the first `rank` axes of `variable`, and lives where it does."""
        shape = tuple(variable.shape[:rank])
        with self._backend.storage.scope_for_state_of(variable):
            state = self.add_variable(
                shape,
                initializer,
                dtype,
                layout=self._backend.storage.layout(variable, rank),
                name=f"{path_of(variable).replace('/', '_')}_{name}",
            )
        self._ledger.arrays[id(state)] = Array(name, shape, variable)
        return state

    def add_variable_from_reference(
        self, reference_variable: Variable, name: str | None = None, initializer: Any = "zeros"
    ) -> Variable:
        """Keras's `build` calls this for the averages and the accumulated gradients."""
        if initializer != "zeros":
            return super().add_variable_from_reference(reference_variable, name, initializer)
        rank, dtype = len(reference_variable.shape), compute_dtype(reference_variable)
        if name == averaging.AVERAGE:
            initializer = _Given(
                lambda: averaging.initial(self._backend.storage, reference_variable)
            )
        else:
            initializer = Filled(0.0)
        return self._add_state(reference_variable, name or "var", rank, initializer, dtype)

    def _decays(self, variable: Variable) -> bool:
        is_excluded = internals.key_of(self, variable) in self._ledger.no_decay
        return not is_excluded and internals.uses_weight_decay(self, variable)

    def _array(self, variable: Variable) -> Array:
        if variable is internals.stored_rate(self):
            return Array("learning_rate", ())
        if names := self._arguments_in(variable):
            return Array(matching.ARGUMENT + names[0], ())
        return self._ledger.arrays.get(id(variable)) or Array(variable.name, variable.shape)

    def _places(self, model: keras.Model | None) -> dict[Any, int]:
        weights = model.weights if model is not None else ()
        return {internals.key_of(self, weight): place for place, weight in enumerate(weights)}

    def _saved_layout(
        self, places: dict[Any, int], foreseen: tuple[list[Variable], list[Array]] | None = None
    ) -> saving.Layout:
        variables, future = foreseen or (internals.trained_variables(self), [])
        arrays = [*map(self._array, internals.own_variables(self)), *future]
        keys = [internals.key_of(self, variable) for variable in variables]
        positions = {id(variable): position for position, variable in enumerate(variables)}
        return saving.Layout(
            type(self).__name__,
            [(array.role, list(array.shape)) for array in arrays],
            built=self.built or foreseen is not None,
            no_decay=[i for i, v in enumerate(variables) if self.built and not self._decays(v)],
            owners=[positions.get(id(array.owner)) for array in arrays],
            paths=[path_of(variable) for variable in variables],
            places=[places[key] for key in keys] if places.keys() >= set(keys) else None,
            model_size=len(places),
            idle_decays=self._idle_decays() if self.built else None,
        )

    def save_own_variables(self, store: Any) -> None:
        if waiting := self._ledger.waiting:
            return saving.write(store, waiting.layout, waiting.arrays)
        # The store reads one variable at a time, so no second copy of all state is held.
        layout = self._saved_layout(self._places(internals.model_in_transit()))
        saving.write(store, layout, internals.own_variables(self))

    def load_own_variables(self, store: Any) -> None:
        if (saved := saving.read_layout(store)) is None:
            return self._skip_loading(len(store.keys()))
        model = internals.model_in_transit()
        places = self._places(model)
        is_foreseeable = not self.built and type(self).build is SavedState.build
        foreseen = self._foreseen(model) if is_foreseeable and model is not None else None
        own = self._saved_layout(places, foreseen)
        fit = matching.match(saved, own)
        # Keras's own optimizers raise in this case alone, and skip any other state that is amiss.
        if self.built and fit.has_conflict and len(saved.arrays) == len(own.arrays):
            raise ValueError(f"{fit.problem} None of it was loaded. {_FIX}")
        _warn(fit)
        if saved.built and not self.built:
            arrays = [store[str(index)] for index in range(len(saved.arrays))]
            self._ledger.waiting = _Waiting(saved, arrays, places, fit.problem)
        else:
            self._ledger.waiting = None
        self._restore(saved, fit, lambda index: store[str(index)])

    def _skip_loading(self, count: int) -> None:
        message = f"The file holds no state for optimizer '{self.name}', which keeps its own."
        if count > 2:  # more than a step count and a rate
            message += (
                f" It has {count} arrays of another library's optimizer. To carry those over, load "
                "them into that optimizer and call `kso.from_keras`."
            )
        warnings.warn(message, stacklevel=2)

    def _restore(
        self,
        layout: saving.Layout,
        fit: matching.Match,
        read: Callable[[int], np.ndarray],
        start: int = 0,
    ) -> None:
        """Reads one array at a time, into the variables from number `start` on."""
        variables = dict(enumerate(internals.own_variables(self)))
        sources = {i: source for i, source in fit.sources.items() if i >= start and i in variables}
        with self._backend.storage.eagerly():
            for index, source in sources.items():
                self._backend.storage.assign(variables[index], read(source))
            if self.built and fit.sources:
                if layout.built and not internals.has_decay_exclusions(self):
                    trained = internals.trained_variables(self)
                    self._ledger.no_decay = {
                        internals.key_of(self, trained[position]) for position in fit.no_decay
                    }
                self._restored(layout, {id(variables[index]) for index in sources})

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Sets all of `variables`, or raises and sets none."""
        if not self.built:
            super().set_weights(weights)  # raises
        unsaved = {id(variable) for variable in self._unsaved()}
        variables = [variable for variable in self.variables if id(variable) not in unsaved]
        if len(weights) == len(self.variables):
            weights = [
                w for v, w in zip(self.variables, weights, strict=True) if id(v) not in unsaved
            ]
        expected = [tuple(variable.shape) for variable in variables]
        received = [tuple(np.shape(weight)) for weight in weights]
        if received != expected:
            raise ValueError(
                f"Expected one array for each of `optimizer.variables`, of shapes {expected}. "
                f"Received: shapes {received}"
            )
        for variable, weight in zip(variables, weights, strict=True):
            self._backend.storage.assign(variable, weight)


def _warn(fit: matching.Match) -> None:
    if fit.problem:
        outcome = "The rest of it is loaded." if fit.sources else f"None of it is loaded. {_FIX}"
        warnings.warn(f"{fit.problem} {outcome}", stacklevel=3)
