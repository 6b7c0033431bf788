"""Capture on torch: `hooks` makes a look-up's gradient sparse, and this takes it apart."""

from collections.abc import Sequence
from typing import Any

import torch

from keras_sparse_opt.core import causes, settings
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.interface import Capture, Findings
from keras_sparse_opt_torch import replicas
from keras_sparse_opt_torch.capture import hooks, pooled_gradient
from keras_sparse_opt_torch.storage import read


class TorchCapture(Capture):
    needs_watch = True

    def watch(
        self, loss: Tensor, variables: Sequence[Variable] | None, findings: Findings
    ) -> Tensor:
        findings.too_early = variables is None
        if not variables or getattr(loss, "grad_fn", None) is None:
            return loss
        parameters = [read(variable) for variable in variables]
        findings.causes.update(dict.fromkeys(map(id, parameters), replicas.NOT_SET_UP))
        capturable = parameters
        if replicas.is_distributed():  # DDP takes no sparse gradient
            capturable = [parameter for parameter in parameters if replicas.expect(parameter)]
        if settings.forced_path() == "dense":  # this comes before the step, which reads it too
            findings.causes.update(dict.fromkeys(map(id, parameters), causes.TURNED_OFF))
            return loss
        return hooks.watch(loss, capturable, findings)

    def find(self, gradient: Any, variable: Variable, findings: Findings, is_on: bool) -> Gradient:
        if not isinstance(gradient, torch.Tensor):
            return Dense(gradient)
        unwatched = causes.NOT_BUILT if findings.too_early else causes.NO_SCALE_LOSS
        cause = findings.causes.pop(id(read(variable)), unwatched)
        if rows := pooled_gradient.rows_of(gradient, variable.shape):
            return rows
        if gradient.layout == torch.strided:
            return Dense(gradient, cause=cause)
        if gradient.is_sparse and gradient.sparse_dim() == 1 and gradient.shape == variable.shape:
            # `indices()` would insist on coalescing, which sorts and sums in the gradient's dtype.
            return Rows(gradient._indices()[0], gradient._values())
        return Dense(gradient.to_dense())

    def failure(self) -> Cause | None:
        return None if hooks.works() else causes.private_api_changed("torch", torch.__version__)
