"""`SampledSoftmax`, against TensorFlow's own function and float64 NumPy."""

import importlib
import pickle

import keras
import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

import keras_sparse_opt as kso
from helpers import (
    BACKEND,
    array,
    assert_close,
    assert_same_weights,
    densely,
    finish,
    fit,
    lines,
    start_python,
)
from keras_sparse_opt.layers import SampledSoftmax, samplers
from keras_sparse_opt.tables.id_maps import IdMap
from twins import adamw

pytestmark = pytest.mark.shared_out

RANDOM, SIZE = np.random.default_rng(0), 11
TABLE, BIAS = (RANDOM.normal(size=(SIZE, width)).astype("float32") for width in (4, 1))
HIDDEN, LABELS = (
    RANDOM.normal(size=(6, 4)).astype("float32"),
    np.array([0, 3, 3, 10, 1, 0], "int32"),
)
COUNTS = np.array([9, 0, 2, 30, 1, 1, 5, 5, 0.5, 8, 3])
CHANCES = {
    "uniform": np.full(SIZE, 1 / SIZE),
    "log_uniform": np.diff(np.log(np.arange(SIZE + 1) + 1)) / np.log(SIZE + 1),
    "counts": COUNTS.clip(0.5) / COUNTS.clip(0.5).sum(),
    "in_batch": np.bincount(LABELS, minlength=SIZE) / len(LABELS),
}


def head_of(sampler="uniform", count=8, **options):
    head = SampledSoftmax(
        SIZE, count, sampler=COUNTS if sampler == "counts" else sampler, seed=1, **options
    )
    head.build((None, 4))
    head.table.embeddings.assign(TABLE), head.bias.embeddings.assign(BIAS)
    return head


@pytest.mark.everywhere
@pytest.mark.parametrize("sampler", CHANCES)
@pytest.mark.cpu
def test_loss_and_gradients_equal_tensorflows(sampler):
    """A step of SGD at a rate of 1 shows the gradients. Eight negatives of 11 make some hits."""
    tf = importlib.import_module("tensorflow")
    labels, twin, head = LABELS, head_of(sampler), head_of(sampler)
    drawn = twin._sampler.draw(ops.array(labels), twin.seed_generator)
    negatives = array(drawn.ids).astype("int64")
    assert np.isin(negatives, labels).any()
    places, given = keras.Input((), dtype="int32"), keras.Input((), dtype="int32")
    vectors = layers.Embedding(6, 4, weights=HIDDEN)
    model = keras.Model([places, given], head(vectors(places), given))
    model.compile(kso.SGD(1.0), head.loss)
    loss = model.train_on_batch([np.arange(6, dtype="int32"), labels], labels)

    theirs = list(map(tf.constant, (TABLE, BIAS[:, 0], HIDDEN)))
    counts = 8 * CHANCES[sampler].astype("float32")
    if sampler == "in_batch":  # the batch, and then classes that have been no label
        assert negatives[:6].tolist() == labels.tolist() and (negatives[6:] >= 0).any()
        assert not np.isin(negatives[6:], labels).any()
        counts = counts.clip(
            8 / 6 * np.exp(array(drawn.log_factors)[-1]), where=counts == 0, out=counts
        )

    def loss_of(example):
        own = np.delete(negatives, [example] * (sampler == "in_batch"))
        own, label = own[own >= 0], labels[example, None, None]
        arguments = label, theirs[2][example, None], len(own), SIZE
        sampled = own, counts[label], counts[own]
        return tf.nn.sampled_softmax_loss(*theirs[:2], *arguments, 1, sampled, False)

    with tf.GradientTape() as tape:
        tape.watch(theirs)
        expected = tf.reduce_mean(list(map(loss_of, range(6))))
    assert_close(float(loss), float(expected))
    for layer, before, gradient in zip(
        (head.table, head.bias, vectors), theirs, tape.gradient(expected, theirs), strict=True
    ):
        assert_close(layer.embeddings, (before - tf.convert_to_tensor(gradient)).numpy())
    assert {line.update for line in lines(model.optimizer)} == {"rows"}


