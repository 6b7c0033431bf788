"""Draws first weights for some of a table's rows, without the others where that can be done."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from keras import initializers, ops

# These give each row what they would give it in a table of any size.
_BY_ELEMENT = (
    *(initializers.RandomUniform, initializers.RandomNormal, initializers.TruncatedNormal),
    *(initializers.Zeros, initializers.Ones),
)


def by_element(initializer: Any, shape: Sequence[int], count: int) -> Any:
    """Returns an initializer that draws `count` rows as this one does in that shape, if any."""
    is_constant = type(initializer) is initializers.Constant and np.ndim(initializer.value) < 2
    if is_constant or type(initializer) in _BY_ELEMENT:
        return initializer
    if type(initializer).__call__ is not initializers.VarianceScaling.__call__:
        return None
    mode, width = initializer.mode, math.prod(shape[1:])
    ratio = {"fan_in": count / shape[0], "fan_avg": (count + width) / (shape[0] + width)}
    scale = initializer.scale * ratio.get(mode, 1)
    return initializers.VarianceScaling(scale, mode, initializer.distribution, initializer.seed)


def drawn(
    initializer: Any, shape: Sequence[int], dtype: str, rows: np.ndarray, steps: int = -1
) -> np.ndarray:
    """Draws weights that follow from the rows and the step, so a resumed run draws the same."""
    if isinstance(initializer, initializers.Initializer) and hasattr(initializer, "seed"):
        config = initializer.get_config()
        facts = f"{config.get('seed')} {steps}".encode() + rows.tobytes()
        seed = xxhash.xxh32_intdigest(facts) >> 1
        initializer = type(initializer).from_config({**config, "seed": seed})
    count = 2 ** len(rows).bit_length()  # few shapes to compile
    if (alone := by_element(initializer, shape, count)) is not None:
        initializer, shape, rows = alone, (count, *shape[1:]), np.arange(len(rows))
    return ops.convert_to_numpy(initializer(tuple(shape), dtype))[rows]
