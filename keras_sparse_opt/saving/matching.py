"""Works out what stands for what: among two models' weights, and among two optimizers' arrays."""

import collections
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from keras_sparse_opt.saving.layout import Layout

# Starts the role of a variable that holds an argument. Either side may have a number instead.
ARGUMENT = "argument:"

AMBIGUOUS = -1  # in place of a counterpart
_MOST_PROBLEMS = 6

# A path, and a kind that is equal for whatever could be taken for it.
Named: TypeAlias = tuple[str, Hashable]


class Match(NamedTuple):
    """The part of a saved state that applies to an optimizer.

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


def match(saved: Layout, new: Layout) -> Match:
    by_place = None not in (saved.places, new.places) and saved.model_size == new.model_size
    theirs, ours = _indices(saved, by_place), _indices(new, by_place)
    sources = {index: theirs[key] for key, index in ours.items() if key in theirs}
    conflicts = [i for i, source in sources.items() if new.arrays[i][1] != saved.arrays[source][1]]
    problems = [
        f"Expected: {_describe(new, i)}. Received: shape {tuple(saved.arrays[sources[i]][1])}."
        for i in conflicts
    ]
    if saved.built and new.built:
        problems += [f"The file has no {_describe(new, i)}." for i in _lone(new, ours, theirs)]
        problems += [
            f"Nothing here takes the file's {_describe(saved, i)}."
            for i in _lone(saved, theirs, ours)
        ]
    no_decay = _no_decay(saved, new, by_place, fits=not problems)
    if no_decay is None:
        problems.append("The file's exclusions from weight decay are for other variables.")
    if not problems:
        return Match(sources, no_decay or [], "", False)

    if saved.optimizer != new.optimizer:  # under another rule, equal names mean little
        sources, no_decay = {}, None
    # Half of a variable's state is worse than none: Adam's mean without its square explodes.
    owners = new.owners or [None] * len(new.arrays)
    spoilt = {owners[i] for i in conflicts} - {None}
    sources = {i: s for i, s in sources.items() if i not in conflicts and owners[i] not in spoilt}
    if (more := len(problems) - _MOST_PROBLEMS) > 0:
        problems[_MOST_PROBLEMS:] = [f"There are {more} more."]
    title = f"The saved state of a `{saved.optimizer}` doesn't fit this `{new.optimizer}`."
    return Match(sources, no_decay or [], " ".join([title, *problems]), bool(conflicts))


def _indices(layout: Layout, by_place: bool) -> dict[Hashable, int]:
    """Returns each array's index, under a key that its counterpart shares.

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


def _lone(layout: Layout, indices: dict[Hashable, int], other: dict[Hashable, int]) -> list[int]:
    lone = [index for key, index in indices.items() if key not in other]
    return [index for index in lone if not layout.arrays[index][0].startswith(ARGUMENT)]


def _no_decay(saved: Layout, new: Layout, by_place: bool, fits: bool) -> list[int] | None:
    """Translates the positions that are excluded from weight decay, or returns `None`."""
    if not (saved.no_decay and new.built):
        return []
    if by_place and saved.places and new.places is not None:
        excluded = {saved.places[position] for position in saved.no_decay}
        return [position for position, place in enumerate(new.places) if place in excluded]
    count = len(new.paths or ())
    is_same = len(saved.paths) == count if saved.paths else fits and max(saved.no_decay) < count
    return saved.no_decay if is_same else None


def _describe(layout: Layout, index: int) -> str:
    role, shape = layout.arrays[index]
    owner = layout.owners[index] if layout.owners else None
    whose = f" for '{layout.paths[owner]}'" if layout.paths and owner is not None else ""
    return f"'{role}' of shape {tuple(shape)}{whose}"


def counterparts(
    ours: Sequence[Named], theirs: Sequence[Named], layers: Iterable[Any]
) -> dict[int, int]:
    """Pairs the places of two models' weights or layers by their names.

    Keras numbers the names that it makes up, so "dense_3" may stand for "dense". Such weights pair
    in order. If the two models have made them in other orders, their result is `AMBIGUOUS`.

    Args:
        layers: Some of each class that Keras may have made a name up from.
    """
    made_up = {"variable", *(type(layer).__name__.lower() for layer in layers)}

    def split(name: str) -> tuple[str, int]:
        stem, _, number = name.rpartition("_")
        is_numbered = number.isdecimal() and stem.replace("_", "") in made_up
        return (stem, int(number)) if is_numbered else (name, 0)

    sides = [[list(map(split, path.split("/"))) for path, _ in side] for side in (ours, theirs)]
    common = set.intersection(*({stem for path in side for stem, _ in path} for side in sides))
    pairs: dict[int, int] = {}
    for strictness in (2, 1, 0):  # the kind and the outer layers, then the kind, then neither
        groups = collections.defaultdict[Any, list[list[int]]](lambda: [[], []])
        for side, (named, taken) in enumerate([(ours, set(pairs)), (theirs, set(pairs.values()))]):
            for place in sorted(set(range(len(named))) - taken):
                stems = [stem for stem, _ in sides[side][place]]
                facts = named[place][1], frozenset(common.intersection(stems))
                groups[(*stems[-2:], *facts[:strictness])][side].append(place)
        for new, old in (group for group in groups.values() if len(group[0]) == len(group[1])):
            numbers = [[s[at][-2:] for at in g] for s, g in zip(sides, (new, old), strict=True)]
            ranks = [sorted(range(len(new)), key=each.__getitem__) for each in numbers]
            is_sure = ranks[0] == ranks[1] or sorted(numbers[0]) == sorted(numbers[1])
            pairs |= {new[a]: old[b] if is_sure else AMBIGUOUS for a, b in zip(*ranks, strict=True)}
    return pairs
