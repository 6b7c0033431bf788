"""Every private member of Keras that we use, so that a change in Keras is mended in one place."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
from keras.src import backend
from keras.src.backend import config
from keras.src.backend.common import global_state, masking
from keras.src.backend.common import stateless_scope as _scopes
from keras.src.quantizers import utils as _quantizers
from keras.src.trainers.data_adapters import data_adapter_utils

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

# The attributes in which Keras's optimizers keep a scalar variable.
SCALARS = "_iterations", "_learning_rate", "_u_product", "step_counter", "dynamic_scale"

# An optimizer's variables


def step_variable(optimizer: Optimizer) -> keras.Variable:
    """Returns the count of calls to `apply`. `iterations` counts whole accumulations."""
    return optimizer._iterations


def step_count(optimizer: Optimizer) -> int:
    return int(optimizer._iterations.numpy())


def stored_rate(optimizer: Optimizer) -> Any:
    """The variable, schedule or function behind `learning_rate`."""
    return optimizer._learning_rate


def config_with_live_rate(optimizer: Optimizer, cls: type[Optimizer]) -> dict[str, Any]:
    """Returns a class's config, with any schedule or function as it is."""
    if isinstance(rate := optimizer._learning_rate, keras.Variable):
        return cls.get_config(optimizer)
    vars(optimizer)["_learning_rate"] = None
    try:
        return {**cls.get_config(optimizer), "learning_rate": rate}
    finally:
        vars(optimizer)["_learning_rate"] = rate


def adopt_rate(optimizer: Optimizer, variable: keras.Variable) -> None:
    untrack(optimizer, optimizer._learning_rate)
    optimizer._learning_rate = variable


def adopt_own_variable(optimizer: Optimizer, old: keras.Variable, new: keras.Variable) -> None:
    """Puts another variable wherever the optimizer has one of its scalars."""
    place = [variable is old for variable in optimizer._variables].index(True)
    later = list(optimizer._variables)[place + 1 :]
    for variable in (old, *later):
        untrack(optimizer, variable)
    for name in [name for name, value in vars(optimizer).items() if value is old]:
        setattr(optimizer, name, new)
    for variable in (new, *later):
        track(optimizer, variable)


def own_variables(optimizer: Optimizer) -> list[keras.Variable]:
    """A wrapper's `variables` also lists those of its inner optimizers."""
    return optimizer._variables


def track(optimizer: Optimizer, variable: keras.Variable) -> None:
    if not any(variable is each for each in optimizer._variables):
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


def wrap_strategy(optimizer: Optimizer, wrapper: Callable[[Any], Any]) -> None:
    """Wraps the TensorFlow strategy through which Keras's callbacks write the optimizer."""
    optimizer._distribution_strategy = wrapper(optimizer._distribution_strategy)


def scalar_state(optimizer: Optimizer, name: str) -> keras.Variable:
    """State that a stock optimizer keeps once for all variables, such as Nadam's product."""
    return getattr(optimizer, f"_{name}")


def factors_of(adafactor: Optimizer, variable: Any) -> tuple[keras.Variable, keras.Variable]:
    """The means of the squared gradient of each row, and of each column."""
    place = position_of(adafactor, variable)
    return adafactor._r[place], adafactor._c[place]


def takes_adamw(muon: Optimizer, variable: Any) -> bool:
    return muon._should_use_adamw(variable)


# The variables that it trains


def trained_variables(optimizer: Optimizer) -> list[Any]:
    return optimizer._trainable_variables


def key_of(optimizer: Optimizer, variable: Any) -> Any:
    """Returns a key that a Keras variable, its `tf.Variable` and each replica's copy share."""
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


@dataclasses.dataclass(slots=True)
class _Swapped:
    """Swaps one of Keras's scopes for this one, and back. Each eager look-up does so."""

    name: str
    scope: Any

    def __enter__(self) -> None:
        current = global_state.get_global_attribute(self.name)
        global_state.set_global_attribute(self.name, self.scope)
        self.scope = current

    def __exit__(self, *error: object) -> None:
        self.__enter__()


def back_in(scope: Any) -> contextlib.AbstractContextManager[None]:
    """Returns to what `stateless_scope` gave earlier."""
    return _Swapped("stateless_scope", scope)


def outside_stateless_scope() -> contextlib.AbstractContextManager[None]:
    return back_in(None)


def no_autocast() -> contextlib.AbstractContextManager[None]:
    """Opens a scope in which a variable gives its stored value, even under mixed precision."""
    return _Swapped("autocast_scope", None)


