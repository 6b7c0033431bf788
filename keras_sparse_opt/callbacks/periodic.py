"""A callback that acts every so many steps of a run, however many calls of `fit` that has."""

import abc
from typing import Any

import keras

from keras_sparse_opt.core import checks, keras_internals


class Periodic(keras.callbacks.Callback, abc.ABC):
    """It counts the batches, since on JAX each use of `self.model` waits for the running step."""

    _comes_last = False  # among the callbacks, wherever it is listed

    def __init__(self, every: int) -> None:
        super().__init__()
        self.every = checks.at_least(1)("every", every)
        self._steps = self._first_batch = 0

    @abc.abstractmethod
    def steps_taken(self) -> int:
        """Returns the steps of the whole run."""

    @abc.abstractmethod
    def act(self) -> None:
        """Comes after the step that reaches or passes a multiple of `every`."""

    def on_train_begin(self, logs: Any = None) -> None:
        keras_internals.call_between_steps(self, self._comes_last)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._steps = self.steps_taken()  # a later `on_train_begin` may have restored the model

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._first_batch = batch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        before, length = self._steps, (self.params or {}).get("steps") or batch + 1
        self._steps += min(batch + 1, length) - self._first_batch
        if self._steps // self.every > before // self.every:
            self._steps = self.steps_taken()  # an epoch's last call may have had fewer steps
            if self._steps // self.every > before // self.every:
                self.act()
