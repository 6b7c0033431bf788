"""A table whose idle rows lag behind the dense rule, and are caught up before anyone sees them.

Inside a training step, a look-up catches up the rows that it returns and writes nothing. The update
catches up the rows that it writes. Any other access to the table or its state, at any time, goes
through the guard, which first catches up the whole table.
"""

import contextlib
import contextvars
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from keras import ops

from keras_sparse_opt.core import keras_internals, precision, settings
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of
from keras_sparse_opt.rules.formula import COUNT, NOW, Formula, Task
from keras_sparse_opt.runtime import dispatch
from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt.runtime.engine import Update
from keras_sparse_opt.runtime.steps import current_step
from keras_sparse_opt.training.history import History

_by_table: "weakref.WeakValueDictionary[int, Lag]" = weakref.WeakValueDictionary()
_unguarded = contextvars.ContextVar[frozenset["Lag"]]("unguarded", default=frozenset())


class Formulas(NamedTuple):
    step: Formula
    catch_up: Formula
    readers: Mapping[Task, Formula]

    @classmethod
    def of(cls, plain: Formula, history: History) -> "Formulas":
        step = dataclasses.replace(plain, coasting=history.coasting)
        tasks: list[Task] = ["look_up", "sum", "dot"]
        readers = {task: dataclasses.replace(step, task=task) for task in tasks}
        return cls(step, dataclasses.replace(step, task="catch_up"), readers)


