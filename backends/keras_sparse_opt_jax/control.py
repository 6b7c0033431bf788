"""Branches and compiled steps on JAX."""

from collections.abc import Callable, Sequence

import jax
import keras

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.interface import Control
from keras_sparse_opt_jax.storage import is_traced


class JaxControl(Control):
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
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def in_place(
        self, function: Callable[[], None], written: Sequence[Variable], read: Sequence[Variable]
    ) -> Callable[[], None]:
        def pure(own: list[jax.Array], others: list[jax.Array]) -> list[jax.Array]:
            return run_on([*own, *others], [*written, *read], function)[: len(own)]

        def run() -> None:
            if keras_internals.stateless_scope() is not None:  # the values are the caller's
                return function()
            values = [[variable.value for variable in group] for group in (written, read)]
            jitted = jax.jit(pure, donate_argnums=0, out_shardings=[v.sharding for v in values[0]])
            # A compiled function runs at once, where a jitted one would join a trace around it.
            new = jitted.lower(*values).compile()(*values)
            for variable, value in zip(written, new, strict=True):
                variable.assign(value)

        return run

    def is_tracing(self, variable: Variable) -> bool:
        return keras_internals.stateless_scope() is not None and is_traced(variable.value)

    def forget_traces(self, variables: Sequence[Variable]) -> None:
        jax.clear_caches()  # nothing tells which jitted functions have used them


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