@pytest.mark.parametrize("sampler", CHANCES)
def test_each_samplers_frequencies(sampler):
    head, labels = (
        head_of(sampler, 30_000),
        ops.array(np.repeat([*LABELS, -1], 20_000).astype("int32")),
    )
    first, second = (array(head._sampler.draw(labels, head.seed_generator).ids) for _ in range(2))
    first, second = first[:30_000], second[:30_000]
    seen, chances = np.bincount(first.astype(int), minlength=SIZE), CHANCES[sampler]
    assert not seen[chances == 0].any() and (first != second).any()
    assert scipy.stats.chisquare(seen[chances > 0], 30_000 * chances[chances > 0]).pvalue > 1e-3


def test_each_sampler_settles_at_the_true_distribution():
    """Biases alone, for 60 classes. The first has half the labels, and the last 30 none."""
    truth = np.concatenate([[0.5], np.full(29, 0.5 / 29), np.zeros(30)])
    labels = np.random.default_rng(0).choice(60, 256 * 150, p=truth).astype("int32")
    cases = [("uniform", 100), ("log_uniform", 20), ("log_uniform", 500), (truth, 20)]
    cases += [("in_batch", 20), ("in_batch", 500)]
    heads = [SampledSoftmax(60, count, sampler=sampler, seed=1) for sampler, count in cases]
    hidden, given = keras.Input((1,)), keras.Input((), dtype="int32")
    model = keras.Model([hidden, given], sum(head(hidden, given) for head in heads))
    rate = keras.optimizers.schedules.CosineDecay(1.0, 150)
    model.compile(kso.Adagrad(rate, 1e-6), heads[0].loss)
    fit(model, [np.zeros((len(labels), 1), "float32"), labels], labels, 256)
    chances = scipy.special.softmax([array(head.bias.embeddings)[:, 0] for head in heads], axis=1)
    assert_close(chances[:, 0], np.full(6, 0.5), 0.04)
    assert (chances[:, 30:].sum(axis=1) < 0.03).all()


@pytest.mark.only("torch")
def test_in_batch_weighs_a_class_that_has_been_no_label_by_its_own_chance():
    """The corrected candidates then sum the whole softmax's denominator, times a constant."""
    (head := SampledSoftmax(400, 256, sampler="in_batch", seed=1)).build((None, 1))
    head._sampler.seen.assign(np.repeat([5000.0, 0.0], 200))
    shares = []
    for _ in range(20):
        drawn = head._sampler.draw(ops.arange(200, dtype="int32"), head.seed_generator)
        weights = np.exp(-array(head._sampler.log_counts(drawn.ids) + drawn.log_factors))
        shares.append(weights[200:][array(drawn.ids)[200:] >= 0].sum() / weights[:200].sum())
    assert np.mean(shares) == pytest.approx(1, abs=0.1)


def test_log_uniform_reaches_the_last_bits_of_a_large_class():
    sampler = samplers.LogUniform(None, 60_000, IdMap(10**8))
    ids = ops.convert_to_numpy(sampler.draw(None, keras.random.SeedGenerator(0)).ids)
    assert scipy.stats.chisquare(np.bincount(ids[ids > 3e7] % 16)).pvalue > 1e-3
    assert (
        scipy.stats.kstest(np.log(ids[ids > 1e4]), "uniform", (np.log(1e4), np.log(1e4))).pvalue
        > 1e-3
    )


@given(
    st.lists(st.sampled_from([0, 1, 1, 2, 3, 7, 1e-3, 1e6]), min_size=1, max_size=12).filter(any)
)
def test_an_alias_table_gives_each_class_its_share(counts):
    kept, aliases = samplers._alias_table(shares := np.array(counts) / np.mean(counts))
    assert_close(kept + np.bincount(aliases, 1 - kept, len(counts)), shares, 1e-9)
    assert kept.min() > -1e-9


SCORES = HIDDEN.astype("float64") @ TABLE.T + BIAS.T
EXACT = scipy.special.logsumexp(SCORES, axis=1) - SCORES[np.arange(6), LABELS]


@pytest.fixture
def thin_slices(monkeypatch):
    """Four classes each, so that the last slice goes over one again."""
    monkeypatch.setattr("keras_sparse_opt.layers.all_classes._SCORES", 24)


