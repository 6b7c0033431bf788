"""The saved form of an optimizer's state.

Format 1: the arrays under the keys "0", "1", ..., in the order of `optimizer.variables`, and under
"layout" the UTF-8 bytes of a JSON object with the fields of `Layout`.
"""

import json
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

FORMAT = 1

_FIX = (
    "Compile with the optimizer that was saved, or load the weights before `compile` to start with "
    "fresh optimizer state."
)


class Layout(NamedTuple):
    """What the arrays mean.

    Attributes:
        optimizer: The class, for error messages.
        arrays: The role and shape of each array. Roles hold no paths, since those may change.
        built: Whether the optimizer had been built.
        no_decay: The positions of the variables excluded from weight decay, which Keras's
            config leaves out.
    """

    optimizer: str
    arrays: list[tuple[str, list[int]]]
    built: bool
    no_decay: list[int]
    format: int = FORMAT


class Saved(NamedTuple):
    layout: Layout
    arrays: Sequence[Any]


def write(store: MutableMapping[str, Any], saved: Saved) -> None:
    for index, array in enumerate(saved.arrays):
        store[str(index)] = array
    store["layout"] = np.frombuffer(json.dumps(saved.layout._asdict()).encode(), "uint8")


def read(store: Mapping[str, Any], optimizer: str) -> Saved | None:
    """Returns `None` if the file holds no optimizer state."""
    keys = set(store.keys())
    if "layout" not in keys:
        if len(keys) <= 2:  # at most the step count and rate of a stock optimizer
            return None
        raise ValueError(
            f"Expected the saved state of a `kso.{optimizer}`. Received: {len(keys)} arrays from "
            "another library's optimizer. To carry its state over, load it into that optimizer "
            f"and call `kso.from_keras`. Otherwise: {_FIX}"
        )
    fields = json.loads(bytes(np.asarray(store["layout"])))
    if fields["format"] > FORMAT:
        raise ValueError(
            f"Expected optimizer state in format {FORMAT} or earlier. Received: format "
            f"{fields['format']}. Upgrade keras_sparse_opt."
        )
    layout = Layout(**fields)
    return Saved(layout, [store[str(index)] for index in range(len(layout.arrays))])


def check_fit(saved: Saved, own: Layout) -> None:
    """Raises unless the saved arrays are the optimizer's, as far as both have been built."""
    received = [
        (role, list(array.shape))
        for (role, _), array in zip(saved.layout.arrays, saved.arrays, strict=True)
    ]
    count = len(own.arrays) if not own.built else len(received) if not saved.layout.built else None
    for index in range(count or max(len(received), len(own.arrays))):
        ours, theirs = _describe(own.arrays, index), _describe(received, index)
        if ours != theirs:
            raise ValueError(
                f"The saved state of a `{saved.layout.optimizer}` doesn't fit this "
                f"`{own.optimizer}`. Expected as array {index}: {ours}. Received: {theirs}. {_FIX}"
            )


def _describe(arrays: Sequence[tuple[str, list[int]]], index: int) -> str:
    if index >= len(arrays):
        return "nothing"
    role, shape = arrays[index]
    return f"'{role}' of shape {tuple(shape)}"
