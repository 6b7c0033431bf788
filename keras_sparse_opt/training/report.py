"""Tells the user what each variable's step costs: `summary()` and the warning."""

import collections
import dataclasses
import io
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from keras_sparse_opt.core import causes, keras_internals
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.per_table import is_table
from keras_sparse_opt.core.tensors import SMALL_TABLE, Variable, is_large, path_of, size_of
from keras_sparse_opt.deferred.steps import DeferredSteps
from keras_sparse_opt.runtime.dispatch import Path
from keras_sparse_opt.state.moving import bytes_of
from keras_sparse_opt.state.rows import RowArrays
from keras_sparse_opt.state.table import TableState

_NOT_ROWS = "its gradient is not from rows"


class DenseGradientWarning(UserWarning):
    """Each step passes over the whole of a large table. The result is right, but slow."""


class VariableSummary(NamedTuple):
    """One line of `summary()`. `update` and `path` are `None` before the first step."""

    name: str
    update: str | None  # "rows" or "dense"
    path: str | None  # "fused", "native" or "portable"; "stock" for another library's optimizer
    state_bytes: int
    reason: str
    idle_rows: str | None = None  # "lazy", "deferred" or "stepped", for a variable that has rows


class Summary(list[VariableSummary]):
    def _ipython_display_(self) -> None:
        """Shows nothing, as the summary has been printed already."""


@dataclasses.dataclass
class Cost:
    """The cost of one variable's latest step, or of the latest trace of one.

    Attributes:
        cause: Why it was not O(batch), if it wasn't and the variable has rows.
        had_rows: Its gradient came as rows.
    """

    path: Path | None = None
    cause: Cause | None = None
    had_rows: bool = False


class Report:
    """Collects the costs of one optimizer's variables, and warns once of each.

    Attributes:
        is_resumed: The state was loaded, so a variable that is no table was none in that run too.
    """

    def __init__(self) -> None:
        self.costs: dict[TableState, Cost] = collections.defaultdict(Cost)
        self.is_resumed = False
        self._warned: set[TableState | Cause] = set()

    def note_paths(self, states: Iterable[TableState], paths: Iterable[Path]) -> None:
        for state, path in zip(states, paths, strict=True):
            self.costs[state].path = path

    def note_pass(self, state: TableState, cause: Cause) -> None:
        """Adds a cause that came to light outside the update. That of an exposure may pass."""
        if cause is causes.READ_IN_STEP:
            cause = self.costs[state].cause = self.costs[state].cause or cause
        self.warn_once(state, cause)

    def warn_once(self, state: TableState, cause: Cause) -> None:
        key = cause if cause is causes.NOT_ATTACHED else state  # one line mends that for all tables
        if key not in self._warned and _is_worth_a_warning(state.variable, cause):
            self._warned.add(key)
            warn(state.variable, cause)

    def line(self, deferred: DeferredSteps, state: TableState) -> VariableSummary:
        table, (option, has_passed) = deferred.tables.get(state), _passing_option(deferred, state)
        name, cost, exposure = path_of(state.variable), self.costs[state], table and table.exposure
        idle_rows = None
        if state.moves_idle_rows and (state.plan.is_table or cost.had_rows):
            defers = table and (cost.path is None or table.defers) and not exposure
            idle_rows = (
                "deferred" if defers and cost.cause is not causes.READ_IN_STEP else "stepped"
            )
        elif state.plan.is_table or cost.had_rows:
            idle_rows = "deferred" if state.plan.formula.has_last_step else "lazy"
        if cost.path is None:
            return VariableSummary(name, None, None, state.nbytes, "no step has run yet", idle_rows)
        cause = cost.cause or exposure or cost.path.copies
        is_cheap = cause is causes.SMALL or (cost.had_rows and cause is None)
        update = "rows" if is_cheap and not has_passed else "dense"
        reason = cause or (option or cost.path.declined or "" if cost.had_rows else _NOT_ROWS)
        return VariableSummary(name, update, cost.path.name, state.nbytes, str(reason), idle_rows)


def _passing_option(deferred: DeferredSteps, state: TableState) -> tuple[Cause | None, bool]:
    """The option that passes over the table in some steps, and whether it did in the latest."""
    optimizer = state.optimizer
    if deferred.obstacles[state] is causes.SMALL and optimizer.use_ema:
        return causes.SMALL, False
    if optimizer.use_ema and not deferred.defers(state):
        return causes.AVERAGING, True
    cause, period = causes.OVERWRITING, optimizer.use_ema and optimizer.ema_overwrite_frequency
    if not (period or state.plan.is_table) and size_of(state.variable) > SMALL_TABLE:
        cause, period = causes.ACCUMULATION, optimizer.gradient_accumulation_steps
    if not period:
        return None, False
    step = keras_internals.step_variable(optimizer)
    count = int(step.numpy()) if state.backend.storage.is_current(step) else period
    return cause, count > 0 and count % period == 0


def stock_line(state: RowArrays) -> VariableSummary:
    """Returns the line of a variable that one of Keras's own optimizers updates."""
    variable, size = state.variable, sum(map(bytes_of, state.arrays.values()))
    reason = f"Keras's {type(state.optimizer).__name__} updates it"
    idle_rows = "stepped" if is_table(variable, None) else None
    return VariableSummary(path_of(variable), "dense", "stock", size, reason, idle_rows)


def warn(variable: Variable, cause: Cause) -> None:
    if _is_worth_a_warning(variable, cause):
        warnings.warn(
            f"Each step passes over all {variable.shape[0]:,} rows of '{path_of(variable)}', "
            f"because {cause}.",
            DenseGradientWarning,
            stacklevel=3,
        )


def _is_worth_a_warning(variable: Variable, cause: Cause) -> bool:
    return cause.warns == "all" or (cause.warns == "large" and is_large(variable))


def show(
    title: str, lines: Iterable[VariableSummary], print_fn: Callable[[str], object] | None
) -> Summary:
    summary = Summary(lines)
    table = Table(title=Text(title), title_justify="left", box=box.SQUARE)
    for heading in ("Variable", "Update", "Path", "Idle rows", "State bytes", "Why"):
        table.add_column(
            heading, justify="right" if "bytes" in heading else "left", overflow="fold"
        )
    for name, update, path, state_bytes, reason, idle_rows in summary:
        cells = name, update or "-", path or "-", idle_rows or "-", f"{state_bytes:,}", reason
        table.add_row(*map(Text, cells))
    text = io.StringIO()
    Console(file=text, width=120, color_system=None, force_jupyter=False).print(table)
    (print_fn or print)("\n".join(line.rstrip() for line in text.getvalue().splitlines()))
    return summary