@pytest.mark.everywhere
@pytest.mark.parametrize("xla", [False, True] if BACKEND == "tensorflow" else [False])
@pytest.mark.telling
def test_outside_training_it_is_exact_and_serves_predictions(xla, thin_slices):
    head, hidden, labels = head_of(), keras.Input((3, 4)), keras.Input((3,), dtype="int32")
    model = keras.Model(
        [hidden, labels], [head(hidden, labels), head.logits(hidden), *head.top_k(hidden, 3)]
    )
    model.jit_compile = xla or BACKEND == "jax"
    losses, logits, values, ids = model.predict_on_batch(
        [HIDDEN.reshape(2, 3, 4), LABELS.reshape(2, 3)]
    )
    assert_close(losses, EXACT), assert_close(logits, SCORES)
    assert (
        ids.shape == (2, 3, 3) and ids.reshape(6, 3).tolist() == np.argsort(-SCORES)[:, :3].tolist()
    )
    assert_close(values, -np.sort(-SCORES)[:, :3])
    assert array(head.top_k(HIDDEN, SIZE)[1]).tolist() == np.argsort(-SCORES).tolist()


@pytest.mark.parametrize(("size", "k"), [(1001, 7), (40_003, 30)])
def test_top_k_of_many_classes(size, k):
    (head := SampledSoftmax(size, 1)).build((None, 4))
    hidden = RANDOM.normal(size=(128, 4)).astype("float32")
    scores = hidden @ array(head.table.embeddings).T
    values, ids = map(array, head.top_k(hidden, k))
    assert_close(values, -np.sort(-scores)[:, :k])
    assert_close(values, np.take_along_axis(scores, ids.astype(int), 1))
    assert all(len(set(row)) == k for row in ids)


def test_the_exact_loss_has_its_gradient(thin_slices):
    head, hidden, labels = head_of(), keras.Input((4,)), keras.Input((), dtype="int32")

    class Exact(keras.Model):
        def call(self, inputs):
            return head(*inputs, training=False)

    model = Exact()
    model.head = head
    model.compile("sgd", head.loss), model([hidden, labels])
    model.train_on_batch([HIDDEN, LABELS], LABELS)
    slopes = (scipy.special.softmax(SCORES, axis=1) - np.eye(SIZE)[LABELS]) / 6
    assert_close(head.table.embeddings, TABLE - 0.01 * slopes.T @ HIDDEN, 1e-6)


@pytest.mark.parametrize("sampler", ["uniform", "in_batch"])
def test_masked_positions_and_labels_outside_count_for_nothing(sampler):
    def trained(tokens, labels):
        inputs = [keras.Input((None,), dtype="int32") for _ in range(2)]
        head, vectors = head_of(sampler, 6), layers.Embedding(6, 4, weights=HIDDEN, mask_zero=True)
        model = keras.Model(inputs, head(vectors(inputs[0]), inputs[1]))
        model.compile(kso.SGD(1.0, weight_decay=0.1), head.loss)
        batch = [np.array([each], "int32") for each in (tokens, labels)]
        losses = model.test_on_batch(batch, batch[1]), model.train_on_batch(batch, batch[1])
        return [np.array(losses[0]), array(head.table.embeddings), array(head.bias.embeddings)]

    padded, plain = trained([1, 0, 2, 3, 4], [3, 7, 5, SIZE, -1]), trained([1, 2], [3, 5])
    for pair in zip(padded, plain, strict=True):
        assert_close(*pair)


X, Y = (RANDOM.integers(40, size=shape).astype("int32") for shape in ((16, 3), 16))


def next_item(optimizer, is_tied=True, size=50, sampler="log_uniform", **options):
    keras.utils.set_random_seed(0)
    table, history, labels = (
        layers.Embedding(size, 4),
        keras.Input((3,), dtype="int32"),
        keras.Input((), dtype="int32"),
    )
    head = SampledSoftmax(size, 5, table if is_tied else None, sampler, name="head")
    model = keras.Model([history, labels], head(ops.mean(table(history), axis=1), labels))
    model.compile(optimizer, head.loss, **options)
    return model


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.telling
def test_attached_it_equals_stock_keras_with_validation_between(is_tied, force):
    force("fused")
    kso.attach(ours := next_item(adamw(), is_tied))
    pair = ours, next_item(densely(adamw()), is_tied)
    for model in pair:
        fit(model, [X, Y], Y, epochs=2, validation_data=([X[:4], Y[:4]], Y[:4]))
    assert_same_weights(*pair, 1e-4)
    assert_close(*(np.array(model.history.history["val_loss"]) for model in pair), 1e-4)
    assert [line[1::4] for line in lines(ours.optimizer)] == [("rows", "deferred")] * (3 - is_tied)


