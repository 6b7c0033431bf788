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

from keras_sparse_opt.core import causes
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.tensors import Variable, is_large, path_of
from keras_sparse_opt.deferred import DeferredTable
from keras_sparse_opt.runtime.dispatch import Path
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
        """It has been printed already."""


@dataclasses.dataclass
class Cost:
    """What one variable's latest step, or the latest trace of one, did.

    Attributes:
        cause: Why it was not O(batch), if it wasn't and the variable has rows.
        had_rows: Its gradient came as rows.
        facts: What the cause was worked out from.
    """

    path: Path | None = None
    cause: Cause | None = None
    had_rows: bool = False
    facts: tuple[object, ...] | None = None


class Report:
    """Collects the costs of one optimizer's variables, and warns once of each."""

    def __init__(self) -> None:
        self.costs: dict[TableState, Cost] = collections.defaultdict(Cost)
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

    def line(
        self, state: TableState, table: DeferredTable | None, option: Cause | None, has_passed: bool
    ) -> VariableSummary:
        """`option` passes over the table in some steps. `has_passed` says if the latest was one."""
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
