"""What a framework's bridge needs in order to call a kernel on its memory."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.cpu.team import Team


class Operands(NamedTuple):
    """The variables, the inputs of each update, and what they share.

    An update's inputs are whichever of its ids, bags, weights and values it has.
    """

    variables: list[Variable]
    inputs: list[Tensor]
    scalars: list[Tensor]
    histories: list[Tensor]


class Result(NamedTuple):
    """The tensor that a call gives. A look-up's `stored` rows are like it, and may be reused."""

    shape: tuple[Tensor, ...]
    dtype: str
    stored: Tensor | None = None


class Call(abc.ABC):
    """It holds no tensor, so a compiled program may keep it."""

    @abc.abstractmethod
    def __call__(
        self,
        addresses: list[int],
        sizes: tuple[int, ...],
        scalars: Sequence[Any],
        team: Team | None = None,
    ) -> None:
        """Takes contiguous memory and its bytes: the variables', the inputs', that for any result,
        and the histories'."""

    def on_arrays(self, arrays: Sequence[np.ndarray], scalars: Sequence[Any] = ()) -> None:
        """The same call on NumPy views of the memory."""
        if not all(array.flags.c_contiguous for array in arrays):
            raise ValueError("The CPU kernel needs contiguous memory. Received: a strided array")
        sizes = tuple([array.nbytes for array in arrays])
        self([array.ctypes.data for array in arrays], sizes, scalars)
