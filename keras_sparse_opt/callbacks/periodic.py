"""A callback that acts every so many steps of a run, however many calls of `fit` that has."""

import abc
from typing import Any

import keras

from keras_sparse_opt.core import checks


class Periodic(keras.callbacks.Callback, abc.ABC):
    """It counts the batches, since on JAX each use of `self.model` waits for the running step."""

    def __init__(self, every: int) -> None:
        super().__init__()
        self.every = checks.at_least(1)("every", every)
        self._steps = self._batch = 0

    @abc.abstractmethod
    def steps_taken(self) -> int:
        """Those of the whole run."""

    @abc.abstractmethod
    def act(self) -> None:
        """Comes after the step that reaches or passes a multiple of `every`."""

    def on_train_begin(self, logs: Any = None) -> None:
        self._steps = self.steps_taken()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._batch = -1

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        before, count = self._steps, batch - self._batch
        self._steps, self._batch = before + count, batch
        if self._steps // self.every > before // self.every:
            self._steps = self.steps_taken()  # an epoch's last call may have had fewer steps
            if self._steps // self.every > before // self.every:
                self.act()
