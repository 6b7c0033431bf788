"""Gives each of an optimizer's variables a role, and loads saved state by those roles."""

import warnings
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_sparse_opt.core import interrupts, stock
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.tensors import Variable, path_of
from keras_sparse_opt.saving import layout, matching
from keras_sparse_opt.saving.layout import Layout
from keras_sparse_opt.state.moving import copy_rows, savable
from keras_sparse_opt.training.arguments import Arguments
from keras_sparse_opt.training.builder import Role
from keras_sparse_opt.training.updater import Updater

_FIX = (
    "Compile with the optimizer that was saved, or load the weights before `compile` to start with "
    "fresh optimizer state."
)


class _Waiting(NamedTuple):
    """State that was loaded before `build`, with the places that the model gave its variables."""

    saved: Layout
    arrays: list[np.ndarray]
    places: dict[Any, int]
    reported: str


class Store:
    """Checks saved state against the roles before it loads any.

    Attributes:
        waiting: State that was loaded before `build`. It is assigned once its variables exist.
        load_stock: Takes the state of the stock optimizer that this one was, and returns whether
            that fits.
    """

    def __init__(self, arguments: Arguments, updater: Updater | None) -> None:
        self.arguments, self.optimizer, self.updater = arguments, arguments.optimizer, updater
        self.waiting: _Waiting | None = None
        self.load_stock: Callable[[Any], bool] = lambda store: False

    def layout_in(self, model: keras.Model | None) -> Layout:
        return self._own_layout(self._places(model))

    def save(self, store: Any) -> None:
        if self.waiting:
            return layout.write(store, self.waiting.saved, self.waiting.arrays)
        # The store reads one variable at a time, so no second copy of all state is held.
        current = self.layout_in(internals.model_in_transit())
        layout.write(store, current, map(savable, internals.own_variables(self.optimizer)))

    def load(self, store: Any, is_foreseeable: bool) -> None:
        """Loads saved state. If it `is_foreseeable`, `build` adds no variable of a subclass's."""
        if (saved := layout.read_layout(store)) is None:
            return None if self.load_stock(store) else self._warn_of_no_state(len(store.keys()))
        model, is_built = internals.model_in_transit(), self.optimizer.built
        self.before_restore(saved)
        places = self._places(model)
        current = self._own_layout(places, self._foreseen(model) if is_foreseeable else None)
        fit = matching.match(saved, current)
        # Keras's own optimizers raise in this case alone, and skip any other state that is amiss.
        if is_built and fit.has_conflict and len(saved.arrays) == len(current.arrays):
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
        if names := self.arguments.names_of(variable):
            return Role(matching.ARGUMENT + names[0], ())
        roles = self.updater.builder.roles if self.updater else {}
        return roles.get(id(variable)) or Role(variable.name, variable.shape)

    def _foreseen(self, model: keras.Model | None) -> tuple[list[Variable], list[Role]] | None:
        """Returns the variables that `fit` would build the optimizer on, and the state for them."""
        optimizer, updater = self.optimizer, self.updater
        if optimizer.built or model is None or updater is None:
            return None
        outer = getattr(model, "optimizer", None)
        variables = stock.share_of(optimizer, outer, model.trainable_variables)
        roles = updater.builder.foreseen(variables, updater.stepped(variables)) if variables else []
        return (variables, roles) if variables else None

    def _places(self, model: keras.Model | None) -> dict[Any, int]:
        weights = model.weights if model is not None else ()
        return {internals.key_of(self.optimizer, each): at for at, each in enumerate(weights)}

    def _own_layout(
        self, places: dict[Any, int], foreseen: tuple[list[Variable], list[Role]] | None = None
    ) -> Layout:
        optimizer, is_built = self.optimizer, self.optimizer.built
        updater = self.updater if is_built else None
        states = updater.states.values() if updater else ()
        variables, future = foreseen or (internals.trained_variables(optimizer), [])
        roles = [*map(self._role, internals.own_variables(optimizer)), *future]
        keys = [internals.key_of(optimizer, variable) for variable in variables]
        positions = {id(variable): position for position, variable in enumerate(variables)}
        return Layout(
            type(optimizer).__name__,
            [(role.name, list(role.shape)) for role in roles],
            built=is_built or foreseen is not None,
            no_decay=[i for i, v in enumerate(variables) if updater and not updater.decays(v)],
            owners=[positions.get(id(role.owner)) for role in roles],
            paths=[path_of(variable) for variable in variables],
            places=[places[key] for key in keys] if places.keys() >= set(keys) else None,
            model_size=len(places),
            idle_decays=next((state.idle_decays for state in states), None),
            lazy=optimizer.lazy if self.updater else None,
        )

    @interrupts.held_back()
    def _restore(
        self, saved: Layout, fit: matching.Match, read: Callable[[int], np.ndarray], start: int = 0
    ) -> None:
        """Reads one array at a time, into the variables from number `start` on."""
        optimizer = self.optimizer
        variables = dict(enumerate(internals.own_variables(optimizer)))
        sources = {i: source for i, source in fit.sources.items() if i >= start and i in variables}
        with self.arguments.backend.storage.eagerly():
            for index, source in sources.items():
                copy_rows(np.asarray(read(source)), variables[index])
        if optimizer.built and fit.sources:
            loaded = {id(variables[index]) for index in sources}
            self.after_restore(saved._replace(no_decay=fit.no_decay), loaded)

    def before_restore(self, saved: Layout) -> None:
        # Files that don't say are from releases in which these rules were lazy unless told.
        was_lazy, optimizer, updater = saved.lazy is not False, self.optimizer, self.updater
        if (
            updater
            and updater.follows_saved_laziness
            and saved.built
            and was_lazy != optimizer.lazy
        ):
            optimizer.lazy, updater.follows_saved_laziness = was_lazy, True
            warnings.warn(
                f"'{optimizer.name}' goes on with `lazy={was_lazy}`, as the run that it resumes "
                "did unless it chose otherwise. Pass `lazy` to choose for yourself.",
                stacklevel=2,
            )

    def after_restore(self, saved: Layout, loaded: Container[int] | None = None) -> None:
        """Follows a restore. `loaded` has the `id` of each variable that was set, if not all."""
        optimizer, trained = self.optimizer, internals.trained_variables(self.optimizer)
        if updater := self.updater:
            if saved.built and not internals.has_decay_exclusions(optimizer):
                updater.spared = {internals.key_of(optimizer, trained[at]) for at in saved.no_decay}
            with updater.backend.storage.eagerly():
                updater.after_restore(loaded, saved.idle_decays)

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
