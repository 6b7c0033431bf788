"""Carries the bookkeeping of deferred steps through Keras's own loop, beside its state."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.runtime.patches import Patches
from keras_sparse_opt.runtime.steps import Host
from keras_sparse_opt_jax.inference import as_stored, locked
from keras_sparse_opt_jax.tracing import CarriedState, carrying, run_step


def patch_trainer(model: keras.Model, host: Host, patches: Patches) -> None:
    def make_train_function(method: Callable[..., Any], force: bool = False) -> None:
        if model.train_function is None or force:
            method(force=True)
            if host.tables():
                model.train_function = _TrainFunction(model, host, method)

    def take_state(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("optimizer_variables"):  # it is for `evaluate` or `predict`
            return method(*args, **kwargs)
        made = model.train_function
        if (made.state.tables if isinstance(made, _TrainFunction) else []) != host.tables():
            model.make_train_function(force=True)  # a callback has changed an argument
        return as_stored(host.tables, method, *args, **kwargs)

    patches.wrap(model, "make_train_function", make_train_function)
    patches.wrap(model, keras_internals.TAKE_JAX_STATE, take_state)
    patches.wrap(model, "train_on_batch", functools.partial(locked, host.tables))


class _TrainFunction:
    """Keras's function, for a state that has the bookkeeping too. It takes and gives the usual."""

    def __init__(self, model: keras.Model, host: Host, make: Callable[..., Any]) -> None:
        self.model, self.state, self.plain = model, CarriedState(host), model.train_function
        patches = Patches()
        patches.wrap(model, "train_step", functools.partial(_train_step, model, self.state))
        try:
            with carrying(self.state.tables):
                make(force=True)
        finally:
            patches.undo()
        self.deferring = model.train_function

    def __call__(self, state: Any, iterator: Any) -> Any:
        # Only Keras's own loop is sure to put the state back whole, so no other gets stale rows.
        if not keras_internals.holds_jax_state(self.model):
            return self.plain(state, iterator)
        carried, (weights, frozen, own, metrics) = self.state, state
        own = carried.joined(own, [keras_internals.stored_value(v) for v in carried.bookkeeping])
        with contextlib.ExitStack() as stack:
            for table in carried.tables:
                stack.enter_context(table.running_step())
            logs, (weights, frozen, own, metrics) = self.deferring(
                (weights, frozen, own, metrics), iterator
            )
            own, bookkeeping = carried.split(own)
            for variable, value in zip(carried.bookkeeping, bookkeeping, strict=True):
                keras_internals.set_stored_value(variable, value)
        return logs, (weights, frozen, own, metrics)


def _train_step(
    model: keras.Model, carried: CarriedState, method: Any, state: Any, data: Any
) -> Any:
    weights, frozen, own, metrics = state
    count = len(weights)

    def step(values: list[Any]) -> Any:
        logs, new = method((values[:count], frozen, values[count:], metrics), data)
        return [*new[0], *new[2]], (logs, new[1], new[3])

    variables = [*model.trainable_variables, *carried.variables]
    values, (logs, frozen, metrics) = run_step(step, carried.tables, variables, [*weights, *own])
    return logs, (values[:count], frozen, values[count:], metrics)
