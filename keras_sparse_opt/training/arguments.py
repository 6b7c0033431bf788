"""Checks an optimizer's arguments whenever they are set, and makes a change take effect."""

import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.checks import Check
from keras_sparse_opt.core.tensors import is_schedule
from keras_sparse_opt.runtime.backend import current_backend

_UNSET: Any = object()
_MANY_RETRACES = 5


class Arguments:
    """Sees to it that an assignment reaches the next step, or raises and changes nothing.

    Attributes:
        traces: The compiled steps, which hold the Python values that they were traced with.
    """

    def __init__(self, optimizer: keras.optimizers.Optimizer, checks: Mapping[str, Check]) -> None:
        self.optimizer, self.backend, self.checks = optimizer, current_backend(), checks
        self.traces = self.backend.control.new_traces()
        self._retraces, self._left_behind = 0, _UNSET

    def set(self, name: str, value: Any, follow: Callable[[str, Any], None]) -> None:
        """Sets an attribute. `follow` gets its name and old value, and may raise to undo it."""
        optimizer = self.optimizer
        if name == "learning_rate":  # a number goes into a variable, which needs no more
            before = keras_internals.stored_rate(optimizer)
            keras.optimizers.Optimizer.__setattr__(optimizer, name, value)
            if keras_internals.stored_rate(optimizer) is not before:
                self._retrace(name)
            return
        old = getattr(optimizer, name, _UNSET)
        if check := self.checks.get(name):
            value = check(name, value)
            replaces = value is None or isinstance(value, keras.Variable) or is_schedule(value)
            if isinstance(old, keras.Variable) and not replaces:
                if not self.backend.storage.is_current(old):
                    raise _held_elsewhere(f"a change of `{name}`")
                old.assign(value)
                return
        if _is_same(old, value):
            self._store(name, value)
            return
        self._retrace(name)
        self._store(name, value)
        try:
            follow(name, old)
        except Exception:
            self._store(name, old)
            raise

    def names_of(self, variable: keras.Variable) -> list[str]:
        """The arguments that are this variable."""
        return [name for name in self.checks if getattr(self.optimizer, name, None) is variable]

    def note_step(self) -> None:
        """Comes at the start of each step that is run or traced."""
        step = keras_internals.step_variable(self.optimizer)
        if self.backend.control.is_tracing(step):
            self.traces.note()
            if keras_internals.stateless_scope() is not None:
                self._left_behind = keras_internals.stored_value(step)

    def count_step(self) -> None:
        step = keras_internals.step_variable(self.optimizer)
        self.backend.storage.increment(step)
        self.traces.mark(step)

    def require_state(self, action: str) -> None:
        """Raises while a step is traced, or a JAX loop holds the state."""
        step = keras_internals.step_variable(self.optimizer)
        is_stale = keras_internals.stored_value(step) is self._left_behind
        is_current = self.backend.storage.is_current(step) and not is_stale
        if not is_current or self.backend.control.is_tracing(step):
            raise _held_elsewhere(action)

    def _store(self, name: str, value: Any) -> None:
        """An argument's variable must be among `variables`, or JAX would compile its value in."""
        optimizer, old = self.optimizer, getattr(self.optimizer, name, None)
        if value is _UNSET:
            delattr(optimizer, name)
        else:
            keras.optimizers.Optimizer.__setattr__(optimizer, name, value)
        if name in self.checks:
            if isinstance(old, keras.Variable) and not self.names_of(old):
                keras_internals.untrack(optimizer, old)
            if isinstance(value, keras.Variable):
                keras_internals.track(optimizer, value)

    def _retrace(self, name: str) -> None:
        is_tracing = self.backend.control.is_tracing(keras_internals.step_variable(self.optimizer))
        if is_tracing or not self.traces.forget():
            return
        self._retraces += 1
        if self._retraces == _MANY_RETRACES:
            warnings.warn(
                f"Each change of `{name}` compiles the training step again. To change a number "
                "often, give the optimizer a `keras.Variable` or a schedule for it.",
                stacklevel=4,
            )


def _held_elsewhere(action: str) -> ValueError:
    return ValueError(
        f"Expected the optimizer's state in its variables, since {action} acts on it. Received: "
        "state that a training loop holds. In a callback, go through `self.model.optimizer`. In a "
        "loop of your own, assign the state to `optimizer.variables` first, and read it again "
        "afterwards."
    )


def _is_same(old: Any, new: Any) -> bool:
    is_plain = all(isinstance(value, numbers.Real | str) for value in (old, new))
    return old is new or (is_plain and old == new)
