"""Offers each update to the backend's engines in turn, and runs it on the first that takes it.

On an eager backend, works that are like earlier ones are *replayed*: they go straight to what the
engines made for those.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import SMALL_TABLE, Tensor, Variable, compute_dtype, size_of
from keras_sparse_opt.rules.formula import stored_weight
from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt.runtime.engine import Engine, Read, ReadKind, Runner, Update, Work, turns_of

# Weak, since a formula's rule may refer to its optimizer, and so to the tables.
_replays: MutableMapping[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()
_MOST_REPLAYS = 64
_MOST_READS = 4096  # as each of a formula's tables has its own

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


Plan: TypeAlias = tuple[list[Path], list[tuple[Runner, list[int]]]]


def run(backend: Backend, updates: Sequence[Update], forced: str) -> list[Path]:
    """Runs the updates, and returns the path that each took. Two of one table must commute."""
    paths, runners = _planned(backend, updates, forced) if updates else ([], [])
    for runner, places in runners:
        runner([updates[place] for place in places])
    return paths


def read(backend: Backend, work: Read, forced: str) -> Tensor:
    return runner_of(backend, work, forced)([work])


def runner_of(backend: Backend, work: Read, forced: str) -> Runner:
    """It takes this read, or any with its signature."""
    ((runner, _),) = _planned(backend, [work], forced)[1]
    return runner


def replayed(owner: Any, key: Hashable, make: Callable[[], Any], most: int = _MOST_REPLAYS) -> Any:
    """Returns what `make` gave for an earlier step with this key, while the owner lives."""
    known = _replays.get(owner) or _replays.setdefault(owner, {})
    if (replay := known.get(key)) is None:
        if len(known) >= most:
            known.clear()
        replay = known[key] = make()
    return replay


def _planned(backend: Backend, works: Sequence[Work], forced: str) -> Plan:
    if (signature := backend.control.signature(works)) is None:
        return plan(backend, works, forced)
    most = _MOST_READS if isinstance(works[0], Read) else _MOST_REPLAYS
    make = functools.partial(plan, backend, works, forced)
    return replayed(works[0].formula, (forced, signature), make, most)


def plan(backend: Backend, works: Sequence[Work], forced: str) -> Plan:
    """Returns each work's path, and each engine's runner with the places of its works."""
    waiting = dict(enumerate(works))
    paths: dict[int, Path] = {}
    declined: dict[int, Cause] = {}
    groups = []
    for engine in backend.engines:
        if not waiting or engine.path in _PASSED_OVER.get(forced, ()):
            continue
        jobs, answers = {}, engine.prepare(list(waiting.values()), forced)
        for index, answer in zip(list(waiting), answers, strict=True):
            if isinstance(answer, Cause):
                declined.setdefault(index, answer)
            elif answer:
                jobs[index], copies = answer, _copy_cause(engine, waiting.pop(index))
                paths[index] = Path(engine.path, declined.get(index), copies)
        turns = [0] * len(jobs) if engine.takes_turns else turns_of(list(jobs.values()))
        for turn in sorted(set(turns), reverse=True):
            places = [place for place, its in zip(jobs, turns, strict=True) if its == turn]
            groups.append((engine.runner([jobs[place] for place in places], forced), places))
    # The tensor engines go first: a mistake in a user's rule raises there, before a kernel writes.
    return [paths[index] for index in range(len(works))], groups[::-1]


def read_stored(
    backend: Backend, table: Variable, forced: str, kind: ReadKind, rows: Rows
) -> Tensor:
    """Reads a table that has no step pending."""
    return read(backend, Read(kind, stored_weight(compute_dtype(table)), [table], rows), forced)


def _copy_cause(engine: Engine, work: Work) -> Cause | None:
    is_large = isinstance(work.batch, Rows) and size_of(work.variables[0]) > SMALL_TABLE
    return engine.copy_cause(work) if is_large and isinstance(work, Update) else None
