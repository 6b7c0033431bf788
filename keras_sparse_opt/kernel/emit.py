"""Compiles a traced formula into a C function that steps one row in place."""

import functools
import platform
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from keras_sparse_opt.kernel import skeleton
from keras_sparse_opt.kernel.lanes import DOUBLE, INT32, INT64, Lanes, Value, kind_of, shaped
from keras_sparse_opt.kernel.trace import Program

_SIGNATURE = numba.void(numba.int64, numba.int64, numba.int64)


@functools.cache  # unbounded, since compiled programs hold on to the function's address
def row_step(program: Program, dtypes: tuple[str, ...]) -> Any:
    """Returns a `numba.cfunc` of (the task's address, the row, the summed gradient's address)."""
    if "float16" in dtypes and not _converts_float16():
        raise NotImplementedError("this processor has no float16 conversion")

    @intrinsic
    def body(typing: Any, task_address: Any, row: Any, gradient: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
            _RowStep(builder, program, dtypes, *args).emit()
            return context.get_dummy_value()

        return _SIGNATURE, generate

    return numba.cfunc(_SIGNATURE)(lambda address, row, gradient: body(address, row, gradient))


def _converts_float16() -> bool:
    """Without the instructions, LLVM calls a library function that the process may not have."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        return True
    is_host = numba.config.CPU_NAME is None and numba.config.CPU_FEATURES is None
    return is_host and numba.config.ENABLE_AVX and binding.get_host_cpu_features().get("f16c")


class _RowStep:
    def __init__(
        self,
        builder: ir.IRBuilder,
        program: Program,
        dtypes: tuple[str, ...],
        task_address: Value,
        row: Value,
        gradient: Value,
    ) -> None:
        self.builder, self.program, self.dtypes = builder, program, dtypes
        self.row, self.gradient = row, gradient
        self.lanes = Lanes(builder, program.dtype)
        self.task = builder.inttoptr(task_address, INT64.as_pointer())
        self.width = self.field(skeleton.WIDTH)
        self.addresses = [
            builder.add(self.field(column), builder.mul(row, self.field(column + 1)))
            for column in range(skeleton.FIRST_ARRAY, skeleton.FIRST_ARRAY + 2 * len(dtypes), 2)
        ]
        self.uniform: dict[int, Value] = {}  # the nodes that are the same along the row

    def field(self, column: int) -> Value:
        return self.builder.load(self.builder.gep(self.task, [INT64(column)]))

    def emit(self) -> None:
        program = self.program
        for index in range(len(program.nodes)):
            if (value := self.uniform_value(index)) is not None:
                self.uniform[index] = value

        def store(per_row: bool, column: Value, count: int) -> None:
            chosen = [i for i, flag in enumerate(program.per_row) if flag == per_row]
            known = dict(self.uniform)
            values = [self.value(program.results[i], column, count, known) for i in chosen]
            for i, value in zip(chosen, values, strict=True):
                self.lanes.store(value, self.addresses[i], column, self.dtypes[i], count)

        skeleton.along_row(self.builder, self.width, functools.partial(store, False))
        store(True, INT64(0), 0)

    def uniform_value(self, index: int) -> Value | None:
        builder = self.builder
        operation, operands, detail = self.program.nodes[index]
        if operation == "constant":
            return DOUBLE(detail)
        if operation == "scalar":
            scalars = builder.inttoptr(self.field(skeleton.SCALARS), DOUBLE.as_pointer())
            return builder.load(builder.gep(scalars, [INT64(detail)]))
        if operation in ("salt", "row"):
            return builder.trunc(
                self.row if operation == "row" else self.field(skeleton.SALT), INT32
            )
        if operation == "value" and self.program.per_row[detail]:
            return self.lanes.load(self.addresses[detail], INT64(0), self.dtypes[detail], 0)
        if operation == "mean":
            return self.mean(operands[0])
        if operands and all(operand in self.uniform for operand in operands):
            return self.computed(index, [self.uniform[operand] for operand in operands])
        return None

    def value(self, index: int, column: Value, count: int, known: dict[int, Value]) -> Value:
        if index in known:
            return known[index]
        if not count:
            raise ValueError("per-row state depends on single elements")
        operation, operands, detail = self.program.nodes[index]
        if operation == "value":
            value = self.lanes.load(self.addresses[detail], column, self.dtypes[detail], count)
        elif operation == "gradient":
            value = self.lanes.load(self.gradient, column, self.program.dtype, count)
        elif operation == "column":
            first = self.lanes.spread(self.builder.trunc(column, INT32), count)
            value = self.builder.add(first, shaped(INT32, count)(list(range(count))))
        else:
            value = self.computed(index, [self.value(i, column, count, known) for i in operands])
        known[index] = value
        return value

    def computed(self, index: int, values: list[Value]) -> Value:
        nodes = self.program.nodes
        operation, operands, detail = nodes[index]
        constants = [
            nodes[i].detail if nodes[i].operation == "constant" else None for i in operands
        ]
        if any(kind_of(value) == INT32 for value in values):  # a whole constant stays an integer
            values = [
                INT32(int(constant)) if constant is not None and constant.is_integer() else value
                for constant, value in zip(constants, values, strict=True)
            ]
        return self.lanes.apply(operation, values, detail)

    def mean(self, index: int) -> Value:
        builder, lanes = self.builder, self.lanes
        totals = {
            count: cgutils.alloca_once_value(builder, lanes.spread(lanes.real(0), count))
            for count in (skeleton.LANES, 1)
        }

        def add(column: Value, count: int) -> None:
            term = lanes.convert(self.value(index, column, count, dict(self.uniform)), lanes.real)
            total = builder.fadd(builder.load(totals[count]), lanes.spread(term, count))
            builder.store(total, totals[count])

        skeleton.along_row(self.builder, self.width, add)
        terms = [
            builder.extract_element(builder.load(total), INT32(lane))
            for count, total in totals.items()
            for lane in range(count)
        ]
        while len(terms) > 1:  # in pairs, to keep the chain of additions short
            terms = [*terms[2:], builder.fadd(*terms[:2])]
        return builder.fdiv(terms[0], lanes.convert(self.width, lanes.real))
