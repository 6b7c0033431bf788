"""Files, pickles and programs that were made for a release keep working."""

import pickle
import shutil
import warnings

import keras
import numpy as np
import pytest

import keras_sparse_opt as kso
from catalog import DENSE_BY_DEFAULT
from examples import examples_of, run_examples, run_scripts
from helpers import BACKEND, KERAS_VERSION, ROOT, array, assert_close, bag_model, fit, lines, table
from saved import chains, layers, layouts
from saved.release import BACKENDS, FOLDER, RUNS, X, Y, compiled

pytestmark = pytest.mark.shared_out

FIRST, LATEST = FOLDER / "bf15ff5", FOLDER / "0d0652e"
MODELS = sorted([*FOLDER.glob("*.keras"), *LATEST.glob("*.keras"), *LATEST.glob("*.*.pickle")])
RELEASED = FOLDER / "5845b68"
WITH_LAYERS = sorted(RELEASED.glob("*.*"))
WEIGHTS = sorted(LATEST.glob("*.weights.h5"))

each_release = pytest.mark.parametrize("release", [FIRST, LATEST], ids=lambda path: path.name)


def each(files):
    return pytest.mark.parametrize("file", files, ids=lambda path: str(path.relative_to(FOLDER)))


def unpickled(release, name):
    return pickle.loads((release / f"{name}.pickle").read_bytes())


def arrays(file):
    with np.load(file) as saved:
        return list(saved.values())


def assert_resumes(model, file):
    """The expected weights come from training on with the release, on the backend that saved."""
    name, origin, *_ = file.name.split(".")
    assert array(model.optimizer.iterations) > 0
    # torch needs no compiling. Each other backend trains on from the files of the one before it.
    if BACKEND not in ("torch", BACKENDS[(BACKENDS.index(origin) + 1) % 3]) or (
        BACKEND != "torch" and file.suffix != ".keras"
    ):
        return
    model.jit_compile = BACKEND == "jax"  # the file has the choice of the backend that saved it
    expected = arrays(file.parent / f"{name}.{origin}.npz")
    for variable, values in zip(layouts.second_half(model).weights, expected, strict=True):
        assert_close(variable, values)


@pytest.mark.filterwarnings("error::UserWarning")
@each(MODELS)
def test_a_saved_model_resumes_with_the_laziness_that_it_had(file):
    name = file.name.partition(".")[0]
    if name in ("multi", "loss_scale"):
        RUNS[name]()  # which skips where Keras has no `MultiOptimizer`
    is_pickle = file.suffix == ".pickle"
    model = pickle.loads(file.read_bytes()) if is_pickle else keras.saving.load_model(file)
    if type(model.optimizer).__name__ in DENSE_BY_DEFAULT:
        assert model.optimizer.lazy == (not name.startswith(("dense", "attached")))
    assert_resumes(model, file)


@pytest.mark.filterwarnings("ignore:.*goes on with `lazy=True`")
@each(WEIGHTS)
def test_an_unchanged_program_resumes_from_its_weights(file):
    model = compiled(file.name.partition(".")[0])
    model.load_weights(file)
    assert_resumes(model, file)


def test_weights_that_were_trained_lazily_by_default_say_so_once():
    (file,) = LATEST.glob("default_adam.*.weights.h5")
    model = compiled("default_adam")
    with pytest.warns(UserWarning, match="goes on with `lazy=True`"):
        model.load_weights(file)
    assert model.optimizer.lazy
    model.compile(kso.Adam(0.1, lazy=False), "mse")
    model.load_weights(file)
    assert not model.optimizer.lazy


def test_the_files_cover_every_optimizer_and_backend():
    made = {type(make_optimizer()) for make_optimizer in RUNS.values()}
    public = [getattr(kso, name) for name in kso.__all__]
    classes = {c for c in public if isinstance(c, type) and issubclass(c, keras.Optimizer)}
    assert classes - made == {kso.Optimizer}
    assert {file.name.partition(".")[0] for file in LATEST.glob("*.keras")} == RUNS.keys()
    assert {file.suffixes[0][1:] for file in MODELS} == set(BACKENDS)


@pytest.mark.filterwarnings("error::UserWarning")
@each_release
@pytest.mark.parametrize("name", ["model", "optimizer"])
def test_a_pickled_run_resumes(release, name):
    model = unpickled(release, "model") if name == "model" else bag_model()
    if name == "optimizer":
        model.set_weights(arrays(release / "halfway.npz"))
        model.compile(unpickled(release, "optimizer"), "mse")
    model.jit_compile = BACKEND == "jax"
    assert type(model.optimizer) is kso.RMSprop
    expected = arrays(release / "end.npz")
    for variable, values in zip(fit(model, X[12:], Y[12:]).weights, expected, strict=True):
        assert_close(variable, values)


def with_rule(cls, rule, *args, **kwargs):
    return type("Own", (cls,), {"rule": lambda self: rule})(*args, **kwargs)


@each_release
def test_a_pickled_row_gradient_and_rule(release):
    gradient, rule, variable = (
        unpickled(release, "row_gradient"),
        unpickled(release, "rule"),
        table(),
    )
    assert (type(gradient), type(rule)) == (kso.RowGradient, kso.Rule)
    with_rule(kso.RowwiseAdagrad, rule, 0.1).apply([gradient], [variable])
    assert_close(variable, [1, 0.9, 1, 1, 1])


