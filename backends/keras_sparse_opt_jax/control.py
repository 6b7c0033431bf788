"""Branches and compiled steps on JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.interface import Control, Result, Traces
from keras_sparse_opt_jax.storage import is_traced
from keras_sparse_opt_jax.traces import JaxTraces


class JaxControl(Control):
    transform_modules = "jax._src.ad_checkpoint", "jax._src.interpreters.batching"

    def run_if(
        self, flag: Tensor, function: Callable[[], None], variables: Sequence[Variable]
    ) -> None:
        if not is_traced(flag):
            return super().run_if(flag, function, variables)

        def run(values: list[jax.Array]) -> list[jax.Array]:
            return run_on(values, variables, function)

        values = [variable.value for variable in variables]
        if jax.default_backend() == "cpu":
            # A loop that runs at most once updates in place, where a cond would copy its operands.
            _, values = jax.lax.while_loop(
                lambda carry: carry[0], lambda carry: (False, run(carry[1])), (flag, values)
            )
        else:
            values = jax.lax.cond(flag, run, lambda same: same, values)
        _write(variables, values)

    def repeat(
        self, count: int, function: Callable[[Tensor], None], variables: Sequence[Variable]
    ) -> None:
        def body(index: jax.Array, values: list[jax.Array]) -> list[jax.Array]:
            return run_on(values, variables, lambda: function(index))

        _write(variables, jax.lax.fori_loop(0, count, body, [each.value for each in variables]))

    def between_steps(
        self,
        function: Callable[..., None],
        written: Sequence[Variable],
        read: Sequence[Variable],
        in_place: bool,
    ) -> Callable[..., None]:
        def pure(own: list[jax.Array], others: list[jax.Array], *arguments: Any) -> Any:
            new = run_on([*own, *others], [*written, *read], lambda: function(*arguments))
            return new[: len(own)]

        def run(*arguments: Tensor) -> None:
            if keras_internals.stateless_scope() is not None:  # the values are the caller's
                return function(*arguments)
            values = [[variable.value for variable in group] for group in (written, read)]
            # An array that no one has placed must stay so, or the step would be compiled again.
            shardings = [each.sharding if each.committed else None for each in values[0]]
            jitted = jax.jit(pure, donate_argnums=(0,) * in_place, out_shardings=shardings)
            # A compiled function runs at once, where a jitted one would join a trace around it.
            _write(written, jitted.lower(*values, *arguments).compile()(*values, *arguments))
            keras_internals.renew_jax_state()

        return run

    def recomputed(self, function: Callable[..., Result]) -> Callable[..., Result]:
        return jax.checkpoint(function)

    def is_tracing(self, variable: Variable) -> bool:
        return keras_internals.stateless_scope() is not None and is_traced(variable.value)

    def new_traces(self) -> Traces:
        return JaxTraces()


def _write(variables: Sequence[Variable], values: Sequence[jax.Array]) -> None:
    for variable, value in zip(variables, values, strict=True):
        keras.Variable.assign(variable, value)  # past any patch of ours


def run_on(
    values: Sequence[jax.Array], variables: Sequence[Variable], function: Callable[[], None]
) -> list[jax.Array]:
    """The values that `function` leaves in the variables, when they start at `values`.

    It may read others too, and sees them as the scope around it has them.
    """
    scope = keras.StatelessScope(list(zip(variables, values, strict=True)))
    if outer := keras_internals.stateless_scope():
        scope.state_mapping = {**outer.state_mapping, **scope.state_mapping}
    with scope:
        function()
    return [scope.get_current_value(variable) for variable in variables]
