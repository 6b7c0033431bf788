"""Pieces that several rules share."""

import math
from collections.abc import Mapping

from keras import ops

from keras_sparse_opt.core.tensors import Tensor

Step = tuple[Tensor, ...]
Past = Mapping[str, Tensor]  # the numbers that sum up a row's idle steps


def blend(old: Tensor, new: Tensor, decay: Tensor) -> Tensor:
    return decay * old + (1 - decay) * new


def soft_threshold(x: Tensor, threshold: Tensor) -> Tensor:
    return x - ops.minimum(ops.maximum(x, -threshold), threshold)


def divide_or_zero(x: Tensor, y: Tensor, epsilon: Tensor = 0.0) -> Tensor:
    """A zero accumulator gives no step, where TensorFlow's ops give NaN.

    An `epsilon` inside `y` that is known to be positive spares the test.
    """
    if isinstance(epsilon, float) and epsilon > 1e-30:
        return x / y
    if isinstance(y, float):  # keras.ops would round it to float32
        return x / (y or math.inf)
    return x / ops.where(y == 0, math.inf, y)


def square(gradient: Tensor) -> Tensor:
    return gradient * gradient
