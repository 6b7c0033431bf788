"""Pooled gradients, from `EmbeddingBag` or the stock layers, through every rule and option."""

import importlib

import keras
import numpy as np
import pytest
from keras import constraints, layers, ops

import keras_sparse_opt as kso
from catalog import CLASSES, make, multi
from helpers import (
    BACKEND,
    DEVICE,
    array,
    assert_close,
    assert_same_weights,
    bag_data,
    bag_model,
    densely,
    fit,
    line_of_table,
)
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.training.pipeline import Pipeline
from twins import adamw, is_pending

pytestmark = pytest.mark.shared_out

X, Y = bag_data()
makes_a_table = importlib.import_module(f"on_{BACKEND}.allocations").makes_a_table


@pytest.fixture
def forms(monkeypatch):
    """For each step that is run or traced, whether the first variable's gradient was pooled."""
    seen, step = [], Pipeline.step

    def spy(pipeline, gradients, forced):
        first = next(iter(gradients.values()))
        seen.append(isinstance(first, Rows) and first.pooling is not None)
        step(pipeline, gradients, forced)

    monkeypatch.setattr(Pipeline, "step", spy)
    return seen


OPTIONS = {
    "clipnorm": lambda: make("Adam", clipnorm=0.1, frozen_rows=[2, 3, 9]),
    "global_clipnorm": lambda: make("RowwiseAdagrad", global_clipnorm=0.1, loss_scale_factor=8.0),
    "clipvalue": lambda: make("Adagrad", clipvalue=0.05, table_l2=0.1, epsilon=0.0),
    "clipvalue, not lazy": lambda: make("AdamW", clipvalue=0.05, table_l2=0.1, lazy=False),
    "accumulation": lambda: make("RMSprop", gradient_accumulation_steps=2, clipnorm=0.1),
    "wrapped": lambda: kso.LossScaleOptimizer(multi(make("Momentum", use_ema=True))),
    "wrapped, stock": lambda: kso.LossScaleOptimizer(keras.optimizers.Adagrad(0.1)),
}
# Every rule gets the same summed rows, so the backends that compile take turns at them.
RULES = {"torch": CLASSES, "jax": CLASSES[::9], "tensorflow": CLASSES[4::9]}[BACKEND]
CASES = {**OPTIONS, **{name: lambda name=name: make(name) for name in RULES}}


@pytest.mark.parametrize("case", CASES)
def test_it_equals_the_stock_layers(case, force, forms, monkeypatch):
    def trained(forced, pooled):
        force(forced)
        constraint = constraints.MaxNorm(1.0, axis=1) if case == "clipnorm" else None
        model = bag_model(pooled=pooled, embeddings_constraint=constraint)
        model.compile(CASES[case](), "mse")
        return fit(model, X, Y)

    plain = trained("native", False)
    assert not any(forms)
    forms.clear()
    monkeypatch.setattr("keras_sparse_opt.core.pooled.SMALL_BATCH", 0)
    for forced in ("fused", "native") if case in OPTIONS or BACKEND == "torch" else ("fused",):
        assert_same_weights(trained(forced, True), plain)
    assert set(forms) == (set() if "stock" in case else {True})


def weighted_model(pooled=True):
    """Its ids' weights are learnt, and one table serves two bags and a plain look-up."""
    ids, initial = keras.Input((3,), dtype="int32"), keras.initializers.RandomUniform(-1, 1, 1)
    weights = layers.Dense(3, "sigmoid", kernel_initializer=initial)(ops.cast(ids, "float32") / 20)
    if pooled:
        table = kso.layers.EmbeddingBag(20, 4, "sum", embeddings_initializer=initial)
        parts = table(ids, weights), table(ids[:, :2] + 1), table(ids[:, :1])
    else:
        table = layers.Embedding(20, 4, initial)
        rows = table(ids) * ops.expand_dims(weights, -1), table(ids[:, :2] + 1), table(ids[:, :1])
        parts = [ops.sum(each, axis=1) for each in rows]
    return keras.Model(ids, ops.sum(parts[0] * parts[1] + parts[2], axis=1, keepdims=True))


@pytest.mark.parametrize(
    ("forced", "options"), [("fused", {"clipvalue": 0.1}), ("native", {"clipnorm": 0.5})], ids=str
)
def test_attached_it_equals_keras(forced, options, force, short_history, always_pooled):
    force(forced)
    ours, stock = weighted_model(), weighted_model(pooled=False)
    ours.compile(adamw(**options), "mse")
    stock.compile(densely(adamw(**options)), "mse")
    kso.attach(ours)
    for start in range(0, 24, 2):
        batch = X[start : start + 2], Y[start : start + 2]
        assert_close(*(float(model.train_on_batch(*batch)) for model in (ours, stock)), 1e-4)
    assert line_of_table(ours)[1:3] == ("rows", forced), line_of_table(ours).reason
    assert is_pending(ours)
    assert_close(ours(X), array(stock(X)), 1e-4)
    assert_close(*(model.predict(X, verbose=0) for model in (ours, stock)), 1e-4)
    assert_same_weights(ours, stock, 1e-4)


