"""The saved form of an optimizer's state.

Format 1: the arrays under the keys "0", "1", ..., in the order of `optimizer.variables`, and the
fields of `Layout` as UTF-8 JSON. The optional fields have a key of their own, "details", because
the first release reads no field that it doesn't know under "layout".
"""

import json
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np

FORMAT = 1

_REQUIRED = ("optimizer", "arrays", "built", "no_decay", "format")


class Layout(NamedTuple):
    """Describes saved arrays. A "position" is one in the list that the optimizer was built on.

    Attributes:
        optimizer: The name of the class.
        arrays: The role and shape of each array. Roles hold no paths, since those may change.
        built: Whether the optimizer had been built.
        no_decay: The positions of the variables excluded from weight decay, which Keras's
            config leaves out.
        owners: For each array, the position of the variable that it belongs to, if any.
        paths: Each variable's path, for messages.
        places: Each variable's place in `model.weights`, which freezing a layer doesn't change.
        model_size: The length of `model.weights`.
        idle_decays: By name, the decays that rows with a `last_step` have yet to apply.
        lazy: The optimizer's argument.
    """

    optimizer: str
    arrays: list[tuple[str, list[int]]]
    built: bool
    no_decay: list[int]
    format: int = FORMAT
    owners: list[int | None] | None = None
    paths: list[str] | None = None
    places: list[int] | None = None
    model_size: int | None = None
    idle_decays: dict[str, float] | None = None
    lazy: bool | None = None


def write(store: MutableMapping[str, Any], layout: Layout, arrays: Iterable[Any]) -> None:
    for index, array in enumerate(arrays):
        store[str(index)] = array
    details = layout._asdict()
    required = {name: details.pop(name) for name in _REQUIRED}
    for key, fields in (("layout", required), ("details", details)):
        store[key] = np.frombuffer(json.dumps(fields).encode(), "uint8")


def read_layout(store: Mapping[str, Any]) -> Layout | None:
    """Returns `None` if the store holds no state of an optimizer of ours."""
    keys, fields = set(store.keys()), {}
    if "layout" not in keys:
        return None
    for key in keys & {"layout", "details"}:
        fields.update(json.loads(bytes(np.asarray(store[key]))))
    if fields["format"] > FORMAT:
        raise ValueError(
            f"Expected optimizer state in format {FORMAT} or earlier. Received: format "
            f"{fields['format']}. Upgrade keras_sparse_opt."
        )
    layout = Layout(**{name: value for name, value in fields.items() if name in Layout._fields})
    if lost := [index for index in range(len(layout.arrays)) if str(index) not in keys]:
        raise ValueError(
            f"Expected {len(layout.arrays)} arrays of optimizer state. Received: a damaged file, "
            f"which lacks numbers {lost}. Load the weights before `compile` to do without them."
        )
    return layout
