"""Sums the idle steps of the Adam family, each of which is `push * m / (factor * scale + epsilon)`.

`m` and `scale` are the row's own, from its last update. `push` and `factor` change with each step,
and are the same for all rows. The sum has no closed form, but it depends on a row only through

    t = epsilon / (reference * scale + epsilon),    which lies in [0, 1].

With q = factor / reference, a step is `m / (reference * scale + epsilon)` times `push / (q + t *
(1 - q))`. That is smooth in t, so the history keeps the polynomial which equals the sum at a few
Chebyshev nodes. In Newton's form each step adds a product to each coefficient, and nothing cancels.
"""

import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.rules.common import divide_or_zero

# A twentieth of the 1e-4 that is promised, as a changing rate shifts the weight of the steps.
_TOLERANCE = 5e-6
_MOST_NODES = 16
_STEPS = np.unique(np.geomspace(1, 4096, 200).round())


class Grid(NamedTuple):
    """The values of t where the sum is exact, and the reference as a share of the first factor."""

    nodes: tuple[float, ...]
    centre: float

    @property
    def start(self) -> dict[str, float]:
        names = ["reference", "epsilon", *(f"term {i}" for i in range(len(self.nodes)))]
        return dict.fromkeys(names, 0.0)


def advance(
    grid: Grid,
    past: Mapping[str, Tensor],
    kept: Tensor,
    push: Tensor,
    factor: Tensor,
    epsilon: Tensor,
) -> dict[str, Tensor]:
    reference = ops.where(past["reference"] == 0, grid.centre * factor, past["reference"])
    q = divide_or_zero(factor, reference)
    new, rest = {"reference": reference, "epsilon": epsilon}, 1 - q
    for i, node in enumerate(grid.nodes):
        term = push / (q + node * rest) if node else divide_or_zero(push, q)
        new[f"term {i}"], push = past[f"term {i}"] * kept + term, -term * rest
    return new


def distance(grid: Grid, past: Mapping[str, Tensor], m: Tensor, scale: Tensor) -> Tensor:
    inverse = divide_or_zero(1.0, past["reference"] * scale + past["epsilon"])
    t, last = past["epsilon"] * inverse, len(grid.nodes) - 1
    total = past[f"term {last}"]
    for i in reversed(range(last)):
        total = past[f"term {i}"] + (t - grid.nodes[i]) * total
    return m * inverse * total


def grid_for(factors: Callable[..., Any], beta_1: Any, beta_2: Any, epsilon: Any) -> Grid | str:
    """The smallest grid that is accurate enough, or why there is none.

    Args:
        factors: Takes `beta_2` and an array of step numbers. Each row of its result is a course
            that the factor may take.
    """
    if not all(isinstance(value, numbers.Real) for value in (beta_1, beta_2, epsilon)):
        return "their sum's error is known only if `beta_1`, `beta_2` and `epsilon` are numbers"
    return _smallest_grid(factors, float(beta_1), float(beta_2)) or (
        f"at beta_1={beta_1} and beta_2={beta_2} their steps fade too slowly to be summed to 1e-4"
    )


@functools.cache
def _smallest_grid(factors: Callable[..., Any], beta_1: float, beta_2: float) -> Grid | None:
    pushes = beta_1 ** (_STEPS - 1) * np.gradient(_STEPS)  # each stands for the steps around it
    is_felt = pushes > 1e-30
    courses = np.atleast_2d(factors(beta_2, _STEPS[is_felt]))
    if not beta_1:
        return Grid((1.0,), 1.0)
    for count in range(1, _MOST_NODES + 1):
        # From 1 down to 0: in that order the partial sums stay small.
        nodes = tuple((1 + math.cos(math.pi * i / max(count - 1, 1))) / 2 for i in range(count))
        grids = [Grid(nodes, 0.8**power) for power in range(8)]
        errors = [_worst_error(grid, pushes[is_felt], courses) for grid in grids]
        if min(errors) <= _TOLERANCE:
            return grids[int(np.argmin(errors))]
    return None


def _worst_error(grid: Grid, pushes: np.ndarray, courses: np.ndarray) -> float:
    """Returns the largest error as a share of the distance, over every t and every gap."""
    t = np.sin(np.linspace(0, np.pi / 2, 49))[:, None, None] ** 2
    with np.errstate(all="ignore"):
        q = courses / (grid.centre * courses[:, :1])
        errors = steps = pushes / (q + t * (1 - q))
        for node in grid.nodes:
            errors = errors * (t - node) * (1 - q) / (q + node * (1 - q))
        shares = np.cumsum(np.abs(errors), -1) / np.cumsum(steps, -1)
    return float(np.nan_to_num(shares, nan=np.inf).max())
