"""Gives each of an optimizer's variables a role, and loads saved state by those roles."""

import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from keras_sparse_opt.core import interrupts
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.tensors import Variable, path_of
from keras_sparse_opt.runtime.interface import Storage
from keras_sparse_opt.saving import layout, matching
from keras_sparse_opt.saving.layout import Layout

_FIX = (
    "Compile with the optimizer that was saved, or load the weights before `compile` to start with "
    "fresh optimizer state."
)


class Role(NamedTuple):
    """What one of an optimizer's variables is for. `owner` is the variable whose state it is."""

    name: str
    shape: Sequence[int]
    owner: Variable | None = None


class RuleState(Protocol):
    """What an optimizer that has a rule adds to saving and loading."""

    def details(self) -> dict[str, Any]:
        """Its fields of `Layout`."""

    def foreseen(self, model: keras.Model) -> tuple[list[Variable], list[Role]] | None:
        """The variables that `fit` would build it on, and the state that this would add."""

    def before_restore(self, saved: Layout) -> None: ...

    def after_restore(self, loaded: Container[int], decays: Mapping[str, float] | None) -> None:
        """`loaded` has the `id` of each variable that was set, and `decays` are the file's."""


class _Waiting(NamedTuple):
    """State that was loaded before `build`, with the places that the model gave its variables."""

    saved: Layout
    arrays: list[np.ndarray]
    places: dict[Any, int]
    reported: str


