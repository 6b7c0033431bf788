"""A softmax over many classes, whose training step costs the batch."""

import functools
import warnings
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.core import checks, keras_internals, pooled
from keras_sparse_opt.core.shards import is_local, shard_of
from keras_sparse_opt.core.tensors import Tensor, keeping_float64
from keras_sparse_opt.layers import samplers
from keras_sparse_opt.layers.all_classes import LOWEST, AllClasses, scores_of
from keras_sparse_opt.layers.dynamic_embedding import DynamicEmbedding
from keras_sparse_opt.layers.embedding_bag import EmbeddingBag
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.row_access import is_inside
from keras_sparse_opt.tables import calls, pooling, quantizing
from keras_sparse_opt.tables.id_maps import IdMap
from keras_sparse_opt.tables.key_table import without_sign
from keras_sparse_opt.tables.sharding import check_step
from keras_sparse_opt.tables.table import Table, followers

register = keras.saving.register_keras_serializable("keras_sparse_opt")
_HALF = 2**16
_MOST_SAMPLED, _MOST_SCORES = 2**24, 2**31


@register
def output_as_loss(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """The loss to compile with, where the model's output is each example's loss."""
    return y_pred


@register
class SampledSoftmax(keras.Layer):
    """Gives each example's cross-entropy: against sampled classes in training, and exact otherwise.

    All examples share one set of negatives. Each score is lowered by the log of its class's
    expected count among them. The loss then asks which candidate is the label, so its minimum is
    the true distribution for any number of negatives.

    Args:
        num_classes: The number of classes. With a `table`, it may be left out.
        num_sampled: The negatives that a step draws, with replacement. At most 2**24.
        table: An `Embedding` whose rows are the classes' vectors. By default it has its own.
            With a `DynamicEmbedding`, the labels are keys, and the classes are its rows in use.
        sampler: "uniform"; "log_uniform", for classes that are numbered from the commonest;
            "in_batch", for the batch's own labels; or an array with a count for each class.
        use_bias: Each class has a bias.
        seed: Seeds the sampler.
        **kwargs: Those of any layer.

    Call arguments:
        hidden: Vectors of shape `(batch, ..., width)`. A Keras mask on them is followed.
        labels: Integers of shape `(batch, ...)`. One outside the classes is masked. Keys have one
            more axis, and the padding key is masked.
        mask: Booleans of that shape, for the examples that count.

    Example:

    >>> head = kso.layers.SampledSoftmax(1000, 20)
    >>> hidden, labels = keras.Input((8,)), keras.Input((), dtype="int32")
    >>> model = keras.Model([hidden, labels], head(hidden, labels))
    >>> model.compile(kso.Adagrad(1.0), head.loss)
    >>> x, y = keras.ops.eye(8), keras.ops.arange(8) * 100
    >>> _ = model.fit([x, y], y, epochs=20, verbose=0)
    >>> print(keras.ops.convert_to_numpy(head.top_k(x[:3], 1)[1]).ravel())
    [  0 100 200]
    """

    loss = staticmethod(output_as_loss)
    num_sampled: Any = checks.Fixed()

    def __init__(
        self,
        num_classes: int | None = None,
        num_sampled: int | None = None,
        table: keras.layers.Embedding | None = None,
        sampler: Any = "uniform",
        use_bias: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        size = self._rows = _checked_size(num_classes, table)
        self._has_keys = isinstance(table, DynamicEmbedding)
        self.num_classes = size - self._has_keys  # the fallback row is no class of the user's
        self.sampler = samplers.checked(sampler, size, self._has_keys)
        most = 2**63 if self.sampler == "in_batch" else _MOST_SAMPLED  # the batch bounds those
        self.num_sampled = checks.at_least(1, most)("num_sampled", num_sampled)
        self.table, self._is_tied = table, table is not None
        self.use_bias, self.seed = checks.flag("use_bias", use_bias), seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self._lost = pooling.lost_ids(f"labels in [0, {size}) for '{self.name}'", size, False)
        self.supports_masking, self._quantized = True, dict[str, Any]()
        quantizing.watch_quantize()
        self.autocast = False  # a mixed policy would round labels that come as floats

    def build(self, hidden_shape: tuple[Any, ...]) -> None:
        width = hidden_shape[-1]
        if self.table is None:
            self.table = self._new_table("classes", width, "uniform")
        self._check_shapes(hidden_shape)
        if not self.table.built:
            self.table.build()
        # As an `Embedding`, the bias is a table to every optimizer.
        self.bias = self._new_table("bias", 1, "zeros") if self.use_bias else None
        self._sampler = samplers.BY_NAME[self.sampler](self, self.num_sampled, self._ids)
        followers.add(self)

    def _new_table(self, name: str, width: int, initializer: str) -> keras.layers.Embedding:
        options = {"name": name, "dtype": self.dtype_policy}
        options |= keras.saving.deserialize_keras_object(dict(self._quantized.get(name, {})))
        if self.table is None or not shard_of(Table(self.table).variable):
            layer = keras.layers.Embedding(self._rows, width, initializer, **options)
        else:
            options |= {"embeddings_initializer": initializer, "sharded": True}
            (layer := EmbeddingBag(self._rows, width, **options))._block = self.table._block
        layer.build()
        return layer

    @property
    def _ids(self) -> IdMap:
        """The map from labels to rows."""
        return Table(self.table).id_map if self._has_keys else IdMap(self._rows)

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns the scores of all classes, in an axis in place of the width."""
        return self(hidden)

    def top_k(self, hidden: Tensor, k: int, exclude: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the `k` highest scores, falling, and their classes or keys.

        It holds few scores at a time. If fewer classes are left than `k`, the rest are padding,
        with a score of -inf.

        Args:
            hidden: Vectors of shape `(batch, ..., width)`.
            k: How many to return for each vector.
            exclude: For each vector, a padded list of labels that it must not get, such as the
                items that its user has seen.
        """
        given = {} if exclude is None else {"exclude": _as_array(exclude)}
        # Keras lets a layer have only one number of outputs, so floats carry the classes' halves.
        packed = self(hidden, top_k=checks.at_least(1, self.num_classes)("k", k), **given)
        scores, *halves = ops.unstack(packed, packed.shape[-1], axis=-1)
        halves = [ops.cast(each, "int32") for each in halves]
        ids = [high * _HALF + low for high, low in zip(halves[::2], halves[1::2], strict=True)]
        return scores, ops.stack(ids, axis=-1) if self._has_keys else ids[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for ids in (args[1] if args[1:] else kwargs.get("labels"), kwargs.get("exclude")):
            if ids is not None:
                self._ids.check(ids, self._rows, False)
        calls.check_metrics(output_as_loss)
        return super().__call__(*args, **kwargs)

    def rematerialized_call(self, layer_call: Any, *args: Any, **kwargs: Any) -> Any:
        """A second run would draw other negatives."""
        return layer_call

    def call(
        self,
        hidden: Tensor,
        labels: Tensor | None = None,
        mask: Tensor | None = None,
        top_k: int | None = None,
        training: bool | None = None,
        hidden_mask: Tensor | None = None,
        exclude: Tensor | None = None,
    ) -> Any:
        self._check_shapes(hidden.shape, labels, exclude)
        backend = current_backend()
        flat = backend.storage.tensor(hidden, self.compute_dtype)
        flat = ops.reshape(flat, (-1, hidden.shape[-1]))
        with keras_internals.no_autocast(), keeping_float64([flat]):
            if labels is None and not top_k:
                return pooling.laid_out_as(hidden, self._all(flat).scores(), self._rows)
            if labels is None and top_k:
                packed = self._top_k(flat, top_k, exclude)
                return pooling.laid_out_as(hidden, packed, top_k, packed.shape[-1])
            masks = [m for m in (mask, hidden_mask) if m is not None]
            given, ids = backend.control.uncompiled(self._rows_of, labels, masks, training)
            if getattr(self.table, "sharded", False):
                backend.control.uncompiled(check_step, Table(self.table).variable, training)
            if training:
                losses = backend.control.uncompiled(self._sampled, flat, ids, given)
            else:
                losses = self._exact(flat, ids)
            if training is None:
                losses = calls.on_gradient(losses, _warn_of_exact_gradient)
            losses = self._ids.checked_result(losses, training)
            losses = pooling.laid_out_as(hidden, ops.where(ids >= 0, losses, 0.0))
        keras_internals.set_mask(losses, pooling.laid_out_as(hidden, ids >= 0))
        return losses

    def _rows_of(self, labels: Tensor, masks: list[Tensor], training: Any) -> tuple[Tensor, Tensor]:
        """Returns the labels' rows in a vector, and the same with -1 for any that doesn't count."""
        labels = ops.reshape(pooling.as_integers(labels), (-1, *self._ids.id_shape))
        masks = [ops.reshape(ops.cast(each, "bool"), (-1,)) for each in masks]
        for each in masks if self._has_keys else ():  # so that they aren't admitted
            labels = ops.where(each[:, None], labels, 0)
        rows = self._ids.rows_of(labels, training)
        counts = functools.reduce(ops.logical_and, masks, is_inside(rows, self._rows))
        return rows, ops.where(counts, ops.cast(rows, "int32"), -1)

    def _top_k(self, hidden: Tensor, k: int, exclude: Tensor | None) -> Tensor:
        """Returns each score, and then the two halves of each int32 of its class or key."""
        backend, left_out = current_backend(), None
        if exclude is not None and exclude.shape[-1 - self._has_keys] != 0:
            left_out = backend.control.uncompiled(self._rows_of, exclude, [], False)[1]
            left_out = ops.reshape(left_out, (-1, ops.shape(exclude)[-1 - self._has_keys]))
        scores, rows = self._all(hidden).top_k(k, self.num_classes, left_out)
        ids = ops.reshape(self._ids.ids_of(ops.reshape(rows, (-1,))), (-1, k, 1 + self._has_keys))
        halves = [half for each in ops.unstack(ids, ids.shape[-1], -1) for half in _halves(each)]
        return ops.stack([scores, *(ops.cast(each, self._score_dtype) for each in halves)], axis=-1)

    @property
    def _score_dtype(self) -> str:
        return "float64" if self.compute_dtype == "float64" else "float32"

    def _all(self, hidden: Tensor) -> Any:
        bias = None if self.bias is None else Table(self.bias)
        return AllClasses.of(hidden, Table(self.table), bias, self._ids, self._score_dtype)

    def _row_arrays(self) -> list[Any]:
        """Returns the variables that follow the table's rows: the bias and the sampler's."""
        return [*([] if self.bias is None else Table(self.bias).arrays()), *self._sampler.variables]

    def _label_scores(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return ops.sum(ops.cast(hidden * ops.cast(rows, hidden.dtype), self._score_dtype), axis=1)

    def _exact(self, hidden: Tensor, labels: Tensor) -> Tensor:
        labels = ops.maximum(labels, 0)
        label_scores = self._label_scores(hidden, Table(self.table).gather(labels))
        if self.bias is not None:
            label_scores += ops.cast(Table(self.bias).gather(labels)[:, 0], self._score_dtype)
        return self._all(hidden).log_normaliser() - label_scores

    def _sampled(self, hidden: Tensor, labels: Tensor, given: Tensor) -> Tensor:
        calls.check_runs_once(self)
        backend, first = current_backend(), 0
        is_shared = is_local(Table(self.table).variable)
        if labels.shape[0] == 0 and not is_shared:
            return ops.cast(hidden[:, 0], self._score_dtype)
        everyones = labels = backend.bags.after_check(labels, given, self._lost)
        if is_shared and self.sampler == "in_batch":
            everyones, first = backend.shards.stacked(labels)
        negatives, places, log_factors = self._sampler.draw(everyones, self.seed_generator)
        dtype = self._score_dtype
        _check_scores(labels.shape[0], negatives.shape[0])
        ids = ops.concatenate([labels, negatives])
        offsets = ops.cast(is_masked := ids < 0, dtype) * LOWEST
        # A row that is looked up takes a step, so a masked label looks up one that is in use.
        if ids.shape[0] != 0 and ((known := backend.bags.known(is_masked)) is None or known.any()):
            ids = ops.where(is_masked, ops.maximum(ops.max(ids), 0), ids)
        rows = Table(self.table).gather(ids)
        if self.bias is not None:
            offsets += ops.cast(Table(self.bias).gather(ids)[:, 0], dtype)
        if (log_counts := self._sampler.log_counts(ids)) is not None:
            offsets -= ops.cast(log_counts, dtype)
        if log_factors is not None:
            factors = ops.zeros_like(labels, dtype), ops.cast(log_factors, dtype)
            offsets -= ops.concatenate(factors)
        # A negative that equals the label is a fair draw, unless it is that very example.
        is_itself = None
        if places is not None:
            is_itself = ops.equal(pooled.positions(labels)[:, None] + first, places)
        losses = backend.rows.sampled_losses(hidden, rows, offsets, is_itself)
        return self._plain_losses(hidden, rows, offsets, is_itself) if losses is None else losses

    def _plain_losses(
        self, hidden: Tensor, rows: Tensor, offsets: Tensor, left_out: Tensor | None
    ) -> Tensor:
        """`RowAccess.sampled_losses`, in ops that any backend has."""
        count = ops.shape(hidden)[0]
        label_scores = self._label_scores(hidden, rows[:count]) + offsets[:count]
        others = scores_of(hidden, rows[count:], offsets[count:], self._score_dtype)
        others = others if left_out is None else ops.where(left_out, LOWEST, others)
        # A rank may have no examples, and Keras refuses the maximum of an empty tensor on torch.
        highest = label_scores if hidden.shape[0] == 0 else ops.max(others, axis=1)
        top = ops.stop_gradient(ops.maximum(label_scores, highest))
        others -= top[:, None]  # in place on torch
        own = label_scores - top
        return ops.log(ops.exp(own) + ops.sum(ops.exp(others), axis=1)) - own

    def _check_shapes(self, hidden: Any, labels: Any = None, exclude: Any = None) -> None:
        hidden, width = tuple(hidden), getattr(self.table, "output_dim", None)
        if len(hidden) < 2 or hidden[-1] != (width or hidden[-1]):
            raise ValueError(
                f"Expected `hidden` of shape (batch, ..., {width}), as wide as the table. "
                f"Received: shape {hidden}. Put a `Dense({width})` before this layer."
            )
        rank = -1 if self._has_keys else None
        shape = hidden[:-1] if labels is None else tuple(labels.shape)[:rank]
        shape = shape[:-1] if len(shape) == len(hidden) and shape[-1] == 1 else shape
        if not pooling.are_alike(shape, hidden[:-1]):
            raise ValueError(
                f"Expected one label for each vector, in shape {hidden[:-1]}. Received: shape "
                f"{tuple(labels.shape)}. Give class numbers or keys, and not one-hot rows."
            )
        is_padded = isinstance(exclude, keras.KerasTensor | None) or not (
            current_backend().bags.entries(exclude)
        )
        lists = hidden[:-1] if exclude is None else tuple(exclude.shape)[:rank][:-1]
        if not (is_padded and pooling.are_alike(lists, hidden[:-1])):
            raise ValueError(
                f"Expected in `exclude` a padded list for each of the {hidden[:-1]} vectors. "
                f"Received: a {type(exclude).__name__} of shape {tuple(exclude.shape)}."
            )

    def compute_mask(self, hidden: Any, mask: Any = None) -> Any:
        return mask if hasattr(mask, "shape") else None

    def compute_output_spec(
        self, hidden: Any, labels: Any = None, top_k: int | None = None, **others: Any
    ) -> Any:
        self._check_shapes(hidden.shape, labels, others.get("exclude"))
        packed = top_k, 3 + 2 * self._has_keys
        last = () if labels is not None else packed if top_k else (self._rows,)
        return keras.KerasTensor((*hidden.shape[:-1], *last), self._score_dtype)

    def get_config(self) -> dict[str, Any]:
        names = "num_classes", "num_sampled", "sampler", "use_bias", "seed"
        table = keras.saving.serialize_keras_object(self.table) if self._is_tied else None
        inner = [getattr(self, "bias", None), None if self._is_tied else self.table]
        configs = [
            each.get_config() for each in inner if each is not None and each.quantization_mode
        ]
        quantized = {
            c["name"]: {n: c[n] for n in ("dtype", "quantization_config")} for c in configs
        }
        return {
            **({"quantized": quantized} if quantized else {}),
            **super().get_config(),
            **{name: getattr(self, name) for name in names},
            "table": table,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SampledSoftmax":
        table, sampler = config["table"], config["sampler"]
        if table and (copy := keras_internals.copy_in_progress(table["config"]["name"])):
            table = copy
        else:
            table = keras.saving.deserialize_keras_object(table)
        if sampler == "counts" and not isinstance(sampler, samplers.Counts):
            sampler = samplers.Counts(None)
        arguments = {**config, "table": table, "sampler": sampler}
        quantized = arguments.pop("quantized", {})
        (layer := cls(**arguments))._quantized = quantized
        return layer


def _checked_size(num_classes: Any, table: Any) -> int:
    """Returns the rows that the classes take."""
    if table is None:
        return checks.at_least(1, 2**31 - 1)("num_classes", num_classes)
    is_table = isinstance(table, keras.layers.Embedding) and not getattr(table, "raw_ids", False)
    size = getattr(table, "capacity", table.input_dim) if is_table else None
    if not is_table or num_classes not in (None, size):
        raise ValueError(
            f"`table` must be an `Embedding` or a `DynamicEmbedding` that has a row for each of "
            f"the {num_classes} classes. Received: table={table!r}, with {size} rows"
        )
    return table.input_dim


def _as_array(lists: Any) -> Tensor:
    if hasattr(lists, "shape"):
        return lists
    try:
        return np.array(lists, None if np.size(lists) else "int32")
    except ValueError as error:
        raise ValueError(
            "Expected in `exclude` lists of one length. Received: several. Pad them with -1."
        ) from error


def _halves(words: Tensor) -> tuple[Tensor, Tensor]:
    """Splits int32s into their upper 16 bits, with the sign, and their lower ones."""
    rest, is_negative = without_sign(words)
    high, low = current_backend().rows.divided(rest, _HALF)
    return high - _HALF // 2 * is_negative, low


def _check_scores(labels: Any, negatives: Any) -> None:
    if isinstance(labels, int) and isinstance(negatives, int) and labels * negatives > _MOST_SCORES:
        raise ValueError(
            f"Expected at most 2**31 scores in a step. Received: {labels:,} labels, each against "
            f"{negatives:,} negatives. Lower `num_sampled` or the batch's size."
        )


def _warn_of_exact_gradient() -> None:
    warnings.warn(
        "A `SampledSoftmax` that got no `training` is training on the exact loss, which scores "
        f"every class. {calls.PASS_TRAINING} To keep the exact loss, pass `training=False`.",
        stacklevel=2,
    )
