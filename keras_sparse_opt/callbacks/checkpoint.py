"""Checkpoints during `fit`."""

import dataclasses
import functools
import math
import numbers
import os
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras

from keras_sparse_opt.callbacks.feed import Feed, Progress, random_state
from keras_sparse_opt.callbacks.periodic import Periodic
from keras_sparse_opt.checkpoints import Checkpoints
from keras_sparse_opt.checkpoints.directory import Directory
from keras_sparse_opt.checkpoints.inventory import Inventory, check_has_weights
from keras_sparse_opt.checkpoints.run_state import note_batches, rates_of, step_of
from keras_sparse_opt.core import checks, keras_internals, stock
from keras_sparse_opt.state.moving import copy_rows

_MOST_NAMES = 1000


@dataclasses.dataclass
class _Fit:
    """One `fit`, as far as it has come.

    Attributes:
        step: The model's, as of `progress`.
        origin: The directory and its latest save at the start, unless that is of this `fit`.
    """

    progress: Progress
    step: int
    origin: tuple[Path, int] | None

    def at(self, step: int) -> Progress | None:
        """Returns the progress of a model at that step. Another callback may see a call first."""
        assert self.progress.layout
        if (ahead := step - self.step) > (self.progress.layout[1] or 1):
            return None
        return dataclasses.replace(self.progress, batch=self.progress.batch + max(ahead, 0))


# A model that is interrupted before its first save holds that `fit`'s steps itself.
_unfinished: "weakref.WeakKeyDictionary[keras.Model, _Fit]" = weakref.WeakKeyDictionary()


class _DuringFit(Checkpoints):
    """Records in each save how far the running `fit` has come."""

    running: _Fit | None = None
    _has_own_save = False

    def restore(self, step: int | None = None, lock: Any = None) -> int | None:
        self.running = None
        return super().restore(step, lock)

    def resume(self, run: str | None, is_rerun: Callable[[Progress], bool]) -> Progress | None:
        """Restores the latest checkpoint if need be. Returns the progress to go on from, if any.

        Args:
            run: The new `fit`'s name.
            is_rerun: Takes an earlier `fit`'s progress, and says whether the new one is that.
        """
        inventory, now = Inventory(self.model), step_of(self.model)
        fit, resumed = _unfinished.get(self.model), None
        unsaved = fit.at(now) if fit and fit.origin == self._origin() and now >= fit.step else None

        def is_wanted(saved: Mapping[str, Any]) -> bool:
            nonlocal resumed
            is_open = saved["fit"] and not unsaved and run not in saved["finished"]
            resumed = (
                progress if is_open and is_rerun(progress := Progress(**saved["fit"])) else None
            )
            return bool(resumed) or not now or saved["step"] > now

        self.running = None
        self._restore(None, is_wanted)
        self._claim(inventory)
        self._has_own_save = resumed is not None
        return unsaved if unsaved and not self.has_finished(run) and is_rerun(unsaved) else resumed

    def has_finished(self, run: str | None) -> bool:
        return run in self._finished

    def begin(self, progress: Progress) -> None:
        origin = None if self._has_own_save else self._origin()
        self.running = _unfinished[self.model] = _Fit(progress, step_of(self.model), origin)

    def finish(self, run: str | None) -> None:
        self.running, self._fit = None, (0, None)
        _unfinished.pop(self.model, None)
        if run is not None:
            self._finished = [*self._finished, run][-_MOST_NAMES:]
        self.save()

    def _origin(self) -> tuple[Path, int]:
        return self._directory.path, max(self._directory.names(), default=0)

    def _fit_at(self, step: int) -> Any:
        if not (progress := self.running and self.running.at(step)):
            return super()._fit_at(step)
        return vars(progress) | {"random": random_state() if progress.sweep else None}


