"""Lists the ids of an accumulation's micro-batches, so that its update need not search for them."""

import functools
from typing import Any

import numpy as np
from keras import ops

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.gradients import Gradient, Rows, with_values
from keras_sparse_opt.core.pooled import positions
from keras_sparse_opt.core.tensors import Tensor, Variable, as_column, dtype_of
from keras_sparse_opt.deferred.history import new_bookkeeping
from keras_sparse_opt.rules.formula import BUFFER, SEEN
from keras_sparse_opt.runtime.patches import Patches, before_assign
from keras_sparse_opt.runtime.row_access import is_inside
from keras_sparse_opt.state.table import TableState

_LONGEST = 2**30  # so that a count fits in int32
_LOST = np.array([[0, -1]])


class IdLog:
    """One table's ids. The log is never saved: if it is in any doubt it counts as *lost*,
    and the next update finds its rows by a pass over the table.

    Attributes:
        ids: Those of each micro-batch in turn, repeats and all.
        cursor: Their count, and the step count at which that holds.
    """

    def __init__(self, state: TableState, patches: Patches) -> None:
        self.state, self.access, self.storage = state, state.backend.rows, state.backend.storage
        self.step = keras_internals.step_variable(state.optimizer)
        self.length, self._longest_batch = min(state.variable.shape[0], _LONGEST), 0
        new = functools.partial(new_bookkeeping, self.storage, state.variable)
        self.ids = state.log = new("ids", lambda: ops.zeros(self.length), (self.length,))
        self.cursor = new("cursor", lambda: ops.zeros((1, 2)), (1, 2))
        self.variables = [self.ids, self.cursor]
        for variable in (*self.variables, state.arrays[SEEN]):
            before_assign(patches, variable, functools.partial(self._before_assign, variable))

    def _before_assign(self, variable: Variable, value: Any) -> Any:
        """A variable that isn't current is only getting its value back from a JAX loop."""
        if self.storage.is_current(variable) and self.storage.is_current(self.cursor):
            self.lose()
            return _LOST if variable is self.cursor else None
        return None

    def lose(self) -> None:
        self.storage.assign(self.cursor, _LOST)

    def append(self, gradient: Gradient | None) -> Tensor:
        """Logs this micro-step. Returns the count so far, which is above `length` if it is lost."""
        storage, size, lost = self.storage, self.state.variable.shape[0], self.length + 1
        with storage.on_device_of(self.ids):
            count, time = ops.unstack(ops.cast(storage.read(self.cursor)[0], "int32"))
            is_whole = ops.equal(time, self._now())
            count = ops.where(is_whole, count, lost)
            if isinstance(gradient, Rows):
                ids = ops.cast(ops.clip(gradient.ids, -1, size), dtype_of(self.ids))
                places, count = count + positions(ids), count + ops.shape(ids)[0]
                fits = bool(storage.host_value(count <= self.length))
                self.access.scatter(self.ids, Rows(places, ids, True, fits), ids)
                self._longest_batch = max(self._longest_batch, ids.shape[0] or 0)
            count = (
                ops.minimum(count, lost) if isinstance(gradient, Rows | None) else count * 0 + lost
            )
            self._set_cursor(count)
        return count

    def capacity(self, count: Tensor, gradient: Gradient | None) -> Tensor:
        """How many ids an update takes. With static shapes, as many as the longest batches have."""
        if not self.access.needs_static_shapes():
            known = self.storage.awaited(count)
            return (
                ops.minimum(count, self.length) if known is None else min(int(known), self.length)
            )
        steps = self.state.optimizer.gradient_accumulation_steps
        if isinstance(gradient, Rows) and gradient.ids.shape[0] is None:
            longest = ops.maximum(ops.shape(gradient.ids)[0], self._longest_batch)
            return ops.minimum(longest, self.length // steps) * steps
        return min(steps * self._longest_batch, self.length)

    def listed(self, count: Tensor, capacity: Tensor) -> Rows:
        """The ids that have been logged, repeats and all. Their values have no columns."""
        with self.storage.on_device_of(self.ids):
            places = ops.arange(capacity, dtype="int32")
            nothing = ops.zeros((ops.shape(places)[0], 0))
            ids = ops.cast(self.access.gather(self.ids, Rows(places, places, inside=True)), "int32")
            return Rows(ops.where(places < count, ids, self.state.variable.shape[0]), nothing)

    def mean(self, count: Tensor, capacity: Tensor) -> Rows:
        """The accumulated gradient of the rows that have been logged, and not reset since."""
        state, size, access = self.state, self.state.variable.shape[0], self.access
        with self.storage.on_device_of(self.ids):
            ids = self.listed(count, capacity).ids
            ones = ops.ones_like(ids, "float32")
            if (known := self.storage.host_value(ids)) is not None:  # then no id is padding
                known = np.sort(known)
                is_new = (np.diff(known, prepend=-1) > 0) & (known < size)
                rows = Rows(self.storage.tensor(known[is_new]), ones, distinct=True, inside=True)
                rows.ids = rows.ids[access.gather(state.arrays[SEEN], rows) > 0]
                return with_values(rows, access.gather(state.arrays[BUFFER], rows))
            rows = access.merge(Rows(ids, ones), size)
            is_seen = is_inside(rows.ids, size) & (access.gather(state.arrays[SEEN], rows) > 0)
            values = access.gather(state.arrays[BUFFER], rows)
            values = ops.where(as_column(is_seen, len(values.shape)), values, 0.0)
            return Rows(ops.where(is_seen, rows.ids, size), values, distinct=True)

    def clear(self, mean: Rows | None) -> None:
        """Clears the rows of an accumulation's `mean` in the buffers, or else all."""
        with self.storage.on_device_of(self.ids):
            for array in (self.state.arrays[BUFFER], self.state.arrays[SEEN]):
                if mean is None:
                    self.storage.clear(array)
                else:
                    shape = ops.shape(mean.ids)[0], *array.shape[1:]
                    zeros = ops.broadcast_to(ops.zeros((), dtype_of(array)), shape)
                    self.access.scatter(array, mean, self.access.after(zeros, [mean.values]))

    def restart(self) -> None:
        with self.storage.on_device_of(self.ids):
            self._set_cursor(ops.zeros((), "int32"))

    def _now(self) -> Tensor:
        return self.storage.to_device_of(ops.cast(self.storage.read(self.step), "int32"), self.ids)

    def _set_cursor(self, count: Tensor) -> None:
        cursor = ops.stack([count, self._now() + 1])[None]
        self.storage.write(self.cursor, ops.cast(cursor, dtype_of(self.cursor)))
