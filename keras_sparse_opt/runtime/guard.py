"""Tells us before anyone else reads or writes a variable whose rows may lag behind."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.tensors import Tensor, Variable

_CALLBACK = "_keras_sparse_opt_callback"


class Guard:
    """A covered variable calls back first. To that end it gets a subclass of its own class.

    Attributes:
        is_eager: Python runs at every step, so it knows by itself whether rows may lag.
    """

    is_eager = True

    def cover(self, variables: Sequence[Variable], callback: Callable[[], None]) -> None:
        for variable in variables:
            variable.__dict__[_CALLBACK] = callback
            object.__setattr__(variable, "__class__", self.covered(type(variable)))

    def uncover(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            _uncover(variable)

    def covered(self, cls: type) -> type:
        return covered(cls)

    def cover_tensors(
        self, variables: Sequence[Variable], callback: Callable[[], None] | None
    ) -> None:
        """Covers the tensors inside the variables too, where it can. `None` uncovers them."""

    def serve(self, table: Variable, catch_up: Callable[[], None], in_step: bool) -> None:
        """Sees to it that `catch_up` has run by the time of the access that has called back."""
        catch_up()

    def catching_up(self) -> contextlib.AbstractContextManager[Any]:
        """The scope in which a whole table is caught up."""
        return keras_internals.outside_stateless_scope()

    def may_lag(self, table: Variable) -> bool:
        """Whether the update that is being run or traced may leave rows behind."""
        return keras_internals.stateless_scope() is None

    def forget_readers(self, tables: Sequence[Variable]) -> None:
        """Makes compiled code that reaches the tables' memory by itself trace again."""


def call_back(variable: Variable) -> None:
    """Does nothing for a variable that isn't covered, or whose value a stateless scope supplies."""
    scope, callback = keras_internals.stateless_scope(), vars(variable).get(_CALLBACK)
    if callback and (scope is None or scope.get_current_value(variable) is None):
        callback()


@functools.cache
def covered(cls: type) -> type:
    class Covered(cls):
        @property
        def value(self) -> Tensor:
            call_back(self)
            return super().value

        def assign(self, value: Any) -> Tensor:
            call_back(self)
            return super().assign(value)

        def __repr__(self) -> str:
            call_back(self)
            return super().__repr__()

        def __reduce_ex__(self, protocol: Any) -> Any:
            """A copy or a pickle is of the plain class."""
            call_back(self)
            state = {name: value for name, value in vars(self).items() if name != _CALLBACK}
            return object.__new__, (cls,), state

    Covered.__name__ = Covered.__qualname__ = cls.__name__
    return Covered


def _uncover(variable: Variable) -> None:
    del variable.__dict__[_CALLBACK]
    plain = next(cls for cls in type(variable).__mro__ if "keras_sparse_opt" not in cls.__module__)
    object.__setattr__(variable, "__class__", plain)
