"""Traces a step that defers idle rows.

A step holds bare arrays, which no guard can watch. So its equations are searched for any use of a
deferred table that isn't ours. Such a table is caught up first, and stepped whole.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.guard import Deferred
from keras_sparse_opt.runtime.steps import Host, Step, opened
from keras_sparse_opt_jax.control import run_on
from keras_sparse_opt_jax.guard import OURS, carried
from keras_sparse_opt_jax.storage import is_traced

# Name scopes: of a look-up that catches up, and of dead code that shows whose table it was.
LOOK_UP, SAME_TABLE = "deferred_look_up", "is_the_steps_table"


@contextlib.contextmanager
def carrying(tables: Sequence[Deferred]) -> Iterator[None]:
    """Opens a scope in which `optimizer.variables` lists the tables' bookkeeping too."""
    token = carried.set(frozenset(tables))
    try:
        yield
    finally:
        carried.reset(token)


class CarriedState:
    """Puts the values of the bookkeeping among those of an optimizer's variables, and back.

    Attributes:
        variables: Both kinds, in the order of `optimizer.variables` while it is `carrying`.
    """

    def __init__(self, host: Host) -> None:
        self.tables, listed = list(host.tables()), set(map(id, host.optimizer.variables))
        with carrying(self.tables):
            self.variables = host.optimizer.variables
        self._is_own = [id(variable) in listed for variable in self.variables]
        self.bookkeeping = self.split(self.variables)[1]

    def joined(self, state: Sequence[Any], bookkeeping: Sequence[Any]) -> list[Any]:
        sources = iter(bookkeeping), iter(state)
        return [next(sources[is_own]) for is_own in self._is_own]

    def split(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        pairs = list(zip(values, self._is_own, strict=True))
        return [v for v, is_own in pairs if is_own], [v for v, is_own in pairs if not is_own]


def run_step(
    function: Callable[[list[Tensor]], tuple[list[Tensor], Any]],
    tables: Sequence[Deferred],
    variables: Sequence[Variable],
    values: list[Tensor],
) -> tuple[list[Tensor], Any]:
    """Runs a function from the variables' values to their new values and any other results."""

    with carrying(tables):
        read = list(tables)
        if any(map(is_traced, values)):
            replay, read = traced(function, Step(tables), variables, values)
            # A table that the step passes over is up to date all through it, if it starts so.
            if not any(table.defers for table in read):
                return replay(caught_up(read, variables, values) if read else values)
        for table in read:
            table.was_read = True
        values, others = caught_up(read, variables, values), [t for t in tables if t not in read]
        with opened(Step(others, list(zip(variables, values, strict=True)))):
            return function(values)


def traced(
    function: Callable[[list[Tensor]], tuple[list[Tensor], Any]],
    step: Step,
    variables: Sequence[Variable],
    values: list[Tensor],
) -> tuple[Callable[[list[Tensor]], Any], list[Deferred]]:
    """The function's trace as a function, and the tables that it reads as if they were current."""

    def in_step(values: list[Tensor]) -> Any:
        with opened(step._replace(values=list(zip(variables, values, strict=True)))):
            return function(values)

    def replay(values: list[Tensor]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(shapes), core.jaxpr_as_fun(jaxpr)(*values))

    jaxpr, shapes = jax.make_jaxpr(in_step, return_shape=True)(values)
    found = _read_tables(jaxpr.jaxpr, variables, step.tables)
    return replay, [table for table in step.tables if table in found or table.was_read]


def caught_up(
    tables: Sequence[Deferred], variables: Sequence[Variable], values: Sequence[Tensor]
) -> list[Tensor]:
    def catch_up() -> None:
        for table in tables:
            table.trace_catch_up()

    return run_on(values, variables, catch_up)


def _read_tables(
    jaxpr: Any, variables: Sequence[Variable], tables: Sequence[Deferred]
) -> set[Deferred]:
    """Finds the tables whose stored values reach more than our look-ups and our update."""
    table_of = {id(variable): table for table in tables for variable in table.guarded}
    owners = [table_of.get(id(variable)) for variable in variables]
    stored = {id(v): {owner} for v, owner in zip(jaxpr.invars, owners, strict=True) if owner}
    found: set[Deferred] = set()
    for equation in jaxpr.eqns:
        if not (used := [v for v in equation.invars if id(v) in stored]):
            continue
        scope = str(getattr(equation.source_info, "name_stack", ""))
        if OURS not in scope or (SAME_TABLE in scope and len(set(map(id, equation.invars))) > 1):
            found.update(*(stored[id(v)] for v in used))
        elif LOOK_UP not in scope:
            for result in equation.outvars:
                if alike := [stored[id(v)] for v in used if v.aval.shape == result.aval.shape]:
                    stored[id(result)] = set().union(*alike)
    for result, owner in zip(jaxpr.outvars, owners, strict=False):
        if owner and owner not in stored.get(id(result), ()):
            found.add(owner)
    found.update(*(stored.get(id(result), ()) for result in jaxpr.outvars[len(variables) :]))
    return found
