"""Checkpoints during `fit`."""

import os
from collections.abc import Mapping
from typing import Any

import keras

from keras_sparse_opt.callbacks.periodic import Periodic
from keras_sparse_opt.checkpoints import Checkpoints
from keras_sparse_opt.checkpoints.directory import Directory
from keras_sparse_opt.checkpoints.inventory import Inventory, step_of
from keras_sparse_opt.core import checks, keras_internals


class _DuringFit(Checkpoints):
    def resume(self) -> int | None:
        """Returns the epoch at which an interrupted `fit` goes on."""
        inventory, now = Inventory(self.model), step_of(self.model)

        def is_wanted(saved: Mapping[str, Any]) -> bool:
            is_interrupted = saved["epoch"] is not None and saved["step"] != now
            return not now or saved["step"] > now or is_interrupted

        saved = self._restore(None, is_wanted)
        self._claim(inventory)
        return None if saved is None else saved["epoch"]

    def save_within(self, epoch: int) -> None:
        self._save(epoch)


class Checkpoint(Periodic):
    """Saves `kso.Checkpoints` during `fit` and at its end, and resumes from the latest.

    A `fit` that was interrupted goes on at the start of the epoch that it was in, so it sees some
    of that epoch's batches again. After one that finished, the next has all its own epochs. The
    model is left as it is if it is at the checkpoint's step, or beyond a finished one's.

    Args:
        directory: As for `kso.Checkpoints`.
        every: The steps between two saves.
        keep: How many of the latest checkpoints stay.

    Attributes:
        checkpoints: From the first `fit` on, its `kso.Checkpoints`, for a save of your own.
    """

    def __init__(self, directory: str | os.PathLike[str], every: int, keep: int = 3) -> None:
        super().__init__(every)
        self.directory, self.keep = Directory(directory).path, checks.at_least(1)("keep", keep)
        self.checkpoints: Any = None
        self._epoch = 0

    def steps_taken(self) -> int:
        return step_of(self.model)

    def on_train_begin(self, logs: Any = None) -> None:
        model: keras.Model = self.model
        if self.checkpoints is None or self.checkpoints.model is not model:
            self.checkpoints = _DuringFit(model, self.directory, self.keep)
        keras_internals.set_first_epoch(model, self.checkpoints.resume())
        super().on_train_begin(logs)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(epoch, logs)
        self._epoch = epoch
        keras_internals.set_first_epoch(self.model, None)  # Keras would keep it for the next `fit`

    def act(self) -> None:
        steps = self.params.get("steps")
        self.checkpoints.save_within(self._epoch + bool(steps and self._batch + 1 >= steps))

    def on_train_end(self, logs: Any = None) -> None:
        keras_internals.set_first_epoch(self.model, None)
        self.checkpoints.save()
        self.checkpoints.close()
