"""`warm_start`, which checks all that it is to carry into another model, and only then does it."""

import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_sparse_opt.core import checks, interrupts, per_table, stock
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.shards import whole_shape
from keras_sparse_opt.core.tensors import Variable, dtype_of, path_of
from keras_sparse_opt.models.carrying import State, StepCount, mismatch_error, take_progress
from keras_sparse_opt.optimizers.base import Optimizer
from keras_sparse_opt.optimizers.interface import make_ready
from keras_sparse_opt.saving import matching
from keras_sparse_opt.state.moving import copy_rows
from keras_sparse_opt.tables.table import Table, tables_in

# For each optimizer, the state of the layers that were frozen when it was warm-started.
_set_aside: weakref.WeakKeyDictionary[Any, dict[int, State]] = weakref.WeakKeyDictionary()


class _Move(NamedTuple):
    """A new weight, its source if it has one, each row's id there, and the state of both."""

    new: Variable
    old: Variable | None
    rows: np.ndarray | None
    has: State | None
    had: State | None


def warm_start(
    model: keras.Model,
    source: keras.Model | keras.optimizers.Optimizer,
    rows: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    allow_new: bool = False,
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
            for each feature's table, and the rows of raw ids follow their keys. A
            softmax's bias and counts follow its table.
        allow_new: Layers whose names the source lacks start fresh, and its others are left out.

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
    make_ready(new, model, "`warm_start`", builds=True)
    leaves = stock.leaves_of(new)
    patterns = [
        p for leaf in leaves + stock.leaves_of(old) for p in getattr(leaf, "tables", None) or ()
    ]
    sources = _sources(model, old_model, patterns, checks.flag("allow_new", allow_new))
    tables = [(table, _source_table(table, sources, old_model)) for table in tables_in(model)]
    places = _places(model, tables, sources, patterns, maps)
    id_maps = [table.id_map for table, its in tables if its and table.id_map]
    emptied = {id(variable) for id_map in id_maps for variable in id_map.row_arrays()}
    left = {id(v) for id_map in id_maps for v in id_map.variables} - emptied  # to `follow_move`
    had = {**_set_aside.get(old, {}), **_states(old, old_model)}
    has, moves = _states(new, model), []
    for weight in (weight for weight in model.weights if id(weight) not in left):
        before, ids = sources.get(id(weight)), places.get(id(weight))
        state = had.get(id(before))
        moves.append(_Move(weight, before, ids, has.get(id(weight)), state and state.moved(ids)))
        _check(moves[-1])
    origins = {leaf: _origin_of(leaf, old, moves) for leaf in leaves}

    _set_aside[new] = {id(m.new): m.had.set_aside() for m in moves if m.had and not m.has}
    with interrupts.held_back():
        for move in (move for move in moves if move.old is not None):
            copy_rows(move.old, move.new, move.rows, 0 if id(move.new) in emptied else None)
        for leaf, origin in origins.items():
            updates, trained = StepCount.of(origin).updates, internals.trained_variables(leaf)
            for move in (move for move in moves if any(move.new is each for each in trained)):
                if move.has:
                    move.has.take_from(move.had, move.new, updates)
            take_progress(leaf, origin)
        for table, its in tables:
            table.follow_move(its, places.get(id(table.variable)) is not None)
        for variable, origin in _other_state(model, new, old_model, old):
            copy_rows(origin, variable)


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
    make_ready(old, model if is_optimizer else source, "`warm_start`")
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


def _states(optimizer: Any, model: keras.Model) -> dict[int, State]:
    """Returns each trained weight's state, by the weight's `id`."""
    states = {}
    for leaf in (leaf for leaf in stock.leaves_of(optimizer) if leaf.built):
        if not isinstance(leaf, Optimizer) or isinstance(leaf, keras.optimizers.Adafactor):
            stock.check_state_is_named(leaf)
        for weight in stock.trained_by(leaf, model.weights):
            if state := State.of(leaf, weight):
                states[id(weight)] = state
    return states


def _sources(
    model: keras.Model, old_model: keras.Model, patterns: Sequence[str], allow_new: bool
) -> dict[int, Variable]:
    """Returns each weight's source by its `id`: by name, and then by order."""
    shared = set(map(id, model.weights)) & set(map(id, old_model.weights))
    new, old = ([w for w in each.weights if id(w) not in shared] for each in (model, old_model))
    aligned = {id(v) for each in (model, old_model) for t in tables_in(each) for v in t.arrays()}

    def named(weight: Variable) -> matching.Named:
        has_rows = id(weight) in aligned or per_table.is_table(weight, patterns)
        return path_of(weight), tuple(weight.shape[has_rows:])

    layers = [*internals.layers_in(model), *internals.layers_in(old_model)]
    pairs = matching.counterparts(list(map(named, new)), list(map(named, old)), layers)
    lone = [place for place in range(len(new)) if pairs.get(place, -1) == matching.AMBIGUOUS]
    others = sorted(set(range(len(old))) - set(pairs.values()))
    paths = [path_of(new[place]) for place in lone], [path_of(old[place]) for place in others]
    stems = [[re.sub(r"_\d+\b", "", path).split("/")[-2:] for path in side] for side in paths]
    if allow_new:
        fits = not any(stem in stems[1] for stem in stems[0])
    else:
        fits = [stem[-1] for stem in stems[0]] == [stem[-1] for stem in stems[1]]
    if not fits or matching.AMBIGUOUS in pairs.values():
        raise ValueError(
            f"Expected the same layers in both models. Received: no match for {paths[0]} in the "
            f"model, and for {paths[1]} in the source. Nothing was written. Give the layers names "
            "that tell them apart. For new ones to start fresh, pass `allow_new=True`."
        )
    pairs |= {} if allow_new else dict(zip(lone, others, strict=True))
    same = {id(weight): weight for weight in model.weights if id(weight) in shared}
    return same | {id(new[ours]): old[theirs] for ours, theirs in pairs.items()}


def _source_table(
    table: Table, sources: Mapping[int, Variable], model: keras.Model
) -> Table | None:
    return next(
        (t for t in tables_in(model) if t.variable is sources.get(id(table.variable))), None
    )


def _places(
    model: keras.Model,
    tables: Sequence[tuple[Table, Table | None]],
    sources: Mapping[int, Variable],
    patterns: Sequence[str],
    maps: Any,
) -> dict[int, np.ndarray | None]:
    """Returns, by the `id` of each weight that has a table's rows, their ids in its source."""
    weights = [w for w in model.weights if per_table.is_table(w, patterns) and id(w) in sources]
    if problem := per_table.unmatched("rows", maps, weights):
        raise ValueError(problem)
    given = {id(weight): per_table.value_for("rows", maps, weight) for weight in weights}
    places = {id(w): _checked_rows(w, sources[id(w)], given[id(w)]) for w in weights}
    # A softmax's bias is a table too, so the one that it follows comes later.
    for table, old in sorted(tables, key=lambda pair: len(pair[0].followers())):
        if old:
            rows = table.rows_from(old, given.get(key := id(table.variable)), places.get(key))
            places |= {id(v): rows for v in table.arrays() if given.get(id(v)) is None}
    return places


def _checked_rows(new: Variable, old: Variable, ids: np.ndarray | None) -> np.ndarray | None:
    size, old_size = whole_shape(new)[0], whole_shape(old)[0] if len(old.shape) else 0
    if ids is None and size != old_size:
        (ids := np.arange(size, dtype="int32"))[old_size:] = -1
    if ids is not None and (len(ids) != size or ids.max(initial=-1) >= old_size):
        raise ValueError(
            f"Expected `rows` to give each of the {size} rows of '{path_of(new)}' an id in "
            f"[-1, {old_size}). Received: {len(ids)} ids, up to {ids.max(initial=-1)}. Nothing was "
            "written. Give -1 for a fresh row."
        )
    return ids


def _check(move: _Move) -> None:
    new, old, first = move.new, move.old, int(move.rows is not None)
    if old is None:
        return
    if len({(dtype_of(v), len(v.shape), whole_shape(v)[first:]) for v in (new, old)}) > 1:
        ours, theirs = (f"{dtype_of(v)} of shape {whole_shape(v)}" for v in (new, old))
        fix = (
            "Only a table's number of rows may differ, and `tables=[...]` names more tables. For a "
            "layer to start fresh, give it a new name and pass `allow_new=True`."
        )
        raise mismatch_error(old, new, ours, theirs, fix)
    if move.had and move.has and (problem := move.had.mismatch(move.has)):
        raise mismatch_error(old, new, *problem, "Compile with the same rule and options.")


def _origin_of(leaf: Any, old: Any, moves: Sequence[_Move]) -> Any:
    """Returns the old optimizer whose count a new one goes on from, inside any wrappers."""
    trained = set(map(id, stock.trained_by(leaf, [move.new for move in moves])))
    weights = [move.old for move in moves if id(move.new) in trained and move.old is not None]
    shares = {each: stock.trained_by(each, weights) for each in stock.leaves_of(old) if each.built}
    sources = {each: share[0] for each, share in shares.items() if share}
    origin = max(sources or stock.leaves_of(old), key=StepCount.of)
    theirs, ours = StepCount.of(origin), StepCount.of(leaf)
    for each, weight in sources.items():
        if StepCount.of(each)[:2] != theirs[:2]:
            problem = "has taken fewer steps than another. Train them with separate optimizers"
        elif theirs.partial and theirs.period != ours.period:
            problem = "is halfway through another kind of accumulation. Finish that first"
        else:
            continue
        raise ValueError(
            f"Expected one step count to go on from, for the optimizer of '{path_of(weight)}'. "
            f"Received: a source whose optimizer for it {problem}. Nothing was written."
        )
    return origin


def _other_state(
    model: keras.Model, new: Any, old_model: keras.Model, old: Any
) -> list[tuple[Variable, Variable]]:
    """The wrappers' counts and loss scales, and the seeds of dropout, each with its source."""

    def seeds(model: keras.Model) -> list[Variable]:
        return [v for v in model.variables if v.name == "seed_generator_state"]

    def of_wrappers(optimizer: Any, kind: type) -> list[Variable]:
        parts = [part for part in stock.optimizers_in(optimizer) if isinstance(part, kind)]
        found = [variable for part in parts for variable in internals.own_variables(part)]
        return [v for v in found if v.name in ("iteration", "step_counter", "dynamic_scale")]

    groups = [(seeds(model), seeds(old_model))]
    groups += [(of_wrappers(new, kind), of_wrappers(old, kind)) for kind in stock.WRAPPERS]
    return [pair for a, b in groups if len(a) == len(b) for pair in zip(a, b, strict=True)]
