"""Keras's clipping, on rows. Summed rows hold all that is not zero in the dense gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
from keras import ops

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows, with_values
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.rules.common import divide_or_zero
from keras_sparse_opt.runtime import dispatch
from keras_sparse_opt.runtime.backend import Backend


class Clip(NamedTuple):
    """A pooled gradient stays pooled, as its summed rows could be as many as its ids.

    Attributes:
        function: The optimizer's, which clips a list of tensors.
        is_stock: That is Keras's own, which either scales each by its norm or has a `limit`.
    """

    function: Callable[[list[Tensor]], list[Tensor]]
    is_stock: bool
    limit: float | None

    def of(
        self,
        backend: Backend,
        forced: str,
        variables: Sequence[Variable],
        gradients: Sequence[Gradient],
    ) -> list[Gradient]:
        """The clipped gradients, except for those that `limit_for` leaves to the formula."""
        summed, given = [], []
        for variable, gradient in zip(variables, gradients, strict=True):
            if not (isinstance(gradient, Dense) or gradient.distinct or self._spares(gradient)):
                gradient = backend.rows_on(forced).merge(gradient, variable.shape[0])
            summed.append(gradient)
            if isinstance(gradient, Dense) or not gradient.pooling:
                given.append(gradient.values)
            elif self.limit:
                given.append(None)
            else:  # its norm stands in for it, and shows by how much it is scaled
                squares = dispatch.read_stored(backend, variable, forced, "square", gradient)
                given.append(ops.sqrt(ops.sum(squares, keepdims=True)))
        clipped = []
        for gradient, before, after in zip(summed, given, self.function(given), strict=True):
            if after is not None and self._spares(gradient):
                after = gradient.values * divide_or_zero(after, before)
            clipped.append(gradient if after is None else with_values(gradient, after))
        return clipped

    def limit_for(self, gradient: Gradient) -> float | None:
        return self.limit if self._spares(gradient) else None

    def _spares(self, gradient: Gradient) -> bool:
        return self.is_stock and isinstance(gradient, Rows) and gradient.pooling is not None


def clip_of(optimizer: keras.optimizers.Optimizer) -> Clip | None:
    is_stock = not keras_internals.clips_in_its_own_way(optimizer)
    if is_stock and not (optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue):
        return None
    limit = float(optimizer.clipvalue) if optimizer.clipvalue else None
    return Clip(functools.partial(keras_internals.clipped, optimizer), is_stock, limit)
