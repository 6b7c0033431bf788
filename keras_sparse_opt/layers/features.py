"""Where each feature's rows are in a table that several features are stacked in."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from keras_sparse_opt.core import checks

Feature: TypeAlias = int | str  # its place, or its name


@dataclasses.dataclass(frozen=True)
class Features:
    """Each tuple has one entry a feature.

    Attributes:
        names: Their names, or else their places.
        starts: The first row of each. Features that share a table have the same.
    """

    names: tuple[Feature, ...]
    sizes: tuple[int, ...]
    starts: tuple[int, ...]

    @classmethod
    def of(cls, input_dims: Any, shared: Sequence[Sequence[Feature]]) -> "Features":
        is_named = isinstance(input_dims, Mapping) and all(isinstance(n, str) for n in input_dims)
        is_listed = not isinstance(input_dims, Mapping | str) and np.ndim(input_dims) == 1
        if not ((is_named or is_listed) and len(input_dims)):
            raise ValueError(
                "`input_dims` must be a list with each feature's number of rows, or a dict of "
                f"those by name. Received: input_dims={input_dims!r}"
            )
        given = dict(input_dims.items() if is_named else enumerate(input_dims))
        sizes = {n: checks.at_least(1)(f"input_dims[{n!r}]", size) for n, size in given.items()}
        groups = _groups(sizes, shared)
        starts, total = dict[Any, int](), 0
        for name, size in sizes.items():
            if name not in starts:
                starts.update(dict.fromkeys(groups.get(name, [name]), total))
                total += size
        if total >= 2**31:
            raise ValueError(
                f"Expected fewer than 2**31 rows in all. Received: {total}. Split the features "
                "between two layers."
            )
        return cls(tuple(sizes), tuple(sizes.values()), tuple(starts[name] for name in sizes))

    @property
    def total(self) -> int:
        return max(map(sum, zip(self.starts, self.sizes, strict=True)))

    @property
    def is_named(self) -> bool:
        return isinstance(self.names[0], str)

    @property
    def groups(self) -> list[list[Feature]]:
        """The features of each table."""
        pairs = list(zip(self.names, self.starts, strict=True))
        return [[n for n, own in pairs if own == start] for start in dict.fromkeys(self.starts)]

    def rows_of(self, feature: Feature) -> range:
        if feature not in self.names:
            raise ValueError(f"Expected one of {list(self.names)}. Received: feature={feature!r}")
        place = self.names.index(feature)
        return range(self.starts[place], self.starts[place] + self.sizes[place])

    def in_order(self, name: str, given: Any, is_optional: bool = False) -> list[Any]:
        """One of a list's or a dict's values for each feature."""
        own = dict(given.items() if isinstance(given, Mapping) else enumerate(given))
        if isinstance(given, Mapping):
            fits = own.keys() <= set(self.names) and (is_optional or len(own) == len(self.names))
        else:
            fits = len(own) == len(self.names)
        if not fits:
            raise ValueError(
                f"Expected `{name}` for the features {list(self.names)}. Received: "
                f"{list(own) if isinstance(given, Mapping) else f'{len(own)} tensors'}."
            )
        return [own.get(n) for n in self.names] if isinstance(given, Mapping) else list(given)

    def rows_from(self, old: "Features") -> np.ndarray:
        """For each row, that of the same feature and id among `old`'s, or -1."""
        if self.is_named != old.is_named:
            raise ValueError(
                "Expected features that are named in both models or in neither. Received: "
                f"{list(self.names)} and {list(old.names)}. Nothing was written."
            )
        rows = np.full(self.total, -1)
        for group in self.groups:
            sources = {old.rows_of(name) for name in group if name in old.names}
            if len(sources) > 1:
                raise ValueError(
                    f"Expected one source for the table that {group} share. Received: "
                    f"{len(sources)} tables. Nothing was written. Give `rows` for this layer."
                )
            new = self.rows_of(group[0])
            for source in sources:
                rows[new.start : new.start + min(len(new), len(source))] = source[: len(new)]
        return rows


def _groups(sizes: Mapping[Feature, int], shared: Any) -> dict[Feature, tuple[Feature, ...]]:
    groups: dict[Feature, tuple[Feature, ...]] = {}
    for group in shared:
        is_known = isinstance(group, list | tuple) and all(name in sizes for name in group)
        if not is_known or groups.keys() & group or len({sizes[name] for name in group}) != 1:
            raise ValueError(
                "`shared` must be a list of groups of features that have the same size, with no "
                f"feature in two. The sizes are {dict(sizes)}. Received: shared={shared!r}"
            )
        groups.update(dict.fromkeys(group, tuple(group)))
    return groups