def _weights(ids):
    return ops.expand_dims(ops.cast(ids, "float32") / 9, -1)


def _first(ids):
    return layers.Lambda(lambda ids: ids[:1], output_shape=(3,))(ids)


def _masked(table, ids):
    table.mask_zero = table.supports_masking = True
    return layers.GlobalAveragePooling1D()(table(ids))


# Each gives a vector for each example, and the backends on which its gradient stays pooled.
EVERYWHERE, IN_GRAPHS = ("tensorflow", "jax", "torch"), ("tensorflow", "jax")
STOCK = {
    "average": (lambda t, ids: layers.GlobalAveragePooling1D()(t(ids)), EVERYWHERE),
    "sum": (lambda t, ids: ops.sum(t(ids), axis=1), EVERYWHERE),
    "over the batch": (
        lambda t, ids: ops.sum(ops.sin(ops.mean(t(ids), axis=0))) * _weights(ids)[:, 0],
        EVERYWHERE,
    ),
    "and a plain one": (lambda t, ids: ops.mean(t(ids), axis=-2) * t(ids[:, 0]), EVERYWHERE),
    "masked": (_masked, IN_GRAPHS),
    "weighted": (lambda t, ids: ops.sum(t(ids) * _weights(ids), axis=1), IN_GRAPHS),
    "shared ids": (
        lambda t, ids: ops.sum(t(_first(ids)) * _weights(ids), axis=1),
        ("tensorflow",),
    ),
    # A graph with no fixed batch size can't tell that each of these bags has one id.
    "over the width": (lambda t, ids: ops.mean(t(ids), axis=2), ("tensorflow",)),
    "two uses": (lambda t, ids: ops.mean(rows := t(ids), axis=1) + rows[:, 0], ()),
    "not linear": (lambda t, ids: ops.sum(ops.tanh(t(ids)), axis=1), ()),
    "each column": (lambda t, ids: ops.sum(t(ids) * np.arange(12.0).reshape(3, 4), axis=1), ()),
}


@pytest.mark.parametrize("case", STOCK)
@pytest.mark.everywhere
def test_a_broadcast_behind_the_stock_layer_stays_pooled(case, forms, force, always_pooled):
    def trained(optimizer):
        ids = keras.Input((3,), dtype="int32")
        table = layers.Embedding(20, 4, keras.initializers.RandomUniform(-1, 1, 1))
        model = keras.Model(ids, ops.sum(ops.sin(STOCK[case][0](table, ids)), 1, keepdims=True))
        model.compile(optimizer, "mse")
        # A short last batch makes TensorFlow trace a second graph, for batches of any size.
        count = 10 if BACKEND == "tensorflow" else 8
        return fit(model, X[:count], Y[:count])

    force("fused")
    stock = trained(densely(keras.optimizers.Adagrad(0.5)))
    assert_same_weights(trained(kso.Adagrad(0.5)), stock)
    assert forms[-1] == (BACKEND in STOCK[case][1])
    assert forms[0] == forms[-1] or case in ("shared ids", "over the width")


def long_bags(optimizer, is_weighted=False, is_stock=False, size=5000):
    ids = keras.Input((64,), dtype="int32")
    if is_stock:
        sums = ops.sum(ops.tanh(layers.Embedding(5000, 128)(ids)), axis=1)
    else:
        weights = layers.Dense(64)(ops.cast(ids[:, :2], "float32")) if is_weighted else None
        sums = kso.layers.EmbeddingBag(size, 128, mask_zero=is_weighted)(ids, weights)
    model = keras.Model(ids, layers.Dense(1)(sums))
    model.compile(optimizer, "mse")
    kso.attach(model)
    return model


SPARING = {
    "plain": lambda: long_bags(kso.RowwiseAdagrad()),
    "clipvalue": lambda: long_bags(
        kso.LossScaleOptimizer(kso.LazyAdam(clipvalue=1.0, frozen_rows=[1]))
    ),
    "weighted, clipped, caught up": lambda: long_bags(adamw(0.001, clipnorm=1.0), is_weighted=True),
    "a small table": lambda: long_bags(kso.Adagrad(), size=50),
    "control": lambda: long_bags(kso.SGD(), is_stock=True),
}


@pytest.mark.skipif(DEVICE == "gpu" and BACKEND != "torch", reason="it takes a kernel")
@pytest.mark.parametrize("case", SPARING)
@pytest.mark.everywhere
def test_no_pass_makes_a_row_for_each_id(case, monkeypatch):
    monkeypatch.setattr("keras_sparse_opt.deferred.history.LENGTH", 512)
    ids = np.random.default_rng(0).permutation(5000)[: 32 * 64].reshape(32, 64).astype("int32")
    model = SPARING[case]()
    is_made = makes_a_table(model, ids, Y[:1].repeat(32, 0), ids.size * 128)
    assert is_made == (case == "control")
