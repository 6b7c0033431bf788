"""A framework's parts, put together."""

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
from keras_sparse_opt.runtime.steps import Steps
from keras_sparse_opt.runtime.tensor_engines import PortableEngine


class Backend:
    """All that the layers above know of the framework.

    Attributes:
        engines: The framework's own, fastest first, and then the portable one.
    """

    def __init__(
        self,
        capture: Capture,
        rows: RowAccess,
        control: Control,
        replicas: Replicas,
        engines: Sequence[Engine],
        guard: Guard,
        steps: Steps,
        bags: Bags,
    ) -> None:
        self.guard, self.steps, self.bags = guard, steps, bags
        self.capture, self.control, self.replicas = capture, control, replicas
        self.rows, self.storage = rows, rows.storage
        self._portable = PortableEngine(RowAccess(self.storage))
        self.engines = [*engines, self._portable]

    def rows_on(self, forced: str) -> RowAccess:
        """The row access for the parts of a step that are outside the engines."""
        return self._portable.rows if forced == self._portable.path else self.rows


@functools.cache
def current() -> Backend:
    """What the package `keras_sparse_opt_<backend>` creates, or else a portable backend."""
    name = f"keras_sparse_opt_{keras.backend.backend()}"
    if importlib.util.find_spec(name):
        return importlib.import_module(name).create()
    rows = RowAccess(Storage())
    return Backend(Capture(), rows, Control(), Replicas(), [], Guard(), Steps(), Bags(rows))
