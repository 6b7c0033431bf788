"""Lets a quantized model restore the checkpoint of one that has floats in those layers."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_sparse_opt.checkpoints.locking import Write
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt.runtime.patches import Patches
from keras_sparse_opt.state.moving import copy_rows
from keras_sparse_opt.tables.quantizing import MODE
from keras_sparse_opt.tables.table import Table


@dataclasses.dataclass
class Floats:
    """A model's weights, as a checkpoint has them. Each is named by its place among those.

    Attributes:
        weights: A table's codes stand for its floats, and a twin's weights for its layer's.
        tables: By name, those that quantize their rows as they arrive.
        twins: Each other quantized layer, with a float layer like it and the names of its weights.
    """

    weights: list[Variable] = dataclasses.field(default_factory=list)
    tables: dict[str, Table] = dataclasses.field(default_factory=dict)
    twins: list[tuple[keras.Layer, keras.Layer, list[str]]] = dataclasses.field(
        default_factory=list
    )

    @classmethod
    def of(cls, model: keras.Model, saved: Mapping[str, Any] | None) -> "Floats":
        layers = [layer for layer in internals.layers_in(model) if layer.quantization_mode]
        owners = {id(weight): each for each in layers for weight in internals.own_weights(each)}
        floats, seen = cls(), set[int]()
        for weight in model.weights:
            if saved is None or (layer := owners.get(id(weight))) is None:
                floats.weights.append(weight)
            elif id(layer) not in seen:
                seen.add(id(layer))
                floats._add(layer, saved)
        return floats

    def _add(self, layer: keras.Layer, saved: Mapping[str, Any]) -> None:
        own, first = internals.own_weights(layer), len(self.weights)
        theirs = [each["path"].rpartition("/")[2] for each in saved["weights"][first:][: len(own)]]
        if sorted(theirs) == sorted(each.name for each in own):  # it was saved with its scales
            self.weights += sorted(own, key=lambda each: theirs.index(each.name))
        elif isinstance(layer, keras.layers.Embedding) and getattr(layer, "tie_weights", True):
            if layer.quantization_mode != MODE or layer.lora_enabled:
                raise ValueError(
                    f"Expected a plain int8 table to take a checkpoint's floats. Received: "
                    f"'{layer.name}', in {layer.quantization_mode} or with LoRA. Nothing was "
                    "changed. Restore into a float model, and then quantize that."
                )
            self.tables[f"weights/{first}"] = table = Table(layer)
            self.weights += [table.variable, *(table.id_map.variables if table.id_map else ())]
        else:
            policy = layer.dtype_policy.name.rpartition("_from_")[2]
            config = {
                **layer.get_config(),
                "dtype": policy,
                "quantization_config": None,
            }
            twin = type(layer).from_config(config)
            twin.build_from_config(layer.get_build_config() or {"input_shape": None})
            self.weights += twin.weights
            names = [f"weights/{place}" for place in range(first, len(self.weights))]
            self.twins.append((layer, twin, names))

    @property
    def twinned(self) -> set[str]:
        return {name for _, _, names in self.twins for name in names}

    def quantized(self, read: Callable[[str], np.ndarray]) -> list[Write]:
        """Gives each twin its floats and quantizes it. Returns the writes to its layer."""
        writes: list[Write] = []
        for layer, twin, names in self.twins:
            twin.set_weights(list(map(read, names)))
            Patches().extend(twin, internals.Uncollecting)
            twin.quantize(layer.quantization_mode, False, layer.quantization_config)
            values = {weight.name: np.array(weight.numpy()) for weight in twin.weights}
            for weight in internals.own_weights(layer):
                writes.append((functools.partial(copy_rows, target=weight), (values[weight.name],)))
        return writes
