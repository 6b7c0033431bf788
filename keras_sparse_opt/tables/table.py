"""An embedding layer's rows: the one way to read them, and all the arrays that go with them."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.core import keras_internals, stock
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.shards import is_local, shard_of, whole_shape
from keras_sparse_opt.core.tensors import Tensor, Variable, compute_dtype, dtype_of, keeping_float64
from keras_sparse_opt.deferred.table import deferred_table_of, reset_rows
from keras_sparse_opt.optimizers.interface import RowOptimizer, state_in
from keras_sparse_opt.rules.formula import DEQUANTIZED
from keras_sparse_opt.runtime import dispatch
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.engine import Read, ReadKind, forced_path
from keras_sparse_opt.runtime.row_access import is_inside
from keras_sparse_opt.state.moving import read_rows, row_writer
from keras_sparse_opt.state.rows import RowArrays
from keras_sparse_opt.state.table import live_states
from keras_sparse_opt.tables import initial, quantizing

# A function from a first row and a count to those vectors, for use in a loop.
Scanner: TypeAlias = Callable[[Any, Any], Tensor]

# What Keras adds to an `Embedding` that is quantized or has LoRA, with an entry for each row.
_KERAS_ARRAYS = "embeddings_scale", "embeddings_zero", "lora_embeddings_a"

# The layers that keep arrays for the rows of their `table`, and list them in `_row_arrays()`.
followers: "weakref.WeakSet[keras.Layer]" = weakref.WeakSet()


class Table:
    """A view of one built `Embedding`, Keras's or ours. Its readers catch up and dequantize.

    Attributes:
        variable: The weights as they are stored.
        id_map: That of one of our layers, and otherwise `None`.
    """

    def __init__(self, layer: keras.layers.Embedding) -> None:
        self.layer = layer
        self.id_map: Any = getattr(layer, "_id_map", None)
        self.variable: Variable = keras_internals.table_of(layer)

    # In a step

    def beside(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Calls a function on the table's device, with the table's own precision."""
        with keras_internals.no_autocast(), keeping_float64([self.variable]):
            return current_backend().storage.call_on_device_of(self.variable, function, *arguments)

    def gather(self, rows: Tensor) -> Tensor:
        """Returns the vectors of some rows, all of which are in the table."""
        if self.layer.quantization_mode:
            return self.beside(keras.layers.Embedding.quantized_call, self.layer, rows)
        if is_local(self.variable):
            fetched = current_backend().shards.fetched
            return self.beside(lambda at: fetched(self.variable, Rows(at, None), self._take), rows)
        return self.beside(self._take, rows)

    def _take(self, rows: Tensor) -> Tensor:
        if is_local(self.variable) and not deferred_table_of(self.variable):
            found = current_backend().bags.full_sums(self.variable, rows[:, None])  # it prefetches
            if found is not None:
                return found
        matrix = self.layer.embeddings if self.layer.lora_enabled else self.variable
        return ops.take(matrix, rows, axis=0)

    def scanner(self) -> Scanner:
        if self.layer.quantization_mode:
            return lambda first, count: self.gather(ops.arange(0, count, dtype="int32") + first)
        return scanner_of(current_backend().storage.tensor(self.layer.embeddings))

    def sums(self, rows: Rows) -> Tensor:
        """Returns each bag's weighted sum of vectors. A row outside the table is left out."""
        backend, variable = current_backend(), self.variable
        assert rows.pooling
        weights = rows.pooling.weights
        if self.layer.lora_enabled:
            return backend.bags.plain_sums(self.layer.embeddings, rows, compute_dtype(variable))
        if self.layer.quantization_mode:
            return self._quantized_sums(rows)
        if is_local(variable):
            return backend.shards.fetched(variable, rows, self._take)
        if shard := shard_of(variable):  # the rows that even out the shards are outside too
            rows = dataclasses.replace(rows, ids=ops.where(rows.ids < shard.size, rows.ids, -1))
        deferred = deferred_table_of(variable)
        if deferred and deferred.can_look_up(rows.ids, weights):
            return deferred.pool(rows)
        read = functools.partial(dispatch.read_stored, backend, variable, forced_path())
        return backend.bags.pool(variable, rows, read)

    def _quantized_sums(self, rows: Rows) -> Tensor:
        backend, variables = current_backend(), [self.variable, self.layer.embeddings_scale]
        scope, forced = keras_internals.stateless_scope(), forced_path()
        assert rows.pooling

        def read(kind: ReadKind, rows: Rows) -> Tensor:
            with keras_internals.back_in(scope):  # the backward pass calls it too
                return dispatch.read(backend, Read(kind, DEQUANTIZED, variables, rows), forced)

        if backend.bags.needs_plain_ops():  # each row's scale joins its weight in the bag
            codes, scales = map(backend.storage.read, variables)
            scales = backend.rows.take(
                scales, ops.where(is_inside(rows.ids, codes.shape[0]), rows.ids, 0)
            )
            weights = 1.0 if rows.pooling.weights is None else rows.pooling.weights
            pooling = rows.pooling._replace(weights=weights / ops.cast(scales, "float32"))
            return backend.bags.plain_sums(codes, Rows(rows.ids, None, pooling=pooling), "float32")
        if rows.pooling.weights is None:  # then nothing has a gradient
            return read("sum", rows)
        return backend.bags.pool(self.variable, rows, read, variables[1:])

    def full_sums(self, rows: Tensor) -> Tensor | None:
        """Returns `sums` for a matrix of rows by the backend's short cut, if there is one."""
        variable = self.variable
        is_plain = not (
            self.layer.lora_enabled or deferred_table_of(variable) or shard_of(variable)
        )
        return current_backend().bags.full_sums(variable, rows) if is_plain else None

    # Between steps

    def followers(self) -> list[keras.Layer]:
        return [layer for layer in followers if layer.table is self.layer]

    def arrays(self) -> list[Variable]:
        """Returns the weights, and then each other variable of the model that has their rows."""
        arrays = [getattr(self.layer, name, None) for name in _KERAS_ARRAYS]
        arrays += self.id_map.row_arrays() if self.id_map else []
        arrays += [array for layer in self.followers() for array in layer._row_arrays()]
        return [self.variable, *(each for each in arrays if isinstance(each, keras.Variable))]

    def states(self, optimizers: Sequence[Any]) -> list[RowArrays]:
        """Returns the state for `arrays` of the given stock optimizers, and of all of ours."""
        arrays, is_current = self.arrays(), current_backend().storage.is_current
        leaves = [leaf for optimizer in optimizers for leaf in stock.leaves_of(optimizer)]
        found: list[Any] = [s for s in live_states if any(s.variable is each for each in arrays)]
        for leaf in (leaf for leaf in leaves if not isinstance(leaf, RowOptimizer)):
            found += [state_in(leaf, array) for array in arrays]
        return [s for s in found if s and is_current(keras_internals.step_variable(s.optimizer))]

    def export_rows(self, rows: np.ndarray) -> np.ndarray:
        """Returns a copy of some rows' vectors."""
        if self.layer.quantization_mode:
            scales = read_rows(self.layer.embeddings_scale, rows)
            return read_rows(self.variable, rows).astype(scales.dtype) / scales[:, None]
        if self.layer.lora_enabled:
            return np.array(ops.convert_to_numpy(self.gather(rows.astype("int32"))))
        return np.array(read_rows(self.variable, rows))

    def import_rows(self, rows: np.ndarray, values: np.ndarray) -> None:
        """Sets the weights of some distinct rows, and nothing else."""
        for variable, stored in self.as_stored(values):
            row_writer(variable)(rows, stored)

    def as_stored(self, vectors: np.ndarray) -> list[tuple[Variable, np.ndarray]]:
        """Returns each variable that holds a part of some vectors, with that part."""
        if not self.layer.quantization_mode:
            return [(self.variable, vectors)]
        variables = self.variable, self.layer.embeddings_scale
        return list(zip(variables, quantizing.quantized_rows(self.layer, vectors), strict=True))

    @property
    def is_trained(self) -> bool:
        return self.layer.trainable and not self.layer.quantization_mode

    def rows_from(self, old: "Table", given: Any, by_place: np.ndarray | None) -> np.ndarray | None:
        """Returns each row's id in an old table: as `given`, by the id maps, or by place."""
        has_keys, had_keys = (bool(t.id_map and t.id_map.id_shape) for t in (self, old))
        if has_keys != had_keys:
            raise ValueError(
                f"Expected raw ids in both or neither of '{self.variable.path}' and its source. "
                "Received: in one. Nothing was written. Rename it, and pass `allow_new=True`."
            )
        if has_keys and given is not None:
            raise ValueError(
                f"Expected no `rows` for '{self.variable.path}', whose rows follow their keys. "
                "Received: some. Nothing was written. Give a dict that names the other tables."
            )
        is_mapped = has_keys or all(t.id_map and t.id_map.features for t in (self, old))
        if given is not None or old.layer is self.layer or not is_mapped:
            return by_place
        return self.id_map.rows_from(old.id_map)

    def follow_move(self, old: "Table | None", is_reordered: bool) -> None:
        """Ends a warm start, once `arrays` have been copied from those of the old table."""
        if old and self.id_map and old.layer is not self.layer:
            self.id_map.follow_move(old.id_map)
        for layer in self.followers() if is_reordered else ():
            layer._sampler.follow_move()

    def fresh_weights(self, rows: np.ndarray, steps: int) -> np.ndarray:
        shape, dtype = whole_shape(self.variable), dtype_of(self.variable)
        return initial.drawn(self.layer.embeddings_initializer, shape, dtype, rows, steps)

    def reset_rows(
        self, rows: np.ndarray, states: Sequence[RowArrays], weights: np.ndarray | None = None
    ) -> None:
        """Gives rows their initial state. With `weights`, all the other `arrays` get zeros too."""
        for array in self.arrays():
            values = weights if weights is None or array is self.variable else 0
            reset_rows(array, rows, [state for state in states if state.variable is array], values)


def scanner_of(matrix: Tensor) -> Scanner:
    size, width = (matrix := ops.convert_to_tensor(matrix)).shape
    return lambda first, count: (
        matrix
        if isinstance(count, int) and count == size
        else ops.slice(matrix, (first, 0), (count, width))
    )


def tables_in(model: keras.Layer) -> list[Table]:
    layers = keras_internals.layers_in(model)
    return [
        Table(each) for each in layers if isinstance(each, keras.layers.Embedding) and each.built
    ]
