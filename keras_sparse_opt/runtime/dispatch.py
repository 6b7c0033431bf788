"""Offers each update to the backend's engines in turn, and runs it on the first that takes it.

On an eager backend, works that are like earlier ones are *replayed*: they go straight to what the
engines made for those.
"""

import weakref
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import Any, NamedTuple

from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import SMALL_TABLE, Tensor, Variable, compute_dtype, size_of
from keras_sparse_opt.rules.formula import AnyFormula, stored_weight
from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt.runtime.engine import Engine, Job, Read, ReadKind, Update, Work

# By the first work's formula. Weak, since a rule may refer to its optimizer, and so to the tables.
_replays: MutableMapping[AnyFormula, dict[Hashable, Any]] = weakref.WeakKeyDictionary()
_MOST_REPLAYS = 64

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
    if not updates:
        return []
    if (replay := _replay(backend, updates, forced, _update_replayers)) is None:
        paths, groups = _shared_out(backend, updates, forced)
        for engine, jobs in groups:
            engine.run(list(jobs.values()), forced)
        return paths
    paths, replayers = replay
    for replayer, places in replayers:
        replayer([updates[place] for place in places])
    return paths


def read(backend: Backend, work: Read, forced: str) -> Tensor:
    if replayer := _replay(backend, [work], forced, _read_replayer):
        return replayer([work])
    engine, job = first_taker(backend, work, forced)
    return engine.read(job)


def _replay(backend: Backend, works: Sequence[Work], forced: str, make: Callable[..., Any]) -> Any:
    if (signature := backend.control.signature(works)) is None:
        return None
    known, key = _replays.setdefault(works[0].formula, {}), (forced, signature)
    if (replay := known.get(key)) is None:
        if len(known) >= _MOST_REPLAYS:
            known.clear()
        replay = known[key] = make(backend, works, forced)
    return replay


def _update_replayers(backend: Backend, updates: Sequence[Update], forced: str) -> Any:
    paths, groups = _shared_out(backend, updates, forced)
    return paths, [(own.replayer(list(jobs.values()), forced), list(jobs)) for own, jobs in groups]


def _read_replayer(backend: Backend, works: Sequence[Read], forced: str) -> Any:
    engine, job = first_taker(backend, works[0], forced)
    return engine.replayer([job], forced)


def _shared_out(
    backend: Backend, updates: Sequence[Update], forced: str
) -> tuple[list[Path], list[tuple[Engine, dict[int, Job[Update]]]]]:
    """Each update's path, and each engine's jobs by their places."""
    waiting = dict(enumerate(updates))
    paths: dict[int, Path] = {}
    declined: dict[int, Cause] = {}
    groups = []
    for engine in _engines(backend, forced):
        if not waiting:
            break
        jobs, answers = {}, engine.prepare(list(waiting.values()), forced)
        for index, answer in zip(list(waiting), answers, strict=True):
            if isinstance(answer, Cause):
                declined.setdefault(index, answer)
            elif answer:
                jobs[index], copies = answer, _copy_cause(engine, waiting.pop(index))
                paths[index] = Path(engine.path, declined.get(index), copies)
        if jobs:
            groups.append((engine, jobs))
    # The tensor engines go first: a mistake in a user's rule raises there, before a kernel writes.
    return [paths[index] for index in range(len(updates))], groups[::-1]


def first_taker(backend: Backend, work: Work, forced: str) -> tuple[Engine, Job[Any]]:
    answers = ((each, each.prepare([work], forced)[0]) for each in _engines(backend, forced))
    return next((engine, job) for engine, job in answers if isinstance(job, Job))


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
