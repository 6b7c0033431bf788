"""The ways to draw a sampled softmax's negatives. None has a cost that grows with the classes."""

import abc
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.core import pooled
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import Tensor, is_tensor_or_variable
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.state.moving import copy_rows, read_rows
from keras_sparse_opt.tables.id_maps import IdMap

_BINS = 1024
_MOST_UNSEEN = 256
_TRIES = 32
_NAMES = "kept", "aliases", "log_counts"


class Negatives(NamedTuple):
    """The classes that a batch is scored against.

    Attributes:
        ids: The classes, where -1 stands for none.
        places: If they are the batch's labels, each one's place in it, and -1 for any other.
        log_factors: What to add to the log of each one's expected count.
    """

    ids: Tensor
    places: Tensor | None = None
    log_factors: Tensor | None = None


class Sampler(abc.ABC):
    """Draws `count` of the id map's rows, with replacement. `variables` have an entry a class."""

    def __init__(self, layer: keras.Layer, count: int, id_map: IdMap) -> None:
        self.size, self.count, self.id_map = id_map.size, count, id_map
        self.variables: list[keras.Variable] = []

    def follow_move(self) -> None:
        """Follows a move of the entries of `variables` to other classes."""
        return None

    @abc.abstractmethod
    def draw(self, labels: Tensor, seed: keras.random.SeedGenerator) -> Negatives:
        """Returns the negatives. In `labels`, -1 stands for none."""

    def log_counts(self, ids: Tensor) -> Tensor | None:
        """The log of how often each is expected among them, but for a term that all share."""
        return None

    def _integers(self, size: int, seed: keras.random.SeedGenerator) -> Tensor:
        return keras.random.randint((self.count,), 0, size, "int32", seed)

    def _fractions(self, seed: keras.random.SeedGenerator) -> Tensor:
        return keras.random.uniform((self.count,), dtype="float32", seed=seed)


class Uniform(Sampler):
    def draw(self, labels: Tensor, seed: keras.random.SeedGenerator) -> Negatives:
        if not self.id_map.id_shape:
            return Negatives(self._integers(self.size, seed))
        # Each draw tries several rows, and takes the first that is in use, if any is.
        tried = keras.random.randint((self.count * _TRIES,), 0, self.size, "int32", seed)
        rows = ops.reshape(ops.where(self.id_map.is_in_use(tried), tried, -1), (-1, _TRIES))
        first = ops.argmax(ops.cast(rows >= 0, "int32"), axis=1)
        return Negatives(ops.take_along_axis(rows, first[:, None], axis=1)[:, 0])


class LogUniform(Sampler):
    """Class k has the chance log((k + 2) / (k + 1)) / log(size + 1)."""

    def draw(self, labels: Tensor, seed: keras.random.SeedGenerator) -> Negatives:
        # One float32 has too few values to reach each of a million classes, so a bin comes first.
        width = math.log(self.size + 1) / _BINS
        fractions, wholes = np.modf(np.exp(width * np.arange(_BINS)))
        bins = self._integers(_BINS, seed)
        whole = ops.take(ops.convert_to_tensor(wholes.astype("int32")), bins, axis=0)
        rest = ops.take(ops.convert_to_tensor(fractions.astype("float32")), bins, axis=0)
        rest += (ops.cast(whole, "float32") + rest) * ops.expm1(width * self._fractions(seed))
        return Negatives(ops.minimum(whole - 1 + ops.cast(rest, "int32"), self.size - 1))

    def log_counts(self, ids: Tensor) -> Tensor:
        return ops.log(ops.log1p(1 / (ops.cast(ids, "float32") + 1)))


class Counts(str):
    """The word "counts", which is all that a saved config says of an array of them.

    The sampler's arrays are among the weights. A clone gets no weights, so it takes them from here.

    Attributes:
        arrays: The sampler's, in NumPy or as its variables. `None` if a file is to give them.
    """

    arrays: Sequence[Any] | None

    def __new__(cls, arrays: Sequence[Any] | None) -> "Counts":
        word = super().__new__(cls, "counts")
        word.arrays = arrays
        return word

    def __deepcopy__(self, memo: Any) -> "Counts":
        return self

    def __reduce__(self) -> Any:
        return str, ("counts",)


class ByCounts(Sampler):
    """Walker's alias method: a class is drawn uniformly, and then kept or swapped for its alias."""

    def __init__(self, layer: keras.Layer, count: int, id_map: IdMap) -> None:
        super().__init__(layer, count, id_map)
        arrays = layer.sampler.arrays or _arrays_for(np.ones(self.size))
        dtypes = "float32", current_backend().storage.narrow_integer, "float32"
        self.variables = layer.sampler.arrays = [
            _vector(layer, name, ops.convert_to_numpy(values).astype(dtype))
            for name, values, dtype in zip(_NAMES, arrays, dtypes, strict=True)
        ]
        self.kept, self.aliases, self.logs = self.variables

    def follow_move(self) -> None:
        arrays = _arrays_for(np.exp(read_rows(self.logs).astype("float64")))
        for values, variable in zip(arrays, self.variables, strict=True):
            copy_rows(values, variable)

    def draw(self, labels: Tensor, seed: keras.random.SeedGenerator) -> Negatives:
        ids = self._integers(self.size, seed)
        is_kept = self._fractions(seed) < _at(self.kept, ids)
        return Negatives(ops.where(is_kept, ids, ops.cast(_at(self.aliases, ids), "int32")))

    def log_counts(self, ids: Tensor) -> Tensor:
        return _at(self.logs, ids)


