"""What `LossScaleOptimizer` and `MultiOptimizer` need in order to keep tables on rows."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_sparse_opt import report
from keras_sparse_opt.gradients import Dense, Gradient, Rows
from keras_sparse_opt.intake import take_in
from keras_sparse_opt.optimizers.common import Common
from keras_sparse_opt.optimizers.config import portable
from keras_sparse_opt.tensors import Tensor, Variable, dtype_of, path_of


class Wrapper(Common):
    """An optimizer that hands its variables on to others, ours or stock."""

    def build(self, var_list: Sequence[Variable]) -> None:
        if not self.built:
            count_before = len(self._variables)
            super().build(list(var_list))
            self._finish_build(count_before)

    def get_config(self) -> dict[str, Any]:
        return portable(super().get_config())

    def _inner(self) -> list[keras.optimizers.Optimizer]:
        raise NotImplementedError

    def _leaves(self) -> list[keras.optimizers.Optimizer]:
        """The built optimizers that do the stepping."""
        nested = [o._leaves() if isinstance(o, Wrapper) else [o] for o in self._inner()]
        return [leaf for leaves in nested for leaf in leaves if leaf.built]

    def _watched(self) -> list[Variable]:
        return [v for leaf in self._leaves() if isinstance(leaf, Common) for v in leaf._watched()]

    def _taken_in(self, grads: Sequence[Any], variables: Sequence[Variable]) -> list[Any]:
        """Checks every gradient before any inner optimizer writes."""
        return [
            g if self._overwrite_variable_with_gradient(v) else take_in(self._backend, g, v)
            for g, v in zip(grads, variables, strict=True)
        ]

    def _hand_on(
        self, inner: keras.optimizers.Optimizer, gradients: list[Any], variables: list[Variable]
    ) -> None:
        if not isinstance(inner, Common):
            # Stock optimizers take repeated ids wrongly on TensorFlow, and no rows elsewhere.
            gradients = [self._plain(g, v) for g, v in zip(gradients, variables, strict=True)]
        inner.apply(gradients, variables)

    def _plain(self, gradient: Gradient | Tensor, variable: Variable) -> Tensor:
        if isinstance(gradient, Rows):
            gradient = Dense(self._backend.rows.densify(gradient, variable))
        if isinstance(gradient, Dense):
            return keras.ops.cast(gradient.values, dtype_of(variable))
        return gradient

    def _tables(self) -> list[Variable]:
        return [v for leaf in self._leaves() if isinstance(leaf, Common) for v in leaf._tables()]

    def _summary_lines(self) -> list[report.VariableSummary]:
        return [
            line
            for leaf in self._leaves()
            for line in (leaf._summary_lines() if isinstance(leaf, Common) else _stock_lines(leaf))
        ]


def _stock_lines(optimizer: keras.optimizers.Optimizer) -> list[report.VariableSummary]:
    lines = []
    for variable in optimizer._trainable_variables:
        # Keras names each state after its variable, and shapes it alike.
        prefix = path_of(variable).replace("/", "_") + "_"
        state = [
            s
            for s in optimizer.variables
            if s.name.startswith(prefix) and s.shape == variable.shape
        ]
        size = sum(math.prod(s.shape) * np.dtype(s.dtype).itemsize for s in state)
        reason = f"Keras's {type(optimizer).__name__} updates it"
        lines.append(report.VariableSummary(path_of(variable), "dense", "stock", size, reason))
    return lines
