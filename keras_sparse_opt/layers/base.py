"""The base of our embedding layers, which puts an id map, the table and pooling together."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_sparse_opt.core import checks, keras_internals
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.key_format import BUCKET
from keras_sparse_opt.core.shards import shard_of, whole_shape
from keras_sparse_opt.core.tensors import Tensor, Variable, compute_dtype
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.state.moving import savable
from keras_sparse_opt.tables import pooling, quantizing, sharding
from keras_sparse_opt.tables.id_maps import IdMap
from keras_sparse_opt.tables.table import Table
from keras_sparse_opt.training.constraints import couples_rows

COMBINERS = "sum", "mean", "sqrtn"
_SHARDED = "embeddings", "keys", "last_used", "counts"


class TableLayer(keras.layers.Embedding):
    """An `Embedding` that maps its ids to rows, and pools those. A subclass lays out its inputs."""

    combiner: Any = checks.Fixed()
    mask_zero: Any = checks.Fixed()

    def __init__(
        self,
        id_map: IdMap,
        output_dim: int,
        combiner: str | None,
        mask_zero: bool,
        sharded: bool,
        **kwargs: Any,
    ) -> None:
        checks.optional(checks.choice(*COMBINERS))("combiner", combiner)
        refused = [name for name in ("weights", "lora_rank") if kwargs.get(name) is not None]
        if refused and id_map.id_shape:
            raise ValueError(
                f"Expected no {refused} for `{type(self).__name__}`, whose rows change their keys. "
                "Received: a value. To carry a table over, use `kso.warm_start`."
            )
        weights = kwargs.pop("weights", None)
        super().__init__(id_map.size, output_dim, mask_zero=mask_zero, **kwargs)
        self.combiner, self.supports_masking, self._id_map = combiner, False, id_map
        self.sharded = checks.flag("sharded", sharded)
        quantizing.watch_quantize()
        if self.quantization_mode:
            self._check_can_quantize(self.quantization_mode)
        self._block = BUCKET if id_map.id_shape else 1  # the rows that stay in one shard
        skips_zero = mask_zero and type(id_map) is IdMap  # any other map sees to padding itself
        ids = "within each feature's `input_dims`" if id_map.features else f"in [0, {id_map.size})"
        expected = f"ids {ids} for `{type(self).__name__}` '{self.name}'"
        lost_ids = None if id_map.id_shape else pooling.lost_ids(expected, id_map.size, skips_zero)
        self._pooler = pooling.Pooler(combiner, skips_zero, lost_ids)
        if weights is not None:
            self.build()
            self.set_weights(weights if isinstance(weights, list) else [weights])

    def build(self, input_shape: Any = None) -> None:
        if not self.built:
            self._id_map.build(self)
            super().build(input_shape)

    def add_weight(self, *args: Any, **kwargs: Any) -> Variable:
        """Shards the table and the arrays of its keys, where there are several devices."""
        if not self.sharded or self.built or kwargs.get("name") not in _SHARDED:
            return super().add_weight(*args, **kwargs)
        size = kwargs["shape"][0] if kwargs["name"] == "counts" else self.input_dim
        if (placement := current_backend().shards.placement(size, self._block)) is None:
            return super().add_weight(*args, **kwargs)
        is_coupled = couples_rows(self.embeddings_constraint)
        if self.embeddings_regularizer or self.lora_rank or is_coupled:
            raise ValueError(
                f"Expected nothing that needs all the rows of the sharded '{self.name}'. Received: "
                "a regularizer, LoRA, or a constraint that couples rows. Use the optimizer's "
                "`table_l2` or `weight_decay`, and a constraint such as `MaxNorm(axis=1)`."
            )
        return sharding.add_sharded(super().add_weight, placement, **kwargs)

    @property
    def embeddings(self) -> Any:
        if self.sharded and keras_internals.forward_pass() and shard_of(Table(self).variable):
            raise ValueError(
                f"Expected only look-ups of the sharded '{self.name}' in a model's `call`. "
                "Received: a use of `embeddings`, which isn't the whole table. Call the layer, or "
                "tie a `kso.layers.SampledSoftmax` to it."
            )
        return super().embeddings

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._check_given(args[0] if args else kwargs.get("ids", kwargs.get("keys")))
        return super().__call__(*args, **kwargs)

    def _check_given(self, ids: Any) -> None:
        """Sees the ids before Keras converts them."""
        self._id_map.check(ids, self.input_dim, bool(self.combiner))

    def rematerialized_call(self, layer_call: Any, *args: Any, **kwargs: Any) -> Any:
        if self._id_map.variables:  # a second run would count the keys again, and gain nothing
            return layer_call
        return super().rematerialized_call(layer_call, *args, **kwargs)

    def call(
        self, ids: Tensor, weights: Tensor | None = None, training: bool | None = None
    ) -> Tensor:
        uncompiled = current_backend().control.uncompiled
        if self.sharded:
            uncompiled(sharding.check_step, Table(self).variable, training)
        vectors = uncompiled(self._look_up, ids, weights, training)
        return self._id_map.checked_result(vectors, training)

    def _look_up(self, ids: Tensor, weights: Tensor | None, training: Any) -> Tensor:
        """Pools one feature's bags of any kind."""
        if current_backend().bags.entries(ids):
            return self._joined([ids], [weights], training)
        rows = self._id_map.rows_of(ids, training)
        return self._pooler.padded(Table(self), rows, weights, training)

    def _joined(self, ids: Sequence[Tensor], weights: Sequence[Any], training: Any) -> Tensor:
        """Pools each feature's bags, of several kinds or lengths, in one look-up."""
        table, id_map = Table(self), self._id_map

        def look_up(*tensors: Tensor) -> Tensor:
            pairs = zip(tensors[: len(ids)], tensors[len(ids) :], strict=True)
            dtype = compute_dtype(table.variable)
            parts = [pooling.flattened(*pair, dtype, id_map.id_shape)[0] for pair in pairs]
            lists = zip(id_map.rows_of_each([p.ids for p in parts], training), parts, strict=True)
            parts = [Rows(rows, None, pooling=part.pooling) for rows, part in lists]
            return self._pooler.joined(table, parts, training)

        return table.beside(look_up, *ids, *weights)

    def compute_mask(self, inputs: Tensor, mask: Any = None) -> Tensor | None:
        return None

    def quantized_call(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.call(*args, **kwargs)

    def quantize(
        self, mode: str | None = None, type_check: bool = True, config: Any = None
    ) -> None:
        """Turns the table into int8, with a scale for each row. It no longer trains."""
        self._check_can_quantize(mode or getattr(config, "mode", None))
        super().quantize(mode, False, config)

    def _check_can_quantize(self, mode: str | None) -> None:
        is_sharded = self.sharded and (
            shard_of(Table(self).variable)
            if self.built
            else current_backend().shards.placement(self.input_dim, 1)
        )
        if mode != quantizing.MODE:
            received, fix = f"mode={mode!r}", "Use that, or leave the layer out with `filters`"
        elif is_sharded:
            received, fix = "a sharded table", "Restore a checkpoint on one device first"
        elif self.lora_rank:
            received, fix = "a table with LoRA", "Load its saved weights into a plain layer first"
        elif self.compute_dtype == "float16":
            received, fix = "float16 arithmetic", "Keras needs float32 or bfloat16 for it"
        else:
            return
        raise ValueError(
            f"Expected the mode 'int8' for a plain table in `{type(self).__name__}` '{self.name}'. "
            f"Received: {received}. Nothing was changed. {fix}."
        )

    def enable_lora(self, *args: Any, **kwargs: Any) -> None:
        if self._id_map.id_shape:
            raise NotImplementedError(
                f"Expected no LoRA on `{type(self).__name__}` '{self.name}', whose rows change "
                "their keys."
            )
        if self.quantization_mode or (self.built and shard_of(Table(self).variable)):
            raise NotImplementedError(
                f"Expected no LoRA on the sharded or quantized '{self.name}'."
            )
        super().enable_lora(*args, **kwargs)

    def _saved_by_place(self) -> dict[str, Variable]:
        """Returns its own variables by their keys in a file, unless `Embedding` saves them."""
        variables: dict[str, Variable] = {}
        if self._id_map.variables or shard_of(Table(self).variable):
            keras.Layer.save_own_variables(self, variables)
        return variables

    def save_own_variables(self, store: Any) -> None:
        if not (variables := self._saved_by_place()):
            super().save_own_variables(store)
        for name, variable in variables.items():
            store[name] = savable(variable)
        for name, entry in self._id_map.entries().items():
            store[name] = entry

    def load_own_variables(self, store: Any) -> None:
        id_map, saved = self._id_map, {name: store[name] for name in sorted(store.keys())}
        arrays = {name: array for name, array in saved.items() if name.isdecimal()}
        problem, shapes = id_map.mismatch(saved), [tuple(each.shape) for each in arrays.values()]
        if (variables := self._saved_by_place()) and not problem:
            expected = [whole_shape(variables[name]) for name in sorted(variables)]
            problem = (
                f"Expected arrays of the shapes {expected} for '{self.name}'. Received: {shapes}."
            )
            problem = None if shapes == expected else problem
        # Keras asks again under the layer's other names, with an empty store, and shows that error.
        if saved:
            self._problem_of_file = problem
        if problem := getattr(self, "_problem_of_file", problem):
            raise ValueError(f"{problem} Load the model that was saved, and call `kso.warm_start`.")
        if variables:
            arrays = {name: sharding.as_stored(variables[name], arrays[name]) for name in arrays}
        (keras.Layer if variables else keras.layers.Embedding).load_own_variables(self, arrays)
        if id_map.entries().keys() - saved.keys():
            id_map.note_old_file(keras_internals.model_in_transit() or self)

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), "combiner": self.combiner}
        config |= {"sharded": True} if self.sharded else {}
        if type(self._id_map) is not IdMap:
            del config["input_dim"]
        return config
