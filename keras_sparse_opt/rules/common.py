"""Pieces that several rules share."""

import math

from keras import ops

from keras_sparse_opt.tensors import Tensor

Step = tuple[Tensor, ...]


def blend(old: Tensor, new: Tensor, decay: Tensor) -> Tensor:
    return decay * old + (1 - decay) * new


def soft_threshold(x: Tensor, threshold: Tensor) -> Tensor:
    return x - ops.minimum(ops.maximum(x, -threshold), threshold)


def divide_or_zero(x: Tensor, y: Tensor) -> Tensor:
    """A zero accumulator gives no step, where TensorFlow's ops give NaN."""
    if isinstance(y, float):  # keras.ops would round it to float32
        return x / (y or math.inf)
    return x / ops.where(y == 0, math.inf, y)


def square(gradient: Tensor) -> Tensor:
    return gradient * gradient
