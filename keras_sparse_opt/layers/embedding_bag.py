"""A look-up that pools its rows."""

from typing import Any

import keras

from keras_sparse_opt.core import checks
from keras_sparse_opt.layers.base import COMBINERS, TableLayer
from keras_sparse_opt.tables import pooling
from keras_sparse_opt.tables.id_maps import IdMap


@keras.saving.register_keras_serializable("keras_sparse_opt")
class EmbeddingBag(TableLayer):
    """Looks up bags of ids, and gives one vector for each bag.

    It does the work of `Embedding` and a pooling layer, but never builds their tensor of shape
    `(batch, bag, output_dim)`. An id outside `[0, input_dim)` is left out, so -1 can pad a bag. A
    bag that has no ids, or whose divisor is zero, gives zeros.

    Args:
        input_dim: The number of rows.
        output_dim: The width of a row.
        combiner: What the weighted sum of a bag's rows is divided by. "sum": nothing. "mean": the
            sum of the weights. "sqrtn": the root of the sum of their squares.
        mask_zero: Id 0 is left out too.
        sharded: Under `DataParallel`, each process or device has a share of the rows.
        **kwargs: `Embedding`'s other arguments.

    Call arguments:
        ids: Integers of shape `(batch, ..., bag)`, or a ragged or sparse matrix of them.
        weights: One number for each id, in a tensor of the same kind. By default, 1.

    Example:

    >>> table = keras.ops.array([[1.0], [2.0], [6.0]])
    >>> layer = kso.layers.EmbeddingBag(3, 1, "mean", weights=table)
    >>> bags = keras.ops.array([[1, 2], [0, -1], [-1, -1]])
    >>> print(keras.ops.convert_to_numpy(layer(bags)).ravel())
    [4. 1. 0.]
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        combiner: str = "mean",
        mask_zero: bool = False,
        sharded: bool = False,
        **kwargs: Any,
    ) -> None:
        checks.choice(*COMBINERS)("combiner", combiner)
        super().__init__(IdMap(input_dim), output_dim, combiner, mask_zero, sharded, **kwargs)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*input_shape[:-1], self.output_dim)

    def compute_output_spec(
        self, ids: Any, weights: Any = None, training: bool = False
    ) -> keras.KerasTensor:
        pooling.check_shapes(tuple(ids.shape), weights)
        return keras.KerasTensor(self.compute_output_shape(ids.shape), self.compute_dtype)
