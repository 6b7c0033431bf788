"""Keras's clipping, on rows. Summed rows hold all that is not zero in the dense gradient."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
from keras import ops

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows, with_values
from keras_sparse_opt.core.shards import is_local
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.rules.common import divide_or_zero
from keras_sparse_opt.runtime import dispatch
from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt.runtime.interface import Storage


class Clip(NamedTuple):
    """Clips gradients. Some are *spared* Keras's function, which sees their norm instead.

    They are those that are pooled, as their summed rows could be as many as their ids, those that
    it would move to another device, and those of which other processes have a part.

    Attributes:
        function: The optimizer's, which clips a list of tensors.
        is_stock: That is Keras's own, which either scales each by its norm or has a `limit`.
    """

    function: Callable[[list[Tensor]], list[Tensor]]
    is_stock: bool
    limit: float | None

    def of(
        self, backend: Backend, forced: str, gradients: Sequence[tuple[Variable, Gradient]]
    ) -> list[Gradient]:
        """The clipped gradients, except for those that `limit_for` leaves to the formula."""
        storage, summed, given = backend.storage, [], []
        for variable, gradient in gradients:
            is_spared = self._spares(storage, variable, gradient)
            with storage.on_device_of(variable):
                if isinstance(gradient, Rows) and not (gradient.distinct or is_spared):
                    gradient = backend.rows.merge(gradient, variable.shape[0])
                value = gradient.values
                if is_spared:
                    value = None if self.limit else _norm(backend, forced, variable, gradient)
            if value is not None and storage.other_device(variable):
                value = ops.convert_to_tensor(value)
            summed.append((variable, gradient, is_spared))
            given.append(value)
        with contextlib.nullcontext() if self.is_stock else backend.guard.foreign():
            clipped, results = [], self.function(given)
        for (variable, gradient, spared), before, after in zip(summed, given, results, strict=True):
            if after is not None and spared:
                factor = ops.reshape(divide_or_zero(after, before), ())
                after = gradient.values * storage.to_device_of(factor, variable)
            after = storage.to_device_of(after, variable)
            clipped.append(gradient if after is None else with_values(gradient, after))
        return clipped

    def limit_for(self, storage: Storage, variable: Variable, gradient: Gradient) -> float | None:
        return self.limit if self._spares(storage, variable, gradient) else None

    def _spares(self, storage: Storage, variable: Variable, gradient: Gradient) -> bool:
        is_pooled = isinstance(gradient, Rows) and gradient.pooling is not None
        if is_local(variable) and not self.is_stock:
            raise NotImplementedError(
                f"Expected Keras's own clipping for the sharded '{variable.path}'. Received: an "
                "optimizer with its own `_clip_gradients`, which would see one shard alone."
            )
        is_elsewhere = is_local(variable) or storage.other_device(variable) is not None
        return self.is_stock and (is_pooled or is_elsewhere)


def _norm(backend: Backend, forced: str, variable: Variable, gradient: Gradient) -> Tensor:
    """Returns a gradient's norm, as a vector of one element."""
    if isinstance(gradient, Dense):
        squares = ops.square(gradient.values)
    elif gradient.pooling:
        squares = dispatch.read_stored(backend, variable, forced, "square", gradient)
    else:
        squares = ops.square(backend.rows.merge(gradient, variable.shape[0]).values)
    total = ops.reshape(ops.sum(squares), (1,))
    return ops.sqrt(backend.shards.summed(total) if is_local(variable) else total)


def clip_of(optimizer: keras.optimizers.Optimizer) -> Clip | None:
    is_stock = not keras_internals.clips_in_its_own_way(optimizer)
    if is_stock and not (optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue):
        return None
    limit = float(optimizer.clipvalue) if optimizer.clipvalue else None
    return Clip(functools.partial(keras_internals.clipped, optimizer), is_stock, limit)
