"""The engine that runs updates in the CPU kernel. A framework adds the bridge to its memory."""

import abc
import importlib
import itertools
import math
import weakref
from collections.abc import MutableMapping, Sequence
from typing import Any

from keras import ops

from keras_sparse_opt.core.causes import Cause, from_error
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of, size_of
from keras_sparse_opt.cpu.call import Call, Operands, Result
from keras_sparse_opt.program.trace import trace
from keras_sparse_opt.rules.formula import AnyFormula
from keras_sparse_opt.runtime.engine import Engine, Job, Read, Runner, Update, Work

NOT_ON_CPU = Cause("the CPU kernel serves the CPU alone")
_NO_ROWS = Cause("the CPU kernel is for tables and rows")
_TOO_SMALL = Cause("too small to gain from the CPU kernel")
_EMPTY = Cause("the variable is empty")
_SINGLE_SHARE = 4
_SMALLEST_UNROLLED = 2**20  # elements

# Weak, since a rule may refer to its optimizer, and so to the tables.
_row_steps: MutableMapping[AnyFormula, dict[Any, Any]] = weakref.WeakKeyDictionary()


class CpuEngine(Engine):
    """Runs all the updates that it takes in one call.

    Attributes:
        smallest_table: The elements from which a table, or a pooled batch, repays the call.
        smallest_pass: The same for a table whose elements all step.
        smallest_look_up: Those of a look-up's rows, from which the kernel catches them up.
        smallest_step: Those of all its variables from which a step runs whole in the kernel.
    """

    path, takes_turns = "fused", True
    smallest_table: float = 2**17
    smallest_pass: float = 0
    smallest_look_up: float = 0
    smallest_step: float = math.inf

    @abc.abstractmethod
    def out_of_reach(
        self, variables: Sequence[Variable], given: Tensor | None, writes: bool
    ) -> Cause | None:
        """Why the framework can't lend this memory to a kernel, if it can't."""

    @abc.abstractmethod
    def call(
        self, launch: Call, operands: Operands, results: Sequence[Result], writes: bool
    ) -> Sequence[Tensor]:
        """Calls a kernel that may write the variables, and returns its results."""

    def prepare(self, works: Sequence[Work], forced: str) -> list[Job | Cause]:
        is_whole = sum(_extent(w) for w in works if isinstance(w, Update)) >= self.smallest_step
        wanted = [is_whole or _has_rows(work) for work in works]
        # One call serves all tables, so small ones ride along with a large one.
        largest = max(map(self._gain, itertools.compress(works, wanted)), default=0)
        is_worthwhile = is_whole or forced == self.path or largest >= self.smallest_table

        def answer(work: Work) -> Job | Cause:
            if not is_worthwhile:
                return _TOO_SMALL
            given, writes = work.batch.values, isinstance(work, Update)
            return self.out_of_reach(work.variables, given, writes) or job_for(work)

        return [answer(w) if wants else _NO_ROWS for w, wants in zip(works, wanted, strict=True)]

    def _gain(self, work: Work) -> int:
        if self.smallest_look_up and isinstance(work, Read) and work.kind == "look_up":
            return _extent(work) * (size_of(work.batch.values) >= self.smallest_look_up)
        is_pass = isinstance(work, Update) and work.is_by_element
        return 0 if is_pass and _extent(work) < self.smallest_pass else _extent(work)

    def runner(self, jobs: Sequence[Job], forced: str) -> Runner:
        from keras_sparse_opt.cpu.launch import Plan

        plan = Plan(jobs)
        if isinstance(jobs[0].work, Read):
            return lambda works: self.call(*plan.bind(works), [result_of(works[0])], False)[0]
        return lambda works: self.call(*plan.bind(works), [], True)


def _has_rows(work: Work) -> bool:
    return isinstance(work, Read) or work.table or isinstance(work.gradient, Rows)


def _extent(work: Work) -> int:
    """The elements that a call is weighed against: the table's, or a row's for each pooled id."""
    table, rows = work.variables[0], work.batch
    if not (isinstance(rows, Rows) and rows.pooling):
        return size_of(table)
    count = rows.ids.shape[0]
    if rows.pooling.is_single:  # the framework's own gather is as quick, up to some size
        count = count // _SINGLE_SHARE if isinstance(count, int) else 0
    expanded = (count if isinstance(count, int) else table.shape[0]) * table.shape[1]
    # Merely to read a few rows as they are stored, the framework's own ops are quicker.
    is_plain_read = isinstance(work, Read) and not work.formula.deferred
    return expanded if is_plain_read else max(expanded, size_of(table))


def result_of(work: Read) -> Result:
    table, rows = work.variables[0], work.batch
    count = rows.ids.shape[0]
    count = count if isinstance(count, int) else ops.shape(rows.ids)[0]
    if rows.pooling is None:
        return Result((count, *table.shape[1:]), dtype_of(table), rows.values)
    shape = (rows.pooling.size, *table.shape[1:]) if work.kind == "sum" else (count,)
    return Result(shape, work.formula.dtype)


def job_for(work: Work) -> Job | Cause:
    """The job holds the compiled function that steps or reads one row."""
    if size_of(work.variables[0]) == 0:
        return _EMPTY
    known = _row_steps.setdefault(work.formula, {})
    read = work.kind if isinstance(work, Read) else None
    key = tuple(map(dtype_of, work.variables)), read, _fixed_width(work)
    if key not in known:
        known[key] = _compiled(work.formula, *key)
    return known[key] if isinstance(known[key], Cause) else Job(work, known[key])


def _fixed_width(work: Work) -> int | None:
    """A large table's rows get a step for their width. All others share one, to compile less."""
    table = work.variables[0]
    is_fixed = isinstance(work.batch, Rows) and size_of(table) >= _SMALLEST_UNROLLED
    return math.prod(table.shape[1:]) if is_fixed else None


def _compiled(
    formula: AnyFormula, dtypes: tuple[str, ...], read: str | None, width: int | None
) -> Any:
    try:
        emit = importlib.import_module("keras_sparse_opt.cpu.emit")
    except (ImportError, OSError) as error:
        return Cause(f"numba can't be imported ({error})")
    try:
        is_coded = (read, dtypes) == ("sum", ("int8", "float32"))
        if read == "square" or (read and dtypes == (formula.dtype,)) or is_coded:
            return None  # the skeleton needs no help
        result = formula.dtype if read in ("sum", "dot") else None
        return emit.row_step(trace(formula), dtypes, result, width)
    except Exception as error:  # a user's rule may raise anything on symbols
        return from_error("numba can't compile the rule", error)
