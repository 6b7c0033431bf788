"""The models, their data, and a clock around the steps of a real `fit`."""

import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import keras_sparse_opt as kso
from benchmarks.ids import DLRM_SIZES, Shape, draw_ids


class Fit:
    """A `timing.Runner`. Each run draws new ids, so no row is in the cache from the last."""

    def __init__(
        self,
        model: keras.Model,
        optimizer: keras.Optimizer | None,
        batch: int,
        draw: Callable[[int], Any],
        loss: Any = "mse",
        **options: Any,
    ) -> None:
        """With no optimizer, the tables are frozen and stock Adagrad trains the rest."""
        for layer in model.layers if optimizer is None else ():
            layer.trainable = not isinstance(layer, layers.Embedding | kso.layers.SampledSoftmax)
        model.compile(optimizer or keras.optimizers.Adagrad(), loss, **options)
        self.model, self.batch, self.draw = model, batch, draw

    def __call__(self, steps: int) -> list[float]:
        ticks = []

        def tick(batch: int, logs: dict[str, Any]) -> None:
            float(logs["loss"])  # JAX returns before the step is done
            ticks.append(time.perf_counter())

        count = (steps + 1) * self.batch
        targets = np.random.default_rng().random((count, 1), "float32")
        clock = keras.callbacks.LambdaCallback(on_train_batch_end=tick)
        self.model.fit(
            self.draw(count), targets, self.batch, shuffle=False, verbose=0, callbacks=[clock]
        )
        return list(np.diff(ticks))


def bag_model(rows: int, width: int = 64, **layer: Any) -> keras.Model:
    stack = [
        layers.Embedding(rows, width, **layer),
        layers.GlobalAveragePooling1D(),
        layers.Dense(1),
    ]
    return keras.Sequential([keras.Input((8,), dtype="int32"), *stack])


def bags(optimizer: Any, rows: int = 1_000_000, width: int = 64, **layer: Any) -> Fit:
    """The reference workload: 1,024 bags of 8 uniform ids, width 64, a mean and `Dense(1)`."""
    model = bag_model(rows, width, **layer)
    return Fit(model, optimizer, 1024, lambda n: draw_ids(rows, (n, 8)))


def attaching(fit: Fit) -> Fit:
    kso.attach(fit.model)
    return fit


def with_leaves(frozen: Fit) -> Fit:
    """On torch, lets the backward pass go on as far as the rows that frozen tables have given."""
    for layer in frozen.model.layers:
        if isinstance(layer, layers.Embedding):
            layer.register_forward_hook(lambda layer, ids, rows: rows.requires_grad_())
    return frozen


def attached(optimizer: Any, rows: int = 1_000_000, width: int = 64) -> Fit:
    return attaching(bags(optimizer, rows, width))


class _Nothing(layers.Layer):
    """Stands in for a look-up, so that a step has all of Keras's own work and no other."""

    def call(self, ids: Any) -> Any:
        return ops.zeros((ops.shape(ids)[0], 1))


def pooled(optimizer: Any, shape: Shape, layer: str = "bag") -> Fit:
    """Sums each table's bag, joins the sums and applies `Dense(1)`. The ids are Zipf."""
    inputs = [keras.Input((shape.bag,), dtype="int32") for _ in range(shape.tables)]
    look_up = {
        "bag": lambda ids: kso.layers.EmbeddingBag(shape.rows, shape.width, "sum")(ids),
        "sharded": lambda ids: kso.layers.EmbeddingBag(*shape[1:3], "sum", sharded=True)(ids),
        "stock": lambda ids: ops.sum(layers.Embedding(shape.rows, shape.width)(ids), axis=1),
        "none": lambda ids: _Nothing()(ids),
    }[layer]
    sums = list(map(look_up, inputs))
    model = keras.Model(inputs, layers.Dense(1)(layers.concatenate(sums) if sums[1:] else sums[0]))
    return Fit(model, optimizer, shape.batch, lambda count: list(shape.draw(count)))


def no_table(optimizer: Any) -> Fit:
    stack = [layers.Dense(64, "relu"), layers.Dense(64, "relu"), layers.Dense(1)]
    model = keras.Sequential([keras.Input((32,)), *stack])
    return Fit(model, optimizer, 256, lambda n: np.random.default_rng().random((n, 32), "float32"))


def linear(optimizer: Any) -> Fit:
    """A width-1 model: 2,048 examples of 32 Zipf features, out of 10M."""
    ids = keras.Input((32,), dtype="int32")
    model = keras.Model(ids, layers.Dense(1)(ops.sum(layers.Embedding(10_000_000, 1)(ids), axis=1)))
    return Fit(model, optimizer, 2048, lambda n: draw_ids(10_000_000, (n, 32), zipf=True))


class Probe(layers.Layer):
    """Draws the backward pass to a frozen table's rows, by adding a vector that is trained."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.shift = self.add_weight(shape[-1:], "zeros")

    def call(self, rows: Any) -> Any:
        return rows + self.shift


def dlrm(optimizer: Any, is_probed: bool = False) -> Fit:
    """26 tables of 10 to 5M rows and width 16, dot interactions, 2,048 examples of Zipf ids."""
    ids, numbers = keras.Input((26,), dtype="int32"), keras.Input((13,))
    bottom = layers.Dense(16, "relu")(layers.Dense(64, "relu")(numbers))
    vectors = [layers.Embedding(size, 16)(ids[:, i]) for i, size in enumerate(DLRM_SIZES)]
    stacked = ops.stack([bottom, *vectors], axis=1)
    stacked = Probe()(stacked) if is_probed else stacked
    dots = layers.Flatten()(ops.matmul(stacked, ops.transpose(stacked, (0, 2, 1))))
    top = layers.Dense(64, "relu")(layers.concatenate([bottom, dots]))

    def draw(count: int) -> list[np.ndarray]:
        columns = [draw_ids(size, count, zipf=True) for size in DLRM_SIZES]
        return [np.stack(columns, 1), np.random.default_rng().random((count, 13), "float32")]

    return Fit(keras.Model([ids, numbers], layers.Dense(1)(top)), optimizer, 2048, draw)


def head(vectors: Any, hidden: tuple[int, ...]) -> Any:
    vectors = layers.Flatten()(vectors)
    for width in hidden:
        vectors = layers.Dense(width, "relu")(vectors)
    return layers.Dense(1)(vectors)


def collected(optimizer: Any, shape: Shape, hidden: tuple[int, ...] = (), **layer: Any) -> Fit:
    """The model of `pooled`, with one input and one `EmbeddingCollection`."""
    bag, combiner = ((shape.bag,), "sum") if shape.bag > 1 else ((), None)
    ids = keras.Input((shape.tables, *bag), dtype="int32")
    tables = kso.layers.EmbeddingCollection(
        [shape.rows] * shape.tables, shape.width, combiner, **layer
    )
    model = keras.Model(ids, head(tables(ids), hidden))

    def draw(count: int) -> np.ndarray:
        return np.ascontiguousarray(shape.draw(count).swapaxes(0, 1).reshape(count, *ids.shape[1:]))

    return Fit(model, optimizer, shape.batch, draw)
