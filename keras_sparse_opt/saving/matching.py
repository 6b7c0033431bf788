"""Works out which saved arrays belong to which of an optimizer's variables."""

import collections
from collections.abc import Hashable
from typing import NamedTuple

from keras_sparse_opt.saving.layout import Layout

# Starts the role of a variable that holds an argument. Either side may have a number instead.
ARGUMENT = "argument:"

_MOST_PROBLEMS = 6


class Match(NamedTuple):
    """What of a saved state applies to an optimizer.

    Attributes:
        sources: For each of the optimizer's arrays that is to be loaded, the saved one's index.
        no_decay: The positions of the variables that were excluded from weight decay.
        problem: Names all that doesn't fit. It is empty if everything does.
        has_conflict: Some array has another shape than its counterpart.
    """

    sources: dict[int, int]
    no_decay: list[int]
    problem: str
    has_conflict: bool


def match(saved: Layout, own: Layout) -> Match:
    by_place = None not in (saved.places, own.places) and saved.model_size == own.model_size
    theirs, ours = _indices(saved, by_place), _indices(own, by_place)
    sources = {index: theirs[key] for key, index in ours.items() if key in theirs}
    conflicts = [i for i, source in sources.items() if own.arrays[i][1] != saved.arrays[source][1]]
    problems = [
        f"Expected: {_describe(own, i)}. Received: shape {tuple(saved.arrays[sources[i]][1])}."
        for i in conflicts
    ]
    if saved.built and own.built:
        problems += [f"The file has no {_describe(own, i)}." for i in _lone(own, ours, theirs)]
        problems += [
            f"Nothing here takes the file's {_describe(saved, i)}."
            for i in _lone(saved, theirs, ours)
        ]
    no_decay = _no_decay(saved, own, by_place, fits=not problems)
    if no_decay is None:
        problems.append("The file's exclusions from weight decay are for other variables.")
    if not problems:
        return Match(sources, no_decay or [], "", False)

    if saved.optimizer != own.optimizer:  # under another rule, equal names mean little
        sources, no_decay = {}, None
    # Half of a variable's state is worse than none: Adam's mean without its square explodes.
    owners = own.owners or [None] * len(own.arrays)
    spoilt = {owners[i] for i in conflicts} - {None}
    sources = {i: s for i, s in sources.items() if i not in conflicts and owners[i] not in spoilt}
    if (more := len(problems) - _MOST_PROBLEMS) > 0:
        problems[_MOST_PROBLEMS:] = [f"There are {more} more."]
    title = f"The saved state of a `{saved.optimizer}` doesn't fit this `{own.optimizer}`."
    return Match(sources, no_decay or [], " ".join([title, *problems]), bool(conflicts))


def _indices(layout: Layout, by_place: bool) -> dict[Hashable, int]:
    """Each array's index, under a key that its counterpart shares.

    Without places, the arrays of a role pair off in order, provided that there are as many.
    """
    totals = collections.Counter(role for role, _ in layout.arrays)
    seen: collections.Counter[Hashable] = collections.Counter()
    indices: dict[Hashable, int] = {}
    for index, (role, _) in enumerate(layout.arrays):
        owner = layout.owners[index] if layout.owners else None
        is_placed = by_place and owner is not None
        group = (role, is_placed, (layout.places or [])[owner or 0] if is_placed else totals[role])
        seen[group] += 1
        indices[group, seen[group]] = index
    return indices


def _lone(layout: Layout, own: dict[Hashable, int], other: dict[Hashable, int]) -> list[int]:
    lone = [index for key, index in own.items() if key not in other]
    return [index for index in lone if not layout.arrays[index][0].startswith(ARGUMENT)]


def _no_decay(saved: Layout, own: Layout, by_place: bool, fits: bool) -> list[int] | None:
    """`None` if there is no telling which variables the saved positions stand for."""
    if not (saved.no_decay and own.built):
        return []
    if by_place and saved.places and own.places is not None:
        excluded = {saved.places[position] for position in saved.no_decay}
        return [position for position, place in enumerate(own.places) if place in excluded]
    count = len(own.paths or ())
    is_same = len(saved.paths) == count if saved.paths else fits and max(saved.no_decay) < count
    return saved.no_decay if is_same else None


def _describe(layout: Layout, index: int) -> str:
    role, shape = layout.arrays[index]
    owner = layout.owners[index] if layout.owners else None
    whose = f" for '{layout.paths[owner]}'" if layout.paths and owner is not None else ""
    return f"'{role}' of shape {tuple(shape)}{whose}"
