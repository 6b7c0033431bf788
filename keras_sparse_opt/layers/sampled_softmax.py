"""A softmax over many classes, whose training step costs the batch."""

import warnings
from typing import Any

import keras
from keras import ops

from keras_sparse_opt.core import checks, keras_internals, pooled
from keras_sparse_opt.core.tensors import Tensor, keeping_float64
from keras_sparse_opt.layers import samplers
from keras_sparse_opt.layers.all_classes import LOWEST, AllClasses, scores_of
from keras_sparse_opt.layers.dynamic_embedding import DynamicEmbedding
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.tables import calls, pooling
from keras_sparse_opt.tables.id_maps import check_precision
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
        num_classes: The number of classes.
        num_sampled: The negatives that a step draws, with replacement. At most 2**24.
        table: An `Embedding` whose rows are the classes' vectors. By default it has its own.
        sampler: "uniform"; "log_uniform", for classes that are numbered from the commonest;
            "in_batch", for the batch's own labels; or an array with a count for each class.
        use_bias: Each class has a bias.
        seed: Seeds the sampler.
        **kwargs: Those of any layer.

    Call arguments:
        hidden: Vectors of shape `(batch, ..., width)`. A Keras mask on them is followed.
        labels: Integers of shape `(batch, ...)`. One outside the classes is masked.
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

    def __init__(
        self,
        num_classes: int,
        num_sampled: int,
        table: keras.layers.Embedding | None = None,
        sampler: Any = "uniform",
        use_bias: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_classes = size = checks.at_least(1, 2**31 - 1)("num_classes", num_classes)
        self.sampler = samplers.checked(sampler, size)
        most = 2**63 if self.sampler == "in_batch" else _MOST_SAMPLED  # the batch bounds those
        self.num_sampled = checks.at_least(1, most)("num_sampled", num_sampled)
        is_table = isinstance(table, keras.layers.Embedding) and table.input_dim == size
        if table is not None and (not is_table or isinstance(table, DynamicEmbedding)):
            raise ValueError(
                f"`table` must be an `Embedding` that has a row for each of the {size} classes. "
                f"Received: table={table!r}, with input_dim={getattr(table, 'input_dim', None)}"
            )
        self.table, self._is_tied = table, table is not None
        self.use_bias, self.seed = checks.flag("use_bias", use_bias), seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self._lost = pooling.lost_ids(f"labels in [0, {size}) for '{self.name}'", size, False)
        self.supports_masking, self._quantized = True, dict[str, Any]()
        self.autocast = False  # a mixed policy would round labels that come as floats

    def build(self, hidden_shape: tuple[Any, ...]) -> None:
        size, width = self.num_classes, hidden_shape[-1]
        if self.table is None:
            self.table = self._new_table("classes", width, "uniform")
        self._check_shapes(hidden_shape, None)
        # As an `Embedding`, the bias is a table to every optimizer.
        self.bias = None
        if self.use_bias:
            self.bias = self._new_table("bias", 1, "zeros")
        for layer in (self.table, self.bias):
            if layer is not None and not layer.built:
                layer.build()
        self._sampler = samplers.BY_NAME[self.sampler](self, size, self.num_sampled)
        followers.add(self)

    def _new_table(self, name: str, width: int, initializer: str) -> keras.layers.Embedding:
        options = {"name": name, "dtype": self.dtype_policy}
        options |= keras.saving.deserialize_keras_object(dict(self._quantized.get(name, {})))
        return keras.layers.Embedding(self.num_classes, width, initializer, **options)

    def logits(self, hidden: Tensor) -> Tensor:
        """The scores of all classes, in one more axis in place of the width."""
        return self(hidden)

    def top_k(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The `k` highest scores, falling, and their classes. It holds few scores at a time."""
        # Keras lets a layer have only one number of outputs, so floats carry the classes' halves.
        packed = self(hidden, top_k=checks.at_least(1, self.num_classes)("k", k))
        scores, high, low = ops.unstack(packed, 3, axis=-1)
        return scores, ops.cast(high, "int32") * _HALF + ops.cast(low, "int32")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        check_precision(args[1] if args[1:] else kwargs.get("labels"), self.num_classes)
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
    ) -> Any:
        self._check_shapes(hidden.shape, None if labels is None else labels.shape)
        flat = current_backend().storage.tensor(hidden, self.compute_dtype)
        flat = ops.reshape(flat, (-1, hidden.shape[-1]))
        with keras_internals.no_autocast(), keeping_float64([flat]):
            if labels is None and not top_k:
                return pooling.laid_out_as(hidden, self._all(flat).scores(), self.num_classes)
            if labels is None and top_k:
                scores, ids = self._all(flat).top_k(top_k)
                halves = current_backend().rows.divided(ids, _HALF)
                parts = [ops.cast(each, self._score_dtype) for each in (scores, *halves)]
                return pooling.laid_out_as(hidden, ops.stack(parts, axis=-1), top_k, 3)
            given = ops.reshape(pooling.as_integers(labels), (-1,))
            counts = (given >= 0) & (given < self.num_classes)
            for each in (mask, hidden_mask):
                if each is not None:
                    counts &= ops.reshape(ops.cast(each, "bool"), (-1,))
            ids = ops.where(counts, ops.cast(given, "int32"), -1)
            if training:
                losses = current_backend().control.uncompiled(self._sampled, flat, ids, given)
            else:
                losses = self._exact(flat, ids)
            if training is None:
                losses = calls.on_gradient(losses, _warn_of_exact_gradient)
            losses = pooling.laid_out_as(hidden, ops.where(counts, losses, 0.0))
        keras_internals.set_mask(losses, pooling.laid_out_as(hidden, counts))
        return losses

    @property
    def _score_dtype(self) -> str:
        return "float64" if self.compute_dtype == "float64" else "float32"

    def _all(self, hidden: Tensor) -> AllClasses:
        bias = None if self.bias is None else Table(self.bias)
        return AllClasses(hidden, Table(self.table), bias, self._score_dtype)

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
        if labels.shape[0] == 0:
            return ops.cast(hidden[:, 0], self._score_dtype)
        labels = current_backend().bags.after_check(labels, given, self._lost)
        negatives, places, log_factors = self._sampler.draw(labels, self.seed_generator)
        dtype = self._score_dtype
        _check_scores(labels.shape[0], negatives.shape[0])
        ids, count = ops.concatenate([labels, negatives]), ops.shape(labels)[0]
        # A row that is looked up takes a step, so a masked label looks up one that is in use.
        is_real, ids = ids >= 0, ops.where(ids < 0, ops.max(ids, initial=0), ids)
        rows = Table(self.table).gather(ids)
        offsets = ops.cast(ops.where(is_real, 0.0, LOWEST), dtype)
        if self.bias is not None:
            offsets += ops.cast(Table(self.bias).gather(ids)[:, 0], dtype)
        if (log_counts := self._sampler.log_counts(ids)) is not None:
            offsets -= ops.cast(log_counts, dtype)
        label_scores = self._label_scores(hidden, rows[:count]) + offsets[:count]
        offsets = offsets[count:] - (0.0 if log_factors is None else ops.cast(log_factors, dtype))
        others = scores_of(hidden, rows[count:], offsets, dtype)
        # A negative that equals the label is a fair draw, unless it is that very example.
        if places is not None:
            others = ops.where(ops.equal(pooled.positions(labels)[:, None], places), LOWEST, others)
        top = ops.stop_gradient(ops.maximum(label_scores, ops.max(others, axis=1)))
        total = ops.exp(label_scores - top) + ops.sum(ops.exp(others - top[:, None]), axis=1)
        return ops.log(total) + (top - label_scores)

    def _check_shapes(self, hidden: Any, labels: Any) -> None:
        hidden, width = tuple(hidden), getattr(self.table, "output_dim", None)
        if len(hidden) < 2 or hidden[-1] != (width or hidden[-1]):
            raise ValueError(
                f"Expected `hidden` of shape (batch, ..., {width}), as wide as the table. "
                f"Received: shape {hidden}. Put a `Dense({width})` before this layer."
            )
        shape = hidden[:-1] if labels is None else tuple(labels)
        shape = shape[:-1] if len(shape) == len(hidden) and shape[-1] == 1 else shape
        sizes = zip(shape, hidden, strict=False)
        if len(shape) != len(hidden) - 1 or any(
            type(a) is type(b) is int and a != b for a, b in sizes
        ):
            raise ValueError(
                f"Expected one label for each vector, in shape {hidden[:-1]}. Received: shape "
                f"{tuple(labels)}. Give class numbers, and not one-hot rows."
            )

    def compute_mask(self, hidden: Any, mask: Any = None) -> Any:
        return mask if hasattr(mask, "shape") else None

    def compute_output_spec(
        self, hidden: Any, labels: Any = None, top_k: int | None = None, **others: Any
    ) -> Any:
        self._check_shapes(hidden.shape, None if labels is None else labels.shape)
        last = () if labels is not None else (top_k, 3) if top_k else (self.num_classes,)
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
