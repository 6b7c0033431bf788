"""Turns one of our optimizers into Keras's own, in place and with all its state."""

import inspect
from collections.abc import Mapping
from numbers import Real
from typing import Any

import keras
from keras import ops

from keras_sparse_opt.convert import EQUIVALENTS, move_attributes
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core import stock
from keras_sparse_opt.core.tensors import Variable, dtype_of
from keras_sparse_opt.optimizers.adam import LazyAdam
from keras_sparse_opt.optimizers.base import Optimizer, updater_of
from keras_sparse_opt.optimizers.keras_momentum import KerasMomentum
from keras_sparse_opt.optimizers.loss_scale import LossScaleOptimizer
from keras_sparse_opt.optimizers.multi import MultiOptimizer
from keras_sparse_opt.parts.interface import RowOptimizer, parts_of
from keras_sparse_opt.runtime import backend
from keras_sparse_opt.runtime.patches import Patches
from keras_sparse_opt.state.plan import has_idle_decay
from keras_sparse_opt.state.table import BUFFER

_NAMES: dict[type, str] = {
    **{cls: name for name, cls in EQUIVALENTS.items()},
    KerasMomentum: "SGD",
    LazyAdam: "Adam",
    LossScaleOptimizer: "LossScaleOptimizer",
    MultiOptimizer: "MultiOptimizer",
}
_OURS_ALONE = {"table_l2": None, "frozen_rows": None, "update_slots": True}


def check_revertible(optimizer: keras.optimizers.Optimizer) -> None:
    for each in stock.optimizers_in(optimizer):
        if isinstance(each, RowOptimizer):
            if lacking := _what_keras_lacks(each):
                raise ValueError(
                    f"Expected an optimizer that Keras has too. Received: '{each.name}', and Keras "
                    f"lacks {lacking}. Nothing was changed. To go on under another rule, compile "
                    "with it, and carry the state over with `kso.warm_start` if it fits."
                )
            parts_of(each).arguments.require_state("`detach`")


def _what_keras_lacks(ours: RowOptimizer) -> str:
    if type(ours) not in _NAMES:
        return f"`{type(ours).__name__}`"
    for name, off in _OURS_ALONE.items():
        if getattr(ours, name, off) is not off:
            return f"`{name}`"
    for name in _stock_parameters(ours):
        value = getattr(ours, name, None) if name in parts_of(ours).arguments.checks else None
        if not isinstance(value, Real | str | None):
            return f"a `{name}` that is no plain number"
    if isinstance(ours, Optimizer) and ours.lazy:
        rule, trained = ours.rule(), internals.trained_variables(ours)
        moves = ours.weight_decay or any(each.constraint is not None for each in trained)
        if moves or has_idle_decay(rule) or not rule.still_when_idle:
            return "its lazy form"
    return ""


def _stock_parameters(ours: RowOptimizer) -> list[str]:
    parameters = inspect.signature(
        getattr(keras.optimizers, _NAMES[type(ours)]).__init__
    ).parameters
    return [name for name in parameters if name not in ("self", "kwargs")]


def revert(optimizer: keras.optimizers.Optimizer) -> None:
    """For one that has passed `check_revertible`. It keeps each variable that Keras can use."""
    for inner in stock.inner_of(optimizer):
        revert(inner)
    if not isinstance(optimizer, RowOptimizer):
        return
    parts, variables = parts_of(optimizer), internals.trained_variables(optimizer)
    parts.arguments.traces.forget()
    arguments, state, shared = _arguments(optimizer), {}, {}
    if isinstance(optimizer, Optimizer) and (updater := updater_of(optimizer)).is_built:
        updater.release()
        state = {id(each.variable): each.arrays for each in updater.states.values()}
        shared = dict(updater.parameters.shared_state)
    spared = [variable for variable in variables if not parts.store.decays(variable)]

    # On torch, Keras's constructor returns a subclass.
    cls = getattr(keras.optimizers, _NAMES[type(optimizer)])
    old = move_attributes(optimizer, object.__new__(type(optimizer)))
    object.__setattr__(optimizer, "__class__", type(cls.__new__(cls)))
    optimizer.__init__(**arguments)
    for own in (internals.step_variable, internals.stored_rate):
        if isinstance(own(old), keras.Variable):
            internals.adopt_own_variable(optimizer, own(optimizer), own(old))
    internals.copy_decay_exclusions(old, optimizer)
    if spared and isinstance(old, Optimizer) and not internals.has_decay_exclusions(old):
        optimizer.exclude_from_weight_decay(spared)  # as a loaded file has said
    if old.built:
        _build(optimizer, variables, state)
    storage = backend.current().storage
    for name, variable in shared.items():
        storage.assign(internals.scalar_state(optimizer, name), variable.numpy())
    if not isinstance(old, Optimizer):
        for new, source in zip(*map(internals.own_variables, (optimizer, old)), strict=True):
            storage.assign(new, source.numpy())
    for name, value in vars(old).items():
        if not (name.startswith("_") or name in parts.arguments.checks or hasattr(optimizer, name)):
            object.__setattr__(optimizer, name, value)  # the user's own


def _arguments(ours: RowOptimizer) -> dict[str, Any]:
    if isinstance(ours, MultiOptimizer):
        routes, scale = inspect.unwrap(internals.optimizer_map(ours)), ours.loss_scale_factor
        return {"optimizer_map": routes, "loss_scale_factor": scale, "name": ours.name}
    names = [name for name in _stock_parameters(ours) if name != "learning_rate"]
    arguments = {name: getattr(ours, name) for name in names}
    if isinstance(ours, Optimizer):
        rate = internals.stored_rate(ours)
        arguments["learning_rate"] = 0.0 if isinstance(rate, keras.Variable) else rate
    return arguments


def _build(
    optimizer: Any, variables: list[Variable], state: Mapping[int, Mapping[str, Variable]]
) -> None:
    storage, patches = backend.current().storage, Patches()

    def add(method: Any, reference_variable: Variable, name: str, **options: Any) -> Variable:
        if (own := state.get(id(reference_variable), {}).get(name)) is None:
            return method(reference_variable, name, **options)
        with storage.on_device_of(own):
            if name == BUFFER:  # it holds the mean, and Keras's the sum
                storage.assign(own, own * optimizer.gradient_accumulation_steps)
            if dtype_of(own) == (dtype := dtype_of(reference_variable)):
                internals.track(optimizer, own)
                return own
            new = method(reference_variable, name, **options)
            storage.assign(new, ops.cast(own, dtype))
            return new

    patches.wrap(optimizer, "add_variable_from_reference", add)
    optimizer.build(variables)
    patches.undo()
