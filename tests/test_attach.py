"""`kso.attach` on whole models, beside stock Keras on dense gradients."""

import copy
import pickle
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_sparse_opt as kso
from catalog import multi
from helpers import (
    BACKEND,
    KERAS_VERSION,
    array,
    assert_close,
    assert_same_weights,
    bag_model,
    densely,
    fit,
    lines,
    quick_compiler,
)
from twins import X, Y, adamw, attached, compiled, is_pending, steps, stock, twins

pytestmark = pytest.mark.shared_out

LARGE = 20_000, 8
# No batch repeats an id, so that stock Keras is right on TensorFlow too.
DISTINCT = (np.arange(72, dtype="int32") * 7 % 18).reshape(X.shape)


def assert_on_rows(model):
    assert {line.update for line in lines(model.optimizer) if "embeddings" in line.name} == {"rows"}


@pytest.mark.parametrize(
    "make",
    [
        lambda: adamw(keras.optimizers.schedules.CosineDecay(0.1, 15), global_clipnorm=0.5),
        lambda: keras.optimizers.SGD(0.1, 0.9, True, use_ema=True, ema_overwrite_frequency=5),
        lambda: keras.optimizers.LossScaleOptimizer(adamw(), 4.0, 3),
        lambda: multi(adamw(), keras.optimizers, keras.optimizers.Nadam(0.1)),
    ],
    ids=["clipped schedule", "average", "loss scale", "multi"],
)
def test_one_line_keeps_a_stock_programs_numbers(make):
    ours, theirs = twins(make)
    for model in (ours, theirs):
        fit(model, X, Y, epochs=2)
    assert_on_rows(ours)
    assert_same_weights(ours, theirs)


def test_it_takes_over_in_the_middle_of_an_epoch_and_follows_the_old_optimizers_rate():
    def train(model, is_attached):
        old = model.optimizer

        def change(batch, logs):
            if batch == 2 and is_attached:
                kso.attach(callback.model)
            if batch == 3 and callback.model:  # on JAX, asking for it puts the values back
                old.learning_rate.assign(0.3)

        callback = keras.callbacks.LambdaCallback(on_train_batch_end=change)
        return fit(model, DISTINCT, Y, callbacks=[callback])

    ours = train(compiled(), True)
    assert_on_rows(ours)
    assert_same_weights(ours, train(stock(), False))


def test_arguments_that_change_while_steps_are_pending():
    changes = {1: ("beta_2", 0.95), 3: ("weight_decay", 0.0)}

    def train(model):
        def change(batch, logs):
            if batch in changes:
                setattr(callback.model.optimizer, *changes[batch])

        callback = keras.callbacks.LambdaCallback(on_train_batch_end=change)
        return fit(model, X, Y, callbacks=[callback])

    unattached = bag_model()
    unattached.compile(kso.from_keras(adamw(), lazy=False), "mse")
    ours = train(attached())
    assert_on_rows(ours)
    assert_same_weights(ours, train(unattached))


def test_a_lazy_optimizer_stays_lazy():
    models = [bag_model(), bag_model()]
    for model in models:
        model.compile(kso.AdamW(0.1, lazy=True), "mse")
    kso.attach(models[0])
    assert_same_weights(*(fit(model, X, Y) for model in models), tolerance=1e-6)


class Nested(keras.Model):
    """It is unbuilt until the first batch, makes a table in `build`, and looks one up twice."""

    def __init__(self):
        super().__init__()
        self.inner = keras.Sequential([layers.Embedding(20, 4, keras.initializers.Constant(0.5))])

    def build(self, shape):
        self.late = {"bias": layers.Embedding(*LARGE, keras.initializers.RandomUniform(seed=1))}

    def call(self, ids):
        product = self.inner(ids[:, :2]) * self.inner(-1 - ids[:, 1:])
        return (ops.sum(product, (1, 2)) + ops.sum(self.late["bias"](ids), (1, 2)))[:, None]


@pytest.mark.everywhere
@pytest.mark.parametrize("use_ema", [False, True])
def test_tables_at_any_depth_of_a_model_that_is_not_built(use_ema):
    count = 2 if BACKEND != "torch" else 1
    ours, theirs = twins(lambda: adamw(use_ema=use_ema), Nested, steps_per_execution=count)
    assert_same_weights(fit(ours, X, Y), fit(theirs, X, Y))
    assert_on_rows(ours)


