"""`attach`, which shows a model's look-ups and steps to its optimizer, and its undoing."""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_sparse_opt.core import causes, checks, interrupts, per_table, stock
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.shards import shard_of
from keras_sparse_opt.core.tensors import Variable, is_schedule, path_of
from keras_sparse_opt.deferred.lookups import watch_look_ups
from keras_sparse_opt.deferred.table import deferred_tables_of
from keras_sparse_opt.layers.base import TableLayer
from keras_sparse_opt.layers.sampled_softmax import SampledSoftmax
from keras_sparse_opt.models.conversion import (
    check_revertible,
    revert,
    taken_over,
    unknown_error,
    why_unknown,
)
from keras_sparse_opt.optimizers.interface import (
    RowOptimizer,
    host_of,
    make_ready,
    stores_in,
    updaters_in,
)
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.patches import Patches
from keras_sparse_opt.tables.quantizing import watch_quantize
from keras_sparse_opt.tables.table import Table
from keras_sparse_opt.training import report

_ATTACHMENT, _EXCHANGE = "_keras_sparse_opt_attachment", "_keras_sparse_opt_exchange"
_NO_SCOPE = contextlib.nullcontext()


@interrupts.held_back()
def attach(model: keras.Model, tables: Sequence[str] | None = None) -> None:
    """Gives the dense rule's results at the cost of the batch. Call it after `compile`.

    A stock optimizer becomes ours with `lazy=False`, in place and with all its state. `Muon`,
    `ScheduleFreeAdamW` and `Adafactor` keep their class. With one of ours, this changes what a step
    costs and never its result. The idle steps of a table's row are deferred, and applied before
    anything sees that row. Any layer may look the rows up, through `Embedding`, `EmbeddingBag` or
    `keras.ops.take(table, ids, axis=0)`.

    It also does what `exchange_rows` does, keeps look-ups on rows under `torch.compile`, and spares
    the cast of a whole table under a mixed policy, or its copy to another device. It lasts until
    the next `compile` or `detach`, and nothing of it is saved. Calling it twice is harmless.

    Args:
        model: A model that is compiled with one of our optimizers, or any of Keras's but `Lamb`.
        tables: Regular expressions that are added to the optimizer's `tables`, to find the paths of
            tables that aren't named `embeddings`.

    Example:

    >>> model = keras.Sequential([keras.layers.Embedding(100, 8), keras.layers.Dense(1)])
    >>> model.compile("adamw", "mse")
    >>> kso.attach(model)
    >>> print(isinstance(model.optimizer, kso.AdamW), model.optimizer.lazy)
    True False
    """
    optimizer, backend = _optimizer_of(model, "attach"), current_backend()
    _check_known(model, tables or [])
    scope = backend.storage.scope_for_state_of(internals.step_variable(optimizer))
    with scope, taken_over(optimizer, _patterns_by_optimizer(model, tables or [])):
        if backend.replicas.needs_set_up():
            exchange_rows(model)
    internals.record_optimizer(model)
    watch_quantize()
    if (earlier := vars(model).get(_ATTACHMENT)) and earlier.optimizer is optimizer:
        return earlier.refresh()
    if earlier:
        earlier.detach()
    _Attachment(model, optimizer)


@interrupts.held_back()
def detach(model: keras.Model) -> None:
    """Undoes `attach`, and turns the optimizer into Keras's own, in place and with all its state.

    A file that is saved afterwards opens and resumes without this package. If Keras lacks the rule
    or one of its options, this raises and changes nothing.

    Args:
        model: A compiled model, attached or not.

    Example:

    >>> model = keras.Sequential([keras.layers.Embedding(100, 8), keras.layers.Dense(1)])
    >>> model.compile("adamw", "mse")
    >>> kso.attach(model)
    >>> kso.detach(model)
    >>> print(isinstance(model.optimizer, keras.optimizers.AdamW))
    True
    """
    optimizer = _optimizer_of(model, "detach")
    check_revertible(optimizer)
    if sharded := [each.path for each in model.trainable_weights if shard_of(each)]:
        raise ValueError(
            f"Expected no sharded table, which only our optimizers train. Received: {sharded}. "
            "Nothing was changed. Restore a checkpoint on one device, and detach there."
        )
    make_ready(optimizer, model, "`detach`")
    for attachment in {each for s in stores_in(optimizer) for each in s.optimizer._attachments}:
        attachment.detach()
    vars(model).pop(_EXCHANGE, Patches()).undo()
    scope = current_backend().storage.scope_for_state_of(internals.step_variable(optimizer))
    with internals.remaking_functions(model), scope:
        revert(optimizer)
    layers = [
        each for each in internals.layers_in(model) if isinstance(each, TableLayer | SampledSoftmax)
    ]
    if names := {layer.name: type(layer).__name__ for layer in layers}:
        warnings.warn(
            f"Loading this model still needs keras_sparse_opt, for the layers {names}. An export "
            "of it doesn't.",
            stacklevel=2,
        )