@pytest.mark.only("torch")
def test_every_pickled_rule_defers_its_steps_as_today():
    for name, rule in unpickled(LATEST, "rules").items():
        cls, models = getattr(kso, name), [bag_model(), bag_model()]
        for model, optimizer in zip(
            models, (with_rule(cls, rule, lazy=False), cls(lazy=False)), strict=True
        ):
            model.compile(optimizer, "mse")
            kso.attach(model)
            fit(model, X[:12], Y[:12])
        assert lines(models[0].optimizer)[0][1:] == lines(models[1].optimizer)[0][1:]
        assert_close(models[0].weights[0], array(models[1].weights[0]))


@pytest.mark.skipif(KERAS_VERSION < (3, 15), reason="they name a class that this Keras lacks")
def test_pickled_classes_functions_and_unbuilt_optimizers():
    for value in unpickled(LATEST, "names"):
        assert any(
            getattr(home, value.__name__, None) is value
            for home in (kso, kso.ops, kso.layers, keras.optimizers)
        )
    for optimizer in unpickled(LATEST, "unbuilt"):
        assert optimizer.lazy == (type(optimizer) not in (kso.AddSign, kso.PowerSign))


@each_release
def test_a_pickled_summary_and_warning(release):
    line = unpickled(release, "summary")[0]
    assert (line.name, line.update, line.state_bytes) == ("bags/items/embeddings", "rows", 800)
    assert type(unpickled(release, "warning")) is kso.DenseGradientWarning


def changed_pages(scripts):
    """test_docs.py runs the examples that today's page still has."""

    def today(page):
        return ROOT / page.name if page.name == "README.md" else ROOT / "docs" / page.name

    pages = {tuple(examples_of(p, scripts)): p for p in sorted(FOLDER.glob("*/examples/*.md"))}
    return [
        p for code, p in pages.items() if list(code) != examples_of(today(p), scripts)[: len(code)]
    ]


@pytest.mark.filterwarnings("ignore::keras_sparse_opt.DenseGradientWarning")
@each(changed_pages(scripts=False))
def test_the_released_examples_run(file, tmp_path, monkeypatch, policy, real_sizes):
    monkeypatch.chdir(tmp_path)
    run_examples(file)


@pytest.mark.heavy
@each(changed_pages(scripts=True))
def test_the_released_scripts_run(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_scripts(file, tmp_path)


@pytest.mark.everywhere
@pytest.mark.parametrize("origin", ["tensorflow", "jax"])
def test_a_chain_of_checkpoints_is_served_and_resumed(origin):
    folder = chains.FOLDER / origin
    server, run = chains.new_model(is_compiled=False), chains.new_model()
    assert [kso.Checkpoints(model, folder).restore() for model in (server, run)] == [3, 3]
    chains.train(run, 3, 6)
    actual = [*chains.results(server), *chains.results(run)]
    for pair in zip(actual, arrays(folder / "expected.npz"), strict=True):
        assert_close(*pair, 1e-4)


def opened(folder, how):
    name = folder.name.partition(".")[0]
    if how == "model.keras":
        return keras.saving.load_model(folder / how)
    if how == "model.pickle":
        return unpickled(folder, "model")
    model = layers.new_model(name)
    if name == "bag":
        model.layers[2].adapt(np.eye(4))
    if how == "chain":
        assert kso.Checkpoints(model, folder / how).restore() == 6
    else:
        model.optimizer.build(model.trainable_variables), model.load_weights(folder / how)
    return model


@pytest.mark.everywhere
@each(WITH_LAYERS)
def test_each_layer_opens_whole_from_each_kind_of_file(file, recwarn):
    name = file.name.partition(".")[0]
    (x, y), outputs = layers.data_for(name, digits="text"), arrays(file / "outputs.npz")
    # An older Keras cannot read the configs that this one wrote for its own initializers.
    with_configs = ("model.keras", "model.pickle") * (KERAS_VERSION >= (3, 16))
    for how in (*with_configs, "model.weights.h5", "chain"):
        recwarn.clear(), warnings.simplefilter("always")
        model = opened(file, how)
        said = [str(each.message) for each in recwarn if each.category is UserWarning]
        assert ['digits="text"' in each for each in said] == [True] * (name == "digit_keys")
        for pair in zip(layers.state_of(model), arrays(file / "state.npz"), strict=True):
            assert_close(*pair)
    assert_close(model.predict_on_batch(x), outputs[0], 1e-4)
    if name not in ("tied_counts", "in_batch"):  # whose loss was another, as are a backend's draws
        assert_close(fit(model, x, y).predict_on_batch(x), outputs[1], 1e-4)


@pytest.mark.only("torch")
def test_old_keys_are_told_of_once_and_an_old_fit_goes_on_at_its_epoch(tmp_path, recwarn):
    (source,) = RELEASED.glob("digit_keys.*")
    shutil.copytree(source / "chain", folder := tmp_path / "chain")
    warnings.simplefilter("always")
    model, (x, y) = layers.new_model("digit_keys"), layers.data_for("digit_keys", digits="text")
    kso.Checkpoints(model, folder).restore()
    fit(model, x, y, epochs=2, callbacks=[kso.callbacks.Checkpoint(folder, 3)])
    assert_close(model.predict_on_batch(x), arrays(source / "outputs.npz")[1], 1e-4)
    kso.Checkpoints(layers.new_model("digit_keys"), folder).restore()
    pickle.loads(pickle.dumps(model))
    said = [str(each.message) for each in recwarn if each.category is UserWarning]
    assert len(said) == 2 and "version 0.3" in said[0] and "batch 0 of epoch 2" in said[1]