def test_attaching_twice_and_compiling_again():
    ours, theirs = twins()
    optimizer, count = ours.optimizer, len(fit(ours, X, Y).optimizer.variables)
    kso.attach(ours)
    assert (ours.optimizer, len(optimizer.variables)) == (optimizer, count)
    fit(theirs, X, Y)
    for model in (ours, theirs):
        model.train_on_batch(X[:4], Y[:4])
        model.compile(densely(keras.optimizers.SGD(0.1, 0.5)), "mse")
    assert vars(ours).keys() == vars(theirs).keys()
    assert vars(ours.layers[0]).keys() == vars(theirs.layers[0]).keys()
    assert type(ours.weights[0]) is type(theirs.weights[0])
    assert_same_weights(fit(ours, X, Y), fit(theirs, X, Y))


def test_two_attached_models_that_share_a_table():
    def train(is_attached):
        first = compiled() if is_attached else stock()
        second = keras.Sequential([keras.Input((3,), dtype="int32"), *first.layers])
        second.compile(adamw(0.05) if is_attached else densely(adamw(0.05)), "mse")
        for model in (second, first):
            if is_attached:
                kso.attach(model)
            for start in (0, 4):
                first.train_on_batch(DISTINCT[start : start + 2], Y[:2])
                second.train_on_batch(DISTINCT[start + 2 : start + 4], Y[:2])
        return first

    ours = train(True)
    assert_on_rows(ours)
    assert_same_weights(ours, train(False))


def saved_names(path):
    with zipfile.ZipFile(path) as archive, h5py.File(archive.open("model.weights.h5")) as file:
        file.visit((names := []).append)
        return names


def test_a_saved_model_holds_nothing_of_it_and_resumes(tmp_path):
    (ours, theirs), plain = twins(), bag_model()
    plain.compile(kso.from_keras(adamw(), lazy=False), "mse")
    for model in (ours, theirs, plain):
        for start in (0, 4, 8):
            model.train_on_batch(X[start : start + 4], Y[:4])
    assert is_pending(ours)
    ours.save(tmp_path / "ours.keras")
    plain.save(tmp_path / "plain.keras")
    assert saved_names(tmp_path / "ours.keras") == saved_names(tmp_path / "plain.keras")

    loaded, unpickled = keras.models.load_model(tmp_path / "ours.keras"), copy.deepcopy(ours)
    kso.attach(loaded)
    plain.optimizer.set_weights([array(v) for v in plain.optimizer.variables])
    ours.optimizer.set_weights([array(v) for v in plain.optimizer.variables])
    fit(theirs, X, Y)
    for model in (ours, loaded, unpickled):
        assert_same_weights(fit(model, X, Y), theirs)
    assert_on_rows(loaded)


def test_a_pickled_table_is_a_plain_one():
    ours, theirs = twins()
    for model in (ours, theirs):
        model.train_on_batch(X[:4], Y[:4])
    table = pickle.loads(pickle.dumps(ours.weights[0]))
    assert type(table) is type(theirs.weights[0])
    assert_close(table, array(theirs.weights[0]))


def test_a_mixed_policy_casts_the_rows_and_not_the_table():
    ours, theirs = twins(model=lambda: bag_model(*LARGE, dtype="mixed_bfloat16"))
    assert ours.layers[0](X).dtype == theirs.layers[0](X).dtype
    x = np.arange(72, dtype="int32").reshape(-1, 3)  # stock would sum repeats in 16 bits
    assert_same_weights(fit(ours, x, Y), fit(theirs, x, Y), 1e-3)
    assert_on_rows(ours)


@pytest.mark.parametrize("is_built", [False, True])
def test_a_stock_optimizer_inside_our_wrapper_is_deferred(is_built):
    ours, theirs = twins(lambda: multi(adamw(), keras.optimizers, keras.optimizers.SGD(0.1)))
    ours.compile(multi(adamw(), kso, keras.optimizers.SGD(0.1)), "mse")
    if is_built:
        ours.optimizer.build(ours.trainable_variables)
    kso.attach(ours)
    for model in (ours, theirs):
        model.train_on_batch(DISTINCT[:4], Y[:4]), model.train_on_batch(DISTINCT[4:8], Y[:4])
    assert is_pending(ours)
    assert_same_weights(ours, theirs)


