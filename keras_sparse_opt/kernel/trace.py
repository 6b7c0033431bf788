"""Records a formula as a list of scalar operations, by running it on symbols.

Handing the Python function to numba instead would promote float32 to float64 at every literal,
and would rule out helper functions, keyword arguments and optional state.
"""

import functools
import numbers
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_sparse_opt.formula import Formula, evaluate


class Node(NamedTuple):
    """An operation on earlier nodes. `detail` is a constant's value, a dtype or an index."""

    operation: str
    operands: tuple[int, ...] = ()
    detail: Any = None


class Program(NamedTuple):
    """A traced formula. `results` are the nodes of the new weight and state."""

    nodes: tuple[Node, ...]
    results: tuple[int, ...]
    per_row: tuple[bool, ...]
    dtype: str


class _Tape:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.nodes: dict[Node, int] = {}

    def record(self, operation: str, *operands: Any, detail: Any = None) -> "_Symbol":
        node = Node(operation, tuple(self.index(operand) for operand in operands), detail)
        return _Symbol(self, self.nodes.setdefault(node, len(self.nodes)))

    def index(self, value: Any) -> int:
        if isinstance(value, _Symbol):
            return value.index
        if not isinstance(value, numbers.Real):
            raise TypeError(f"expected a number, received {type(value).__name__}")
        return self.record("constant", detail=float(value)).index


def _operator(name: str, reflected: bool = False) -> Any:
    def method(self: "_Symbol", other: Any) -> "_Symbol":
        return self.tape.record(name, *((other, self) if reflected else (self, other)))

    return method


class _Symbol:
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us

    def __init__(self, tape: _Tape, index: int) -> None:
        self.tape, self.index, self.dtype = tape, index, tape.dtype

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __rpow__ = _operator("power", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")

    def __pow__(self, other: Any) -> "_Symbol":
        return self.tape.record("power", self, other)

    def __neg__(self) -> "_Symbol":
        return self * -1

    def __abs__(self) -> "_Symbol":
        return self.tape.record("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("the rule branches on a number; use keras.ops.where")


class _Operations:
    """Stands in for `keras.ops` while a formula is traced."""

    _DIRECT = (
        "add subtract multiply divide power abs sqrt exp log floor sign maximum minimum where "
        "less less_equal greater greater_equal equal not_equal right_shift"
    )

    def __init__(self, tape: _Tape) -> None:
        record = tape.record
        self.known: dict[str, Callable[..., Any]] = {
            **{name: functools.partial(record, name) for name in self._DIRECT.split()},
            "absolute": lambda x: record("abs", x),
            "negative": lambda x: -x,
            "square": lambda x: x * x,
            "reciprocal": lambda x: 1 / x,
            "rsqrt": lambda x: 1 / record("sqrt", x),
            "clip": lambda x, x_min, x_max: record("minimum", record("maximum", x, x_min), x_max),
            "logical_and": lambda x1, x2: x1 & x2,
            "logical_or": lambda x1, x2: x1 | x2,
            "zeros_like": lambda x: 0.0,
            "ones_like": lambda x: 1.0,
            "cast": lambda x, dtype: record("cast", x, detail=dtype),
            "view": lambda x, dtype: record("view", x, detail=dtype),
        }

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in self.known:
            raise NotImplementedError(f"the kernel has no keras.ops.{name}")
        return self.known[name]


class _Rebinder:
    """Copies functions, with `keras.ops` replaced in their globals and closures."""

    def __init__(self, operations: _Operations) -> None:
        self.replaced: dict[int, Any] = {
            id(keras.ops): operations,
            id(keras): types.SimpleNamespace(ops=operations),
            **{id(getattr(keras.ops, name)): op for name, op in operations.known.items()},
        }

    def __call__(self, value: Any) -> Any:
        if id(value) in self.replaced:
            return self.replaced[id(value)]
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


def trace(formula: Formula) -> Program:
    tape = _Tape(formula.dtype)
    record, rebind, rule = tape.record, _Rebinder(_Operations(tape)), formula.rule

    def row_mean(gradient: _Symbol) -> _Symbol:
        term = rebind(rule.row_mean)(gradient)
        return record("mean", term) if formula.row_wise else term

    scalars = {name: record("scalar", detail=i) for i, name in enumerate(formula.scalar_names)}
    if "count" in scalars:
        scalars["count"] = record("cast", scalars["count"], detail="int32")
    results = rebind(evaluate)(
        formula,
        rebind(rule.update),
        row_mean if rule.row_mean else None,
        [record("value", detail=i) for i in range(len(formula.per_row))],
        record("gradient"),
        scalars,
        lambda: (record("salt"), record("row"), record("column")),
    )
    indices = tuple(tape.index(result) for result in results)
    return Program(tuple(tape.nodes), indices, formula.per_row, formula.dtype)
