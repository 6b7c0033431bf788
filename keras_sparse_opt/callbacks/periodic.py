"""Callbacks that act every so many steps of a run, however many calls of `fit` that has."""

import abc
from typing import Any

import keras

from keras_sparse_opt.core import checks, keras_internals
from keras_sparse_opt.models.eviction import evict, evictable


class Periodic(keras.callbacks.Callback, abc.ABC):
    """Acts every so many steps. It counts batches, as on JAX `self.model` waits for the step."""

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


class Evict(Periodic):
    """Calls `kso.evict` during `fit`. The step isn't traced again.

    Args:
        idle_steps: The training steps that a row must have missed.
        every: The steps between two evictions, each of which reads all the keys. By default, a
            quarter of `idle_steps`.

    Attributes:
        freed: The rows that it has freed so far.
    """

    def __init__(self, idle_steps: int, every: int | None = None) -> None:
        self.idle_steps, self.freed = checks.at_least(1)("idle_steps", idle_steps), 0
        super().__init__(-(-self.idle_steps // 4) if every is None else every)

    def steps_taken(self) -> int:
        return max((table.id_map.steps_seen() for table, _ in evictable(self.model)), default=0)

    def act(self) -> None:
        self.freed += evict(self.model, self.idle_steps)
