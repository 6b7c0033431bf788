"""`kso.warm_start`, against a run that was never interrupted."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import keras_sparse_opt as kso
from catalog import CLASSES, make, multi
from helpers import (
    BACKEND,
    array,
    assert_close,
    assert_same,
    assert_same_weights,
    bag_data,
    bag_model,
    densely,
    fit,
    lines,
    snapshot,
)

pytestmark = pytest.mark.shared_out

X, Y = bag_data()
ROWS = np.random.default_rng(0).permutation([*range(20), -1, -1, -1])
NEW_IDS = np.argsort(ROWS)[3:].astype("int32")  # by the old id


def compiled(optimizer, size=20, seed=0, **layer):
    model = bag_model(size, seed=seed, **layer)
    model.compile(optimizer, "mse")
    return model


def step(model, ids, seed=0):
    """Without `fit`, which compiles."""
    random, (_, *others) = np.random.default_rng(seed), model.trainable_variables
    rows = kso.RowGradient(np.array(ids, "int32"), random.normal(size=(len(ids), 4)))
    gradients = [rows, *(random.normal(size=v.shape) for v in others)]
    model.optimizer.apply(gradients, model.trainable_variables)


def assert_continues(new, old, new_ids=NEW_IDS, tolerance=1e-6):
    assert_close(array(new.weights[0])[new_ids], array(old.weights[0]), tolerance)
    for ours, theirs in zip(new.weights[1:], old.weights[1:], strict=True):
        assert_close(ours, array(theirs), tolerance)


@pytest.mark.parametrize("variant", CLASSES if BACKEND == "torch" else ["AddSign", "Nadam"])
def test_kept_rows_go_on_exactly_and_fresh_ones_start_as_new(variant):
    old, new = (compiled(make(variant, table_l2=0.1), *own) for own in ((20, 0), (23, 5)))
    new.optimizer.build(new.trainable_variables)
    state = new.optimizer.state_of(new.weights[0])
    state = {"weights": new.weights[0], **state}
    untouched = {name: array(each)[ROWS < 0] for name, each in state.items()}
    step(new, np.flatnonzero(ROWS < 0))  # so that its state is no longer new
    new.weights[0].assign(bag_model(23, seed=5).weights[0])
    for ids in ([1, 2], [2, 3]):
        step(old, ids)
    kso.warm_start(new, old, {"items": ROWS})
    for name, each in state.items():
        assert_close(array(each)[ROWS < 0], 2.0 if "last" in name else untouched[name], 0)
    step(old, [1, 3])
    step(new, NEW_IDS[[1, 3]])
    assert_continues(new, old)


OPTIMIZERS = {
    "attached, with EMA": lambda: keras.optimizers.AdamW(0.1, 0.2, epsilon=1e-3, use_ema=True),
    "halfway through an accumulation": lambda: kso.RMSprop(
        keras.optimizers.schedules.CosineDecay(0.1, 9), lazy=False, gradient_accumulation_steps=2
    ),
    "wrapped": lambda: kso.LossScaleOptimizer(multi(on_others=keras.optimizers.Nadam(0.1)), 8.0, 2),
}


@pytest.mark.parametrize("case", OPTIMIZERS)
def test_through_fit(case):
    def dropping(size, seed):
        model = keras.Sequential([keras.Input((3,), dtype="int32"), bag_model(size, seed=seed)])
        model.add(layers.Dropout(0.5, seed=seed))
        model.compile(OPTIMIZERS[case](), "mse")
        if "attached" in case:
            kso.attach(model)
        return model

    old, new = dropping(20, 1), dropping(23, 2)
    for start in (0, 4, 8):
        old.train_on_batch(X[start : start + 4], Y[start : start + 4])
    kso.warm_start(new, old, ROWS)
    fit(new, NEW_IDS[X[12:]], Y[12:])
    assert_continues(new, fit(old, X[12:], Y[12:]))
    if case == "wrapped":
        assert new.optimizer.dynamic_scale.numpy() == 64
        assert lines(new.optimizer)[0].update == "rows"


@settings(max_examples=10)
@given(size=st.integers(1, 25), data=st.data())
def test_any_map_of_rows(size, data):
    old, new = compiled(kso.RowwiseAdagrad(0.1)), compiled(kso.RowwiseAdagrad(0.1), size, 5)
    step(old, range(20))
    rows = data.draw(st.none() | st.lists(st.integers(-1, 19), min_size=size, max_size=size))
    expected = [array(new.weights[0]), np.full(size, np.float32(0.1), "float64")]
    for row, origin in enumerate(rows or range(min(size, 20))):
        if origin >= 0:
            expected[0][row] = array(old.weights[0])[origin]
            expected[1][row] = array(old.optimizer.variables[2])[origin]
    kso.warm_start(new, old, rows)
    assert_same(expected, [new.weights[0], new.optimizer.variables[2]])


def test_from_a_stock_optimizer_and_into_one():
    first = fit(compiled(densely(keras.optimizers.Nadam(0.1))), X[:8], Y[:8])
    second, third = compiled(kso.Nadam(0.1, lazy=False), 23), compiled(keras.optimizers.Nadam(0.1))
    kso.warm_start(second, first, ROWS)
    kso.warm_start(third, second, NEW_IDS)
    assert_same(snapshot(*first.optimizer.variables), third.optimizer.variables)


def test_from_a_file_whose_state_is_still_waiting(tmp_path):
    old, loaded, new = (compiled(kso.Adagrad(0.1), size) for size in (20, 20, 23))
    step(old, [1])
    old.save_weights(tmp_path / "old.weights.h5")
    loaded.load_weights(tmp_path / "old.weights.h5")
    kso.warm_start(new, loaded, ROWS)
    assert_close(array(new.optimizer.variables[2])[NEW_IDS], array(old.optimizer.variables[2]), 0)


def test_missed_decay_is_applied_for_an_optimizer_that_would_not():
    old, new = compiled(kso.RMSprop(rho=0.5, lazy=False)), compiled(kso.RMSprop(rho=0.5))
    for ids in ([1], [2], [2]):
        step(old, ids)
    kso.warm_start(new, old)
    ours, theirs = (array(m.optimizer.state_of(m.weights[0])["velocity"]) for m in (new, old))
    assert_close(ours[1:3], theirs[1:3] * [[0.25], [1]])


@pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:Expected a table for")
def test_a_layer_is_frozen_and_unfrozen_without_losing_state():
    """Meanwhile its table grows. The reference gives it no gradient, as Keras allows."""

    def optimizer():
        return kso.RMSprop(0.1, 0.5, lazy=False, table_l2=0.0)

    model, reference = compiled(optimizer()), compiled(optimizer())
    for each in (model, reference):
        step(each, [1, 2])
    before, model.get_layer("items").trainable = model.optimizer, False
    model.compile(optimizer(), "mse")
    kso.warm_start(model, before)
    grown = bag_model(23)
    grown.get_layer("items").trainable = False
    grown.compile(optimizer(), "mse")
    kso.warm_start(grown, model, ROWS)

    gradients = [np.ones(v.shape, "float32") for v in grown.trainable_variables]
    grown.optimizer.apply(gradients)
    reference.optimizer.apply([None, *gradients])
    before, grown.get_layer("items").trainable = grown.optimizer, True
    grown.compile(optimizer(), "mse")
    kso.warm_start(grown, before)
    assert array(grown.optimizer.state_of(grown.weights[0])["last_charged"])[NEW_IDS[1]] == 2
    step(reference, [1, 3], 1)
    step(grown, NEW_IDS[[1, 3]], 1)
    assert_continues(grown, reference)


def test_a_layer_that_was_never_trained_starts_as_new():
    model = bag_model()
    model.get_layer("items").trainable = False
    model.compile(before := kso.Adagrad(0.1), "mse")
    fit(model, X[:8], Y[:8]).get_layer("items").trainable = True
    model.compile(kso.Adagrad(0.1, table_l2=0.1, frozen_rows=[0]), "mse")
    kso.warm_start(model, before)
    state = model.optimizer.state_of(model.weights[0])
    assert_close(state["accumulator"], 0.1)
    assert list(array(state["last_charged"])) == [-1] + [2] * 19
    assert_same(snapshot(*before.variables[2:]), model.optimizer.variables[4:])


def test_layers_pair_by_name_and_then_by_order():
    def model(*names):
        ids = keras.Input((), dtype="int32")
        parts = [layers.Embedding(3, 2, name=name)(ids) for name in names]
        model = keras.Model(ids, layers.Dense(1)(layers.Dense(2)(layers.add(parts))))
        model.compile(kso.SGD(), "mse")
        model.optimizer.build(model.trainable_variables)
        return model

    old, new = model("users", "t_1", "t_2", "films"), model("t_2", "items", "t_1", "users")
    kso.warm_start(new, old)
    assert_same(snapshot(*(old.weights[i] for i in (2, 3, 1, 0, 4, 5, 6, 7))), new.weights)


def with_one_more_layer():
    model = bag_model()
    model.add(layers.Dense(1, name="extra"))
    model.compile(kso.Adam(), "mse")
    return model


def wider():
    model = bag_model(20, 5)
    model.compile(kso.Adam(), "mse")
    return model


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        (wider, None, r"items/embeddings' to be float32 of shape \(20, 5\)"),
        (with_one_more_layer, None, "extra/kernel"),
        (lambda: compiled(kso.Adam(), dtype="bfloat16"), None, "items/embeddings' to be bfloat16"),
        (lambda: compiled(kso.Nadam()), None, "items/embeddings' to be trained by `Nadam`"),
        (lambda: compiled(kso.RowwiseAdam()), None, r"items/embeddings.*'velocity': \(20,\)"),
        (lambda: compiled(kso.Adam(amsgrad=True)), None, "items/embeddings.*velocity_hat"),
        (lambda: compiled(multi(kso.Adam(), on_others=kso.SGD())), None, "head/kernel.*`SGD`"),
        (lambda: compiled(keras.optimizers.Adafactor()), None, "named after its variable"),
        (lambda: compiled(kso.Adam()), {"users": range(20)}, r"Received: \['users'\]"),
        (lambda: compiled(kso.Adam()), {"head": range(4)}, r"Received: \['head'\]"),
        (lambda: compiled(kso.Adam()), range(19), "20 rows of 'bags/items/embeddings'.*19 ids"),
        (lambda: compiled(kso.Adam()), range(1, 21), r"in \[-1, 20\).*up to 20"),
        (lambda: compiled(kso.Adam()), [-2] * 20, "integers from -1 up"),
    ],
)
def test_a_mismatch_writes_nothing(model, rows, message):
    old, new = compiled(kso.Adam(), seed=5), model()
    step(old, [1])
    new.optimizer.build(new.trainable_variables)
    before = snapshot(*new.weights, *new.optimizer.variables)
    with pytest.raises(ValueError, match=message):
        kso.warm_start(new, old, rows)
    assert_same(before, [*new.weights, *new.optimizer.variables])


def test_bad_calls():
    trained, new = compiled(kso.SGD(gradient_accumulation_steps=2), seed=5), compiled(kso.SGD())
    step(trained, [1])
    for model, source, message in [
        (bag_model(), trained, "`model` must be a built and compiled"),
        (new, bag_model(), "`source` must be a built and compiled"),
        (new, new, "pass the optimizer that it had before"),
        (new, trained.optimizer, "Pass the model that it trained"),
        (new, trained, "halfway through another kind of accumulation"),
    ]:
        with pytest.raises(ValueError, match=message):
            kso.warm_start(model, source)
    assert_same_weights(new, bag_model(), 0)
