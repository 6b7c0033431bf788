"""Different rules for different variables, with tables kept on rows."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras

from keras_sparse_opt.core import checks, keras_internals, stock
from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt.optimizers.arguments import declared
from keras_sparse_opt.optimizers.base import Optimizer
from keras_sparse_opt.optimizers.config import register
from keras_sparse_opt.optimizers.wrapping import Wrapper


@register
class MultiOptimizer(Wrapper, stock.MultiOptimizer):
    """Keras's `MultiOptimizer`, which also keeps tables on rows on torch.

    As in Keras, the learning rate, clipping and weight decay belong to each inner optimizer: this
    one has no `learning_rate`, and a `global_clipnorm` spans one inner optimizer's variables.

    Args:
        optimizer_map: A `kso.OptimizerMap`, or a function from a variable to its
            optimizer.
        loss_scale_factor: A fixed loss scale, which replaces those of the inner optimizers.
        name: The optimizer's name.

    Example:

    >>> rules = kso.OptimizerMap(keras.optimizers.Adam())
    >>> rules[".*embeddings"] = kso.Adagrad(0.05)
    >>> model = keras.Sequential([keras.layers.Embedding(100, 8), keras.layers.Dense(1)])
    >>> model.compile(optimizer=kso.MultiOptimizer(rules), loss="mse")
    """

    _checks = declared(loss_scale_factor=checks.loss_scale)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        if self._ledger.waiting and not self.optimizers:
            warnings.warn(
                f"The inner optimizers of '{self.name}' keep their own state, since a function "
                "chooses them at `build`. Call `optimizer.build` before `load_weights`.",
                stacklevel=2,
            )

    def _inner(self) -> list[keras.optimizers.Optimizer]:
        return list(self.optimizers)

    def _apply(self, grads: list[Any], variables: Sequence[Variable] | None) -> None:
        backend, variables = self._backend, self._variables_for(grads, variables)
        gradients = self._taken_in(grads, variables)
        owners = [keras_internals.owner_of(self, variable) for variable in variables]
        for index, inner in enumerate(self.optimizers):
            own = [i for i, owner in enumerate(owners) if owner == index]
            own_gradients, own_variables = [gradients[i] for i in own], [variables[i] for i in own]
            if any(gradient is not None for gradient in own_gradients):
                self._hand_on(inner, own_gradients, own_variables)
            elif own and isinstance(inner, Optimizer):  # another replica may have rows for them
                inner._apply(own_gradients, own_variables, may_be_empty=True)
        if all(gradient is None for gradient in gradients):
            keras_internals.complain_of_missing(self, gradients, variables)  # raises
        backend.replicas.on_each(self._advance, variables)
