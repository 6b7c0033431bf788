"""Reads an optimizer's config off its constructor, so that a subclass needs no `get_config`."""

import inspect
import math
import types
from collections.abc import Container, Mapping
from typing import Any

import keras
import numpy as np

from keras_sparse_opt.core import checks
from keras_sparse_opt.core.tensors import dtype_of, is_schedule

register = keras.saving.register_keras_serializable("keras_sparse_opt")

# Maps each argument that is to be a variable again to that variable's name and dtype.
_VARIABLES = "as_variables"
_RANGE = "__range__"


def serialised(arguments: dict[str, Any], declared: Container[str]) -> dict[str, Any]:
    """Schedules become their configs, and variables their present values.

    A tensor in one of our `declared` arguments may change in place, so it counts as a variable.
    """
    config, variables = {}, {}
    for name, value in arguments.items():
        is_named = isinstance(value, keras.Variable)
        if is_named or (name in declared and keras.ops.is_tensor(value)):
            variables[name] = {"name": value.name if is_named else name, "dtype": dtype_of(value)}
            value = keras.ops.convert_to_numpy(value).tolist()
        elif is_schedule(value):
            value = keras.saving.serialize_keras_object(value)
        config[name] = _plain(value)
    rate = config.get("learning_rate")
    if isinstance(rate, float) and not 0 <= rate < math.inf:  # the constructor refuses the number
        variables["learning_rate"] = {"name": "learning_rate", "dtype": "float32"}
    return {**config, _VARIABLES: variables} if variables else config


def _plain(value: Any) -> Any:
    if isinstance(value, types.MappingProxyType):
        return {pattern: _plain(each) for pattern, each in value.items()}
    if isinstance(value, range):
        return {"class_name": _RANGE, "config": [value.start, value.stop, value.step]}
    return list(value) if isinstance(value, tuple) else value


def _rebuilt(value: Any, custom_objects: dict[str, Any] | None) -> Any:
    if not isinstance(value, Mapping):
        return value
    if value.get("class_name") == _RANGE:
        return range(*value["config"])
    if "class_name" in value and "config" in value:
        return keras.saving.deserialize_keras_object(value, custom_objects)
    return {key: _rebuilt(each, custom_objects) for key, each in value.items()}


def arguments_of(optimizer: keras.optimizers.Optimizer, known: dict[str, Any]) -> dict[str, Any]:
    """The values of the arguments that the constructor takes, itself or through `**kwargs`.

    `known` is Keras's own config.
    """
    config: dict[str, Any] = {}
    for cls in type(optimizer).__mro__:
        if cls is keras.optimizers.Optimizer:
            return {**known, **config}
        if "__init__" not in vars(cls):
            continue
        parameters = list(inspect.signature(vars(cls)["__init__"]).parameters.values())[1:]
        for p in parameters:
            if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
                config[p.name] = known[p.name] if p.name in known else _value(optimizer, p.name)
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return config


def _value(optimizer: keras.optimizers.Optimizer, name: str) -> Any:
    if not hasattr(optimizer, name):
        raise ValueError(
            f"To be saved, `{type(optimizer).__name__}` must keep each constructor argument in an "
            f"attribute of the same name. Received: no attribute `{name}`. Set `self.{name}`."
        )
    return getattr(optimizer, name)


def deserialised(config: dict[str, Any], custom_objects: dict[str, Any] | None) -> dict[str, Any]:
    """The config with its schedules and variables made anew."""
    arguments = {name: _rebuilt(value, custom_objects) for name, value in config.items()}
    for name, details in arguments.pop(_VARIABLES, {}).items():
        value = np.array(arguments[name])
        arguments[name] = checks.SavedVariable(value, trainable=False, **details)
    return arguments


def with_public_names(config: Any) -> Any:
    """The config with stock optimizers under their public names.

    On torch, Keras saves them under its torch-only subclasses, which fail on other backends.
    """
    if not isinstance(config, dict):
        return config
    if str(config.get("module")).startswith("keras.src.backend.torch.optimizers"):
        config = {**config, "module": "keras.optimizers", "registered_name": None}
    return {key: with_public_names(value) for key, value in config.items()}
