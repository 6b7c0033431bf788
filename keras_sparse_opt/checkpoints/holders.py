"""Saves and loads, by Keras's own protocol, the state that isn't just a model's variables.

A *holder* of such state is a layer that has its own `save_own_variables`, `load_own_variables` or
assets, or an optimizer that a layer or the model keeps beside the compiled one.
"""

import contextlib
import io
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core import stock
from keras_sparse_opt.deferred.table import deferred_table_of

_ASSETS, _BOUNDARIES = "assets", "bin_boundaries"
_NOT_READY = AttributeError, TypeError, ValueError  # from saving a layer that has no state yet


class Holders(NamedTuple):
    """The layers and optimizers of one model that have state beside its variables.

    Attributes:
        optimizers: By the place of the layer that keeps each, and its attribute there.
    """

    layers: list[keras.Layer]
    optimizers: dict[str, keras.optimizers.Optimizer]

    @classmethod
    def of(cls, model: keras.Model) -> "Holders":
        layers, optimizers = internals.layers_in(model), {}
        compiled = stock.optimizers_in(model.optimizer) if getattr(model, "optimizer", None) else []
        seen = {id(each) for each in compiled if not internals.has_own_state(each)}
        for place, layer in enumerate(layers):
            for name, optimizer in optimizers_kept_by(layer):
                if id(optimizer) not in seen:
                    seen.add(id(optimizer))
                    optimizers[f"{place}/{name}"] = optimizer
        return cls(list(filter(internals.has_own_state, layers)), optimizers)

    def by_name(self) -> dict[str, Any]:
        layers = {f"holders/layers/{place}": each for place, each in enumerate(self.layers)}
        return layers | {f"holders/optimizers/{n}": each for n, each in self.optimizers.items()}


def optimizers_kept_by(layer: keras.Layer) -> Iterator[tuple[str, keras.optimizers.Optimizer]]:
    """Yields the optimizers in a layer's attributes, lists and dicts, and those inside them."""

    def search(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, keras.optimizers.Optimizer):
            yield from ((f"{name}.{i}", each) for i, each in enumerate(stock.optimizers_in(value)))
        elif isinstance(value, list | tuple | dict):
            for place, each in enumerate(value.values() if isinstance(value, dict) else value):
                yield from search(f"{name}.{place}", each)

    # A private attribute comes last, as TensorFlow lists all the others in one.
    for name in sorted(vars(layer), key=lambda name: (name.startswith("_"), name)):
        yield from search(name, vars(layer)[name])


class State(NamedTuple):
    """The saved state of one holder.

    Attributes:
        entries: Its store, whose values are arrays or variables.
        assets: A zip file of them, if it has that method.
    """

    entries: dict[str, Any]
    assets: Any

    @classmethod
    def of(cls, holder: Any) -> "State":
        entries: dict[str, Any] = {}
        holder.save_own_variables(entries)
        # Keras keeps these in the config, which a checkpoint lacks.
        if getattr(holder, "num_bins", None) and getattr(holder, _BOUNDARIES, None) is not None:
            entries[_BOUNDARIES] = np.array(holder.bin_boundaries, "float64")
        return cls(entries, _assets_of(holder))

    def copied(self) -> "State":
        return State({key: _array(value) for key, value in self.entries.items()}, self.assets)

    def load_into(self, holder: Any) -> None:
        """Assets that the holder already has are left alone, as `load_weights` leaves all."""
        entries = dict(self.entries)
        if isinstance(holder, keras.layers.Discretization) and _BOUNDARIES in entries:
            holder.bin_boundaries = entries.pop(_BOUNDARIES).tolist()
        holder.load_own_variables(entries)
        had: Any = None
        with contextlib.suppress(*_NOT_READY):
            had = _assets_of(holder)
        if self.assets is not None and not np.array_equal(self.assets, had):
            with tempfile.TemporaryDirectory() as folder:
                zipfile.ZipFile(io.BytesIO(self.assets.tobytes())).extractall(folder)
                holder.load_assets(folder)

    def equals(self, other: "State") -> bool:
        pairs = [(value, other.entries.get(key, ())) for key, value in self.entries.items()]
        return all(np.array_equal(a, b) for a, b in (*pairs, (self.assets, other.assets)))


def _assets_of(holder: Any) -> Any:
    if not hasattr(holder, "save_assets"):
        return None
    with tempfile.TemporaryDirectory() as folder, io.BytesIO() as data:
        holder.save_assets(folder)
        with zipfile.ZipFile(data, "w") as archive:
            for path in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
                name = zipfile.ZipInfo(path.relative_to(folder).as_posix())  # with no date
                archive.writestr(name, path.read_bytes())
        return np.frombuffer(data.getvalue(), "uint8")


def _array(value: Any) -> np.ndarray:
    return np.array(keras.ops.convert_to_numpy(value))


def gathered(
    holders: Holders, names: Mapping[int, str]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the holders' share of a manifest, and their arrays.

    An entry that is one of the model's variables is only named, as the checkpoint has it anyway.
    """
    listed, arrays = {}, {}
    for name, holder in holders.by_name().items():
        state, entries = State.of(holder), {}
        for place, (key, value) in enumerate(state.entries.items()):
            if id(value) not in names:
                arrays[f"{name}/{place}"] = _storable(holder, key, value)
            elif table := deferred_table_of(value):
                table.before_access()  # the layer will be given these rows as they are saved
            entries[key] = names.get(id(value), f"{name}/{place}")
        if state.assets is not None:
            arrays[f"{name}/{_ASSETS}"] = state.assets
        listed[name] = {"entries": entries, _ASSETS: state.assets is not None}
    return listed, arrays


def _storable(holder: Any, key: Any, value: Any) -> np.ndarray:
    array = _array(value)
    is_text = array.dtype.kind in "OS" and all(isinstance(each, bytes) for each in array.flat)
    if not (isinstance(key, str) and (is_text or array.dtype.kind in "biufcV")):
        raise ValueError(
            f"Expected arrays of numbers or bytes from `save_own_variables` of '{holder.name}'. "
            f"Received: {key!r}, of dtype {array.dtype}. Nothing was written. Encode that entry."
        )
    return array


def saved_states(
    holders: Holders, listed: Mapping[str, Any], read: Callable[[str], np.ndarray]
) -> list[tuple[Any, State]]:
    """Reads each holder's state. `listed` is what `gathered` gave at the save."""
    states = []
    for name, holder in holders.by_name().items():
        if name in listed:
            entries = {key: read(each) for key, each in listed[name]["entries"].items()}
            assets = read(f"{name}/{_ASSETS}") if listed[name][_ASSETS] else None
            states.append((holder, State(entries, assets)))
        else:
            warnings.warn(
                f"The checkpoint lacks what '{holder.name}' holds beside the model's variables, so "
                "that stays as it is.",
                stacklevel=2,
            )
    return states


def load(model: keras.Model, states: list[tuple[Any, State]]) -> None:
    """Loads all of the states, or raises and puts back what each holder had."""
    has_changed = False
    with contextlib.ExitStack() as undo:
        for holder, state in states:
            before = None
            with contextlib.suppress(*_NOT_READY):
                before = State.of(holder).copied()
                undo.callback(before.load_into, holder)
            state.load_into(holder)
            has_changed |= not (before and state.equals(before))
        undo.pop_all()
    if has_changed:  # a compiled function may hold the old state as constants
        with internals.remaking_functions(model):
            pass
