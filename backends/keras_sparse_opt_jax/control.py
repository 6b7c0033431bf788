"""Branches and compiled steps on JAX."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
from jax._src import pjit
from jax.extend import core
from jax.interpreters import batching, mlir

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.dispatch import replayed
from keras_sparse_opt.runtime.engine import forced_path
from keras_sparse_opt.runtime.interface import OUTDATED_TRACE, Control, Kind, Result, Traces
from keras_sparse_opt_jax.storage import is_traced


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
        kind: Kind | None,
    ) -> Callable[..., None]:
        def pure(changed: list[jax.Array], others: list[jax.Array], *arguments: Any) -> Any:
            new = run_on([*changed, *others], [*written, *read], lambda: function(*arguments))
            return new[: len(changed)]

        def run(*arguments: Tensor) -> None:
            if keras_internals.stateless_scope() is not None:  # the values are the caller's
                return function(*arguments)
            values = [[variable.value for variable in group] for group in (written, read)]
            # An array that no one has placed must stay so, or the step would be compiled again.
            shardings = [each.sharding if each.committed else None for each in values[0]]

            def compiled() -> Any:  # it runs at once, where a jitted one would join a trace
                jitted = jax.jit(pure, donate_argnums=(0,) * in_place, out_shardings=shardings)
                return jitted.lower(*values, *arguments).compile()

            forms = [(jax.typeof(v), v.sharding, v.committed) for group in values for v in group]
            key = len(written), *forms, *map(jax.typeof, arguments), forced_path()
            program = replayed(kind[0], (kind[1], key), compiled) if kind else compiled()
            _write(written, program(*values, *arguments))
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


class JaxTraces(Traces):
    """Makes the jitted functions that hold an optimizer's step trace again, and no others.

    They are found on the stack: while the step is traced, and while any program that holds it is
    lowered, for which the step count passes through a primitive that does nothing else.
    """

    def __init__(self) -> None:
        self.version = 0
        self._jitted: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def note(self) -> None:
        for frame in keras_internals.frames():
            if frame.f_globals is not vars(pjit):
                continue
            names = frame.f_locals
            if frame.f_code.co_name == "cache_miss":
                self._jitted[id(names["jit_info"])] = weakref.ref(names["fun"]), names["jit_info"]
            elif (jitted := names.get("jit_func")) is not None:  # its `trace` or `lower`
                self._jitted[id(jitted._jit_info)] = weakref.ref(jitted._fun), jitted._jit_info

    def mark(self, step: Variable) -> None:
        if is_traced(value := step.value):
            marked = _mark.bind(value, traces=self, version=self.version)
            keras.Variable.assign(step, marked)

    def forget(self) -> bool:
        known, self._jitted = self._jitted.values(), {}
        alive = [(function, options) for reference, options in known if (function := reference())]
        for function, options in alive:
            pjit._cpp_pjit(function, options).clear_cache()  # it shares the caches of the first
        self.version += 1
        return bool(alive)


def _lower(context: Any, value: Any, traces: JaxTraces, version: int) -> list[Any]:
    if traces.version != version:
        raise ValueError(OUTDATED_TRACE)
    traces.note()
    return [value]


_mark = core.Primitive("keras_sparse_opt_step")
_mark.def_impl(lambda value, **parameters: value)
_mark.def_abstract_eval(lambda value, **parameters: value)
batching.defvectorized(_mark)
mlir.register_lowering(_mark, _lower)
