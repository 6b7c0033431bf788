"""The fused CPU kernel: group repeats, sum, apply the formula and write, in one pass.

`trace` records a formula, `emit` compiles the record into a function that steps one row,
`skeleton` is the loop around that function, and `launch` spreads the loop over threads. numba is
imported at first use.
"""

import importlib
import weakref
from collections.abc import Callable, MutableMapping, Sequence

from keras_sparse_opt.backend import Backend
from keras_sparse_opt.formula import Formula, Update
from keras_sparse_opt.kernel.trace import trace
from keras_sparse_opt.tensors import dtype_of, size_of

# Weak, since a rule may refer to its optimizer, and so to the tables.
_steps: MutableMapping[Formula, dict[tuple[str, ...], int | str]] = weakref.WeakKeyDictionary()


def row_step(update: Update) -> int | str:
    """The address of the function that steps one row, or the reason that there is none."""
    if size_of(update.variables[0]) == 0:
        return "the variable is empty"
    known, dtypes = _steps.setdefault(update.formula, {}), tuple(map(dtype_of, update.variables))
    if dtypes not in known:
        known[dtypes] = _compiled(update.formula, dtypes)
    return known[dtypes]


def run(
    backend: Backend, updates: Sequence[Update], steps: Sequence[int], native: Callable[[], None]
) -> None:
    """Runs the updates, each by its `row_step`, in one call."""
    from keras_sparse_opt.kernel.launch import plan

    backend.run_kernel(*plan(updates, steps), native)


def _compiled(formula: Formula, dtypes: tuple[str, ...]) -> int | str:
    try:
        emit = importlib.import_module("keras_sparse_opt.kernel.emit")
    except (ImportError, OSError) as error:
        return f"numba can't be imported ({error})"
    try:
        return emit.row_step(trace(formula), dtypes).address
    except Exception as error:  # a user's rule may raise anything on symbols
        first_line = str(error).strip().partition("\n")[0][:200]
        return f"numba can't compile the rule ({type(error).__name__}: {first_line})"
