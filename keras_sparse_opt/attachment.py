"""`attach`, which shows a model's look-ups and training steps to its optimizer."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_sparse_opt.convert import taken_over
from keras_sparse_opt.core import causes, stock
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of
from keras_sparse_opt.deferred import deferred_table_of
from keras_sparse_opt.distribute import exchange_rows
from keras_sparse_opt.layers import EmbeddingBag
from keras_sparse_opt.parts.interface import RowOptimizer, parts_of
from keras_sparse_opt.runtime import backend
from keras_sparse_opt.runtime.patches import Patches
from keras_sparse_opt.training import report

_ATTACHMENT = "_keras_sparse_opt_attachment"


def attach(model: keras.Model) -> None:
    """Gives the dense rule's results at the cost of the batch. Call it after `compile`.

    A stock optimizer becomes ours with `lazy=False`, in place and with all its state. With one of
    ours, this changes what a step costs and never its result. The idle steps of a row in an
    `Embedding` or an `EmbeddingBag` are deferred, and applied before anything sees that row.

    It also does what `exchange_rows` does, keeps look-ups on rows under `torch.compile`, and spares
    the cast of a whole table under a mixed policy, or its copy to another device. It lasts until
    the next `compile`, and nothing of it is saved. Calling it twice is harmless.

    Args:
        model: A model that is compiled with one of our optimizers, or one that `from_keras` knows.

    Example:

    >>> model = keras.Sequential([keras.layers.Embedding(100, 8), keras.layers.Dense(1)])
    >>> model.compile("adamw", "mse")
    >>> kso.attach(model)
    >>> print(isinstance(model.optimizer, kso.AdamW), model.optimizer.lazy)
    True False
    """
    optimizer = getattr(model, "optimizer", None) if isinstance(model, keras.Model) else None
    if optimizer is None:
        raise ValueError(
            f"Expected a compiled `keras.Model`. Received: {model!r}, which has no optimizer. Call "
            "`kso.attach(model)` after `model.compile` or `load_model`."
        )
    own = backend.current()
    with own.storage.scope_for_state_of(internals.step_variable(optimizer)), taken_over(optimizer):
        if own.replicas.needs_set_up():
            exchange_rows(model)
    internals.record_optimizer(model)
    if (earlier := vars(model).get(_ATTACHMENT)) and earlier.optimizer is optimizer:
        return earlier.refresh()
    if earlier:
        earlier.detach()
    _Attachment(model, optimizer)


class _Attachment:
    """Patches one model and its layers, until `detach`."""

    def __init__(self, model: keras.Model, optimizer: RowOptimizer) -> None:
        self.model, self.optimizer, self.parts = model, optimizer, parts_of(optimizer)
        self.backend, self.patches = backend.current(), Patches()
        self.tables: dict[int, Variable] = {}
        self.patches.set(model, _ATTACHMENT, self)
        self.backend.steps.patch_trainer(model, self.parts.host, self.patches)
        self.patches.wrap(model, "make_train_function", self.make_train_function)
        self.patches.wrap(model, "compile", self.compile)
        self.parts.attachments.add(self)
        self.refresh(is_first=True)

    def refresh(self, is_first: bool = False) -> None:
        """Finds the layers and tables, some of which may not have existed before."""
        is_tracing = self.backend.control.is_tracing(internals.step_variable(self.optimizer))
        layers = [] if is_tracing else internals.layers_in(self.model)
        new = [table for table in map(self._patched, layers) if table is not None]
        new = [table for table in new if id(table) not in self.tables]
        stale = _drop_compiled_functions(self.model) if new or is_first else []
        for table in new:
            self.tables[id(table)] = table
            self.backend.guard.watch(table, None, self.patches)
        for updater in self.parts.stepper.updaters():
            updater.deferred.attach(id(self.model), set(self.tables))
        for make in stale:  # a callback may be calling, in the middle of `fit`
            make()
        self._warn_of_stock_optimizers()

    def _patched(self, layer: keras.Layer) -> Variable | None:
        """The layer's table, if its look-ups are ours to see from now on."""
        if isinstance(layer, keras.Model):
            self.patches.share(layer, "export", lambda own: own.wrap(layer, "export", _export))
        if isinstance(layer, EmbeddingBag):  # it asks for its `DeferredTable` by itself
            return internals.table_of(layer)
        call = vars(layer).get("call")
        if type(layer).call is not keras.layers.Embedding.call or not isinstance(
            call, _LookUp | None
        ):
            return None
        self.patches.share(layer, "call", lambda own: own.set(layer, "call", _LookUp(layer)))
        return internals.table_of(layer)

    def _warn_of_stock_optimizers(self) -> None:
        for leaf in stock.leaves_of(self.optimizer):
            if leaf.built and not isinstance(leaf, RowOptimizer):
                for table in stock.trained_by(leaf, list(self.tables.values())):
                    report.warn(table, causes.stock_inner(type(leaf).__name__))

    def detach(self) -> None:
        self.parts.attachments.remove(self)
        for updater in self.parts.stepper.updaters():
            updater.deferred.attach(id(self.model), None)
        self.patches.undo()

    def compile(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.detach()
        return method(*args, **kwargs)

    def make_train_function(self, method: Callable[..., Any], force: bool = False) -> Any:
        model, optimizer = self.model, self.optimizer
        if model.train_function is not None and not force:
            return method()
        model.train_function = None
        # TensorFlow's trainer builds in the first step, by when the look-ups have been traced.
        if not optimizer.built and all(layer.built for layer in internals.layers_in(model)):
            optimizer.build(model.trainable_variables)
        self.refresh()
        result = method(force=True)
        if not optimizer.built:
            model.train_function = functools.partial(self.first_step, [model.train_function])
        return result

    def first_step(self, functions: list[Callable[..., Any]], *args: Any) -> Any:
        """Runs the first step of an unbuilt model densely, then retraces so that later steps stay
        on rows. The function comes in a list, so that its graph can be let go of."""
        with warnings.catch_warnings(action="ignore", category=report.DenseGradientWarning):
            logs = functions[0](*args)
        if self.optimizer.built:
            functions.clear()
            for updater in self.parts.stepper.updaters():
                updater.report.warn_again()
            self.model.make_train_function(force=True)
        return logs


def _export(method: Any, *args: Any, **kwargs: Any) -> Any:
    """A converter may replace the framework's functions while it traces, so catch up before."""
    for table in filter(None, map(deferred_table_of, method.__self__.weights)):
        table.before_access()
    return method(*args, **kwargs)


def _drop_compiled_functions(model: keras.Model) -> list[Callable[[], Any]]:
    """Those of the models in this one, which read its tables unseen. Returns their makers."""
    makers = []
    for each in (layer for layer in internals.layers_in(model) if isinstance(layer, keras.Model)):
        for kind in ("train", "test", "predict"):
            if getattr(each, f"{kind}_function") is not None:
                setattr(each, f"{kind}_function", None)
                makers.append(getattr(each, f"make_{kind}_function"))
    return makers


class _LookUp:
    """Stands in for the `call` of a stock `Embedding`, while its model is attached."""

    def __init__(self, layer: keras.layers.Embedding) -> None:
        self.layer = layer
        self.control, self.storage = backend.current().control, backend.current().storage
        self.is_renewed = backend.current().steps.reuses_traces

    def __call__(self, inputs: Tensor) -> Tensor:
        # Like the bound method that it stands in for, it must then be a new object at each use.
        if self.is_renewed and vars(self.layer).get("call") is self:
            vars(self.layer)["call"] = copy.copy(self)
        return self.control.uncompiled(self.look_up, inputs)

    def look_up(self, ids: Tensor) -> Tensor:
        layer = self.layer
        # The rows are cast, and not the table. LoRA adds to the whole table, in the cast's dtype.
        with contextlib.nullcontext() if layer.lora_enabled else internals.no_autocast():
            return self.storage.call_on_device_of(internals.table_of(layer), self.rows_at, ids)

    def rows_at(self, ids: Tensor) -> Tensor:
        layer = self.layer
        if layer.lora_enabled or (table := deferred_table_of(layer.embeddings)) is None:
            return type(layer).call(layer, ids)
        ids = ids if dtype_of(ids) in ("int32", "int64") else ops.cast(ids, "int32")
        return ops.cast(table.look_up(ids), layer.compute_dtype)
