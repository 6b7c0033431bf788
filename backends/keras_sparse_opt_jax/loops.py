"""Deferred steps in a loop of the user's own, whose arrays leave a step with steps pending.

Those arrays are wrapped, so that they can't be mistaken for current ones. The wrappers also carry
the bookkeeping, which therefore can't be restored or copied apart from its table.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.tensors import Tensor, dtype_of
from keras_sparse_opt.runtime.steps import Host
from keras_sparse_opt_jax import tracing
from keras_sparse_opt_jax.storage import is_traced

_FIX = "Pass the weights and the state of one step through `optimizer.stateless_catch_up` first."


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PendingArray:
    """A table, or a piece of its state, whose idle rows have steps pending.

    Attributes:
        time: The history's, which shows whether two of these are from one step.
        bookkeeping: The first of a loop's wrappers has all of it.
    """

    stored: Tensor
    time: Tensor
    bookkeeping: list[Tensor]

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(f"Expected an array. Received: a table whose steps are pending. {_FIX}")

    __jax_array__ = __getitem__ = __array__


class _Loop:
    """Converts between the values that a loop holds and those that a step works on."""

    def __init__(self, host: Host) -> None:
        self.carried, trained = (
            tracing.CarriedState(host),
            keras_internals.trained_variables(host.optimizer),
        )
        self.tables, self.count = self.carried.tables, len(trained)
        self.variables = [*trained, *self.carried.variables]
        owners = {id(variable): table for table in self.tables for variable in table.guarded}
        self.owners = [owners.get(id(each)) for each in (*trained, *host.optimizer.variables)]

    def unwrapped(self, weights: Sequence[Any], state: Sequence[Any]) -> list[Tensor]:
        given = [*weights, *state]
        if any(isinstance(value, PendingArray) for value in given):
            bookkeeping = self._bookkeeping_in(given)
        else:
            fresh = {
                id(v): value for table in self.tables for v, value in table.fresh_bookkeeping()
            }
            bookkeeping = [fresh[id(variable)] for variable in self.carried.bookkeeping]
        given = [value.stored if isinstance(value, PendingArray) else value for value in given]
        return [*given[: self.count], *self.carried.joined(given[self.count :], bookkeeping)]

    def _bookkeeping_in(self, given: Sequence[Any]) -> list[Tensor]:
        wrappers = [(v, table) for v, table in zip(given, self.owners, strict=True) if table]
        is_wrapped = [isinstance(value, PendingArray) for value in given]
        values = wrappers[0][0].bookkeeping if is_wrapped == list(map(bool, self.owners)) else []
        kinds = [
            [(v.shape, dtype_of(v)) for v in group] for group in (values, self.carried.bookkeeping)
        ]
        if not values or kinds[0] != kinds[1]:
            raise ValueError(
                "Expected the weights and the state as one step returned them, or none with steps "
                f"pending. Received: some that have been changed since. {_FIX}"
            )
        clocks = self._clocks(values)
        agree = jnp.all(jnp.stack([each.time == clocks[table] for each, table in wrappers]))
        # A compiled step can't raise, so weights and state from two steps give NaN.
        return [jnp.where(agree, v, jnp.nan) if v.dtype.kind == "f" else v for v in values]

    def _clocks(self, bookkeeping: Sequence[Tensor]) -> dict[Any, Tensor]:
        by_id = dict(zip(map(id, self.carried.bookkeeping), bookkeeping, strict=True))
        return {table: by_id[id(table.clock)] for table in self.tables}

    def split(self, values: Sequence[Tensor], is_pending: bool) -> tuple[list[Any], list[Any]]:
        state, bookkeeping = self.carried.split(values[self.count :])
        plain, clocks = [*values[: self.count], *state], self._clocks(bookkeeping)
        for place, table in enumerate(self.owners if is_pending else ()):
            if table:
                plain[place] = PendingArray(plain[place], clocks[table], bookkeeping)
                bookkeeping = []
        return plain[: self.count], plain[self.count :]


def run_step(function: Callable[[Any, Any], Any], host: Host, weights: Any, state: Any) -> Any:
    """`function(weights, state)` returns those two anew, and then whatever it likes."""
    if not (host.tables() and all(map(is_traced, jax.tree.leaves((weights, state))))):
        return function(*caught_up(host, weights, state))
    host.check_values(weights, state)
    loop, structures = _Loop(host), []

    def step(values: list[Tensor]) -> Any:
        result = function(values[: loop.count], values[loop.count :])
        parts, structure = jax.tree.flatten(result, _is_list_of_arrays)
        sizes = [len(part) if _is_list_of_arrays(part) else None for part in parts[:2]]
        if sizes != [loop.count, len(values) - loop.count]:
            raise ValueError(
                "Expected a step that returns the new weights and optimizer state, as two lists, "
                f"before anything else. Received: {structure}"
            )
        structures.append(structure)
        return [*parts[0], *parts[1]], parts[2:]

    values, rest = tracing.run_step(
        step, loop.tables, loop.variables, loop.unwrapped(weights, state)
    )
    return jax.tree.unflatten(structures[-1], [*loop.split(values, is_pending=True), *rest])


def _is_list_of_arrays(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, jax.Array) for each in value)


def caught_up(host: Host, weights: Any, state: Any) -> tuple[list[Tensor], list[Tensor]]:
    if not any(isinstance(value, PendingArray) for value in (*weights, *state)):
        return list(weights), list(state)
    loop = _Loop(host)
    values = tracing.caught_up(loop.tables, loop.variables, loop.unwrapped(weights, state))
    return loop.split(values, is_pending=False)
