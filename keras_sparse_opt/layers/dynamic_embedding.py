"""A table for raw ids."""

import functools
import warnings
import weakref
from typing import Any, NamedTuple

import keras
import numpy as np
import xxhash
from keras import initializers, ops

from keras_sparse_opt.core import checks, keras_internals
from keras_sparse_opt.core.key_format import REFUSED, look_like_ids, may_be_hashes
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of
from keras_sparse_opt.layers import batches, calls
from keras_sparse_opt.layers.embedding_bag import EmbeddingBag
from keras_sparse_opt.layers.key_table import KeyTable, shapes_for
from keras_sparse_opt.parts import row_reset
from keras_sparse_opt.runtime import backend
from keras_sparse_opt.runtime.bags import Alarm
from keras_sparse_opt.runtime.patches import Patches, before_assign

_TICKED = "_keras_sparse_opt_ticked"
_KEY_FORMAT = "key_format"  # in a saved file. One that lacks it has hashed strings of digits.
_SAMPLE = 16  # the keys of a batch that tell whether it has plain ids
_told_of_digits: "weakref.WeakSet[keras.Layer]" = weakref.WeakSet()
# These give each row what they would give it in a table of any size.
_BY_ELEMENT = (
    *(initializers.RandomUniform, initializers.RandomNormal, initializers.TruncatedNormal),
    *(initializers.Zeros, initializers.Ones),
)


class Usage(NamedTuple):
    """How full a `DynamicEmbedding` is.

    Attributes:
        used: The rows that have a key.
        no_room: The keys that have been due a row, and found none.
        steps: The training steps that the layer has seen.
    """

    used: int
    capacity: int
    no_room: int
    steps: int


