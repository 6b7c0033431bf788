"""One table that defers its idle steps."""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.core import causes, interrupts, keras_internals
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Gradient, Rows
from keras_sparse_opt.core.shards import own_places, set_shard, shard_of
from keras_sparse_opt.core.tensors import ITEM_BYTES, Tensor, Variable, dtype_of, keeping_float64
from keras_sparse_opt.deferred.history import History, Moment, new_bookkeeping
from keras_sparse_opt.rules.formula import COUNT, FROZEN, NOW, CatchUp, CurrentWeight, Formula
from keras_sparse_opt.runtime import dispatch
from keras_sparse_opt.runtime.engine import Read, ReadKind, Update, forced_path
from keras_sparse_opt.runtime.guard import is_stored
from keras_sparse_opt.runtime.patches import Patches
from keras_sparse_opt.runtime.steps import ReadRows, ShortCut, current_step
from keras_sparse_opt.state.moving import for_each_slice, padded, row_writer, rows_at, slice_at
from keras_sparse_opt.state.rows import RowArrays
from keras_sparse_opt.state.table import TableState

_by_variable: "weakref.WeakValueDictionary[int, DeferredTable]" = weakref.WeakValueDictionary()

# The temporaries of a catch-up, for each row: a kernel's ids, and rows of the tensor engines.
_ID_BYTES, _TEMPORARY_ROWS = 24, 16


class Formulas(NamedTuple):
    step: Formula
    catch_up: CatchUp
    weight: CurrentWeight


