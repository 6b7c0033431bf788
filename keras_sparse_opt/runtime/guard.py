"""Learns of each access to a table whose steps are deferred, or that one could go unseen."""

import contextlib
import contextvars
import threading
from collections.abc import Iterable
from typing import Any, Protocol

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.causes import READ_IN_STEP, Cause, not_deferrable
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.interface import Traces
from keras_sparse_opt.runtime.patches import Patches


class Deferred(Protocol):
    """The members of a `deferred.DeferredTable` that a backend needs. They are described there."""

    variable: Variable
    guarded: list[Variable]
    flag: Variable
    clock: Variable
    lock: threading.RLock
    traces: Traces
    is_pending: bool
    defers: bool
    was_read: bool
    exposure: Cause | None

    @property
    def is_in_step(self) -> bool: ...

    @property
    def read_with(self) -> list[Variable]: ...

    def before_access(self) -> None: ...

    def catch_up(self) -> None: ...

    def trace_catch_up(self) -> None: ...

    def fresh_bookkeeping(self) -> list[tuple[Variable, Tensor]]: ...

    def running_step(self) -> contextlib.AbstractContextManager[None]: ...

    def set_exposure(self, cause: Cause | None) -> None: ...

    def end_step(self) -> None: ...


_stored = contextvars.ContextVar[frozenset[Deferred]]("stored", default=frozenset())


def is_stored(table: Deferred) -> bool:
    """Whether the running code is ours, and sees the table as it is stored."""
    return table in _stored.get()


class _Seeing:
    """Sets the tables that are seen as stored, around a backend's own scope.

    An eager look-up opens one, and a generator would be slower.
    """

    def __init__(self, tables: frozenset[Deferred], scope: Any) -> None:
        self.tables, self.scope = tables, scope

    def __enter__(self) -> None:
        self.scope.__enter__()
        self.token = _stored.set(self.tables)

    def __exit__(self, *error: object) -> None:
        _stored.reset(self.token)
        self.scope.__exit__(*error)


class Guard:
    """Watches variables, and says what it can't see.

    Attributes:
        blindness: Why no table can be watched at all, if none can. No table then defers.
    """

    blindness: Cause | None = not_deferrable("this backend doesn't tell of a read")

    def watch(self, variable: Variable, table: Deferred | None, patches: Patches) -> None:
        """Makes any access to the variable call `table.before_access` first.

        `table` is `None` for a variable that may come to defer its steps later.
        """

    def watch_pending(self, table: Deferred, patches: Patches) -> None:
        """Watches a table by patches that last only as long as any step is pending."""

    def exposure(self, table: Deferred) -> Cause | None:
        """Returns the cause, if anything could read the table without our being told."""
        return None

    def obstacle(self, table: Deferred) -> Cause | None:
        """Why the update that is being run or traced can't defer. If it can, it then does."""
        return None if keras_internals.stateless_scope() is None else READ_IN_STEP

    def make_current(self, table: Deferred) -> None:
        """Sees to it that no step is pending when the code that is being run or traced runs."""
        table.catch_up()

    def catching_up(self, table: Deferred) -> contextlib.AbstractContextManager[Any]:
        """The scope in which a table is caught up at once, whatever the caller is doing."""
        return keras_internals.outside_stateless_scope()

    def stored(self, tables: Iterable[Deferred]) -> contextlib.AbstractContextManager[None]:
        """Lets our own code, in this thread, at the tables as they are stored."""
        stored = _stored.get().union(tables)
        return _Seeing(stored, self._unwatched()) if stored else contextlib.nullcontext()

    def foreign(self) -> contextlib.AbstractContextManager[None]:
        """Leaves `stored`, to call a function of the user's: a constraint or a schedule."""
        if not _stored.get():
            return contextlib.nullcontext()
        return _Seeing(frozenset(), self._watched_again())

    def _unwatched(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def _watched_again(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()
