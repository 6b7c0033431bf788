"""All that a checkpoint holds of a model, under names that no backend or process changes."""

import json
import math
from collections.abc import Iterator
from typing import Any

import keras

from keras_sparse_opt.checkpoints import rates
from keras_sparse_opt.checkpoints.files import numpy_dtype
from keras_sparse_opt.checkpoints.holders import Holders
from keras_sparse_opt.checkpoints.pairing import misplaced
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core import stock
from keras_sparse_opt.core.tensors import Variable, dtype_of, path_of
from keras_sparse_opt.layers import EmbeddingCollection
from keras_sparse_opt.parts.interface import RowOptimizer, parts_of
from keras_sparse_opt.parts.router import state_in
from keras_sparse_opt.runtime import backend
from keras_sparse_opt.saving.layout import Layout

_SMALL = 2**12  # bytes of an array that is always saved whole


def bytes_of(variable: Variable) -> int:
    return math.prod(variable.shape) * numpy_dtype(dtype_of(variable)).itemsize


def is_small(variable: Variable) -> bool:
    return bytes_of(variable) <= _SMALL


def check_has_weights(model: keras.Model) -> None:
    if not (model.built and model.weights):
        raise ValueError(
            f"Expected a model that has its weights. Received: '{model.name}', which has none "
            "yet. Give it a `keras.Input`, or call it on a batch."
        )


class Inventory:
    """The model's variables as they are now. It builds the optimizer if need be.

    Attributes:
        variables: By name: the weights, and with an optimizer its state and the seeds.
        holders: The layers and optimizers that have other state.
    """

    def __init__(self, model: keras.Model) -> None:
        check_has_weights(model)
        internals.sync_state(model)
        self.model, self.optimizers = model, _built_optimizers(model)
        weights = model.weights
        self.variables = {f"weights/{index}": each for index, each in enumerate(weights)}
        if self.optimizers:
            known = set(map(id, weights))
            seeds = {id(each): each for each in model.variables if id(each) not in known}
            self.variables |= {f"seeds/{i}": each for i, each in enumerate(seeds.values())}
        for place, optimizer in enumerate(self.optimizers):
            own = enumerate(internals.own_variables(optimizer))
            self.variables |= {f"optimizers/{place}/{index}": each for index, each in own}
        self.names = {id(variable): name for name, variable in self.variables.items()}
        self.holders = Holders.of(model)
        rates.note_starts(model)

    def groups(self) -> Iterator[dict[str, Variable]]:
        """The large variables. A table comes with its state, whose rows change with its own."""
        large = {name: each for name, each in self.variables.items() if not is_small(each)}
        leaves = stock.leaves_of(self.optimizers[0]) if self.optimizers else []
        owners = {id(each): leaf for leaf in leaves for each in internals.trained_variables(leaf)}
        while large:
            first = large[next(iter(large))]
            state = state_in(owners[id(first)], first) if id(first) in owners else None
            arrays = [first, *(state.arrays.values() if state else ())]
            names = [self.names[id(each)] for each in arrays if each.shape[:1] == first.shape[:1]]
            yield {name: large.pop(name) for name in names if name in large}

    def description(self) -> dict[str, Any]:
        """Its share of a manifest."""
        features = {
            id(internals.table_of(layer)): layer.layout()
            for layer in internals.layers_in(self.model)
            if isinstance(layer, EmbeddingCollection)
        }
        weights = [
            {"path": path_of(v), "features": features.get(id(v))} for v in self.model.weights
        ]
        optimizers = [
            parts_of(each).store.layout_in(self.model)._asdict()
            if isinstance(each, RowOptimizer)
            else {"optimizer": f"keras.optimizers.{type(each).__name__}"}
            for each in self.optimizers
        ]
        layers = [[type(each).__name__, each.name] for each in self.holders.layers]
        fields = {"weights": weights, "optimizers": optimizers, "layers": layers}
        return json.loads(json.dumps(fields))

    def check(self, saved: dict[str, Any], with_state: bool, fix: str) -> None:
        """Raises unless a manifest is of this model."""
        own = self.description()
        problem = next(self._weight_problems(own, saved), None) or _layer_problem(own, saved)
        if with_state and self.optimizers and not problem:
            problem = next(self._state_problems(own, saved), None)
        if problem:
            raise ValueError(
                f"The checkpoint is of another model. Expected: {problem[0]}. Received: "
                f"{problem[1]}. Nothing was changed. {fix}"
            )

    def _weight_problems(self, own: Any, saved: Any) -> Iterator[tuple[str, str]]:
        if len(own["weights"]) != len(saved["weights"]):
            yield f"{len(own['weights'])} weights", str(len(saved["weights"]))
        pairs = list(zip(own["weights"], saved["weights"], strict=True))
        sides = [[each["path"] for each in side["weights"]] for side in (own, saved)]
        swapped = misplaced(sides[0], sides[1], [tuple(v.shape) for v in self.model.weights])
        for index, (ours, its) in enumerate(pairs):
            name, paths = f"weights/{index}", [each["path"] for each in (ours, its)]
            shapes = [tuple(self.variables[name].shape), tuple(saved["arrays"][name]["shape"])]
            names = [path.rpartition("/")[2] for path in paths]
            is_renamed = names[0] != names[1] and not names[0].startswith("variable")
            if shapes[0] != shapes[1] or is_renamed or index == swapped:
                yield f"'{paths[0]}' of shape {shapes[0]}", f"'{paths[1]}' of shape {shapes[1]}"
            if ours["features"] != its["features"]:
                yield f"the features {ours['features']} in '{paths[0]}'", str(its["features"])

    def _state_problems(self, own: Any, saved: Any) -> Iterator[tuple[str, str]]:
        kinds = [[each["optimizer"] for each in side["optimizers"]] for side in (own, saved)]
        if kinds[0] != kinds[1]:
            yield f"the state of {kinds[0]}", f"that of {kinds[1] or 'no optimizer'}"
        for ours, its in zip(own["optimizers"], saved["optimizers"], strict=True):
            if (roles := _roles(ours)) != (others := _roles(its)):
                expected = [role for role in roles if role not in others] or "no more"
                received = [role for role in others if role not in roles] or "none of that"
                yield f"of `{ours['optimizer']}`'s state, {expected}", str(received)
        theirs = {n: tuple(a["shape"]) for n, a in saved["arrays"].items() if "pending" not in n}
        shapes = {name: tuple(each.shape) for name, each in self.variables.items()}
        for name in {**shapes, **theirs}:
            if shapes.get(name) != theirs.get(name):
                yield f"'{name}' of shape {shapes.get(name)}", f"shape {theirs.get(name)}"

    def before_restore(self, saved: dict[str, Any]) -> None:
        for store, layout in self._stores(saved):
            if store.rule:
                store.rule.before_restore(layout)

    def after_restore(self, saved: dict[str, Any]) -> None:
        for store, layout in self._stores(saved):
            loaded = set(map(id, internals.own_variables(store.optimizer)))
            store.after_restore(layout, layout.no_decay, loaded)

    def _stores(self, saved: dict[str, Any]) -> Iterator[tuple[Any, Layout]]:
        for optimizer, fields in zip(self.optimizers, saved["optimizers"], strict=False):
            if isinstance(optimizer, RowOptimizer):
                yield parts_of(optimizer).store, Layout(**fields)


