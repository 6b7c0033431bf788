"""Training steps that may defer their idle rows, and the look-ups inside them."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
from keras import ops

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.guard import Deferred
from keras_sparse_opt.runtime.patches import Patches


class Host(NamedTuple):
    """The optimizer that takes the steps, and a function that lists its deferred tables."""

    optimizer: keras.optimizers.Optimizer
    tables: Callable[[], Sequence[Deferred]]

    def check_values(self, weights: Sequence[Any], state: Sequence[Any]) -> None:
        counts = (
            len(keras_internals.trained_variables(self.optimizer)),
            len(self.optimizer.variables),
        )
        if (len(weights), len(state)) != counts:
            raise ValueError(
                f"Expected the values of {counts[0]} trainable variables and of the optimizer's "
                f"{counts[1]}. Received: {len(weights)} and {len(state)} values. Read them after "
                "`kso.attach` and `optimizer.build`."
            )


class Step(NamedTuple):
    """The step that is being run or traced.

    Attributes:
        tables: Those whose look-ups catch up by themselves, and whose update may be deferred.
        values: On a stateless backend, the variables' values when the step began.
        trains: It is no step of `predict` or `evaluate`.
    """

    tables: Sequence[Deferred] = ()
    values: Sequence[tuple[Variable, Tensor]] = ()
    trains: bool = True


current_step = contextvars.ContextVar("current_step", default=Step(trains=False))  # noqa: B039
Tables: TypeAlias = Callable[[], Sequence[Deferred]]
ReadRows: TypeAlias = Callable[[Tensor, Tensor], Tensor]
# Takes ids and needs no scope. It gives `None` for any that it wasn't prepared for.
ShortCut: TypeAlias = Callable[[Any], Tensor | None]


@contextlib.contextmanager
def opened(step: Step) -> Iterator[None]:
    for table in step.tables:
        table.was_read = False
    token = current_step.set(step)
    try:
        yield
    finally:
        current_step.reset(token)
    for table in step.tables if step.trains else ():
        table.end_step()


class Steps:
    """Marks training steps. These defaults suit a backend whose variables hold their values.

    Attributes:
        smallest_table: The elements from which deferring is quicker than a pass.
    """

    smallest_table = 0

    def as_step(self, function: Callable[..., Any], host: Host) -> Callable[..., Any]:
        """The function of `Optimizer.training_step`."""

        @functools.wraps(function)
        def step(*args: Any, **kwargs: Any) -> Any:
            with opened(Step(host.tables())):
                return function(*args, **kwargs)

        return step

    def caught_up(
        self, host: Host, weights: Sequence[Any], state: Sequence[Any]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The values of `Optimizer.stateless_catch_up`."""
        return list(weights), list(state)

    def carries(self, table: Deferred) -> bool:
        """Whether `optimizer.variables` must now list its bookkeeping, to get it through a step."""
        return False

    def patch_trainer(self, model: keras.Model, host: Host, patches: Patches) -> None:
        """Makes each of the model's own training steps a `Step`."""

        def train_step(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return self.as_step(method, host)(*args, **kwargs)

        patches.wrap(model, "train_step", train_step)

    def patch_inference(self, model: keras.Model, tables: Tables, patches: Patches) -> None:
        """Makes `predict` and `evaluate` catch up only the rows that they look up.

        An eager look-up does so by itself.
        """

    def can_look_up(self, operands: Sequence[Tensor], in_step: bool, is_pending: bool) -> bool:
        """Whether a look-up should catch up its own rows. If not, it reads as others do."""
        return (in_step or is_pending) and keras_internals.stateless_scope() is None

    def looking_up(self, table: Deferred) -> contextlib.AbstractContextManager[Any]:
        """The scope of a look-up that catches up, within that of `Guard.stored`."""
        return contextlib.nullcontext()

    def note_look_up(self, table: Variable) -> None:
        """Comes before such a look-up."""

    def scope_of_step(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        """Gives scopes in which the variables have the values that the running step began with."""
        return contextlib.nullcontext

    def stored_rows(self, table: Variable, ids: Tensor) -> Tensor | None:
        """Looks up an attached table that defers no step by a short cut, if there is one."""
        return None

    def short_cut(self, table: Deferred, ids: Tensor, read: ReadRows | None) -> ShortCut | None:
        """Prepares a `look_up` for ids like these, which lasts while the table's steps are pending.

        Args:
            read: Takes a vector of ids that are all in the table, and memory to spare, and gives
                their rows. The ids must keep their type. It is `None` if the stored rows are right.
        """
        return None

    def look_up(self, table: Variable, ids: Tensor, caught_up: ReadRows | None) -> Tensor:
        """A plain look-up in its gradient and its errors, with other values.

        Args:
            caught_up: Takes a vector of ids and their stored rows, and gives those values. It is
                `None` if the stored ones are right.
        """
        ids = ops.convert_to_tensor(ids, sparse=False)
        rows = ops.take(self.matrix_of(table), ids, axis=0)
        if caught_up is None:
            return rows
        stored = ops.reshape(ops.stop_gradient(rows), (-1, *table.shape[1:]))
        new = ops.reshape(caught_up(ops.reshape(ids, (-1,)), stored), ops.shape(rows))
        return self.with_values(rows, ops.stop_gradient(new))

    def matrix_of(self, table: Variable) -> Tensor:
        return table.value

    def with_values(self, rows: Tensor, values: Tensor) -> Tensor:
        """`values`, whose gradient goes to `rows`."""
        return values + (rows - ops.stop_gradient(rows))
