"""Checks all that `warm_start` is to do, and only then does it."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_sparse_opt.core import interrupts, per_table, precision
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.stock import WRAPPERS, leaves_of, optimizers_in
from keras_sparse_opt.core.tensors import Variable, path_of
from keras_sparse_opt.layers import DynamicEmbedding
from keras_sparse_opt.optimizers.base import Optimizer, updater_of
from keras_sparse_opt.parts.interface import RowOptimizer, parts_of
from keras_sparse_opt.runtime import backend
from keras_sparse_opt.transfer.moves import Move
from keras_sparse_opt.transfer.pairing import counterparts
from keras_sparse_opt.transfer.states import VariableState, progress_of, shared_state, states_of

# For each optimizer, the state of the layers that were frozen when it was warm-started.
_set_aside: weakref.WeakKeyDictionary[Any, dict[Any, VariableState]] = weakref.WeakKeyDictionary()


def warm_start(
    model: keras.Model,
    source: keras.Model | keras.optimizers.Optimizer,
    rows: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
) -> None:
    """Carries weights, optimizer state and the step count into a model with other table sizes.

    Kept rows go on exactly as they would have. Fresh rows keep the weights that `model` gave them,
    and get the rule's initial state. Either model may have frozen layers. The learning rate and the
    other arguments stay those of `model`'s optimizer. Any other difference raises, with nothing
    written.

    Args:
        model: A built and compiled model.
        source: The trained model. After a second `compile` of `model` itself, its old optimizer.
        rows: For each row of a new table, its id in the old one, or -1 if it is fresh. One list for
            all tables, or a dict from patterns of their paths to lists. By default rows keep their
            places, and any beyond the old table are fresh. In an `EmbeddingCollection` that holds
            for each feature's table, and in a `DynamicEmbedding` rows follow their keys.

    Example:

    >>> def make(size):
    ...     model = keras.Sequential([keras.Input((), dtype="int32")])
    ...     model.add(keras.layers.Embedding(size, 1, "zeros"))
    ...     model.compile(kso.Adagrad(0.5, 0.0), "mse")
    ...     return model
    >>> small, large = make(2), make(3)
    >>> _ = small.train_on_batch(keras.ops.array([1]), keras.ops.array([[1.0]]))
    >>> kso.warm_start(large, small, rows=[1, -1, 0])
    >>> print(large.get_weights()[0].round(3).ravel(), large.optimizer.iterations.numpy())
    [0.5 0.  0. ] 1
    """
    new, old = _optimizer_of("model", model), _trained_optimizer(model, source)
    maps = per_table.each(lambda name, ids: per_table.id_vector(name, ids, -1))("rows", rows)
    old_model = source if isinstance(source, keras.Model) else model
    pairs = list(zip(counterparts(model.weights, old_model.weights), model.weights, strict=True))
    _build(new, model)
    ours = [leaf for leaf in leaves_of(new) + leaves_of(old) if isinstance(leaf, Optimizer)]
    patterns = [pattern for leaf in ours for pattern in leaf.tables or ()]
    tables = [weight for weight in model.weights if per_table.is_table(weight, patterns)]
    if problem := per_table.unmatched("rows", maps, tables):
        raise ValueError(problem)

    had, has = {**_set_aside.get(old, {}), **_by_variable(old)}, _by_variable(new)
    moves, (layers_rows, values) = [], _moves_of_layers(model, old_model, pairs, maps)
    for before, after in pairs:
        if any(after is variable for variable, _ in values):
            continue
        ids = layers_rows.get(id(after))
        if ids is None and per_table.is_table(after, patterns):
            ids = _rows(before, after, maps)
        states = had.get(internals.key_of(old, before)), has.get(internals.key_of(new, after))
        moves.append(Move(before, after, ids, *states))
        moves[-1].check()
    sources = {leaf: _source_of(leaf, old, moves) for leaf in leaves_of(new)}

    updates = {leaf: progress_of(origin).updates for leaf, origin in sources.items()}
    counts = {key: count for leaf, count in updates.items() for key in _by_variable(leaf)}
    _set_aside[new] = {
        internals.key_of(new, m.new): m.set_aside() for m in moves if m.had and not m.has
    }
    with interrupts.held_back(), precision.keeping_float64(model.weights):
        for move in moves:
            with backend.current().storage.on_device_of(move.new):
                move.carry(counts.get(internals.key_of(new, move.new), 0))
        for variable, value in values:
            backend.current().storage.assign(variable, value)
        for leaf, origin in sources.items():
            _take_over(leaf, origin)
        for variable, origin in _other_state(model, new, old_model, old):
            backend.current().storage.assign(variable, origin.numpy().copy())


def _optimizer_of(name: str, model: Any) -> Any:
    optimizer = getattr(model, "optimizer", None) if isinstance(model, keras.Model) else None
    if optimizer is None or not model.built:
        raise ValueError(
            f"`{name}` must be a built and compiled `keras.Model`. Received: {model!r}. Give it a "
            "`keras.Input` or call it once, and call `compile`."
        )
    return optimizer


def _trained_optimizer(model: keras.Model, source: Any) -> Any:
    is_optimizer = isinstance(source, keras.optimizers.Optimizer)
    old = source if is_optimizer else _optimizer_of("source", source)
    if any(isinstance(o, RowOptimizer) and parts_of(o).store.waiting for o in optimizers_in(old)):
        _build(old, model if is_optimizer else source)
    if not old.built:
        raise ValueError(
            "Expected a source whose optimizer has state. Received: one that isn't built. If you "
            "have compiled the model again, pass the optimizer that it had before. To carry the "
            "weights alone, call `source.optimizer.build(source.trainable_variables)` first."
        )
    known = {internals.key_of(old, w) for w in (model if is_optimizer else source).weights}
    for variable in internals.trained_variables(old):
        if internals.key_of(old, variable) not in known:
            raise ValueError(
                "Expected an optimizer that trained the model's own variables. Received: one with "
                f"state for '{path_of(variable)}'. Pass the model that it trained instead."
            )
    return old


def _build(optimizer: Any, model: keras.Model) -> None:
    if not optimizer.built:
        with backend.current().storage.scope_for_state_of(internals.step_variable(optimizer)):
            optimizer.build(model.trainable_variables)


def _by_variable(optimizer: Any) -> dict[Any, VariableState]:
    held = [each for leaf in leaves_of(optimizer) for each in states_of(leaf)]
    return {internals.key_of(optimizer, variable): state for variable, state in held}


def _moves_of_layers(
    model: keras.Model,
    old_model: keras.Model,
    pairs: Sequence[tuple[Variable, Variable]],
    maps: Any,
) -> tuple[dict[int, np.ndarray], list[tuple[Variable, Any]]]:
    """For the layers that know where their rows go: those by table, and other variables' values."""
    new, old = (
        {id(internals.table_of(layer)): layer for layer in internals.layers_in(each)}
        for each in (model, old_model)
    )
    rows, values = {}, []
    for before, after in pairs:
        layer, source = new.get(id(after)), old.get(id(before))
        move = getattr(layer, "moved_from", None)
        is_alike = type(source) is type(layer) and source is not layer
        is_given = move and per_table.value_for("rows", maps, after) is not None
        if is_given and isinstance(layer, DynamicEmbedding):
            raise ValueError(
                f"Expected no `rows` for '{path_of(after)}', whose rows follow their keys. "
                "Received: some. Nothing was written. Give a dict that names the other tables."
            )
        if move and is_alike and not is_given:
            rows[id(after)], own = move(source)
            values += own
    return rows, values


