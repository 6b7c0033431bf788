"""Checks an optimizer's arguments whenever they are set, and makes a change take effect."""

import numbers
import warnings
from collections.abc import Mapping
from typing import Any

import keras

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.checks import Check
from keras_sparse_opt.core.tensors import is_schedule
from keras_sparse_opt.runtime import backend

_UNSET: Any = object()
_MANY_RETRACES = 5


def declared(**checks: Check) -> Mapping[str, Check]:
    """The value of a class's `_checks`: for each argument, a function that vets its value."""
    return checks


class LiveArguments(keras.optimizers.Optimizer):
    """An assignment to an argument reaches the next step, or raises and changes nothing."""

    _checks = declared()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        groups = [vars(base).get("_checks", {}) for base in reversed(cls.__mro__)]
        cls._checks = {name: check for group in groups for name, check in group.items()}
        for name in keras_internals.STEP_HOOKS:
            if not getattr(getattr(cls, name, keras.Optimizer), "__module__", "").startswith(
                "keras."
            ):
                raise _unused_hook(cls, name)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_traced, self._retraces = False, 0
        self._backend = backend.current()
        for name in self._checks:  # those that Keras's constructor has set
            if hasattr(self, name):
                setattr(self, name, getattr(self, name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in keras_internals.STEP_HOOKS:
            raise _unused_hook(type(self), name)
        if name.startswith("_") or name in ("built", "name") or "_backend" not in vars(self):
            super().__setattr__(name, value)
        elif name == "learning_rate":  # a number goes into a variable, which needs no more
            before = keras_internals.stored_rate(self)
            super().__setattr__(name, value)
            if keras_internals.stored_rate(self) is not before:
                self._forget_traces(name)
        else:
            self._set_argument(name, value)

    def _accept(self, name: str, old: Any) -> None:
        """Follows the change of an attribute, or raises to have it undone."""

    def _set_argument(self, name: str, value: Any) -> None:
        old = getattr(self, name, _UNSET)
        if check := self._checks.get(name):
            value = check(name, value)
            replaces = value is None or isinstance(value, keras.Variable) or is_schedule(value)
            if isinstance(old, keras.Variable) and not replaces:
                if not self._backend.storage.is_current(old):
                    raise held_elsewhere(name)
                old.assign(value)
                return
        if _is_same(old, value):
            self._store(name, value)
            return
        self._forget_traces(name)
        self._store(name, value)
        try:
            self._accept(name, old)
        except Exception:
            self._store(name, old)
            raise

    def _store(self, name: str, value: Any) -> None:
        """An argument's variable must be among `variables`, or JAX would compile its value in."""
        old = getattr(self, name, None)
        if value is _UNSET:
            delattr(self, name)
        else:
            super().__setattr__(name, value)
        if name in self._checks:
            if isinstance(old, keras.Variable) and not self._arguments_in(old):
                keras_internals.untrack(self, old)
            if isinstance(value, keras.Variable):
                keras_internals.track(self, value)

    def _arguments_in(self, variable: keras.Variable) -> list[str]:
        return [name for name in self._checks if getattr(self, name, None) is variable]

    def _is_tracing(self) -> bool:
        return self._backend.control.is_tracing(keras_internals.step_variable(self))

    def _forget_traces(self, name: str) -> None:
        """A compiled step holds the Python values that it was traced with."""
        if not self._is_traced or self._is_tracing():
            return
        self._retraces += 1
        if self._retraces == _MANY_RETRACES:
            warnings.warn(
                f"Each change of `{name}` compiles the training step again. To change a number "
                "often, give the optimizer a `keras.Variable` or a schedule for it.",
                stacklevel=4,
            )
        self._backend.control.forget_traces(self.variables)
        self._is_traced = False


def held_elsewhere(name: str) -> ValueError:
    return ValueError(
        f"Expected the optimizer's state in its variables, since a change of `{name}` acts on it. "
        "Received: state that a training loop holds. In a callback, assign through "
        "`self.model.optimizer`. In a loop of your own, assign the state to `optimizer.variables` "
        "first, and read it again afterwards."
    )


def _is_same(old: Any, new: Any) -> bool:
    is_plain = all(isinstance(value, numbers.Real | str) for value in (old, new))
    return old is new or (is_plain and old == new)


def _unused_hook(cls: type, name: str) -> TypeError:
    return TypeError(
        f"Expected `{cls.__name__}` to state its update in `rule(self)`, which returns a "
        f"`kso.Rule`. Received: its own `{name}`, which our optimizers never call."
    )
