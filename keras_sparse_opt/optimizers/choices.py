"""Reads, from an optimizer's arguments, what they say of each variable."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from keras_sparse_opt.core import keras_internals, per_table
from keras_sparse_opt.core.tensors import Variable, path_of
from keras_sparse_opt.runtime.interface import Storage
from keras_sparse_opt.training.freezing import Frozen
from keras_sparse_opt.training.plans import Choices

PER_TABLE = ("table_l2", "frozen_rows")


def choices_for(optimizer: Any, storage: Storage, variable: Variable, decays: bool) -> Choices:
    if not per_table.is_table(variable, optimizer.tables):
        return Choices(False, decays, None, None)
    l2, rows = (per_table.value_for(n, getattr(optimizer, n), variable) for n in PER_TABLE)
    return Choices(True, decays, l2, Frozen.of(storage, variable, rows) if rows else None)


def check_patterns(optimizer: Any, variables: Sequence[Variable]) -> None:
    paths = [path_of(variable) for variable in variables]
    for pattern in optimizer.tables or ():
        if not any(re.search(pattern, path) for path in paths):
            warnings.warn(f"`tables` pattern {pattern!r} matches none of {paths}.", stacklevel=2)
    tables = [v for v in variables if per_table.is_table(v, optimizer.tables)]
    for name in PER_TABLE:
        argument = getattr(optimizer, name)
        if problem := per_table.unmatched(name, argument, tables):
            # A model must open even if its table was frozen between `compile` and `save`.
            if isinstance(argument, Mapping) and not keras_internals.is_loading_model():
                raise ValueError(problem)
            warnings.warn(problem, stacklevel=2)
