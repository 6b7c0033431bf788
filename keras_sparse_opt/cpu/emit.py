"""Renders a program as a C function that steps one row in place."""

import functools
import platform
from typing import Any

import numba
from llvmlite import binding, ir

from keras_sparse_opt.core.tensors import ITEM_BYTES
from keras_sparse_opt.cpu import skeleton
from keras_sparse_opt.cpu.lanes import INT32, INT64, TYPES, Lanes, Value, shaped
from keras_sparse_opt.program.nodes import Node, Op, Program

_SIGNATURE = numba.void(*[numba.int64] * 5)
_WIDEST = 16  # lanes: a cache line of float32


@functools.cache  # unbounded, since compiled programs hold on to the function's address
def row_step(
    program: Program, dtypes: tuple[str, ...], result: str | None = None, width: int | None = None
) -> Any:
    """Returns a `numba.cfunc` of the task's address, the row and the summed gradient's address.

    It also takes a later row and a later gradient's address, and prefetches both. A program that
    only reads has no gradient, and writes its row to that address, as `result`.

    Args:
        width: That of all rows that it will get, if its loops are to be unrolled.
    """
    if "float16" in dtypes and not _converts_float16():
        raise NotImplementedError("this processor has no float16 conversion")

    @skeleton.on_words
    def body(
        builder: Any, task: Any, row: Any, gradient: Any, later: Any, its_gradient: Any
    ) -> None:
        step = _RowStep(builder, program, dtypes, width, task, row, gradient)
        step.emit(result, step.ahead(later, its_gradient))

    return numba.cfunc(_SIGNATURE)(lambda a, b, c, d, e: body(a, b, c, d, e))