@pytest.mark.everywhere
@pytest.mark.parametrize("sampler", ["in_batch", "counts"])
def test_a_step_allocates_no_table_even_under_a_mixed_policy(sampler, policy):
    policy("mixed_bfloat16")
    size, allocations = 400_006, importlib.import_module(f"on_{BACKEND}.allocations")
    is_lazy = sampler == "in_batch"
    model = next_item(
        kso.Adam(lazy=is_lazy), is_lazy, size, sampler if is_lazy else np.arange(size)
    )
    if not is_lazy:
        kso.attach(model)
    assert not allocations.makes_a_table(model, (X[:4], Y[:4]), Y[:4], size)


def test_mixed_float16_with_a_loss_scale(policy):
    expected = next_item("adam").test_on_batch([X, Y], Y)
    policy("mixed_float16")
    model = next_item("adam")
    assert model.output.dtype == "float32"
    assert_close(float(model.test_on_batch([X, Y], Y)), float(expected), 1e-2)
    assert np.isfinite(fit(model, [X, Y], Y).history.history["loss"]).all()


@pytest.mark.parametrize("is_tied", [True, False])
def test_it_is_saved_with_its_tie_and_its_counts(is_tied, tmp_path):
    model = next_item(kso.Adagrad(0.1), is_tied, sampler=np.arange(50))
    fit(model, [X, Y], Y).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same_weights(model, loaded, 0)
    assert (loaded.get_layer("head").table in loaded.layers) == is_tied
    assert_close(
        float(loaded.test_on_batch([X, Y], Y)), float(model.predict_on_batch([X, Y]).mean())
    )


def nested(model):
    return keras.Model(
        inputs := [keras.Input(x.shape[1:], dtype=x.dtype) for x in model.inputs], model(inputs)
    )


COPIES = {
    "clone": keras.models.clone_model,
    "clone, nested": lambda model: keras.models.clone_model(nested(model)).layers[-1],
    "recursive": lambda model: keras.models.clone_model(nested(model), recursive=True).layers[-1],
    "config": lambda model: keras.Model.from_config(model.get_config()),
    "clone of a file": lambda model: keras.models.clone_model(pickle.loads(pickle.dumps(model))),
}


@pytest.mark.everywhere
@pytest.mark.parametrize("how", COPIES)
def test_a_copy_has_the_tie_and_the_sampler(how):
    model = next_item("sgd", sampler=np.arange(50) ** 2)
    copy = COPIES[how](model)
    head, original = copy.get_layer("head"), model.get_layer("head")
    assert head.table in copy.layers and head.table is not original.table
    assert len(head.non_trainable_weights) == 3 and len(copy.weights) == len(model.weights)
    for ours, theirs in zip(*(h.non_trainable_weights for h in (head, original)), strict=True):
        assert ours is not theirs
        assert_close(ours, array(theirs), 0)
    copy.set_weights(model.get_weights())


def test_a_table_that_comes_after_its_head_is_tied_or_refused():
    table, hidden, ids = layers.Embedding(9, 4), keras.Input((4,)), keras.Input((), dtype="int32")
    losses = SampledSoftmax(9, 2, table, name="head")(hidden, ids)
    model = keras.Model([hidden, ids], [losses * 2, table(ids)])
    clone = keras.models.clone_model(model)
    assert clone.get_layer("head").table in clone.layers
    with pytest.raises((TypeError, ValueError), match="clone_model"):
        keras.models.model_from_json(model.to_json())


@pytest.mark.parametrize("metric", ["accuracy", "sparse_top_k_categorical_accuracy"])
def test_a_metric_of_predictions_on_its_losses_is_refused(metric):
    model = next_item("sgd", metrics=[metric])
    assert model.predict_on_batch([X, Y]).shape == Y.shape
    with pytest.raises(ValueError, match=rf"each example's loss.*{metric}.*top_k"):
        fit(model, [X, Y], Y)


