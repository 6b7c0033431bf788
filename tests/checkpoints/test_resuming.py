"""A run that is saved in parts and restored, against the same run with no stop."""

import importlib
import tracemalloc

import keras
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from runs import (
    SIZE,
    WIDTH,
    X,
    Y,
    assert_state,
    files_in,
    is_whole,
    model_of,
    rows_in_latest,
    state_of,
    train,
)

import keras_sparse_opt as kso
from catalog import CLASSES, make, multi
from helpers import (
    BACKEND,
    array,
    assert_close,
    assert_rounded_alike,
    assert_same_weights,
    bag_model,
    densely,
)
from keras_sparse_opt.checkpoints import files
from keras_sparse_opt.cpu.fingerprints import compare, new_keys
from twins import adamw, is_pending

pytestmark = pytest.mark.shared_out


@pytest.fixture(autouse=True)
def short_history(monkeypatch):
    """The real one would be much of so small a checkpoint."""
    monkeypatch.setattr("keras_sparse_opt.deferred.history.LENGTH", 256)


def check_resumes(new_model, directory, is_attached):
    """The bits are restored, but later ones may differ. Halfway through an accumulation the resumed
    run takes a pass over the table, for which XLA fuses other multiplications and additions."""
    run = new_model()
    checkpoints = kso.Checkpoints(run, directory)
    for first in (0, 2, 3):
        train(run, first, 1 + (first < 1))
        checkpoints.save()
    assert [is_whole(each) for each in files_in(directory)] == [True, False, False]
    assert rows_in_latest(directory) < SIZE // 20
    resumed = new_model(seed=5)
    assert kso.Checkpoints(resumed, directory).restore() == 4
    if not is_attached:  # or the read would catch up
        assert_state(resumed, state_of(run))
    train(run, 4, 3), train(resumed, 4, 3)
    assert_state(resumed, state_of(run), 2e-5 if is_attached else 1e-6)


@pytest.mark.only("torch")
@pytest.mark.parametrize("is_attached", [False, True])
@pytest.mark.parametrize("variant", CLASSES)
def test_every_rule(variant, is_attached, tmp_path):
    def new_model(**options):
        optimizer = make(variant, lazy=not is_attached or variant in moves_all)
        return model_of(optimizer, is_attached, **options)

    moves_all = ("ProximalSGD", "ProximalAdagrad", "AdagradDA", "Ftrl", "RowwiseAdam")
    check_resumes(new_model, tmp_path, is_attached)


def excluding(optimizer):
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


