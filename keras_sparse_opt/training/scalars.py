"""Finds, by name, the scalars that a rule asks for in a step."""

import inspect
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import keras
from keras import ops

from keras_sparse_opt.core import checks
from keras_sparse_opt.core.tensors import Tensor, Variable, is_schedule
from keras_sparse_opt.rules.declaration import Rule
from keras_sparse_opt.runtime.interface import Storage
from keras_sparse_opt.training.options import Options

_FROM_THE_STEP = ("learning_rate", "step", "count")


def flags_of(options: Options, rule: Rule) -> tuple[tuple[str, Any], ...]:
    """The arguments of the rule that choose between formulas."""
    missing = inspect.Parameter.empty
    names = [name for name in rule.all_inputs if name not in _FROM_THE_STEP]
    values = {name: options.argument(name, rule.all_inputs[name]) for name in names}
    if not rule.prepare:
        for name in names:
            if values[name] is missing:
                raise _unknown(name)
    return tuple((name, value) for name, value in values.items() if _is_flag(value))


def step_scalars(
    options: Options,
    storage: Storage,
    rule: Rule,
    shared_state: Mapping[str, Variable],
    names: Iterable[str],
    dtype: str,
) -> dict[str, Tensor]:
    """Python floats, or tensors of `dtype`. It includes all that `rule.prepare` returns."""
    found: dict[str, Tensor] = {}

    def find(name: str, defaults: Mapping[str, Any]) -> Tensor:
        if name not in found:
            if name in ("step", "count"):
                step = options.iterations + 1
                found[name] = ops.cast(step, "int32" if name == "count" else dtype)
                return found[name]
            default = defaults.get(name, inspect.Parameter.empty)
            value = shared_state[name] if name in shared_state else options.argument(name, default)
            if value is inspect.Parameter.empty:
                raise _unknown(name)
            if is_schedule(value):
                value = value(options.calls)  # the count that the rate's schedule sees
            found[name] = value if _is_flag(value) else as_scalar(storage, name, value, dtype)
        return found[name]

    if rule.prepare:
        prepared = rule.prepare(**{n: find(n, rule.prepare_inputs) for n in rule.prepare_inputs})
        found.update({n: as_scalar(storage, n, value, dtype) for n, value in prepared.items()})
    for name in names:
        find(name, rule.all_inputs)
    return found


def idle_decays(
    options: Options,
    storage: Storage,
    rule: Rule,
    shared_state: Mapping[str, Variable],
) -> dict[str, float] | None:
    """The decays of idle state by name, or `None` unless all are plain numbers."""
    names = [slot.idle_decay for slot in rule.slots if slot.idle_decay]
    if rule.prepare:
        found = step_scalars(options, storage, rule, shared_state, names, "float32")
    else:
        found = {name: options.argument(name, rule.inputs.get(name)) for name in names}
    is_steady = all(isinstance(found[name], numbers.Real) for name in names)
    return {name: float(found[name]) for name in names} if is_steady else None


def as_scalar(storage: Storage, name: str, value: Any, dtype: str) -> Tensor:
    if isinstance(value, numbers.Real):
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
