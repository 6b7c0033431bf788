"""Training steps in which rows may lag behind, and the look-ups inside them."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import keras
from keras import ops

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.tensors import Tensor, Variable


class Lagging(Protocol):
    """A table whose idle rows may lag behind.

    Attributes:
        variables: The table, then all else that lags with it.
        was_read: In the latest step, something other than a look-up has used one of them.
    """

    variables: list[Variable]
    was_read: bool

    def catch_up(self) -> None: ...

    def end_step(self) -> None: ...


class Host(Protocol):
    """The optimizer that takes the steps."""

    @property
    def variables(self) -> list[Variable]: ...

    def _lags(self) -> Sequence[Lagging]: ...

    def _unguarded(self) -> contextlib.AbstractContextManager[None]: ...


class Step(NamedTuple):
    """The training step that is being run or traced.

    Attributes:
        lags: Those whose look-ups catch up by themselves, and whose update may leave rows behind.
        values: On a stateless backend, the variables' values when the step began.
    """

    lags: Sequence[Lagging] = ()
    values: Sequence[tuple[Variable, Tensor]] = ()


# Puts `wrapper(method, *args, **kwargs)` in the place of the model's method of that name.
Replace: TypeAlias = Callable[[str, Callable[..., Any]], None]

current_step = contextvars.ContextVar("current_step", default=Step())  # noqa: B039


@contextlib.contextmanager
def opened(step: Step) -> Iterator[None]:
    for lag in step.lags:
        lag.was_read = False
    token = current_step.set(step)
    try:
        yield
    finally:
        current_step.reset(token)
    for lag in step.lags:
        lag.end_step()


class Steps:
    """The answers here suit a backend whose variables hold their own values.

    Attributes:
        reuses_traces: A function that it has seen before isn't traced again, so it would go on
            reading the tables of the first trace.
    """

    reuses_traces = False

    def as_step(self, function: Callable[..., Any], host: Host) -> Callable[..., Any]:
        """The function of `Optimizer.training_step`."""

        @functools.wraps(function)
        def step(*args: Any, **kwargs: Any) -> Any:
            with opened(Step(host._lags())):
                return function(*args, **kwargs)

        return step

    def hook_trainer(self, model: keras.Model, host: Host, replace: Replace) -> None:
        """Makes each of the model's own training steps a `Step`."""

        def train_step(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return self.as_step(method, host)(*args, **kwargs)

        replace("train_step", train_step)

    def ours(self) -> contextlib.AbstractContextManager[Any]:
        """The scope of our own work on the variables as they are stored."""
        return contextlib.nullcontext()

    def can_look_up(self, ids: Tensor, in_step: bool) -> bool:
        """Whether a look-up may catch up its own rows. If not, it reads the table as others do."""
        return keras_internals.stateless_scope() is None

    def looking_up(self) -> contextlib.AbstractContextManager[Any]:
        """The scope of a look-up that catches up, within that of `ours`."""
        return contextlib.nullcontext()

    def note_look_up(self, table: Variable) -> None:
        """Comes before such a look-up."""

    def scope_of_step(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        """Gives scopes in which the variables have the values that the running step began with."""
        return contextlib.nullcontext

    def look_up(
        self, table: Variable, ids: Tensor, caught_up: Callable[[Tensor, Tensor], Tensor] | None
    ) -> Tensor:
        """A plain look-up in its gradient and its errors, with other values.

        Args:
            caught_up: Takes a vector of ids and their stored rows, and gives those values. It is
                `None` if the stored ones are right.
        """
        ids = ops.convert_to_tensor(ids, sparse=False)
        rows = ops.take(table, ids, axis=0)
        if caught_up is None:
            return rows
        stored = ops.reshape(ops.stop_gradient(rows), (-1, *table.shape[1:]))
        new = ops.reshape(caught_up(ops.reshape(ids, (-1,)), stored), ops.shape(rows))
        return self.with_values(rows, ops.stop_gradient(new))

    def with_values(self, rows: Tensor, values: Tensor) -> Tensor:
        """`values`, whose gradient goes to `rows`."""
        return values + (rows - ops.stop_gradient(rows))
