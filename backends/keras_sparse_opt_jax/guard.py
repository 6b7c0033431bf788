"""Guards lagging variables on JAX, where a step works on values that have left their variables."""

import contextlib
from collections.abc import Callable
from typing import Any

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt.runtime.guard import Guard
from keras_sparse_opt.runtime.interface import Storage


class JaxGuard(Guard):
    is_eager = False

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def serve(self, table: Variable, catch_up: Callable[[], None], in_step: bool) -> None:
        if self.storage.is_current(table):
            with keras_internals.outside_stateless_scope():
                catch_up()

    def catching_up(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def may_lag(self, table: Variable) -> bool:
        return True
