"""Chooses the path for each update, and runs it."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from keras_sparse_opt import causes, kernel, tensor_step
from keras_sparse_opt.backend import Backend, forced_path
from keras_sparse_opt.causes import Cause
from keras_sparse_opt.formula import Update
from keras_sparse_opt.gradients import Dense, Gradient, Rows
from keras_sparse_opt.row_access import RowAccess
from keras_sparse_opt.tensors import SMALL_TABLE, Variable, size_of


class Path(NamedTuple):
    """How an update ran.

    Attributes:
        name: "fused", "native" or "portable".
        reason: Why it isn't "fused".
        copies: Why a large table was copied to write its rows, if it was.
    """

    name: str
    reason: str = ""
    copies: Cause | None = None


def row_access(backend: Backend) -> RowAccess:
    return backend.portable_rows if forced_path() == "portable" else backend.rows


def merged(backend: Backend, gradient: Gradient, variable: Variable) -> Gradient:
    """The gradient with its repeated ids summed."""
    if isinstance(gradient, Dense) or gradient.distinct:
        return gradient
    return row_access(backend).merge(gradient, variable.shape[0])


def run(backend: Backend, updates: Sequence[Update]) -> list[Path]:
    """Runs the updates, and returns the path that each took."""
    forced = forced_path()
    name = "portable" if row_access(backend) is backend.portable_rows else "native"
    paths, fused, steps, others = [], [], [], []
    choices = _kernel_steps(backend, updates, forced if name == "native" else name)
    for update, choice in zip(updates, choices, strict=True):
        if isinstance(choice, str):
            paths.append(Path(name, choice, _copies(backend, update, name)))
            others.append(update)
        else:
            paths.append(Path("fused", "", _copies(backend, update, "fused")))
            fused.append(update)
            steps.append(choice)
    _run_tensors(backend, others, forced)
    if fused:
        kernel.run(backend, fused, steps, lambda: _run_tensors(backend, fused, forced))
    return paths


def _copies(backend: Backend, update: Update, path: str) -> Cause | None:
    if isinstance(update.gradient, Dense) or size_of(update.variables[0]) <= SMALL_TABLE:
        return None
    return causes.PORTABLE if path == "portable" else backend.copy_cause(update, path == "fused")


def _kernel_steps(backend: Backend, updates: Sequence[Update], forced: str) -> list[int | str]:
    """For each update, the kernel's function for it, or why the kernel isn't to run it."""
    if forced in ("native", "portable"):
        return [""] * len(updates)
    sizes = [size_of(update.variables[0]) for update in updates]
    wanted = [
        update.table
        or isinstance(update.gradient, Rows)
        or (size >= backend.dense_kernel_threshold and len(update.variables[0].shape) > 1)
        for update, size in zip(updates, sizes, strict=True)
    ]
    # One call serves all tables, so small ones ride along with a large one.
    largest = max(itertools.compress(sizes, wanted), default=0)
    is_worthwhile = forced == "fused" or largest >= backend.kernel_threshold

    def choose(update: Update) -> int | str:
        if not is_worthwhile:
            return "too small to gain from the CPU kernel"
        return backend.kernel_obstacle(update) or kernel.row_step(update)

    return [choose(update) if wants else "" for update, wants in zip(updates, wanted, strict=True)]


def _run_tensors(backend: Backend, updates: Sequence[Update], forced: str) -> None:
    access = row_access(backend)
    updates = [_summed(backend, update, forced) for update in updates]
    step = functools.partial(tensor_step.step, access)
    if access is backend.portable_rows:
        for update in updates:
            step(update)
    else:
        backend.run_own(updates, step)


def _summed(backend: Backend, update: Update, forced: str) -> Update:
    rows, variable = update.gradient, update.variables[0]
    if isinstance(rows, Dense) or rows.distinct:
        return update
    if forced != "auto" or size_of(variable) > SMALL_TABLE:
        return dataclasses.replace(update, gradient=merged(backend, rows, variable))
    uses = backend.rows.sum_into(ops.ones_like(rows.ids, "float32"), rows.ids, variable.shape[0])
    return dataclasses.replace(
        update, gradient=Dense(backend.rows.densify(rows, variable), uses > 0)
    )
