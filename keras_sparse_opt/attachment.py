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
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.tensors import Tensor, dtype_of
from keras_sparse_opt.distribute import exchange_rows
from keras_sparse_opt.layers import EmbeddingBag
from keras_sparse_opt.optimizers.row_optimizer import RowOptimizer
from keras_sparse_opt.runtime import backend
from keras_sparse_opt.training.lag import lag_of
from keras_sparse_opt.training.report import DenseGradientWarning

_ATTACHMENT = "_keras_sparse_opt_attachment"


def attach(model: keras.Model) -> None:
    """Gives the dense rule's results at the cost of the batch. Call it after `compile`.

    A stock optimizer is replaced by ours with `lazy=False`, state and all. With one of ours, this
    changes what a step costs and never its result. The idle steps of a row in an `Embedding` or
    an `EmbeddingBag` are put off, and made up for before anything sees that row.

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
    with backend.current().storage.scope_for_state_of(internals.step_variable(optimizer)):
        ours = taken_over(optimizer)
    if backend.current().replicas.needs_set_up():
        _exchange_rows(model, ours)
    if (earlier := vars(model).get(_ATTACHMENT)) and earlier.optimizer is ours:
        return earlier.refresh()
    if earlier:
        earlier.detach()
    internals.swap_optimizer(model, ours)
    vars(model)[_ATTACHMENT] = _Attachment(model, ours)
    if model.train_function is not None:  # a callback may be calling, in the middle of `fit`
        model.make_train_function(force=True)


def _exchange_rows(model: keras.Model, ours: RowOptimizer) -> None:
    """If that is refused, the model keeps its optimizer."""
    before, model.optimizer = model.optimizer, ours
    try:
        exchange_rows(model)
    finally:
        model.optimizer = before


class _Attachment:
    """Replaces methods on the model and its layers themselves, and leaves their classes alone."""

    def __init__(self, model: keras.Model, optimizer: RowOptimizer) -> None:
        self.model, self.optimizer = model, optimizer
        self.replaced: list[tuple[dict[str, Any], str, Any]] = []
        backend.current().steps.hook_trainer(model, optimizer, self.replace)
        self.replace("make_train_function", self.make_train_function)
        self.replace("compile", self.compile)
        self.replace("export", self.export)
        optimizer._ledger.after_build[id(model)] = self.refresh
        self.refresh()

    def replace(self, name: str, wrapper: Callable[..., Any]) -> None:
        own = vars(self.model)
        self.replaced.append((own, name, own.get(name)))
        own[name] = functools.partial(wrapper, getattr(self.model, name))

    def refresh(self) -> None:
        """Finds the layers and tables, some of which may not have existed before."""
        tables = set()
        for layer in internals.layers_in(self.model):
            if isinstance(layer, EmbeddingBag):  # it finds its table's lag by itself
                tables.add(id(internals.table_of(layer)))
            elif type(layer).call is keras.layers.Embedding.call:
                call = vars(layer).setdefault("call", _LookUp(layer))
                if isinstance(call, _LookUp):
                    call.models.add(id(self.model))
                    tables.add(id(internals.table_of(layer)))
        if self.optimizer.built:
            self.optimizer._serve(id(self.model), tables)

    def detach(self) -> None:
        del vars(self.model)[_ATTACHMENT], self.optimizer._ledger.after_build[id(self.model)]
        if self.optimizer.built:
            self.optimizer._serve(id(self.model), None)
        for own, name, before in reversed(self.replaced):
            own.pop(name, None)
            own.update({} if before is None else {name: before})
        for layer in internals.layers_in(self.model):
            if isinstance(call := vars(layer).get("call"), _LookUp):
                call.models.discard(id(self.model))
                if not call.models:
                    del vars(layer)["call"]

    def compile(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.detach()
        return method(*args, **kwargs)

    def export(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.optimizer.catch_up()
        return method(*args, **kwargs)

    def make_train_function(self, method: Callable[..., Any], force: bool = False) -> Any:
        model, optimizer = self.model, self.optimizer
        if model.train_function is not None and not force:
            return method()
        # TensorFlow's trainer builds in the first step, by when the look-ups have been traced.
        if not optimizer.built and all(layer.built for layer in internals.layers_in(model)):
            optimizer.build(model.trainable_variables)
        self.refresh()
        result = method(force=True)
        if not optimizer.built:
            model.train_function = functools.partial(self.first_step, model.train_function)
        return result

    def first_step(self, function: Callable[..., Any], *args: Any) -> Any:
        """It builds the model and takes the whole pass. The second step is traced anew."""
        with warnings.catch_warnings(action="ignore", category=DenseGradientWarning):
            logs = function(*args)
        if self.optimizer.built:
            self.optimizer._warn_again()
            self.model.make_train_function(force=True)
        return logs


class _LookUp:
    """Stands in for the `call` of a stock `Embedding`, for as long as `models` are attached."""

    def __init__(self, layer: keras.layers.Embedding) -> None:
        self.layer, self.models = layer, set[int]()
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
        if layer.lora_enabled or (lag := lag_of(layer.embeddings)) is None:
            return type(layer).call(layer, ids)
        ids = ids if dtype_of(ids) in ("int32", "int64") else ops.cast(ids, "int32")
        return ops.cast(lag.look_up(ids), layer.compute_dtype)
