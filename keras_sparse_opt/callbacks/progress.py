"""How far a `fit` has come, as a checkpoint records it."""

import base64
import dataclasses
import random
from typing import Any

import numpy as np

from keras_sparse_opt.runtime import backend


@dataclasses.dataclass
class Progress:
    """The manifest's `fit`. docs/checkpoints.md describes the fields."""

    run: str | None = None
    first_epoch: int | None = None
    epoch: int = 0
    batch: int = 0
    layout: list[int | None] | None = None
    is_spent: bool = False
    logs: dict[str, float] = dataclasses.field(default_factory=dict)
    arrays: str | None = None
    first_batch: str | None = None
    sweep: dict[str, Any] | None = None
    random: list[Any] | None = None

    def __str__(self) -> str:
        return f"batch {self.batch} of epoch {self.epoch + 1}"


def random_state() -> list[Any]:
    """Returns that of Python's, NumPy's and the framework's global generators, for JSON."""
    version, words, gauss = random.getstate()
    numpy: Any = np.random.get_state(legacy=False)
    twister = numpy["state"] if numpy["bit_generator"] == "MT19937" else {"key": [], "pos": 0}
    parts = [np.array(each, "<u4").tobytes() for each in (words, twister["key"])]
    parts.append(backend.current().storage.random_state())
    return [version, gauss, twister["pos"], *(base64.b64encode(each).decode() for each in parts)]


def set_random_state(state: list[Any]) -> None:
    version, gauss, position, *texts = state
    words, key, framework = map(base64.b64decode, texts)
    random.setstate((version, tuple(np.frombuffer(words, "<u4").tolist()), gauss))
    if key:
        np.random.set_state(("MT19937", np.frombuffer(key, np.uint32), position, 0, 0.0))
    backend.current().storage.set_random_state(framework)