OPTIONS = {
    "counters": lambda: (kso.RMSprop(0.1, lazy=False, table_l2=0.01, frozen_rows=[1, 9]), {}),
    "accumulation": lambda: (kso.Adagrad(0.1, gradient_accumulation_steps=3), {}),
    "attached": lambda: (excluding(adamw(clipnorm=1.0)), {"is_attached": True, "pooled": True}),
    "averages": lambda: (kso.SGD(0.1, use_ema=True, frozen_rows=[1]), {"is_attached": True}),
    "wrapped": lambda: (kso.LossScaleOptimizer(multi(), 8.0, 3), {"pooled": "stacked"}),
    "16 bits": lambda: (kso.LazyAdam(0.1), {"dtype": "bfloat16"}),
    "stock": lambda: (keras.optimizers.Adagrad(keras.optimizers.schedules.CosineDecay(0.1, 9)), {}),
    "attached, accumulating": lambda: (adamw(gradient_accumulation_steps=3), {"is_attached": True}),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(name, tmp_path, always_logged):
    def new_model(**options):
        optimizer, others = OPTIONS[name]()
        return model_of(optimizer, **others, **options)

    check_resumes(new_model, tmp_path, "is_attached" in OPTIONS[name]()[1])


@pytest.mark.telling
def test_keys_and_seeds_through_an_eviction(tmp_path):
    def new_model():
        ids, labels = keras.Input((3, 2), dtype="int32"), keras.Input((), dtype="int32")
        vectors = kso.layers.DynamicEmbedding(SIZE, WIDTH, 2, "mean", name="keys")(ids)
        head = kso.layers.SampledSoftmax(50, 5, sampler="in_batch")
        model = keras.Model([ids, labels], head(keras.layers.Dropout(0.5, seed=1)(vectors), labels))
        model.compile(kso.Adagrad(0.5), head.loss)
        return model

    def step(model, number):
        ids = X[2 * number : 2 * number + 8]
        model.train_on_batch([kso.keys(ids % 40), ids[:, 1] % 50], Y[:8])

    run, resumed = new_model(), new_model()
    checkpoints = kso.Checkpoints(run, tmp_path)
    for number in range(5):
        step(run, number), checkpoints.save()
    assert kso.evict(run, 1) and checkpoints.save() == 5 and not is_whole(files_in(tmp_path)[-1])
    kso.Checkpoints(resumed, tmp_path).restore()
    step(run, 5), step(resumed, 5)
    assert_state(resumed, state_of(run), 1e-6)


@pytest.mark.everywhere
@pytest.mark.telling
def test_a_server_follows_with_the_dense_rules_rows_and_reads_what_is_new(tmp_path, monkeypatch):
    run, stock, server = model_of(adamw(), True), model_of(densely(adamw())), model_of(seed=5)
    writer, reader, read = kso.Checkpoints(run, tmp_path), kso.Checkpoints(server, tmp_path), []
    stock.run_eagerly = BACKEND == "tensorflow"
    real = files.File.__init__
    monkeypatch.setattr(
        files.File, "__init__", lambda *given: (read.append(given[2].serial), real(*given))[1]
    )
    assert reader.restore() is None
    for step in range(1, 7):
        train(run, step), train(stock, step)
        if step == 4:
            run.optimizer.catch_up()
        writer.save(), read.clear()
        assert is_pending(run) == (step != 4)
        assert reader.restore() == step == reader.restore()
        assert_same_weights(server, stock)
        # After a save with nothing pending, it has yet to read the state.
        assert set(read) == ({4, 5} if step == 5 else {step})
    assert [is_whole(each) for each in files_in(tmp_path)] == [True, False, False]
    assert_close(server.predict_on_batch(X), stock.predict_on_batch(X))


@pytest.mark.only("torch")
def test_a_server_gets_16_bit_rows_as_the_trainer_would_round_them(tmp_path):
    run, server = model_of(adamw(), True, dtype="bfloat16"), model_of(seed=5)
    train(run, 0, 3), kso.Checkpoints(run, tmp_path).save()
    assert is_pending(run) and kso.Checkpoints(server, tmp_path).restore() == 3
    assert_rounded_alike(array(server.weights[0]), array(run.weights[0]))


@pytest.mark.only("torch")
def test_a_rule_that_no_program_holds_is_caught_up_first(tmp_path, monkeypatch):
    monkeypatch.setattr("keras_sparse_opt.checkpoints.pending.trace", lambda formula: 1 / 0)
    run, server = model_of(adamw(), True), model_of(seed=5)
    train(run, 0, 3), kso.Checkpoints(run, tmp_path).save()
    assert not is_pending(run) and kso.Checkpoints(server, tmp_path).restore() == 3
    assert_same_weights(server, run, 0)


def scribble(model, number):
    """Past Keras and us, as foreign code might."""
    model.optimizer.catch_up()
    model.weights[0].value.data[number] += 1


WRITES = {
    "step": train,
    "scribble": scribble,
    "set_weights": lambda model, n: model.set_weights([each + n for each in model.get_weights()]),
    "reset_rows": lambda model, number: model.optimizer.reset_rows(model.weights[0], [0, number]),
    "dense step": lambda model, number: model.optimizer.apply(
        [keras.ops.ones(each.shape) for each in model.weights]
    ),
}


@pytest.mark.only("torch")
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.booleans(),
    st.lists(st.sampled_from([*WRITES, "step", "step", "restore", "scribble on the server"])),
    st.lists(st.sampled_from(["", "save", "follow"]), min_size=8, max_size=8),
)
def test_whatever_is_written_is_saved(tmp_path_factory, is_attached, actions, afterwards):
    def new_model(is_attached):
        rule = adamw() if is_attached else kso.LazyAdam(0.1)
        limit = None if is_attached else keras.constraints.MaxNorm(1.0, axis=1)
        return model_of(rule, is_attached, embeddings_constraint=limit)

    directory, server = tmp_path_factory.mktemp("run"), model_of(seed=5)
    run, twin = new_model(is_attached), new_model(is_attached)  # reading `run` would catch it up
    twin.optimizer.build(twin.trainable_variables)
    writer, reader = kso.Checkpoints(run, directory, 2), kso.Checkpoints(server, directory)
    saved, tolerance = (writer.save(), state_of(twin))[1], 1e-4 * is_attached
    for number, (action, then) in enumerate(zip(actions, afterwards, strict=False)):
        if action in WRITES:
            WRITES[action](run, number), WRITES[action](twin, number)
        elif action == "restore":
            writer.restore()
            twin.set_weights(saved[:3]), twin.optimizer.set_weights(saved[3:])
        else:
            server.weights[0].value.data[number] += 1
        if then:
            saved = (writer.save(), state_of(twin))[1]
        if then == "follow":
            reader.restore(), assert_state(server, saved[:3], tolerance)
    kso.Checkpoints(resumed := new_model(is_attached), directory).restore()
    assert_state(resumed, saved, tolerance)


