"""Finds layers that stand in another order than in the checkpoint, by their names."""

import collections
from collections.abc import Hashable, Sequence
from typing import TypeAlias

_Name: TypeAlias = tuple[str, int]  # a stem and its number


def misplaced(ours: Sequence[str], theirs: Sequence[str], kinds: Sequence[Hashable]) -> int | None:
    """Returns the first place whose name belongs to another place of the same kind.

    Layers may have been renamed, so a name that the other side lacks says nothing.

    Args:
        ours, theirs: Each place's path in the model and in the checkpoint.
        kinds: Equal for the places that could be taken for each other.
    """
    sides = _comparable(ours, theirs)
    known = [{(k, name) for k, path in zip(kinds, s, strict=True) for name in path} for s in sides]
    for place, (kind, own, saved) in enumerate(zip(kinds, *sides, strict=True)):
        lone = own - saved, saved - own
        if all(lone) and any((kind, name) in known[1 - i] for i in (0, 1) for name in lone[i]):
            return place
    return None


def _comparable(*sides: Sequence[str]) -> list[list[set[_Name]]]:
    """Splits each path into its names.

    Keras numbers the layers of each process anew. So where both sides have as many of a stem, their
    numbers are replaced by their ranks.
    """
    paths = [[set(map(_split, path.split("/"))) for path in side] for side in sides]
    numbers = [collections.defaultdict[str, list[int]](list) for _ in sides]
    for side, by_stem in zip(paths, numbers, strict=True):
        for stem, number in sorted(set().union(*side)):
            by_stem[stem].append(number)

    def ranked(name: _Name, by_stem: dict[str, list[int]]) -> _Name:
        is_alike = len({len(each[name[0]]) for each in numbers}) == 1
        return (name[0], by_stem[name[0]].index(name[1])) if is_alike else name

    pairs = zip(paths, numbers, strict=True)
    return [[{ranked(name, own) for name in path} for path in side] for side, own in pairs]


def _split(name: str) -> _Name:
    stem, _, number = name.rpartition("_")
    return (stem, int(number)) if number.isdecimal() else (name, -1)
