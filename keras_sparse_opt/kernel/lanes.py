"""Arithmetic on SIMD lanes in LLVM IR, with the meaning that `keras.ops` gives each operation.

A value is a vector, or a plain scalar where it is the same along the row. Hyperparameters and
constants are doubles until they meet a weight, just as Python floats are on the other paths.
"""

from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

Value: TypeAlias = Any

BOOL, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (1, 16, 32, 64))
FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()
STORAGE = {
    "float16": ir.HalfType(),
    "bfloat16": INT16,
    "float32": FLOAT,
    "float64": DOUBLE,
    "int32": INT32,
    "int64": INT64,
}
_COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
_FLOAT_INSTRUCTIONS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_INT_INSTRUCTIONS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "and": "and_",
    "or": "or_",
    "xor": "xor",
    "right_shift": "ashr",
}
_INTRINSICS = {"abs": "fabs", "power": "pow", **{n: n for n in ("sqrt", "exp", "log", "floor")}}


def lanes_of(value: Value) -> int:
    """The number of lanes, or 0 for a plain scalar."""
    return getattr(value.type, "count", 0)


def kind_of(value: Value) -> Any:
    return getattr(value.type, "element", value.type)


def shaped(kind: Any, lanes: int) -> Any:
    return ir.VectorType(kind, lanes) if lanes else kind


class Lanes:
    def __init__(self, builder: ir.IRBuilder, dtype: str) -> None:
        self.builder, self.dtype, self.real = builder, dtype, STORAGE[dtype]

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
        """Reads stored values, as int32 or in the dtype of the arithmetic."""
        builder = self.builder
        value = builder.load(self._pointer(address, index, dtype, lanes), align=1)
        if dtype == "bfloat16":
            bits = builder.zext(value, shaped(INT32, lanes))
            value = builder.bitcast(builder.shl(bits, self.like(bits, 16)), shaped(FLOAT, lanes))
        return self.convert(value, INT32 if dtype.startswith("int") else self.real)

    def store(self, value: Value, address: Value, index: Value, dtype: str, lanes: int) -> None:
        builder = self.builder
        value = self.spread(value, lanes)
        if dtype == "bfloat16":  # round to nearest, ties to even
            value = self.convert(value, FLOAT)
            bits = builder.bitcast(value, shaped(INT32, lanes))
            odd = builder.and_(builder.lshr(bits, self.like(bits, 16)), self.like(bits, 1))
            bits = builder.add(bits, builder.add(odd, self.like(bits, 0x7FFF)))
            bits = builder.lshr(bits, self.like(bits, 16))
            is_nan = builder.fcmp_unordered("!=", value, value)
            value = builder.select(is_nan, self.like(bits, 0x7FC0), bits)
        value = self.convert(value, STORAGE[dtype])
        builder.store(value, self._pointer(address, index, dtype, lanes), align=1)

    def _pointer(self, address: Value, index: Value, dtype: str, lanes: int) -> Value:
        kind = STORAGE[dtype]
        pointer = self.builder.gep(self.builder.inttoptr(address, kind.as_pointer()), [index])
        return self.builder.bitcast(pointer, shaped(kind, lanes).as_pointer())

    def apply(self, operation: str, operands: list[Value], dtype: str | None) -> Value:
        builder = self.builder
        lanes = max(lanes_of(operand) for operand in operands)
        operands = [self.spread(operand, lanes) for operand in operands]
        if operation in ("cast", "view") and dtype in ("int32", self.dtype):
            if operation == "cast":
                return self.convert(operands[0], STORAGE[dtype])
            value = self.convert(operands[0], FLOAT if dtype == "int32" else INT32)
            return builder.bitcast(value, shaped(STORAGE[dtype], lanes))
        if operation == "where" and kind_of(operands[0]) == BOOL:
            return builder.select(operands[0], *self._unified(operands[1:]))
        operands = self._unified(operands)
        is_float = not isinstance(kind_of(operands[0]), ir.IntType)
        instructions = _FLOAT_INSTRUCTIONS if is_float else _INT_INSTRUCTIONS
        if kind_of(operands[0]) == BOOL and operation not in ("and", "or", "xor"):
            raise NotImplementedError(f"the kernel has no {operation} of booleans")
        if operation in instructions:
            return getattr(builder, instructions[operation])(*operands)
        if operation in _COMPARISONS:
            return self._compare(_COMPARISONS[operation], *operands)
        if operation in ("maximum", "minimum"):  # a NaN on either side comes through
            a, b = operands
            wins = self._compare(">" if operation == "maximum" else "<", a, b)
            return builder.select(builder.or_(wins, self._compare("!=", a, a)), a, b)
        if operation == "sign" and is_float:
            (x,) = operands
            low = builder.select(self._compare("<", x, self.like(x, 0)), self.like(x, -1), x)
            return builder.select(self._compare(">", x, self.like(x, 0)), self.like(x, 1), low)
        if operation in _INTRINSICS and is_float:
            vector = operands[0].type
            suffix = (f"v{lanes}" if lanes else "") + kind_of(operands[0]).intrinsic_name
            signature = ir.FunctionType(vector, [vector] * len(operands))
            name = f"llvm.{_INTRINSICS[operation]}.{suffix}"
            function = cgutils.get_or_insert_function(builder.module, signature, name)
            return builder.call(function, operands)
        raise NotImplementedError(f"the kernel has no {operation} for these dtypes")

    def _unified(self, operands: list[Value]) -> list[Value]:
        kinds = [kind_of(operand) for operand in operands]
        kind = next((k for k in (self.real, DOUBLE, INT32) if k in kinds), BOOL)
        return [self.convert(operand, kind) for operand in operands]

    def _compare(self, symbol: str, a: Value, b: Value) -> Value:
        if isinstance(kind_of(a), ir.IntType):
            return self.builder.icmp_signed(symbol, a, b)
        compare = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        return compare(symbol, a, b)