def exchange_rows(model: keras.Model) -> None:
    """Makes torch's replicas exchange the rows that they looked up, and not whole tables.

    Call it on every rank, after `compile` and before the first `fit`, `evaluate` or `predict`. It
    takes the model's tables out of `DistributedDataParallel`'s hands, and gives all ranks the
    first rank's values. In a single process it does nothing, nor on TensorFlow and JAX, which
    exchange rows by themselves.

    Args:
        model: A built model, compiled with one of our optimizers.
    """
    optimizer = getattr(model, "optimizer", None)
    if not isinstance(optimizer, RowOptimizer) or not model.built:
        raise ValueError(
            "Expected a built model that is compiled with an optimizer from keras_sparse_opt. "
            f"Received: built={model.built}, optimizer={optimizer!r}. Call `model.build` and "
            "`model.compile` first."
        )
    optimizer.build(model.trainable_variables)
    states = [state for each in updaters_in(optimizer) for state in each.states.values()]
    tables = [state.variable for state in states if state.plan.is_table]
    patches = vars(model).setdefault(_EXCHANGE, Patches())
    current_backend().replicas.exchange_rows(model, tables, patches)


def _optimizer_of(model: Any, function: str) -> Any:
    optimizer = getattr(model, "optimizer", None) if isinstance(model, keras.Model) else None
    if optimizer is None:
        raise ValueError(
            f"Expected a compiled `keras.Model`. Received: {model!r}, which has no optimizer. Call "
            f"`kso.{function}(model)` after `model.compile` or `load_model`."
        )
    return optimizer


def _check_known(model: keras.Model, patterns: Sequence[str]) -> None:
    """Raises for an optimizer that can't be taken over, with the line that keeps it beside ours."""
    optimizer, name, template = model.optimizer, "model.optimizer", "kso.MultiOptimizer({})"
    if type(optimizer) is keras.optimizers.LossScaleOptimizer:
        optimizer, name = optimizer.inner_optimizer, f"{name}.inner_optimizer"
        template = f"kso.LossScaleOptimizer({template})"
    if type(optimizer) is stock.MultiOptimizer:
        received = next(filter(None, map(why_unknown, optimizer.optimizers)), "")
        routes, inner = internals.optimizer_map(optimizer), list(optimizer.optimizers)
        line = getattr(routes, "__name__", "optimizer_map")
        if isinstance(routes, stock.OptimizerMap):
            names = {id(each): f"{name}.optimizers[{at}]" for at, each in enumerate(inner)}
            pairs = ", ".join(f"{pattern!r}: {names[id(each)]}" for pattern, each in routes.items())
            line = f"kso.OptimizerMap({names[id(routes.default_optimizer)]}, {{{pairs}}})"
    elif (received := why_unknown(optimizer)) and not isinstance(optimizer, stock.WRAPPERS):
        patterns = checks.patterns("tables", patterns)
        paths = [re.escape(v.path) for v in model.weights if per_table.is_table(v, patterns)]
        rate = f"keras.optimizers.schedules.deserialize({name}.get_config()['learning_rate'])"
        if not is_schedule(internals.stored_rate(optimizer)):
            rate = f"{float(keras.ops.convert_to_numpy(optimizer.learning_rate)):.6g}"
        ours = f"kso.Adam({rate}, weight_decay={name}.weight_decay)"
        line = f"kso.OptimizerMap({name}, {{{'|'.join(paths) or '.*embeddings'!r}: {ours}}})"
    else:
        return
    if received:
        scale = optimizer.loss_scale_factor
        line = template.format(line + (f", loss_scale_factor={scale}" if scale else ""))
        raise unknown_error(
            received,
            "Nothing was changed. To keep it beside one of ours for the tables, compile with this "
            f"and attach again:\n    optimizer = {line}",
        )


