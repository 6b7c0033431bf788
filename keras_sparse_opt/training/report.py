"""Tells the user what each variable's step costs: `summary()` and the warning."""

import io
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.tensors import Variable, is_large, path_of
from keras_sparse_opt.training.plans import Plan

_NOT_ROWS = "its gradient is not from rows"


class DenseGradientWarning(UserWarning):
    """Each step passes over the whole of a large table. The result is right, but slow."""


def warn_if_dense(plan: Plan) -> None:
    if (
        not plan.warned
        and plan.dense_cause
        and _is_worth_a_warning(plan.variable, plan.dense_cause)
    ):
        plan.warned = True
        warn(plan.variable, plan.dense_cause)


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


class VariableSummary(NamedTuple):
    """One line of `summary()`. `update` and `path` are `None` before the first step."""

    name: str
    update: str | None  # "rows" or "dense"
    path: str | None  # "fused", "native" or "portable"; "stock" for another library's optimizer
    state_bytes: int
    reason: str


class Summary(list[VariableSummary]):
    def _ipython_display_(self) -> None:
        """It has been printed already."""


def summarise(plan: Plan, option: Cause | None, has_passed: bool) -> VariableSummary:
    """`option` passes over the table in some steps. `has_passed` says if the latest was one."""
    name = path_of(plan.variable)
    if plan.path is None:
        return VariableSummary(name, None, None, plan.state_bytes, "no step has run yet")
    cause = plan.dense_cause or plan.path.copies
    on_rows = plan.had_rows and not cause and not has_passed
    reason = cause or (option or plan.path.declined or "" if plan.had_rows else _NOT_ROWS)
    update = "rows" if on_rows else "dense"
    return VariableSummary(name, update, plan.path.name, plan.state_bytes, str(reason))


def show(
    title: str, lines: Iterable[VariableSummary], print_fn: Callable[[str], object] | None
) -> Summary:
    summary = Summary(lines)
    table = Table(title=Text(title), title_justify="left", box=box.SQUARE)
    for heading in ("Variable", "Update", "Path", "State bytes", "Why"):
        table.add_column(
            heading, justify="right" if "bytes" in heading else "left", overflow="fold"
        )
    for name, update, path, state_bytes, reason in summary:
        table.add_row(*map(Text, (name, update or "-", path or "-", f"{state_bytes:,}", reason)))
    text = io.StringIO()
    Console(file=text, width=110, color_system=None, force_jupyter=False).print(table)
    (print_fn or print)("\n".join(line.rstrip() for line in text.getvalue().splitlines()))
    return summary
