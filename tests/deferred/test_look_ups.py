"""`attach` serves the look-up, whichever layer makes it, in training and in prediction."""

import importlib
import threading
import warnings
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_sparse_opt as kso
from catalog import multi
from helpers import (
    BACKEND,
    array,
    assert_close,
    assert_same_weights,
    bag_data,
    bag_model,
    fit,
    lines,
)
from twins import X, Y, adamw, attached, compiled, is_pending, steps, stock, twins

pytestmark = pytest.mark.shared_out

INITIAL = keras.initializers.RandomUniform(-1, 1, 1)


class Doubled(layers.Embedding):
    def call(self, ids):
        return 2 * super().call(ids)


class Shifted(layers.Embedding):
    def call(self, ids):
        return ops.take(self.embeddings, -ids, axis=0) + ops.take(self.embeddings, [3], axis=-2)


class Own(keras.Layer):
    """A matrix and a vector, neither named `embeddings`."""

    def build(self, shape):
        self.items = self.add_weight((20, 4), INITIAL, name="item_vectors")
        self.biases = self.add_weight((20,), INITIAL, name="item_biases")

    def call(self, ids):
        biases = ops.take(self.biases, ids if BACKEND == "tensorflow" else ops.cast(ids, "int8"))
        return ops.take(self.items, ids, axis=0) + biases[..., None]


def of_every_kind():
    ids = keras.Input((3,), dtype="int32")
    kinds = Doubled, Shifted, layers.ReversibleEmbedding
    found = [kind(20, 4, embeddings_initializer=INITIAL)(ids) for kind in kinds]
    both = layers.add(found) * Own()(ids)
    return keras.Model(ids, ops.mean(both, axis=(1, 2))[:, None])


def test_subclasses_and_weights_of_ones_own():
    ours, theirs = compiled(model=of_every_kind), stock(model=of_every_kind)
    kso.attach(ours, tables=["item_"])
    steps([ours, theirs], 6)
    assert [(line.update, line.idle_rows) for line in lines(ours.optimizer)] == [
        ("rows", "deferred")
    ] * 5
    assert_close(ours.predict_on_batch(X), theirs.predict_on_batch(X))
    assert is_pending(ours)
    assert_same_weights(ours, theirs)


def own_model():
    return keras.Sequential([keras.Input((3,), dtype="int32"), Own(), *bag_model().layers[1:]])


def test_a_weight_that_is_not_named_takes_the_pass_and_says_how_to_name_it():
    steps([model := attached(model=own_model)], 1)
    assert "kso.attach(model, tables=[...])" in lines(model.optimizer)[0].reason


@pytest.mark.parametrize(
    "make",
    [
        keras.optimizers.RMSprop,
        lambda: kso.Adam(tables=["biases"]),
        lambda: multi(library=keras.optimizers),
    ],
    ids=["stock, with counters", "ours", "wrapped"],
)
def test_tables_reach_an_optimizer_that_is_built(make):
    model = compiled(make, own_model)
    model.optimizer.build(model.trainable_variables)
    with warnings.catch_warnings(action="error", category=UserWarning):
        kso.attach(model, tables=["item_vectors"])
    assert next(x for x in lines(model.optimizer) if "vectors" in x.name).idle_rows == "deferred"


def test_a_pattern_that_matches_nothing_changes_nothing():
    model = compiled(model=own_model)
    for tables, message in ((["typo"], r"item_vectors.*Received: \['typo'\]"), ("items", "a list")):
        with pytest.raises(ValueError, match=message):
            kso.attach(model, tables=tables)
    assert not isinstance(model.optimizer, kso.Optimizer)


def test_take_along_another_axis_is_a_read_of_the_whole_table():
    ours, theirs = pair = twins()
    for axis in (1, None):
        steps(pair)
        assert_close(*(array(ops.take(m.weights[0], [3, 1], axis=axis)) for m in (ours, theirs)))
        assert not is_pending(ours)


# Prediction

