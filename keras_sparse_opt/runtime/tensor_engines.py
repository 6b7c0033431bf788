"""The engines that run a formula with tensor operations. They take every update."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_sparse_opt.core import causes, pooled
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense, Rows
from keras_sparse_opt.core.tensors import SMALL_TABLE, Tensor, as_column, dtype_of, path_of, size_of
from keras_sparse_opt.rules.formula import Context
from keras_sparse_opt.runtime.engine import Engine, Job, Read, Runner, Update, Work
from keras_sparse_opt.runtime.row_access import RowAccess, is_inside


class NativeEngine(Engine):
    """Sums repeats, gathers the rows, evaluates the formula and scatters the results."""

    path = "native"

    def __init__(self, rows: RowAccess) -> None:
        self.rows = rows

    def prepare(self, works: Sequence[Work], forced: str) -> list[Job]:
        return [Job(work) for work in works]

    def runner(self, jobs: Sequence[Job], forced: str) -> Runner:
        if isinstance(jobs[0].work, Read):
            return lambda works: self.read(*works)
        return lambda updates: self.run(updates, forced)

    def run(self, updates: Sequence[Update], forced: str) -> None:
        for update in updates:
            self.step(self._summed(update, forced))

    def step(self, update: Update) -> None:
        step(self.rows, update)

    def read(self, work: Read) -> Tensor:
        return read(self.rows, work)

    def _summed(self, update: Update, forced: str) -> Update:
        rows, variable = update.gradient, update.variables[0]
        if isinstance(rows, Dense) or rows.distinct:
            return update
        if forced != "auto" or size_of(variable) > SMALL_TABLE:
            return dataclasses.replace(update, gradient=self.rows.merge(rows, variable.shape[0]))
        masked = Dense(self.rows.densify(rows, variable), self.rows.named(rows, variable))
        return dataclasses.replace(update, gradient=masked)


class PortableEngine(NativeEngine):
    """The reference engine: the native one's steps in `keras.ops` alone."""

    path = "portable"

    def copy_cause(self, update: Update) -> Cause | None:
        return causes.PORTABLE


def step(access: RowAccess, update: Update) -> None:
    """Reads, evaluates and writes. A row gradient must have been merged."""
    gradient, variables, storage = update.gradient, update.variables, access.storage
    if isinstance(gradient, Rows):
        old = [access.gather(variable, gradient) for variable in variables]
        new = new_values(update, old, gradient.values, gradient.ids)
        if update.formula.deferred:  # XLA would copy the stamps, to write them before a late read
            new[-1] = access.after(new[-1], new[:-1])
        for variable, value in zip(variables, new, strict=True):
            access.scatter(variable, gradient, value)
        return
    old = [storage.read(variable) for variable in variables]
    new = new_values(update, old, gradient.values)
    for variable, before, after in zip(variables, old, new, strict=True):
        if gradient.mask is not None:
            after = ops.where(as_column(gradient.mask, len(variable.shape)), after, before)
        storage.write(variable, after)


def read(access: RowAccess, work: Read) -> Tensor:
    formula, table, rows = work.formula, work.variables[0], work.batch
    if work.kind == "look_up":
        stored = access.gather(table, rows) if rows.inside else rows.values
        return caught_up(access, work, rows.ids, stored)
    if work.kind == "square":
        return ops.sum(ops.square(access.merge(rows, table.shape[0]).values), axis=1)
    assert rows.pooling
    if work.kind == "sum" and not work.variables[1:]:
        return access.pool(access.storage.read(table), rows.ids, rows.pooling, formula.dtype)
    ids = ops.clip(rows.ids, 0, table.shape[0] - 1)
    found = ops.take(access.storage.read(table), ids, axis=0)
    if work.variables[1:]:  # its steps are pending, or it is quantized
        found = caught_up(
            access, work, ids, found if formula.deferred else ops.cast(found, "float32")
        )
    return reduced(access, work, found)


