"""What `LossScaleOptimizer` and `MultiOptimizer` need in order to keep tables on rows."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_sparse_opt.core import causes, settings
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.checks import Check
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows
from keras_sparse_opt.core.stock import stock_state
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of, path_of
from keras_sparse_opt.optimizers.arguments import declared
from keras_sparse_opt.optimizers.config import deserialised, serialised, with_public_names
from keras_sparse_opt.optimizers.row_optimizer import RowOptimizer
from keras_sparse_opt.runtime.intake import take_in
from keras_sparse_opt.training import report
from keras_sparse_opt.training.lag import Lag


def _belongs_inside(default: Any = None) -> Check:
    def check(name: str, value: Any) -> Any:
        if value is not default and (default is None or value != default):
            raise ValueError(
                f"Expected `{name}` to be set on an inner optimizer, which takes the step. "
                f"Received: {name}={value!r} on its wrapper."
            )
        return value

    return check


class Wrapper(RowOptimizer):
    """An optimizer that hands its variables on to others, ours or stock."""

    _checks = declared(
        weight_decay=_belongs_inside(),
        clipnorm=_belongs_inside(),
        clipvalue=_belongs_inside(),
        global_clipnorm=_belongs_inside(),
        use_ema=_belongs_inside(False),
        ema_momentum=_belongs_inside(0.99),
        ema_overwrite_frequency=_belongs_inside(),
        loss_scale_factor=_belongs_inside(),
        gradient_accumulation_steps=_belongs_inside(),
        table_l2=_belongs_inside(),
        frozen_rows=_belongs_inside(),
    )

    def build(self, var_list: Sequence[Variable]) -> None:
        super().build(var_list)

    @property
    def variables(self) -> list[Variable]:
        """Each once: inner optimizers may share an argument's variable."""
        return list({id(variable): variable for variable in super().variables}.values())

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in internals.ALIASES]

    def get_config(self) -> dict[str, Any]:
        return with_public_names(serialised(super().get_config(), self._checks))

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> "Wrapper":
        return cls(**deserialised(config, custom_objects))

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        for leaf in self._leaves():
            # If every step overflowed, a stock optimizer's averages are still zeros.
            averages = leaf.use_ema and not isinstance(leaf, RowOptimizer)
            if not averages or internals.step_variable(leaf).numpy() > 0:
                leaf.finalize_variable_values(_trained_by(leaf, var_list))

    def _inner(self) -> list[keras.optimizers.Optimizer]:
        raise NotImplementedError

    def _leaves(self) -> list[keras.optimizers.Optimizer]:
        """The built optimizers that do the stepping."""
        nested = [o._leaves() if isinstance(o, Wrapper) else [o] for o in self._inner()]
        return [leaf for leaves in nested for leaf in leaves if leaf.built]

    def _our_leaves(self) -> list[RowOptimizer]:
        return [leaf for leaf in self._leaves() if isinstance(leaf, RowOptimizer)]

    def _watched(self) -> list[Variable]:
        return [variable for leaf in self._our_leaves() for variable in leaf._watched()]

    def _state_of(self, variable: Variable) -> dict[str, Variable]:
        (leaf,) = [leaf for leaf in self._leaves() if _trained_by(leaf, [variable])]
        return (
            leaf.state_of(variable)
            if isinstance(leaf, RowOptimizer)
            else stock_state(leaf, variable)
        )

    def _taken_in(self, grads: Sequence[Any], variables: Sequence[Variable]) -> list[Any]:
        """Checks every gradient before any inner optimizer writes."""
        backend, forced = self._backend, settings.forced_path()
        return [
            g
            if internals.is_overwritten(self, v)
            else take_in(backend, g, v, self._findings, forced)
            for g, v in zip(grads, variables, strict=True)
        ]

    def _hand_on(
        self, inner: keras.optimizers.Optimizer, gradients: list[Any], variables: list[Variable]
    ) -> None:
        if not isinstance(inner, RowOptimizer):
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
        return [variable for leaf in self._our_leaves() for variable in leaf._tables()]

    def _lags(self) -> list[Lag]:
        return [lag for leaf in self._our_leaves() for lag in leaf._lags()]

    def _unsaved(self) -> list[Variable]:
        return [variable for leaf in self._our_leaves() for variable in leaf._unsaved()]

    def _serve(self, model: int, tables: set[int] | None) -> None:
        for leaf in self._leaves():
            if isinstance(leaf, RowOptimizer):
                leaf._serve(model, tables)
                continue
            for variable in internals.trained_variables(leaf):
                if id(variable) in (tables or ()):
                    report.warn(variable, causes.stock_inner(type(leaf).__name__))

    def _warn_again(self) -> None:
        for leaf in self._our_leaves():
            leaf._warn_again()

    def _summary_lines(self) -> list[report.VariableSummary]:
        return [
            line
            for leaf in self._leaves()
            for line in (
                leaf._summary_lines() if isinstance(leaf, RowOptimizer) else _stock_lines(leaf)
            )
        ]


def _trained_by(leaf: keras.optimizers.Optimizer, variables: Sequence[Variable]) -> list[Variable]:
    keys = {internals.key_of(leaf, variable) for variable in internals.trained_variables(leaf)}
    return [variable for variable in variables if internals.key_of(leaf, variable) in keys]


def _stock_lines(optimizer: keras.optimizers.Optimizer) -> list[report.VariableSummary]:
    lines, reason = [], f"Keras's {type(optimizer).__name__} updates it"
    for variable in internals.trained_variables(optimizer):
        state = stock_state(optimizer, variable).values()
        size = sum(math.prod(s.shape) * np.dtype(s.dtype).itemsize for s in state)
        lines.append(report.VariableSummary(path_of(variable), "dense", "stock", size, reason))
    return lines
