"""The ring of entries that take idle rows from their last update to now."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.core.gradients import Dense
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of, path_of
from keras_sparse_opt.rules.formula import NOW, Advance, Formula
from keras_sparse_opt.runtime.engine import Update
from keras_sparse_opt.runtime.interface import Storage

LENGTH = 4096


class Moment(NamedTuple):
    """A copy of the entries as a step finds them, and its scalars at the old and new time."""

    entries: Tensor
    before: dict[str, Tensor]
    after: dict[str, Tensor]


class History:
    """Records the recent steps' effect on an idle row. Tables whose rows idle alike share one.

    Attributes:
        entries: Row `t % length` is the entry for the table rows that were last written at time t.
        clock: The time, which counts the steps that any of those tables has deferred.
    """

    def __init__(self, storage: Storage, formula: Formula, table: Variable) -> None:
        assert formula.deferred
        self.storage, self.steps, self.formula = storage, formula.deferred, Advance(formula)
        new = functools.partial(new_bookkeeping, storage, table)
        shape = self.steps.length, len(self.steps.start)
        self.entries = new("history", self.first_entries, shape, formula.dtype)
        self.clock = new("clock", lambda: 0, ())

    def first_entries(self) -> Tensor:
        entry = ops.convert_to_tensor(
            np.array([list(self.steps.start.values())]), self.formula.dtype
        )
        return ops.tile(entry, (self.steps.length, 1))

    def moment(self, scalars: Mapping[str, Tensor]) -> Moment:
        storage = self.storage
        now, entries = storage.tensor(storage.read(self.clock), "int32"), storage.read(self.entries)
        with storage.on_device_of(self.entries):
            return Moment(ops.copy(entries), {**scalars, NOW: now}, {**scalars, NOW: now + 1})

    def advance(self, moment: Moment) -> Update:
        """The update that adds the step to each entry."""
        none = Dense(moment.entries[:0])
        return Update(self.formula, [self.entries], none, moment.after, 0, True, moment.entries)

    def set_clock(self, moment: Moment) -> Tensor:
        now = self.storage.tensor(moment.after[NOW], dtype_of(self.clock))
        self.storage.write(self.clock, now)
        return now


def new_bookkeeping(
    storage: Storage,
    table: Variable,
    role: str,
    value: Callable[[], Tensor],
    shape: tuple[int, ...],
    dtype: str = "int",
) -> Variable:
    """A variable that lives with the table and is no state. A vector has a value a row."""

    def initial(shape: tuple[int, ...], dtype: str) -> Tensor:
        return ops.cast(value(), dtype)

    name, rank = f"{path_of(table).replace('/', '_')}_{role}", int(len(shape) == 1)
    with storage.eagerly(), storage.scope_for_state_of(table):
        layout = storage.layout(table, rank)
        return keras.Variable(initial, shape, dtype, trainable=False, name=name, layout=layout)
