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
        # A loop that runs at most once updates in place, where XLA copies the operands of a cond.
        _, values = jax.lax.while_loop(
            lambda carry: carry[0],
            lambda carry: (False, run_on(carry[1], variables, function)),
            (flag, [variable.value for variable in variables]),
        )
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def is_tracing(self, variable: Variable) -> bool:
        return keras_internals.stateless_scope() is not None and is_traced(variable.value)

    def forget_traces(self, variables: Sequence[Variable]) -> None:
        jax.clear_caches()  # nothing tells which jitted functions have used them


def run_on(
    values: Sequence[jax.Array], variables: Sequence[Variable], function: Callable[[], None]
) -> list[jax.Array]:
    """The values that `function` leaves in the variables, when they start at `values`."""
    with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
        function()
    return [scope.get_current_value(variable) for variable in variables]
