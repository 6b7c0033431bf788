"""Saves a table with its steps pending, and catches its rows up wherever they are read.

A catch-up would change every row. So the file has the stamps, the history and the program that
applies them, and its reader needs neither the optimizer nor its rule.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_sparse_opt.checkpoints.inventory import Inventory
from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt.deferred.table import DeferredTable, deferred_tables_of
from keras_sparse_opt.program.nodes import Node, Op, Output, Program
from keras_sparse_opt.program.trace import trace
from keras_sparse_opt.state.moving import Held, held, is_spread


class Pending(NamedTuple):
    """The arrays and manifest entries for the tables that have steps pending.

    Attributes:
        variables: Their stamps and histories, by name.
        tables: Their share of the manifest.
    """

    variables: dict[str, Variable]
    tables: list[dict[str, Any]]


@contextlib.contextmanager
def as_stored(inventory: Inventory) -> Iterator[tuple[Pending, Pending]]:
    """A scope in which the model's variables are read as they are stored, and take no step.

    It gives what is pending in the tables that this process has whole, and in its shards.
    """
    pending, tables = (Pending({}, []), Pending({}, [])), deferred_tables_of(inventory.model)
    programs = {table: _program_of(table, inventory) for table in tables}
    with contextlib.ExitStack() as stack:
        for table in tables:
            stack.enter_context(table.as_stored())
        for table, program in programs.items():
            if program is None:
                table.catch_up()
            elif table.is_behind:
                _add(pending[is_spread(table.variable)], table, program, inventory)
        yield pending


def _program_of(table: DeferredTable, inventory: Inventory) -> Program | None:
    if not (table.is_pending and all(id(each) in inventory.names for each in table.guarded)):
        return None
    try:
        return trace(table.formulas.catch_up)
    except Exception:  # a user's rule may raise anything on symbols
        return None


def _add(pending: Pending, table: DeferredTable, program: Program, inventory: Inventory) -> None:
    names = [inventory.names[id(each)] for each in table.variables[:-1]]
    stamps, entries = f"pending/{names[0]}/stamps", table.history.entries
    shared = (name for name, each in pending.variables.items() if each is entries)
    history = next(shared, f"pending/{names[0]}/history")
    pending.variables.update({stamps: held(table.stamps), history: entries})
    pending.tables.append(
        {
            "arrays": [*names, stamps],
            "history": history,
            "scalars": table.catch_up_scalars(),
            "salt": table.state.plan.salt,
            "first": Held(table.variable).first,
            "moves": table.history.steps.moves,
            "nodes": [[node.op.value, *node[1:]] for node in program.nodes],
            "outputs": [output.node for output in program.arrays],
        }
    )


class SavedSteps:
    """Catches up a saved table on the host. It compiles at once, and so raises before any write."""

    def __init__(self, saved: Mapping[str, Any], forms: Mapping[str, Any], history: Any) -> None:
        from keras_sparse_opt.cpu import emit

        self.saved, self.history = saved, np.ascontiguousarray(history)
        arrays = [forms[name] for name in saved["arrays"]]
        shapes, dtypes = [each["shape"] for each in arrays], tuple(each["dtype"] for each in arrays)
        program = _rebuilt(saved, shapes, self.history)
        self._step = emit.row_step(program, dtypes)

    def __call__(self, arrays: Sequence[np.ndarray], first: int) -> None:
        """Catches up, in place, the rows of each array from number `first` on."""
        from keras_sparse_opt.cpu.launch import run_on_slices

        scalars, salt = self.saved["scalars"], self.saved["salt"]
        first += self.saved.get("first", 0)  # rounding noise goes by where a row was stored
        run_on_slices(self._step, arrays, first, scalars, salt, self.history)


def _rebuilt(saved: Mapping[str, Any], shapes: list[list[int]], history: np.ndarray) -> Program:
    """The kernel checks no address, so no program from a file may reach outside its arrays."""
    nodes, places = list[Node](), list[int]()

    def add(*fields: Any) -> int:
        nodes.append(Node(*fields))
        return len(nodes) - 1

    is_sound = all(shape in (shapes[0], shapes[0][:1]) for shape in shapes) and history.size > 0
    for name, dtype, uniform, given, detail in saved["nodes"]:
        op, operands = Op(name), tuple(places[each] for each in given)
        if op is Op.RECALL:
            for clamp, bound in ((Op.MAXIMUM, 0), (Op.MINIMUM, history.size - 1)):
                constant = add(Op.CONSTANT, "int32", True, (), bound)
                operands = (add(clamp, "int32", uniform, (*operands, constant)),)
            is_sound &= dtype == history.dtype.name
        elif op is Op.LOAD:
            is_sound &= detail in range(len(shapes)) and (uniform or shapes[detail] == shapes[0])
        elif op is Op.SCALAR:
            is_sound &= detail in range(len(saved["scalars"]))
        is_sound &= op is not Op.GRADIENT
        places.append(add(op, dtype, uniform, operands, detail))
    if not is_sound:
        raise ValueError(
            f"Expected a catch-up for {saved['arrays']} as this package writes it. Received: one "
            "that reads outside them. Nothing was changed."
        )
    pairs = zip(saved["outputs"], shapes, strict=True)
    outputs = [Output(places[node], shape != shapes[0]) for node, shape in pairs]
    return Program(tuple(nodes), tuple(outputs), history.dtype.name)