def test_one_that_has_no_equivalent_is_reported():
    model = bag_model(*LARGE)
    model.compile(kso.LossScaleOptimizer(keras.optimizers.Lamb()), "mse")
    model.optimizer.build(model.trainable_variables)
    with pytest.warns(kso.DenseGradientWarning, match="Keras's `Lamb` updates it"):
        kso.attach(model)


def test_what_it_refuses():
    model = bag_model()
    for bad in (model, model.layers[0], None):
        with pytest.raises(ValueError, match="Expected a compiled"):
            kso.attach(bad)
    model.compile(optimizer := keras.optimizers.Lamb(), "mse")
    before = dict(vars(model))
    with pytest.raises(ValueError, match=r"Expected one of Keras's .* Received: .*Lamb"):
        kso.attach(model)
    assert model.optimizer is optimizer
    assert vars(model).keys() == before.keys()


def test_tables_with_and_without_weight_decay():
    def model():
        ids = keras.Input((3,), dtype="int32")
        first, second = (layers.Embedding(20, 2, "ones", name=name) for name in ("a", "spared"))
        model = keras.Model(ids, ops.sum(first(ids) * second(ids + 1), axis=(1, 2))[:, None])
        spared.append(second.embeddings)
        return model

    def optimizer():
        (own := adamw()).exclude_from_weight_decay(spared[-1:])
        return own

    spared = []
    ours, theirs = twins(optimizer, model)
    assert_same_weights(fit(ours, X, Y), fit(theirs, X, Y))
    assert_on_rows(ours)
    assert (array(spared[0])[0] == 1).all()


@pytest.mark.only("torch")  # a compiled step keeps the constraint that it was traced with
def test_a_constraint_that_is_added_later():
    ours, theirs = twins()
    for model in (ours, theirs):
        model.train_on_batch(X[:2], Y[:2])
        model.weights[0].constraint = keras.constraints.NonNeg()
    assert_same_weights(fit(ours, X, Y), fit(theirs, X, Y))


@pytest.fixture(scope="module")
def after_an_epoch():
    return fit(stock(), X, Y, 2)


@pytest.mark.parametrize("steps_per_execution", [1, 5])
@pytest.mark.parametrize(
    "how",
    [
        {"run_eagerly": True},
        {"jit_compile": False},
        pytest.param({"jit_compile": True}, marks=[pytest.mark.heavy] * (BACKEND == "torch")),
    ],
    ids=str,
)
@pytest.mark.everywhere
def test_every_way_to_compile(how, steps_per_execution, after_an_epoch):
    if BACKEND == "torch" and steps_per_execution > 1 and KERAS_VERSION < (3, 16):
        pytest.skip("this Keras takes one step at a time on torch")
    is_eager_jax = BACKEND == "jax" and not how.get("jit_compile")
    with quick_compiler(how.get("jit_compile")):
        model = fit(attached(steps_per_execution=steps_per_execution, **how), X, Y, 2)
    assert_same_weights(model, after_an_epoch)
    assert lines(model.optimizer)[0].update == ("dense" if is_eager_jax else "rows")


def test_no_other_model_is_traced_again_or_patched():
    class Counted(keras.Sequential):
        def train_step(self, *arguments):
            traces.append(None)
            return super().train_step(*arguments)

    traces, other = [], Counted([keras.Input((3,), dtype="int32"), *bag_model().layers])
    other.compile(kso.LazyAdam(), "mse")
    steps([other], 2)
    count, kinds = len(traces), [type(each) for each in (other, *other.layers, *other.weights)]
    model = attached()
    steps([model], 1)
    model.optimizer.beta_1 = 0.8
    model.compile("sgd", "mse")
    steps([other], 2)
    assert len(traces) == count * (2 if BACKEND == "torch" else 1)
    assert kinds == [type(each) for each in (other, *other.layers, *other.weights)]
