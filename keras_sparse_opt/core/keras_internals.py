"""Every private member of Keras that we use, so that a change in Keras is mended in one place."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import keras
from keras.src import backend
from keras.src.backend import config
from keras.src.backend.common import global_state
from keras.src.backend.common import stateless_scope as _scopes

Optimizer: TypeAlias = keras.optimizers.Optimizer

# The methods through which Keras's own `apply` takes a step. Ours calls none of them.
STEP_HOOKS = (
    "update_step",
    "assign",
    "assign_add",
    "assign_sub",
    "_apply_weight_decay",
    "_backend_apply_gradients",
    "_backend_update_step",
    "_update_model_variables_moving_average",
)

# Keras would load these attributes' optimizers again under a second name, and forget any error.
ALIASES = ("_inner_optimizers",)

# An optimizer's variables


def step_variable(optimizer: Optimizer) -> keras.Variable:
    """It counts calls to `apply`, where `iterations` counts whole accumulations."""
    return optimizer._iterations


def stored_rate(optimizer: Optimizer) -> Any:
    """The variable, schedule or function behind `learning_rate`."""
    return optimizer._learning_rate


def adopt_rate(optimizer: Optimizer, variable: keras.Variable) -> None:
    untrack(optimizer, optimizer._learning_rate)
    optimizer._learning_rate = variable


def own_variables(optimizer: Optimizer) -> list[keras.Variable]:
    """A wrapper's `variables` also lists those of its inner optimizers."""
    return optimizer._variables


def track(optimizer: Optimizer, variable: keras.Variable) -> None:
    if not any(variable is own for own in optimizer._variables):
        optimizer._track_variable(variable)


def untrack(optimizer: Optimizer, variable: keras.Variable) -> None:
    optimizer._untrack_variable(variable)
    # TensorFlow refuses to save a list that has lost an element, so a new one takes its place.
    tracker = vars(optimizer).pop("_tracker")
    optimizer._variables = list(optimizer._variables)
    tracker.config["variables"] = tracker.config["variables"][0], optimizer._variables
    vars(optimizer)["_tracker"] = tracker


def average_of(optimizer: Optimizer, variable: Any) -> keras.Variable:
    return optimizer._model_variables_moving_average[position_of(optimizer, variable)]


def accumulator_of(optimizer: Optimizer, variable: Any) -> keras.Variable:
    return optimizer._accumulated_gradients[position_of(optimizer, variable)]


def scalar_state(optimizer: Optimizer, name: str) -> keras.Variable:
    """State that a stock optimizer keeps once for all variables, such as Nadam's product."""
    return getattr(optimizer, f"_{name}")


# The variables that it trains


def trained_variables(optimizer: Optimizer) -> list[Any]:
    return optimizer._trainable_variables


def key_of(optimizer: Optimizer, variable: Any) -> Any:
    """The same for a Keras variable, the `tf.Variable` inside it and each replica's copy."""
    return optimizer._var_key(variable)


def position_of(optimizer: Optimizer, variable: Any) -> int:
    return optimizer._get_variable_index(variable)


def check_known(optimizer: Optimizer, variables: Sequence[Any]) -> None:
    optimizer._check_variables_are_known(variables)


def uses_weight_decay(optimizer: Optimizer, variable: Any) -> bool:
    return optimizer._use_weight_decay(variable)


def has_decay_exclusions(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "_exclude_from_weight_decay")


def copy_decay_exclusions(source: Optimizer, target: Optimizer) -> None:
    for name in ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern"):
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))


def optimizer_map(multi: Optimizer) -> Any:
    return multi._optimizer_map


def owner_of(multi: Optimizer, variable: Any) -> int:
    """The position in `multi.optimizers` of the one that trains the variable."""
    return multi._var_to_optimizer_idx[key_of(multi, variable)]


# Parts of Keras's step


def complain_of_missing(optimizer: Optimizer, grads: Sequence[Any], variables: Any) -> None:
    """Warns of the gradients that are `None`, and raises if all are."""
    optimizer._filter_empty_gradients(grads, variables)


def is_overwritten(optimizer: Optimizer, variable: Any) -> bool:
    """Whether the variable takes its gradient as its new value, as float8's scales do."""
    return optimizer._overwrite_variable_with_gradient(variable)


def overwrite(optimizer: Optimizer, grads: Sequence[Any], variables: Sequence[Any]) -> None:
    optimizer._overwrite_variables_directly_with_gradients(grads, variables)


def clips_in_its_own_way(optimizer: Optimizer) -> bool:
    return type(optimizer)._clip_gradients is not Optimizer._clip_gradients