class DeferredTable:
    """Guards a table and its state from the moment that it is made, until `release`.

    Attributes:
        owner: The `DeferredSteps` of its optimizer.
        guarded: The table, and all of its state that falls behind with it.
        flag: Positive while any row is behind. A compiled step reads it in place of
            `is_pending`, under which any access first catches up.
        defers: The latest step, or the latest trace of one, left the idle rows behind.
        was_read: In the running step, something other than a look-up has used the table.
        exposure: What could read the table unseen. While anything could, no step stays pending.
        needs_gradient: `step` computes with its gradient, before the update runs.
        derived: State that a catch-up works out from the rest, and from `derived_from`.
    """

    needs_gradient = False
    derived: Sequence[Variable] = ()
    derived_from: Sequence[Variable] = ()

    def __init__(self, state: TableState, formulas: Formulas, history: History, owner: Any) -> None:
        self.state, self.formulas, self.history, self.owner = state, formulas, history, owner
        if other := deferred_table_of(state.variable):
            other.owner.give_up(other.state)
        self.backend, self.variable = state.backend, state.variable
        self.lock, self.traces, self.clock = owner.lock, owner.traces, history.clock
        new = functools.partial(new_bookkeeping, self.backend.storage, self.variable)
        self.stamps = state.stamps = new("stamp", self._first_stamps, self.variable.shape[:1])
        set_shard(self.stamps, shard_of(self.variable))
        self.flag = new("pending", lambda: 0, ())
        self.variables = state.variables_for(formulas.step)
        self.guarded = [*self.variables[:-1], *self.derived]
        self.written = written = [*self.variables, *self.derived, self.flag]
        self.is_pending = self.defers = self.was_read = False
        self.exposure: Cause | None = None
        self._short_cut: ShortCut | None = None
        self._running_steps, self._patches, self._while_pending = 0, Patches(), Patches()
        read = [history.entries, history.clock, *self.derived_from]
        salt = formulas.step.rounding and state.plan.salt  # all else that differs is a variable
        self._pass_now, self._rows_now = (
            state.between_steps(f, written, read, True, (formulas.catch_up, (f.__name__, salt)))
            for f in (self._pass, self._catch_up_at)
        )
        _by_variable[id(self.variable)] = self
        for variable in self.guarded:
            self.backend.guard.watch(variable, self, self._patches)

    def release(self) -> None:
        self.catch_up()
        self._set_pending(False)
        self._patches.undo()
        self.state.stamps = None
        del _by_variable[id(self.variable)]

    @property
    def bookkeeping(self) -> list[Variable]:
        return [self.history.entries, self.history.clock, self.stamps, self.flag]

    def fresh_bookkeeping(self) -> list[tuple[Variable, Tensor]]:
        """Values for `bookkeeping` that go with any table whose rows are all up to date."""
        return list(zip(self.bookkeeping, self._fresh_values(), strict=True))

    def _fresh_values(self) -> list[Tensor]:
        zero = ops.zeros((), "int32")
        return [self.history.first_entries(), zero, self._first_stamps(), zero]

    def _first_stamps(self) -> Tensor:
        stamps, frozen = ops.zeros(self.variable.shape[:1], "int32"), self.state.plan.frozen
        return ops.where(frozen.mask(), FROZEN, stamps) if frozen else stamps

    @property
    def is_behind(self) -> bool:
        """Whether any row is. It waits for the device."""
        storage = self.backend.storage
        return self.is_pending and bool(storage.awaited(storage.read(self.flag)) != 0)

    def _set_pending(self, is_pending: bool) -> None:
        if not is_pending:
            self._short_cut = None
            self._while_pending.undo()
        elif not self.is_pending:
            self.backend.guard.watch_pending(self, self._while_pending)
        self.is_pending = is_pending

    def set_exposure(self, cause: Cause | None) -> None:
        """Follows what `Guard.exposure` has said."""
        if cause:
            self.catch_up()
        self.exposure = cause

    @contextlib.contextmanager
    def running_step(self) -> Iterator[None]:
        """The scope in which a compiled step, which may leave rows behind, is run."""
        self._running_steps += 1
        self._set_pending(True)
        try:
            yield
        finally:
            self._running_steps -= 1
            if self.exposure:
                self.catch_up()

    @property
    def is_in_step(self) -> bool:
        return self in current_step.get().tables

    def end_step(self) -> None:
        if self.was_read:
            self.owner.report(self.state, causes.READ_IN_STEP)

    # Readers

    def before_access(self) -> None:
        """Comes before any use of a guarded variable."""
        if not is_stored(self):
            self.was_read |= self.is_in_step
            self.backend.guard.make_current(self)

    def catch_up(self) -> None:
        """Brings every row up to date now, in one pass. It does nothing if none is behind."""
        backend, storage = self.backend, self.backend.storage
        if not self.is_pending:
            return
        with self.as_stored():
            if not all(map(storage.is_current, self.variables)):
                return  # a JAX loop holds them
            if self.is_behind:
                self._pass_now()
            if not self._running_steps and backend.replicas.reaches_all_copies():
                self._set_pending(False)

    def trace_catch_up(self) -> None:
        """Puts that pass into the step that is being compiled."""
        backend, written = self.backend, self.written

        def if_pending() -> None:
            backend.control.run_if(backend.storage.read(self.flag) > 0, self._pass, written)

        with backend.guard.stored([self]), keeping_float64([self.variable]):
            self.traces.note()
            with keras_internals.no_autocast():
                backend.replicas.on_each(if_pending, [self.variable])

    @contextlib.contextmanager
    def as_stored(self) -> Iterator[None]:
        """Lets our code at the table as it is stored, and holds back any step."""
        with self.lock, self.backend.guard.stored([self]), self.backend.guard.catching_up(self):
            yield

    @contextlib.contextmanager
    def writing(self, ids: Tensor) -> Iterator[None]:
        """`as_stored`, with those rows caught up."""
        with self.as_stored():
            if self.is_pending:
                self._rows_now(ids)
            yield

    def catch_up_scalars(self) -> list[int]:
        """Returns the scalars that `formulas.catch_up` would read now."""
        sources = {COUNT: keras_internals.step_variable(self.state.optimizer), NOW: self.clock}
        return [int(sources[name].numpy()) for name in self.formulas.catch_up.scalar_names]

    def _catch_up_at(self, ids: Tensor) -> None:
        self._catch_up_rows(rows_at(ids))

    def _catch_up_rows(self, rows: Rows) -> None:
        dispatch.run(self.backend, [self._catch_up_of(rows)], forced_path())

    def _pass(self) -> None:
        size, dtype = self.variable.shape[0], self.formulas.step.dtype
        trial, per_row = self._catch_up_of(slice_at(0, 1, size)), _ID_BYTES
        if dispatch.plan(self.backend, [trial], forced_path())[0][0].name != "fused":
            numbers = _TEMPORARY_ROWS * math.prod(self.variable.shape[1:])
            per_row += (numbers + 3 * self.history.entries.shape[1]) * ITEM_BYTES[dtype]
        for_each_slice(self._catch_up_rows, self.variable, self.variables, per_row)
        self.backend.storage.clear(self.flag)

    def _catch_up_of(self, rows: Rows) -> Update:
        formula, salt = self.formulas.catch_up, self.state.plan.salt
        scalars, entries = self._present(formula)
        return Update(formula, self.variables, rows, scalars, salt, True, entries)

    def _present(self, formula: CatchUp | CurrentWeight) -> tuple[dict[str, Tensor], Tensor]:
        """The scalars and the entries of a formula that takes no step."""
        step, read = keras_internals.step_variable(self.state.optimizer), self.backend.storage.read
        sources = {COUNT: step, NOW: self.history.clock}
        tensor = self.backend.storage.tensor
        scalars = {name: tensor(read(sources[name]), "int32") for name in formula.scalar_names}
        return scalars, read(self.history.entries)

    # Look-ups

    @property
    def read_with(self) -> list[Variable]:
        """The variables that a look-up reads beside the table."""
        step = keras_internals.step_variable(self.state.optimizer)
        return [*self.variables[1:], self.history.entries, step]

    def can_look_up(self, *operands: Tensor) -> bool:
        """Whether a look-up by these gets rows that are caught up, and spares the others."""
        return self.backend.steps.can_look_up(operands, self.is_in_step, self.is_pending)

    def look_up(self, ids: Tensor) -> Tensor:
        """`ops.take` along the first axis, for ids that it `can_look_up`."""
        steps, moves = self.backend.steps, self.history.steps.moves

        def caught_up(ids: Tensor, rows: Tensor) -> Tensor:
            return self._read("look_up", Rows(ids, rows))

        with self._looking_up(), keeping_float64([self.variable]):
            if (rows := self.by_short_cut(ids)) is None and self.is_pending:
                self._short_cut = steps.short_cut(self, ids, self._reader() if moves else None)
                rows = self.by_short_cut(ids)
            if rows is None:
                return steps.look_up(self.variable, ids, caught_up if moves else None)
            return rows

    def by_short_cut(self, ids: Any) -> Tensor | None:
        """`look_up` from any scope, if the backend has prepared one for such ids."""
        if self._short_cut is None:
            return None
        with self.lock:  # another thread may have caught up since
            return None if (short_cut := self._short_cut) is None else short_cut(ids)

    def _reader(self) -> ReadRows:
        """Returns the `read` of `Steps.short_cut`, which chooses an engine once for each size."""

        def read(ids: Tensor, spare: Tensor) -> Tensor:
            work = self._work("look_up", Rows(ids, spare, inside=True))
            runner = dispatch.replayed(
                read, ids.shape, lambda: dispatch.runner_of(self.backend, work, forced_path())
            )
            with keeping_float64([self.variable]):
                return runner([work])

        return read

    def pool(self, rows: Rows) -> Tensor:
        """`Bags.pool`, for ids that it `can_look_up`."""
        steps, scope = self.backend.steps, self.backend.steps.scope_of_step()

        def read(kind: ReadKind, rows: Rows) -> Tensor:  # the backward pass calls it too
            with self._looking_up(), scope():
                return self._read(kind, rows)

        with self._looking_up():
            steps.note_look_up(self.variable)
            return self.backend.bags.pool(self.variable, rows, read, self.read_with)

    @contextlib.contextmanager
    def _looking_up(self) -> Iterator[None]:
        with self.lock, self.backend.guard.stored([self]), self.backend.steps.looking_up(self):
            self.traces.note()
            yield

    def _read(self, kind: ReadKind, rows: Rows) -> Tensor:
        if not self.history.steps.moves:
            return dispatch.read_stored(self.backend, self.variable, forced_path(), kind, rows)
        return dispatch.read(self.backend, self._work(kind, rows), forced_path())

    def _work(self, kind: ReadKind, rows: Rows) -> Read:
        scalars, entries = self._present(formula := self.formulas.weight)
        return Read(kind, formula, self.variables, rows, scalars, self.state.plan.salt, entries)

    # The optimizer's step

    def step(self, gradient: Gradient, moment: Moment) -> Update:
        """Catches up the batch's rows, steps them and stamps them."""
        formula, salt = self.formulas.step, self.state.plan.salt
        return Update(formula, self.variables, gradient, moment.after, salt, True, moment.entries)

    def sweep(self, moment: Moment, shares: dict[Any, Rows]) -> Update:
        """Catches up the next share of the rows, so that none outlasts its entry in the history.

        Args:
            shares: Those that other tables have worked out in this step, by history and size.
        """
        size, period = self.variable.shape[0], self.history.steps.most_pending
        count = min(size, max(2, -(-size // period)))  # XLA would copy the table for a lone id
        if (rows := shares.get(key := (self.history, size))) is None:
            with self.backend.storage.on_device_of(self.variable):
                start = self.backend.storage.number(moment.before[NOW]) % period * count % size
                rows = shares[key] = slice_at(start, count, size)
        return self._catch_up_at_moment(rows, moment)

    def _catch_up_at_moment(self, rows: Rows, moment: Moment) -> Update:
        formula, salt = self.formulas.catch_up, self.state.plan.salt
        return Update(formula, self.variables, rows, moment.before, salt, True, moment.entries)

    def follow_clock(self, now: Tensor) -> None:
        """Follows the history's clock, which has just been set to `now`."""
        storage = self.backend.storage
        if self.defers:
            storage.write(self.flag, now)
            if not self.backend.control.is_tracing(self.flag):
                self._set_pending(True)
            return
        # It is up to date, and must not miss the step that the others have.
        with storage.on_device_of(self.stamps):
            stamps = storage.read(self.stamps)
            new = ops.where(stamps > FROZEN, now, stamps)
        storage.write(self.stamps, ops.cast(new, dtype_of(self.stamps)))


def deferred_table_of(variable: Variable) -> DeferredTable | None:
    return _by_variable.get(id(variable))


def deferred_tables_of(layer: keras.Layer) -> list[DeferredTable]:
    return list(filter(None, map(deferred_table_of, layer.weights))) if _by_variable else []


def reset_rows(
    table: Variable, ids: np.ndarray, states: Sequence[RowArrays], values: Any = None
) -> None:
    """Resets some rows' state, at no cost for the others. Their pending steps are taken first.

    Args:
        values: If given, the rows' new weights.
    """
    deferred, places = deferred_table_of(table), padded(own_places(table, ids)[1], table.shape[0])
    with interrupts.held_back(), deferred.writing(places) if deferred else contextlib.nullcontext():
        if values is not None:
            row_writer(table)(ids, values)
        for state in states:
            state.reset_rows(places)
