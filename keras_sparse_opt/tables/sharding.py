"""Makes a sharded layer's variables, and keeps Keras from taking a shard for the whole."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import initializers, ops

from keras_sparse_opt.core import keras_internals, stock
from keras_sparse_opt.core.shards import (
    is_local,
    number_of,
    own_places,
    set_shard,
    shard_of,
    whole_shape,
)
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.optimizers.interface import RowOptimizer
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.patches import wrap_class
from keras_sparse_opt.runtime.shards import Placement
from keras_sparse_opt.state.moving import check_whole, read_rows, slices_of
from keras_sparse_opt.tables import initial

_DRAWN_WHOLE, _MOST_DRAWN = 2**20, 2**26  # numbers


def add_sharded(
    add_weight: Callable[..., Variable], placement: Placement, **options: Any
) -> Variable:
    """Adds a weight whose `shape` is that of all its shards."""
    whole, initializer = tuple(options["shape"]), initializers.get(options["initializer"])
    shard, count = placement.shard._replace(size=whole[0]), math.prod(whole)
    is_by_row = initial.by_element(initializer, whole, 1) is not None and count > _DRAWN_WHOLE
    is_given = isinstance(initializer, initializers.Constant)
    if shard.shards > 1 and count > _MOST_DRAWN and not (is_by_row or is_given):
        raise ValueError(
            "Expected an initializer that can draw a shard by itself, such as 'uniform', 'normal' "
            f"or 'glorot_uniform'. Received: {initializer!r}, for more than 2**26 numbers. Use one "
            "of those, and then set the rows from a checkpoint."
        )

    def all_shards(shape: Sequence[int], dtype: str) -> Tensor:
        padding = [(0, shape[0] - whole[0]), *[(0, 0)] * len(shape[1:])]
        return current_backend().shards.made(
            lambda: ops.pad(initializer(whole, dtype=dtype), padding), placement.layout
        )

    def own_shard(shape: Sequence[int], dtype: str) -> Tensor:
        values = ops.zeros(shape, dtype)
        drawn: Any = None if is_by_row else ops.convert_to_numpy(initializer(whole, dtype=dtype))
        for part in slices_of(shard.count_below(shard.size), 4 * count // whole[0]):
            rows = shard.rows(np.arange(part.start, part.stop))
            some = initial.drawn(initializer, whole, dtype, rows) if is_by_row else drawn[rows]
            values[part] = ops.convert_to_tensor(some, dtype)
        return values

    for name in ("save", "save_weights", "export"):
        wrap_class(keras.Model, name, _if_whole)
    wrap_class(keras.Layer, "get_weights", _get_weights)
    wrap_class(keras.Layer, "set_weights", _set_weights)
    options |= {"shape": (placement.length, *whole[1:])}
    options["initializer"] = _Drawing(own_shard if shard.shards > 1 else all_shards)
    options |= {} if placement.layout is None else {"layout": placement.layout}
    number_of(variable := set_shard(add_weight(**options), shard))
    return variable


class _Drawing(initializers.Initializer):
    """On JAX, Keras compiles a large variable's initializer, and can't if that is a function."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function

    def __call__(self, shape: Sequence[int], dtype: str) -> Tensor:
        return self.function(shape, dtype)


def check_step(table: Variable, training: Any) -> None:
    """Checks a look-up in the table of a layer that has `sharded=True`."""
    backend = current_backend()
    if shard_of(table) is None and backend.shards.placement(1, 1):
        raise ValueError(
            f"Expected '{table.path}' to be built under the distribution that is to shard it. "
            "Received: one from before that. Set the distribution up first, then make the model."
        )
    if training and shard_of(table):
        backend.shards.check_optimizer(table, lambda: _has_our_optimizer(table))


def _has_our_optimizer(variable: Variable) -> bool:
    """Whether the running model, if there is one, leaves the variable to no stock optimizer."""
    models = [each for each in keras_internals.callers("self") if isinstance(each, keras.Model)]
    optimizer = getattr(models[-1], "optimizer", None) if models else None
    leaves = stock.leaves_of(optimizer) if optimizer else []
    others = [leaf for leaf in leaves if leaf.built and not isinstance(leaf, RowOptimizer)]
    return not any(stock.trained_by(leaf, [variable]) for leaf in others)


def _if_whole(method: Callable[..., Any], model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    """Raises before Keras opens the file, and so empties an earlier one."""
    check_whole(model.weights, method.__name__ == "export")
    return method(model, *args, **kwargs)


def _get_weights(method: Callable[..., Any], layer: keras.Layer) -> list[np.ndarray]:
    """Gives the whole of a table that JAX has sharded, without the rows that even it out."""
    is_whole = [bool(shard_of(each)) and not is_local(each) for each in layer.weights]
    if not any(is_whole):
        return method(layer)
    pairs = zip(layer.weights, is_whole, strict=True)
    return [np.array(read_rows(each)) if whole else each.numpy() for each, whole in pairs]


def _set_weights(method: Callable[..., Any], layer: keras.Layer, weights: Sequence[Any]) -> None:
    """Takes a whole table in place of a shard."""
    weights, variables = list(weights), layer.weights
    method(layer, [*map(as_stored, variables, weights), *weights[len(variables) :]])


def as_stored(variable: Variable, values: Any) -> Any:
    """Returns what a sharded variable stores of a whole array, and anything else as it is."""
    if not (shard_of(variable) and tuple(values.shape) == whole_shape(variable)):
        return values
    is_own, places = own_places(variable, np.arange(len(values)))
    own = ops.convert_to_numpy(values)[is_own]
    (stored := np.zeros(variable.shape, own.dtype))[places] = own
    if variable.name != "embeddings" or is_local(variable):
        return stored
    layout = keras_internals.stored_layout(variable)  # so that no one device gets all of it
    return keras.distribution.distribute_tensor(stored, layout)
