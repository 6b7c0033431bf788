"""Keras's `Adafactor` on some rows of a matrix.

Its step needs sums over the whole table, so `change_of` works it out beforehand from running sums.
The rule then subtracts that change, and states how an idle row's factor decays.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from keras import ops

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.rules.common import Past, Step, blend, divide_or_zero
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.rules.idle_steps import IdleState

ROW_FACTOR = "row_factor"


class Factors(NamedTuple):
    """The running means of the squared gradient: of some rows, of each column, and of all rows."""

    rows: Tensor
    columns: Tensor
    mean: Tensor


def rule(epsilon_1: float) -> Rule:
    catch_up = functools.partial(_catch_up, epsilon_1)
    idle = IdleState({"left": 1.0}, _advance, catch_up, is_linear=True)
    return Rule(_subtract, [State(ROW_FACTOR, per="row")], _scalars, idle=idle)


def change_of(
    gradient: Tensor, old: Factors, squares: Tensor, size: int, scalars: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor, Factors]:
    """Returns what some rows' weights lose, its sum of squares, and the new factors.

    Args:
        gradient: That of each row. Every other row of the table has none.
        squares: The sum of the squares of all its weights, after this step's decay.
        size: Its number of rows.
    """
    terms, count = gradient * gradient, float(size * old.columns.shape[0])
    by_column = ops.sum(terms, axis=0) / float(size)
    means = ops.mean(terms, axis=1), by_column, ops.mean(by_column)
    pairs = zip(old, means, strict=True)
    new = Factors(
        *(blend(had, mean + scalars["epsilon_1"], scalars["beta"]) for had, mean in pairs)
    )
    # The second moment is the outer product of the factors, over their mean.
    by_row, by_column = divide_or_zero(1.0, new.rows), divide_or_zero(new.mean, new.columns)
    total = ops.sum(ops.matmul(terms, by_column[:, None])[:, 0] * by_row)
    excess = ops.maximum(1.0, ops.sqrt(total / count) / scalars["clip_threshold"])
    scale = ops.maximum(scalars["epsilon_2"], ops.sqrt(squares / count)) * scalars["rate"] / excess
    change = gradient * (scale * ops.sqrt(by_row))[:, None] * ops.sqrt(by_column)
    return change, scale * scale * total, new


def second_moment(factors: Factors) -> Tensor:
    return divide_or_zero(factors.rows, factors.mean)[:, None] * factors.columns


def _scalars(
    learning_rate: Tensor,
    step: Tensor,
    beta_2_decay: Tensor,
    epsilon_1: Tensor,
    epsilon_2: Tensor,
    clip_threshold: Tensor,
) -> dict[str, Tensor]:
    """The last three are named so that `change_of` gets them."""
    return {"rate": ops.minimum(learning_rate, step**-0.5), "beta": 1 - step**beta_2_decay}


def _subtract(weight: Tensor, row_factor: Tensor, gradient: Tensor) -> Step:
    return weight - gradient, row_factor


def _advance(past: Past, beta: Tensor) -> Past:
    return {"left": past["left"] * beta}


def _catch_up(epsilon_1: float, weight: Tensor, row_factor: Tensor, past: Past) -> Step:
    return weight, blend(row_factor, epsilon_1, past["left"])
