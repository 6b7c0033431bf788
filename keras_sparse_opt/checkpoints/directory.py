"""The files of a run: their names, who may add one, and which may go."""

import contextlib
import hashlib
import os
import re
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock
import xxhash

_NAME = re.compile(r"kso-(\d{8})-step(\d+)-on(\d+)-([0-9a-f]{16})\.h5")
_URL = re.compile(r"://|^[a-zA-Z][a-zA-Z0-9+.-]+:(/|$)")  # `Path` drops the second slash
_PARTIAL, _LOCK, _SHARD = "kso-partial", "kso-lock", "kso-shard"

_writers: "weakref.WeakValueDictionary[Path, Directory]" = weakref.WeakValueDictionary()


class DamagedError(ValueError):
    """A file of a chain is missing, or isn't as it was written."""


class Name(NamedTuple):
    """The fields of a checkpoint file's name.

    Attributes:
        serial: It counts the directory's saves from 1.
        parent: The serial of the file that this one builds on, or 0.
    """

    serial: int
    step: int
    parent: int
    checksum: str

    def __str__(self) -> str:
        return f"kso-{self.serial:08}-step{self.step}-on{self.parent}-{self.checksum}.h5"


def checksum_of(file: Any) -> str:
    file.seek(0)
    digest: Any = xxhash.xxh3_64
    return hashlib.file_digest(file, digest).hexdigest()


def chain_of(name: Name, names: Mapping[int, Name]) -> list[Name]:
    """The file after its ancestors, as far back as they exist."""
    chain = [name]
    while chain[0].parent in names and chain[0].parent < chain[0].serial:
        chain.insert(0, names[chain[0].parent])
    return chain


class Directory:
    """A folder of checkpoints, with any number of readers and one writer.

    Attributes:
        seen: The latest serial when this one last saved or restored.
        folder: Its name if it is a shard's folder inside another, and else "".
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not str(path) or _URL.search(str(path)):
            raise ValueError(
                f"`directory` must be a path on a mounted file system. Received: directory={path!r}"
            )
        self.path, self.seen = Path(path).expanduser().resolve(), 0
        self._writing: filelock.BaseFileLock | None = None
        self.folder = ""

    def shard(self, number: int) -> "Directory":
        """Returns the folder for a process's shards. Its files have their checkpoints' serials."""
        inner = Directory(self.path / (folder := f"{_SHARD}{number}"))
        inner.folder = folder
        return inner

    def names(self) -> dict[int, Name]:
        """Returns the files' names by their serial numbers, rising."""
        files = sorted(os.listdir(self.path)) if self.path.exists() else []
        found = filter(None, map(_NAME.fullmatch, files))
        names = (Name(int(each[1]), int(each[2]), int(each[3]), each[4]) for each in found)
        return {name.serial: name for name in names}

    def stat(self, name: Name) -> tuple[int, int] | None:
        """Returns a file's size and time, which change if it is written to or removed."""
        with contextlib.suppress(FileNotFoundError):
            status = (self.path / str(name)).stat()
            return status.st_size, status.st_mtime_ns
        return None

    def claim(self) -> None:
        """Makes this the one writer, until it is released or dropped, or the process ends."""
        latest, other = max(self.names(), default=0), _writers.get(self.path)
        if other is not None and other is not self and self.seen == latest:
            other.release()  # this one has resumed its run, or that has saved nothing
        if self._writing is None:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / _LOCK, timeout=0, thread_local=False)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise self._second_writer("one that is still open") from None
            self._writing, _writers[self.path] = lock, self
        if 0 < self.seen < max(self.names(), default=0):
            self.release()
            raise self._second_writer("a save by another since this one last saved or restored")

    def release(self) -> None:
        if self._writing:
            self._writing.release()
            self._writing = None
            del _writers[self.path]

    def _second_writer(self, received: str) -> RuntimeError:
        return RuntimeError(
            f"Expected one writer to '{self.path}'. Received: {received}. Nothing was written. To "
            "go on with that run, end or `close()` its writer and then `restore()`. Otherwise use "
            "another directory."
        )

    def add(self, name: Name, write: Callable[[IO[bytes]], None]) -> Name:
        """The file gets its name, with its checksum, only once it is whole and on the disk."""
        partial = self.path / _PARTIAL
        try:
            with partial.open("w+b") as file:
                write(file)
                name = name._replace(checksum=checksum_of(file))
                file.flush()
                os.fsync(file.fileno())
            partial.rename(self.path / str(name))
        finally:
            partial.unlink(missing_ok=True)
        self.seen, folder = name.serial, os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        return name

    def prepare(self, serial: int) -> None:
        """Readies a shard's folder for a save, and removes any file of one that never ended."""
        self.path.mkdir(exist_ok=True)
        self._keep([each for each in self.names() if each < serial])

    def prune(self, keep: int) -> None:
        self._keep(serials := list(self.names())[-keep:])
        for path in self.path.glob(f"{_SHARD}*/"):
            Directory(path)._keep(serials)

    def _keep(self, serials: list[int]) -> None:
        """The newest go first, so that a crash here leaves no file without its parent."""
        names = self.names()
        needed = {n for serial in names.keys() & serials for n in chain_of(names[serial], names)}
        for name in reversed(names.values()):
            if name not in needed:
                (self.path / str(name)).unlink(missing_ok=True)
