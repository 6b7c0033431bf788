"""Random ids."""

from typing import NamedTuple

import numpy as np

DLRM_SIZES = [int(size) for size in np.geomspace(10, 5_000_000, 26).round()]

_random = np.random.default_rng(0)


def draw_ids(rows: int, shape: int | tuple[int, ...], zipf: bool = False) -> np.ndarray:
    """Uniform, or with the chance of the k-th commonest id falling as 1/k."""
    if not zipf:
        return _random.integers(rows, size=shape, dtype="int32")
    ranks = np.exp(_random.random(shape) * np.log(rows + 1)).astype("int64") - 1
    return (ranks * 2_654_435_761 % rows).astype("int32")  # a prime, to scatter the common ids


class Shape(NamedTuple):
    """A model of pooled look-ups, and its batch."""

    tables: int
    rows: int
    width: int
    batch: int
    bag: int

    def draw(self, count: int) -> np.ndarray:
        return draw_ids(self.rows, (self.tables, count, self.bag), zipf=True)

    def __str__(self) -> str:
        rows = f"{self.rows // 10**6}M" if self.rows >= 10**6 else f"{self.rows // 1000}k"
        return f"{self.tables} x {rows} x {self.width}, {self.batch:,} x {self.bag}"


SHAPES = [
    Shape(1, 10**6, 64, 2048, 64),
    Shape(8, 200_000, 64, 2048, 20),
    Shape(1, 10**6, 64, 1024, 8),
    Shape(26, 100_000, 16, 2048, 1),
]
