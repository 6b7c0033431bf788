"""A program's operations on SIMD lanes, in LLVM IR.

A value is a vector, or a plain scalar where it is the same along the row.
"""

from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from keras_sparse_opt.program.nodes import COMPARISONS, Op

Value: TypeAlias = Any

BOOL, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (1, 16, 32, 64))
FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()
TYPES = {
    "bool": BOOL,
    "float16": ir.HalfType(),
    "bfloat16": INT16,
    "float32": FLOAT,
    "float64": DOUBLE,
    "int8": ir.IntType(8),
    "int32": INT32,
    "int64": INT64,
}
_FLOAT_INSTRUCTIONS = {Op.ADD: "fadd", Op.SUBTRACT: "fsub", Op.MULTIPLY: "fmul", Op.DIVIDE: "fdiv"}
_INT_INSTRUCTIONS = {
    Op.ADD: "add",
    Op.SUBTRACT: "sub",
    Op.MULTIPLY: "mul",
    Op.AND: "and_",
    Op.OR: "or_",
    Op.XOR: "xor",
    Op.RIGHT_SHIFT: "ashr",
}
_INTRINSICS = {
    Op.ABS: "fabs",
    Op.POWER: "pow",
    Op.SQRT: "sqrt",
    Op.EXP: "exp",
    Op.LOG: "log",
    Op.FLOOR: "floor",
}


def lanes_of(value: Value) -> int:
    """The number of lanes, or 0 for a plain scalar."""
    return getattr(value.type, "count", 0)


def kind_of(value: Value) -> Any:
    return getattr(value.type, "element", value.type)


def shaped(kind: Any, lanes: int) -> Any:
    return ir.VectorType(kind, lanes) if lanes else kind


class Lanes:
    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def like(self, value: Value, number: float) -> Value:
        return self.spread(kind_of(value)(number), lanes_of(value))

    def spread(self, value: Value, lanes: int) -> Value:
        if lanes_of(value) == lanes:
            return value
        vector = ir.VectorType(value.type, lanes)(ir.Undefined)
        vector = self.builder.insert_element(vector, value, INT32(0))
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(INT32, lanes)([0] * lanes))

    def convert(self, value: Value, kind: Any) -> Value:
        source, target = kind_of(value), shaped(kind, lanes_of(value))
        if source == kind:
            return value
        if isinstance(source, ir.IntType) and isinstance(kind, ir.IntType):
            widen = "zext" if source == BOOL else "sext"
            instruction = "trunc" if source.width > kind.width else widen
        elif isinstance(source, ir.IntType):
            instruction = "uitofp" if source == BOOL else "sitofp"
        elif isinstance(kind, ir.IntType):
            instruction = "fptosi"
        else:
            narrows = source == DOUBLE or isinstance(kind, ir.HalfType)
            instruction = "fptrunc" if narrows else "fpext"
        return getattr(self.builder, instruction)(value, target)

    def load(self, address: Value, index: Value, dtype: str, lanes: int) -> Value:
        """Reads stored values. LLVM has no bfloat16 here, so those come as float32."""
        builder = self.builder
        value = builder.load(self._pointer(address, index, dtype, lanes), align=1)
        if dtype == "bfloat16":
            bits = builder.zext(value, shaped(INT32, lanes))
            value = builder.bitcast(builder.shl(bits, self.like(bits, 16)), shaped(FLOAT, lanes))
        return value

    def store(self, value: Value, address: Value, index: Value, dtype: str, lanes: int) -> None:
        builder = self.builder
        value = self.spread(value, lanes)
        if dtype == "bfloat16":  # round to nearest, ties to even
            bits = builder.bitcast(value, shaped(INT32, lanes))
            odd = builder.and_(builder.lshr(bits, self.like(bits, 16)), self.like(bits, 1))
            bits = builder.add(bits, builder.add(odd, self.like(bits, 0x7FFF)))
            bits = builder.lshr(bits, self.like(bits, 16))
            is_nan = builder.fcmp_unordered("!=", value, value)
            value = builder.select(is_nan, self.like(bits, 0x7FC0), bits)
        value = self.convert(value, TYPES[dtype])
        builder.store(value, self._pointer(address, index, dtype, lanes), align=1)

    def _pointer(self, address: Value, index: Value, dtype: str, lanes: int) -> Value:
        kind = TYPES[dtype]
        pointer = self.builder.gep(self.builder.inttoptr(address, kind.as_pointer()), [index])
        return self.builder.bitcast(pointer, shaped(kind, lanes).as_pointer())

    def apply(self, op: Op, operands: list[Value], dtype: str) -> Value:
        builder = self.builder
        lanes = max(lanes_of(operand) for operand in operands)
        operands = [self.spread(operand, lanes) for operand in operands]
        first = operands[0]
        is_integer = isinstance(kind_of(first), ir.IntType)
        if instruction := (_INT_INSTRUCTIONS if is_integer else _FLOAT_INSTRUCTIONS).get(op):
            return getattr(builder, instruction)(*operands)
        if op in COMPARISONS:
            return self._compare(COMPARISONS[op], *operands)
        match op:
            case Op.CAST:
                return self.convert(first, TYPES[dtype])
            case Op.VIEW:
                return builder.bitcast(first, shaped(TYPES[dtype], lanes))
            case Op.WHERE:
                return builder.select(*operands)
            case Op.MAXIMUM | Op.MINIMUM:
                wins = self._compare(">" if op is Op.MAXIMUM else "<", *operands)
                is_nan = self._compare("!=", first, first)
                return builder.select(builder.or_(wins, is_nan), *operands)
            case Op.SIGN:
                zero = self.like(first, 0)
                low = builder.select(self._compare("<", first, zero), self.like(first, -1), first)
                return builder.select(self._compare(">", first, zero), self.like(first, 1), low)
        suffix = (f"v{lanes}" if lanes else "") + kind_of(first).intrinsic_name
        signature = ir.FunctionType(first.type, [first.type] * len(operands))
        name = f"llvm.{_INTRINSICS[op]}.{suffix}"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, signature, name), operands
        )

    def _compare(self, symbol: str, a: Value, b: Value) -> Value:
        if isinstance(kind_of(a), ir.IntType):
            return self.builder.icmp_signed(symbol, a, b)
        compare = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        return compare(symbol, a, b)
