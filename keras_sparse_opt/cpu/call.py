"""What a framework's bridge needs in order to call a kernel: its operands, and a team of threads.

A kernel is a C function that runs without the GIL, so our threads can run it, or a framework's.
"""

import abc
import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_sparse_opt.core.tensors import Tensor, Variable


def data_of(array: np.ndarray) -> int:
    """A quicker `array.ctypes.data`. NumPy's ABI has that address as an array's first field."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


class Team(NamedTuple):
    """`run(function, argument, count)` calls a C function on up to `size` threads at once.

    `count` of them are wanted. The function must do all the work on any number of threads.

    Attributes:
        grain: The fewest elements that are worth waking a thread for.
    """

    size: int
    run: Callable[[int, int, int], None]
    grain: int = 2**17


class Operands(NamedTuple):
    """The variables, the inputs of each update, and what they share.

    An update's inputs are whichever of its ids, bags, weights and values it has.
    """

    variables: list[Variable]
    inputs: list[Tensor]
    scalars: list[Tensor]
    histories: list[Tensor]


class Result(NamedTuple):
    """A tensor that a call gives. A look-up's `stored` rows are like it, and may be reused."""

    shape: tuple[Tensor, ...]
    dtype: str
    stored: Tensor | None = None


class Call(abc.ABC):
    """A call of a kernel. It holds no tensor, so a compiled program may keep it."""

    @abc.abstractmethod
    def __call__(
        self,
        addresses: list[int],
        sizes: tuple[int, ...],
        scalars: Sequence[Any],
        team: Team | None = None,
    ) -> None:
        """Takes contiguous memory and its bytes: the variables', the inputs', the results' and the
        histories'."""

    def on_arrays(self, arrays: Sequence[np.ndarray], scalars: Sequence[Any] = ()) -> None:
        """Makes the call on NumPy views of the memory."""
        if not all(array.flags.c_contiguous for array in arrays):
            raise ValueError("The CPU kernel needs contiguous memory. Received: a strided array")
        sizes = tuple([array.nbytes for array in arrays])
        self(list(map(data_of, arrays)), sizes, scalars)
