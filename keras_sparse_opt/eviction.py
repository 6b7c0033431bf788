"""`evict`, which frees the rows of keys that have gone out of use."""

import keras

from keras_sparse_opt.core import checks, interrupts, keras_internals, stock
from keras_sparse_opt.layers import DynamicEmbedding
from keras_sparse_opt.parts import row_reset
from keras_sparse_opt.parts.interface import RowOptimizer, parts_of
from keras_sparse_opt.parts.router import state_in
from keras_sparse_opt.runtime import backend
from keras_sparse_opt.state.rows import RowArrays, padded, row_writer


def evict(
    model: keras.Layer, idle_steps: int, optimizer: keras.optimizers.Optimizer | None = None
) -> int:
    """Frees the rows of each `DynamicEmbedding` that training hasn't used for that many steps.

    A freed row gets new weights from the layer's initializer, and the optimizer's initial state.
    Its key starts again as one that was never seen.

    Args:
        model: A model that has such layers, at any depth. A frozen one is left as it is.
        idle_steps: The training steps that a row must have missed. 0 frees all.
        optimizer: The one that trains them, ours or stock, if that isn't the model's own.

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
    idle_steps, own = checks.at_least(0)("idle_steps", idle_steps), backend.current()
    work = []
    for layer, state in evictable(model, optimizer):
        if layer.trainable and (rows := layer.idle_rows(idle_steps)).size:
            work.append((layer, state, rows, layer.free_values(rows)))
    with interrupts.held_back():
        for layer, state, rows, values in work:
            with row_reset.rows_caught_up(layer.embeddings, ids := padded(rows, layer.input_dim)):
                for variable, value in values:
                    row_writer(own, variable)(rows, value)
                if state:
                    state.reset_rows(ids)
    return sum(len(rows) for _, _, rows, _ in work)


def evictable(
    model: keras.Layer, optimizer: keras.optimizers.Optimizer | None = None
) -> list[tuple[DynamicEmbedding, RowArrays | None]]:
    """Each layer that is built, with its optimizer's state. It raises if `evict` would fail."""
    inner = keras_internals.layers_in(model) if isinstance(model, keras.Layer) else []
    layers = [layer for layer in inner if isinstance(layer, DynamicEmbedding)]
    if not layers:
        raise ValueError(
            f"Expected a model that has a `kso.layers.DynamicEmbedding`. Received: {model!r}"
        )
    if (optimizer := optimizer or getattr(model, "optimizer", None)) is None:
        raise ValueError(
            "Expected an optimizer, whose state for the freed rows must go too. Received: a model "
            "that isn't compiled. Compile it, or pass `optimizer`."
        )
    ours = [parts_of(o) for o in stock.optimizers_in(optimizer) if isinstance(o, RowOptimizer)]
    if any(parts.store.waiting for parts in ours):
        optimizer.build(model.trainable_variables)
    for parts in ours:
        parts.arguments.require_state("`evict`")
    found, leaves = [], [leaf for leaf in stock.leaves_of(optimizer) if leaf.built]
    for layer in (layer for layer in layers if layer.built):
        leaf = next((leaf for leaf in leaves if stock.trained_by(leaf, [layer.embeddings])), None)
        if state := leaf and state_in(leaf, layer.embeddings):
            row_reset.check_resettable(state)
        found.append((layer, state))
    return found
