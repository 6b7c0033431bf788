"""What the core asks of a backend, with answers in `keras.ops` that serve any of them."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.causes import Cause
from keras_sparse_opt.formula import Update
from keras_sparse_opt.gradients import Dense, Gradient
from keras_sparse_opt.row_access import RowAccess
from keras_sparse_opt.tensors import Tensor, Variable

if TYPE_CHECKING:
    from keras_sparse_opt.kernel.launch import Launch, Operands

Result = TypeVar("Result")

_PATHS = ("auto", "fused", "native", "portable", "dense")
_LOCK = threading.RLock()


def forced_path() -> str:
    path = os.environ.get("KERAS_SPARSE_OPT_PATH") or "auto"
    if path not in _PATHS:
        raise ValueError(
            f"KERAS_SPARSE_OPT_PATH must be unset or one of {_PATHS}. Received: {path!r}"
        )
    return path


@functools.cache
def current() -> "Backend":
    """The package `keras_sparse_opt_<backend>` if there is one, else the portable backend."""
    name = f"keras_sparse_opt_{keras.backend.backend()}"
    return importlib.import_module(name).Backend() if importlib.util.find_spec(name) else Backend()


@dataclasses.dataclass
class Findings:
    """What `Backend.watch` has learnt for one optimizer, and `Backend.capture` reports.

    Attributes:
        causes: For each variable that was watched, why its gradient will be dense, if it will.
        too_early: The latest loss came before the optimizer was built.
    """

    causes: dict[int, Cause | None] = dataclasses.field(default_factory=dict)
    too_early: bool = False


class Backend:
    """Captures rows and writes in place. It holds no optimizer maths."""

    row_access = RowAccess

    # The sizes, in elements, from which a table and any other variable are worth the CPU kernel.
    kernel_threshold: float = 2**17
    dense_kernel_threshold: float = math.inf

    def __init__(self) -> None:
        self.rows = self.row_access(self)
        self.portable_rows = self.rows if self.row_access is RowAccess else RowAccess(self)

    # Gradients

    def watch(
        self, loss: Tensor, variables: Sequence[Variable] | None, findings: Findings
    ) -> Tensor:
        """Sees the loss before the backward pass. `variables` is `None` before `build`."""
        return loss

    def capture(self, gradient: Any, variable: Variable, findings: Findings) -> Gradient:
        """Finds the rows in a gradient of the framework's own making."""
        return Dense(gradient)

    def capture_failure(self) -> Cause | None:
        """Tries capture on a plain look-up. A failure means that the framework has changed."""
        return None

    def tensor(self, value: Any, dtype: str | None = None) -> Tensor:
        if dtype and ops.is_tensor(value):
            return ops.cast(value, dtype)
        return ops.convert_to_tensor(value, dtype)

    def at_hand(self, tensor: Tensor) -> np.ndarray | None:
        """The tensor's value, unless it is being traced or the host would have to wait for it."""
        return ops.convert_to_numpy(tensor)

    # Variables

    def check_supported(self, variable: Variable) -> None:
        """Raises if the variable can't be trained here."""

    def beside(self, variable: Variable) -> contextlib.AbstractContextManager[Any]:
        """A scope in which to create a variable's state."""
        return contextlib.nullcontext()

    def layout(self, variable: Variable, rank: int) -> Any:
        """The layout for state that has the first `rank` axes of a variable."""
        return None

    def settle(self, variables: Sequence[Variable]) -> None:
        """Sees a table and its state once they have been built."""

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        """A scope whose assignments happen at once, even during tracing."""
        return contextlib.nullcontext()

    def read(self, variable: Variable) -> Tensor:
        return variable.value

    def write(self, variable: Variable, value: Tensor) -> None:
        variable.assign(value)

    def clear(self, variable: Variable) -> None:
        self.write(variable, ops.zeros(tuple(variable.shape), variable.dtype))

    def is_current(self, variable: Variable) -> bool:
        """False while the variable's value is held outside it, as JAX's training loops do."""
        return True

    def copy_cause(self, update: Update, is_fused: bool) -> Cause | None:
        """Why the framework copies the table in this update of its rows, if it does."""
        return None

    # Faster ways to run updates

    def kernel_obstacle(self, update: Update) -> str:
        """Why the CPU kernel can't run this update; empty if it can."""
        return "this backend has no bridge to the CPU kernel"

    def run_kernel(
        self, launch: "Launch", operands: "Operands", native: Callable[[], None]
    ) -> None:
        """Calls `launch` on the operands' memory. `native` makes the same updates without it."""
        raise NotImplementedError

    def run_own(self, updates: Sequence[Update], generic: Callable[[Update], None]) -> None:
        """Runs updates on the native path, by `generic` where the framework has nothing better."""
        for update in updates:
            generic(update)

    # Control

    def uncompiled(self, function: Callable[..., Result], *args: Any) -> Result:
        """Calls a function out of the reach of compilers that rewrite Python."""
        return function(*args)

    def is_tracing(self, variable: Variable) -> bool:
        """Whether uses of the variable are being compiled, along with any Python values."""
        return False

    def forget_traces(self, variables: Sequence[Variable]) -> None:
        """Makes the compiled steps that use the variables trace again at their next call."""

    def locked(self, function: Callable[[], None]) -> None:
        """Calls a function while no other locked update runs."""
        with _LOCK:
            function()

    def run_if(
        self, flag: Tensor, function: Callable[[], None], variables: Sequence[Variable]
    ) -> None:
        """Calls a function if `flag` is true. It may read and write `variables` alone."""
        if flag:
            function()

    # Replicas

    def exchange(
        self, gradients: Sequence[Gradient | None], variables: Sequence[Variable]
    ) -> Sequence[Gradient | None]:
        """Combines the replicas' gradients, so that each holds the same ones."""
        return gradients

    def on_replicas(self, function: Callable[[], None], variables: Sequence[Variable]) -> None:
        """Calls a function once for each copy of the variables."""
        function()

    def run_if_all(
        self, flag: Tensor, function: Callable[[], None], variables: Sequence[Variable]
    ) -> Tensor:
        """`run_if` on a flag that must hold on every replica. Returns whether it did."""
        self.run_if(flag, function, variables)
        return flag

    def exchange_rows(self, model: keras.Model, tables: Sequence[Variable]) -> None:
        """Makes the replicas exchange these tables' rows, where they don't by themselves."""