def test_recall_comes_from_a_second_output_beside_a_metric_of_the_loss():
    def perplexity(labels, losses):
        return ops.exp(losses)

    head, hidden, labels = head_of(), keras.Input((4,)), keras.Input((), dtype="int32")
    model = keras.Model([hidden, labels], [head(hidden, labels), head.logits(hidden)])
    recall = keras.metrics.SparseTopKCategoricalAccuracy(3)
    model.compile("sgd", [head.loss, None], metrics=[[perplexity], [recall]])
    *_, mean, found = model.test_on_batch([HIDDEN, LABELS], [LABELS, LABELS])
    assert_close(float(mean), np.exp(EXACT).mean(), 1e-4)
    assert_close(float(found), (np.argsort(-SCORES)[:, :3] == LABELS[:, None]).any(1).mean())


def test_labels_of_minus_one_pad_a_sequence_whose_mask_is_lost():
    tokens, labels = (keras.Input((4,), dtype="int32") for _ in range(2))
    head, vectors = head_of(), layers.Embedding(6, 4, weights=HIDDEN, mask_zero=True)(tokens)
    hidden = layers.Add()([vectors, layers.MultiHeadAttention(1, 2)(vectors, vectors)])
    model = keras.Model([tokens, labels], [head(hidden, labels), head.logits(hidden)])
    losses, logits = model.predict_on_batch([np.array([[1, 2, 0, 0]]), np.array([[2, 0, -1, -1]])])
    exact = scipy.special.logsumexp(logits[0, :2], axis=1) - logits[0, [0, 1], [2, 0]]
    assert_close(losses, [*exact, 0, 0])


@pytest.mark.heavy
@pytest.mark.cpu
def test_the_exact_loss_and_top_k_hold_a_small_part_of_the_scores():
    """All of them would take 1 GB."""
    script = """if True:
        import resource, keras, numpy as np, keras_sparse_opt as kso
        head = kso.layers.SampledSoftmax(250_000, 8)
        hidden, labels = keras.Input((8,)), keras.Input((), dtype="int32")
        model = keras.Model([hidden, labels], [head(hidden, labels), head.top_k(hidden, 5)[1]])
        peaks = []
        for count in (32, 1024):
            model.predict([np.ones((count, 8), "f"), np.ones(count, "i")], 1024, verbose=0)
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        assert peaks[1] - peaks[0] < 400_000, peaks
    """
    finish(start_python("-c", script))


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SampledSoftmax(9, 0), "num_sampled"),
        (lambda: SampledSoftmax(9, 10**9), "num_sampled.*16777216"),
        (
            lambda: head_of(count=2**20)(np.ones((4096, 4)), np.ones(4096, "int32"), training=True),
            r"2\*\*31 scores",
        ),
        (lambda: SampledSoftmax(9, 2, sampler="zipf"), "log_uniform"),
        (lambda: SampledSoftmax(9, 2, sampler="counts"), "an array of 9 counts"),
        (lambda: SampledSoftmax(9, 2, sampler=[1, 2]), "9 counts"),
        (lambda: SampledSoftmax(2, 2, sampler=[1, -2]), "0 or more"),
        (lambda: SampledSoftmax(2, 2, sampler=[1, np.nan]), "finite"),
        (lambda: SampledSoftmax(9, 2, layers.Embedding(8, 4)), "9 classes.*with 8 rows"),
        (lambda: SampledSoftmax(9, 2, layers.Embedding(9, 3))(HIDDEN, LABELS), r"Dense\(3\)"),
        (lambda: head_of()(HIDDEN, np.eye(SIZE)[LABELS]), "one-hot"),
        (lambda: head_of()(HIDDEN, LABELS[:3]), "one label for each"),
        (lambda: head_of()(HIDDEN, LABELS.astype("int64") + 2**32), "32 bits"),
        (lambda: head_of().top_k(HIDDEN, 12), "<= 11"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_labels_in_a_column_or_as_floats_and_a_batch_with_none_inside():
    head = head_of()
    assert_close(head(HIDDEN, LABELS[:, None].astype("float32")), EXACT)
    with pytest.warns(UserWarning, match=r"labels in \[0, 11\)"):
        assert_close(head(HIDDEN, LABELS + SIZE, training=True), 0.0, 0)
