"""`SampledSoftmax` over a `DynamicEmbedding`, and `top_k`'s exclusions, against float64 NumPy."""

import importlib

import keras
import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import keras_sparse_opt as kso
from helpers import BACKEND, array, assert_close, assert_same_weights, densely, fit, lines
from keras_sparse_opt.layers import DynamicEmbedding, SampledSoftmax
from twins import adamw

pytestmark = pytest.mark.shared_out

RANDOM = np.random.default_rng(0)
ITEMS = np.array(["hat", -1, 2**63 + 5, 0, "shoes", 2**31, 2**16, "coat"], object)
KEYS, HIDDEN = kso.keys(ITEMS), RANDOM.normal(size=(4, 3)).astype("float32")
X = kso.keys(RANDOM.choice(ITEMS, (16, 2)))
DATA = [X[:, 0], X[:, 1]], np.zeros(16, "float32")
SAMPLERS = ["uniform", "in_batch"]


def next_item(optimizer, sampler="uniform", capacity=40, min_count=1, count=6):
    keras.utils.set_random_seed(0)
    table = DynamicEmbedding(capacity, 3, min_count, name="items")
    head = SampledSoftmax(num_sampled=count, table=table, sampler=sampler, seed=1, name="head")
    keys, labels = (keras.Input((2,), dtype="int32") for _ in range(2))
    model = keras.Model([keys, labels], head(table(keys), labels))
    model.compile(optimizer, head.loss)
    return model


def filled(sampler="uniform", capacity=40, count=6):
    """A head whose free rows would win every comparison."""
    head = next_item("sgd", sampler, capacity, count=count).get_layer("head")
    table, bias = head.table.embeddings, head.bias.embeddings
    table.assign(np.arange(capacity + 1)[:, None] * np.ones(3))
    rows = array(head.table(KEYS, training=True))[:, 0].astype(int)
    biases = np.full(bias.shape, 50.0)
    biases[[*rows, -1]] = RANDOM.normal(size=(9, 1))
    table.assign(RANDOM.normal(size=table.shape)), bias.assign(biases)
    return head, [*rows, capacity], (HIDDEN @ array(table).T + biases.T)[:, [*rows, -1]]


@pytest.fixture(params=[2**22, 60], ids=["whole", "in slices"])
def slices(request, monkeypatch):
    monkeypatch.setattr("keras_sparse_opt.layers.all_classes._SCORES", request.param)


def test_the_classes_are_the_rows_in_use_and_one_for_all_other_keys(slices):
    head, rows, scores = filled()
    labels = kso.keys(["shoes", "unseen", None, -1])
    expected = -scipy.special.log_softmax(scores, 1)[range(4), [4, 8, 0, 1]] * [1, 1, 0, 1]
    assert_close(head(HIDDEN, labels, training=False), expected)
    logits = array(head.logits(HIDDEN))
    assert_close(logits[:, rows], scores)
    assert (np.delete(logits, rows, 1) < -1e29).all() and head.table.usage().used == 8


def test_top_k_gives_keys_but_for_the_excluded_and_then_padding(slices):
    head, _, scores = filled()
    seen = [["hat", 2**63 + 5, "hat"], [None], ["unseen", -1], ["coat", 0, 2**31]]
    hidden, lists = keras.Input((3,)), keras.Input((None, 2), dtype="int32")
    model = keras.Model([hidden, lists], head.top_k(hidden, 7, exclude=lists))
    values, keys = model.predict_on_batch([HIDDEN, kso.keys(seen)])
    assert keys.dtype == "int32" and head.table.usage().used == 8
    for row, left_out in enumerate(seen):
        best = [at for at in np.argsort(-scores[row, :8]) if ITEMS[at] not in left_out][:7]
        assert keys[row].tolist() == KEYS[best].tolist() + [[0, 0]] * (7 - len(best))
        assert_close(values[row, : len(best)], scores[row, best])
        assert (values[row, len(best) :] == -np.inf).all()


def test_top_k_leaves_out_each_positions_own_list(slices):
    head = SampledSoftmax(50, 4)
    head.build((None, 3))
    hidden, table = HIDDEN.reshape(2, 2, 3), array(head.table.embeddings)
    lists = st.lists(st.integers(-2, 52), min_size=120, max_size=120)

    @given(lists)
    @settings(max_examples=10 if BACKEND == "torch" else 2)
    def check(ids):
        ids, scores = np.reshape(ids, (2, 2, 30)), hidden @ table.T
        scores[(ids[..., None] == np.arange(50)).any(axis=2)] = -np.inf
        values, best = head.top_k(hidden, 5, ids.tolist())
        assert_close(values, -np.sort(-scores)[..., :5])
        assert_close(best, np.argsort(-scores)[..., :5], 0)

    check()
    assert_close(head.top_k(HIDDEN, 2, [[]] * 4)[1], array(head.top_k(HIDDEN, 2)[1]), 0)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_negatives_come_evenly_from_the_rows_in_use(sampler):
    head, rows, _ = filled(sampler, capacity=60, count=9000)
    labels = ops.convert_to_tensor(np.array(rows[:2], "int32"))
    drawn = array(head._sampler.draw(labels, head.seed_generator).ids).astype(int)
    assert set(rows[:2]) < set(drawn) - {-1} <= set(rows)
    if sampler == "uniform":
        assert scipy.stats.chisquare(np.bincount(drawn[drawn >= 0])[rows]).pvalue > 1e-3
        assert (drawn >= 0).mean() > 0.98


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_it_settles_at_the_true_distribution(sampler):
    """With a vector of zeros, the biases alone learn. One key has half the labels."""
    table, shares = DynamicEmbedding(200, 1), np.array([7, 1, 1, 1, 1, 1, 1, 1]) / 14
    head = SampledSoftmax(None, 8, table, sampler, seed=1)
    hidden, labels = keras.Input((1,)), keras.Input((2,), dtype="int32")
    model = keras.Model([hidden, labels], head(hidden, labels))
    model.compile(kso.Adagrad(keras.optimizers.schedules.CosineDecay(1.0, 150), 1e-3), head.loss)
    keys, zeros = KEYS[np.random.default_rng(0).choice(8, 64 * 150, p=shares)], np.zeros((9600, 1))
    fit(model, [zeros.astype("float32"), keys], zeros, 64)
    assert np.abs(np.exp(-model.predict_on_batch([zeros[:8], KEYS])) - shares).max() < 0.04


