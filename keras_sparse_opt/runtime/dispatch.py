"""Offers each update to the backend's engines in turn, and runs it on the first that takes it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import SMALL_TABLE, Tensor, Variable, compute_dtype, size_of
from keras_sparse_opt.rules.formula import stored_weight
from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt.runtime.engine import Engine, Job, Read, ReadKind, Update, Work

# For a forced path, the faster ones that get no offer.
_PASSED_OVER = {"native": ("fused",), "portable": ("fused", "native")}


class Path(NamedTuple):
    """How an update ran.

    Attributes:
        name: "fused", "native" or "portable".
        declined: Why a faster engine didn't take it.
        copies: Why a large table was copied to write its rows, if it was.
    """

    name: str
    declined: Cause | None = None
    copies: Cause | None = None


def run(backend: Backend, updates: Sequence[Update], forced: str) -> list[Path]:
    """Runs the updates, and returns the path that each took."""
    waiting = dict(enumerate(updates))
    paths: dict[int, Path] = {}
    declined: dict[int, Cause] = {}
    work: list[tuple[Engine, list[Job[Update]]]] = []
    for engine in _engines(backend, forced):
        if not waiting:
            break
        jobs, answers = [], engine.prepare(list(waiting.values()), forced)
        for index, answer in zip(list(waiting), answers, strict=True):
            if isinstance(answer, Cause):
                declined.setdefault(index, answer)
            elif answer:
                jobs.append(answer)
                copies = _copy_cause(engine, waiting.pop(index))
                paths[index] = Path(engine.path, declined.get(index), copies)
        if jobs:
            work.append((engine, jobs))
    # The tensor engines go first: a mistake in a user's rule raises there, before a kernel writes.
    for engine, jobs in reversed(work):
        engine.run(jobs, forced)
    return [paths[index] for index in range(len(updates))]


def first_taker(backend: Backend, work: Work, forced: str) -> tuple[Engine, Job[Any]]:
    answers = ((each, each.prepare([work], forced)[0]) for each in _engines(backend, forced))
    return next((engine, job) for engine, job in answers if isinstance(job, Job))


def read(backend: Backend, work: Read, forced: str) -> Tensor:
    engine, job = first_taker(backend, work, forced)
    return engine.read(job)


def read_stored(
    backend: Backend, table: Variable, forced: str, kind: ReadKind, rows: Rows
) -> Tensor:
    """Reads a table that has no step pending."""
    return read(backend, Read(kind, stored_weight(compute_dtype(table)), [table], rows), forced)


def _engines(backend: Backend, forced: str) -> list[Engine]:
    return [engine for engine in backend.engines if engine.path not in _PASSED_OVER.get(forced, ())]


def _copy_cause(engine: Engine, update: Update) -> Cause | None:
    is_large = isinstance(update.gradient, Rows) and size_of(update.variables[0]) > SMALL_TABLE
    return engine.copy_cause(update) if is_large else None