def _rows(old: Variable, new: Variable, maps: Any) -> np.ndarray | None:
    size, old_size = new.shape[0], old.shape[0] if len(old.shape) else 0
    if (ids := per_table.value_for("rows", maps, new)) is None:
        return None if size == old_size else np.where((ids := np.arange(size)) < old_size, ids, -1)
    if len(ids) != size or ids.max(initial=-1) >= old_size:
        raise ValueError(
            f"Expected `rows` to give each of the {size} rows of '{path_of(new)}' an id in "
            f"[-1, {old_size}). Received: {len(ids)} ids, up to {ids.max(initial=-1)}. Nothing was "
            "written. Give -1 for a fresh row."
        )
    return ids


def _source_of(leaf: Any, old: Any, moves: Sequence[Move]) -> Any:
    """The old optimizer whose count a new one goes on from. Both are inside any wrappers."""
    own = _by_variable(leaf)
    own_moves = [move for move in moves if internals.key_of(leaf, move.new) in own]
    sources = {
        each: move
        for each in leaves_of(old)
        for held in [_by_variable(each)]
        for move in own_moves
        if internals.key_of(each, move.old) in held
    }
    origin = max(sources or leaves_of(old), key=progress_of)
    theirs, ours = progress_of(origin), progress_of(leaf)
    for each, move in sources.items():
        if progress_of(each)[:2] != theirs[:2]:
            problem = "has taken fewer steps than another. Train them with separate optimizers"
        elif theirs.partial and theirs.accumulation != ours.accumulation:
            problem = "is halfway through another kind of accumulation. Finish that first"
        else:
            continue
        raise ValueError(
            f"Expected one step count to go on from, for the optimizer of '{path_of(move.new)}'. "
            f"Received: a source whose optimizer for it {problem}. Nothing was written."
        )
    return origin


def _take_over(leaf: Any, origin: Any) -> None:
    """What an optimizer keeps once for all its variables."""
    theirs, ours = progress_of(origin), progress_of(leaf)
    partial = theirs.partial if theirs.accumulation == ours.accumulation else 0
    storage, shared = backend.current().storage, shared_state(origin)
    storage.assign(internals.step_variable(leaf), theirs.updates * ours.accumulation[0] + partial)
    for name, variable in shared_state(leaf).items():
        if name in shared:
            storage.assign(variable, shared[name].numpy().copy())
    if isinstance(leaf, Optimizer) and (updater := updater_of(leaf)).is_built:
        if accumulator := updater.pipeline.accumulator:
            accumulator.resume(partial > 0)
        for state in updater.states.values():
            state.mark_frozen()


def _other_state(
    model: keras.Model, new: Any, old_model: keras.Model, old: Any
) -> list[tuple[Variable, Variable]]:
    """The wrappers' counts and loss scales, and the seeds of dropout, each with its source."""

    def seeds(model: keras.Model) -> list[Variable]:
        return [v for v in model.variables if v.name == "seed_generator_state"]

    def of_wrappers(optimizer: Any, kind: type) -> list[Variable]:
        parts = [part for part in optimizers_in(optimizer) if isinstance(part, kind)]
        own = [variable for part in parts for variable in internals.own_variables(part)]
        return [v for v in own if v.name in ("iteration", "step_counter", "dynamic_scale")]

    groups = [(seeds(model), seeds(old_model))]
    groups += [(of_wrappers(new, kind), of_wrappers(old, kind)) for kind in WRAPPERS]
    return [pair for a, b in groups if len(a) == len(b) for pair in zip(a, b, strict=True)]
