"""Callbacks that act every so many steps of a run, however many calls of `fit` that has."""

import abc
import collections
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_sparse_opt.core import checks, keras_internals
from keras_sparse_opt.models.eviction import evictable, freed_rows, limits
from keras_sparse_opt.tables.id_maps import Feature
from keras_sparse_opt.tables.keys import Keys

_EVERY = 100  # steps


class Periodic(keras.callbacks.Callback, abc.ABC):
    """Acts every so many steps. It counts batches, as on JAX `self.model` waits for the step."""

    _comes_last = False  # among the callbacks, wherever it is listed; or else it comes first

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
    """Calls `kso.evict` during `fit`, and tells of each table. The step isn't traced again.

    An epoch's logs gain `<layer>/load`, the share of the capacity that is in use at its end, and
    `<layer>/refusals` and `<layer>/evictions`, which count the keys that found no room in it and
    the rows that were freed. A collection has them as `<layer>/<feature>/load`, and so on.

    Args:
        idle_steps: The training steps that a row must have missed.
        every: The steps between two evictions, each of which reads all the keys. By default a
            quarter of `idle_steps`, and with a `max_load` at most 100.
        max_load: The share of its capacity that each table or feature may keep.

    Attributes:
        freed: The rows that it has freed so far.
    """

    def __init__(
        self, idle_steps: int | None = None, every: int | None = None, max_load: float | None = None
    ) -> None:
        checks.optional(checks.at_least(1))("idle_steps", idle_steps)
        (self.idle_steps, self.max_load), self.freed = limits(idle_steps, max_load), 0
        periods = [-(-self.idle_steps // 4)] if self.idle_steps else []
        periods += [] if max_load is None else [_EVERY]
        super().__init__(min(periods) if every is None else every)

    def steps_taken(self) -> int:
        return max((table.id_map.steps_seen() for table, _ in evictable(self.model)), default=0)

    def _parts(self) -> Iterator[tuple[str, Keys, Feature]]:
        """Yields each table or feature, with its name in the logs."""
        for table, _ in evictable(self.model):
            for feature, *_ in table.id_map.layout.groups:
                name = (
                    f"{table.layer.name}/{feature}" if table.id_map.features else table.layer.name
                )
                yield name, table.id_map, feature

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(epoch, logs)
        self._refusals = {name: keys.no_room(feature) for name, keys, feature in self._parts()}
        self._evictions = collections.Counter[str]()

    def act(self) -> None:
        freed = freed_rows(self.model, self.idle_steps, self.max_load)
        for name, keys, feature in self._parts():
            part = keys.layout.rows_of(feature)
            count = int(np.diff(freed[keys].searchsorted([part.start, part.stop]))[0])
            self._evictions[name] += count
            self.freed += count

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for name, keys, feature in () if logs is None else self._parts():
            usage = keys.usage(feature)
            logs[f"{name}/load"] = usage.used / usage.capacity
            logs[f"{name}/refusals"] = float(usage.no_room - self._refusals.get(name, 0))
            logs[f"{name}/evictions"] = float(self._evictions[name])