def stored_value(variable: keras.Variable) -> Any:
    """The tensor, whatever the scope. It is `None` while JAX's `fit` holds it."""
    return variable._value


def set_stored_value(variable: keras.Variable, value: Any) -> None:
    """Assigns on JAX without Keras's checks, which take longer than a small step."""
    variable._value = value


def stored_dtype(variable: Any) -> Any:
    """A variable's `dtype` is slow, and inside a mixed-precision layer it isn't the stored one."""
    return getattr(variable, "_dtype", None)


def stored_layout(variable: keras.Variable) -> Any:
    return getattr(variable, "_layout", None)


def lay_out(variable: keras.Variable, layout: Any) -> None:
    variable._layout = layout
    variable.assign(variable.value)


# Models

# The modules whose `save_own_variables` and `load_own_variables` need nothing but the variables.
_PLAIN_SAVERS = (
    *("keras.src.layers.layer", "keras.src.layers.core.", "keras.src.layers.convolutional."),
    *("keras.src.optimizers.", "keras_sparse_opt."),
)

passes_filters = _quantizers.should_quantize_layer  # those of `model.quantize`

# The method by which JAX's trainer takes the values out of the variables.
TAKE_JAX_STATE = "_get_jax_state"


def holds_jax_state(model: keras.Model) -> bool:
    """Whether the trainer has taken the values, and so will put them back."""
    return not model._jax_state_synced


def is_nnx_enabled() -> bool:
    return config.is_nnx_enabled()


def name_of_jax_state_sync(model: keras.Model) -> str:
    """The method that puts them back. Keras has renamed it."""
    return "state_sync" if hasattr(model, "state_sync") else "jax_state_sync"


def sync_state(model: keras.Model) -> None:
    """Puts back the values that a running `fit` holds on JAX."""
    getattr(model, name_of_jax_state_sync(model), lambda: None)()


def set_first_epoch(model: keras.Model, epoch: int | None) -> None:
    """Overrides `fit`'s `initial_epoch`, if it is called from `on_train_begin`."""
    model._initial_epoch = epoch


def layers_in(model: keras.Model) -> list[keras.Layer]:
    """The model, and its layers at any depth."""
    return model._flatten_layers()


@contextlib.contextmanager
def remaking_functions(model: keras.Model) -> Iterator[None]:
    """Drops the compiled functions of the models in this one, and makes them anew afterwards, as
    a callback may be calling in the middle of `fit`."""
    models = [layer for layer in layers_in(model) if isinstance(layer, keras.Model)]
    names = [f"{kind}_function" for kind in ("train", "test", "predict")]
    dropped = [(each, n) for each in models for n in names if getattr(each, n) is not None]
    for each, name in dropped:
        setattr(each, name, None)
    yield
    for each, name in dropped:
        getattr(each, f"make_{name}")()


def has_own_state(saveable: Any) -> bool:
    """Whether a layer or an optimizer saves or loads more than its variables."""
    methods = saveable.save_own_variables, saveable.load_own_variables
    is_plain = all(getattr(each, "__module__", "").startswith(_PLAIN_SAVERS) for each in methods)
    return hasattr(saveable, "save_assets") or not is_plain


def set_mask(tensor: Any, mask: Any) -> None:
    """A layer's `compute_mask` sees its first argument alone."""
    masking.set_keras_mask(tensor, mask)


def forward_pass() -> Any:
    """An object that lasts as long as the outermost call of a layer, from inside one."""
    return stateless_scope() or global_state.get_global_attribute("current_call_ctx")


def unmeasured_compile_config() -> dict[str, Any] | None:
    """The running model's arguments to `compile`, until Keras's own step has built its metrics."""
    model = getattr(global_state.get_global_attribute("current_call_ctx"), "entry_layer", None)
    metrics = getattr(model, "_compile_metrics", None)
    if model is None or metrics is None or metrics.built or not hasattr(model, "_compile_config"):
        return None
    names = "compute_metrics", "train_step", "test_step"
    is_stock = all(getattr(type(model), name) is getattr(keras.Model, name) for name in names)
    return model._compile_config.config if is_stock else None


