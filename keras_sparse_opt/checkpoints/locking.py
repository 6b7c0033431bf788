"""Keeps a restore's writes short, and apart from the requests that a threaded server is serving."""

import contextlib
import pickle
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from keras_sparse_opt.runtime.backend import current_backend

# A function that writes to the model, and the arrays to call it with.
Write: TypeAlias = tuple[Callable[..., None], tuple[np.ndarray, ...]]

_IN_MEMORY = 2**26  # bytes of writes that wait for the lock; more go to a temporary file
_TURN = 1e-3  # seconds


class Lock:
    """A caller's lock, which the requests hold too, or none."""

    def __init__(self, given: Any) -> None:
        # A generator's scope can be entered only once.
        is_spent = isinstance(given, contextlib._GeneratorContextManager)
        if is_spent or not isinstance(given, contextlib.AbstractContextManager | None):
            raise ValueError(
                "`lock` must be usable in one `with` after another, as a `threading.Lock` is. "
                f"Received: lock={given!r}"
            )
        self.given = given

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """The scope of a short read of the model, which only on JAX must keep requests out."""
        if self.given is None or not current_backend().storage.is_donated:
            yield
            return
        with self.given:
            yield
        time.sleep(_TURN)  # or the next read would take the lock before a request that is waiting

    @contextlib.contextmanager
    def writing(self, writes: Iterable[Write]) -> Iterator[Iterable[Write]]:
        """Works out all the writes and sets them aside, and only then takes the lock."""
        if self.given is None:
            yield writes
            return
        with tempfile.SpooledTemporaryFile(_IN_MEMORY) as file:
            functions = []
            for function, arrays in writes:
                functions.append(function)
                pickle.dump(arrays, file, pickle.HIGHEST_PROTOCOL)
            file.seek(0)
            with self.given:
                yield ((function, pickle.load(file)) for function in functions)
