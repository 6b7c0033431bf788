"""A look-up that pools its rows."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_sparse_opt.core import keras_internals, precision, settings
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import Tensor, compute_dtype
from keras_sparse_opt.deferred import deferred_table_of
from keras_sparse_opt.layers import batches
from keras_sparse_opt.runtime import backend, dispatch

_COMBINERS = ("sum", "mean", "sqrtn")


@keras.saving.register_keras_serializable("keras_sparse_opt")
class EmbeddingBag(keras.layers.Embedding):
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
        **kwargs: Any,
    ) -> None:
        if combiner not in _COMBINERS:
            raise ValueError(
                f"`combiner` must be one of {_COMBINERS}. Received: combiner={combiner!r}"
            )
        super().__init__(input_dim, output_dim, mask_zero=mask_zero, **kwargs)
        if self.quantization_mode or kwargs.get("quantization_config"):
            EmbeddingBag.quantize(self)  # Keras wraps the instance's method in checks of its own
        self.combiner: str | None = combiner
        self.supports_masking = False
        expected = f"ids in [0, {input_dim}) for `EmbeddingBag` '{self.name}'"
        self._lost_ids = batches.lost_ids(expected, input_dim, mask_zero)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._check_given(args[0] if args else kwargs.get("ids", kwargs.get("keys")))
        return super().__call__(*args, **kwargs)

    def _check_given(self, ids: Any) -> None:
        """Sees the ids before Keras converts them."""
        batches.check_precision(ids, self.input_dim)

    @property
    def _leaves_out_zero(self) -> bool:
        """Whether row 0 is padding."""
        return self.mask_zero

    def call(
        self, ids: Tensor, weights: Tensor | None = None, training: bool | None = None
    ) -> Tensor:
        return backend.current().control.uncompiled(self._look_up, ids, weights, training)

    def _look_up(self, ids: Tensor, weights: Tensor | None, training: bool) -> Tensor:
        own, table = backend.current(), keras_internals.table_of(self)
        is_plain = weights is None and not (self._leaves_out_zero or self.lora_enabled)
        if (
            is_plain
            and not deferred_table_of(table)
            and (sums := own.bags.full_sums(table, ids)) is not None
        ):
            if self.combiner in ("mean", "sqrtn"):
                sums = batches.divided_evenly(sums, ids.shape[1], self.combiner == "sqrtn")
            return own.storage.tensor(sums, self.compute_dtype)
        return self._beside_the_table(self._padded_or_ragged, ids, weights, training)

    def _beside_the_table(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        table = keras_internals.table_of(self)
        with keras_internals.no_autocast(), precision.keeping_float64([table]):
            return backend.current().storage.call_on_device_of(table, function, *arguments)

    def _padded_or_ragged(self, ids: Tensor, weights: Tensor | None, training: bool) -> Tensor:
        dtype = compute_dtype(keras_internals.table_of(self))
        rows, shape = batches.flattened(backend.current().bags, ids, weights, dtype)
        sums = self._pooled(rows, training)
        return sums if shape is None else ops.reshape(sums, (*shape, self.output_dim))

    def _pooled(self, given: Rows, training: bool) -> Tensor:
        own = backend.current()
        rows = batches.masked(own.bags, given, self._leaves_out_zero, self.input_dim)
        if training is True and not rows.inside:
            rows.ids = own.bags.after_check(rows.ids, given.ids, self._lost_ids)
        sums = self._sums(own, rows)
        if self.combiner in ("mean", "sqrtn"):
            sums = batches.divided(own.rows, sums, rows, self.input_dim, self.combiner == "sqrtn")
        return own.storage.tensor(sums, self.compute_dtype)

    def _sums(self, own: backend.Backend, rows: Rows) -> Tensor:
        assert rows.pooling
        table = keras_internals.table_of(self)
        if self.lora_enabled:
            return own.bags.plain_sums(self.embeddings, rows, compute_dtype(table))
        deferred = deferred_table_of(table)
        if deferred and deferred.can_look_up(rows.ids, rows.pooling.weights):
            return deferred.pool(rows)
        read = functools.partial(dispatch.read_stored, own, table, settings.forced_path())
        return own.bags.pool(table, rows, read)

    def compute_mask(self, inputs: Tensor, mask: Any = None) -> None:
        return None

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*input_shape[:-1], self.output_dim)

    def compute_output_spec(
        self, ids: Any, weights: Any = None, training: bool = False
    ) -> keras.KerasTensor:
        batches.check_shapes(ids, weights)
        return keras.KerasTensor(self.compute_output_shape(ids.shape), self.compute_dtype)

    def quantize(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            f"Expected a float table in `{type(self).__name__}` '{self.name}'. Received: a request "
            "to quantize it. Use a 16-bit dtype, or load its weights into an `Embedding`."
        )

    def _refuse_file(self, store: Any, problem: str | None) -> None:
        """Raises if there is a problem. Keras then asks again under the layer's other names, with
        an empty store, and shows only the last error."""
        if store.keys():
            self._problem_of_file = problem
        if problem := getattr(self, "_problem_of_file", problem):
            raise ValueError(f"{problem} Load the model that was saved, and call `kso.warm_start`.")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "combiner": self.combiner}
