"""The public class."""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_sparse_opt.checkpoints import pending, writing
from keras_sparse_opt.checkpoints.chain import Chain
from keras_sparse_opt.checkpoints.directory import DamagedError, Directory, chain_of
from keras_sparse_opt.checkpoints.files import File
from keras_sparse_opt.checkpoints.inventory import Inventory, step_of
from keras_sparse_opt.checkpoints.position import Position
from keras_sparse_opt.checkpoints.reading import Copies, Restore
from keras_sparse_opt.core import checks
from keras_sparse_opt.runtime import backend


class Checkpoints:
    """Saves the rows that have changed, in such a way that no crash loses an earlier save.

    A checkpoint has the model's weights, its optimizer's state and its seeds. A model with no
    optimizer restores the weights alone, and so a server can follow a run.

    Args:
        model: A built model, with any optimizer or none.
        directory: It is made if need be. Files of other names in it are left alone.
        keep: How many of the latest checkpoints stay.

    Example:

    >>> import tempfile
    >>> model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(1000, 4)])
    >>> model.compile(kso.Adagrad(), "mse")
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     checkpoints = kso.Checkpoints(model, directory)
    ...     print(checkpoints.restore())
    ...     _ = model.train_on_batch(keras.ops.arange(2), keras.ops.ones((2, 4)))
    ...     print(checkpoints.save(), checkpoints.restore())
    None
    1 1
    """

    def __init__(
        self, model: keras.Model, directory: str | os.PathLike[str], keep: int = 3
    ) -> None:
        if not isinstance(model, keras.Model):
            raise ValueError(f"`model` must be a `keras.Model`. Received: model={model!r}")
        self.model, self.keep = model, checks.at_least(1)("keep", keep)
        self._directory, self._position, self._copies = Directory(directory), Position(), Copies()

    def save(self) -> int:
        """Adds a checkpoint, and returns its step. If it raises, the earlier ones are as they were.

        Under distribution, call it in every process. One of them writes.
        """
        return self._save(None)

    def restore(self, step: int | None = None) -> int | None:
        """Loads the latest complete checkpoint, and warns of any that it skips.

        Of the files that this object has saved or restored, it reads only what it has to. If it
        finds none complete, or another model's, it raises and leaves the model as it was.

        Args:
            step: That of a checkpoint to load instead. It raises if there is none.

        Returns:
            The step, which counts the batches so far, or `None` if there is no checkpoint.
        """
        manifest = self._restore(checks.optional(checks.at_least(0))("step", step))
        return None if manifest is None else manifest["step"]

    def close(self) -> None:
        """Lets another write to the directory. So does dropping this, or the process's end."""
        self._directory.release()

    def _save(self, epoch: int | None) -> int:
        """`epoch` is the one at which a `fit` that this interrupts would go on."""
        inventory, replicas = Inventory(self.model), backend.current().replicas
        step, first = step_of(self.model), self.model.weights[0]
        for variable in inventory.variables.values():
            replicas.check_whole(variable)
        try:
            with pending.as_stored(inventory) as behind:
                if self._claim(inventory):
                    facts, directory = {"step": step, "epoch": epoch}, self._directory
                    self._position = writing.save(
                        inventory, behind, directory, self._position, facts
                    )
                    directory.prune(self.keep)
        finally:
            replicas.wait_for_all(first)
        return step

    def _claim(self, inventory: Inventory) -> bool:
        """Returns whether this process writes. It would in time remove another model's files."""
        directory = self._directory
        if not backend.current().replicas.is_chief(self.model.weights[0]):
            return False
        directory.claim()
        for name in reversed(directory.names().values()) if not directory.seen else ():
            try:
                inventory.check(File(directory, name).manifest, False, "Use another directory.")
                break
            except DamagedError:
                continue
            except ValueError:
                directory.release()
                raise
        return True

    def _restore(
        self, step: int | None, is_wanted: Callable[[Mapping[str, Any]], bool] = lambda _: True
    ) -> Mapping[str, Any] | None:
        """Returns the manifest, also of a checkpoint that isn't wanted and so isn't loaded."""
        inventory, directory, skipped = Inventory(self.model), self._directory, list[str]()
        names = directory.names()
        wanted = [name for name in reversed(names.values()) if step in (None, name.step)]
        if step is not None and not wanted:
            steps = [name.step for name in names.values()]
            raise ValueError(
                f"Expected one of the steps {steps} of '{directory.path}'. Received: step={step}"
            )
        for name in wanted:
            try:
                chain = Chain(directory, chain_of(name, names))
                restore = None
                if is_wanted(chain.manifest):
                    restore = Restore(inventory, chain, self._position, self._copies)
            except DamagedError as error:
                if directory.names() != names:  # the writer has removed it, and so has a newer one
                    return self._restore(step, is_wanted)
                skipped.append(f"That of step {name.step} is damaged: {error}.")
                continue
            if skipped:
                message = f"Going back to the checkpoint of step {name.step} in '{directory.path}'."
                warnings.warn(" ".join([message, *skipped]), stacklevel=3)
            if restore:
                self._position = restore.write()
            else:
                inventory.check(chain.manifest, False, "Use another directory.")
            directory.seen = max(names)
            return chain.manifest
        if skipped:
            raise ValueError(
                f"Expected a complete checkpoint in '{directory.path}'. Received: none. "
                f"{' '.join(skipped)} Nothing was changed. Move them away to start afresh."
            )
        return None