@pytest.mark.only("torch")
@given(st.integers(1, 40), st.integers(1, 150), st.sampled_from([1, 2, 16]), st.randoms())
def test_a_fingerprint_sees_any_bit_and_any_swap_in_its_block_alone(rows, width, length, random):
    arrays = [np.zeros((rows, width), "uint8"), np.arange(rows * 18.0).reshape(rows, 18)]
    prints, marks = np.zeros(-(-rows // length), "int64"), np.zeros(-(-rows // length), bool)
    compare(arrays, length, keys := new_keys(np.random.default_rng(rows)), prints, marks)
    for _ in range(10):
        marks[:], row = False, random.randrange(rows)
        if random.random() < 0.7:
            own = random.choice(arrays)[row].view("uint8")
            own[random.randrange(len(own))] ^= 1 << random.randrange(8)
        else:
            arrays[1][row] = np.roll(arrays[1][row], random.randrange(1, 18))
        compare(arrays, length, keys, prints, marks)
        assert np.flatnonzero(marks).tolist() == [row // length]


@pytest.mark.only("torch")
def test_a_chain_is_folded_and_old_files_go_once_nothing_needs_them(tmp_path):
    run, states = model_of(kso.Adagrad(0.1)), {}
    checkpoints, others = (
        kso.Checkpoints(run, tmp_path),
        ["kso-notes.h5", "kso-00000001.h5", "a.h5"],
    )
    for name in others:
        (tmp_path / name).write_text("mine")
    bases, lengths = set(), []
    for step in range(30):
        train(run, step)
        states[checkpoints.save()] = state_of(run)
        own = sorted(tmp_path.glob("kso-*-on*"))
        base = max(filter(is_whole, own))
        assert sum(each.stat().st_size for each in own if each > base) < base.stat().st_size / 2
        bases.add(base), lengths.append(len(own))
    assert 2 < len(bases) < 6 and min(lengths[2:]) == 3 and max(lengths) < 16
    assert all((tmp_path / name).read_text() == "mine" for name in others)
    for step in (28, 30, 29):
        assert checkpoints.restore(step) == step
        assert_state(run, states[step])
    with pytest.raises(ValueError, match=r"28, 29, 30\].*step=1$"):
        checkpoints.restore(1)
    train(run, 0, 2), checkpoints.save()  # a save after going back is the latest
    other = model_of(kso.Adagrad(0.1))
    assert kso.Checkpoints(other, tmp_path).restore() == 31
    assert_state(other, state_of(run))


def test_saving_and_restoring_hold_no_copy_of_a_table(tmp_path):
    """tracemalloc counts NumPy's memory, and slows a compiler too much to run beside one."""
    size, peak_bytes = 600_000, importlib.import_module(f"on_{BACKEND}.allocations").peak_bytes
    (run := bag_model(size, 32)).compile(adamw(), "mse")
    kso.attach(run), train(run, 0), kso.Checkpoints(run, tmp_path).save()
    kso.Checkpoints(run, tmp_path).restore()

    def work():
        checkpoints = kso.Checkpoints(run, tmp_path)
        for step in (1, 2):
            train(run, step), checkpoints.save()
        assert checkpoints.restore() == 3 and not is_whole(files_in(tmp_path)[-1])

    if BACKEND == "torch":
        tracemalloc.start()
        work()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 0.15 * size * 32 * 4  # a slice has 1 MB at least
    assert peak_bytes(kso.Checkpoints(run, tmp_path).restore) < 0.15 * size * 32 * 4
