"""Checks of arguments, shared by the optimizers and the op-level functions."""

import math
import numbers
import re
from collections.abc import Sequence
from typing import Any

import keras

from keras_sparse_opt.tensors import Tensor, Variable, compute_dtype, path_of


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Returns `value` as a float, once it is known to be a finite number within the bounds."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and math.isfinite(value) and low <= value <= high:
        return float(value)
    bounds = [f" {sign} {b:g}" for sign, b in ((">=", low), ("<=", high)) if math.isfinite(b)]
    raise ValueError(
        f"`{name}` must be a finite number{' and'.join(bounds)}. Received: {name}={value!r}"
    )


def non_negative(name: str, value: Any) -> float:
    return number(name, value, 0.0)


def fraction(name: str, value: Any) -> float:
    return number(name, value, 0.0, 1.0)


def below_one(name: str, value: Any) -> float:
    """A decay whose bias correction divides by 1 - value**step."""
    if fraction(name, value) == 1:
        raise ValueError(f"`{name}` must be below 1, such as 0.9. Received: {name}={value!r}")
    return float(value)


def positive(name: str, value: Any) -> float:
    if number(name, value) <= 0:
        raise ValueError(f"`{name}` must be above 0. Received: {name}={value!r}")
    return float(value)


def number_or_schedule(name: str, value: Any) -> Any:
    is_schedule = isinstance(value, keras.optimizers.schedules.LearningRateSchedule)
    return value if is_schedule else number(name, value)


def choice(name: str, value: Any, options: tuple[str, ...]) -> str:
    if value not in options:
        raise ValueError(f"`{name}` must be one of {options}. Received: {name}={value!r}")
    return value


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"`{name}` must be True or False. Received: {name}={value!r}")
    return bool(value)


def scalar(name: str, value: Tensor) -> Tensor:
    if len(value.shape) != 0:
        raise ValueError(
            f"`{name}` must be a scalar. Received: shape {tuple(value.shape)}. "
            "Pass one number for all rows."
        )
    return value


def is_zero(value: Any) -> bool:
    """False for a tensor, whose value may not be at hand."""
    return isinstance(value, numbers.Real) and value == 0


def integer(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral):
        raise ValueError(f"`{name}` must be an integer. Received: {name}={value!r}")
    return int(value)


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
