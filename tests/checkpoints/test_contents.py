"""A checkpoint has all that Keras's own files have, and nothing that would harm a server."""

import collections
import importlib
import inspect
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers
from runs import SIZE, X, Y, assert_state, files_in, is_whole, model_of, state_of, train

import keras_sparse_opt as kso
from helpers import BACKEND, array, assert_close, bag_model, fit
from keras_sparse_opt.core import keras_internals
from twins import adamw

NUMBERS = np.random.default_rng(0).normal(1000, 3, (16, 2)).astype("float32")
WORDS = np.array([["a b"], ["b c"], ["b"], ["d a"]], object)
INTEGERS = np.array([[7], [9], [9], [4]])


def adapted(make, other=None):
    """A function from the data, or `None` for a layer that has seen other data or none."""

    def new(data):
        layer = make()
        if data is None and other is None:
            layer.build(NUMBERS.shape)
        else:
            layer.adapt(other if data is None else data)
        return layer

    return new


def batch_norm(data):
    layer = layers.TorchModuleWrapper(importlib.import_module("torch").nn.BatchNorm1d(2))
    if data is not None:
        layer(data, training=True)
    return layer


def feature_space(data):
    space = keras.utils.FeatureSpace({"a": "float_normalized", "b": "integer_categorical"})
    other = {"a": np.arange(4.0)[:, None], "b": INTEGERS[::-1] + 1}
    space.adapt(importlib.import_module("tensorflow").data.Dataset.from_tensors(data or other))
    return space


def tf_idf():
    return layers.TextVectorization(output_mode="tf_idf")


# For each: that function, the data, and the one backend that runs it in a model, if any.
BUILT_IN = {
    "Normalization": (adapted(layers.Normalization), NUMBERS, None),
    "Discretization": (adapted(lambda: layers.Discretization(num_bins=4), -NUMBERS), NUMBERS, None),
    "TorchModuleWrapper": (batch_norm, NUMBERS, "torch"),
    "IntegerLookup": (adapted(layers.IntegerLookup, INTEGERS + 2), INTEGERS, "tensorflow"),
    "StringLookup": (adapted(layers.StringLookup, WORDS + "s"), WORDS, "tensorflow"),
    "TextVectorization": (adapted(tf_idf, np.array([["c d e b"]], object)), WORDS, "tensorflow"),
    "FeatureSpace": (feature_space, {"a": NUMBERS[:4, :1], "b": INTEGERS}, "tensorflow"),
}


class Around(keras.Model):
    def __init__(self, layer, x):
        super().__init__()
        self.layer, self.scale = layer, self.add_weight((), "ones")
        self.x = keras.tree.map_structure(keras.ops.convert_to_tensor, x)
        self(self.x, training=False)

    def call(self, x, training=None):
        return keras.ops.cast(self.layer(x), "float32") * self.scale

    def result(self):
        return self.predict_on_batch(self.x)


@pytest.mark.parametrize("name", [n for n, each in BUILT_IN.items() if each[2] in (None, BACKEND)])
def test_each_built_in_layer_that_has_state_of_its_own(name, tmp_path):
    make, x, _ = BUILT_IN[name]
    model, fresh = Around(make(x), x), Around(make(None), x)
    assert not np.allclose(fresh.result(), model.result())  # and it has been compiled so
    kso.Checkpoints(model, tmp_path).save(), kso.Checkpoints(fresh, tmp_path).restore()
    assert_close(fresh.result(), model.result())


@pytest.mark.only("tensorflow")
def test_a_vocabulary_reaches_a_layer_that_was_never_adapted(tmp_path):
    def new_model(data=None):
        words = layers.StringLookup()
        if data is not None:
            words.adapt(data)
        return keras.Sequential([keras.Input((1,), dtype="string"), words, layers.Embedding(9, 2)])

    kso.Checkpoints(model := new_model(WORDS), tmp_path).save()
    kso.Checkpoints(fresh := new_model(), tmp_path).restore()
    assert_close(fresh.predict_on_batch(WORDS), model.predict_on_batch(WORDS))


@pytest.mark.only("torch")
def test_those_are_all_that_keras_has():
    """The others that have those methods only lay their variables out."""
    classes = [c for module in (layers, keras.utils) for c in vars(module).values()]
    classes = [c for c in classes if inspect.isclass(c) and issubclass(c, keras.Layer)]
    assert {c.__name__ for c in classes if keras_internals.has_own_state(c)} == BUILT_IN.keys()


