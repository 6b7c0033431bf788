"""Turns a formula into a program, by running it on symbols.

Handing the Python function to a compiler instead would promote float32 to float64 at every literal,
and would rule out helper functions, keyword arguments and optional state.
"""

import functools
import numbers
import types
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_sparse_opt.program.builder import Builder, Operand, Ref
from keras_sparse_opt.program.nodes import Op, Program
from keras_sparse_opt.rules.formula import COUNT, NOW, AnyFormula, Context, CurrentWeight

# The `keras.ops` that are one operation of the same name.
_DIRECT = (
    "add subtract multiply divide power abs sqrt exp log floor sign maximum minimum where "
    "less less_equal greater greater_equal equal not_equal right_shift"
)


class _Namespace:
    """Stands in for a module. Each attribute is worked out when it is asked for."""

    def __init__(self, find: Callable[[str], Any]) -> None:
        self.__find = find

    def __getattr__(self, name: str) -> Any:
        return self.__find(name)


class Rebinder:
    """Replaces `keras.ops` wherever a function may reach it: in globals, closures and modules.

    It works on copies, so other threads may go on running the rule itself on tensors.
    """

    def __init__(self, operations: Mapping[str, Callable[..., Any]]) -> None:
        def find(name: str) -> Callable[..., Any]:
            if name not in operations:
                raise NotImplementedError(f"the kernel has no keras.ops.{name}")
            return operations[name]

        self.replaced: dict[int, Any] = {
            id(keras.ops): _Namespace(find),
            **{id(getattr(keras.ops, name)): op for name, op in operations.items()},
        }

    def __call__(self, value: Any) -> Any:
        if id(value) in self.replaced:
            return self.replaced[id(value)]
        if isinstance(value, types.ModuleType):
            return _Namespace(lambda name: self(getattr(value, name)))
        if isinstance(value, functools.partial):
            return functools.partial(self(value.func), *value.args, **value.keywords)
        if not isinstance(value, types.FunctionType):
            return value
        if (value.__module__ or "").startswith("keras."):
            raise NotImplementedError(f"the kernel has no {value.__name__}")
        scope = dict(value.__globals__)
        cells = tuple(types.CellType() for _ in value.__closure__ or ())
        copy = types.FunctionType(value.__code__, scope, None, value.__defaults__, cells)
        copy.__kwdefaults__ = value.__kwdefaults__
        self.replaced[id(value)] = copy
        for name in _names(value.__code__) & scope.keys():
            scope[name] = self(scope[name])
        for cell, original in zip(cells, value.__closure__ or (), strict=True):
            cell.cell_contents = self(original.cell_contents)
        return copy


def _names(code: types.CodeType) -> set[str]:
    inner = [_names(c) for c in code.co_consts if isinstance(c, types.CodeType)]
    return set(code.co_names).union(*inner)


def _operand(value: Any) -> Operand:
    if isinstance(value, _Symbol):
        return value.ref
    if not isinstance(value, numbers.Real):
        raise TypeError(f"expected a number, received {type(value).__name__}")
    return float(value)


def _apply(builder: Builder, op: Op, *values: Any) -> "_Symbol":
    return _Symbol(builder, builder.apply(op, *map(_operand, values)))


def _operator(op: Op, reflected: bool = False) -> Any:
    def method(self: "_Symbol", other: Any) -> "_Symbol":
        return _apply(self.builder, op, *((other, self) if reflected else (self, other)))

    return method


class _Symbol:
    """The stand-in for a tensor that a rule gets while it is traced."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us

    def __init__(self, builder: Builder, ref: Ref) -> None:
        self.builder, self.ref, self.dtype = builder, ref, builder.dtype

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, True)
    __sub__, __rsub__ = _operator(Op.SUBTRACT), _operator(Op.SUBTRACT, True)
    __mul__, __rmul__ = _operator(Op.MULTIPLY), _operator(Op.MULTIPLY, True)
    __truediv__, __rtruediv__ = _operator(Op.DIVIDE), _operator(Op.DIVIDE, True)
    __pow__, __rpow__ = _operator(Op.POWER), _operator(Op.POWER, True)
    __lt__, __le__ = _operator(Op.LESS), _operator(Op.LESS_EQUAL)
    __gt__, __ge__ = _operator(Op.GREATER), _operator(Op.GREATER_EQUAL)
    __eq__, __ne__ = _operator(Op.EQUAL), _operator(Op.NOT_EQUAL)
    __and__, __or__, __xor__ = _operator(Op.AND), _operator(Op.OR), _operator(Op.XOR)

    def __neg__(self) -> "_Symbol":
        return self * -1

    def __abs__(self) -> "_Symbol":
        return _apply(self.builder, Op.ABS, self)

    def __bool__(self) -> bool:
        raise TypeError("the rule branches on a number; use keras.ops.where")


def _operations(builder: Builder) -> dict[str, Callable[..., Any]]:
    """The `keras.ops` that a program can hold, on symbols."""
    direct = {name: functools.partial(_apply, builder, Op(name)) for name in _DIRECT.split()}
    return {
        **direct,
        "absolute": direct["abs"],
        "negative": lambda x: -x,
        "square": lambda x: x * x,
        "reciprocal": lambda x: 1 / x,
        "rsqrt": lambda x: 1 / direct["sqrt"](x),
        "clip": lambda x, x_min, x_max: direct["minimum"](direct["maximum"](x, x_min), x_max),
        "logical_and": lambda x1, x2: x1 & x2,
        "logical_or": lambda x1, x2: x1 | x2,
        "zeros_like": lambda x: 0.0,
        "ones_like": lambda x: 1.0,
        "cast": lambda x, dtype: _Symbol(builder, builder.cast(_operand(x), dtype)),
        "view": lambda x, dtype: _Symbol(builder, builder.view(_operand(x), dtype)),
    }


def trace(formula: AnyFormula) -> Program:
    """Raises if the rule does anything that a program can't hold."""
    builder = Builder(formula.dtype)
    rebind, symbol = Rebinder(_operations(builder)), functools.partial(_Symbol, builder)

    def row_mean(term: _Symbol) -> _Symbol:
        return symbol(builder.row_mean(_operand(term)))

    def scalar(index: int, name: str) -> _Symbol:
        value = builder.input(Op.SCALAR, "float64", True, index)
        return symbol(builder.cast(value, "int32") if name in (COUNT, NOW) else value)

    def recall(index: _Symbol) -> list[_Symbol]:
        count = len(formula.deferred.start) if formula.deferred else 0
        return [symbol(builder.recall(_operand(index * count + i))) for i in range(count)]

    def place() -> list[_Symbol]:
        kinds = (Op.SALT, Op.ROW, Op.COLUMN)
        return [symbol(builder.input(op, "int32", op is not Op.COLUMN)) for op in kinds]

    loads = [
        builder.input(Op.LOAD, array.dtype, array.per_row, index)
        for index, array in enumerate(formula.arrays)
    ]
    results = rebind(type(formula).evaluate)(
        formula,
        Context(rebind, row_mean, place, recall),
        [symbol(load) for load in loads],
        symbol(builder.input(Op.GRADIENT, formula.dtype, False)),
        {name: scalar(index, name) for index, name in enumerate(formula.scalar_names)},
    )
    operands = [_operand(result) for result in results]
    return builder.program(operands, loads[: len(results)], not isinstance(formula, CurrentWeight))
