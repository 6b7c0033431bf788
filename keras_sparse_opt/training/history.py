"""The ring of entries that take idle rows from their last update to now."""

import dataclasses
from collections.abc import Mapping

from keras import ops

from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of
from keras_sparse_opt.rules import coasting
from keras_sparse_opt.rules.coasting import Coasting
from keras_sparse_opt.runtime.interface import Storage

LENGTH = 4096
_NEGLIGIBLE = 1e-30  # a fading number stops here, as denormal ones are slow


@dataclasses.dataclass(frozen=True, eq=False)
class History:
    """It serves all of an optimizer's tables that coast alike.

    Attributes:
        entries: Row `t % length` is the entry for the table rows that were last written at time t.
        clock: The time, which counts the steps in which any of those tables left rows behind.
    """

    coasting: Coasting
    entries: Variable
    clock: Variable

    def now(self, storage: Storage) -> Tensor:
        return ops.cast(storage.read(self.clock), "int32")

    def advance(self, storage: Storage, scalars: Mapping[str, Tensor], now: Tensor) -> None:
        """Adds one idle step to each entry, and begins the one for `now` in the oldest's place."""
        start, length = self.coasting.start, self.coasting.length
        old = ops.unstack(storage.read(self.entries), axis=1)
        new = coasting.advance(self.coasting, dict(zip(start, old, strict=True)), scalars)
        columns = [
            new[name] if getattr(new[name], "shape", ()) == like.shape else like * 0 + new[name]
            for name, like in zip(start, old, strict=True)
        ]
        entries = ops.stack(columns, axis=1)
        entries = ops.where(abs(entries) < _NEGLIGIBLE, 0.0, entries)
        is_newest = ops.arange(length, dtype="int32")[:, None] == (now & length - 1)
        first = storage.tensor(list(start.values()), dtype_of(self.entries))
        storage.write(self.entries, ops.where(is_newest, first, entries))
        storage.write(self.clock, ops.cast(now, dtype_of(self.clock)))
