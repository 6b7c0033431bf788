"""Copies a rule's functions so that they call a stand-in for `keras.ops`.

The rule itself stays as it is, so other threads may go on running it on tensors.
"""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import keras


class _Namespace:
    """Stands in for a module. Each attribute is worked out when it is asked for."""

    def __init__(self, find: Callable[[str], Any]) -> None:
        self.__find = find

    def __getattr__(self, name: str) -> Any:
        return self.__find(name)


class Rebinder:
    """Replaces `keras.ops` wherever a function may reach it: in globals, closures and modules."""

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
