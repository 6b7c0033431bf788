"""Lets `predict` and `evaluate` catch up only the rows that they look up.

What a look-up reads beside its table travels at the end of the non-trainable variables.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.keras_internals import set_stored_value, stored_value
from keras_sparse_opt.runtime import backend
from keras_sparse_opt.runtime.guard import Deferred
from keras_sparse_opt.runtime.patches import Patches
from keras_sparse_opt.runtime.steps import Step, Tables
from keras_sparse_opt_jax.tracing import carrying, traced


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
    """For a method by which Keras's loop takes the variables' values, or puts them back."""
    with backend.current().guard.stored(own := tables()):
        return locked(lambda: own, method, *args, **kwargs)


def locked(tables: Tables, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For one that leaves in the variables the arrays that it donates, as a catch-up would too."""
    with contextlib.ExitStack() as stack:
        for table in tables():
            stack.enter_context(table.lock)
        return method(*args, **kwargs)


class _ReadOtherwise(Exception):
    """Ends a trace in which these tables are used other than by a look-up."""


class _Inference:
    """Keras's function twice over. While steps are pending, the one whose look-ups catch up.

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
