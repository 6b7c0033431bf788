"""The ring of entries that take idle rows from their last update to now."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from keras import ops

from keras_sparse_opt.core.gradients import Dense
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of
from keras_sparse_opt.rules.coasting import Coasting
from keras_sparse_opt.rules.formula import NOW, Formula
from keras_sparse_opt.runtime.engine import Update
from keras_sparse_opt.runtime.interface import Storage

LENGTH = 4096


class Moment(NamedTuple):
    """A copy of the entries as a step finds them, and its scalars at the old and new time."""

    entries: Tensor
    before: dict[str, Tensor]
    after: dict[str, Tensor]


@dataclasses.dataclass(frozen=True, eq=False)
class History:
    """It serves all of an optimizer's tables that coast alike.

    Attributes:
        formula: The one whose task is to advance the entries.
        entries: Row `t % length` is the entry for the table rows that were last written at time t.
        clock: The time, which counts the steps in which any of those tables left rows behind.
    """

    coasting: Coasting
    formula: Formula
    entries: Variable
    clock: Variable

    def moment(self, storage: Storage, scalars: Mapping[str, Tensor]) -> Moment:
        now, entries = ops.cast(storage.read(self.clock), "int32"), storage.read(self.entries)
        with storage.on_device_of(self.entries):
            return Moment(ops.copy(entries), {**scalars, NOW: now}, {**scalars, NOW: now + 1})

    def advance(self, moment: Moment) -> Update:
        """The update that adds the step to each entry."""
        none = Dense(moment.entries[:0])
        return Update(self.formula, [self.entries], none, moment.after, 0, True, moment.entries)

    def set_clock(self, storage: Storage, moment: Moment) -> Tensor:
        now = ops.cast(moment.after[NOW], dtype_of(self.clock))
        storage.write(self.clock, now)
        return now
