"""Finds the rows that have changed, by their fingerprints.

So a step does no work for it, and a write is seen whoever made it.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from keras_sparse_opt.checkpoints.directory import Name
from keras_sparse_opt.checkpoints.files import Blocks
from keras_sparse_opt.core.tensors import Variable, dtype_of
from keras_sparse_opt.state.moving import Held, bytes_of, read_rows, slices_of

Scope: TypeAlias = Callable[[], contextlib.AbstractContextManager[Any]]

_BLOCK_BYTES = 64  # the least that one fingerprint stands for


class Changes:
    """Tracks which blocks of rows have changed since `clear`, in variables with the same rows.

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

    def scan(
        self, variables: Mapping[str, Variable], reading: Scope = contextlib.nullcontext
    ) -> int:
        """Reads them all once, each slice in that scope. Returns how many blocks have changed."""
        from keras_sparse_opt.cpu.fingerprints import compare

        for rows in slices_of(self.size, self.row_bytes, 32):
            blocks = slice(rows.start // self.length, -(-rows.stop // self.length))
            results = self._fingerprints[blocks], self._is_changed[blocks]
            with reading():
                arrays = [read_rows(variable, rows) for variable in variables.values()]
                compare(arrays, self.length, self._keys, *results)
                arrays.clear()  # JAX can't update a variable in place while it has a view
        return int(np.count_nonzero(self._is_changed))

    def blocks(self) -> Blocks:
        return Blocks(np.flatnonzero(self._is_changed).astype("int32"), self.length)

    def clear(self) -> None:
        self._is_changed[:] = False


def form_of(variables: Mapping[str, Variable]) -> dict[str, Any]:
    """Returns each variable's shape and dtype, as a manifest lists them."""
    forms = {name: {"shape": list(v.shape), "dtype": dtype_of(v)} for name, v in variables.items()}
    for name, each in variables.items():
        if isinstance(each, Held) and each.shard.shards > 1:
            forms[name]["shard"] = list(each.shard)
    return forms


class Link(NamedTuple):
    """One file of a chain, with its size and time from when it was written or checked."""

    name: Name
    stat: tuple[int, int] | None

    @property
    def size(self) -> int:
        return self.stat[0] if self.stat else 0


@dataclasses.dataclass
class Trail:
    """What one folder has of the checkpoint that the model was last equal to.

    Attributes:
        chain: The files, from their base on.
        forms: The shape and dtype of each array that was equal to theirs.
    """

    chain: list[Link] = dataclasses.field(default_factory=list)
    forms: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Position:
    """A model that has neither saved nor restored has an empty one.

    Attributes:
        trails: By a shard's folder, or by "" for the directory itself.
        changes: Those of each group of variables, by the name of its first.
    """

    trails: dict[str, Trail] = dataclasses.field(default_factory=dict)
    changes: dict[str, Changes] = dataclasses.field(default_factory=dict)

    def changes_of(self, group: Mapping[str, Variable]) -> Changes:
        """Returns a group's tracker. In a new or reshaped group, all rows count as changed."""
        known = self.changes.get(first := next(iter(group)))
        if known is None or known.form != form_of(group):
            known = self.changes[first] = Changes(group)
        return known