def _layer_problem(own: Any, saved: Any) -> tuple[str, str] | None:
    """Compares the layers that have state of their own. Format 1 doesn't list them."""
    sides = own["layers"], saved.get("layers", own["layers"])
    kinds, names = ([[each[field] for each in side] for side in sides] for field in (0, 1))
    if kinds[0] == kinds[1] and misplaced(names[0], names[1], kinds[0]) is None:
        return None
    return f"state of their own for the layers {names[0]}", f"that of {names[1]}"


def _roles(layout: dict[str, Any]) -> list[str]:
    """What each array of one of our optimizers is. A stock one doesn't say."""
    pairs = zip(layout.get("arrays", ()), layout.get("owners", ()), strict=True)
    places = layout.get("places") or {}
    return [
        role if owner is None or not places else f"{role} of weight {places[owner]}"
        for (role, _), owner in pairs
    ]


def _built_optimizers(model: keras.Model) -> list[keras.optimizers.Optimizer]:
    if (optimizer := getattr(model, "optimizer", None)) is None:
        return []
    if not optimizer.built:
        with backend.current().storage.scope_for_state_of(internals.step_variable(optimizer)):
            optimizer.build(model.trainable_variables)
    optimizers = stock.optimizers_in(optimizer)
    for each in optimizers:
        if isinstance(each, RowOptimizer):
            parts_of(each).arguments.require_state("a checkpoint")
    return optimizers
