"""Watches a table's Keras variables. JAX's arrays never change, so none that was taken goes stale.

A step works on values that have left their variables. `steps` searches it for their readers.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax

from keras_sparse_opt.core import causes, keras_internals
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.guard import Deferred, Guard, is_stored
from keras_sparse_opt.runtime.patches import CopiedPlain, Patches

OURS = "keras_sparse_opt"  # the name scope of our own work on the tables as they are stored

# The tables whose bookkeeping is among the values of the step that is being traced.
carried = contextvars.ContextVar[frozenset[Deferred]]("carried", default=frozenset())

_TABLE = "_keras_sparse_opt_table"
_is_foreign = contextvars.ContextVar("is_foreign", default=False)
_UNDER_NNX = causes.not_deferrable("with NNX enabled, flax reads a variable without telling Keras")


class JaxGuard(Guard):
    blindness = _UNDER_NNX if keras_internals.is_nnx_enabled() else None

    def watch(self, variable: Variable, table: Deferred | None, patches: Patches) -> None:
        if table:
            patches.set(variable, _TABLE, table)
            patches.extend(variable, _Watched)

    def obstacle(self, table: Deferred) -> Cause | None:
        return None if _is_in_scope(table.flag) else causes.READ_IN_STEP

    def make_current(self, table: Deferred) -> None:
        if table not in carried.get():
            table.catch_up()
        elif table.is_in_step and is_stored(table) and _is_in_scope(table.flag):
            table.trace_catch_up()
        else:  # the step is traced again, and then begins by catching up
            table.was_read = True

    def _unwatched(self) -> contextlib.AbstractContextManager[Any]:
        return jax.named_scope(OURS)

    @contextlib.contextmanager
    def _watched_again(self) -> Iterator[None]:
        token = _is_foreign.set(True)
        try:
            yield
        finally:
            _is_foreign.reset(token)


def _is_in_scope(variable: Variable) -> bool:
    scope = keras_internals.stateless_scope()
    return scope is not None and scope.get_current_value(variable) is not None


@contextlib.contextmanager
def accessing(variable: Variable) -> Iterator[None]:
    """The scope of a use of the variable, in which no step is pending and none is taken."""
    table = vars(variable).get(_TABLE)
    if table is None or (_is_in_scope(variable) and not _is_foreign.get()):
        yield
        return
    with table.lock:
        table.before_access()
        yield


class _Watched(CopiedPlain):
    @property
    def value(self) -> Tensor:
        with accessing(self):
            return super().value  # type: ignore[misc]

    def assign(self, value: Any) -> Tensor:
        with accessing(self):
            return super().assign(value)  # type: ignore[misc]

    def __repr__(self) -> str:
        with accessing(self):
            return super().__repr__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        with accessing(self):
            return super().__reduce_ex__(protocol)
