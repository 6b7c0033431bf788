"""One checkpoint's file, in chain format 2 or 1. docs/checkpoints.md describes it."""

import contextlib
import json
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from typing import IO, Any, NamedTuple

import h5py
import ml_dtypes
import numpy as np

from keras_sparse_opt.checkpoints.directory import DamagedError, Directory, Name, checksum_of
from keras_sparse_opt.state.moving import numpy_dtype

FORMAT = 2


def _stored_dtype(name: str) -> np.dtype[Any]:
    """HDF5 lacks bfloat16 and its kin, so their bits are stored."""
    dtype = numpy_dtype(name)
    return np.dtype(f"u{dtype.itemsize}") if hasattr(ml_dtypes, name) else dtype


class Part(NamedTuple):
    """The rows of one array that go into a file.

    Attributes:
        pieces: Its rows, or those of its blocks, in order. A scalar is one piece.
        shape: That of all pieces together.
        blocks: The name of the list of blocks that it has, unless it is whole.
    """

    pieces: Iterable[np.ndarray]
    shape: tuple[int, ...]
    dtype: str
    blocks: str | None = None


class Blocks(NamedTuple):
    """Runs of `length` rows. Number n starts at row n * `length`, and `numbers` rise."""

    numbers: np.ndarray
    length: int

    def rows(self, size: int, places: slice = slice(None)) -> np.ndarray:
        """Returns the row ids in some of the blocks. A table's last block may be short."""
        rows = (self.numbers[places, None] * self.length + np.arange(self.length)).ravel()
        return rows[rows < size]


def write(
    file: IO[bytes],
    manifest: Mapping[str, Any],
    parts: Mapping[str, Part],
    blocks: Mapping[str, Blocks],
    others: Mapping[str, np.ndarray],
) -> None:
    """Writes one file. `others` are the arrays that are no variables, and so always whole."""
    with h5py.File(file, "w") as store:
        store["manifest"] = np.frombuffer(json.dumps({"format": FORMAT, **manifest}).encode(), "u1")
        for name, each in blocks.items():
            store.create_dataset(f"blocks/{name}", data=each.numbers).attrs["length"] = each.length
        for name, array in others.items():
            if hasattr(ml_dtypes, dtype := array.dtype.name):
                store.create_dataset(name, data=array.view(_stored_dtype(dtype))).attrs["as"] = (
                    dtype
                )
            else:
                store[name] = array
        for name, part in parts.items():
            dataset, start = store.create_dataset(name, part.shape, _stored_dtype(part.dtype)), 0
            if part.blocks:
                dataset.attrs["blocks"] = part.blocks
            for piece in part.pieces:
                place = slice(start, start := start + len(piece)) if part.shape else ()
                dataset[place] = piece.view(dataset.dtype)


class File:
    """A file that has passed its checksum. It stays open, so the writer may remove it meanwhile.

    That doesn't hold over NFS. With `is_copied` it is read from a temporary copy, where it does.
    """

    def __init__(self, directory: Directory, name: Name, is_copied: bool = False) -> None:
        self.name, self._blocks = name, dict[str, Blocks]()
        opened = contextlib.ExitStack()
        weakref.finalize(self, opened.close)
        try:
            file: IO[bytes] = opened.enter_context((directory.path / str(name)).open("rb"))
        except FileNotFoundError:
            raise DamagedError(f"'{name}' is missing") from None
        if is_copied:
            source, file = file, opened.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(source, file)
        if checksum_of(file) != name.checksum:
            raise DamagedError(f"'{name}' fails its checksum")
        self._store = store = opened.enter_context(h5py.File(file, "r"))
        self.manifest = json.loads(store["manifest"][()].tobytes())
        if self.manifest["format"] > FORMAT:
            raise ValueError(
                f"Expected a checkpoint in format {FORMAT} or earlier. Received: '{name}', in "
                f"format {self.manifest['format']}. Upgrade keras_sparse_opt."
            )
        if self.manifest["format"] == 1:
            epoch = self.manifest.pop("epoch")
            fit = None if epoch is None else {"epoch": epoch}
            self.manifest |= {"fit": fit, "finished": [], "metadata": {}, "starts": {}}
            self.manifest["holders"] = None

    def other(self, name: str) -> np.ndarray:
        """Returns an array that is no variable."""
        array, dtype = np.array(self._store[name]), self._store[name].attrs.get("as")
        return array.view(numpy_dtype(dtype)) if dtype else array

    def values(self, name: str) -> Any:
        """The array as it is stored, which reads only the rows that are asked of it."""
        return self._store[name]

    def blocks(self, name: str) -> Blocks | None:
        """Returns the blocks of an array that the file has, or `None` if it has all."""
        if (group := self._store[name].attrs.get("blocks")) is None:
            return None
        if group not in self._blocks:
            numbers = self._store[f"blocks/{group}"]
            self._blocks[group] = Blocks(numbers[()], int(numbers.attrs["length"]))
        return self._blocks[group]