def copy_in_progress(name: str) -> keras.Layer | None:
    """While Keras clones a model or builds one from its config, the new layer of that name.

    Those copy each layer by itself, where a saved file says which layers are shared.
    """
    if global_state.get_global_attribute("shared_objects/id_to_obj_map") is not None:
        return None
    for frame in frames():
        function, names = frame.f_code.co_name, frame.f_locals
        made = {"wrapped_clone_function": "cache", "functional_from_config": "created_layers"}
        for layer in names[made[function]].values() if function in made else ():
            inner = layers_in(layer) if isinstance(layer, keras.Layer) else []
            if found := [each for each in inner if each.name == name]:
                return found[0]
        if function == "_clone_functional_model":
            for layer in (each for each in names["model"].layers if each.name == name):
                return names["clone_function"](layer)
        elif function == "functional_from_config" and any(
            each["name"] == name for each in names["functional_config"]["layers"]
        ):
            raise ValueError(
                f"Expected '{name}' before the layer that is tied to it. Received: a config that "
                "has it later. Copy this model with `clone_model`, or save and load it."
            )
    return None


def layers_fed_sparse_tensors() -> list[keras.Layer]:
    """Returns the running model's layers whose declared inputs are sparse."""
    model = next((caller for caller in callers("self") if isinstance(caller, keras.Model)), None)
    return [
        layer
        for layer in (layers_in(model) if model is not None else ())
        if not isinstance(layer, keras.Model)
        if any(tensor.sparse for node in layer._inbound_nodes for tensor in node.input_tensors)
    ]


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns a layer's weights without those of the layers in it, in the order of `weights`."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


class Uncollecting:
    """A mixin for a layer. Keras would stop all threads to collect garbage as it drops a weight."""

    def __delattr__(self: Any, name: str) -> None:
        if isinstance(value := getattr(self, name), keras.Variable):
            self._untrack_variable(value)
        super(keras.Layer, self).__delattr__(name)


def table_of(layer: keras.layers.Embedding) -> keras.Variable | None:
    """Returns the stored weights. `embeddings` is computed under LoRA, and raises if unbuilt."""
    return getattr(layer, "_embeddings", None)


def record_optimizer(model: keras.Model) -> None:
    """Puts the optimizer among the saved arguments to `compile`, which lack any wrapper."""
    if compile_config := getattr(model, "_compile_config", None):
        compile_config.config["optimizer"] = model.optimizer


def drop_optimizer(model: keras.Model) -> None:
    """Leaves a model that still evaluates. It is saved as not compiled, or Keras's load fails."""
    getattr(model, "_delete_tracking", str)("optimizer")  # TensorFlow would keep it
    model.optimizer = None
    vars(model).pop("_compile_config", None)


def ddp_model(model: keras.Model) -> Any:
    """Returns the `DistributedDataParallel` that Keras has put around the model, if any."""
    return getattr(model, "ddp_model", None)


def size_of_batch() -> int:
    """Returns that of the step which Keras's `train_function` is taking on torch, or else 0."""
    loops = (f.f_locals for f in frames() if f.f_code.co_name == "train_function")
    inputs = keras.tree.flatten(next((each.get("step_data") for each in loops), None))
    return next((each.shape[0] for each in inputs if hasattr(each, "shape")), 0)


def size_of_loss(model: keras.Model, y_pred: Any) -> int | None:
    """Returns how many terms a masked loss is the mean of, or -1 if it has no mask.

    It is `None` unless Keras's own `train_step` is taking a mean.
    """
    losses = getattr(getattr(model, "_compile_loss", None), "_flat_losses", None)
    is_stock = type(model).train_step is keras.Model.train_step and is_inside("train_function")
    reductions = {each.loss.reduction for each in losses or ()}
    if not (is_stock and losses) or reductions & {"sum", "none", None}:
        return None
    mask = None if losses[1:] else masking.get_keras_mask(y_pred)
    return -1 if mask is None else int(mask.sum())


def skip_ddp(model: keras.Model) -> None:
    object.__setattr__(model, "ddp_model", model)


def drop_ddp(model: keras.Model) -> None:
    if ddp_model(model) is not None:
        object.__setattr__(model, "ddp_model", None)


# The inside of `fit`


def running_fit() -> dict[str, Any] | None:
    """Returns the local variables of Keras's own `fit`, from inside one."""
    fits = (frame.f_locals for frame in frames() if frame.f_code.co_name == "fit")
    return next((dict(names) for names in fits if "epoch_iterator" in names), None)


def renew_jax_state() -> None:
    """Shows a running `fit` the values that a callback has written in place.

    If its data then turn out to have ended, it puts back the values of the last step, which would
    be deleted by now.
    """
    model = (running_fit() or {}).get("self")
    if model is not None and getattr(model, "_jax_state", None) and model._jax_state_synced:
        for name in model._jax_state:
            is_state = name == "optimizer_variables"
            variables = model.optimizer.variables if is_state else getattr(model, name)
            model._jax_state[name] = list(map(stored_value, variables))


