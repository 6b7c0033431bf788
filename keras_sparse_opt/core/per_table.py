"""Arguments that take one value for all tables, or a dict from path patterns to values."""

import re
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_sparse_opt.core import checks
from keras_sparse_opt.core.checks import Check
from keras_sparse_opt.core.tensors import Variable, is_tensor_or_variable, path_of


def is_table(variable: Variable, patterns: Sequence[str] | None) -> bool:
    path = path_of(variable)
    is_named = path.rpartition("/")[2] == "embeddings"
    is_matched = any(re.search(pattern, path) for pattern in patterns or ())
    return len(variable.shape) > 0 and (is_named or is_matched)


def each(check: Check) -> Check:
    """A dict comes back read-only, since a change inside it would go unnoticed."""

    def checked(name: str, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return checks.optional(check)(name, value)
        patterns = checks.patterns(f"{name}.keys()", list(value))
        return types.MappingProxyType(
            {p: check(f"{name}[{p!r}]", v) for p, v in zip(patterns, value.values(), strict=True)}
        )

    return checked


def value_for(name: str, argument: Any, table: Variable) -> Any:
    """Returns an argument's value for one table, or `None` if it leaves that table out."""
    if not isinstance(argument, Mapping):
        return argument
    found = [pattern for pattern in argument if re.search(pattern, path_of(table))]
    if len(found) > 1:
        raise ValueError(
            f"Expected at most one pattern of `{name}` to match '{path_of(table)}'. Received: "
            f"{found}, which all do. Make them narrower."
        )
    return argument[found[0]] if found else None


def unmatched(name: str, argument: Any, tables: Sequence[Variable]) -> str:
    """An error message if some of the argument would reach no table, or else an empty string."""
    paths, fix = [path_of(table) for table in tables], "name its variable in `tables=[...]`"
    if not isinstance(argument, Mapping):
        is_idle = argument is not None and not paths
        return f"Expected a table for `{name}`. Received: none. Drop it, or {fix}." * is_idle
    lone = [pattern for pattern in argument if not any(re.search(pattern, p) for p in paths)]
    return (
        f"Expected each pattern of `{name}` to match one of the tables, {paths}. Received: {lone}. "
        f"Correct the pattern, or {fix}."
    ) * bool(lone)


def id_vector(name: str, value: Any, low: int, any_shape: bool = False) -> np.ndarray:
    given = ops.convert_to_numpy(value) if is_tensor_or_variable(value) else value
    ids = np.atleast_1d(sorted(given) if isinstance(given, set | frozenset) else given)
    if not (any_shape or ids.ndim == 1) or (
        ids.size and (ids.dtype.kind not in "iu" or ids.min() < low)
    ):
        raise ValueError(
            f"`{name}` must be a list of integers from {low} up. Received: {name}={ids!r}"
        )
    ids = np.minimum(ids, 2**62) if ids.dtype == "uint64" else ids  # it must not wrap round
    return ids.ravel().astype("int64")


def row_set(name: str, value: Any) -> range | tuple[int, ...]:
    """Distinct ids, in rising order."""
    if isinstance(value, range) and min(value[:1], default=0) >= 0 and value.step > 0:
        return value
    return tuple(np.unique(id_vector(name, value, 0)).tolist())
