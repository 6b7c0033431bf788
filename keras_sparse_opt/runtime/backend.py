"""A framework's parts, put together."""

import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Sequence

import keras

from keras_sparse_opt.runtime.bags import Bags
from keras_sparse_opt.runtime.engine import Engine
from keras_sparse_opt.runtime.guard import Guard
from keras_sparse_opt.runtime.interface import Capture, Control, Replicas, Storage
from keras_sparse_opt.runtime.row_access import RowAccess
from keras_sparse_opt.runtime.shards import Shards
from keras_sparse_opt.runtime.steps import Steps
from keras_sparse_opt.runtime.tensor_engines import PortableEngine


@dataclasses.dataclass(eq=False)
class Backend:
    """All that the layers above know of the framework.

    Attributes:
        engines: The framework's own, fastest first. The portable one is added after them.
    """

    capture: Capture
    rows: RowAccess
    control: Control
    replicas: Replicas
    engines: Sequence[Engine]
    guard: Guard
    steps: Steps
    bags: Bags
    shards: Shards = dataclasses.field(default_factory=Shards)

    def __post_init__(self) -> None:
        self.storage = self.rows.storage
        self.engines = [*self.engines, PortableEngine(RowAccess(self.storage))]


@functools.cache
def current_backend() -> Backend:
    """Returns the backend from the package `keras_sparse_opt_<backend>`, or a portable one."""
    name = f"keras_sparse_opt_{keras.backend.backend()}"
    if importlib.util.find_spec(name):
        return importlib.import_module(name).create()
    rows = RowAccess(Storage())
    return Backend(Capture(), rows, Control(), Replicas(), [], Guard(), Steps(), Bags(rows))
