"""Random ids."""

import numpy as np

DLRM_SIZES = [int(size) for size in np.geomspace(10, 5_000_000, 26).round()]

_random = np.random.default_rng(0)


def draw_ids(rows: int, shape: int | tuple[int, ...], zipf: bool = False) -> np.ndarray:
    """Uniform, or with the chance of the k-th commonest id falling as 1/k."""
    if not zipf:
        return _random.integers(rows, size=shape, dtype="int32")
    ranks = np.exp(_random.random(shape) * np.log(rows + 1)).astype("int64") - 1
    return (ranks * 2_654_435_761 % rows).astype("int32")  # a prime, to scatter the common ids