PER_CALL = 1 + (BACKEND == "tensorflow")  # the other trainers' `train_on_batch` takes just one
PREDICTIONS = {
    "predict_on_batch": lambda model: model.predict_on_batch(X[:4]),
    "predict": lambda model: model.predict(X[:12], 4, verbose=0),
    "evaluate": lambda model: model.evaluate(X[:12], Y[:12], 4, verbose=0),
    "test_on_batch": lambda model: model.test_on_batch(X[:4], Y[:4]),
}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": lambda: bag_model(pooled=True), "steps_per_execution": PER_CALL},
        pytest.param({"jit_compile": True}, marks=pytest.mark.only("tensorflow")),
    ],
    ids=["plain", "bags", "XLA"],
)
def test_prediction_catches_up_only_the_rows_that_it_looks_up(options, force):
    force("fused")
    ours, theirs = pair = attached(**options), stock()
    for first, predict in enumerate(PREDICTIONS.values()):
        steps(pair, 2, 2 * first)
        assert_close(*(np.array(predict(model)) for model in pair))
        assert is_pending(ours)
    assert_same_weights(ours, theirs)
    assert_close(*map(PREDICTIONS["predict_on_batch"], pair))


def test_so_do_validation_and_a_model_inside_the_attached_one():
    def nested():
        return keras.Sequential([keras.Input((3,), dtype="int32"), bag_model()])

    def train(model):
        def look(epoch, logs):
            own = callback.model
            seen.extend([logs["val_loss"], own.layers[0].predict_on_batch(X[:4]).sum()])
            assert not isinstance(own.optimizer, kso.Optimizer) or is_pending(own)

        seen, callback = [], keras.callbacks.LambdaCallback(on_epoch_end=look)
        fit(model, X[:8], Y[:8], epochs=2, validation_data=(X[8:], Y[8:]), callbacks=[callback])
        return np.array(seen)

    assert_close(*map(train, twins(model=nested)))


def test_a_prediction_that_reads_one_table_whole_leaves_the_other_pending():
    class Scores(keras.Model):
        def __init__(self):
            super().__init__()
            self.users, self.items = (layers.Embedding(20, 4, INITIAL) for _ in range(2))
            self(X, training=True)

        def call(self, ids, training=False):
            if training:
                return ops.sum(self.users(ids[:, 0]) * self.items(ids[:, 1]), 1, keepdims=True)
            return ops.matmul(self.users(ids[:, 0]), ops.transpose(self.items.embeddings))

    ours, _ = pair = twins(model=Scores)
    for first in (0, 3):
        steps(pair, 3, first)
        assert_close(*(model.predict(X[:8], 4, verbose=0) for model in pair))
        users, items = ours.optimizer._updater.deferred.tables.values()
        assert users.is_pending and not items.is_pending


@pytest.mark.only("tensorflow", "torch")  # JAX's own loops can't share a model between threads
def test_a_thread_that_predicts_while_another_trains():
    """Weight decay alone moves the row, so each prediction must be a power of it."""

    def model():
        return keras.Sequential(
            [keras.Input((), dtype="int32"), layers.Embedding(5000, 32, "ones")]
        )

    ours = attached(lambda: keras.optimizers.SGD(1.0, weight_decay=0.01), model)
    x, y = np.zeros(2, "int32"), np.zeros((2, 32), "float32")
    ours.train_on_batch(x, y)
    ours.predict_on_batch(ids := np.arange(1, 5000, dtype="int32"))
    thread = threading.Thread(target=lambda: [ours.train_on_batch(x, y) for _ in range(99)])
    thread.start()
    while thread.is_alive():
        shown = np.log(ours.predict_on_batch(ids)) / np.log(0.99)
        assert np.abs(shown - np.round(shown[0, 0])).max() < 0.01
    assert_close(ours.predict_on_batch(ids), 0.99**100)


@pytest.mark.only("tensorflow", "torch")
def test_predicting_between_steps_allocates_no_table():
    peak_bytes = importlib.import_module(f"on_{BACKEND}.allocations").peak_bytes
    model = attached(model=lambda: bag_model(2_000_003, 2))

    def predict_then_train():
        model.predict_on_batch(X[:2])
        steps([model], 1)

    for _ in range(2):
        predict_then_train()
    assert peak_bytes(predict_then_train) < 2_000_003


# Compiling


def tied():
    ids, table = keras.Input((3,), dtype="int32"), layers.ReversibleEmbedding(20, 4)
    return keras.Model(ids, table(ops.mean(table(ids), axis=1), reverse=True)[:, :1])


def unbuilt():
    return keras.Sequential([layers.Embedding(20, 4), layers.Flatten(), layers.Dense(1)])


