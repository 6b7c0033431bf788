"""Carries state from one optimizer to another, each of which may be ours or stock."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.shards import whole_shape
from keras_sparse_opt.core.tensors import Variable, path_of
from keras_sparse_opt.optimizers.base import Optimizer
from keras_sparse_opt.optimizers.interface import state_in, updaters_in
from keras_sparse_opt.rules.formula import AVERAGE, BUFFER, COUNTERS, FROZEN, LAST_STEP, SEEN
from keras_sparse_opt.state.moving import copy_rows, read_rows
from keras_sparse_opt.state.table import TableState

_MAY_DIFFER = (*COUNTERS, BUFFER, SEEN)  # they only keep track, and can start at any step


class StepCount(NamedTuple):
    """An optimizer's updates, its calls of `apply` since the latest, and its calls an update."""

    updates: int
    partial: int
    period: int

    @classmethod
    def of(cls, leaf: Any) -> "StepCount":
        period = leaf.gradient_accumulation_steps or 1
        return cls(*divmod(internals.step_count(leaf), period), period)


@dataclasses.dataclass
class State:
    """One variable's state under any optimizer.

    Attributes:
        arrays: By role. They are variables, or NumPy arrays once they are set aside.
        initial: By role, the value before the first step, if it is known.
        decays: By role, what each step that a row with a `last_step` has missed multiplies it by.
        rows: For state set aside whose table has been moved since, each row's place in it, or -1.
    """

    kind: type
    progress: StepCount
    arrays: Mapping[str, Any]
    initial: Mapping[str, float]
    decays: Mapping[str, float]
    rows: np.ndarray | None = None

    @classmethod
    def of(cls, leaf: Any, variable: Variable) -> "State | None":
        if (state := state_in(leaf, variable)) is None:
            return None
        decays = state.decays_by_role if isinstance(state, TableState) else {}
        return cls(type(leaf), StepCount.of(leaf), state.arrays, state.initial_values, decays)

    def moved(self, rows: np.ndarray | None) -> "State":
        """Returns the state for a table whose rows have those ids in this one's."""
        if rows is not None and self.rows is not None:
            rows = np.where(rows < 0, -1, self.rows[rows])
        return self if rows is None else dataclasses.replace(self, rows=rows)

    def set_aside(self) -> "State":
        """Returns a copy on the host, for a variable that no optimizer trains for a while."""
        roles = self.arrays.keys() - {BUFFER, SEEN}
        return dataclasses.replace(
            self, arrays={r: np.array(read_rows(self.arrays[r])) for r in roles}
        )

    def mismatch(self, new: "State") -> tuple[str, str] | None:
        """Returns what is expected and what is received, if this can't become the new state."""
        names = [[cls.__name__ for cls in state.kind.__mro__] for state in (new, self)]
        if names[0][0] not in names[1] and names[1][0] not in names[0]:  # `AdamW` is an `Adam`
            return f"trained by `{names[0][0]}`", f"trained by `{names[1][0]}`"
        shapes = [
            {role: whole_shape(a) for role, a in state.arrays.items() if role not in _MAY_DIFFER}
            for state in (new, self)
        ]
        forms = [
            {r: (len(s), s[self.rows is not None :]) for r, s in side.items()} for side in shapes
        ]
        return None if forms[0] == forms[1] else (f"kept with {shapes[0]}", f"with {shapes[1]}")

    def take_from(self, old: "State | None", variable: Variable, updates: int) -> None:
        """Sets each array from the old state, or afresh. The count goes on from `updates`."""
        start = {**self.initial, AVERAGE: variable, **dict.fromkeys(COUNTERS, updates)}
        for role, array in self.arrays.items():
            fresh = start.get(role)  # where that isn't known, a new optimizer holds it
            if old and (source := old._source_for(role, self, updates)) is not None:
                copy_rows(source, array, old.rows, fresh)
            elif fresh is not None:
                copy_rows(fresh, array)

    def _source_for(self, role: str, new: "State", updates: int) -> Any:
        # Decay that the new optimizer wouldn't make up for in the same way is applied now.
        settles = LAST_STEP in self.arrays and self.decays != new.decays
        array = self.arrays.get(role)
        if array is None or (role == LAST_STEP and settles):
            return None
        if role in COUNTERS:  # the steps in which the variable wasn't trained don't count
            shift = updates - self.progress.updates
            return _Adjusted(array, lambda at, _: np.where(at == FROZEN, at, at + shift))
        # Accumulation's buffer holds the mean under our optimizers, and the sum under Keras's.
        if role == BUFFER and (
            power := issubclass(self.kind, Optimizer) - issubclass(new.kind, Optimizer)
        ):
            return _Adjusted(array, lambda values, _: values * float(new.progress.period) ** power)

        def decayed(values: np.ndarray, rows: Any) -> np.ndarray:
            last = read_rows(self.arrays[LAST_STEP], rows)
            missed = np.where(last == FROZEN, 0, self.progress.updates - last)
            return (values.T * self.decays[role] ** missed).T

        return _Adjusted(array, decayed) if settles and role in self.decays else array


class _Adjusted:
    """An array whose rows pass through a function, with their index, as they are read."""

    def __init__(self, array: Any, function: Any) -> None:
        self.array, self.shape, self.function = array, whole_shape(array), function

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.function(read_rows(self.array, rows), rows)


def mismatch_error(
    old: Variable, new: Variable, expected: str, received: str, fix: str
) -> Exception:
    return ValueError(
        f"Expected the source of '{path_of(new)}' to be {expected}. Received: '{path_of(old)}', "
        f"{received}. Nothing was written. {fix}"
    )


def take_progress(leaf: Any, origin: Any) -> None:
    """Carries what an optimizer keeps once for all its variables. It comes after their state."""
    theirs, ours, shared = StepCount.of(origin), StepCount.of(leaf), _shared_state(origin)
    partial = theirs.partial if theirs.period == ours.period else 0
    if internals.step_variable(leaf) is not internals.step_variable(origin):
        copy_rows(theirs.updates * ours.period + partial, internals.step_variable(leaf))
    for name, variable in _shared_state(leaf).items():
        copy_rows(shared.get(name, variable), variable)
    for updater in updaters_in(leaf):
        if accumulator := updater.pipeline.accumulator:
            accumulator.resume(partial > 0, isinstance(origin, Optimizer))
        for state in updater.states.values():
            state.mark_frozen()


def _shared_state(leaf: Any) -> Mapping[str, Variable]:
    if leaf.built and isinstance(leaf, keras.optimizers.Nadam):
        return {"u_product": internals.scalar_state(leaf, "u_product")}
    return next((updater.parameters.shared_state for updater in updaters_in(leaf)), {})
