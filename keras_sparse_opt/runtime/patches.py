"""The one way in which we change an object that isn't ours, and change it back.

A patch is made on an instance, so no other model sees it. The few on a module or a class, for
`take` and for sharded tables, pass on whatever we haven't marked.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from keras_sparse_opt.core import keras_internals

_OWNERS, _CALLBACK = "_keras_sparse_opt_owners", "_keras_sparse_opt_before_assign"


class Patches:
    """A set of patches that are undone together."""

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._shared: set[tuple[int, Any]] = set()

    def undo(self) -> None:
        self._shared.clear()
        self._undo.close()

    def on_undo(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Registers the undoing of a patch that the caller has made by itself."""
        self._undo.callback(function, *arguments)

    def set(self, target: object, name: str, value: Any) -> None:
        """Sets an attribute, past any `__setattr__`."""
        attributes = vars(target)
        if name in attributes:
            self._undo.callback(attributes.__setitem__, name, attributes[name])
        else:
            self._undo.callback(attributes.pop, name, None)
        attributes[name] = value

    def wrap(self, target: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Puts `wrapper(method, *args, **kwargs)` in the place of a method."""
        self.set(target, name, functools.partial(wrapper, getattr(target, name)))

    def extend(self, target: object, mixin: type) -> None:
        """Gives the object a class that has the mixin's members before its own."""
        self.share(target, mixin, lambda patches: patches._add_mixin(target, mixin))

    def share(self, target: object, key: Any, install: Callable[["Patches"], None]) -> None:
        """Installs a patch that several owners may want. It stays until the last has undone it."""
        if (id(target), key) in self._shared:
            return
        self._shared.add((id(target), key))
        known = vars(target).setdefault(_OWNERS, _Owners()).by_key
        if key not in known:
            known[key] = Patches(), set()
            install(known[key][0])
        known[key][1].add(id(self))
        self._undo.callback(_leave, target, key, id(self))

    def _add_mixin(self, target: object, mixin: type) -> None:
        plain, mixins = _split(type(target))
        _set_class(target, plain, (mixin, *mixins))
        self._undo.callback(_remove_mixin, target, mixin)


@functools.cache
def wrap_class(cls: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Puts `wrapper(method, self, *args, **kwargs)` in the place of a method, for good."""
    method = getattr(cls, name)
    setattr(cls, name, functools.wraps(method)(lambda *a, **k: wrapper(method, *a, **k)))


class _Owners:
    """Lists who wants each shared patch on an object. A copy of the object has none."""

    def __init__(self) -> None:
        self.by_key: dict[Any, tuple[Patches, set[int]]] = {}  # Keras would save a bare dict

    def __reduce__(self) -> Any:
        return _Owners, ()


def _leave(target: object, key: Any, owner: int) -> None:
    known = vars(target)[_OWNERS].by_key
    patches, owners = known[key]
    owners.remove(owner)
    if not owners:
        del known[key]
        if not known:
            del vars(target)[_OWNERS]
        patches.undo()


def plain_class(target: object) -> type:
    """The object's class without our mixins."""
    return _split(type(target))[0]


def _split(cls: type) -> tuple[type, tuple[type, ...]]:
    return (cls.__bases__[-1], cls.__bases__[:-1]) if "_is_extended" in vars(cls) else (cls, ())


def _remove_mixin(target: object, mixin: type) -> None:
    plain, mixins = _split(type(target))
    _set_class(target, plain, tuple(each for each in mixins if each is not mixin))


def _set_class(target: object, plain: type, mixins: tuple[type, ...]) -> None:
    object.__setattr__(target, "__class__", _extended(plain, mixins) if mixins else plain)


@functools.cache
def _extended(plain: type, mixins: tuple[type, ...]) -> type:
    members = {"_is_extended": True, "__module__": __name__}
    metaclass: Any = type(plain)
    return metaclass(plain.__name__, (*mixins, plain), members)


class CopiedPlain:
    """A mixin for a `keras.Variable`, whose copies and pickles are of the plain class."""

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        state = {name: v for name, v in vars(self).items() if not name.startswith("_keras_sparse")}
        return object.__new__, (plain_class(self),), state


def before_assign(patches: Patches, variable: Any, callback: Callable[[Any], Any]) -> None:
    """Calls back with each value that a user assigns. A result other than `None` replaces it."""
    patches.set(variable, _CALLBACK, callback)
    patches.extend(variable, _Announcing)


class _Announcing(CopiedPlain):
    def assign(self: Any, value: Any) -> Any:
        if keras_internals.stateless_scope() is None:
            new = vars(self)[_CALLBACK](value)
            value = value if new is None else new
        return super().assign(value)  # type: ignore[misc]