@pytest.mark.parametrize("path", ["fused", "native"][: 1 + (BACKEND == "torch")], indirect=True)
def test_attached_it_equals_stock_keras_through_an_eviction(path):
    kso.attach(ours := next_item(adamw(), "in_batch", min_count=2))
    pair = ours, next_item(densely(adamw()), "in_batch", min_count=2)
    for model in pair:
        fit(model, *DATA, callbacks=[kso.callbacks.Evict(1, 3)], validation_data=DATA)
    assert_same_weights(*pair, 1e-4)
    assert ours.get_layer("items").usage().steps == 4  # though two layers look keys up in each
    assert [line[1::4] for line in lines(ours.optimizer)] == [("rows", "deferred")] * 2


@pytest.mark.parametrize("library", [kso, keras.optimizers], ids=["ours", "stock"])
def test_an_evicted_rows_bias_count_and_state_start_again(library, force):
    force("fused")
    model = fit(next_item(library.Adagrad(0.1, 0.5), "in_batch"), *DATA)
    model.train_on_batch([KEYS[:1], KEYS[1:2]], np.zeros(1))
    head = model.get_layer("head")
    is_kept = array(head.table.non_trainable_weights[1]) == 5  # by `last_used`
    (state,) = (v for v in model.optimizer.variables if "bias_embeddings" in v.name)
    arrays = [(0, head.bias.embeddings), (0, head._sampler.seen), (0.5, state)]
    before = [array(each).ravel()[:-1] for _, each in arrays]
    assert kso.evict(model, 1) == 6 and is_kept.sum() == 2
    for (start, variable), old in zip(arrays, before, strict=True):
        assert np.abs(old[~is_kept] - start).max() > 1e-3
        assert_close(array(variable).ravel()[:-1], np.where(is_kept, old, start), 1e-6)


def test_it_grows_saves_clones_and_resumes(tmp_path, force):
    force("fused")
    old = fit(next_item(kso.Adagrad(0.1), "in_batch"), *DATA)
    kso.warm_start(new := next_item(kso.Adagrad(0.1), "in_batch", 100), old)
    new.save(tmp_path / "model.keras"), kso.Checkpoints(new, tmp_path / "run").save()
    kso.Checkpoints(clone := keras.models.clone_model(new), tmp_path / "run").restore()
    loaded, expected = keras.saving.load_model(tmp_path / "model.keras"), old.get_layer("head")
    for model in (new, clone, loaded):
        head = model.get_layer("head")
        assert head.table is model.get_layer("items") and head.num_classes == 100
        for ours, theirs in zip(head.top_k(HIDDEN, 8), expected.top_k(HIDDEN, 8), strict=True):
            assert_close(ours, array(theirs), 1e-6)
        assert array(head._sampler.seen).sum() == 16
    assert kso.evict(loaded, 0) == 8
    assert not array(loaded.get_layer("head").bias.embeddings)[:-1].any()


def test_a_masked_label_is_not_admitted():
    head = SampledSoftmax(None, 4, DynamicEmbedding(9, 3))
    losses = head(HIDDEN.reshape(2, 2, 3), KEYS[:4].reshape(2, 2, 2), np.eye(2) > 0, training=True)
    assert sorted(head.table.items()[0].tolist()) == sorted(KEYS[[0, 3]].tolist())
    assert not array(losses)[np.eye(2) == 0].any()


@pytest.mark.everywhere
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_step_allocates_no_table(sampler):
    model = next_item(kso.Adagrad(), sampler, 400_006)
    allocations = importlib.import_module(f"on_{BACKEND}.allocations")
    assert not allocations.makes_a_table(model, (X[:4, 0], X[:4, 1]), DATA[1][:4], 400_006)


def of_keys(**options):
    return SampledSoftmax(**{"num_sampled": 3, "table": DynamicEmbedding(9, 3), **options})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: of_keys(sampler="log_uniform"), '"uniform" or "in_batch"'),
        (lambda: of_keys(sampler=np.ones(9)), '"uniform" or "in_batch"'),
        (lambda: of_keys(num_classes=10), "each of the 10 classes.*with 9 rows"),
        (lambda: of_keys(num_sampled=None), "`num_sampled` must be"),
        (lambda: of_keys(table=None), "`num_classes` must be"),
        (lambda: of_keys()(HIDDEN, np.arange(4)), "Pass the ids through `kso.keys`"),
        (lambda: of_keys()(HIDDEN, KEYS), "one label for each vector"),
        (lambda: of_keys().top_k(HIDDEN, 2, [[1, 2]] * 4), "Pass the ids through `kso.keys`"),
        (lambda: of_keys().top_k(HIDDEN, 2, KEYS[:4]), "a padded list for each"),
        (lambda: SampledSoftmax(9, 3).top_k(HIDDEN, 2, [[1]] * 3), "a padded list for each"),
        (lambda: SampledSoftmax(9, 3).top_k(HIDDEN, 2, [[1], [1, 2]] * 2), "Pad them with -1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
