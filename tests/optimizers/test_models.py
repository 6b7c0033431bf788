"""Real model shapes: the result of stock Keras on dense gradients, and the path that was taken."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_sparse_opt as kso
from helpers import (
    SMALL_PATH,
    array,
    assert_close,
    assert_same_weights,
    bag_data,
    bag_model,
    densely,
    fit,
    lines,
)

IDS, TARGETS = bag_data()
PADDED = np.where(np.arange(3) < 1 + np.arange(24)[:, None] % 3, IDS + 1, 0).astype("int32")


def ids_input():
    return keras.Input((3,), dtype="int32")


def weighted_bags():
    ids, weights = ids_input(), keras.Input((3, 1))
    kept = ops.cast(ids != 0, "float32")[..., None] * weights
    bags = ops.sum(layers.Embedding(20, 4)(ids) * kept, axis=1)
    inputs = [PADDED, np.linspace(0, 2, 72, dtype="float32").reshape(24, 3, 1)]
    return keras.Model([ids, weights], layers.Dense(1)(bags)), inputs


def masked_lstm():
    stack = [ids_input(), layers.Embedding(20, 4, mask_zero=True), layers.LSTM(2), layers.Dense(1)]
    return keras.Sequential(stack), PADDED


def two_towers():
    ids, shared = ids_input(), layers.Embedding(20, 4)
    logits = ops.matmul(shared(ids[:, 0]), ops.transpose(ops.mean(shared(ids[:, 1:]), axis=1)))
    diagonal = layers.Lambda(lambda x: ops.diagonal(ops.log_softmax(x))[:, None], (1,))
    return keras.Model(ids, diagonal(logits)), IDS


def activity_penalty():
    return bag_model(activity_regularizer=keras.regularizers.L2(0.1)), IDS


class Take(layers.Layer):
    def __init__(self, shape, **kwargs):
        super().__init__(**kwargs)
        self.values = self.add_weight(shape, "random_normal", name="values")

    def call(self, ids):
        return ops.reshape(
            ops.take(self.values, ids, axis=0), (-1, 3 * int(np.prod(self.values.shape[1:])))
        )


def ranks_one_and_three():
    ids = ids_input()
    features = layers.concatenate([Take((20,))(ids), Take((20, 2, 3))(ids), Take((20, 1, 1))(ids)])
    return keras.Model(ids, layers.Dense(1)(features)), IDS


@pytest.mark.parametrize(
    "build", [weighted_bags, masked_lstm, two_towers, activity_penalty, ranks_one_and_three]
)
def test_stays_on_rows(build, force):
    force("fused")
    (model, x), (stock, _) = build(), build()
    stock.set_weights(model.get_weights())
    model.compile(kso.Adagrad(0.1), "mse")
    stock.compile(densely(keras.optimizers.Adagrad(0.1)), "mse")
    assert_same_weights(fit(model, x, TARGETS), fit(stock, x, TARGETS))
    for line in lines(model.optimizer):
        is_looked_up = line.name.endswith(("embeddings", "values"))
        assert line[1:3] == (("rows", "fused") if is_looked_up else ("dense", SMALL_PATH))


def test_a_table_that_the_loss_does_not_use():
    class Partial(keras.Model):
        def __init__(self):
            super().__init__()
            self.used, self.unused = layers.Embedding(20, 1), layers.Embedding(50_000, 4)
            self.unused.build()

        def call(self, ids):
            return ops.sum(self.used(ids), axis=1)

    model = Partial()
    before = array(model.unused.embeddings)
    model.compile(kso.AdamW(0.1, lazy=True), "mse")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Gradients do not exist")
        fit(model, IDS, TARGETS)
    assert_close(model.unused.embeddings, before, 0)


def test_lora_and_a_tied_output_layer_are_right():
    def build():
        ids, layer = ids_input(), layers.ReversibleEmbedding(20, 4)
        adapted = layers.Embedding(20, 4, lora_rank=2)
        logits = layer(ops.mean(layer(ids) + adapted(ids), axis=1), reverse=True)
        return keras.Model(ids, logits[:, :1])

    model, stock = build(), build()
    stock.set_weights(model.get_weights())
    model.compile(kso.Adagrad(0.1, tables=["lora_embeddings_a"]), "mse")
    stock.compile(densely(keras.optimizers.Adagrad(0.1)), "mse")
    assert_same_weights(fit(model, IDS, TARGETS), fit(stock, IDS, TARGETS))
    assert {line.update for line in lines(model.optimizer)} == {"dense"}


def test_a_stock_optimizer_works_after_ours():
    model, stock = bag_model(), bag_model()
    model.compile(kso.SGD(0.1), "mse")
    stock.compile(keras.optimizers.SGD(0.1), "mse")
    for each in (model, stock):
        fit(each, IDS, TARGETS).compile(densely(keras.optimizers.Adam(0.1)), "mse")
        fit(each, IDS, TARGETS)
    assert_same_weights(model, stock, 1e-4)


def test_tables_are_named_or_matched():
    model, _ = ranks_one_and_three()
    optimizer = kso.RowwiseAdagrad(tables=[f"{model.layers[2].name}/val"])
    optimizer.build(model.trainable_variables)
    shapes = [tuple(optimizer.state_of(v)["accumulator"].shape) for v in model.weights[:3]]
    assert shapes == [(20,), (20,), (20, 1, 1)]
    with pytest.warns(UserWarning, match="'typo' matches none"):
        kso.Adagrad(tables=["typo"]).build(model.trainable_variables)