def _converts_float16() -> bool:
    """Without the instructions, LLVM calls a library function that the process may not have."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        return True
    is_host = numba.config.CPU_NAME is None and numba.config.CPU_FEATURES is None
    return is_host and numba.config.ENABLE_AVX and binding.get_host_cpu_features().get("f16c")


def _needed(sizes: tuple[int, ...], width: int) -> tuple[int, ...]:
    """Returns those sizes of vector, from the widest down, that find some columns left."""
    left = [width, *(width % size for size in sizes)]
    return tuple(size for size, columns in zip(sizes, left, strict=False) if columns >= size)


class _RowStep:
    def __init__(
        self,
        builder: ir.IRBuilder,
        program: Program,
        dtypes: tuple[str, ...],
        width: int | None,
        task_address: Value,
        row: Value,
        gradient: Value,
    ) -> None:
        self.builder, self.program, self.dtypes = builder, program, dtypes
        self.row, self.gradient = row, gradient
        self.lanes = Lanes(builder)
        self.task = builder.inttoptr(task_address, INT64.as_pointer())
        self.width = INT64(width) if width else self.field(skeleton.WIDTH)
        # A width that is known needs only some of the loops, and so can afford a wider one.
        lanes = _WIDEST, skeleton.LANES, 1
        self.sizes = lanes[1:] if width is None else _needed(lanes, width)
        self.addresses = self.addresses_of(row)
        self.uniform: dict[int, Value] = {}  # the nodes that are the same along the row

    def field(self, column: int) -> Value:
        return self.builder.load(self.builder.gep(self.task, [INT64(column)]))

    def addresses_of(self, row: Value) -> list[Value]:
        first, builder = skeleton.FIRST_ARRAY, self.builder
        return [
            builder.add(self.field(column), builder.mul(row, self.field(column + 1)))
            for column in range(first, first + 2 * len(self.dtypes), 2)
        ]

    def ahead(self, row: Value, gradient: Value) -> list[tuple[Value, int]]:
        """Prefetches the ends of a later row. Returns its vectors' addresses and bytes an item."""
        builder, program = self.builder, self.program
        per_row = {n.detail for n in program.nodes if n.op is Op.LOAD and n.uniform}
        vectors = [(gradient, ITEM_BYTES[n.dtype]) for n in program.nodes if n.op is Op.GRADIENT]
        for place, address in enumerate(self.addresses_of(row)):
            if place in per_row:
                skeleton.emit_prefetch(builder, address)
            else:
                vectors.append((address, ITEM_BYTES[self.dtypes[place]]))
        self.prefetch(vectors, builder.sub(self.width, INT64(1)), 1)
        return vectors

    def prefetch(self, vectors: list[tuple[Value, int]], column: Value, count: int) -> None:
        builder = self.builder
        for address, item in vectors:
            start = builder.add(address, builder.mul(column, INT64(item)))
            for offset in range(0, count * item, skeleton.LINE):
                skeleton.emit_prefetch(builder, builder.add(start, INT64(offset)))

    def emit(self, result: str | None, later: list[tuple[Value, int]]) -> None:
        """The later row is prefetched column by column, so that the maths hides the waits."""
        program = self.program
        for index, node in enumerate(program.nodes):
            if node.uniform:
                self.value(index, INT64(0), 0, self.uniform)

        def store(per_row: bool, column: Value, count: int) -> None:
            self.prefetch(later, column, count)
            chosen = [i for i, array in enumerate(program.arrays) if array.per_row == per_row]
            known = dict(self.uniform)
            values = [self.value(program.arrays[i].node, column, count, known) for i in chosen]
            for i, value in zip(chosen, values, strict=True):
                address = self.addresses[i] if program.in_place else self.gradient
                self.lanes.store(value, address, column, result or self.dtypes[i], count)

        skeleton.along_row(self.builder, self.width, functools.partial(store, False), self.sizes)
        store(True, INT64(0), 0)

    def value(self, index: int, column: Value, count: int, known: dict[int, Value]) -> Value:
        """A node for `count` columns from `column` on, or as a plain scalar if it is uniform."""
        if index not in known:
            node = self.program.nodes[index]
            if node.op is Op.ROW_MEAN:
                known[index] = self.mean(node.operands[0])
            elif node.op is Op.RECALL:
                place = self.value(node.operands[0], column, count, known)
                known[index] = self.lanes.load(self.field(skeleton.HISTORY), place, node.dtype, 0)
            elif node.operands:
                operands = [self.value(each, column, count, known) for each in node.operands]
                known[index] = self.lanes.apply(node.op, operands, node.dtype)
            else:
                known[index] = self.input(node, column, count)
        return known[index]

    def input(self, node: Node, column: Value, count: int) -> Value:
        builder, lanes = self.builder, self.lanes
        match node.op:
            case Op.CONSTANT:
                return TYPES[node.dtype](node.detail)
            case Op.SCALAR:
                return lanes.load(self.field(skeleton.SCALARS), INT64(node.detail), "float64", 0)
            case Op.LOAD:
                array = int(node.detail)
                stored = lanes.load(self.addresses[array], column, self.dtypes[array], count)
                return lanes.convert(stored, TYPES[node.dtype])
            case Op.GRADIENT:
                return lanes.load(self.gradient, column, node.dtype, count)
            case Op.SALT:
                return builder.trunc(self.field(skeleton.SALT), INT32)
            case Op.ROW:
                return builder.trunc(self.row, INT32)
            case Op.COLUMN:
                first = lanes.spread(builder.trunc(column, INT32), count)
                return builder.add(first, shaped(INT32, count)(list(range(count))))
        raise NotImplementedError(f"the CPU kernel has no {node.op}")

    def mean(self, index: int) -> Value:
        builder, lanes, real = self.builder, self.lanes, TYPES[self.program.dtype]
        totals = skeleton.lane_totals(builder, real)

        def add(column: Value, count: int) -> None:
            term = self.value(index, column, count, dict(self.uniform))
            total = builder.fadd(builder.load(totals[count]), lanes.spread(term, count))
            builder.store(total, totals[count])

        skeleton.along_row(self.builder, self.width, add)
        return builder.fdiv(skeleton.summed(builder, totals), lanes.convert(self.width, real))
