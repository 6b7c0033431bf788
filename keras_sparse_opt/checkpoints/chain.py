"""Reads an array from the files of a chain, each of which may have some of its rows."""

import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_sparse_opt.checkpoints.changes import Link
from keras_sparse_opt.checkpoints.directory import DamagedError, Directory, Name, chain_of
from keras_sparse_opt.checkpoints.files import Blocks, File
from keras_sparse_opt.state.moving import numpy_dtype, slices_of


class Chain:
    """One checkpoint. A file is opened and checked when it is first needed."""

    def __init__(self, directory: Directory, names: Sequence[Name], is_copied: bool) -> None:
        self.is_copied = is_copied
        self.directory, self.names, self._files = directory, names, dict[Name, File]()
        self.links = [Link(name, directory.stat(name)) for name in names]
        if names[0].parent:
            raise DamagedError(f"save number {names[0].parent}, which it builds on, is missing")
        self.manifest = self.file(len(names) - 1).manifest

    def file(self, place: int) -> File:
        if (name := self.names[place]) not in self._files:
            file = File(self.directory, name, self.is_copied)
            if file.manifest["parent"] != (str(self.names[place - 1]) if place else None):
                raise DamagedError(f"'{name}' builds on '{file.manifest['parent']}', which is gone")
            self._files[name] = file
        return self._files[name]

    def shards(self, only: int | None) -> dict[str, "Chain"]:
        """Returns the chain of each process's shards by its folder, or that of one process."""
        chains = {}
        for number, file in enumerate(self.manifest.get("shards", ())):
            if only in (None, number):
                names = (folder := self.directory.shard(number)).names()
                if str(name := names.get(self.names[-1].serial)) != file or name is None:
                    raise DamagedError(f"'{folder.folder}/{file}' is missing")
                chains[folder.folder] = Chain(folder, chain_of(name, names), self.is_copied)
        return chains

    def close(self) -> None:
        self._files.clear()

    def whole(self, name: str) -> np.ndarray:
        """Returns all of a variable's array, or of another."""
        if name in self.manifest["arrays"]:
            return self.array(name)[...]
        return self.file(len(self.names) - 1).other(name)

    def array(self, name: str, known: int = 0) -> "Array":
        """The reader already has it as of that many of the files."""
        array = Array(self.manifest["arrays"][name])
        for place in reversed(range(known, len(self.names))):
            file = self.file(place)
            if (blocks := file.blocks(name)) is None:
                array.base = file.values(name)
                break
            array.updates.insert(0, (blocks, file.values(name)))
        return array


class Array:
    """A saved array: all its rows as of one file, and those that later files replace.

    Attributes:
        base: It is `None` if the reader has those rows itself.
    """

    def __init__(self, form: dict[str, Any]) -> None:
        self.shape, self.dtype = tuple(form["shape"]), numpy_dtype(form["dtype"])
        self.base: Any = None
        self.updates: list[tuple[Blocks, Any]] = []

    @property
    def row_bytes(self) -> int:
        return max(int(np.prod(self.shape[1:])) * self.dtype.itemsize, 1)

    def __getitem__(self, rows: Any) -> np.ndarray:
        """Takes a slice, or `...` for all."""
        if rows is ... and not self.updates:
            return np.asarray(self.base[()]).view(self.dtype)
        rows = slice(0, self.shape[0]) if rows is ... else rows
        result = self.base[rows].view(self.dtype)
        for blocks, values in self.updates:
            edges = np.array([rows.start // blocks.length, -(-rows.stop // blocks.length)], "int32")
            first, last = blocks.numbers.searchsorted(edges).tolist()
            if first < last:
                ids, newer = self._piece(blocks, values, slice(first, last))
                inside = slice(*ids.searchsorted([rows.start, rows.stop]))
                result[ids[inside] - rows.start] = newer[inside]
        return result

    def updated_rows(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some ids and their rows at a time, from the oldest file on."""
        for blocks, values in self.updates:
            for places in slices_of(len(blocks.numbers), blocks.length * self.row_bytes):
                yield self._piece(blocks, values, places)

    def _piece(self, blocks: Blocks, values: Any, places: slice) -> tuple[np.ndarray, np.ndarray]:
        ids, start = blocks.rows(self.shape[0], places), places.start * blocks.length
        return ids, values[start : start + len(ids)].view(self.dtype)


class Copy:
    """An array in a temporary file. A server keeps a pending table so, as it was stored."""

    def __init__(self, array: Array) -> None:
        self.shape, self.dtype, self.row_bytes = array.shape, array.dtype, array.row_bytes
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for rows in slices_of(self.shape[0], self.row_bytes):
            self._file.write(array[rows].reshape(-1).view("uint8").data)
        self._file.flush()

    def update(self, array: Array) -> None:
        for ids, values in array.updated_rows():
            self._mapped()[ids] = values

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.array(self._mapped()[rows])

    def _mapped(self) -> np.ndarray:
        """Anew each time, so that its pages don't stay with the process."""
        return np.memmap(self._file, self.dtype, "r+", shape=self.shape)
