"""Checks of arguments, shared by the optimizers and the op-level functions."""

import math
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_sparse_opt.core.tensors import (
    Tensor,
    Variable,
    compute_dtype,
    is_complex_number,
    is_schedule,
    is_tensor_or_variable,
    path_of,
)

# Takes an argument's name and value. It returns the value to keep, or raises.
Check: TypeAlias = Callable[[str, Any], Any]


class Fixed:
    """A layer's argument that can't change, as its config would then differ from what it does."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, layer: Any, value: Any) -> None:
        if (old := vars(layer).setdefault(self.name, value)) != value:
            raise ValueError(
                f"Expected {self.name}={old!r}, which '{layer.name}' was made with. Received: "
                f"{self.name}={value!r}. Make a new layer, and call `kso.warm_start`."
            )


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Returns `value` as a float, once it is known to be a finite number within the bounds."""
    if isinstance(value, np.ndarray) or is_tensor_or_variable(value):
        value = keras.ops.convert_to_numpy(value).tolist()
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and math.isfinite(value) and low <= value <= high:
        return float(value)
    bounds = [f" {sign} {b:.10g}" for sign, b in ((">=", low), ("<=", high)) if math.isfinite(b)]
    raise ValueError(
        f"`{name}` must be a finite number{' and'.join(bounds)}. Received: {name}={value!r}"
    )


def non_negative(name: str, value: Any) -> float:
    return number(name, value, 0.0)


def fraction(name: str, value: Any) -> float:
    return number(name, value, 0.0, 1.0)


def below_one(name: str, value: Any) -> float:
    """A decay whose bias correction divides by 1 - value**step."""
    if (value := fraction(name, value)) == 1:
        raise ValueError(f"`{name}` must be below 1, such as 0.9. Received: {name}={value!r}")
    return float(value)


def positive(name: str, value: Any) -> float:
    if (value := number(name, value)) <= 0:
        raise ValueError(f"`{name}` must be above 0. Received: {name}={value!r}")
    return float(value)


def non_positive(name: str, value: Any) -> float:
    return number(name, value, high=0.0)


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def live(check: Check, schedules: bool = True) -> Check:
    """Lets a check of numbers take what is read at each step too: variables, tensors, schedules."""

    def checked(name: str, value: Any) -> Any:
        if schedules and is_schedule(value):
            return value
        if not is_tensor_or_variable(value):
            return check(name, value)
        if not isinstance(value, SavedVariable):
            check(name, value)
        return value

    return checked


loss_scale = optional(live(positive, schedules=False))


class SavedVariable(keras.Variable):
    """An argument's variable as it was saved. Whatever had been assigned to it must load."""


def choice(*options: str) -> Check:
    def checked(name: str, value: Any) -> str:
        if value not in options:
            raise ValueError(f"`{name}` must be one of {options}. Received: {name}={value!r}")
        return value

    return checked


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"`{name}` must be True or False. Received: {name}={value!r}")
    return bool(value)


def real(name: str, value: Any) -> Any:
    if is_complex_number(value):
        raise ValueError(f"`{name}` must be real. Received: {name}={value!r}")
    return value


def scalar(name: str, value: Tensor) -> Tensor:
    if len(value.shape) != 0:
        raise ValueError(
            f"`{name}` must be a scalar. Received: shape {tuple(value.shape)}. "
            "Pass one number for all rows."
        )
    return value


def is_zero(value: Any) -> bool:
    """Whether a value is the number 0. A tensor never is, as its value may not be at hand."""
    return isinstance(value, numbers.Real) and value == 0


def integer(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral):
        raise ValueError(f"`{name}` must be an integer. Received: {name}={value!r}")
    return int(value)


def at_least(low: int, high: float = math.inf) -> Check:
    def checked(name: str, value: Any) -> int:
        if not number(name, value, low, high).is_integer():
            raise ValueError(f"`{name}` must be an integer. Received: {name}={value!r}")
        return int(value)

    return checked


def patterns(name: str, value: Any) -> tuple[str, ...]:
    problem = ""
    if isinstance(value, Sequence) and not isinstance(value, str):
        try:
            return tuple(re.compile(pattern).pattern for pattern in value)
        except (re.error, TypeError) as error:
            problem = f" ({error})"
    raise ValueError(
        f'`{name}` must be a list of regular expressions, such as ["item_bias"]. '
        f"Received: {name}={value!r}{problem}"
    )


def trainable(variable: Variable) -> None:
    if len(variable.shape) and variable.shape[0] >= 2**31:  # `keras.ops` narrows ids to int32
        raise ValueError(
            f"Expected fewer than 2**31 rows. Received: '{path_of(variable)}' with "
            f"{variable.shape[0]}. Split it into several variables."
        )
    if compute_dtype(variable) not in ("float32", "float64"):
        raise ValueError(
            "Expected a float16, bfloat16, float32 or float64 variable. Received: "
            f"'{path_of(variable)}' of dtype {compute_dtype(variable)}. Cast it, or freeze it."
        )
