"""Checks that one variable and its state can be carried over, and then carries them."""

from typing import Any, NamedTuple

import keras
import numpy as np

from keras_sparse_opt.core.tensors import Variable, dtype_of, path_of
from keras_sparse_opt.rules.formula import AVERAGE, COUNTERS, FROZEN, LAST_STEP
from keras_sparse_opt.runtime import backend
from keras_sparse_opt.state.table import BUFFER, SEEN
from keras_sparse_opt.transfer.states import VariableState

_MAY_DIFFER = (*COUNTERS, BUFFER, SEEN)  # they only keep track, and can start at any step


class Move(NamedTuple):
    """From an old variable to a new one.

    Attributes:
        rows: For a table, each new row's old id, or -1. `None` if it is the same table.
        had, has: The old state and the new, where an optimizer holds any.
    """

    old: Variable
    new: Variable
    rows: np.ndarray | None
    had: VariableState | None
    has: VariableState | None

    def check(self) -> None:
        own, theirs = (f"{dtype_of(v)} of shape {tuple(v.shape)}" for v in (self.new, self.old))
        if dtype_of(self.new) != dtype_of(self.old) or not _fits(self.new, self.old, self.rows):
            fix = "Only a table's number of rows may differ, and `tables=[...]` names more tables."
            raise self._mismatch(own, theirs, fix)
        if not (self.had and self.has):
            return
        fix = "Compile with the same rule and options."
        own, theirs = (f"trained by `{state.classes[0]}`" for state in (self.has, self.had))
        new, old = self.has.classes, self.had.classes
        if new[0] not in old and old[0] not in new:  # `Adam` and `AdamW` keep the same state
            raise self._mismatch(own, theirs, fix)
        ours, others = (
            {role: array for role, array in state.arrays.items() if role not in _MAY_DIFFER}
            for state in (self.has, self.had)
        )
        rows = self._rows_of_state()
        if ours.keys() != others.keys() or not all(_fits(ours[r], others[r], rows) for r in ours):
            shapes = [{r: tuple(a.shape) for r, a in side.items()} for side in (ours, others)]
            raise self._mismatch(f"kept with the state {shapes[0]}", f"with {shapes[1]}", fix)

    def _mismatch(self, own: str, theirs: str, fix: str) -> ValueError:
        return ValueError(
            f"Expected the source of '{path_of(self.new)}' to be {own}. Received: "
            f"'{path_of(self.old)}', {theirs}. Nothing was written. {fix}"
        )

    def carry(self, updates: int) -> None:
        """Writes one array at a time. `updates` is the count that the optimizer goes on from."""
        if self.new is not self.old or self.rows is not None:
            self.new.assign(_moved(_host(self.old), self.rows, self.new))
        if not self.has:
            return
        start = {**self.has.initial, AVERAGE: self.new, **dict.fromkeys(COUNTERS, updates)}
        for role, variable in self.has.arrays.items():
            fresh = start.get(role, variable)  # where that isn't known, a new optimizer holds it
            if (old := self._old_state(role, updates)) is None:
                new = np.broadcast_to(_host(fresh), variable.shape).astype(variable.dtype)
            else:
                new = _moved(old, self._rows_of_state(), fresh)
            backend.current().storage.assign(variable, new)

    def set_aside(self) -> VariableState:
        """The old state, kept for a variable that the new optimizer doesn't train."""
        assert self.had
        arrays = {r: _host(a) for r, a in self.had.arrays.items() if r not in (BUFFER, SEEN)}
        return self.had._replace(arrays=arrays, rows=self._rows_of_state())

    def _rows_of_state(self) -> np.ndarray | None:
        assert self.had
        if self.had.rows is None or self.rows is None:
            return self.rows if self.had.rows is None else self.had.rows
        return _moved(self.had.rows, self.rows, -1)

    def _old_state(self, role: str, updates: int) -> np.ndarray | None:
        had, has = self.had, self.has
        if not (had and has and role in had.arrays):
            return None
        # Decay that the new optimizer wouldn't make up for in the same way is applied now.
        settles = LAST_STEP in had.arrays and had.decays != has.decays
        if role == LAST_STEP and settles:
            return None
        value = _host(had.arrays[role])
        if role in COUNTERS:  # the steps in which the variable wasn't trained don't count
            return np.where(value == FROZEN, value, value + updates - had.progress.updates)
        if settles and role in had.decays:
            last = _host(had.arrays[LAST_STEP])
            missed = np.where(last == FROZEN, 0, had.progress.updates - last)
            return (value.T * had.decays[role] ** missed).T.astype(value.dtype)
        return value


def _fits(new: Any, old: Any, rows: np.ndarray | None) -> bool:
    first = 0 if rows is None else 1
    return len(new.shape) == len(old.shape) and (*new.shape[first:],) == (*old.shape[first:],)


def _moved(value: np.ndarray, rows: np.ndarray | None, fresh: Any) -> np.ndarray:
    """`fresh` is a number, or a variable with the new rows."""
    if rows is None:
        return value
    moved, is_fresh = value[rows], rows < 0
    if is_fresh.any():
        fresh = _host(fresh)
        moved[is_fresh] = fresh[is_fresh] if fresh.ndim else fresh
    return moved


def _host(value: Any) -> np.ndarray:
    """A copy, since JAX and torch may otherwise go on sharing the memory."""
    return np.array(value.numpy() if isinstance(value, keras.Variable) else value)