class Checkpoint(Periodic):
    """Saves `kso.Checkpoints` during `fit` and at its end, and resumes from the latest.

    A `fit` that was interrupted and is run again goes on at the very batch of its last save, and a
    warning says what it skips. Any other `fit` trains all its epochs, on top of the latest
    checkpoint unless the model is already that far. It acts after all other callbacks.

    Args:
        directory: As for `kso.Checkpoints`.
        every: The steps between two saves.
        keep: How many of the latest checkpoints stay.
        run: A name for this `fit`, such as its day. Only a `fit` of the same name is its rerun, and
            if it had finished, that trains nothing. Without a name, the data decide.

    Attributes:
        checkpoints: From the first `fit` on, its `kso.Checkpoints`, for a save of your own.
    """

    _comes_last = True

    def __init__(
        self, directory: str | os.PathLike[str], every: int, keep: int = 3, run: str | None = None
    ) -> None:
        super().__init__(every)
        self.directory, self.keep = Directory(directory).path, checks.at_least(1)("keep", keep)
        if not isinstance(run, str | None):
            raise ValueError(f"`run` must be a string, such as `str(day)`. Received: run={run!r}")
        self.run = run
        self.checkpoints: Any = None

    def steps_taken(self) -> int:
        note_batches(self.model, self._steps)
        return step_of(self.model)

    def on_train_begin(self, logs: Any = None) -> None:
        model, fit = self.model, keras_internals.running_fit()
        if fit is None:
            raise ValueError(
                "Expected `kso.callbacks.Checkpoint` inside Keras's `fit`, whose data it skips. "
                "Received: another loop. Call the methods of `kso.Checkpoints` there."
            )
        super().on_train_begin(logs)
        if self.checkpoints is None or self.checkpoints.model is not model:
            self.checkpoints = _DuringFit(model, self.directory, self.keep)
        check_has_weights(model)
        self._feed = feed = Feed.of(fit)
        self._epochs = fit["epochs"]
        layout = [feed.length, model.steps_per_execution]
        progress = Progress(self.run, fit["initial_epoch"], layout=layout)
        progress.arrays = feed.digest_of_arrays()
        saved = self.checkpoints.resume(self.run, functools.partial(self._is_rerun, progress))
        if self.checkpoints.has_finished(self.run):
            message = f"The `fit` named '{self.run}' has finished already, so this one skips all."
            warnings.warn(message, stacklevel=2)
            return keras_internals.set_first_epoch(model, self._epochs)
        if saved:
            self._go_on(saved, progress, fit["callbacks"])
        self._steps = 0
        self.checkpoints.begin(progress)

    def _is_rerun(self, new: Progress, saved: Progress) -> bool:
        has_its_epoch = (new.first_epoch or 0) <= saved.epoch < self._epochs
        has_other_arrays = None not in (saved.arrays, new.arrays) and saved.arrays != new.arrays
        if saved.run is not None or new.run is not None:
            is_rerun = saved.run == new.run
        elif has_other_arrays or not has_its_epoch:
            is_rerun = False
        else:  # a stream that begins otherwise may only have been shuffled
            has_other_length = not new.arrays and saved.layout not in (None, new.layout)
            is_rerun = not (saved.is_spent or has_other_length) or self._feed.begins_as(saved)
        if not (is_rerun or saved.is_spent):
            warnings.warn(
                f"An earlier `fit` in '{self.directory}' stopped after {saved}. This one has "
                "another name or other data, so it trains on all of its own, and the rest of that "
                "one is left out.",
                stacklevel=2,
            )
        return is_rerun

    def _go_on(self, saved: Progress, progress: Progress, callbacks: Any) -> None:
        model = self.model
        if saved.first_epoch is None:
            saved.first_epoch = progress.first_epoch
        if saved.layout != progress.layout:  # other batches, or a checkpoint in format 1
            saved.batch, saved.sweep = 0, None
        progress.first_epoch, progress.logs = saved.first_epoch, saved.logs
        progress.epoch, progress.batch = saved.epoch, saved.batch
        # In an epoch that is under way, a scheduler must not change the rate a second time.
        restored = [(v, v.numpy().copy()) for _, v in rates_of(model) if saved.batch]

        def set_rates() -> None:
            for variable, value in restored:
                copy_rows(value, variable)

        self._feed.resume(saved, set_rates)
        message = f"Resuming the `fit` in '{self.directory}': it skips all up to {saved}."
        warnings.warn(message, stacklevel=2)
        keras_internals.forget_swap(callbacks)
        keras_internals.set_first_epoch(model, progress.epoch)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(epoch, logs)
        fit = self.checkpoints.running
        if fit.progress.epoch != epoch:
            fit.progress.epoch, fit.progress.batch = epoch, 0
        fit.step = self._steps
        keras_internals.set_first_epoch(self.model, None)  # Keras would keep it for the next `fit`

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        fit, feed = self.checkpoints.running, self._feed
        progress, length = fit.progress, feed.length or math.inf
        done = int(min(batch + 1, length))
        fit.step, progress.batch = fit.step + done - progress.batch, done
        progress.sweep, progress.first_batch = feed.sweep, feed.first_batch
        progress.is_spent = progress.epoch + 1 >= self._epochs and progress.batch >= length
        progress.logs = {n: v for n, v in (logs or {}).items() if isinstance(v, numbers.Real)}
        super().on_train_batch_end(batch, logs)

    def act(self) -> None:
        fit = self.checkpoints.running
        fit.step = self._steps
        self.checkpoints.save()
        if self._feed.length is None and fit.progress.epoch + 1 >= self._epochs:
            self._feed.on_spent = self._save_as_spent

    def _save_as_spent(self) -> None:
        """A stream's end shows only after its last batch, which has just been saved."""
        self.checkpoints.running.progress.is_spent = True
        self.checkpoints.save()

    def on_train_end(self, logs: Any = None) -> None:
        model, checkpoints = self.model, self.checkpoints
        keras_internals.set_first_epoch(model, None)
        try:
            if not checkpoints.has_finished(self.run):
                note_batches(model, self._steps)
                checkpoints.finish(self.run)
            elif any(leaf.use_ema for leaf in stock.leaves_of(model.optimizer)):
                checkpoints.restore()  # as `fit` has just put the moving average in once more
        finally:
            self._feed.close()
            del self._feed
            checkpoints.close()