class Store:
    """Checks saved state against the roles before it loads any.

    Attributes:
        roles: By `id`, those of the variables that are another's state.
        waiting: State that was loaded before `build`. It is assigned once its variables exist.
        load_stock: Takes the state of the stock optimizer that this one was, and returns whether
            that fits.
    """

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        storage: Storage,
        names_of: Callable[[Variable], list[str]],
    ) -> None:
        self.optimizer, self.storage, self.names_of = optimizer, storage, names_of
        self.roles: dict[int, Role] = {}
        self.rule: RuleState | None = None
        self.waiting: _Waiting | None = None
        self.load_stock: Callable[[Any], bool] = lambda store: False
        self._no_decay: set[Any] = set()  # the keys of the variables that a file has excluded

    def decays(self, variable: Variable) -> bool:
        """Whether neither the optimizer nor a loaded file excludes it from weight decay."""
        is_excluded = internals.key_of(self.optimizer, variable) in self._no_decay
        return not is_excluded and internals.uses_weight_decay(self.optimizer, variable)

    def layout_in(self, model: keras.Model | None) -> Layout:
        return self._own_layout(self._places(model))

    def save(self, store: Any) -> None:
        if self.waiting:
            return layout.write(store, self.waiting.saved, self.waiting.arrays)
        # The store reads one variable at a time, so no second copy of all state is held.
        own = self.layout_in(internals.model_in_transit())
        layout.write(store, own, internals.own_variables(self.optimizer))

    def load(self, store: Any, is_foreseeable: bool) -> None:
        """`is_foreseeable` says that `build` would add no variable of a subclass's own."""
        if (saved := layout.read_layout(store)) is None:
            return None if self.load_stock(store) else self._warn_of_no_state(len(store.keys()))
        model, is_built, foreseen = internals.model_in_transit(), self.optimizer.built, None
        if self.rule:
            self.rule.before_restore(saved)
            if is_foreseeable and not is_built and model is not None:
                foreseen = self.rule.foreseen(model)
        places = self._places(model)
        own = self._own_layout(places, foreseen)
        fit = matching.match(saved, own)
        # Keras's own optimizers raise in this case alone, and skip any other state that is amiss.
        if is_built and fit.has_conflict and len(saved.arrays) == len(own.arrays):
            raise ValueError(f"{fit.problem} None of it was loaded. {_FIX}")
        _warn(fit)
        self.waiting = None
        if saved.built and not is_built:
            arrays = [store[str(index)] for index in range(len(saved.arrays))]
            self.waiting = _Waiting(saved, arrays, places, fit.problem)
        self._restore(saved, fit, lambda index: store[str(index)])

    def after_build(self, start: int) -> None:
        """Assigns any waiting state to the variables from number `start` on, which are new."""
        waiting, self.waiting = self.waiting, None
        if waiting:
            fit = matching.match(waiting.saved, self._own_layout(waiting.places))
            if fit.problem != waiting.reported:
                _warn(fit)
            self._restore(waiting.saved, fit, waiting.arrays.__getitem__, start)

    def _role(self, variable: Variable) -> Role:
        if variable is internals.stored_rate(self.optimizer):
            return Role("learning_rate", ())
        if names := self.names_of(variable):
            return Role(matching.ARGUMENT + names[0], ())
        return self.roles.get(id(variable)) or Role(variable.name, variable.shape)

    def _places(self, model: keras.Model | None) -> dict[Any, int]:
        weights = model.weights if model is not None else ()
        return {internals.key_of(self.optimizer, each): at for at, each in enumerate(weights)}

    def _own_layout(
        self, places: dict[Any, int], foreseen: tuple[list[Variable], list[Role]] | None = None
    ) -> Layout:
        optimizer, is_built = self.optimizer, self.optimizer.built
        variables, future = foreseen or (internals.trained_variables(optimizer), [])
        roles = [*map(self._role, internals.own_variables(optimizer)), *future]
        keys = [internals.key_of(optimizer, variable) for variable in variables]
        positions = {id(variable): position for position, variable in enumerate(variables)}
        return Layout(
            type(optimizer).__name__,
            [(role.name, list(role.shape)) for role in roles],
            built=is_built or foreseen is not None,
            no_decay=[i for i, v in enumerate(variables) if is_built and not self.decays(v)],
            owners=[positions.get(id(role.owner)) for role in roles],
            paths=[path_of(variable) for variable in variables],
            places=[places[key] for key in keys] if places.keys() >= set(keys) else None,
            model_size=len(places),
            **(self.rule.details() if self.rule else {}),
        )

    @interrupts.held_back()
    def _restore(
        self, saved: Layout, fit: matching.Match, read: Callable[[int], np.ndarray], start: int = 0
    ) -> None:
        """Reads one array at a time, into the variables from number `start` on."""
        optimizer = self.optimizer
        variables = dict(enumerate(internals.own_variables(optimizer)))
        sources = {i: source for i, source in fit.sources.items() if i >= start and i in variables}
        with self.storage.eagerly():
            for index, source in sources.items():
                self.storage.assign(variables[index], read(source))
        if optimizer.built and fit.sources:
            self.after_restore(saved, fit.no_decay, {id(variables[index]) for index in sources})

    def after_restore(self, saved: Layout, no_decay: list[int], loaded: Container[int]) -> None:
        """Takes the positions that are excluded from decay, and the `id` of each variable set."""
        optimizer = self.optimizer
        if saved.built and not internals.has_decay_exclusions(optimizer):
            trained = internals.trained_variables(optimizer)
            self._no_decay = {internals.key_of(optimizer, trained[at]) for at in no_decay}
        if self.rule:
            with self.storage.eagerly():
                self.rule.after_restore(loaded, saved.idle_decays)

    def _warn_of_no_state(self, count: int) -> None:
        name = self.optimizer.name
        message = f"The file holds no state for optimizer '{name}', which keeps its own."
        if count > 2:  # more than a step count and a rate
            message += (
                f" It has {count} arrays of another library's optimizer. To carry those over, load "
                "them into that optimizer and call `kso.from_keras`."
            )
        warnings.warn(message, stacklevel=2)


def _warn(fit: matching.Match) -> None:
    if fit.problem:
        outcome = "The rest of it is loaded." if fit.sources else f"None of it is loaded. {_FIX}"
        warnings.warn(f"{fit.problem} {outcome}", stacklevel=3)
