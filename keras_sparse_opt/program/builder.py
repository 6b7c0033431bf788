"""Builds a program's nodes. Promotion and uniformity are decided here, for every renderer.

Scalars and constants are float64 until they meet a weight, just as Python floats are on the tensor
engines. A whole constant that meets an integer is an integer.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from keras_sparse_opt.program.nodes import COMPARISONS, Node, Op, Output, Program

_ON_NUMBERS = {Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.MAXIMUM, Op.MINIMUM, *COMPARISONS}
_ON_BOOLS = {Op.AND, Op.OR, Op.XOR}
_ON_INTEGERS = {*_ON_NUMBERS, *_ON_BOOLS, Op.RIGHT_SHIFT}
_ON_FLOATS = {*_ON_NUMBERS, Op.DIVIDE, Op.POWER, Op.ABS, Op.SIGN, Op.SQRT, Op.EXP, Op.LOG, Op.FLOOR}
_ALLOWED = {"bool": _ON_BOOLS, "int32": _ON_INTEGERS, "float32": _ON_FLOATS, "float64": _ON_FLOATS}


class Ref(NamedTuple):
    """A node, and its place in the builder."""

    place: int
    node: Node


Operand: TypeAlias = Ref | float


class Builder:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self._places: dict[Node, int] = {}

    def input(self, op: Op, dtype: str, uniform: bool, detail: float = 0) -> Ref:
        return self._record(Node(op, dtype, uniform, (), detail))

    def apply(self, op: Op, *operands: Operand) -> Ref:
        if op is Op.WHERE:
            condition, *choices = operands
            if not isinstance(condition, Ref) or condition.node.dtype != "bool":
                raise NotImplementedError("the kernel has no where on a condition that is no bool")
            promoted = self._promoted(choices)
            return self._operation(op, promoted[0].node.dtype, condition, *promoted)
        promoted = self._promoted(operands)
        dtype = promoted[0].node.dtype
        if op not in _ALLOWED[dtype]:
            raise NotImplementedError(f"the kernel has no {op.value} of {dtype}")
        return self._operation(op, "bool" if op in COMPARISONS else dtype, *promoted)

    def cast(self, operand: Operand, dtype: str) -> Ref:
        if dtype not in ("int32", self.dtype):
            raise NotImplementedError(f"the kernel has no cast to {dtype}")
        return self._converted(operand, dtype)

    def view(self, operand: Operand, dtype: str) -> Ref:
        if dtype not in ("int32", "float32"):
            raise NotImplementedError(f"the kernel has no view as {dtype}")
        source = self._converted(operand, "float32" if dtype == "int32" else "int32")
        return self._operation(Op.VIEW, dtype, source)

    def row_mean(self, operand: Operand) -> Ref:
        term = self._converted(operand, self.dtype)
        return self._record(Node(Op.ROW_MEAN, self.dtype, True, (term.place,)))

    def recall(self, index: Operand) -> Ref:
        return self._operation(Op.RECALL, self.dtype, self._converted(index, "int32"))

    def program(self, results: Sequence[Operand], loads: Sequence[Ref], in_place: bool) -> Program:
        """Returns the needed nodes as a program, in which each result replaces one of `loads`."""
        new = [self._converted(r, load.node.dtype) for r, load in zip(results, loads, strict=True)]
        pairs = list(zip(new, loads, strict=True))
        if any(load.node.uniform and not result.node.uniform for result, load in pairs):
            raise ValueError("per-row state depends on single elements")
        nodes, needed = list(self._places), {result.place for result in new}
        for place in reversed(range(len(nodes))):
            if place in needed:
                needed.update(nodes[place].operands)
        places = {old: place for place, old in enumerate(sorted(needed))}
        kept = [
            nodes[old]._replace(operands=tuple(places[each] for each in nodes[old].operands))
            for old in places
        ]
        arrays = [Output(places[result.place], load.node.uniform) for result, load in pairs]
        return Program(tuple(kept), tuple(arrays), self.dtype, in_place)

    def _promoted(self, operands: Sequence[Operand]) -> list[Ref]:
        dtypes = {operand.node.dtype for operand in operands if isinstance(operand, Ref)}
        constants = [operand for operand in operands if not isinstance(operand, Ref)]
        if constants and not ("int32" in dtypes and all(c.is_integer() for c in constants)):
            dtypes.add("float64")
        dtype = next((each for each in (self.dtype, "float64", "int32") if each in dtypes), "bool")
        return [self._converted(operand, dtype) for operand in operands]

    def _converted(self, operand: Operand, dtype: str) -> Ref:
        if not isinstance(operand, Ref):
            if dtype == "int32" and operand.is_integer():
                return self.input(Op.CONSTANT, dtype, True, int(operand))
            operand = self.input(Op.CONSTANT, "float64", True, operand)
        return operand if operand.node.dtype == dtype else self._operation(Op.CAST, dtype, operand)

    def _operation(self, op: Op, dtype: str, *operands: Ref) -> Ref:
        uniform = all(operand.node.uniform for operand in operands)
        return self._record(Node(op, dtype, uniform, tuple(each.place for each in operands)))

    def _record(self, node: Node) -> Ref:
        return Ref(self._places.setdefault(node, len(self._places)), node)
