"""Chooses the path for each update, and runs it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from keras_sparse_opt import kernel, tensor_step
from keras_sparse_opt.backend import Backend, forced_path
from keras_sparse_opt.formula import Update
from keras_sparse_opt.gradients import Dense, Gradient, Rows
from keras_sparse_opt.row_access import RowAccess
from keras_sparse_opt.tensors import Variable, size_of

# Up to this many elements, one masked pass over a table is cheaper than merging ids.
_SMALL_TABLE = 2**16


class Path(NamedTuple):
    """`name` is "fused", "native" or "portable"; `reason` says why it isn't "fused"."""

    name: str
    reason: str = ""


def row_access(backend: Backend) -> RowAccess:
    return backend.portable_rows if forced_path() == "portable" else backend.rows


def merged(backend: Backend, gradient: Gradient, variable: Variable) -> Gradient:
    """The gradient with its repeated ids summed."""
    if isinstance(gradient, Dense) or gradient.distinct:
        return gradient
    return row_access(backend).merge(gradient, variable.shape[0])


def run(backend: Backend, updates: Sequence[Update]) -> list[Path]:
    """Runs the updates, and returns the path that each took."""
    paths = _choose(backend, updates)
    fused = [u for u, path in zip(updates, paths, strict=True) if path.name == "fused"]
    others = [u for u, path in zip(updates, paths, strict=True) if path.name != "fused"]
    _run_tensors(backend, others)
    if fused:
        kernel.run(backend, fused, lambda: _run_tensors(backend, fused))
    return paths


def _choose(backend: Backend, updates: Sequence[Update]) -> list[Path]:
    forced = forced_path()
    if forced in ("native", "portable"):
        return [Path(forced)] * len(updates)
    if backend.rows is backend.portable_rows:
        return [Path("portable")] * len(updates)
    wanted = [update.table or isinstance(update.gradient, Rows) for update in updates]
    # One call serves all tables, so small ones ride along with a large one.
    worthwhile = forced == "fused" or any(
        wants and size_of(update.variables[0]) >= backend.kernel_threshold
        for wants, update in zip(wanted, updates, strict=True)
    )
    paths = []
    for wants, update in zip(wanted, updates, strict=True):
        if not wants:
            paths.append(Path("native"))
        elif not worthwhile:
            paths.append(Path("native", "too small to gain from the CPU kernel"))
        elif obstacle := backend.kernel_obstacle(update) or kernel.obstacle(update):
            paths.append(Path("native", obstacle))
        else:
            paths.append(Path("fused"))
    return paths


def _run_tensors(backend: Backend, updates: Sequence[Update]) -> None:
    access = row_access(backend)
    updates = [dataclasses.replace(u, gradient=_summed(backend, u)) for u in updates]
    step = functools.partial(tensor_step.step, access)
    if access is backend.portable_rows:
        for update in updates:
            step(update)
    else:
        backend.run_own(updates, step)


def _summed(backend: Backend, update: Update) -> Gradient:
    gradient, variable = update.gradient, update.variables[0]
    is_small = forced_path() == "auto" and size_of(variable) <= _SMALL_TABLE
    if isinstance(gradient, Rows) and not gradient.distinct and is_small:
        ones = ops.ones_like(gradient.ids, "float32")
        uses = backend.rows.sum_into(ones, gradient.ids, variable.shape[0])
        return Dense(backend.rows.densify(gradient, variable), uses > 0)
    return merged(backend, gradient, variable)