@dataclasses.dataclass(eq=False)
class Lag:
    """It guards its table from the moment that it is made, until `release`.

    Attributes:
        variables: One for each of the formulas' arrays. The last holds the stamps.
        flag: It is positive while any row lags.
        calls: The optimizer's step count.
        on_read: Reports that a step has passed over the table to serve some reader.
        on_taken: Gives the table up to another optimizer.
        may_lag: False only if no row does. That is known on an eager backend alone.
    """

    backend: Backend
    formulas: Formulas
    history: History
    variables: list[Variable]
    flag: Variable
    calls: Variable
    salt: int
    is_locking: bool
    on_read: Callable[[], None]
    on_taken: Callable[[], None]
    was_read: bool = False
    may_lag: bool = False

    def __post_init__(self) -> None:
        self.table, self.guarded = self.variables[0], [*self.variables, self.flag]
        if other := lag_of(self.table):
            other.on_taken()
        _by_table[id(self.table)] = self
        self.may_lag = not self.backend.guard.is_eager
        self._callback = functools.partial(self.backend.control.uncompiled, self.before_access)
        shared = [self.history.entries, self.history.clock, self.calls]
        self._pass = self.backend.control.in_place(self._catch_up_all, self.guarded, shared)
        self.backend.guard.cover(self.guarded, self._callback)

    def release(self) -> None:
        self.before_access()
        self.backend.guard.uncover(self.guarded)
        del _by_table[id(self.table)]

    @property
    def is_in_step(self) -> bool:
        return self in current_step.get().lags

    def end_step(self) -> None:
        if self.was_read:
            self.on_read()

    # Readers

    def look_up(self, ids: Tensor) -> Tensor:
        steps, coasting = self.backend.steps, self.history.coasting
        if not self.serves(ids):
            return ops.take(self.table, ids, axis=0)

        def caught_up(ids: Tensor, rows: Tensor) -> Tensor:
            return self._read("look_up", Rows(ids, rows))

        with unguarded(self.backend, [self]), precision.keeping_float64([self.table]):
            return steps.look_up(self.table, ids, caught_up if coasting.moves else None)

    def serves(self, ids: Tensor) -> bool:
        """Whether a look-up of these ids gets rows that are caught up, and spares the others."""
        return self.may_lag and self.backend.steps.can_look_up(ids, self.is_in_step)

    def pool(self, rows: Rows) -> Tensor:
        """`Bags.pool`, for ids that it `serves`."""
        backend, steps = self.backend, self.backend.steps
        scope = steps.scope_of_step()

        def read(task: Task, rows: Rows) -> Tensor:  # the backward pass calls it too
            with unguarded(backend, [self]), steps.looking_up(), scope():
                return self._read(task, rows)

        with unguarded(backend, [self]), steps.looking_up():
            steps.note_look_up(self.table)
            return backend.bags.pool(self.table, rows, read, is_stored=False)

    def _read(self, task: Task, rows: Rows) -> Tensor:
        forced = settings.forced_path()
        if not self.history.coasting.moves:
            return dispatch.read_stored(self.backend, self.table, forced, task, rows)
        return dispatch.read(self.backend, self._update(self.formulas.readers[task], rows), forced)

    def before_access(self) -> None:
        if not self.may_lag or self in _unguarded.get():
            return
        self.was_read |= (in_step := self.is_in_step)
        locked = functools.partial(self.backend.control.locked, self.catch_up)
        self.backend.guard.serve(self.table, locked if self.is_locking else self.catch_up, in_step)

    def catch_up(self) -> None:
        """Brings every row up to date, in one pass. It does nothing if none lags."""
        if not self.may_lag:
            return
        backend, storage = self.backend, self.backend.storage

        def if_lagging() -> None:
            lags = storage.read(self.flag) > 0
            backend.control.run_if(lags, self._pass, self.guarded)

        with backend.guard.catching_up(), unguarded(backend, [self]):
            known = storage.host_value(storage.read(self.flag))
            if known is None or known:
                with precision.keeping_float64([self.table]), keras_internals.no_autocast():
                    backend.replicas.on_each(self._pass if known else if_lagging, [self.table])
            self.may_lag = not backend.guard.is_eager

    def _catch_up_all(self) -> None:
        with self.backend.storage.on_device_of(self.table):
            update = self._update(self.formulas.catch_up, Dense(ops.zeros((0,))))
            dispatch.run(self.backend, [update], settings.forced_path())
        self.backend.storage.clear(self.flag)

    # The optimizer's step

    def step(self, gradient: Gradient, entries: Tensor, scalars: Mapping[str, Tensor]) -> Update:
        return Update(
            self.formulas.step, self.variables, gradient, scalars, self.salt, True, entries
        )

    def sweep(self, entries: Tensor, scalars: Mapping[str, Tensor]) -> Update:
        """Catches up the next share of the rows, so that none outlasts its entry in the history."""
        size, period = self.table.shape[0], self.history.coasting.longest_lag
        count = min(size, max(2, -(-size // period)))  # XLA would copy the table for a lone id
        with self.backend.storage.on_device_of(self.table):
            ids = (scalars[NOW] % period * count + ops.arange(count, dtype="int32")) % size
        rows = Rows(ids, entries[:0], distinct=True, inside=True)
        return Update(
            self.formulas.catch_up, self.variables, rows, scalars, self.salt, True, entries
        )

    def move_on(self, now: Tensor, has_coasted: bool) -> None:
        """Follows the history's clock, which has just been set to `now`."""
        storage, stamps = self.backend.storage, self.variables[-1]
        if has_coasted:
            storage.write(self.flag, now)
            self.may_lag = True
        else:  # it is up to date, and must not miss the step that the others have
            with storage.on_device_of(stamps):
                new = ops.maximum(storage.read(stamps), now)
                storage.write(stamps, ops.cast(new, dtype_of(stamps)))

    def _update(self, formula: Formula, gradient: Gradient) -> Update:
        """One that takes no step."""
        sources, storage = {COUNT: self.calls, NOW: self.history.clock}, self.backend.storage
        scalars = {n: ops.cast(storage.read(sources[n]), "int32") for n in formula.scalar_names}
        entries = storage.read(self.history.entries)
        return Update(formula, self.variables, gradient, scalars, self.salt, True, entries)


def lag_of(table: Variable) -> Lag | None:
    return _by_table.get(id(table))


@contextlib.contextmanager
def unguarded(backend: Backend, lags: Sequence[Lag]) -> Iterator[None]:
    """Lets our own code at the variables as they are stored."""
    outer = _unguarded.get()
    own = [lag for lag in lags if lag not in outer]
    token = _unguarded.set(outer.union(own))
    for lag in own:
        backend.guard.cover_tensors(lag.guarded, None)
    try:
        with backend.steps.ours():
            yield
    finally:
        _unguarded.reset(token)
        for lag in own:
            if lag.may_lag:
                backend.guard.cover_tensors(lag.guarded, lag._callback)
