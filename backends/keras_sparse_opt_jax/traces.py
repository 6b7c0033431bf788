"""Makes the jitted functions that hold an optimizer's step trace again, and no others.

They are found on the stack: while the step is traced, and while any program that holds it is
lowered, for which the step count passes through a primitive that does nothing else.
"""

import weakref
from typing import Any

import keras
from jax._src import pjit
from jax.extend import core
from jax.interpreters import batching, mlir

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt.runtime.interface import OUTDATED_TRACE, Traces
from keras_sparse_opt_jax.storage import is_traced


class JaxTraces(Traces):
    def __init__(self) -> None:
        self.version = 0
        self._jitted: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def note(self) -> None:
        for frame in keras_internals.frames():
            if frame.f_globals is not vars(pjit):
                continue
            own = frame.f_locals
            if frame.f_code.co_name == "cache_miss":
                self._jitted[id(own["jit_info"])] = weakref.ref(own["fun"]), own["jit_info"]
            elif (jitted := own.get("jit_func")) is not None:  # its `trace` or `lower`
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
