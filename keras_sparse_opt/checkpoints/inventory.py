"""All that a checkpoint holds of a model, under names that no backend or process changes."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from keras_sparse_opt.checkpoints import run_state
from keras_sparse_opt.checkpoints.floats import Floats
from keras_sparse_opt.checkpoints.holders import Holders
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core import stock
from keras_sparse_opt.core.shards import whole_shape
from keras_sparse_opt.core.tensors import Variable, path_of
from keras_sparse_opt.optimizers.hybrids import Hybrid
from keras_sparse_opt.optimizers.interface import RowOptimizer, make_ready, state_in, stores_in
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.shards import Shards
from keras_sparse_opt.saving import matching
from keras_sparse_opt.saving.layout import Layout
from keras_sparse_opt.saving.store import Store
from keras_sparse_opt.state.moving import bytes_of, held, is_spread
from keras_sparse_opt.tables.table import tables_in

_SMALL = 2**12  # bytes of an array that is always saved whole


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

    Args:
        saved: A manifest that is to be restored. It may have floats for a quantized layer.

    Attributes:
        floats: The weights in the manifest's order, and what becomes of those floats.
        variables: By name: the weights, and with an optimizer its state and the seeds.
        held: The same, with a `Held` in place of each that is sharded.
        spread: The shard of each of which other processes have a part.
        shards: Reaches those processes, if there are any.
        holders: The layers and optimizers that have other state.
    """

    def __init__(self, model: keras.Model, saved: Mapping[str, Any] | None = None) -> None:
        check_has_weights(model)
        internals.sync_state(model)
        self.model, self.optimizers = model, list[Any]()
        if (optimizer := getattr(model, "optimizer", None)) is not None:
            make_ready(optimizer, model, "a checkpoint", builds=True)
            self.optimizers = stock.optimizers_in(optimizer)
        self.floats = Floats.of(model, saved)
        self.weights = self.floats.weights
        self.variables = {f"weights/{index}": each for index, each in enumerate(self.weights)}
        for name, table in self.floats.tables.items():
            self.variables[f"{name}/scales"] = table.layer.embeddings_scale
        if self.optimizers:
            known = set(map(id, model.weights))
            seeds = {id(each): each for each in model.variables if id(each) not in known}
            self.variables |= {f"seeds/{i}": each for i, each in enumerate(seeds.values())}
        for place, optimizer in enumerate(self.optimizers):
            state = enumerate(internals.own_variables(optimizer))
            self.variables |= {f"optimizers/{place}/{index}": each for index, each in state}
        self.names = {id(variable): name for name, variable in self.variables.items()}
        self.held = {name: held(variable) for name, variable in self.variables.items()}
        self.spread = {n: self.held[n].shard for n, v in self.variables.items() if is_spread(v)}
        self.shards = current_backend().shards if self.spread else Shards()
        self.holders = Holders.of(model)
        run_state.note_starts(model)

    def groups(self) -> Iterator[dict[str, Variable]]:
        """The large variables. A table comes with its state, whose rows change with its own."""
        large = {name: each for name, each in self.held.items() if not is_small(each)}
        while large:
            first = self.variables[name := next(iter(large))]
            state = state_in(self.optimizers[0], first) if self.optimizers else None
            names = [name, *(self.names[id(v)] for v in (state.arrays.values() if state else ()))]
            rows = large[name].shape[:1]
            group = {n: large.pop(n) for n in names if n in large and large[n].shape[:1] == rows}
            if (scales := f"{name}/scales") in self.held:
                group[scales] = large.pop(scales, self.held[scales])
            yield group

    def split_forms(self) -> dict[str, dict[str, Any]]:
        """Returns a manifest's `arrays` for those whose rows are in the shards' files."""
        return {
            name: {
                "shape": list(whole_shape(self.variables[name])),
                "dtype": self.held[name].dtype,
                "split": [shard.block, shard.shards],
            }
            for name, shard in self.spread.items()
        }

    def description(self) -> dict[str, Any]:
        """Returns the fields of a manifest that describe the model."""
        maps = [
            (table.variable, getattr(table.id_map, "features", None))
            for table in tables_in(self.model)
        ]
        features = {id(v): list(zip(f.names, f.starts, f.sizes, strict=True)) for v, f in maps if f}
        stores = {
            id(store.optimizer): store for each in self.optimizers[:1] for store in stores_in(each)
        }
        weights = [{"path": path_of(v), "features": features.get(id(v))} for v in self.weights]
        optimizers = [
            stores[id(each)].layout_in(self.model)._asdict()
            if id(each) in stores and not isinstance(each, Hybrid)
            else {"optimizer": f"keras.optimizers.{type(each).__name__}"}
            for each in self.optimizers
        ]
        layers = [[type(each).__name__, each.name] for each in self.holders.layers]
        fields = {"weights": weights, "optimizers": optimizers, "layers": layers}
        return json.loads(json.dumps(fields))

    def check(self, saved: dict[str, Any], with_state: bool, fix: str) -> None:
        """Raises unless a manifest is of this model."""
        ours = self.description()
        problem = next(self._weight_problems(ours, saved), self._layer_problem(ours, saved))
        if with_state and self.optimizers and not problem:
            problem = next(self._state_problems(ours, saved), None)
        if problem:
            raise ValueError(
                f"The checkpoint is of another model. Expected: {problem[0]}. Received: "
                f"{problem[1]}. Nothing was changed. {fix}"
            )

    def _weight_problems(self, ours: Any, saved: Any) -> Iterator[tuple[str, str]]:
        if len(ours["weights"]) != len(saved["weights"]):
            yield f"{len(ours['weights'])} weights", str(len(saved["weights"]))
        pairs = list(zip(ours["weights"], saved["weights"], strict=True))
        sides = [[each["path"] for each in side["weights"]] for side in (ours, saved)]
        swapped = self._misplaced(sides[0], sides[1], list(map(whole_shape, self.weights)))
        for index, (new, old) in enumerate(pairs):
            name, paths = f"weights/{index}", [each["path"] for each in (new, old)]
            shapes = [whole_shape(self.variables[name]), tuple(saved["arrays"][name]["shape"])]
            names = [path.rpartition("/")[2] for path in paths]
            is_renamed = names[0] != names[1] and not names[0].startswith("variable")
            if shapes[0] != shapes[1] or is_renamed or index in swapped:
                yield f"'{paths[0]}' of shape {shapes[0]}", f"'{paths[1]}' of shape {shapes[1]}"
            if new["features"] != old["features"]:
                yield f"the features {new['features']} in '{paths[0]}'", str(old["features"])

    def _state_problems(self, ours: Any, saved: Any) -> Iterator[tuple[str, str]]:
        kinds = [[each["optimizer"] for each in side["optimizers"]] for side in (ours, saved)]
        if kinds[0] != kinds[1]:
            yield f"the state of {kinds[0]}", f"that of {kinds[1] or 'no optimizer'}"
        for store, layout in self.stores(saved):
            roles = store.layout_in(self.model)
            fit = matching.match(layout, roles)
            if fit.problem or fit.sources != {i: i for i in range(len(roles.arrays))}:
                yield "the same options and trained weights", f"other state. {fit.problem}"[:-1]
        theirs = {n: tuple(a["shape"]) for n, a in saved["arrays"].items() if "pending" not in n}
        shapes = {name: whole_shape(each) for name, each in self.variables.items()}
        for name in {**shapes, **theirs}:
            if shapes.get(name) != theirs.get(name):
                yield f"'{name}' of shape {shapes.get(name)}", f"shape {theirs.get(name)}"

    def stores(self, saved: dict[str, Any]) -> list[tuple[Store, Layout]]:
        """Returns the store of each of our optimizers, with its layout in a manifest."""
        pairs = zip(self.optimizers, saved["optimizers"], strict=False)
        ours = [(stores_in(o)[0], fields) for o, fields in pairs if isinstance(o, RowOptimizer)]
        # A hybrid is saved as the stock optimizer is, with no layout.
        return [(s, Layout(**f) if "arrays" in f else s.layout_in(self.model)) for s, f in ours]

    def _misplaced(self, ours: list[str], theirs: list[str], kinds: list[Any]) -> list[int]:
        """Returns the places whose names the checkpoint has elsewhere. A new name says nothing."""
        sides = [list(zip(paths, kinds, strict=True)) for paths in (ours, theirs)]
        pairs = matching.counterparts(sides[0], sides[1], internals.layers_in(self.model))
        return [place for place, other in pairs.items() if other != place]

    def _layer_problem(self, ours: Any, saved: Any) -> tuple[str, str] | None:
        """Compares the layers that have state of their own. Format 1 doesn't list them."""
        sides = ours["layers"], saved.get("layers", ours["layers"])
        kinds, names = ([[each[field] for each in side] for side in sides] for field in (0, 1))
        if kinds[0] == kinds[1] and not self._misplaced(names[0], names[1], kinds[0]):
            return None
        return f"state of their own for the layers {names[0]}", f"that of {names[1]}"
