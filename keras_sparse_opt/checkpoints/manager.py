"""The public class."""

import errno
import json
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np

from keras_sparse_opt.checkpoints import holders, pending, run_state, writing
from keras_sparse_opt.checkpoints.chain import Chain
from keras_sparse_opt.checkpoints.changes import Position
from keras_sparse_opt.checkpoints.directory import DamagedError, Directory, chain_of
from keras_sparse_opt.checkpoints.files import File
from keras_sparse_opt.checkpoints.inventory import Inventory
from keras_sparse_opt.checkpoints.locking import Lock
from keras_sparse_opt.checkpoints.reading import Copies, Restore
from keras_sparse_opt.checkpoints.run_state import step_of
from keras_sparse_opt.core import checks, interrupts, keras_internals
from keras_sparse_opt.runtime.backend import current_backend

_MOST_METADATA = 2**16  # bytes of JSON
_MOST_STALE_READS = 8


class Checkpoints:
    """Saves the rows that have changed, in such a way that no crash loses an earlier save.

    A checkpoint has all that `save_weights` would, the layers' assets and their seeds. A model with
    no optimizer restores the rest, and so a server can follow a run. If it is quantized, it
    quantizes the weights as they arrive.

    Args:
        model: A built model, with any optimizer or none.
        directory: It is made if need be. Files of other names in it are left alone.
        keep: How many of the latest checkpoints stay.

    Attributes:
        metadata: That of the checkpoint which this object last saved or restored, or `{}`.

    Example:

    >>> import tempfile
    >>> model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(1000, 4)])
    >>> model.compile(kso.Adagrad(), "mse")
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     checkpoints = kso.Checkpoints(model, directory)
    ...     print(checkpoints.restore())
    ...     _ = model.train_on_batch(keras.ops.arange(2), keras.ops.ones((2, 4)))
    ...     print(checkpoints.save({"day": 3}), checkpoints.restore(), checkpoints.metadata)
    None
    1 1 {'day': 3}
    """

    def __init__(
        self, model: keras.Model, directory: str | os.PathLike[str], keep: int = 3
    ) -> None:
        if not isinstance(model, keras.Model):
            raise ValueError(f"`model` must be a `keras.Model`. Received: model={model!r}")
        self.model, self.keep = model, checks.at_least(1)("keep", keep)
        self._directory, self._position = Directory(directory), Position()
        self._copies: dict[str, Copies] = {}
        self.metadata: dict[str, Any] = {}
        self._fit: tuple[int, Any] = 0, None  # the step and the `fit` of the checkpoint restored
        self._finished: list[str] = []  # the names of the `fit`s that have ended
        keras_internals.sync_state(model)
        run_state.note_starts(model)

    def save(self, metadata: Mapping[str, Any] | None = None) -> int:
        """Adds a checkpoint, and returns its step. If it raises, the earlier ones are as they were.

        It refuses a model that has NaN. Under distribution, call it in every process. Each writes
        its own shards, and the first all else.

        Args:
            metadata: Up to 64 KiB that JSON can hold, such as the day. By default it is that of the
                checkpoint before.
        """
        given = None if metadata is None else _checked_metadata(metadata)
        inventory, replicas = Inventory(self.model), current_backend().replicas
        step, first, directory = step_of(self.model), self.model.weights[0], self._directory
        listed, others = holders.gathered(inventory.holders, inventory.names)
        try:
            with pending.as_stored(inventory) as (behind, in_shards):
                is_writer = self._claim(inventory)
                serial = max(directory.names(), default=0) + 1
                facts = {
                    "step": step,
                    "fit": self._fit_at(step),
                    "finished": self._finished,
                    "metadata": _checked_metadata(self.metadata) if given is None else given,
                    "holders": listed,
                    "starts": run_state.starts_of(self.model, inventory.names),
                    **inventory.description(),
                }
                if inventory.spread:
                    facts["shards"] = self._save_shards(inventory, in_shards, serial, step)
                with inventory.shards.together():
                    if is_writer:
                        where = directory, self._position, serial
                        writing.save(inventory, behind, *where, facts, others)
                        directory.prune(self.keep)
        finally:
            if not inventory.spread:
                replicas.wait_for_all(first)
        self._follow(facts)
        return step

    def _save_shards(
        self, inventory: Inventory, behind: pending.Pending, serial: int, step: int
    ) -> list[str]:
        """Returns the name of each process's file, once all are on the disk."""
        shards = inventory.shards
        views, number = shards.gathered((serial, step))
        if len({step for _, step in views}) > 1:
            raise RuntimeError(
                f"Expected all processes at one step. Received: {[step for _, step in views]}. "
                "Nothing was written. Give each the same number of batches."
            )
        with shards.together():
            (folder := self._directory.shard(number)).prepare(serial := views[0][0])
            name = writing.save(
                inventory, behind, folder, self._position, serial, {"step": step}, {}
            )
        return shards.gathered(str(name))[0]

    def restore(
        self, step: int | None = None, lock: AbstractContextManager[Any] | None = None
    ) -> int | None:
        """Loads the latest complete checkpoint, and warns of any that it skips.

        Of the files that this object has saved or restored, it reads only what it has to. If it
        finds none complete, or another model's, it raises and leaves the model as it was.

        Args:
            step: That of a checkpoint to load instead. It raises if there is none.
            lock: One that a server's requests hold too, such as a `threading.Lock`. All is read and
                checked first, and the lock is held for the writes.

        Returns:
            The step, which counts the batches so far, or `None` if there is no checkpoint.
        """
        step = checks.optional(checks.at_least(0))("step", step)
        manifest = self._restore(step, lock=Lock(lock))
        return None if manifest is None else manifest["step"]

    def close(self) -> None:
        """Lets another write to the directory. So does dropping this, or the process's end."""
        self._directory.release()

    def _follow(self, manifest: Mapping[str, Any]) -> None:
        """Takes from a checkpoint what the next one carries on."""
        self.metadata, self._finished = manifest["metadata"], manifest["finished"]
        self._fit = manifest["step"], manifest["fit"]

    def _fit_at(self, step: int) -> Any:
        """Returns where the latest `fit` had come to, if the model has taken no step since."""
        return self._fit[1] if self._fit[0] == step else None

    def _claim(self, inventory: Inventory) -> bool:
        """Returns whether this process writes. It would in time remove another model's files."""
        is_writer = current_backend().replicas.is_chief(self.model.weights[0])
        with inventory.shards.together():
            if is_writer:
                self._claim_directory(inventory)
        return is_writer

    def _claim_directory(self, inventory: Inventory) -> None:
        directory = self._directory
        directory.claim()
        for name in reversed(directory.names().values()) if not directory.seen else ():
            try:
                manifest = File(directory, name).manifest
                inventory.check(manifest, False, "Use another directory.")
                if manifest["step"] <= step_of(self.model):  # and so it isn't starting afresh
                    self._follow(manifest)
                break
            except DamagedError:
                continue
            except ValueError:
                directory.release()
                raise

    def _restore(
        self,
        step: int | None,
        is_wanted: Callable[[Mapping[str, Any]], bool] = lambda _: True,
        lock: Lock = Lock(None),  # noqa: B008
    ) -> Mapping[str, Any] | None:
        """Returns the manifest, also of a checkpoint that isn't wanted and so isn't loaded."""
        chain, restore = self._find(step, is_wanted, lock)
        if chain is None:
            return None
        with interrupts.held_back():
            try:
                self._position = restore.write() if restore else self._position
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
                chain = self._restore_again(step, lock)
            self._follow(chain.manifest)
        if step not in (None, chain.manifest["step"]):
            raise ValueError(
                f"Expected the checkpoint of step {step}. Received: an error, as its writer "
                f"removed it during the restore. The model now has that of step {self._fit[0]}."
            )
        return chain.manifest

    def _restore_again(self, step: int | None, lock: Lock) -> Chain:
        """Writes over a half-written model, from copies of the files, which nobody can remove."""
        self._position, self._copies = Position(), {}
        is_there = step in [name.step for name in self._directory.names().values()]
        chain, restore = self._find(step if is_there else None, lambda _: True, lock, True)
        if not (chain and restore):
            raise OSError(f"'{self._directory.path}' was emptied during a restore. Load another.")
        self._position = restore.write()
        return chain

    def _find(
        self,
        step: int | None,
        is_wanted: Callable[[Mapping[str, Any]], bool],
        lock: Lock,
        is_copied: bool = False,
        tries: int = _MOST_STALE_READS,
    ) -> tuple[Chain | None, Restore | None]:
        """Chooses the checkpoint, and checks all that can be checked before a write."""
        with lock.reading():
            inventory, directory, skipped = Inventory(self.model), self._directory, list[str]()

        def listed() -> Any:  # by the first process, so that all choose alike
            return inventory.shards.gathered(directory.names())[0][0]

        names = listed()
        wanted = [name for name in reversed(names.values()) if step in (None, name.step)]
        if step is not None and not wanted:
            steps = [name.step for name in names.values()]
            raise ValueError(
                f"Expected one of the steps {steps} of '{directory.path}'. Received: step={step}"
            )
        for name in wanted:
            try:
                with inventory.shards.together():
                    chain, restore = Chain(directory, chain_of(name, names), is_copied), None
                    if is_wanted(chain.manifest):
                        restore = Restore(self.model, chain, self._position, self._copies, lock)
                    else:
                        inventory.check(chain.manifest, False, "Use another directory.")
            except OSError as error:  # over NFS, a file that is removed fails its readers
                if error.errno != errno.ESTALE or not tries:
                    raise
                return self._find(step, is_wanted, lock, is_copied, tries - 1)
            except DamagedError as error:
                if listed() != names:  # the writer has removed it, and so has a newer one
                    return self._find(step, is_wanted, lock, is_copied, tries)
                skipped.append(f"That of step {name.step} is damaged: {error}.")
                continue
            if skipped:
                message = f"Going back to the checkpoint of step {name.step} in '{directory.path}'."
                warnings.warn(" ".join([message, *skipped]), stacklevel=4)
            directory.seen = max(names)
            return chain, restore
        if skipped:
            raise ValueError(
                f"Expected a complete checkpoint in '{directory.path}'. Received: none. "
                f"{' '.join(skipped)} Nothing was changed. Move them away to start afresh."
            )
        return None, None


def _checked_metadata(metadata: Any) -> dict[str, Any]:
    """Returns it as a restore will give it."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {key: plain(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufU":
            return value.tolist()
        if isinstance(value, str | int | float | None):
            return value
        raise ValueError(
            "`metadata` must hold only numbers, strings, lists, and dicts whose keys are strings. "
            f"Received: {value!r}. Nothing was written. Convert it, as by `str`."
        )

    if not isinstance(metadata, Mapping):
        raise ValueError(f"`metadata` must be a dict. Received: metadata={metadata!r}")
    if len(text := json.dumps(plain(metadata))) > _MOST_METADATA:
        raise ValueError(
            f"`metadata` must take at most {_MOST_METADATA:,} bytes as JSON. Received: "
            f"{len(text):,}. Nothing was written. Keep more than that in a file of its own."
        )
    return json.loads(text)
