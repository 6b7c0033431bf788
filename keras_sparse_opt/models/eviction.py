"""`evict`, which frees the rows of keys that have gone out of use."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_sparse_opt.core import checks, interrupts, keras_internals
from keras_sparse_opt.optimizers.interface import make_ready
from keras_sparse_opt.state.rows import RowArrays
from keras_sparse_opt.tables.keys import Keys
from keras_sparse_opt.tables.table import Table

_MOST_DRAWN = 2**24  # numbers at a time


def evict(
    model: keras.Layer,
    idle_steps: int | None = None,
    optimizer: keras.optimizers.Optimizer | None = None,
    max_load: float | None = None,
) -> int:
    """Frees the rows of raw ids that training hasn't used for long, or for longest.

    A freed row gets new weights from the layer's initializer, and the optimizer's initial state.
    Its key starts again as one that was never seen.

    Args:
        model: A model that has a `DynamicEmbedding`, or a collection with `raw_ids`, at any depth.
            A frozen or quantized layer is left as it is.
        idle_steps: The training steps that a row must have missed. 0 frees all.
        optimizer: The one that trains them, ours or stock, if that isn't the model's own.
        max_load: The share of its capacity that each table or feature may keep. With `idle_steps`
            too, a row goes if either says so.

    Returns:
        The number of rows that were freed.

    Example:

    >>> table = kso.layers.DynamicEmbedding(100, 1)
    >>> model = keras.Sequential([keras.Input((2,), dtype="int32"), table])
    >>> model.compile("adam", "mse")
    >>> for ids in (["old", "kept"], ["kept", "new"]):
    ...     _ = model.train_on_batch(kso.keys(ids), keras.ops.ones((2, 1)))
    >>> print(kso.evict(model, idle_steps=1), table.usage().used)
    1 2
    """
    return sum(map(len, freed_rows(model, *limits(idle_steps, max_load), optimizer).values()))


def limits(idle_steps: Any, max_load: Any) -> tuple[int | None, float | None]:
    """Checks the two limits of an eviction."""
    if idle_steps is None and max_load is None:
        raise ValueError("Expected `idle_steps`, `max_load` or both. Received: neither")
    if max_load is not None:
        checks.fraction("max_load", max_load)
        max_load = float(max_load)
    return checks.optional(checks.at_least(0))("idle_steps", idle_steps), max_load


def freed_rows(
    model: keras.Layer, idle_steps: int | None, max_load: float | None, optimizer: Any = None
) -> dict[Keys, np.ndarray]:
    """Evicts, and returns the rows that each table has lost."""
    work, freed = [], {}
    for table, states in evictable(model, optimizer):
        rows = freed[table.id_map] = table.id_map.idle_rows(idle_steps, max_load)
        batches = _with_fresh_weights(table, rows)
        first = list(itertools.islice(batches, 1))  # so that a failing initializer writes nothing
        work.append((table, states, itertools.chain(first, batches)))
    with interrupts.held_back():
        for table, states, batches in work:
            for rows, weights in batches:
                table.reset_rows(rows, states, weights)
    return freed


def _with_fresh_weights(table: Table, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    steps, length = table.id_map.steps_seen(), max(_MOST_DRAWN // table.layer.output_dim, 1)
    for some in (rows[start : start + length] for start in range(0, len(rows), length)):
        yield some, table.fresh_weights(some, steps)


def evictable(
    model: keras.Layer, optimizer: keras.optimizers.Optimizer | None = None
) -> list[tuple[Table, list[RowArrays]]]:
    """Returns each table that trains on raw ids, with its state, or raises as `evict` would."""
    inner = keras_internals.layers_in(model) if isinstance(model, keras.Layer) else []
    layers = [layer for layer in inner if isinstance(getattr(layer, "_id_map", None), Keys)]
    if not layers:
        raise ValueError(
            "Expected a model that has a `kso.layers.DynamicEmbedding`, or a collection with "
            f"`raw_ids=True`. Received: {model!r}"
        )
    if (optimizer := optimizer or getattr(model, "optimizer", None)) is None:
        raise ValueError(
            "Expected an optimizer, whose state for the freed rows must go too. Received: a model "
            "that isn't compiled. Compile it, or pass `optimizer`."
        )
    make_ready(optimizer, model, "`evict`")
    tables = [Table(layer) for layer in layers if layer.built and Table(layer).is_trained]
    found = [(table, table.states([optimizer])) for table in tables]
    for state in (state for _, states in found for state in states):
        state.check_resettable()
    return found
