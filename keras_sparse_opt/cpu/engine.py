"""The engine that runs updates in the CPU kernel. A framework adds the bridge to its memory."""

import abc
import importlib
import itertools
import math
import weakref
from collections.abc import MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from keras import ops

from keras_sparse_opt.core.causes import Cause, from_error
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import Tensor, dtype_of, size_of
from keras_sparse_opt.program.trace import trace
from keras_sparse_opt.rules.formula import Formula
from keras_sparse_opt.runtime.engine import Engine, Job, Update

if TYPE_CHECKING:
    from keras_sparse_opt.cpu.launch import Launch, Operands

NOT_ON_CPU = Cause("the CPU kernel serves the CPU alone")
_NO_ROWS = Cause("the CPU kernel is for tables and rows")
_TOO_SMALL = Cause("too small to gain from the CPU kernel")
_EMPTY = Cause("the variable is empty")

# Weak, since a rule may refer to its optimizer, and so to the tables.
_row_steps: MutableMapping[Formula, dict[tuple[str, ...], Any]] = weakref.WeakKeyDictionary()


class Result(NamedTuple):
    """What a call that reads gives. A look-up's `stored` rows are like it, and may be reused."""

    shape: tuple[Tensor, ...]
    dtype: str
    stored: Tensor | None = None


class CpuEngine(Engine):
    """Runs all the updates that it takes in one call.

    Attributes:
        smallest_table: The elements from which a table, or a pooled batch, repays the call.
        smallest_matrix: The same for a matrix with a dense gradient.
    """

    path = "fused"
    smallest_table: float = 2**17
    smallest_matrix: float = math.inf

    @abc.abstractmethod
    def out_of_reach(self, update: Update) -> Cause | None:
        """Why the framework can't lend this update's memory to the kernel, if it can't."""

    @abc.abstractmethod
    def call(self, launch: "Launch", operands: "Operands") -> None:
        """Calls `launch` on the operands' memory."""

    @abc.abstractmethod
    def fill(self, launch: "Launch", operands: "Operands", result: Result) -> Tensor:
        """The same for a call that writes no variable, but a new tensor."""

    def prepare(self, updates: Sequence[Update], forced: str) -> list[Job | Cause]:
        sizes = [size_of(update.variables[0]) for update in updates]
        wanted = [
            update.table
            or isinstance(update.gradient, Rows)
            or (size >= self.smallest_matrix and len(update.variables[0].shape) > 1)
            for update, size in zip(updates, sizes, strict=True)
        ]
        # One call serves all tables, so small ones ride along with a large one.
        largest = max(map(_extent, itertools.compress(updates, wanted)), default=0)
        is_worthwhile = forced == self.path or largest >= self.smallest_table

        def answer(update: Update) -> Job | Cause:
            return (self.out_of_reach(update) or job_for(update)) if is_worthwhile else _TOO_SMALL

        return [answer(u) if wants else _NO_ROWS for u, wants in zip(updates, wanted, strict=True)]

    def run(self, jobs: Sequence[Job], forced: str) -> None:
        from keras_sparse_opt.cpu.launch import plan

        self.call(*plan(jobs))

    def read(self, job: Job) -> Tensor:
        from keras_sparse_opt.cpu.launch import plan

        return self.fill(*plan([job]), _result_of(job.update))


def _extent(update: Update) -> int:
    """The elements that a call is weighed against: the table's, or a row's for each pooled id."""
    table, rows, formula = update.variables[0], update.gradient, update.formula
    if not (isinstance(rows, Rows) and rows.pooling):
        return size_of(table)
    count = 0 if rows.pooling.is_single else rows.ids.shape[0]
    expanded = (count if isinstance(count, int) else table.shape[0]) * table.shape[1]
    # Merely to read a few rows as they are stored, the framework's own ops are quicker.
    return expanded if formula.reads and not formula.coasting else max(expanded, size_of(table))


def _result_of(update: Update) -> Result:
    formula, table, rows = update.formula, update.variables[0], update.gradient
    assert isinstance(rows, Rows)
    count = ops.shape(rows.ids)[0]
    if rows.pooling is None:
        return Result((count, *table.shape[1:]), dtype_of(table), rows.values)
    is_sum = formula.task == "sum"
    return Result((rows.pooling.size, *table.shape[1:]) if is_sum else (count,), formula.dtype)


def job_for(update: Update) -> Job | Cause:
    """The job holds the compiled function that steps or reads one row."""
    if size_of(update.variables[0]) == 0:
        return _EMPTY
    known = _row_steps.setdefault(update.formula, {})
    if (dtypes := tuple(map(dtype_of, update.variables))) not in known:
        known[dtypes] = _compiled(update.formula, dtypes)
    return known[dtypes] if isinstance(known[dtypes], Cause) else Job(update, known[dtypes])


def _compiled(formula: Formula, dtypes: tuple[str, ...]) -> Any:
    try:
        emit = importlib.import_module("keras_sparse_opt.cpu.emit")
    except (ImportError, OSError) as error:
        return Cause(f"numba can't be imported ({error})")
    try:
        if formula.task == "square" or (formula.reads and dtypes == (formula.dtype,)):
            return None  # the skeleton needs no help
        result = formula.dtype if formula.task in ("sum", "dot") else None
        return emit.row_step(trace(formula), dtypes, result)
    except Exception as error:  # a user's rule may raise anything on symbols
        return from_error("numba can't compile the rule", error)
