"""Carries deferred steps through Keras's own loops, whose state has no place for their bookkeeping.

In `fit` that travels beside the optimizer's state. `predict` and `evaluate` catch up only the rows
that they look up, and what a look-up reads beside its table follows the non-trainable variables.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.keras_internals import set_stored_value, stored_value
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.guard import Deferred
from keras_sparse_opt.runtime.patches import Patches
from keras_sparse_opt.runtime.steps import Host, Step, Tables
from keras_sparse_opt_jax.tracing import CarriedState, carrying, run_step, traced


def patch_inference(model: keras.Model, tables: Tables, patches: Patches) -> None:
    def make(kind: str, method: Callable[..., Any], force: bool = False) -> None:
        if force or getattr(model, f"{kind}_function") is None:
            method(force=True)
            if model.jit_compile and not (model.run_eagerly or keras.distribution.distribution()):
                setattr(model, f"{kind}_function", _Inference(model, kind, tables, method))

    def take_state(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        function = (
            model.test_function if kwargs.get("metrics_variables") else model.predict_function
        )
        is_ours = isinstance(function, _Inference) and not kwargs.get("optimizer_variables")
        return as_stored(function.tables if is_ours else list, method, *args, **kwargs)

    patches.wrap(model, keras_internals.TAKE_JAX_STATE, take_state)
    sync = keras_internals.name_of_jax_state_sync(model)
    patches.wrap(model, sync, functools.partial(as_stored, tables))
    for kind in ("test", "predict"):
        patches.wrap(model, f"make_{kind}_function", functools.partial(make, kind))
        patches.wrap(model, f"{kind}_on_batch", functools.partial(locked, tables))


def as_stored(tables: Tables, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps a method by which Keras's loop takes the variables' values, or puts them back."""
    with current_backend().guard.stored(deferred := tables()):
        return locked(lambda: deferred, method, *args, **kwargs)


def locked(tables: Tables, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps a method that donates the variables' arrays, as a catch-up would too."""
    with contextlib.ExitStack() as stack:
        for table in tables():
            stack.enter_context(table.lock)
        return method(*args, **kwargs)


class _ReadOtherwise(Exception):
    """Ends a trace in which these tables are used other than by a look-up."""


class _Inference:
    """Runs Keras's compiled function, or while steps are pending a twin that catches up.

    Attributes:
        read: The tables that the step needs whole. They are caught up before it.
    """

    def __init__(
        self, model: keras.Model, kind: str, tables: Tables, make: Callable[..., Any]
    ) -> None:
        self.model, self.kind, self.all_tables, self.make = model, kind, tables, make
        self.plain = self.catching_up = getattr(model, f"{kind}_function")
        self.read, self.made_for = set[Deferred](), list[Deferred]()

    def tables(self) -> list[Deferred]:
        return [table for table in self.all_tables() if table not in self.read]

    def __call__(self, state: Any, iterator: Iterator[Any]) -> Any:
        tables = self.tables()
        if not (keras_internals.holds_jax_state(self.model) and any(t.is_pending for t in tables)):
            return self.plain(state, iterator)
        iterator, again = itertools.tee(iterator)
        try:
            return locked(lambda: tables, self._run, tables, state, iterator)
        except _ReadOtherwise as error:
            self.read.update(error.args)
            return self(self._caught_up(error.args, state), again)

    def _run(self, tables: list[Deferred], state: Any, iterator: Iterator[Any]) -> Any:
        model, (weights, frozen, *metrics), patches = self.model, state, Patches()
        extra = list({id(each): each for table in tables for each in table.read_with}.values())
        step = functools.partial(_step, model, tables, extra, len(frozen))
        patches.wrap(model, f"{self.kind}_step", step)
        try:
            if tables != self.made_for:
                self.make(force=True)
                self.catching_up, self.made_for = getattr(model, f"{self.kind}_function"), tables
                setattr(model, f"{self.kind}_function", self)
            state = weights, [*frozen, *map(stored_value, extra)], *metrics
            outputs, (weights, others, *metrics) = self.catching_up(state, iterator)
        finally:
            patches.undo()
        for variable, value in zip(extra, others[len(frozen) :], strict=True):
            set_stored_value(variable, value)
        return outputs, (weights, others[: len(frozen)], *metrics)

    def _caught_up(self, tables: Sequence[Deferred], state: Any) -> Any:
        """The state that Keras's loop holds, with these tables up to date."""
        model, state = self.model, tuple(map(list, state))
        groups = model.trainable_variables, model.non_trainable_variables
        for table, (variables, values) in itertools.product(
            tables, zip(groups, state, strict=False)
        ):
            for place, variable in enumerate(variables):
                if variable is table.variable:
                    set_stored_value(variable, values[place])
                    table.catch_up()
                    values[place] = stored_value(variable)
        return state


def _step(
    model: keras.Model,
    tables: list[Deferred],
    extra: list[keras.Variable],
    count: int,
    method: Callable[..., Any],
    state: Any,
    data: Any,
) -> Any:
    """`test_step` or `predict_step`, for a state that has `extra` after its `count` others."""
    weights, others, *metrics = state
    first = len(weights)

    def step(values: list[Any]) -> Any:
        outputs, new = method((values[:first], values[first : first + count], *metrics), data)
        new_weights, frozen, *new_metrics = new if metrics else (values[:first], new)
        return [*new_weights, *frozen, *values[first + count :]], (outputs, new_metrics)

    variables = [*model.trainable_variables, *model.non_trainable_variables, *extra]
    with carrying(tables):
        replay, read = traced(step, Step(tables, trains=False), variables, [*weights, *others])
    if read:
        raise _ReadOtherwise(*read)
    values, (outputs, metrics) = replay([*weights, *others])
    return outputs, (values[:first], values[first:], *metrics) if metrics else values[first:]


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
    """Runs Keras's training function with the bookkeeping added to its state, out of sight."""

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
        carried, (weights, frozen, slots, metrics) = self.state, state
        slots = carried.joined(slots, list(map(keras_internals.stored_value, carried.bookkeeping)))
        with contextlib.ExitStack() as stack:
            for table in carried.tables:
                stack.enter_context(table.running_step())
            logs, (weights, frozen, slots, metrics) = self.deferring(
                (weights, frozen, slots, metrics), iterator
            )
            slots, bookkeeping = carried.split(slots)
            for variable, value in zip(carried.bookkeeping, bookkeeping, strict=True):
                keras_internals.set_stored_value(variable, value)
        return logs, (weights, frozen, slots, metrics)


def _train_step(
    model: keras.Model, carried: CarriedState, method: Any, state: Any, data: Any
) -> Any:
    weights, frozen, slots, metrics = state
    count = len(weights)

    def step(values: list[Any]) -> Any:
        logs, new = method((values[:count], frozen, values[count:], metrics), data)
        return [*new[0], *new[2]], (logs, new[1], new[3])

    variables = [*model.trainable_variables, *carried.variables]
    values, (logs, frozen, metrics) = run_step(step, carried.tables, variables, [*weights, *slots])
    return logs, (values[:count], frozen, values[count:], metrics)