@keras.saving.register_keras_serializable("keras_sparse_opt")
class DynamicEmbedding(EmbeddingBag):
    """Looks up raw ids, and gives new ones rows of their own while it trains.

    Two keys never share a row of their own. All keys that have none use one more row, which trains
    too. The padding key gives zeros. `kso.evict` frees rows.

    Args:
        capacity: The most keys that have a row at a time. Nearly all find one up to 90% of it.
        output_dim: The width of a row.
        min_count: How often a key must be seen in training to get a row.
        combiner: `None` for a vector for each key, or that of `EmbeddingBag` to pool the last axis.
        mask_zero: Without a combiner, it gives Keras a mask of the keys that aren't padding.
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

    _leaves_out_zero = False  # row 0 is like any other

    def __init__(
        self,
        capacity: int,
        output_dim: int,
        min_count: int = 1,
        combiner: str | None = None,
        mask_zero: bool = False,
        **kwargs: Any,
    ) -> None:
        capacity = checks.at_least(1, 2**29)("capacity", capacity)
        min_count = checks.at_least(1, REFUSED - 1)("min_count", min_count)
        if refused := [name for name in ("weights", "lora_rank") if kwargs.get(name) is not None]:
            raise ValueError(
                f"Expected no {refused} for `DynamicEmbedding`, whose rows change their keys. "
                "Received: a value. To carry a table over, use `kso.warm_start`."
            )
        pooling = "sum" if combiner is None else combiner
        super().__init__(capacity + 1, output_dim, pooling, mask_zero, **kwargs)
        self.capacity, self.min_count, self.combiner = capacity, min_count, combiner
        self.supports_masking = mask_zero and not combiner
        message = (
            f"A key has found no room in `DynamicEmbedding` '{self.name}', and uses the shared "
            "row. Free rows with `kso.evict`, or move to more with `kso.warm_start`."
        )
        self._no_room = Alarm(message, lambda count: count > 0)
        self._plain_ids = Alarm(
            f"Expected keys for '{self.name}'. Received: a batch that looks like pairs of plain "
            "ids, so each pair would be one id. Pass the ids through `kso.keys`.",
            look_like_ids,
        )

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        dtype, variables = backend.current().storage.narrow_integer, []
        for name, shape in shapes_for(self.capacity, self.min_count).items():
            variables.append(
                self.add_weight(
                    shape=shape, initializer="zeros", dtype=dtype, trainable=False, name=name
                )
            )
        self._key_variables = variables
        super().build(input_shape)
        before_assign(Patches(), variables[0], self._before_new_keys)

    def _before_new_keys(self, keys: Any) -> None:
        """`set_weights` may take rows from their keys, whose state no later key must inherit."""
        variable, storage = self._key_variables[0], backend.current().storage
        is_traced = backend.current().control.is_tracing(variable)
        if is_traced or not storage.is_current(variable) or np.shape(keys) != variable.shape:
            return
        old, new = variable.numpy(), ops.convert_to_numpy(keys)
        rows = np.flatnonzero(old.any(axis=1) & (old != new).any(axis=1))
        if rows.size:
            has_key = new[rows].any(axis=1)
            row_reset.follow_keys(self.embeddings, rows[~has_key], rows[has_key])

    @property
    def _table(self) -> KeyTable:
        self.build()
        keys, last_used, counts, totals = self._key_variables
        return KeyTable(keys, last_used, counts, totals, self.min_count, self._no_room)

    # Look-ups

    def _check_given(self, keys: Any) -> None:
        is_tensor = hasattr(keys, "shape") and hasattr(keys, "dtype")
        shape = tuple(keys.shape) if is_tensor else ()
        dtype, rank = batches.dtype_name(keys), 3 if self.combiner else 2
        if dtype != "int32" or len(shape) < rank or shape[-1] != 2:
            received = f"{dtype} of shape {shape}" if is_tensor else f"a {type(keys).__name__}"
        elif isinstance(keys, np.ndarray) and look_like_ids(keys.reshape(-1, 2)[:_SAMPLE]):
            received = "pairs of plain ids"
        else:
            return
        axes = "batch, ..., bag, 2" if self.combiner else "batch, ..., 2"
        raise ValueError(
            f"Expected keys for '{self.name}': int32 of shape ({axes}). Received: {received}. Pass "
            'the ids through `kso.keys`, and give the model a `keras.Input(..., dtype="int32")`.'
        )

    def rematerialized_call(self, layer_call: Any, *args: Any, **kwargs: Any) -> Any:
        """A second run would count the keys again, and there is nothing to gain from one."""
        return layer_call

    def call(
        self, keys: Tensor, weights: Tensor | None = None, training: bool | None = None
    ) -> Tensor:
        return backend.current().control.uncompiled(self._call, keys, weights, training)

    def _call(self, keys: Tensor, weights: Tensor | None, training: bool | None) -> Tensor:
        vectors = self._by_keys(keys, weights, training)
        if training is None and self.trainable:
            return calls.on_gradient(vectors, functools.partial(_refuse_gradient, self.name))
        return vectors

    def _by_keys(self, keys: Tensor, weights: Tensor | None, training: Any) -> Tensor:
        own, trains = backend.current(), bool(training and self.trainable)
        self._check_weights(weights)
        if trains and own.replicas.see_different_batches():
            raise NotImplementedError(
                f"Expected one copy of `DynamicEmbedding` '{self.name}' in training. Received: "
                "several replicas, which would each admit other keys. Train it on one device or "
                "under JAX's `DataParallel`, or freeze it."
            )
        if trains:
            calls.check_runs_once(self)
        ticks = trains and self._is_first_in_its_pass()

        def rows_of(keys: Tensor) -> Tensor:
            keys = ops.reshape(keys, (-1, 2))
            rows = self._table.rows_of(keys, trains, ticks)
            return own.bags.after_check(rows, keys[:_SAMPLE], self._plain_ids) if training else rows

        if entries := own.bags.entries(keys):
            if not self.combiner:
                raise ValueError(
                    "Expected padded keys. Received: ragged ones, which need a `combiner`."
                )
            ids = own.bags.with_values(keys, self._beside_the_table(rows_of, entries.values))
            return self._look_up(ids, weights, False)
        ids = self._beside_the_table(rows_of, keys)
        if self.combiner:
            return self._look_up(batches.laid_out_as(keys, ids), weights, False)
        return batches.laid_out_as(keys, self._look_up(ids[:, None], None, False), self.output_dim)

    def _is_first_in_its_pass(self) -> bool:
        """Several features may share the layer."""
        if (running := keras_internals.forward_pass()) is None:
            return True
        seen = vars(running).setdefault(_TICKED, [])
        seen.append(id(self))
        return seen.count(id(self)) == 1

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
            batches.check_shapes(keras.KerasTensor(keys.shape[:-1]), weights)
        return keras.KerasTensor(self.compute_output_shape(keys.shape), self.compute_dtype)

    # The keys that it holds

    def usage(self) -> Usage:
        """It reads all the keys, so it is for now and then."""
        table = self._table
        steps, no_room = table.totals.numpy().tolist()
        if no_room:
            self._no_room.warn()
        return Usage(len(_used(table)), self.capacity, no_room, steps)

    def items(self) -> tuple[np.ndarray, np.ndarray]:
        """The keys that have a row, as `kso.keys` gives them, and those rows."""
        rows = _used(self._table)
        return self._table.keys.numpy()[rows].astype("int32"), self.embeddings.numpy()[rows]

    def steps_seen(self) -> int:
        return int(self._table.totals.numpy()[0])

    def idle_rows(self, idle_steps: int) -> np.ndarray:
        """For `evict`: the rows whose keys have missed at least that many steps."""
        usage, rows = self.usage(), _used(self._table)
        return rows[usage.steps - self._table.last_used.numpy()[rows] >= idle_steps]

    def free_values(self, rows: np.ndarray) -> list[tuple[Variable, np.ndarray]]:
        """For `evict`: what each variable holds in those rows once they are free, the table last.

        The weights follow from the rows and the step, so a run that is resumed draws the same.
        """
        table, initializer = keras_internals.table_of(self), self.embeddings_initializer
        if isinstance(initializer, initializers.Initializer) and hasattr(initializer, "seed"):
            config = initializer.get_config()
            facts = f"{config.get('seed')} {self.steps_seen()}".encode() + rows.tobytes()
            initializer = type(initializer).from_config(
                {**config, "seed": xxhash.xxh32_intdigest(facts) >> 1}
            )
        is_constant = type(initializer) is initializers.Constant and np.ndim(initializer.value) < 2
        if is_constant or type(initializer) in _BY_ELEMENT:
            count = 2 ** len(rows).bit_length()  # few shapes to compile
            places = np.arange(len(rows))
        else:
            count, places = self.input_dim, rows
        weights = ops.convert_to_numpy(initializer((count, self.output_dim), dtype_of(table)))
        zeros = [(v, np.zeros((len(rows), *v.shape[1:]), "int32")) for v in self._table[:2]]
        return [*zeros, (table, weights[places])]

    def moved_from(self, old: "DynamicEmbedding") -> tuple[np.ndarray, list[tuple[Variable, Any]]]:
        """For `warm_start`: each row's id in the old layer, and the other variables' values."""
        return self._table.moved_from(old._table)

    # Saving

    def enable_lora(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            f"Expected no LoRA on `DynamicEmbedding` '{self.name}', whose rows change their keys."
        )

    def save_own_variables(self, store: Any) -> None:
        keras.Layer.save_own_variables(self, store)
        store[_KEY_FORMAT] = np.array(2)

    def load_own_variables(self, store: Any) -> None:
        names = list(store.keys())
        arrays = {name: store[name] for name in sorted(names) if name != _KEY_FORMAT}
        shapes = [tuple(array.shape) for array in arrays.values()]
        expected = [tuple(variable.shape) for variable in self.weights]
        problem = f"Expected arrays of the shapes {expected} for '{self.name}'. Received: {shapes}."
        self._refuse_file(store, None if shapes == expected else problem)
        keras.Layer.load_own_variables(self, arrays)
        if _KEY_FORMAT not in names:
            self.note_hashed_digits(keras_internals.model_in_transit() or self)

    def note_hashed_digits(self, model: keras.Layer) -> None:
        """For keys that version 0.3 has saved: warns, once for the model, if any may be of text."""
        if model not in _told_of_digits and may_be_hashes(self._table.keys.numpy()):
            _told_of_digits.add(model)
            warnings.warn(
                f"The keys of '{self.name}' were saved by version 0.3, in which '7' and 7 were "
                "two ids. If it was trained on strings of digits, get its keys from "
                '`kso.keys(..., digits="text")`, or those ids will all count as new.',
                stacklevel=2,
            )

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), "capacity": self.capacity, "min_count": self.min_count}
        del config["input_dim"]
        return config


def _used(table: KeyTable) -> np.ndarray:
    keys = table.keys.numpy()
    return np.flatnonzero(keys[:, 0] | keys[:, 1])


def _refuse_gradient(name: str) -> None:
    raise ValueError(
        f"Expected `training` for `DynamicEmbedding` '{name}', which admits keys only in training. "
        f"Received: a gradient through a call that had none. {calls.PASS_TRAINING} To train its "
        "rows and admit no keys, pass `training=False`."
    )