def call_between_steps(callback: keras.callbacks.Callback, is_last: bool) -> None:
    """Has a callback called in `fit`'s own thread, first or last. Call it as training begins."""
    lists = {id(c): c for c in callers("self") if isinstance(c, keras.callbacks.CallbackList)}
    for each in lists.values():
        each._async_train = False
        if callback in each.callbacks:  # a new list, as the old one is being walked
            others = [c for c in each.callbacks if c is not callback]
            each.callbacks = [*others, callback] if is_last else [callback, *others]
        callback = each


def forget_swap(callbacks: keras.callbacks.CallbackList) -> None:
    """Tells `SwapEMAWeights` that the model has its training weights, as after a restore."""
    for each in callbacks.callbacks:
        if isinstance(each, keras.callbacks.SwapEMAWeights):
            each._ema_weights_in_model = False


def arrays_of(epoch_iterator: Any) -> list[Any] | None:
    """Returns the arrays that `fit` was given, or `None` for a stream."""
    inputs = getattr(epoch_iterator.data_adapter, "_inputs", None)
    return None if inputs is None else keras.tree.flatten(inputs)


def starts_afresh(epoch_iterator: Any) -> bool:
    """Whether the next epoch starts at the data's beginning."""
    is_under_way = epoch_iterator._current_iterator is not None and epoch_iterator._steps_seen
    return not (epoch_iterator.steps_per_epoch and is_under_way)


def end_epoch_unread(epoch_iterator: Any) -> None:
    """Ends an epoch of a known length that has begun, and reads no more of its data."""
    collections.deque(epoch_iterator._epoch_iterator, maxlen=0)


def items_in_a_call(epoch_iterator: Any) -> int:
    """Returns how many a call of `train_function` takes. On JAX, Keras has come to stack them."""
    is_stacked = keras.backend.backend() == "jax" and hasattr(
        data_adapter_utils, "PartialBatchList"
    )
    return 1 if is_stacked else epoch_iterator.steps_per_execution


# The state of the process

# The module whose `take` is behind `keras.ops.take`. Keras has moved it.
numpy_ops = getattr(backend, "ops", backend).numpy


def torch_device() -> str:
    """The one to which `keras.ops` move their operands."""
    return _backend_core().get_device()


@functools.cache
def _backend_core() -> Any:
    """Returns the backend's `core` module, which Keras has moved."""
    return sys.modules[backend.device_scope.__module__]


def model_in_transit() -> keras.Model | None:
    """The model that Keras is saving or loading. An optimizer holds no reference to its own."""
    return next((s for s in callers("saveable") if isinstance(s, keras.Model)), None)


def is_loading_model() -> bool:
    return is_inside("compile_from_config")


def is_inside(*functions: str) -> bool:
    """Whether a function with one of these names is running."""
    return any(frame.f_code.co_name in functions for frame in frames())


def frames() -> Iterator[types.FrameType]:
    """The running functions, innermost first."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        yield frame


def is_called_from(*modules: str) -> bool:
    """Whether a running function is from a module whose name starts with one of these."""
    return any(frame.f_globals.get("__name__", "").startswith(modules) for frame in frames())


def callers(name: str) -> Iterator[Any]:
    """The first argument of each running function that calls it `name`, innermost first."""
    return (f.f_locals.get(name) for f in frames() if f.f_code.co_varnames[:1] == (name,))


class _ScopedMode(str):
    """Keras's `x64_mode` of "off", except that inside `x64` it equals "explicit_x64"."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other == ("explicit_x64" if _is_x64.get() else "off")

    def __ne__(self, other: object) -> bool:
        return not self == other


_is_x64 = contextvars.ContextVar("x64", default=False)
_x64_lock, _x64_scopes = threading.Lock(), list[None]()


@contextlib.contextmanager
def x64() -> Iterator[None]:
    """Turns Keras's `x64_mode` on for the running thread alone. Its setter would for all."""
    with _x64_lock:
        _x64_scopes.append(None)
        if type(mode := getattr(config, "_X64_MODE", None)) is str and mode == "off":
            config._X64_MODE = _ScopedMode(mode)
    token = _is_x64.set(True)
    try:
        yield
    finally:
        _is_x64.reset(token)
        with _x64_lock:
            _x64_scopes.pop()
            if not _x64_scopes and isinstance(getattr(config, "_X64_MODE", None), _ScopedMode):
                config._X64_MODE = "off"
