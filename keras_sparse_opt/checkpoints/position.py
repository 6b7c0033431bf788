"""The checkpoint that a model was last equal to, and what has changed since."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from keras_sparse_opt.checkpoints.changes import Changes, form_of
from keras_sparse_opt.checkpoints.directory import Name
from keras_sparse_opt.core.tensors import Variable


class Link(NamedTuple):
    """One file of a chain, with `Directory.stamp` from when it was written or checked."""

    name: Name
    stamp: tuple[int, int] | None

    @property
    def size(self) -> int:
        return self.stamp[0] if self.stamp else 0


@dataclasses.dataclass
class Position:
    """A model that has neither saved nor restored has an empty one.

    Attributes:
        chain: The checkpoint's files, from its base on.
        forms: The shape and dtype of each array that was equal to the checkpoint's.
        changes: Those of each group of variables, by the name of its first.
    """

    chain: list[Link] = dataclasses.field(default_factory=list)
    forms: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    changes: dict[str, Changes] = dataclasses.field(default_factory=dict)

    def changes_of(self, group: Mapping[str, Variable]) -> Changes:
        """Those of a group that is new, or has another form, are all its rows."""
        known = self.changes.get(first := next(iter(group)))
        if known is None or known.form != form_of(group):
            known = self.changes[first] = Changes(group)
        return known
