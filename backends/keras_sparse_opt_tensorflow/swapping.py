"""Lets `SwapEMAWeights` swap a 16-bit variable with its float32 average.

On TensorFlow that callback adds and subtracts the two, through the optimizer's strategy.
"""

import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf


class _Proxy:
    def __init__(self, target: Any) -> None:
        self.target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)


class SwappingStrategy(_Proxy):
    """The strategy, except that its `extended.update` takes variables of two dtypes."""

    def __init__(self, strategy: Any) -> None:
        super().__init__(strategy)
        self.extended = _Extended(strategy.extended)


class _Extended(_Proxy):
    def __init__(self, extended: Any) -> None:
        super().__init__(extended)
        self.is_last = itertools.cycle([False, False, True])

    def update(
        self, variable: Any, function: Callable[..., Any], args: Any = (), **options: Any
    ) -> Any:
        if all(getattr(each, "dtype", variable.dtype) == variable.dtype for each in args):
            return self.target.update(variable, function, args, **options)
        (other,) = args
        if variable.dtype == tf.float32:  # the average takes the weight's value
            return self.target.update(variable, function, [tf.cast(other, tf.float32)], **options)
        if next(self.is_last):  # 16 bits would round the swap's three sums, so none is taken
            weight, average = tf.cast(variable, tf.float32), tf.cast(other, variable.dtype)
            variable.assign(average)
            other.assign(weight)
        return None
