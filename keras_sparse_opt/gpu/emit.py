"""Renders a program as a Triton function that steps a tile of rows in place."""

import functools
import hashlib
import linecache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from keras_sparse_opt.gpu import lanes, skeleton
from keras_sparse_opt.program.nodes import COMPARISONS, Node, Op, Program

_INFIX = {
    **COMPARISONS,
    Op.ADD: "+",
    Op.SUBTRACT: "-",
    Op.MULTIPLY: "*",
    Op.AND: "&",
    Op.OR: "|",
    Op.XOR: "^",
    Op.RIGHT_SHIFT: ">>",
}
_TRITONS_OWN = (Op.WHERE, Op.ABS, Op.FLOOR)


class Layout(NamedTuple):
    """What is fixed of the memory that a program works on.

    Attributes:
        dtypes: How each array is stored.
        scalars: The dtype of each scalar that is on the device, and `None` for a Python number.
    """

    dtypes: tuple[str, ...]
    width: int
    scalars: tuple[str | None, ...]


@functools.cache
def tile_step(program: Program, layout: Layout) -> Any:
    """A function of (the task, the rows, the columns, which rows are real, their gradients).

    A program that only reads returns the rows instead.
    """
    body = "".join(f"    {line}\n" for line in _lines(program, layout))
    name = f"step_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source, file = f"def {name}(task, row, column, is_row, gradient):\n{body}", f"<{name}>"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)  # Triton reads it
    scope = {"tl": tl, "lanes": lanes, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])


def _lines(program: Program, layout: Layout) -> list[str]:
    lines = [f"offsets, mask = row * {layout.width} + column, is_row & (column < {layout.width})"]
    lines += [f"v{index} = {_value(node, layout)}" for index, node in enumerate(program.nodes)]
    if not program.in_place:
        return [*lines, f"return v{program.arrays[0].node}"]
    # Several warps may read a row's own state, and one of them writes it.
    lines.append("tl.debug_barrier()")
    for index, (node, per_row) in enumerate(program.arrays):
        offsets, mask = ("row", "is_row") if per_row else ("offsets", "mask")
        stored = _type(layout.dtypes[index])
        lines.append(f"lanes.store({_array(index)}, {offsets}, v{node}, {mask}, {stored})")
    return lines


def _value(node: Node, layout: Layout) -> str:
    operands, kind = [f"v{index}" for index in node.operands], _type(node.dtype)
    match node.op:
        case Op.CONSTANT:
            number = node.detail if node.dtype == "int32" else f"float('{node.detail!r}')"
            return f"tl.full((), {number}, {kind})"
        case Op.SCALAR:
            field = _array(len(layout.dtypes) + int(node.detail))
            if (dtype := layout.scalars[int(node.detail)]) is None:
                return f"tl.load({field}).to({kind}, bitcast=True)"
            return f"tl.load(lanes.pointer({field}, {_type(dtype)})).to({kind})"
        case Op.LOAD:
            index, where = int(node.detail), "row, is_row" if node.uniform else "offsets, mask"
            return f"lanes.load({_array(index)}, {where}, {_type(layout.dtypes[index])}).to({kind})"
        case Op.GRADIENT:
            return "gradient"
        case Op.SALT:
            return f"tl.load(task + {skeleton.SALT.value}).to({kind})"
        case Op.ROW | Op.COLUMN:
            return f"{node.op.value}.to({kind})"
        case Op.RECALL:
            history = f"lanes.pointer(task + {skeleton.HISTORY.value}, {kind})"
            return f"tl.load({history} + {operands[0]}, is_row, 0)"
        case Op.CAST:
            return f"{operands[0]}.to({kind})"
        case Op.VIEW:
            return f"{operands[0]}.to({kind}, bitcast=True)"
        case Op.ROW_MEAN:
            total = f"tl.sum(tl.where(mask, {operands[0]}, 0.0), 1)[:, None]"
            return f"lanes.divide({total}, tl.full((), {layout.width}, {kind}))"
    if node.op in _INFIX:
        return f" {_INFIX[node.op]} ".join(operands)
    return f"{'tl' if node.op in _TRITONS_OWN else 'lanes'}.{node.op.value}({', '.join(operands)})"


def _array(index: int) -> str:
    return f"task + {skeleton.FIRST_ARRAY.value + index}"


def _type(dtype: str) -> str:
    return "tl.int1" if dtype == "bool" else f"tl.{dtype}"