@pytest.mark.only("tensorflow", "jax")
@pytest.mark.parametrize("make", [bag_model, unbuilt, tied])
def test_it_traces_its_step_as_often_as_stock_keras(make):
    def counts(is_attached):
        model, traces = compiled(model=make), []
        step = model.train_step
        model.train_step = lambda *arguments: traces.append(None) or step(*arguments)
        if is_attached:
            kso.attach(model)
        for _ in range(4):
            fit(model, X[:8], Y[:8]).predict_on_batch(X[:4])
            model.get_weights()
            yield len(traces)
        assert not is_attached or make is tied or lines(model.optimizer)[0].idle_rows == "deferred"

    # TensorFlow traces twice to make an optimizer's variables, which `attach` makes beforehand.
    spared = BACKEND == "tensorflow" and make is not unbuilt
    assert list(counts(True)) == [count - spared for count in counts(False)]


@pytest.mark.only("jax")
def test_nothing_is_compiled_after_the_first_fit():
    import jax

    compiles = []
    listener = jax.monitoring.register_event_duration_secs_listener
    listener(lambda event, *args, **kwargs: compiles.extend([event] * ("backend_compile" in event)))
    model = fit(attached(), X[:8], Y[:8])
    count = len(compiles)
    for _ in range(3):
        fit(model, X[:8], Y[:8])
    assert len(compiles) == count > 0


# Small tables


@pytest.mark.parametrize("size", [1000, 30_000])
def test_a_small_table_is_stepped_whole_with_no_warning(size, real_sizes):
    ours, theirs = twins(lambda: adamw(use_ema=True), lambda: bag_model(size, 8))
    assert_same_weights(fit(ours, X, Y), fit(theirs, X, Y))
    line = lines(ours.optimizer)[0]
    assert (line.update, line.idle_rows) == ("rows", "stepped") and "so small" in line.reason


def test_a_large_one_is_deferred(real_sizes):
    model = attached(model=lambda: bag_model(100_000, 64))
    model.optimizer.build(model.trainable_variables)
    assert lines(model.optimizer)[0].idle_rows == "deferred"


@pytest.mark.only("torch")
@pytest.mark.parametrize("is_pending", [False, True])
def test_our_own_node_gives_rows_only_where_nobody_expects_the_whole(is_pending):
    import torch

    model, (x, y) = bag_model(), bag_data(6)  # fewer ids than rows
    model.compile(kso.AdamW(0.1), "mse"), kso.attach(model)
    model.train_on_batch(x, y)
    if not is_pending:
        model.optimizer.lazy = True
    parameter, seen = model.weights[0].value, []

    def gradient(scale=model.optimizer.scale_loss, between=lambda: None, **options):
        rows = model.layers[0](x)
        assert rows.grad_fn.name() == "_LookUpBackward"
        loss = scale(ops.sum(rows * torch.from_numpy(y)[..., None]))
        between()
        return torch.autograd.grad(loss, parameter, **options)[0]

    expected = np.zeros((20, 4))
    np.add.at(expected, x, y[..., None])
    found = [gradient(), gradient(lambda loss: loss), gradient(create_graph=True)]
    found.append(gradient(between=lambda: parameter.register_hook(seen.append)))
    assert [each.is_sparse for each in (*found, *seen)] == [True, False, False, False, False]
    for each in found:
        assert_close(each.to_dense(), expected)
    is_ours = model.layers[0](np.tile(x, (2, 1))).grad_fn.name() == "_LookUpBackward"
    assert is_ours == is_pending  # current rows of a table that is no larger than the batch


@pytest.mark.only("jax")
def test_tables_of_one_kind_share_their_compiled_catch_up():
    import jax

    ids = keras.Input((3,), dtype="int32")
    start = [keras.initializers.RandomUniform(-1, 1, seed) for seed in range(3)]
    ours, stock = (
        keras.Model(ids, sum(keras.layers.Embedding(20, 1, each)(ids) for each in start))
        for _ in range(2)
    )
    for model in (ours, stock):
        model.compile(keras.optimizers.AdamW(0.1, 0.5, epsilon=1e-3), "mse")
    kso.attach(ours)
    for x in np.arange(9, dtype="int32").reshape(3, 1, 3):
        ours.train_on_batch(x, np.ones((1, 3, 1))), stock.train_on_batch(x, np.ones((1, 3, 1)))
    with mock.patch.object(jax, "jit", wraps=jax.jit) as spy:
        ours.optimizer.catch_up()
    assert sum("donate_argnums" in call.kwargs for call in spy.mock_calls) == 1
    assert_same_weights(ours, stock, 1e-4)
