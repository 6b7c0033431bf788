"""The differences between frameworks, in five groups. These defaults serve any Keras backend.

A framework's package overrides what it can do better. None of it holds optimizer maths, nor
anything that belongs to one optimizer.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense, Gradient
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of, keeping_float64
from keras_sparse_opt.runtime.engine import Work
from keras_sparse_opt.runtime.patches import Patches

Result = TypeVar("Result")
Kind: TypeAlias = tuple[Any, Hashable]  # an owner, which keeps what is shared, and a key

OUTDATED_TRACE = (
    "Expected a step that was traced with the optimizer as it is now. Received: one from before a "
    "change of its arguments, a `compile` or a `kso.attach`. Trace the step again, from a new "
    "function."
)

_LOCK = threading.RLock()
_NO_SCOPE = contextlib.nullcontext()


@dataclasses.dataclass
class Findings:
    """The facts that `Capture.watch` has learnt for one optimizer, and `Capture.find` reports.

    Attributes:
        causes: For each variable that was watched, why its gradient will be dense, if it will.
        fed_sparsely: For each large matrix that was looked at, whether its input was sparse.
        too_early: The latest loss came before the optimizer was built.
    """

    causes: dict[int, Cause | None] = dataclasses.field(default_factory=dict)
    fed_sparsely: dict[int, bool] = dataclasses.field(default_factory=dict)
    too_early: bool = False


class Capture:
    """Finds the rows in a gradient of the framework's own making.

    Attributes:
        needs_watch: Rows arrive only from a loss that went through `watch`.
    """

    needs_watch = False

    def watch(
        self, loss: Tensor, variables: Sequence[Variable] | None, findings: Findings
    ) -> Tensor:
        """Sees the loss before the backward pass. `variables` is `None` before `build`."""
        return loss

    def find(self, gradient: Any, variable: Variable, findings: Findings, is_on: bool) -> Gradient:
        """Returns a gradient as rows or dense. It searches beyond the type only if `is_on`."""
        return Dense(gradient)

    def failure(self) -> Cause | None:
        """Tries capture on a plain look-up. A failure means that the framework has changed."""
        return None


class Storage:
    """Makes tensors, and places, reads and writes variables.

    Attributes:
        is_donated: A prediction takes the variables' values, so no other thread may read them.
        flushes_denormals: The framework's arithmetic turns a denormal number into zero.
        narrow_integer: The dtype for a variable of int32s, which TensorFlow can't keep on a GPU.
    """

    is_donated = False
    flushes_denormals = False
    narrow_integer = "int32"

    def tensor(self, value: Any, dtype: str | None = None) -> Tensor:
        if dtype and ops.is_tensor(value):
            return ops.cast(value, dtype)
        return ops.convert_to_tensor(value, dtype)

    def constant(self, value: np.ndarray) -> Tensor:
        """The value in a form that any later step can use, compiled or not."""
        with self.eagerly():
            return self.tensor(value)

    def like(self, numbers: tuple[int, ...], tensor: Tensor) -> Tensor:
        """A vector that the tensor's own operators take, at no cost to a step."""
        return np.array(numbers, dtype_of(tensor))

    def host_value(self, tensor: Tensor) -> np.ndarray | None:
        """The tensor's value, unless it is being traced or the host would have to wait for it."""
        return ops.convert_to_numpy(tensor)

    def awaited(self, tensor: Tensor) -> np.ndarray | None:
        """Returns a tensor's value unless it is being traced, and waits for the device."""
        return self.host_value(tensor)

    def number(self, scalar: Tensor) -> Tensor:
        """A scalar in the form that is quickest to compute with: maybe NumPy's, or an `int`."""
        return scalar

    def check_supported(self, variable: Variable) -> None:
        """Raises if the variable can't be trained here."""

    def other_device(self, variable: Variable) -> str | None:
        """The variable's device, if `keras.ops` would move it away from there."""
        return None

    def on_device_of(self, variable: Variable) -> contextlib.AbstractContextManager[Any]:
        """A scope in which `keras.ops` work where the variable is."""
        device = self.other_device(variable)
        return keras.device(device) if device else _NO_SCOPE

    def to_device_of(self, value: Any, variable: Variable) -> Any:
        """A tensor on the variable's device. Anything else comes back as it is."""
        return value

    def call_on_device_of(
        self, variable: Variable, function: Callable[..., Tensor], *arguments: Any
    ) -> Tensor:
        """Calls a function on the variable's device. Only its arguments and its result cross."""
        moved = [self.to_device_of(argument, variable) for argument in arguments]
        if (device := self.other_device(variable)) is None:
            return function(*moved)
        with keras.device(device):
            result = function(*moved)
        with keeping_float64([result]):
            return ops.convert_to_tensor(result)

    def is_initialized(self, variable: Variable) -> bool:
        """Whether it has its first value, which one that a trace is making may still lack."""
        return True

    def scope_for_state_of(self, variable: Variable) -> contextlib.AbstractContextManager[Any]:
        """Variables that are made in this scope live on the same devices."""
        return self.on_device_of(variable)

    def layout(self, variable: Variable, rank: int) -> Any:
        """The layout for state that has the first `rank` axes of a variable."""
        return None

    def tune_memory(self, variables: Sequence[Variable]) -> None:
        """Readies a table and its state, newly built, for access at random rows."""

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        """A scope whose assignments happen at once, even during tracing."""
        return contextlib.nullcontext()

    def is_current(self, variable: Variable) -> bool:
        """Whether a variable has its value, which JAX's training loops take away."""
        return True

    def read(self, variable: Variable) -> Tensor:
        return variable.value

    def to_host(self, variable: Variable, rows: Any) -> np.ndarray:
        """The rows at a slice, at some ids or at `...`. It may be a view, so don't keep it."""
        return np.asarray(ops.convert_to_numpy(self.read(variable)[rows]))

    def write(self, variable: Variable, value: Tensor) -> None:
        keras.Variable.assign(variable, value)  # past any patch of ours

    def assign(self, variable: Variable, value: Any) -> None:
        """Sets a whole variable outside a step, without a detour over another device."""
        with self.on_device_of(variable):
            keras.Variable.assign(variable, value)

    def increment(self, variable: Variable) -> None:
        self.write(variable, self.read(variable) + 1)

    def clear(self, variable: Variable) -> None:
        self.write(variable, ops.zeros(tuple(variable.shape), variable.dtype))

    def random_state(self) -> bytes:
        """Returns the state of the framework's generator on the host, if it has one."""
        return b""

    def set_random_state(self, state: bytes) -> None:
        """Takes what `random_state` gave, on this backend or on another."""