class InBatch(Sampler):
    """The batch's labels, or `count` of them. It counts the labels so far, for their chances.

    Those would never push down a class that has been no label, so it adds a few of such classes.
    """

    def __init__(self, layer: keras.Layer, count: int, id_map: IdMap) -> None:
        super().__init__(layer, count, id_map)
        self.seen = _vector(layer, "label_counts", np.zeros(self.size, "float32"))
        self.variables = [self.seen]

    def draw(self, labels: Tensor, seed: keras.random.SeedGenerator) -> Negatives:
        access = current_backend().rows
        new = access.merge(Rows(labels, ops.ones_like(labels, "float32")), self.size)
        access.scatter(self.seen, new, access.gather(self.seen, new) + new.values)
        places = pooled.positions(labels)
        if not (isinstance(labels.shape[0], int) and labels.shape[0] <= self.count):
            turns = keras.random.uniform(ops.shape(labels), dtype="float32", seed=seed)
            places = ops.cast(ops.argsort(ops.where(labels < 0, 2.0, turns))[: self.count], "int32")
            labels = ops.take(labels, places, axis=0)
        others = keras.random.randint((min(self.count, _MOST_UNSEEN),), 0, self.size, "int32", seed)
        counts = _at(self.seen, others)
        # A class is drawn among the others as often as one with this many labels is in the batch.
        labels_worth = ops.sum(counts) / ops.maximum(ops.sum(ops.cast(labels >= 0, "float32")), 1.0)
        log_factors = ops.zeros_like(counts) + ops.log(ops.maximum(labels_worth, 1.0))
        if self.id_map.id_shape:
            others = ops.where(self.id_map.is_in_use(others), others, -1)
        return Negatives(
            ops.concatenate([labels, ops.where(counts > 0, -1, others)]),
            ops.concatenate([places, -ops.ones_like(others)]),
            ops.concatenate([ops.zeros_like(labels, "float32"), log_factors]),
        )

    def log_counts(self, ids: Tensor) -> Tensor:
        return ops.log(ops.maximum(_at(self.seen, ids), 1.0))


BY_NAME: dict[str, type[Sampler]] = {
    "uniform": Uniform,
    "log_uniform": LogUniform,
    "in_batch": InBatch,
    "counts": ByCounts,
}


def checked(sampler: Any, size: int, has_keys: bool) -> str:
    """Returns the sampler's name, which for an array is a `Counts`."""
    if has_keys and not (isinstance(sampler, str) and sampler in ("uniform", "in_batch")):
        raise ValueError(
            '`sampler` must be "uniform" or "in_batch" for a `DynamicEmbedding`, whose rows have '
            f"no order and change their keys. Received: sampler={sampler!r}"
        )
    if isinstance(sampler, Counts):
        return Counts(sampler.arrays)
    if isinstance(sampler, str) and sampler in BY_NAME.keys() - {"counts"}:
        return sampler
    counts = (
        ops.convert_to_numpy(sampler) if is_tensor_or_variable(sampler) else np.asarray(sampler)
    )
    if counts.shape == (size,) and counts.dtype.kind in "iuf":
        counts = counts.astype("float64")
        if np.isfinite(counts).all() and counts.min() >= 0 and counts.max() > 0:
            return Counts(_arrays_for(counts))
    raise ValueError(
        f'`sampler` must be "uniform", "log_uniform", "in_batch", or an array of {size} counts '
        f"that are finite, 0 or more, and not all 0. Received: sampler={sampler!r}"
    )


def _arrays_for(counts: np.ndarray) -> list[np.ndarray]:
    """A class that is never drawn would never be pushed down, so 0 counts as the least count."""
    counts = np.maximum(counts, counts[counts > 0].min())
    shares = counts / counts.mean()
    return [*_alias_table(shares), np.log(shares)]


def _alias_table(shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shares above 1 top up the others in turn, and one that runs out is topped up next."""
    kept, aliases = np.minimum(shares, 1), np.arange(len(shares))
    (small,), (large,) = (shares < 1).nonzero(), (shares >= 1).nonzero()
    if not (len(small) and len(large)):
        return np.ones_like(kept), aliases
    lacks, spare = np.append(0, np.cumsum(1 - shares[small])), np.cumsum(shares[large] - 1)
    aliases[small] = large[np.searchsorted(spare, lacks[:-1], "right").clip(max=len(large) - 1)]
    given = lacks[np.searchsorted(lacks, spare[:-1]).clip(max=len(small))]
    kept[large[:-1]], aliases[large[:-1]] = 1 - (given - spare[:-1]), large[1:]
    return kept, aliases


def _vector(layer: keras.Layer, name: str, values: np.ndarray) -> keras.Variable:
    def initial(shape: Any, dtype: str) -> Tensor:
        return ops.convert_to_tensor(values, dtype)

    options = {"trainable": False, "autocast": False, "name": name}
    return layer.add_weight(
        shape=values.shape, initializer=initial, dtype=values.dtype.name, **options
    )


def _at(variable: keras.Variable, ids: Tensor) -> Tensor:
    return ops.take(current_backend().storage.read(variable), ids, axis=0)
