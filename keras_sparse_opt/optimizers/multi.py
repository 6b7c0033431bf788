"""Different rules for different variables, with tables kept on rows."""

import warnings
from typing import Any

from keras_sparse_opt.core import checks, stock
from keras_sparse_opt.parts.arguments import declared
from keras_sparse_opt.parts.router import MultiRouter
from keras_sparse_opt.parts.wrapper import Wrapper
from keras_sparse_opt.saving.config import register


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
    _stepper_class = MultiRouter

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        if self._parts.store.waiting and not self.optimizers:
            warnings.warn(
                f"The inner optimizers of '{self.name}' keep their own state, since a function "
                "chooses them at `build`. Call `optimizer.build` before `load_weights`.",
                stacklevel=2,
            )
