"""Reads an optimizer's config off its constructor, so that a subclass needs no `get_config`."""

import inspect
from typing import Any

import keras

register = keras.saving.register_keras_serializable("keras_sparse_opt")

_Schedule = keras.optimizers.schedules.LearningRateSchedule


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
    value = getattr(optimizer, name)
    if isinstance(value, _Schedule):
        return keras.saving.serialize_keras_object(value)
    return list(value) if isinstance(value, tuple) else value


def revived(config: dict[str, Any], custom_objects: dict[str, Any] | None) -> dict[str, Any]:
    """The config with its schedules deserialised."""
    return {
        name: keras.saving.deserialize_keras_object(value, custom_objects)
        if isinstance(value, dict) and "class_name" in value
        else value
        for name, value in config.items()
    }


def portable(config: Any) -> Any:
    """The config with stock optimizers under their public names.

    On torch, Keras saves them under its torch-only subclasses, which fail on other backends.
    """
    if not isinstance(config, dict):
        return config
    if str(config.get("module")).startswith("keras.src.backend.torch.optimizers"):
        config = {**config, "module": "keras.optimizers", "registered_name": None}
    return {key: portable(value) for key, value in config.items()}