class Counting(layers.Embedding):
    """A table with state in Python, in its store and in an asset."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.total, self.note, self.first = 0, "", None

    def save_own_variables(self, store):
        super().save_own_variables(store)
        store["totals/all"], store["text"] = self.total, np.array([b"a", b"bc"], object)
        store["half"] = keras.ops.ones(2, "bfloat16")

    def load_own_variables(self, store):
        if store["totals/all"] < 0:
            raise ValueError("a negative total")
        assert store["text"].tolist() == [b"a", b"bc"] and store["half"].dtype.name == "bfloat16"
        super().load_own_variables({"0": store["0"]})
        self.total, self.first = int(store["totals/all"]), store["0"][:5].copy()

    def save_assets(self, folder):
        (Path(folder) / "inner").mkdir(), (Path(folder) / "inner/note").write_text(self.note)

    def load_assets(self, folder):
        self.note = (Path(folder) / "inner/note").read_text()


def counting(*names):
    ids = keras.Input((3,), dtype="int32")
    rows = sum(Counting(SIZE, 8, name=name)(ids) for name in names)
    return keras.Model(ids, keras.ops.sum(rows, axis=(1, 2))[:, None])


def test_a_layer_of_ones_own_gets_its_store_and_its_assets_while_saves_stay_small(tmp_path):
    run, server = counting("a"), counting("a")
    run.compile(keras.optimizers.SGD(0.01, 0.9), "mse"), kso.attach(run)
    writer, reader = kso.Checkpoints(run, tmp_path), kso.Checkpoints(server, tmp_path)
    (ours, theirs) = (model.get_layer("a") for model in (run, server))
    for step in (1, 2):
        train(run, step, 2)
        ours.total, ours.note = step, f"note {step}"
        writer.save(), reader.restore()
        assert (theirs.total, theirs.note) == (step, f"note {step}")
        assert_close(theirs.first, array(ours.embeddings)[:5], 0)
        assert_close(theirs.embeddings, array(ours.embeddings), 0)
    assert not is_whole(files_in(tmp_path)[-1])


@pytest.mark.only("torch")
def test_a_layer_that_refuses_its_state_leaves_the_model_as_it_was(tmp_path):
    run, server = counting("a", "b"), counting("a", "b")
    run.get_layer("a").total, run.get_layer("b").total = 5, -1
    before = kso.Checkpoints(run, tmp_path).save(), state_of(server)
    with pytest.raises(ValueError, match="a negative total"):
        kso.Checkpoints(server, tmp_path).restore()
    assert_state(server, before[1])
    assert server.get_layer("a").total == 0
    run.get_layer("b").total = {"no": "array"}
    with pytest.raises(ValueError, match=r"`save_own_variables` of 'b'.*Nothing was written"):
        kso.Checkpoints(run, tmp_path).save()
    assert len(files_in(tmp_path)) == 1


def test_an_optimizer_that_the_model_keeps_beside_the_compiled_one(tmp_path):
    def new_model():
        model = model_of("sgd")
        model.others = [keras.optimizers.Adam(), kso.Adagrad()]
        for each in model.others:
            each.build(model.weights[1:])
        return model

    run, resumed = new_model(), new_model()
    for optimizer in run.others:
        optimizer.apply([keras.ops.ones(each.shape) for each in run.weights[1:]])
    assert kso.Checkpoints(run, tmp_path).save() == 1
    kso.Checkpoints(resumed, tmp_path).restore(), kso.Checkpoints(model_of(), tmp_path).restore()
    for pair in zip(resumed.others, run.others, strict=True):
        for ours, theirs in zip(*(each.variables for each in pair), strict=True):
            assert_close(ours, array(theirs), 0)


@pytest.mark.parametrize("label", [np.nan, np.inf])
def test_a_run_that_has_diverged_is_not_published(label, tmp_path):
    y = Y[:16].copy()
    y[10] = label
    callbacks = [keras.callbacks.TerminateOnNaN(), kso.callbacks.Checkpoint(tmp_path, 1, keep=1)]
    with pytest.raises(ValueError, match=r"finite numbers.*stays the latest"):
        fit(run := model_of(kso.SGD(0.1)), X[:16], y, callbacks=callbacks)
    server = model_of()
    assert kso.Checkpoints(server, tmp_path).restore() == 2
    assert callbacks[1].checkpoints.restore() == 2
    assert_state(server, state_of(run)[:3])


@pytest.mark.only("torch")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nor_is_nan_in_any_row_or_in_its_state(dtype, tmp_path):
    train(run := model_of(kso.Adagrad(), dtype=dtype), 0)
    checkpoints = kso.Checkpoints(run, tmp_path)
    run.weights[2].assign([-np.inf])  # as a bias that masks a class
    checkpoints.save()
    for variable in (run.weights[0], run.optimizer.state_of(run.weights[0])["accumulator"]):
        variable.value.data[4000, 3] = np.nan
        with pytest.raises(ValueError, match=f"nan in '{variable.path}'"):
            checkpoints.save()
        variable.value.data[4000, 3] = 1
    assert len(files_in(tmp_path)) == 1


def rate_after_restore(optimizer, directory):
    kso.Checkpoints(model := model_of(optimizer), directory).restore()
    return float(array(model.optimizer.learning_rate))


@pytest.mark.filterwarnings("ignore:.*It goes on at 0.001")
@pytest.mark.parametrize("library", [kso, keras.optimizers], ids=["ours", "stock"])
def test_a_new_rate_stays_and_one_that_a_callback_lowered_is_restored(library, tmp_path):
    lower = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 5)
    callbacks = [lower, kso.callbacks.Checkpoint(tmp_path, 9)]
    fit(model_of(library.Adagrad(0.05)), X[:4], Y[:4], callbacks=callbacks)
    assert_close(rate_after_restore(library.Adagrad(0.001), tmp_path), 0.001, 1e-8)
    assert_close(rate_after_restore(library.Adagrad(0.05), tmp_path), 0.01, 1e-8)


@pytest.mark.only("torch")
def test_so_it_is_for_an_argument_that_is_a_variable_and_for_an_attached_optimizer(tmp_path):
    def new_model(rate, decay):
        return model_of(kso.SGD(rate, weight_decay=keras.Variable(decay)))

    checkpoints = kso.Checkpoints(run := new_model(0.5, 0.25), tmp_path / "a")
    train(run, 0)
    run.optimizer.learning_rate = run.optimizer.weight_decay = 0.125
    checkpoints.save(), kso.Checkpoints(other := new_model(0.5, 0.75), tmp_path / "a").restore()
    assert (
        array(other.optimizer.learning_rate) == 0.125
        and array(other.optimizer.weight_decay) == 0.75
    )

    train(run := model_of(adamw(0.5), True), 0)
    run.optimizer.learning_rate = 0.125
    kso.Checkpoints(run, tmp_path / "b").save()
    for rate, expected in ((0.5, 0.125), (0.25, 0.25)):
        kso.Checkpoints(other := model_of(adamw(rate), True), tmp_path / "b").restore()
        assert array(other.optimizer.learning_rate) == expected


@pytest.mark.only("torch")
def test_a_stock_rate_whose_start_nobody_saw_is_named_in_a_warning(tmp_path):
    lower = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 4)
    for callbacks, expected in (([], 0.25), ([lower], 0.125)):
        run = fit(model_of(keras.optimizers.SGD(0.5)), X[:4], Y[:4], callbacks=callbacks)
        kso.Checkpoints(run, folder := tmp_path / str(expected)).save()
        with pytest.warns(UserWarning, match=f"is 0.25 as compiled. It goes on at {expected}"):
            assert rate_after_restore(keras.optimizers.SGD(0.25), folder) == expected


@pytest.mark.filterwarnings("ignore::keras_sparse_opt.DenseGradientWarning")
@pytest.mark.parametrize("library", [kso, keras.optimizers], ids=["ours", "stock"])
def test_the_step_counts_the_batches_that_loss_scaling_skips(library, tmp_path):
    def new_model(growth):
        (model := bag_model()).compile(library.LossScaleOptimizer(kso.SGD(), 8.0, growth), "mse")
        return model

    x, y = X[:24] % 20, Y[:24].copy()
    y[[4, 12]] = np.inf
    assert kso.Checkpoints(fit(new_model(2000), x, y), tmp_path / "a").save() == 6
    # A scale that grows again no longer tells of the skips.
    fit(run := new_model(1), x, y, callbacks=[kso.callbacks.Checkpoint(tmp_path / "b", 3)])
    assert array(run.optimizer.iterations) == 4
    assert [path.name.split("-")[2] for path in files_in(tmp_path / "b")] == [
        "step3",
        "step6",
        "step6",
    ]
    checkpoints = kso.Checkpoints(new_model(1), tmp_path / "b")
    assert checkpoints.restore() == 6 == checkpoints.save()


@pytest.mark.only("torch")
def test_metadata_comes_back_with_its_checkpoint(tmp_path):
    writer = kso.Checkpoints(run := model_of(kso.SGD()), tmp_path, keep=9)
    reader = kso.Checkpoints(model_of(), tmp_path)
    assert reader.restore() is None and reader.metadata == {}
    train(run, 0), writer.save(collections.OrderedDict(day=np.int64(1), files=("a", None)))
    train(run, 1), writer.save({"day": 2}), writer.close()
    fit(run, X[:4], Y[:4], callbacks=[kso.callbacks.Checkpoint(tmp_path, 1)])
    assert (reader.restore(), reader.metadata) == (3, {"day": 2})
    assert (reader.restore(1), reader.metadata) == (1, {"day": 1, "files": ["a", None]})
