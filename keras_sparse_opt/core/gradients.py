"""The forms that a gradient takes on its way through an optimizer."""

import dataclasses
from typing import NamedTuple, TypeAlias, TypeVar

from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.tensors import Tensor


class RowGradient(NamedTuple):
    """The gradient of some rows of a variable, for `optimizer.apply` on any backend.

    Repeated indices are summed. An index outside `[0, rows)` raises where its value is at hand,
    and is dropped in compiled code and on a torch accelerator.

    Args:
        indices: Vector of `n` integers into axis 0 of the variable.
        values: Tensor of shape `(n, *variable.shape[1:])`.

    Example:

    >>> table = keras.Variable([[1.0], [1.0], [1.0]])
    >>> kso.SGD(0.1).apply([kso.RowGradient([2, 2], [[3.0], [4.0]])], [table])
    >>> print(table.numpy().round(3).ravel())
    [1.  1.  0.3]
    """

    indices: Tensor
    values: Tensor


class Pooling(NamedTuple):
    """How a vector of ids is shared out among bags.

    Attributes:
        size: The number of bags.
        bags: Each id's bag, as an int32 below `size`. If `None`, the bags are runs of one length.
        weights: Each id's factor, if it has one.
        is_single: The runs are known to have one id each, so there is nothing to sum.
    """

    size: Tensor
    bags: Tensor | None = None
    weights: Tensor | None = None
    is_single: bool = False


@dataclasses.dataclass(slots=True, eq=False)
class Rows:
    """A row gradient whose shapes have been checked.

    Attributes:
        distinct: No row is named twice, and the values at ids outside the table are zero.
        inside: Every id is known to be in the table.
        cause: What passes over the whole table although the gradient doesn't, if anything.
        pooling: If given, `values` has a row for each bag and not for each id. An id's gradient is
            its bag's row, times its weight.
    """

    ids: Tensor
    values: Tensor
    distinct: bool = False
    inside: bool = False
    cause: Cause | None = None
    pooling: Pooling | None = None


@dataclasses.dataclass(slots=True, eq=False)
class Dense:
    """A gradient shaped like its variable.

    Attributes:
        mask: One boolean a row, true for those that take a step. `None` means all of them.
        cause: Why the gradient is not in rows, where the backend can tell.
        no_rows: The same gradient as rows, where it is known to be zero.
        used: Where idle rows step too but `table_l2` must spare them, the rows that aren't idle.
    """

    values: Tensor
    mask: Tensor | None = None
    cause: Cause | None = None
    no_rows: Rows | None = None
    used: Tensor | None = None


Gradient: TypeAlias = Rows | Dense
Form = TypeVar("Form", bound=Gradient)


def with_values(gradient: Form, values: Tensor) -> Form:
    return gradient if values is gradient.values else dataclasses.replace(gradient, values=values)