def reduced(access: RowAccess, work: Read, found: Tensor) -> Tensor:
    """Returns the result of a "sum" or a "dot", from the table's row for each id."""
    formula, table, rows = work.formula, work.variables[0], work.batch
    assert rows.pooling
    inside, found = is_inside(rows.ids, table.shape[0]), ops.cast(found, formula.dtype)
    if work.kind == "sum":
        places = ops.where(inside, pooled.positions(rows.ids), -1)
        return access.pool(found, places, rows.pooling, formula.dtype)
    gradients = pooled.expanded(rows.ids, rows.values, rows.pooling._replace(weights=None))
    return ops.where(inside, ops.sum(found * gradients, axis=1), 0.0)


def caught_up(access: RowAccess, work: Read, ids: Tensor, stored: Tensor) -> Tensor:
    """Returns the rows with their pending steps. What was stored for an id outside stays."""
    table, *state = work.variables
    rows = Rows(ops.where(ids < 0, ids + table.shape[0], ids), stored)
    old = [stored, *(access.gather(variable, rows) for variable in state)]
    (new,) = new_values(work, old, None, rows.ids)
    return ops.where(as_column(is_inside(rows.ids, table.shape[0]), len(table.shape)), new, stored)


def new_values(
    work: Work, old: Sequence[Tensor], gradient: Tensor, ids: Tensor | None = None
) -> list[Tensor]:
    """The formula's results, with the shapes and dtypes of `old`."""
    formula, rank = work.formula, len(old[0].shape)
    shape = tuple(work.variables[0].shape)
    values = [
        ops.cast(as_column(value, rank) if array.per_row else value, array.dtype)
        for value, array in zip(old, formula.arrays, strict=True)
    ]

    def row_mean(term: Tensor) -> Tensor:
        return ops.mean(term, tuple(range(1, rank)), keepdims=True) if rank > 1 else term

    def recall(index: Tensor) -> list[Tensor]:
        entries = ops.take(work.history, ops.reshape(index, (-1,)), axis=0)
        return [as_column(numbers, rank) for numbers in ops.unstack(entries, axis=1)]

    def place() -> tuple[Tensor, Tensor, Tensor]:
        row = ops.arange(shape[0], dtype="int32") if ids is None else ops.cast(ids, "int32")
        column = ops.reshape(ops.arange(math.prod(shape[1:]), dtype="int32"), (1, *shape[1:]))
        return work.salt, as_column(row, rank), column

    context = Context(lambda function: function, row_mean, place, recall)
    scalars = {
        name: ops.convert_to_tensor(value) if isinstance(value, np.float32) else value
        for name, value in work.scalars.items()
        if name in formula.scalar_names
    }
    new = formula.evaluate(context, values, gradient, scalars)
    # A rule may keep the old weight as state, and torch is about to overwrite that very tensor.
    new = [
        ops.copy(after) if any(after is v for v in values if v is not source) else after
        for after, source in zip(new, values, strict=False)
    ]
    return [
        _fitted(after, before, array.per_row, work)
        for after, before, array in zip(new, old, formula.arrays, strict=False)
    ]


def _fitted(value: Tensor, like: Tensor, per_row: bool, work: Work) -> Tensor:
    if not ops.is_tensor(value):
        value = ops.convert_to_tensor(value, dtype_of(like))
    if len(value.shape) == 0 and len(like.shape) > 0:
        value = ops.broadcast_to(value, ops.shape(like))
    elif per_row:
        if math.prod(value.shape[1:]) != 1:
            raise ValueError(
                "Per-row state must be computed from per-row values alone. Received: one value "
                f"for each element of '{path_of(work.variables[0])}'. Use the rule's `row_mean`."
            )
        value = ops.reshape(value, ops.shape(like))
    elif tuple(value.shape[1:]) != tuple(like.shape[1:]):
        value = ops.broadcast_to(value, ops.shape(like))
    return ops.cast(value, dtype_of(like))
