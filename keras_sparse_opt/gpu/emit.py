"""Renders a program as a Triton function that steps a tile of rows, and launches it."""

import functools
import hashlib
import linecache
from typing import Any, Literal, NamedTuple, TypeAlias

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

# The first two write: to rows that may repeat, and to rows that don't. See `Engine.read`.
Mode: TypeAlias = Literal["sorted", "listed", "look_up", "sum", "dot", "square"]

# The elements in a tile, unless one row has more, and in one warp. On an H100 no other size from
# 128 to 1,024 elements, on one to four warps, was faster.
_TILE = 256
_LONG = 100  # a program of more nodes needs twice the warps, or its registers spill
# Each operation is rounded by itself and denormal numbers are kept, as on the other paths.
# AMD's back end keeps them by itself, and refuses the option.
_EXACT = {"enable_fp_fusion": False}
_EXACT_ON_NVIDIA = {**_EXACT, "enable_reflect_ftz": False}


class Layout(NamedTuple):
    """The fixed facts of the memory that a program works on.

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


class Launcher:
    """One of the skeleton's kernels, on one device. Its tensors must be aligned to 16 bytes."""

    def __init__(self, function: Any, warps: int, *constants: Any) -> None:
        self.function, self.warps, self.constants = function, warps, constants
        self.compiled: Any = None

    @property
    def options(self) -> dict[str, Any]:
        is_compiled = isinstance(self.function, triton.JITFunction)  # and not interpreted
        target = triton.runtime.driver.active.get_current_target().backend if is_compiled else None
        return {"num_warps": self.warps, **(_EXACT_ON_NVIDIA if target == "cuda" else _EXACT)}

    def __call__(self, programs: int, *arguments: Any, across: int = 1) -> None:
        grid, arguments = (programs, across, 1), (*arguments, *self.constants)
        # Calling the compiled kernel spares the search for it. Triton's interpreter has none.
        self.compiled = self.compiled or self.function.warmup(*arguments, grid=grid, **self.options)
        (self.compiled or self.function)[grid](*arguments)


class Kernel:
    """All the launches of one program.

    Attributes:
        tile: The places that one program of `main` takes.
        span: What each task's places are padded to a multiple of.
        strips: How many programs share a row in `sum_chunks` and `join_chunks`.
        can_be_recorded: Its launches have passed their trial as a CUDA graph too.
    """

    can_be_recorded = False
    chunk: int = skeleton.CHUNK.value

    def __init__(self, program: Program, layout: Layout, mode: Mode, device: object) -> None:
        self.mode, self.width, self.device = mode, layout.width, device
        step, real = tile_step(program, layout), getattr(tl, program.dtype)
        columns = triton.next_power_of_2(layout.width)
        tile = max(1, min(_TILE // columns, 16 if mode == "sum" else _TILE))
        self.tile, self.span = tile, max(tile, self.chunk)
        warps = max(tile * columns // _TILE, 1) * (2 if len(program.nodes) > _LONG else 1)
        sizes = layout.width, columns, tile
        function, *constants = {
            "sorted": (skeleton.step_sorted, real, *sizes, False),
            "square": (skeleton.step_sorted, real, *sizes, True),
            "listed": (skeleton.step_listed, real, *sizes),
            "look_up": (skeleton.look_up, getattr(tl, layout.dtypes[0]), *sizes),
            "dot": (skeleton.dot, real, *sizes),
            "sum": (skeleton.pool, real, *sizes),
        }[mode]
        self.main = Launcher(function, min(warps, 16), step, *constants)
        strip = min(columns, 64)
        self.strips, warps = triton.cdiv(layout.width, strip), max(strip // 16, 1)
        self.make_keys = _shared(device, skeleton.make_keys, 1, self.span)
        self.sum_chunks = _shared(device, skeleton.sum_chunks, warps, real, layout.width, strip)
        self.join_chunks = _shared(device, skeleton.join_chunks, warps, real, layout.width, strip)


@functools.cache
def _shared(device: object, function: Any, warps: int, *constants: Any) -> Launcher:
    return Launcher(function, warps, *constants)
