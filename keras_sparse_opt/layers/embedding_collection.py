"""Many features' tables in one variable."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.core import keras_internals, pooled, precision
from keras_sparse_opt.core.gradients import Pooling, Rows
from keras_sparse_opt.core.tensors import Tensor, Variable, compute_dtype, dtype_of
from keras_sparse_opt.layers import batches
from keras_sparse_opt.layers.embedding_bag import EmbeddingBag
from keras_sparse_opt.layers.features import Feature, Features
from keras_sparse_opt.runtime import backend

# The keys, in a saved file, of each feature's first row and size, and of their names as JSON.
_SAVED, _NAMES = "features", "names"


@keras.saving.register_keras_serializable("keras_sparse_opt")
class EmbeddingCollection(EmbeddingBag):
    """Looks up many features at once, in tables that are stacked in one variable.

    It gives a tensor of shape `(batch, features, output_dim)`. An id outside its own feature's
    range is left out, as in `EmbeddingBag`, so -1 stands for a missing value.

    Args:
        input_dims: Each feature's number of rows, in a list, or in a dict by name.
        output_dim: The width of all rows.
        combiner: `None` for one id a feature, or that of `EmbeddingBag` for bags.
        mask_zero: Each feature's id 0 is left out too.
        shared: Groups of features that have one table, such as `[["item", "history"]]`.
        **kwargs: `Embedding`'s other arguments. They apply to the whole variable.

    Call arguments:
        ids: Integers of shape `(batch, features)`, or `(batch, features, bag)`. Or a list or dict
            that has for each feature a vector, or a padded, ragged or sparse matrix of bags.
        weights: With a combiner, one number for each id, in the same form. A dict may lack some.

    Example:

    >>> layer = kso.layers.EmbeddingCollection({"user": 2, "item": 3}, 1)
    >>> layer.set_table("user", [[1.0], [2.0]])
    >>> layer.set_table("item", [[10.0], [20.0], [30.0]])
    >>> print(keras.ops.convert_to_numpy(layer(keras.ops.array([[1, 0], [2, 2]])))[..., 0])
    [[ 2. 10.]
     [ 0. 30.]]
    """

    def __init__(
        self,
        input_dims: Sequence[int] | Mapping[str, int],
        output_dim: int,
        combiner: str | None = None,
        mask_zero: bool = False,
        shared: Sequence[Sequence[Feature]] = (),
        **kwargs: Any,
    ) -> None:
        features = Features.of(input_dims, shared)
        pooling = "sum" if combiner is None else combiner
        super().__init__(features.total, output_dim, pooling, mask_zero, **kwargs)
        self._features, self.combiner = features, combiner
        expected = f"ids within each feature's `input_dims` for '{self.name}'"
        self._lost_ids = batches.lost_ids(expected, features.total, False)

    def rows_of(self, feature: Feature) -> range:
        """The rows of `embeddings` that hold a feature's table, as `frozen_rows` takes them."""
        return self._features.rows_of(feature)

    def get_table(self, feature: Feature) -> np.ndarray:
        """A copy of one feature's table."""
        rows, storage = self.rows_of(feature), backend.current().storage
        self.build()
        with storage.on_device_of(keras_internals.table_of(self)):
            return np.array(ops.convert_to_numpy(self.embeddings[rows.start : rows.stop]))

    def set_table(self, feature: Feature, values: Any) -> None:
        """Sets one feature's table. The optimizer's state for it stays as it is."""
        rows, own = self.rows_of(feature), backend.current()
        if (shape := tuple(np.shape(values))) != (len(rows), self.output_dim):
            raise ValueError(
                f"Expected values of shape {len(rows), self.output_dim} for feature {feature!r}. "
                f"Received: shape {shape}. Nothing was written."
            )
        self.build()
        table = keras_internals.table_of(self)

        def write() -> None:
            ids = ops.arange(rows.start, rows.stop, dtype="int32")
            new = own.storage.to_device_of(own.storage.tensor(values, dtype_of(table)), table)
            own.rows.scatter(table, Rows(ids, new, distinct=True, inside=True), new)

        with own.storage.on_device_of(table), precision.keeping_float64([table]):
            own.replicas.on_each(write, [table])

    def moved_from(
        self, old: "EmbeddingCollection"
    ) -> tuple[np.ndarray, list[tuple[Variable, Any]]]:
        """For `warm_start`: each row's id in the old layer, and no other variable's value."""
        return self._features.rows_from(old._features), []

    # Look-ups

    _leaves_out_zero = False  # `_shifted` does so for each feature

    def _check_given(self, ids: Any) -> None:
        features = self._features
        if not isinstance(ids, Mapping | list | tuple):
            return batches.check_precision(ids, max(features.sizes))
        for each, size in zip(features.in_order("ids", ids), features.sizes, strict=True):
            batches.check_precision(each, size)

    def _look_up(self, ids: Any, weights: Any, training: bool) -> Tensor:
        features, bags = self._features, backend.current().bags
        ids, weights = self._checked(ids, weights)
        if isinstance(ids, list):
            ids, weights = _as_matrices(ids), _as_matrices(weights)
            lengths = {None if bags.entries(each) else each.shape[1] for each in ids}
            is_weighted = {each is not None for each in weights}
            if None in lengths or len(lengths) > 1 or len(is_weighted) > 1:
                return self._beside_the_table(self._joined, training, *ids, *weights)
            ids = _stacked(ids)
            weights = ops.stack(weights, axis=1) if True in is_weighted else None
        if len(ids.shape) == 2:
            ids, weights = ids[..., None], None if weights is None else weights[..., None]
        rows = self._shifted(batches.as_integers(ids), features.starts, features.sizes)
        shape = -1, rows.shape[2]
        if not (isinstance(shape[1], int) and shape[1]):
            shape = ops.shape(rows)[0] * len(features.names), ops.shape(rows)[2]
        weights = None if weights is None else ops.reshape(weights, shape)
        return self._in_shape(super()._look_up(ops.reshape(rows, shape), weights, training))

    def _in_shape(self, sums: Tensor) -> Tensor:
        return ops.reshape(sums, (-1, len(self._features.names), self.output_dim))

    def _shifted(self, ids: Tensor, starts: tuple[int, ...], sizes: tuple[int, ...]) -> Tensor:
        """The rows for ids of shape `(batch, features, bag)`: -1 for padding, -2 for a lost one."""
        own = backend.current()
        first, limits = (own.storage.like(each, ids)[:, None] for each in (starts, sizes))

        def checked() -> Tensor:
            is_beyond = ids >= limits
            is_inside = (ids >= int(self.mask_zero)) & ~is_beyond
            outside = -1 - ops.cast(is_beyond, "int32")
            return ops.where(is_inside, ops.cast(ids + first, "int32"), outside)

        return checked() if self.mask_zero else own.bags.shifted(ids, first, sizes, checked)

    def _rows_by_feature(self, tensors: Sequence[Tensor]) -> list[Rows]:
        """It takes each feature's ids, and then each one's weights."""
        features, bags, parts = self._features, backend.current().bags, []
        count, dtype = len(features.names), compute_dtype(keras_internals.table_of(self))
        for place, (start, size) in enumerate(zip(features.starts, features.sizes, strict=True)):
            rows, _ = batches.flattened(bags, tensors[place], tensors[count + place], dtype)
            ids = self._shifted(ops.reshape(rows.ids, (-1, 1, 1)), (start,), (size,))
            parts.append(Rows(ops.cast(bags.flat(ids), "int32"), None, pooling=rows.pooling))
        return parts

    def _joined(self, training: bool, *tensors: Tensor) -> Tensor:
        """Bags of several kinds or lengths, in one look-up."""
        parts = self._rows_by_feature(tensors)
        if backend.current().bags.needs_plain_ops():  # some converters can't number the bags
            return ops.stack([self._pooled(rows, training) for rows in parts], axis=1)
        pairs = [(rows.ids, rows.pooling) for rows in parts if rows.pooling]
        _check_batches([own.size for _, own in pairs])
        bags = [pooled.bags_of(*pair) * len(pairs) + place for place, pair in enumerate(pairs)]
        weights, dtype = None, compute_dtype(keras_internals.table_of(self))
        if any(own.weights is not None for _, own in pairs):
            weights = ops.concatenate(
                [
                    ops.ones_like(ids, dtype) if own.weights is None else own.weights
                    for ids, own in pairs
                ]
            )
        pooling = Pooling(pairs[0][1].size * len(pairs), ops.concatenate(bags), weights)
        rows = Rows(ops.concatenate([ids for ids, _ in pairs]), None, pooling=pooling)
        return self._in_shape(self._pooled(rows, training))

    def _checked(self, ids: Any, weights: Any) -> tuple[Any, Any]:
        """Two tensors, or two lists with an entry for each feature. They may be symbolic."""
        features, nests = self._features, Mapping | list | tuple
        if weights is not None and (
            not self.combiner or isinstance(ids, nests) != isinstance(weights, nests)
        ):
            raise ValueError(
                "Expected `weights` only with a `combiner`, and in the same form as the ids. "
                f"Received: combiner={self.combiner!r}, and weights in a {type(weights).__name__}."
            )
        if not isinstance(ids, nests):
            shape, count = tuple(ids.shape), len(features.names)
            is_padded = not (getattr(ids, "ragged", False) or getattr(ids, "sparse", False) is True)
            is_padded &= isinstance(ids, keras.KerasTensor) or not backend.current().bags.entries(
                ids
            )
            if not (is_padded and 2 <= len(shape) <= 2 + bool(self.combiner) and shape[1] == count):
                raise ValueError(
                    f"Expected padded ids of shape (batch, {count}), or (batch, {count}, bag) "
                    f"with a `combiner`. Received: shape {shape}. Give other bags in a list."
                )
            batches.check_shapes(ids, weights)
            return ids, weights
        ids = features.in_order("ids", ids)
        weights = features.in_order("weights", {} if weights is None else weights, is_optional=True)
        for name, own, factors in zip(features.names, ids, weights, strict=True):
            shape = tuple(getattr(own, "shape", ()))
            if not (len(shape) == 1 or (len(shape) == 2 and (self.combiner or shape[1] == 1))):
                raise ValueError(
                    f"Expected ids of shape (batch,), or (batch, bag) with a `combiner`, for "
                    f"feature {name!r}. Received: shape {shape}."
                )
            if factors is not None:
                batches.check_shapes(*_as_matrices([own, factors]))
        return ids, weights

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        first = input_shape
        while isinstance(first, Mapping) or isinstance(first[0], list | tuple):
            first = next(iter(first.values() if isinstance(first, Mapping) else first))
        return first[0], len(self._features.names), self.output_dim

    def compute_output_spec(
        self, ids: Any, weights: Any = None, training: bool = False
    ) -> keras.KerasTensor:
        first = keras.tree.flatten(self._checked(ids, weights)[0])[0]
        return keras.KerasTensor(self.compute_output_shape(first.shape), self.compute_dtype)

    # Saving

    def layout(self) -> list[tuple[Feature, int, int]]:
        """For a checkpoint: each feature with its first row and its size."""
        features = self._features
        return list(zip(features.names, features.starts, features.sizes, strict=True))

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store[_SAVED] = np.array([self._features.starts, self._features.sizes])
        if self._features.is_named:
            store[_NAMES] = np.frombuffer(json.dumps(self._features.names).encode(), "uint8")

    def load_own_variables(self, store: Any) -> None:
        """Other features with as many rows in all would get each other's."""
        keys, features, problem = list(store.keys()), self._features, None
        places, names = [list(features.starts), list(features.sizes)], list(features.names)
        if _SAVED in keys and (saved := np.asarray(store[_SAVED]).tolist()) != places:
            problem = (
                f"Expected features that start at the rows {places[0]}, with the sizes "
                f"{places[1]}. Received: {saved[0]} and {saved[1]}."
            )
        saved = json.loads(bytes(store[_NAMES])) if features.is_named and _NAMES in keys else names
        if saved != names:
            problem = f"Expected the features {names}, in that order. Received: {saved}."
        self._refuse_file(store, problem)
        super().load_own_variables({key: store[key] for key in keys if key not in (_SAVED, _NAMES)})

    def get_config(self) -> dict[str, Any]:
        config, features = super().get_config(), self._features
        del config["input_dim"]
        names = {"names": list(features.names)} if features.is_named else {}  # in their order
        shared = [group for group in features.groups if group[1:]]
        return {**config, "input_dims": list(features.sizes), "shared": shared, **names}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "EmbeddingCollection":
        config = dict(config)
        if names := config.pop("names", None):
            config["input_dims"] = dict(zip(names, config["input_dims"], strict=True))
        return super().from_config(config)


def _as_matrices(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [each if each is None or len(each.shape) > 1 else each[:, None] for each in tensors]


def _stacked(matrices: Sequence[Tensor]) -> Tensor:
    """`keras.ops` would cut int64 to 32 bits on torch."""
    _check_batches([each.shape[0] for each in matrices])
    matrices = list(map(batches.as_integers, matrices))
    if any(dtype_of(each) == "int64" for each in matrices):
        with keras_internals.x64():
            return ops.stack([ops.cast(each, "int64") for each in matrices], axis=1)
    return ops.stack(matrices, axis=1)


def _check_batches(sizes: Sequence[Any]) -> None:
    known = [size for size in sizes if isinstance(size, int)]
    if any(a != b for a, b in itertools.pairwise(known)):
        raise ValueError(f"Expected one batch size for all features. Received: {known}")
