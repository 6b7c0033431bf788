"""The ways to draw a sampled softmax's negatives. None has a cost that grows with the classes."""

import abc
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import Tensor, is_tensor_or_variable
from keras_sparse_opt.runtime import backend

_BINS = 1024


class Sampler(abc.ABC):
    """Draws `count` of `size` classes, with replacement. It may add weights to the layer."""

    def __init__(self, layer: keras.Layer, size: int, count: int) -> None:
        self.size, self.count = size, count

    @abc.abstractmethod
    def draw(self, labels: Tensor, seed: keras.random.SeedGenerator) -> Tensor:
        """The negatives. Here and in `labels`, -1 stands for none."""

    def log_counts(self, ids: Tensor) -> Tensor | None:
        """The log of how often each is expected among them, but for a term that all share."""
        return None

    def _integers(self, size: int, seed: keras.random.SeedGenerator) -> Tensor:
        return keras.random.randint((self.count,), 0, size, "int32", seed)

    def _fractions(self, seed: keras.random.SeedGenerator) -> Tensor:
        return keras.random.uniform((self.count,), dtype="float32", seed=seed)


class Uniform(Sampler):
    def draw(self, labels: Tensor, seed: keras.random.SeedGenerator) -> Tensor:
        return self._integers(self.size, seed)


class LogUniform(Sampler):
    """Class k has the chance log((k + 2) / (k + 1)) / log(size + 1)."""

    def draw(self, labels: Tensor, seed: keras.random.SeedGenerator) -> Tensor:
        # One float32 has too few values to reach each of a million classes, so a bin comes first.
        width = math.log(self.size + 1) / _BINS
        fractions, wholes = np.modf(np.exp(width * np.arange(_BINS)))
        bins = self._integers(_BINS, seed)
        whole = ops.take(ops.convert_to_tensor(wholes.astype("int32")), bins, axis=0)
        rest = ops.take(ops.convert_to_tensor(fractions.astype("float32")), bins, axis=0)
        rest += (ops.cast(whole, "float32") + rest) * ops.expm1(width * self._fractions(seed))
        return ops.minimum(whole - 1 + ops.cast(rest, "int32"), self.size - 1)

    def log_counts(self, ids: Tensor) -> Tensor:
        return ops.log(ops.log1p(1 / (ops.cast(ids, "float32") + 1)))


class ByCounts(Sampler):
    """Walker's alias method: a class is drawn uniformly, and then kept or swapped for its alias."""

    def __init__(self, layer: keras.Layer, size: int, count: int, counts: Any = None) -> None:
        super().__init__(layer, size, count)
        counts = np.ones(size) if counts is None else counts
        integer = backend.current().storage.narrow_integer
        shares = counts / counts.mean()
        kept, aliases = _alias_table(shares)
        # A label that is never drawn counts as the rarest that is, or its loss would be zero.
        logs = np.log(np.maximum(shares, shares[shares > 0].min()))
        self.kept, self.aliases, self.logs = (
            _vector(layer, name, values.astype(dtype))
            for name, values, dtype in (
                ("kept", kept, "float32"),
                ("aliases", aliases, integer),
                ("log_counts", logs, "float32"),
            )
        )

    def draw(self, labels: Tensor, seed: keras.random.SeedGenerator) -> Tensor:
        ids = self._integers(self.size, seed)
        is_kept = self._fractions(seed) < _at(self.kept, ids)
        return ops.where(is_kept, ids, ops.cast(_at(self.aliases, ids), "int32"))

    def log_counts(self, ids: Tensor) -> Tensor:
        return _at(self.logs, ids)


class InBatch(Sampler):
    """The batch's labels, or `count` of them. It counts the labels so far, for their chances."""

    def __init__(self, layer: keras.Layer, size: int, count: int) -> None:
        super().__init__(layer, size, count)
        self.seen = _vector(layer, "label_counts", np.zeros(size, "float32"))

    def draw(self, labels: Tensor, seed: keras.random.SeedGenerator) -> Tensor:
        access = backend.current().rows
        new = access.merge(Rows(labels, ops.ones_like(labels, "float32")), self.size)
        access.scatter(self.seen, new, access.gather(self.seen, new) + new.values)
        if isinstance(labels.shape[0], int) and labels.shape[0] <= self.count:
            return labels
        turns = keras.random.uniform(ops.shape(labels), dtype="float32", seed=seed)
        order = ops.argsort(ops.where(labels < 0, 2.0, turns))
        return ops.take(labels, order[: self.count], axis=0)

    def log_counts(self, ids: Tensor) -> Tensor:
        return ops.log(ops.maximum(_at(self.seen, ids), 1.0))


# "counts" is what a config says of an array, which is among the weights.
BY_NAME: dict[str, type[Sampler]] = {
    "uniform": Uniform,
    "log_uniform": LogUniform,
    "in_batch": InBatch,
    "counts": ByCounts,
}


def checked_counts(sampler: Any, size: int) -> np.ndarray:
    counts = (
        ops.convert_to_numpy(sampler) if is_tensor_or_variable(sampler) else np.asarray(sampler)
    )
    if counts.shape == (size,) and counts.dtype.kind in "iuf":
        counts = counts.astype("float64")
        if np.isfinite(counts).all() and counts.min() >= 0 and counts.max() > 0:
            return counts
    raise ValueError(
        f'`sampler` must be "uniform", "log_uniform", "in_batch", or {size} counts that are '
        f"finite, 0 or more, and not all 0. Received: sampler={counts!r}"
    )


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
    return ops.take(backend.current().storage.read(variable), ids, axis=0)