class Traces:
    """The compiled steps that hold one optimizer's Python values. An eager backend has none."""

    def note(self) -> None:
        """Adds the step that is being traced, if one is."""

    def mark(self, step: Variable) -> None:
        """Ends a step, and marks any program that holds it by way of the step count."""

    def forget(self) -> bool:
        """Makes them trace again at their next call, or else raise. Returns whether any will."""
        return False


class Control:
    """Branches, locks and the framework's compiler.

    Attributes:
        transform_modules: Those through which `remat` and `vectorized_map` call a function.
    """

    transform_modules: tuple[str, ...] = ()

    def run_if(
        self, flag: Tensor, function: Callable[[], None], variables: Sequence[Variable]
    ) -> None:
        """Calls a function if `flag` is true. It may write `variables` alone."""
        if flag:
            function()

    def repeat(
        self, count: int, function: Callable[[Tensor], None], variables: Sequence[Variable]
    ) -> None:
        """Calls a function on 0, 1 and so on, in a loop that a compiler doesn't unroll."""
        for index in range(count):
            function(index)

    def between_steps(
        self,
        function: Callable[..., None],
        written: Sequence[Variable],
        read: Sequence[Variable],
        in_place: bool,
        kind: Kind | None,
    ) -> Callable[..., None]:
        """A function of tensors, in the form that is quickest outside a compiled step.

        Args:
            in_place: It must copy none of `written`, even if that deletes their old values.
            kind: Functions of one kind do the same to variables that are alike, and so may share
                what is compiled.
        """
        return function

    def recomputed(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """The function, such that a backward pass runs it again and keeps none of its tensors."""
        return function

    def locked(self, function: Callable[[], None]) -> None:
        """Calls a function while no other locked update runs."""
        with _LOCK:
            function()

    def uncompiled(self, function: Callable[..., Result], *args: Any) -> Result:
        """Calls a function out of the reach of compilers that rewrite Python."""
        return function(*args)

    def is_tracing(self, variable: Variable) -> bool:
        """Whether uses of the variable are being compiled, along with any Python values."""
        return False

    def signature(self, works: Sequence[Work]) -> Hashable | None:
        """Returns all that an engine may go by in preparing works, if they are to be replayed."""
        return None

    def new_traces(self) -> Traces:
        return Traces()


class Replicas:
    """Keeps the copies of a model on several devices in step."""

    def exchange(
        self, gradients: Sequence[Gradient | None], variables: Sequence[Variable]
    ) -> Sequence[Gradient | None]:
        """Combines the replicas' gradients, so that each holds the same ones."""
        return gradients

    def prepare_averages(self, optimizer: keras.optimizers.Optimizer) -> None:
        """Comes once an optimizer has float32 averages of 16-bit variables."""

    def see_different_batches(self) -> bool:
        """Whether the running code is one of several replicas', each with its own variables."""
        return False

    def reaches_all_copies(self) -> bool:
        """Whether `on_each` writes every copy, as it doesn't inside one replica's code."""
        return True

    def on_each(self, function: Callable[[], None], variables: Sequence[Variable]) -> None:
        """Calls a function once for each copy of the variables."""
        function()

    def run_if_all(
        self,
        control: Control,
        flag: Tensor,
        function: Callable[[], None],
        variables: Sequence[Variable],
    ) -> Tensor:
        """`Control.run_if` on a flag that must hold on every replica. Returns whether it did."""
        control.run_if(flag, function, variables)
        return flag

    def spans_processes(self, variable: Variable) -> bool:
        """Whether other processes train the variable too."""
        return False

    def is_chief(self, variable: Variable) -> bool:
        """Whether this is the one that writes files, of the processes that share the variable."""
        return True

    def wait_for_all(self, variable: Variable) -> None:
        """Returns once each of those has called it."""

    def needs_set_up(self) -> bool:
        """Whether `exchange_rows` has anything to do."""
        return False

    def exchange_rows(
        self, model: keras.Model, tables: Sequence[Variable], patches: Patches
    ) -> None:
        """Makes the replicas exchange these tables' rows, where they don't by themselves."""
