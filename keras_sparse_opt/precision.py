"""Keeps float64 variables in float64.

On JAX and torch, `keras.ops` rounds float64 to float32 unless Keras's `x64_mode` is on. The public
setter also changes JAX's flags for good, so this sets the private variable behind it for the length
of a step. If that is missing, Keras's own mode decides.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from keras.src.backend import config

from keras_sparse_opt.tensors import Variable, dtype_of

_lock = threading.Lock()
_holders = 0


def kept(variables: Sequence[Variable]) -> contextlib.AbstractContextManager[None]:
    is_wide = any(dtype_of(variable) == "float64" for variable in variables)
    return _x64() if is_wide else contextlib.nullcontext()


@contextlib.contextmanager
def _x64() -> Iterator[None]:
    global _holders
    with _lock:
        holds = _holders > 0 or getattr(config, "_X64_MODE", None) == "off"
        if holds:
            _holders += 1
            config._X64_MODE = "explicit_x64"
    try:
        yield
    finally:
        with _lock:
            _holders -= holds
            if holds and not _holders:
                config._X64_MODE = "off"
