"""Training steps in which rows lag on JAX.

A step holds bare arrays, which no guard can watch. So it is traced, and its equations are searched
for any use of a lagging table that isn't ours. Such a table is caught up first, and stepped whole.

Private API: an equation's `source_info.name_stack`. Without it, every use counts as another's.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.extend import core

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.tensors import Tensor, Variable, as_column
from keras_sparse_opt.runtime.steps import Host, Lagging, Replace, Step, Steps, current_step, opened
from keras_sparse_opt_jax.control import run_on
from keras_sparse_opt_jax.storage import is_traced

_OURS, _LOOK_UP, _SAME = "keras_sparse_opt", "lagging_look_up", "is_the_steps_table"


class JaxSteps(Steps):
    reuses_traces = True

    def as_step(self, function: Callable[..., Any], host: Host) -> Callable[..., Any]:
        @functools.wraps(function)
        def step(weights: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
            trained = keras_internals.trained_variables(host)
            return _run(lambda *own: function(*own, *args, **kwargs), host, trained, weights, state)

        return step

    def hook_trainer(self, model: keras.Model, host: Host, replace: Replace) -> None:
        made_for: list[int] = []

        def make_train_function(method: Callable[..., Any], force: bool = False) -> Any:
            if model.train_function is not None and not force:
                return method()
            # Only Keras's own loop is sure to put the state back whole, so no other gets this step.
            own, before = vars(model), vars(model).get("train_step")
            own["train_step"] = functools.partial(_train_step, model.train_step, model, host)
            made_for[:] = [len(host.variables)]
            try:
                return method(force=True)
            finally:
                own.pop("train_step")
                own.update({"train_step": before} if before else {})

        def take_state(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not kwargs.get("optimizer_variables"):  # it is for `evaluate` or `predict`
                return method(*args, **kwargs)
            if made_for != [len(host.variables)]:  # a callback has changed an argument
                model.make_train_function(force=True)
            return put_state_back(method, *args, **kwargs)

        def put_state_back(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with host._unguarded():
                return method(*args, **kwargs)

        replace("make_train_function", make_train_function)
        replace(keras_internals.TAKE_JAX_STATE, take_state)
        replace(keras_internals.name_of_jax_state_sync(model), put_state_back)

    def ours(self) -> contextlib.AbstractContextManager[Any]:
        return jax.named_scope(_OURS)

    def can_look_up(self, ids: Tensor, in_step: bool) -> bool:
        return in_step or (not is_traced(ids) and super().can_look_up(ids, in_step))

    def looking_up(self) -> contextlib.AbstractContextManager[Any]:
        return jax.named_scope(_LOOK_UP)

    def note_look_up(self, table: Variable) -> None:
        """Leaves dead code, which shows `_strays` whose table was looked up."""
        if values := current_step.get().values:
            with jax.named_scope(_SAME):
                jax.lax.eq(table.value, keras.StatelessScope(values).get_current_value(table))

    def scope_of_step(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        values = current_step.get().values
        return functools.partial(keras.StatelessScope, values) if values else contextlib.nullcontext

    def look_up(
        self, table: Variable, ids: Tensor, caught_up: Callable[[Tensor, Tensor], Tensor] | None
    ) -> Tensor:
        if not current_step.get().values:
            return super().look_up(table, ids, caught_up)

        def in_scope(ids: Tensor, rows: Tensor) -> Tensor:
            assert caught_up
            with self.scope_of_step()():
                is_inside = (ids >= -table.shape[0]) & (ids < table.shape[0])
                return jnp.where(as_column(is_inside, rows.ndim), caught_up(ids, rows), jnp.nan)

        with self.looking_up():
            self.note_look_up(table)
            return super().look_up(table, ids, caught_up and in_scope)

    def with_values(self, rows: Tensor, values: Tensor) -> Tensor:
        return _with_values(rows, values)


@jax.custom_jvp
def _with_values(rows: jax.Array, values: jax.Array) -> jax.Array:
    """It leaves the plain look-up as dead code, where the kernel has read the rows by itself."""
    return values


_with_values.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def _train_step(method: Any, model: keras.Model, host: Host, state: Any, data: Any) -> Any:
    def step(weights: Any, own: Any) -> Any:
        logs, (weights, frozen, own, metrics) = method((weights, state[1], own, state[3]), data)
        return weights, own, (logs, frozen, metrics)

    weights, own, (logs, frozen, metrics) = _run(
        step, host, model.trainable_variables, state[0], state[2]
    )
    return logs, (weights, frozen, own, metrics)


def _run(
    function: Callable[[Any, Any], Any],
    host: Host,
    trained: Sequence[Variable],
    weights: Sequence[Tensor],
    state: Sequence[Tensor],
) -> Any:
    """`function(weights, state)` returns those two anew, and then whatever it likes."""
    if not (lags := host._lags()):
        return function(weights, state)
    if (len(weights), len(state)) != (len(trained), len(host.variables)):
        raise ValueError(
            f"Expected a step whose first arguments are the values of the {len(trained)} trainable "
            f"variables and of the optimizer's {len(host.variables)}. Received: {len(weights)} "
            f"and {len(state)} values. Read them after `kso.attach` and `optimizer.build`."
        )
    variables, split = [*trained, *host.variables], len(trained)
    values = [*weights, *state]

    def attempt(served: Sequence[Lagging], values: list[Tensor]) -> Any:
        with opened(Step(served, list(zip(variables, values, strict=True)))):
            return function(values[:split], values[split:])

    strays: Sequence[Lagging] = lags
    if all(map(is_traced, values)):
        traced, shapes = jax.make_jaxpr(functools.partial(attempt, lags), return_shape=True)(values)
        if not (strays := _strays(traced.jaxpr, variables, lags)):
            return jax.tree.unflatten(
                jax.tree.structure(shapes), core.jaxpr_as_fun(traced)(*values)
            )

    def catch_up() -> None:
        for lag in strays:
            lag.was_read = True
            lag.catch_up()

    served = [lag for lag in lags if lag not in strays]
    return attempt(served, run_on(values, variables, catch_up))


def _strays(jaxpr: Any, variables: Sequence[Variable], lags: Sequence[Lagging]) -> list[Lagging]:
    """Those whose stored values reach anything but our look-ups, our update and their own place."""
    lag_of = {id(variable): lag for lag in lags for variable in lag.variables}
    owners = [lag_of.get(id(variable)) for variable in variables]
    stored = {id(v): {owner} for v, owner in zip(jaxpr.invars, owners, strict=True) if owner}
    found: set[Lagging] = set()
    for equation in jaxpr.eqns:
        if not (used := [v for v in equation.invars if id(v) in stored]):
            continue
        scope = str(getattr(equation.source_info, "name_stack", ""))
        if _OURS not in scope or (_SAME in scope and len(set(map(id, equation.invars))) > 1):
            found.update(*(stored[id(v)] for v in used))
        elif _LOOK_UP not in scope:
            for result in equation.outvars:
                if alike := [stored[id(v)] for v in used if v.aval.shape == result.aval.shape]:
                    stored[id(result)] = set().union(*alike)
    if len(jaxpr.outvars) < len(variables):
        raise ValueError(
            "Expected a step that returns the new weights and optimizer state before anything "
            f"else, {len(variables)} arrays in all. Received: {len(jaxpr.outvars)} arrays."
        )
    for result, owner in zip(jaxpr.outvars, owners, strict=False):
        if owner and owner not in stored.get(id(result), ()):
            found.add(owner)
    found.update(*(stored.get(id(result), ()) for result in jaxpr.outvars[len(variables) :]))
    return [lag for lag in lags if lag in found]
