"""Each framework's share of a sharded table: where its rows go, and how work reaches them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.shards import Shard
from keras_sparse_opt.core.tensors import Tensor, Variable, path_of
from keras_sparse_opt.runtime.row_access import RowAccess


class Placement(NamedTuple):
    """How to make a sharded variable: with `length` rows, and perhaps with the backend's layout."""

    shard: Shard
    length: int
    layout: Any = None


class Shards:
    """These defaults serve one device. Where there are several, all processes call each method."""

    def placement(self, size: int, block: int) -> Placement | None:
        """Returns how to shard that many rows, in blocks of at least that many, if at all."""
        return None

    def made(self, function: Callable[[], Tensor], layout: Any) -> Tensor:
        """Returns a function's result in a layout, and makes no whole copy on the way."""
        return function()

    def held(self, variable: Variable) -> Shard | None:
        """Returns the rows that this process can read, unless they are all of the variable."""
        return None

    def gathered(self, value: Any) -> tuple[list[Any], int]:
        """Returns each process's Python value, and the number of this one."""
        return [value], 0

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Opens a scope that ends once it has in all processes. If any raises, all do."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        failures, number = self.gathered(failure)
        for place, each in enumerate(failures):
            if each is not None:
                if place != number:
                    each.add_note(f"This happened in process {place}.")
                raise failure if failure and place == number else each

    # In a step

    def at_owners(
        self,
        variable: Variable,
        rows: Tensor,
        function: Callable[..., Tensor | None],
        *given: Tensor,
    ) -> Tensor:
        """Returns `function(places, *given)` for each row, as worked out where that row is.

        Args:
            rows: A negative one has an arbitrary result, and the function must allow for such.
            given: Integers that broadcast to the rows' shape. If they are sorted, with the last as
                the first key, those that the function gets are too.
        """
        return function(rows, *given)

    def on_each(
        self,
        function: Callable[..., Sequence[Tensor]],
        variables: Sequence[Variable],
        *given: Tensor,
    ) -> Sequence[Tensor]:
        """Stacks each shard's `function(shard, its rows of the variables, *given)`.

        `given` are matrices, and they and the results have a row for each example.
        """
        raise NotImplementedError

    def in_place(
        self,
        access: RowAccess,
        variable: Variable,
        rows: Rows,
        function: Callable[[RowAccess], None],
    ) -> None:
        """Calls a function that reads and writes some rows of a variable, where those are."""
        function(access)

    def check_optimizer(self, variable: Variable, is_ours: Callable[[], bool]) -> None:
        """Raises, now or in the backward pass, if a stock optimizer is to train the variable."""
        if not is_ours():
            raise stock_error(variable)

    # For variables that are `is_local`

    def fetched(self, variable: Variable, rows: Rows, gather: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns some rows, or their bags' sums. `gather` takes places in this process's shard."""
        raise NotImplementedError

    def stacked(self, vector: Tensor) -> tuple[Tensor, int]:
        """Joins all processes' vectors. Returns that, and where this one's begins."""
        raise NotImplementedError

    def summed(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError


def stock_error(variable: Variable) -> Exception:
    return ValueError(
        f"Expected an optimizer from keras_sparse_opt for the sharded '{path_of(variable)}', as no "
        "other knows of its other shards. Received: a gradient for another. Call "
        "`kso.attach(model)` after `compile`. In a loop of your own, build the optimizer first, "
        "and pass the loss through its `scale_loss`."
    )
