"""The base of the optimizers that hand their variables on to others."""

from collections.abc import Sequence
from typing import Any

from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.checks import Check
from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt.parts.arguments import declared
from keras_sparse_opt.parts.interface import RowOptimizer
from keras_sparse_opt.saving.config import deserialised, serialised, with_public_names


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
