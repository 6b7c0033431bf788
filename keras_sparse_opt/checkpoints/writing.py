"""Saves a model: the rows that have changed, or all of it once the chain is long enough."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from keras_sparse_opt.checkpoints import files
from keras_sparse_opt.checkpoints.changes import Link, Position, Trail, form_of
from keras_sparse_opt.checkpoints.directory import Directory, Name
from keras_sparse_opt.checkpoints.files import Blocks, Part
from keras_sparse_opt.checkpoints.inventory import Inventory, is_small
from keras_sparse_opt.checkpoints.pending import Pending
from keras_sparse_opt.core.tensors import Variable, dtype_of, path_of
from keras_sparse_opt.state.moving import bytes_of, read_rows, slices_of

# A restore reads every file of a chain, and is slower at scattered rows than at a base's.
_MOST_FILES, _MOST_BYTES = 32, 0.4  # after the base, and as a share of it
_SLICES = 128


def save(
    inventory: Inventory,
    pending: Pending,
    directory: Directory,
    position: Position,
    serial: int,
    facts: Mapping[str, Any],
    others: Mapping[str, np.ndarray],
) -> Name:
    """Adds one file. If this raises, the position still knows all that has changed.

    Args:
        directory: A shard's folder gets this process's rows of the arrays that are spread over
            processes, and the directory itself all else.
        facts: They go into the manifest.
        others: The arrays that are no variables.
    """
    for label, array in others.items():
        _checked(array, label, False)
    folder, spread = directory.folder, inventory.spread
    variables = {n: v for n, v in inventory.held.items() if (n in spread) == bool(folder)}
    groups = [group for group in inventory.groups() if group.keys() <= variables.keys()]
    groups += [{name: each} for name, each in pending.variables.items() if not is_small(each)]
    variables |= pending.variables
    old, forms = position.trails.get(folder, Trail()), form_of(variables)
    blocks, owners, size = dict[str, Blocks](), dict[str, str](), 0
    for group in groups:
        changes, first = position.changes_of(group), next(iter(group))
        rows = changes.scan(group) * changes.length
        if all(old.forms.get(name) == forms[name] for name in group) and 2 * rows < changes.size:
            blocks[first], size = changes.blocks(), size + rows * changes.row_bytes
            owners |= dict.fromkeys(group, first)
    size += sum(bytes_of(each) for name, each in variables.items() if name not in owners)
    if not (chain := old.chain if blocks and _can_extend(old.chain, size, directory) else []):
        blocks, owners = {}, {}
    parent = chain[-1].name if chain else None
    manifest = {
        **facts,
        "parent": parent and str(parent),
        "arrays": forms | ({} if folder else inventory.split_forms()),
        "pending": pending.tables,
    }
    parts = {
        name: _changed(each, owners[name], blocks[owners[name]]) if name in owners else _whole(each)
        for name, each in variables.items()
    }
    name = directory.add(
        Name(serial, facts["step"], parent.serial if parent else 0, ""),
        lambda file: files.write(file, manifest, parts, blocks, others),
    )
    # An interrupt from here on makes the next save whole. No other trail of these arrays holds now.
    position.trails = {
        f: t for f, t in position.trails.items() if spread and bool(f) != bool(folder)
    }
    for group in groups:
        position.changes_of(group).clear()
    position.trails[folder] = Trail([*chain, Link(name, directory.stat(name))], forms)
    return name


def _can_extend(chain: list[Link], size: int, directory: Directory) -> bool:
    if not 0 < len(chain) <= _MOST_FILES:
        return False
    is_intact = all(link.stat and link.stat == directory.stat(link.name) for link in chain)
    return is_intact and size + sum(link.size for link in chain[1:]) <= _MOST_BYTES * chain[0].size


def _whole(variable: Variable) -> Part:
    shape, size = tuple(variable.shape), bytes_of(variable)
    slices: Iterable[Any] = [...] if size else []
    if size and shape:
        slices = slices_of(shape[0], size // shape[0], _SLICES)
    pieces = (_read(variable, rows) for rows in slices)
    return Part(pieces, shape, dtype_of(variable))


def _changed(variable: Variable, name: str, blocks: Blocks) -> Part:
    size, count = variable.shape[0], len(blocks.numbers)

    def pieces() -> Iterator[np.ndarray]:
        for places in slices_of(count, blocks.length * bytes_of(variable) // size, _SLICES):
            yield _read(variable, blocks.rows(size, places))

    rows = max(count - 1, 0) * blocks.length + len(blocks.rows(size, slice(-1, None)))
    return Part(pieces(), (rows, *variable.shape[1:]), dtype_of(variable), name)


def _read(variable: Variable, rows: Any) -> np.ndarray:
    values = read_rows(variable, rows)
    return _checked(values, path_of(variable), variable.trainable)


def _checked(values: np.ndarray, name: str, is_trained: bool) -> np.ndarray:
    """Raises for what a run that has diverged holds. A bias of -inf may mask a class."""
    if "float" not in values.dtype.name or not values.size:
        return values
    with np.errstate(invalid="ignore"):
        largest = (values.astype("float32") if values.itemsize < 4 else values).max()
    if np.isnan(largest) or (is_trained and largest == np.inf):
        raise ValueError(
            f"Expected finite numbers to save. Received: {largest} in '{name}'. Nothing was "
            "written, so the checkpoint before stays the latest. Look for a bad label or too high "
            "a rate, and `restore()`."
        )
    return values
