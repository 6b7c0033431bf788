"""The backend interface on torch."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import torch

from keras_sparse_opt import backend, causes, keras_internals
from keras_sparse_opt.causes import Cause
from keras_sparse_opt.formula import Update
from keras_sparse_opt.gradients import Dense, Gradient, Rows
from keras_sparse_opt.tensors import Tensor, Variable, path_of
from keras_sparse_opt_torch import capture, exchange, grouping
from keras_sparse_opt_torch.rows import TorchRows
from keras_sparse_opt_torch.team import team
from keras_sparse_opt_torch.variables import is_on_host, read, writable

if TYPE_CHECKING:
    from keras_sparse_opt.kernel.launch import Launch, Operands

STATELESS = Cause("on torch, `stateless_apply` returns a copy of the table", "Use `apply`")


class Backend(backend.Backend):
    row_access = TorchRows

    # Here the kernel is one cheap call, where the native path is dozens.
    kernel_threshold = 2**12
    dense_kernel_threshold = 2**15

    def watch(
        self, loss: Tensor, variables: Sequence[Variable] | None, findings: backend.Findings
    ) -> Tensor:
        findings.too_early = variables is None
        if variables is None or getattr(loss, "grad_fn", None) is None:
            return loss
        parameters = [read(variable) for variable in variables]
        findings.causes.update(dict.fromkeys(map(id, parameters), exchange.NOT_SET_UP))
        capturable = parameters
        if exchange.is_distributed():  # DDP takes no sparse gradient
            capturable = [parameter for parameter in parameters if exchange.expect(parameter)]
        if backend.forced_path() == "dense":
            findings.causes.update(dict.fromkeys(map(id, parameters), causes.TURNED_OFF))
            return loss
        return capture.watch(loss, capturable, findings.causes)

    def capture(self, gradient: Any, variable: Variable, findings: backend.Findings) -> Gradient:
        if not isinstance(gradient, torch.Tensor):
            return Dense(gradient)
        unwatched = causes.NOT_BUILT if findings.too_early else causes.NO_SCALE_LOSS
        cause = findings.causes.pop(id(read(variable)), unwatched)
        if gradient.layout == torch.strided:
            return Dense(gradient, cause=cause)
        if gradient.is_sparse and gradient.sparse_dim() == 1 and gradient.shape == variable.shape:
            # `indices()` would insist on coalescing, which sorts and sums in the gradient's dtype.
            return Rows(gradient._indices()[0], gradient._values())
        return Dense(gradient.to_dense())

    def capture_failure(self) -> Cause | None:
        return None if capture.works() else causes.private_api_changed("torch", torch.__version__)

    def tensor(self, value: Any, dtype: str | None = None) -> Tensor:
        if isinstance(value, torch.Tensor):
            kind = getattr(torch, dtype) if dtype else value.dtype
            return value if value.dtype == kind else value.to(kind)
        return super().tensor(value, dtype)

    def at_hand(self, tensor: Tensor) -> np.ndarray | None:
        return tensor.detach().numpy() if is_on_host(tensor) else None

    def check_supported(self, variable: Variable) -> None:
        is_sharded = isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel)
        if is_sharded or type(variable.value).__name__ == "DTensor":
            raise NotImplementedError(
                "On torch, keras_sparse_opt expects whole variables on each rank. Received: "
                f"'{path_of(variable)}' under `ModelParallel`. Use `DataParallel`, or shard the "
                "table on the JAX backend."
            )

    def read(self, variable: Variable) -> Tensor:
        return read(variable)

    def write(self, variable: Variable, value: Tensor) -> None:
        writable(variable).copy_(value)

    def clear(self, variable: Variable) -> None:
        writable(variable).zero_()

    def copy_cause(self, update: Update, is_fused: bool) -> Cause | None:
        return STATELESS if keras_internals.stateless_scope() else None

    def kernel_obstacle(self, update: Update) -> str:
        tensors = [read(variable) for variable in update.variables]
        if not all(map(is_on_host, (*tensors, update.gradient.values))):
            return "the CPU kernel serves the CPU alone"
        if not all(tensor.is_contiguous() for tensor in tensors):
            return "the variable's memory isn't contiguous"
        return ""

    def run_kernel(
        self, launch: "Launch", operands: "Operands", native: Callable[[], None]
    ) -> None:
        tensors = [writable(variable) for variable in operands.variables]
        inputs = [tensor.cpu().contiguous() for tensor in operands.inputs]
        # A gradient that is a view of a table would change under the kernel's feet.
        written = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        inputs = [t.clone() if t.untyped_storage().data_ptr() in written else t for t in inputs]
        launch(
            [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors],
            [(tensor.data_ptr(), tensor.nbytes) for tensor in inputs],
            [float(scalar) for scalar in operands.scalars],
            team(),
        )
        # Autograd must see the write, to refuse a stale graph that saved these tensors.
        torch.autograd.graph.increment_version(tensors)

    def run_own(self, updates: Sequence[Update], generic: Callable[[Update], None]) -> None:
        grouping.run(updates, generic)

    @torch.compiler.disable
    def uncompiled(self, function: Callable[..., backend.Result], *args: Any) -> backend.Result:
        return function(*args)

    def exchange(
        self, gradients: Sequence[Gradient | None], variables: Sequence[Variable]
    ) -> Sequence[Gradient | None]:
        with torch.no_grad():
            return exchange.exchange(self.rows, gradients, variables)

    def on_replicas(self, function: Callable[[], None], variables: Sequence[Variable]) -> None:
        with torch.no_grad():
            function()

    def run_if_all(
        self, flag: Tensor, function: Callable[[], None], variables: Sequence[Variable]
    ) -> Tensor:
        flag = exchange.on_all_ranks(flag, [read(variable) for variable in variables])
        return super().run_if_all(flag, function, variables)

    def exchange_rows(self, model: keras.Model, tables: Sequence[Variable]) -> None:
        exchange.set_up(model, [table.value for table in tables])
