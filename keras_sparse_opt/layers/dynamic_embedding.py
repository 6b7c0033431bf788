"""A table for raw ids."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.core import checks
from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.layers.base import TableLayer
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.tables import pooling
from keras_sparse_opt.tables.id_maps import Features
from keras_sparse_opt.tables.keys import MOST_KEYS, Keys, Usage


@keras.saving.register_keras_serializable("keras_sparse_opt")
class DynamicEmbedding(TableLayer):
    """Looks up raw ids, and gives new ones rows of their own while it trains.

    Admitted ids never collide. The others share one fallback row, which trains too. The padding
    key gives zeros. `kso.evict` frees rows.

    Args:
        capacity: The most keys that have a row at a time. Nearly all find one up to 90% of it.
        output_dim: The width of a row.
        min_count: How often a key must be seen in training to get a row.
        combiner: `None` for a vector for each key, or that of `EmbeddingBag` to pool the last axis.
        mask_zero: Without a combiner, it gives Keras a mask of the keys that aren't padding.
        sharded: Under `DataParallel`, each process or device has a share of the rows.
        **kwargs: `Embedding`'s other arguments.

    Call arguments:
        keys: What `kso.keys` gives: int32s of shape `(batch, ..., 2)`, or ragged bags of them.
        weights: With a combiner, one number for each key.

    Example:

    >>> layer = kso.layers.DynamicEmbedding(100, 4, min_count=2)
    >>> _ = layer(kso.keys(["shoes", "hat", "shoes", 2**60]), training=True)
    >>> print(layer.usage(), (layer.items()[0] == kso.keys(["shoes"])).all())
    Usage(used=1, capacity=100, no_room=0, steps=1) True
    """

    _id_map: Keys
    capacity: Any = checks.Fixed()
    min_count: Any = checks.Fixed()

    def __init__(
        self,
        capacity: int,
        output_dim: int,
        min_count: int = 1,
        combiner: str | None = None,
        mask_zero: bool = False,
        sharded: bool = False,
        **kwargs: Any,
    ) -> None:
        capacity = checks.at_least(1, MOST_KEYS)("capacity", capacity)
        keys = Keys(Features.of([capacity], ()), min_count, is_stacked=False)
        super().__init__(keys, output_dim, combiner, mask_zero, sharded, **kwargs)
        self.capacity, self.min_count = capacity, keys.min_count
        self.supports_masking = mask_zero and not combiner

    def call(
        self, keys: Tensor, weights: Tensor | None = None, training: bool | None = None
    ) -> Tensor:
        return super().call(keys, weights, training)

    def _look_up(self, ids: Tensor, weights: Tensor | None, training: Any) -> Tensor:
        self._check_weights(weights)
        if self.combiner:
            return super()._look_up(ids, weights, training)
        if current_backend().bags.entries(ids):
            raise ValueError(
                "Expected padded keys. Received: ragged ones, which need a `combiner`."
            )
        vectors = super()._look_up(ops.reshape(ids, (-1, 1, 2)), None, training)
        return pooling.laid_out_as(ids, vectors, self.output_dim)

    def _check_weights(self, weights: Any) -> None:
        if weights is not None and not self.combiner:
            raise ValueError("Expected `weights` only with a `combiner`. Received: combiner=None")

    def compute_mask(self, inputs: Tensor, mask: Any = None) -> Tensor | None:
        return ops.any(ops.not_equal(inputs, 0), axis=-1) if self.supports_masking else None

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*input_shape[: -2 if self.combiner else -1], self.output_dim)

    def compute_output_spec(
        self, keys: Any, weights: Any = None, training: bool = False
    ) -> keras.KerasTensor:
        self._check_weights(weights)
        if self.combiner:
            pooling.check_shapes(tuple(keys.shape[:-1]), weights)
        return keras.KerasTensor(self.compute_output_shape(keys.shape), self.compute_dtype)

    def usage(self) -> Usage:
        """Returns how full the table is. Scans every key."""
        self.build()
        return self._id_map.usage(0)

    def items(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the keys that have a row, as `kso.keys` gives them, and their vectors."""
        self.build()
        return self._id_map.items(0)

    def set_items(self, keys: Tensor, vectors: Tensor) -> None:
        """Gives each of some keys a row, whatever its count, and sets that row's vector.

        The state of our optimizers for those rows starts afresh. If a key finds no room, this
        raises with nothing written.

        Args:
            keys: Distinct keys from `kso.keys`, of shape `(n, 2)`.
            vectors: Numbers of shape `(n, output_dim)`.
        """
        self.build()
        self._id_map.set_items(0, keys, vectors)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "capacity": self.capacity, "min_count": self.min_count}
