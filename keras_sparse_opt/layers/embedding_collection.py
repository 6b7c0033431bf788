"""Many features' tables in one variable."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.core import checks, interrupts, keras_internals
from keras_sparse_opt.core.tensors import Tensor, dtype_of, is_tensor_or_variable
from keras_sparse_opt.layers.base import TableLayer
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.tables import pooling
from keras_sparse_opt.tables.id_maps import Feature, Features, Offsets
from keras_sparse_opt.tables.keys import Keys, Usage
from keras_sparse_opt.tables.table import Table


@keras.saving.register_keras_serializable("keras_sparse_opt")
class EmbeddingCollection(TableLayer):
    """Looks up many features at once, in tables that are stacked in one variable.

    It gives a tensor of shape `(batch, features, output_dim)`. An id outside its own feature's
    range is left out, as in `EmbeddingBag`, so -1 stands for a missing value.

    Args:
        input_dims: Each feature's number of rows, in a list, or in a dict by name.
        output_dim: The width of all rows.
        combiner: `None` for one id a feature, or that of `EmbeddingBag` for bags.
        mask_zero: Each feature's id 0 is left out too.
        shared: Groups of features that have one table, such as `[["item", "history"]]`.
        raw_ids: It takes keys from `kso.keys`, and `input_dims` are the features' capacities. Each
            feature then admits ids of its own, as a `DynamicEmbedding` does.
        min_count: With `raw_ids`, how often a key must be seen in training to get a row.
        sharded: Under `DataParallel`, each process or device has a share of the rows.
        **kwargs: `Embedding`'s other arguments. They apply to the whole variable.

    Call arguments:
        ids: Integers of shape `(batch, features)`, or `(batch, features, bag)`. Or a list or dict
            that has for each feature a vector, or a padded, ragged or sparse matrix of bags.
            Keys have one more axis, of 2.
        weights: With a combiner, one number for each id, in the same form. A dict may lack some.

    Example:

    >>> layer = kso.layers.EmbeddingCollection({"user": 2, "item": 3}, 1)
    >>> layer.set_table("user", [[1.0], [2.0]])
    >>> layer.set_table("item", [[10.0], [20.0], [30.0]])
    >>> print(keras.ops.convert_to_numpy(layer(keras.ops.array([[1, 0], [2, 2]])))[..., 0])
    [[ 2. 10.]
     [ 0. 30.]]
    """

    min_count: Any = checks.Fixed()

    def __init__(
        self,
        input_dims: Sequence[int] | Mapping[str, int],
        output_dim: int,
        combiner: str | None = None,
        mask_zero: bool = False,
        shared: Sequence[Sequence[Feature]] = (),
        raw_ids: bool = False,
        min_count: int = 1,
        sharded: bool = False,
        **kwargs: Any,
    ) -> None:
        features = Features.of(input_dims, shared, raw_ids := checks.flag("raw_ids", raw_ids))
        if mask_zero if raw_ids else min_count != 1:
            raise ValueError(
                "Expected `min_count` only with `raw_ids`, and `mask_zero` only without. Received: "
                f"{raw_ids=}, {min_count=}, {mask_zero=}. To leave out a raw id of 0, pass "
                "`padding=0` to `kso.keys`."
            )
        id_map = Keys(features, min_count, True) if raw_ids else Offsets(features, mask_zero)
        super().__init__(id_map, output_dim, combiner, mask_zero, sharded, **kwargs)
        self._features, self.raw_ids, self.min_count = features, raw_ids, int(min_count)

    def rows_of(self, feature: Feature) -> range:
        """Returns the rows of `embeddings` that hold a feature's table, as for `frozen_rows`."""
        rows = self._features.rows_of(feature)
        return range(rows.start, rows.stop + self.raw_ids)  # with the fallback row

    def usage(self, feature: Feature) -> Usage:
        """Returns how full a feature's table of raw ids is. Scans its keys."""
        return self._built_map("usage", True).usage(feature)

    def items(self, feature: Feature) -> tuple[np.ndarray, np.ndarray]:
        """Returns a feature's keys that have a row, as `kso.keys` gives them, and their vectors."""
        return self._built_map("items", True).items(feature)

    def set_items(self, feature: Feature, keys: Tensor, vectors: Tensor) -> None:
        """Admits some keys of a feature and sets their vectors, as `DynamicEmbedding` does."""
        self._built_map("set_items", True).set_items(feature, keys, vectors)

    def get_table(self, feature: Feature) -> np.ndarray:
        """Returns a copy of one feature's table."""
        rows = self._built_map("get_table", False).features.rows_of(feature)
        return Table(self).export_rows(np.arange(rows.start, rows.stop))

    def set_table(self, feature: Feature, values: Any) -> None:
        """Sets one feature's table. The optimizer's state for it stays as it is."""
        rows = self._built_map("set_table", False).features.rows_of(feature)
        if (shape := tuple(np.shape(values))) != (len(rows), self.output_dim):
            raise ValueError(
                f"Expected values of shape {len(rows), self.output_dim} for feature {feature!r}. "
                f"Received: shape {shape}. Nothing was written."
            )
        values = ops.convert_to_numpy(values) if is_tensor_or_variable(values) else values
        with interrupts.held_back():
            Table(self).import_rows(np.arange(rows.start, rows.stop), values)

    def _built_map(self, method: str, needs_keys: bool) -> Any:
        if self.raw_ids != needs_keys:
            raise ValueError(
                f"Expected raw_ids={needs_keys} for `{method}`. Received: '{self.name}', with "
                f"raw_ids={self.raw_ids}. Use "
                + ("`items` and `set_items`." if self.raw_ids else "`get_table` and `set_table`.")
            )
        self.build()
        return self._id_map

    # Look-ups

    def _check_given(self, ids: Any) -> None:
        features = self._features
        if not isinstance(ids, Mapping | list | tuple):
            return self._id_map.check(ids, max(features.sizes), False)
        for each, size in zip(features.in_order("ids", ids), features.sizes, strict=True):
            self._id_map.check(each, size, False)

    def _look_up(self, ids: Any, weights: Any, training: Any) -> Tensor:
        layout, bags = (-1, len(self._features.names), self.output_dim), current_backend().bags
        ids, weights = self._checked(ids, weights)
        if isinstance(ids, list):
            ids, weights = _as_matrices(ids, self.raw_ids), _as_matrices(weights)
            lengths = {None if bags.entries(each) else each.shape[1] for each in ids}
            is_weighted = {each is not None for each in weights}
            if None in lengths or len(lengths) > 1 or len(is_weighted) > 1:
                return ops.reshape(self._joined(ids, weights, training), layout)
            ids = _stacked(ids)
            weights = ops.stack(weights, axis=1) if True in is_weighted else None
        if len(ids.shape) == 2 + self.raw_ids:
            ids, weights = ids[:, :, None], None if weights is None else weights[..., None]
        rows = self._id_map.rows_of(ids, training)
        shape = -1, rows.shape[2]
        if not (isinstance(shape[1], int) and shape[1]):
            shape = ops.shape(rows)[0] * layout[1], ops.shape(rows)[2]
        weights = None if weights is None else ops.reshape(weights, shape)
        sums = self._pooler.padded(Table(self), ops.reshape(rows, shape), weights, training)
        return ops.reshape(sums, layout)

    def _checked(self, ids: Any, weights: Any) -> tuple[Any, Any]:
        """Returns two tensors, or two lists with an entry for each feature, symbolic or not."""
        features, nests = self._features, Mapping | list | tuple
        rank, key = (-1, ", 2") if self.raw_ids else (None, "")
        if weights is not None and (
            not self.combiner or isinstance(ids, nests) != isinstance(weights, nests)
        ):
            raise ValueError(
                "Expected `weights` only with a `combiner`, and in the same form as the ids. "
                f"Received: combiner={self.combiner!r}, and weights in a {type(weights).__name__}."
            )
        if not isinstance(ids, nests):
            shape, count = tuple(ids.shape)[:rank], len(features.names)
            is_padded = not (getattr(ids, "ragged", False) or getattr(ids, "sparse", False) is True)
            if not isinstance(ids, keras.KerasTensor):
                is_padded &= not current_backend().bags.entries(ids)
            if not (is_padded and 2 <= len(shape) <= 2 + bool(self.combiner) and shape[1] == count):
                raise ValueError(
                    f"Expected padded ids of shape (batch, {count}{key}), or (batch, {count}, "
                    f"bag{key}) with a `combiner`. Received: shape {tuple(ids.shape)}. Give other "
                    "bags in a list."
                )
            pooling.check_shapes(shape, weights)
            return ids, weights
        ids = features.in_order("ids", ids)
        weights = features.in_order("weights", {} if weights is None else weights, is_optional=True)
        for name, bags, factors in zip(features.names, ids, weights, strict=True):
            shape = (given := tuple(getattr(bags, "shape", ())))[:rank]
            if not (len(shape) == 1 or (len(shape) == 2 and (self.combiner or shape[1] == 1))):
                raise ValueError(
                    f"Expected ids of shape (batch{key or ','}), or (batch, bag{key}) with a "
                    f"`combiner`, for feature {name!r}. Received: shape {given}."
                )
            if factors is not None:
                pooling.check_shapes((*shape, 1)[:2], *_as_matrices([factors]))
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

    def get_config(self) -> dict[str, Any]:
        config, features = super().get_config(), self._features
        names = {"names": list(features.names)} if features.is_named else {}  # in their order
        shared = [group for group in features.groups if group[1:]]
        config |= {"raw_ids": True, "min_count": self.min_count} if self.raw_ids else {}
        return {**config, "input_dims": list(features.sizes), "shared": shared, **names}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "EmbeddingCollection":
        config = dict(config)
        if names := config.pop("names", None):
            config["input_dims"] = dict(zip(names, config["input_dims"], strict=True))
        return super().from_config(config)


def _as_matrices(tensors: Sequence[Tensor | None], are_keys: bool = False) -> list[Tensor | None]:
    return [t if t is None or len(t.shape) > 1 + are_keys else t[:, None] for t in tensors]


def _stacked(matrices: Sequence[Tensor]) -> Tensor:
    """Stacks the features' ids and keeps int64, which `keras.ops` would cut on torch."""
    pooling.check_batches([each.shape[0] for each in matrices])
    matrices = list(map(pooling.as_integers, matrices))
    if any(dtype_of(each) == "int64" for each in matrices):
        with keras_internals.x64():
            return ops.stack([ops.cast(each, "int64") for each in matrices], axis=1)
    return ops.stack(matrices, axis=1)
