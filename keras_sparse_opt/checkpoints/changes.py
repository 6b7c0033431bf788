"""Finds the rows that have changed, by their fingerprints.

So a step does no work for it, and a write is seen whoever made it.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from keras_sparse_opt.checkpoints.files import Blocks
from keras_sparse_opt.checkpoints.inventory import bytes_of
from keras_sparse_opt.core.tensors import Variable, dtype_of
from keras_sparse_opt.runtime import backend

_BLOCK_BYTES = 64  # the least that one fingerprint stands for
_LEAST_SLICE = 2**20  # bytes


def slices_of(size: int, row_bytes: int, share: int) -> Iterator[slice]:
    """Each has at most 1/`share` of a large array's rows, and a power of two of them."""
    length = 2 ** (max(size // share, _LEAST_SLICE // row_bytes, 1).bit_length() - 1)
    return (slice(start, min(start + length, size)) for start in range(0, size, length))


class Changes:
    """Those of some variables that have the same rows, since the last `clear`.

    Attributes:
        length: The rows in a block, which change together.
    """

    def __init__(self, variables: Mapping[str, Variable]) -> None:
        from keras_sparse_opt.cpu.fingerprints import new_keys

        self.form, self.size = form_of(variables), next(iter(variables.values())).shape[0]
        self.row_bytes = sum(map(bytes_of, variables.values())) // self.size
        self.length = 2 ** ((_BLOCK_BYTES - 1) // self.row_bytes).bit_length()
        count, self._keys = -(-self.size // self.length), new_keys(np.random.default_rng())
        self._fingerprints, self._is_changed = np.zeros(count, "int64"), np.ones(count, bool)

    def scan(self, variables: Mapping[str, Variable]) -> int:
        """Reads them all once. Returns the number of blocks that have changed."""
        from keras_sparse_opt.cpu.fingerprints import compare

        to_host = backend.current().storage.to_host
        for rows in slices_of(self.size, self.row_bytes, 32):
            arrays = [to_host(variable, rows) for variable in variables.values()]
            blocks = slice(rows.start // self.length, -(-rows.stop // self.length))
            results = self._fingerprints[blocks], self._is_changed[blocks]
            compare(arrays, self.length, self._keys, *results)
        return int(np.count_nonzero(self._is_changed))

    def blocks(self) -> Blocks:
        return Blocks(np.flatnonzero(self._is_changed).astype("int32"), self.length)

    def clear(self) -> None:
        self._is_changed[:] = False


def form_of(variables: Mapping[str, Variable]) -> dict[str, dict[str, object]]:
    """What a manifest says of each."""
    return {name: {"shape": list(v.shape), "dtype": dtype_of(v)} for name, v in variables.items()}
