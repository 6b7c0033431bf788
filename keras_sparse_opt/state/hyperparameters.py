"""Finds, by name, the flags and scalars that a rule asks of its optimizer."""

import inspect
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.core import checks, keras_internals
from keras_sparse_opt.core.tensors import Tensor, Variable, is_schedule
from keras_sparse_opt.rules.declaration import Rule
from keras_sparse_opt.rules.formula import COUNT
from keras_sparse_opt.rules.idle_steps import AVERAGE_MOMENTUM
from keras_sparse_opt.runtime.interface import Storage

_FROM_THE_STEP = ("learning_rate", "step", COUNT)
_MISSING = inspect.Parameter.empty


class Hyperparameters:
    """An optimizer's attributes, as its rule reads them.

    Attributes:
        shared_state: The state that the rule keeps once for the whole optimizer.
    """

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        storage: Storage,
        rule: Rule,
        shared_state: Mapping[str, Variable],
    ) -> None:
        self.optimizer, self.storage = optimizer, storage
        self.rule, self.shared_state = rule, shared_state

    def flags(self) -> tuple[tuple[str, Any], ...]:
        """The arguments of the rule that choose between formulas."""
        inputs = self.rule.all_inputs
        names = [name for name in inputs if name not in _FROM_THE_STEP]
        values = {name: getattr(self.optimizer, name, inputs[name]) for name in names}
        for name in () if self.rule.prepare else names:
            if values[name] is _MISSING:
                raise _unknown(name)
        return tuple((name, value) for name, value in values.items() if _is_flag(value))

    def scalars(self, names: Iterable[str], dtype: str, **given: float) -> dict[str, Tensor]:
        """This step's values, with all that `prepare` returns. Each is a float if it is steady, and
        otherwise of `dtype`, as a tensor or as `Storage.number` gives it."""
        rule, found = self.rule, dict[str, Tensor](given)

        def find(name: str, defaults: Mapping[str, Any]) -> Tensor:
            if name not in found:
                found[name] = self._scalar(name, defaults.get(name, _MISSING), dtype)
            return found[name]

        if rule.prepare:
            with np.errstate(all="ignore"):  # as on tensors
                made = rule.prepare(
                    **{n: find(n, rule.prepare_inputs) for n in rule.prepare_inputs}
                )
            for name, value in made.items():
                is_number = isinstance(value, np.float32) and dtype == "float32"
                found[name] = value if is_number else as_scalar(self.storage, name, value, dtype)
        for name in names:
            find(name, rule.all_inputs)
        return found

    def idle_decays(self) -> dict[str, float] | None:
        """The decays of idle state by name, or `None` unless all are plain numbers."""
        rule = self.rule
        names = [slot.idle_decay for slot in rule.slots if slot.idle_decay]
        steady: type = numbers.Real
        if rule.prepare:
            found, steady = self.scalars(names, "float32"), float
        else:
            found = {name: getattr(self.optimizer, name, rule.inputs.get(name)) for name in names}
        is_steady = all(isinstance(found[name], steady) for name in names)
        return {name: float(found[name]) for name in names} if is_steady else None

    def average_momentum(self, dtype: str) -> Tensor:
        """`ema_momentum`, except that the first step copies the weight."""
        later = as_scalar(self.storage, "ema_momentum", self.optimizer.ema_momentum, dtype)
        return ops.cast(ops.not_equal(self.optimizer.iterations, 0), dtype) * later

    def _scalar(self, name: str, default: Any, dtype: str) -> Tensor:
        optimizer, storage = self.optimizer, self.storage
        if name in ("step", COUNT):
            done = optimizer.iterations
            done = storage.read(done) if isinstance(done, keras.Variable) else done
            if name == "step" and dtype == "float32" and type(known := storage.number(done)) is int:
                return np.float32(known + 1)
            return storage.tensor(done + 1, "int32" if name == COUNT else dtype)
        if name == AVERAGE_MOMENTUM:
            return self.average_momentum(dtype)
        is_shared = name in self.shared_state
        value = self.shared_state[name] if is_shared else getattr(optimizer, name, default)
        if value is _MISSING:
            raise _unknown(name)
        if is_schedule(value):
            value = value(keras_internals.step_variable(optimizer))  # as the rate's schedule is
        if _is_flag(value) or isinstance(value := as_scalar(storage, name, value, dtype), float):
            return value
        return storage.number(value)


def as_scalar(storage: Storage, name: str, value: Any, dtype: str) -> Tensor:
    if isinstance(value, float | numbers.Real):
        return float(value)
    if isinstance(value, keras.Variable):
        value = storage.read(value)
    return checks.scalar(name, storage.tensor(checks.real(name, value), dtype))


def _is_flag(value: Any) -> bool:
    return value is None or isinstance(value, bool | str)


def _unknown(name: str) -> ValueError:
    return ValueError(
        "Each parameter of a rule after `gradient` must be `learning_rate`, `step`, `row_mean`, a "
        f"result of `prepare` or an attribute of the optimizer. Received: `{name}`. Set "
        f"`self.{name}` in its `__init__`."
    )