def _patterns_by_optimizer(model: keras.Model, tables: Sequence[str]) -> Callable[[Any], list[str]]:
    """Returns a function from an inner optimizer to the patterns that name its variables."""
    patterns = list(checks.patterns("tables", tables))
    if not (patterns and all(layer.built for layer in internals.layers_in(model))):
        return lambda leaf: patterns
    if lone := [each for each in patterns if each not in _naming(patterns, model.weights)]:
        paths = list(map(path_of, model.weights))
        raise ValueError(
            f"Expected each pattern of `tables` to match one of {paths}. Received: {lone}. Correct "
            "the pattern."
        )
    variables, outer = model.trainable_variables, model.optimizer
    shares = {id(leaf): stock.share_of(leaf, outer, variables) for leaf in stock.leaves_of(outer)}
    return lambda leaf: _naming(patterns, shares.get(id(leaf), variables))


def _naming(patterns: Sequence[str], variables: Sequence[Variable]) -> list[str]:
    return [each for each in patterns if any(re.search(each, path_of(v)) for v in variables)]


class _Attachment:
    """Patches one model, its layers and its tables, until `detach`."""

    def __init__(self, model: keras.Model, optimizer: RowOptimizer) -> None:
        self.model, self.optimizer = model, optimizer
        self.backend, self.patches = current_backend(), Patches()
        self.tables: dict[int, Variable] = {}
        self._patch(model)  # first, as another attachment may share these and outlast the rest
        self.patches.set(model, _ATTACHMENT, self)
        self.backend.steps.patch_trainer(model, host_of(optimizer), self.patches)
        self.patches.wrap(model, "make_train_function", self.make_train_function)
        self.patches.wrap(model, "compile", self.compile)
        optimizer._attachments.add(self)
        self.refresh(is_first=True)

    def refresh(self, is_first: bool = False) -> None:
        """Finds the layers and tables, some of which may not have existed before."""
        leaves = stock.leaves_of(self.optimizer)
        patterns = [pattern for leaf in leaves for pattern in getattr(leaf, "tables", None) or ()]
        tables = [each for each in self.model.weights if per_table.is_table(each, patterns)]
        new = [table for table in tables if id(table) not in self.tables]
        is_tracing = self.backend.control.is_tracing(internals.step_variable(self.optimizer))
        with (
            internals.remaking_functions(self.model)
            if (new or is_first) and not is_tracing
            else _NO_SCOPE
        ):
            for layer in internals.layers_in(self.model):
                self._patch(layer)
            for table in new:
                self.tables[id(table)] = table
                self.backend.guard.watch(table, None, self.patches)
                if not self.backend.guard.blindness:
                    watch_look_ups(table, self.patches)
            for updater in updaters_in(self.optimizer):
                updater.deferred.attach(id(self.model), set(self.tables))
        for leaf in leaves:
            if leaf.built and not isinstance(leaf, RowOptimizer):
                for table in stock.trained_by(leaf, tables):
                    report.warn(table, causes.stock_inner(type(leaf).__name__))

    def _patch(self, layer: keras.Layer) -> None:
        storage = self.backend.storage
        if isinstance(layer, keras.Model):
            self.patches.share(layer, "inference", functools.partial(_patch_inference, layer))
        elif type(layer) is keras.layers.Embedding and layer.built and layer.lora_enabled:
            # LoRA adds to the whole table, which must then be done where that is.
            call = functools.partial(storage.call_on_device_of, table := Table(layer).variable)
            if storage.other_device(table):
                self.patches.share(layer, "call", lambda patches: patches.wrap(layer, "call", call))

    def detach(self) -> None:
        self.optimizer._attachments.remove(self)
        with internals.remaking_functions(self.model):
            for updater in updaters_in(self.optimizer):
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
        # TensorFlow's trainer would build it in the first step, which then takes the whole pass.
        if not optimizer.built and all(layer.built for layer in internals.layers_in(model)):
            optimizer.build(model.trainable_variables)
        self.refresh()
        return method(force=True)


def _patch_inference(model: keras.Model, patches: Patches) -> None:
    def export(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for table in deferred_tables_of(model):  # a converter may replace the framework's functions
            table.before_access()
        return method(*args, **kwargs)

    patches.wrap(model, "export", export)
    tables = functools.partial(deferred_tables_of, model)
    current_backend().steps.patch_inference(model, tables, patches)
