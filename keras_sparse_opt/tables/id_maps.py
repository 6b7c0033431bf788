"""Id maps, which give each id its row. Padding gets -1, and a lost id another row outside."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.core import checks
from keras_sparse_opt.core.key_format import BUCKET
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_name
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.tables.pooling import as_integers

Feature: TypeAlias = int | str  # its place, or its name

# The integer up to which each kind of float holds them all.
_EXACT = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24}
# The keys, in a saved file, of each feature's first row and size, and of their names as JSON.
_PLACES, _NAMES = "features", "names"


@dataclasses.dataclass(frozen=True)
class Features:
    """The features of one table. Each tuple has one entry a feature.

    Attributes:
        names: Their names, or else their places.
        starts: The first row of each. Features that share a table have the same.
    """

    names: tuple[Feature, ...]
    sizes: tuple[int, ...]
    starts: tuple[int, ...]

    @classmethod
    def of(cls, input_dims: Any, shared: Any, has_keys: bool = False) -> "Features":
        """With `has_keys`, a fallback row follows each table, and the next begins a bucket."""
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
                total += (size // BUCKET + 1) * BUCKET if has_keys else size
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
        return [[n for n, first in pairs if first == start] for start in dict.fromkeys(self.starts)]

    def rows_of(self, feature: Feature) -> range:
        if feature not in self.names:
            raise ValueError(f"Expected one of {list(self.names)}. Received: feature={feature!r}")
        place = self.names.index(feature)
        return range(self.starts[place], self.starts[place] + self.sizes[place])

    def in_order(self, name: str, given: Any, is_optional: bool = False) -> list[Any]:
        """Returns the values of a list or a dict, one for each feature."""
        entries = dict(given.items() if isinstance(given, Mapping) else enumerate(given))
        if isinstance(given, Mapping):
            fits = entries.keys() <= set(self.names) and (
                is_optional or len(entries) == len(self.names)
            )
        else:
            fits = len(entries) == len(self.names)
        if not fits:
            raise ValueError(
                f"Expected `{name}` for the features {list(self.names)}. Received: "
                f"{list(entries) if isinstance(given, Mapping) else f'{len(entries)} tensors'}."
            )
        return [entries.get(n) for n in self.names] if isinstance(given, Mapping) else list(given)

    def sources_in(self, old: "Features") -> Iterator[tuple[range, range]]:
        """Yields the rows of each table whose features `old` has, with their rows there."""
        if self.is_named != old.is_named:
            raise ValueError(
                "Expected features that are named in both models or in neither. Received: "
                f"{list(self.names)} and {list(old.names)}. Nothing was written."
            )
        for group in self.groups:
            sources = {old.rows_of(name) for name in group if name in old.names}
            if len(sources) > 1:
                raise ValueError(
                    f"Expected one source for the table that {group} share. Received: "
                    f"{len(sources)} tables. Nothing was written. Keep them apart, or give `rows`."
                )
            yield from ((self.rows_of(group[0]), source) for source in sources)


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


class IdMap:
    """The identity, under which an id is its row. Other maps override what they do otherwise.

    Attributes:
        id_shape: The shape of one id.
        features: Where each feature's rows are, if the table has several.
        variables: What the map keeps among its layer's weights.
    """

    id_shape: ClassVar[tuple[int, ...]] = ()

    def __init__(self, size: int, features: Features | None = None) -> None:
        self.size, self.features, self.variables = size, features, list[Variable]()

    def build(self, layer: keras.Layer) -> None:
        """Adds `variables` to the layer."""

    def check(self, ids: Any, size: int, is_pooled: bool) -> None:
        """Sees the ids for a table of that size before Keras converts them, and may raise."""
        check_precision(ids, size)

    def rows_of(self, ids: Tensor, training: Any) -> Tensor:
        """Takes padded ids. For several features, their shape is `(batch, features, bag)`."""
        return ids

    def rows_of_each(self, lists: Sequence[Tensor], training: Any) -> Sequence[Tensor]:
        """Takes one list of ids for each feature."""
        return lists

    def is_in_use(self, rows: Tensor) -> Tensor:
        """Returns whether any id can reach each of a vector of rows."""
        return rows >= 0

    def ids_of(self, rows: Tensor) -> Tensor:
        """Returns the id that has each row, and padding for -1."""
        return rows

    def checked_result(self, result: Tensor, training: Any) -> Tensor:
        """Returns a result of the rows, perhaps with a check on any gradient through it."""
        return result

    def follow_move(self, old: Any) -> None:
        """Ends a warm start from another map of this class, once the rows have been moved."""

    def row_arrays(self) -> list[Variable]:
        """Returns those of `variables` that are aligned with the table's rows."""
        return []

    def rows_from(self, old: Any) -> np.ndarray | None:
        """Returns each row's place under another map of this class, or `None` for the same."""
        return None

    def entries(self) -> dict[str, np.ndarray]:
        """Returns what a saved file holds beside the variables, to tell this map from others."""
        if not (features := self.features):
            return {}
        names = np.frombuffer(json.dumps(features.names).encode(), "uint8")
        places = {_PLACES: np.array([features.starts, features.sizes])}
        return {**places, _NAMES: names} if features.is_named else places

    def mismatch(self, saved: dict[str, Any]) -> str | None:
        """Says why a file's entries are another map's, whose features would be mixed up."""
        if not (features := self.features):
            return None
        places, names = [list(features.starts), list(features.sizes)], list(features.names)
        if (
            features.is_named
            and _NAMES in saved
            and (old := json.loads(bytes(saved[_NAMES]))) != names
        ):
            return f"Expected the features {names}, in that order. Received: {old}."
        if (old := np.asarray(saved.get(_PLACES, places)).tolist()) != places:
            return (
                f"Expected features that start at the rows {places[0]}, with the sizes "
                f"{places[1]}. Received: {old[0]} and {old[1]}."
            )
        return None

    def note_old_file(self, model: keras.Layer) -> None:
        """Follows the loading of a file that has none of the map's newer entries."""