def clipped(optimizer: Optimizer, gradients: list[Any]) -> list[Any]:
    return optimizer._clip_gradients(gradients)


# Variables

stateless_scope = _scopes.get_stateless_scope  # the innermost one, or `None`


@contextlib.contextmanager
def _with_scope(name: str, scope: Any) -> Iterator[None]:
    outer = global_state.get_global_attribute(name)
    global_state.set_global_attribute(name, scope)
    try:
        yield
    finally:
        global_state.set_global_attribute(name, outer)


def back_in(scope: Any) -> contextlib.AbstractContextManager[None]:
    """Returns to what `stateless_scope` gave earlier."""
    return _with_scope("stateless_scope", scope)


def outside_stateless_scope() -> contextlib.AbstractContextManager[None]:
    return back_in(None)


def no_autocast() -> contextlib.AbstractContextManager[None]:
    """In this scope a variable's value is the stored one, even inside a mixed-precision layer."""
    return _with_scope("autocast_scope", None)


def stored_value(variable: keras.Variable) -> Any:
    """The tensor, whatever the scope. It is `None` while JAX's `fit` holds it."""
    return variable._value


def stored_dtype(variable: Any) -> Any:
    """A variable's `dtype` is slow, and inside a mixed-precision layer it isn't the stored one."""
    return getattr(variable, "_dtype", None)


def stored_layout(variable: keras.Variable) -> Any:
    return getattr(variable, "_layout", None)


# Models

# The method by which JAX's trainer takes the values out of the variables.
TAKE_JAX_STATE = "_get_jax_state"
# The one by which torch's lists a model's parameters. Keras 3.13 calls it before every batch.
LIST_TORCH_PARAMETERS = "_post_build"


def name_of_jax_state_sync(model: keras.Model) -> str:
    """The method that puts them back. Keras has renamed it."""
    return "state_sync" if hasattr(model, "state_sync") else "jax_state_sync"


def layers_in(model: keras.Model) -> list[keras.Layer]:
    """The model, and its layers at any depth."""
    return model._flatten_layers()


def layers_fed_sparse_tensors() -> list[keras.Layer]:
    """Those of the running model, as far as its functional parts declare their inputs."""
    model = next((caller for caller in callers("self") if isinstance(caller, keras.Model)), None)
    return [
        layer
        for layer in (layers_in(model) if model is not None else ())
        if not isinstance(layer, keras.Model)
        if any(tensor.sparse for node in layer._inbound_nodes for tensor in node.input_tensors)
    ]


def table_of(layer: keras.layers.Embedding) -> keras.Variable | None:
    """`embeddings` is computed under LoRA, and raises before the layer is built."""
    return getattr(layer, "_embeddings", None)


def swap_optimizer(model: keras.Model, optimizer: Optimizer) -> None:
    """What is saved of a compiled model is its arguments to `compile`, and not its attributes."""
    if optimizer is not model.optimizer:
        model.optimizer = model._compile_config.config["optimizer"] = optimizer


def ddp_model(model: keras.Model) -> Any:
    """On torch, the `DistributedDataParallel` that Keras has put around the model, if any."""
    return getattr(model, "ddp_model", None)


def skip_ddp(model: keras.Model) -> None:
    object.__setattr__(model, "ddp_model", model)


# The state of the process


def torch_device() -> str:
    """The one to which `keras.ops` move their operands."""
    return _backend_core().get_device()


@functools.cache
def _backend_core() -> Any:
    """Keras has moved that module."""
    return sys.modules[backend.device_scope.__module__]


def model_in_transit() -> keras.Model | None:
    """The model that Keras is saving or loading. An optimizer holds no reference to its own."""
    return next((s for s in callers("saveable") if isinstance(s, keras.Model)), None)


def is_loading_model() -> bool:
    return any(frame.function == "compile_from_config" for frame in inspect.stack(0))


def callers(name: str) -> Iterator[Any]:
    """The first argument of each running function that calls it `name`, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == (name,):
            yield frame.f_locals.get(name)
        frame = frame.f_back


_x64_lock = threading.Lock()
_x64_holders = 0


@contextlib.contextmanager
def x64() -> Iterator[None]:
    """Turns Keras's `x64_mode` on. Its public setter would also change JAX's flags for good."""
    global _x64_holders
    with _x64_lock:
        holds = _x64_holders > 0 or getattr(config, "_X64_MODE", None) == "off"
        if holds:
            _x64_holders += 1
            config._X64_MODE = "explicit_x64"
    try:
        yield
    finally:
        with _x64_lock:
            _x64_holders -= holds
            if holds and not _x64_holders:
                config._X64_MODE = "off"