class Offsets(IdMap):
    """Adds to each id the first row of its feature. An id beyond that feature's rows gets -2."""

    features: Features

    def __init__(self, features: Features, skips_zero: bool) -> None:
        super().__init__(features.total, features)
        self.skips_zero = skips_zero

    def rows_of(self, ids: Tensor, training: Any) -> Tensor:
        return self._shifted(as_integers(ids), self.features.starts, self.features.sizes)

    def rows_of_each(self, lists: Sequence[Tensor], training: Any) -> Sequence[Tensor]:
        triples = zip(lists, self.features.starts, self.features.sizes, strict=True)
        rows = [self._shifted(ops.reshape(ids, (-1, 1, 1)), (at,), (n,)) for ids, at, n in triples]
        return [ops.cast(current_backend().bags.flat(each), "int32") for each in rows]

    def rows_from(self, old: "Offsets") -> np.ndarray:
        rows = np.full(self.size, -1, "int32")
        for new, source in self.features.sources_in(old.features):
            kept = source[: len(new)]
            rows[new.start : new.start + len(kept)] = np.arange(kept.start, kept.stop)
        return rows

    def _shifted(self, ids: Tensor, starts: tuple[int, ...], sizes: tuple[int, ...]) -> Tensor:
        backend = current_backend()
        first, limits = (backend.storage.like(each, ids)[:, None] for each in (starts, sizes))

        def checked() -> Tensor:
            is_beyond = ids >= limits
            is_inside = (ids >= int(self.skips_zero)) & ~is_beyond
            outside = -1 - ops.cast(is_beyond, "int32")
            return ops.where(is_inside, ops.cast(ids + first, "int32"), outside)

        return checked() if self.skips_zero else backend.bags.shifted(ids, first, sizes, checked)


def check_precision(ids: Any, size: int) -> None:
    """Raises for ids that Keras has rounded, or is about to. `size` is the table's rows."""
    if isinstance(ids, keras.KerasTensor):  # a saved model must load, whatever it is then given
        return
    dtype = dtype_name(ids)
    # On JAX and torch, Keras cuts NumPy's numbers to 32 bits.
    is_cut = isinstance(ids, np.ndarray) and keras.backend.backend() != "tensorflow"
    exact = _EXACT.get("float32" if is_cut and dtype == "float64" else dtype, size)
    if size > exact:
        raise ValueError(
            f"Expected ids as integers, since for {size:,} rows these floats are too coarse: they "
            f"round those above {exact:,}. Received: {dtype}. Give the model a "
            '`keras.Input(..., dtype="int32")` and integer data. Under a mixed policy, each layer '
            "or model that floats pass through casts them to 16 bits."
        )
    is_wide = is_cut and dtype in ("int64", "uint64") and ids.size
    if is_wide and not -(2**31) <= ids.min() <= ids.max() < 2**31:
        raise ValueError(
            "Expected ids that fit in 32 bits, to which Keras cuts an array on this backend. "
            f"Received: ids from {ids.min()} to {ids.max()}. Give -1 for those outside the table."
        )
