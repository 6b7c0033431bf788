"""A `fit` that is interrupted and run again, against one that never stopped."""

import gc
import importlib
import random
import signal
import threading
import time
from pathlib import Path

import keras
import numpy as np
import pytest
from runs import files_in

import keras_sparse_opt as kso
from helpers import BACKEND, array, assert_close, assert_same_weights, start_python
from keras_sparse_opt.callbacks import Checkpoint, Evict

pytestmark = [
    pytest.mark.filterwarnings("ignore:Resuming the `fit`", "ignore:Your input ran out"),
    pytest.mark.filterwarnings("error:The data don't come", "error:An earlier `fit`"),
]


def day(number, count=24):
    generator = np.random.default_rng(number)
    return kso.keys(generator.integers(20, size=count)), generator.random((count, 1), "float32")


X, Y = day(0)


def new_model(optimizer=None, rate=0.0, **options):
    initial = keras.initializers.RandomUniform(-1, 1, 1)
    table = kso.layers.DynamicEmbedding(4096, 2, min_count=2, embeddings_initializer=initial)
    others = [keras.layers.Dropout(rate), keras.layers.Dense(1, kernel_initializer=initial)]
    model = keras.Sequential([keras.Input((2,), dtype="int32"), table, *others])
    model.compile(optimizer or kso.Adagrad(0.1), "mse", **options)
    model.optimizer.build(model.trainable_variables)
    return model


class Models:
    """One model, set back to its start for each run, so that they all share a trace."""

    def __init__(self, *args, **options):
        self.model = new_model(*args, **options)
        self.variables = [*self.model.variables, *self.model.optimizer.variables]
        self.start = self.state()
        run(self.model, [], epochs=1)  # the first `fit` draws other random numbers

    def state(self):
        return [np.array(each.numpy()) for each in self.variables]

    def fresh(self):
        for variable, value in zip(self.variables, self.start, strict=True):
            variable.assign(value)
        return self.model

    def assert_state(self, expected):
        for variable, value in zip(self.variables, expected, strict=True):
            assert_close(variable, value, 1e-6)


@pytest.fixture(autouse=True)
def young_garbage():
    """TensorFlow may take as long to end an iterator as it has lived, and tracebacks keep some."""
    yield
    gc.collect()


@pytest.fixture(scope="module")
def models():
    return Models(rate=0.25)


class Crash(keras.callbacks.Callback):
    """Counts the calls of `train_function`, and stops before one or at the end of an epoch."""

    def __init__(self, call=None, epoch=None):
        self.call, self.epoch, self.calls = call, epoch, 0

    def on_train_batch_begin(self, batch, logs):
        if self.calls == self.call:
            raise KeyboardInterrupt

    def on_train_batch_end(self, batch, logs):
        self.calls += 1

    def on_epoch_end(self, epoch, logs):
        if epoch == self.epoch:
            raise KeyboardInterrupt


def batches(x=X, y=Y):
    return [(x[start : start + 4], y[start : start + 4]) for start in range(0, len(y), 4)]


class Reshuffled(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.batches, self.random = batches(), random.Random(0)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.batches[index]

    def on_epoch_end(self):
        self.random.shuffle(self.batches)


def endless():
    generator = np.random.default_rng(0)
    while True:
        yield from (batches()[place] for place in generator.permutation(6))


def tf_data(has_length):
    data = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((X, Y))
    return (data if has_length else data.filter(lambda *_: True)).shuffle(24, 1).batch(4, True)


def loader():
    return importlib.import_module("torch").utils.data.DataLoader(
        list(zip(X, Y, strict=True)), 4, True
    )


ARRAYS = {"x": X, "y": Y, "batch_size": 4}
DATA = {
    "arrays": lambda: ARRAYS,
    "arrays, over two epochs": lambda: {**ARRAYS, "steps_per_epoch": 3},
    "PyDataset": lambda: {"x": Reshuffled()},
    "a generator": lambda: {"x": endless(), "steps_per_epoch": 5, "shuffle": False},
    **{
        "torch": {"DataLoader": lambda: {"x": loader(), "shuffle": False}},
        "jax": {"tf.data, no length": lambda: {"x": tf_data(False), "shuffle": False}},
        "tensorflow": {
            "tf.data": lambda: {"x": tf_data(True), "shuffle": False},
            "tf.data, no length": lambda: {"x": tf_data(False), "shuffle": False},
        },
    }[BACKEND],
}


def run(model, callbacks, data=ARRAYS, seed=0, **options):
    keras.utils.set_random_seed(seed)
    return model.fit(**{"epochs": 3, "verbose": 0, **data, **options}, callbacks=callbacks).history


def interrupt(model, callbacks, *args, **options):
    with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps it, and so the writer
        run(model, callbacks, *args, **options)
    return kept


@pytest.mark.parametrize("name", DATA)
def test_it_goes_on_at_the_very_batch(name, models, tmp_path):
    """The rate falls in each epoch, keys are evicted, and one save is at an epoch's last batch."""

    def callbacks():
        lower = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        halve = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: halve_bias(models.model))
        return [lower, halve, Evict(4, every=2)]

    def halve_bias(model):
        model.layers[-1].bias.assign(model.layers[-1].bias / 2)

    unbroken = run(models.fresh(), [seen := Crash(), *callbacks()], DATA[name]())
    expected, length = models.state(), seen.calls // 3
    for every, crash in ((2 * length - 2, Crash(2 * length - 1)), (2 * length, Crash(epoch=1))):
        folder = tmp_path / str(every)
        interrupt(models.fresh(), [Checkpoint(folder, every), *callbacks(), crash], DATA[name]())
        again = [Checkpoint(folder, every), *callbacks(), rest := Crash()]
        with pytest.warns(UserWarning, match=f"skips all up to batch {every - length} of epoch 2"):
            history = run(models.fresh(), again, DATA[name]())
        assert rest.calls == seen.calls - every
        models.assert_state(expected)
    assert_close(np.array(history["loss"]), unbroken["loss"][1:])


def test_random_numbers_that_nobody_seeded_go_on_too(models, tmp_path):
    data = DATA["DataLoader"] if BACKEND == "torch" else DATA["arrays"]
    run(models.fresh(), [], data(), validation_data=(X, Y))
    expected = models.state()
    interrupt(models.fresh(), [Checkpoint(tmp_path, 4), Crash(9)], data(), validation_data=(X, Y))
    run(models.fresh(), [Checkpoint(tmp_path, 4)], data(), 1, validation_data=(X, Y), verbose=1)
    models.assert_state(expected)


def test_several_steps_an_execution_and_a_last_call_that_is_short(tmp_path):
    models = Models(steps_per_execution=4)
    run(models.fresh(), [])
    expected = models.state()
    for calls in (3, 4):
        folder = tmp_path / str(calls)
        interrupt(models.fresh(), [Checkpoint(folder, 1), Crash(calls)])
        run(models.fresh(), [Checkpoint(folder, 1)])
        models.assert_state(expected)


def steps_of(model):
    return int(array(model.optimizer.iterations))


STREAMS = {
    "arrays": lambda x, y: {"x": x, "y": y, "batch_size": 4},
    "a stream of no length": lambda x, y: {"x": (each for each in batches(x, y)), "shuffle": False},
}


@pytest.mark.parametrize("name", STREAMS)
def test_after_a_kill_at_the_last_save_a_rerun_has_no_step_and_the_next_day_all(
    name, models, tmp_path
):
    for number, steps in ((0, 6), (1, 12)):
        folder = tmp_path / str(number)
        interrupt(
            models.fresh(), [Checkpoint(folder, 6), Crash(epoch=0)], STREAMS[name](X, Y), epochs=1
        )
        run(model := models.fresh(), [Checkpoint(folder, 6)], STREAMS[name](*day(number)), epochs=1)
        assert steps_of(model) == steps == kso.Checkpoints(model, folder).restore()


def test_other_data_after_a_kill_in_mid_epoch(models, tmp_path):
    """Arrays show that they are others. A stream may only have been shuffled."""
    for name, steps, message in [
        ("arrays", 10, "stopped after batch 4 of epoch 1.*trains on all"),
        ("a stream of no length", 6, "aren't those that were trained on.*run="),
    ]:
        saving = Checkpoint(tmp_path / name, 4)
        interrupt(models.fresh(), [saving, Crash(5)], STREAMS[name](X, Y), epochs=1)
        with pytest.warns(UserWarning, match=message):
            run(model := models.fresh(), [saving], STREAMS[name](*day(1)), epochs=1)
        assert steps_of(model) == steps


def test_a_name_says_which_fit_is_a_rerun(models, tmp_path):
    def job(name, *others):
        run(model := models.fresh(), [Checkpoint(tmp_path, 4, run=name), *others], epochs=1)
        return steps_of(model)

    with pytest.raises(KeyboardInterrupt):
        job("monday", Crash(5))
    assert job("monday") == 6
    checkpoints = kso.Checkpoints(models.model, tmp_path)
    kso.evict(models.model, 3), checkpoints.save(), checkpoints.close()
    expected = models.state()
    with pytest.warns(UserWarning, match="'monday' has finished already"):
        assert job("monday") == 6
    models.assert_state(expected)
    with pytest.raises(KeyboardInterrupt):
        job("tuesday", Crash(3))
    with pytest.warns(UserWarning, match="'monday' has finished already"):
        assert job("monday") == 8
    with pytest.warns(UserWarning, match="stopped after batch 2 of epoch 1"):
        assert job("wednesday") == 14
    assert (job(None), job(None)) == (20, 26)


def test_another_batch_size_starts_the_epoch_again(models, tmp_path):
    interrupt(models.fresh(), [Checkpoint(tmp_path, 8), Crash(9)])
    with pytest.warns(UserWarning, match="up to batch 0 of epoch 2"):
        run(model := models.fresh(), [Checkpoint(tmp_path, 8)], batch_size=12)
    assert steps_of(model) == 8 + 2 * 2


def test_a_notebook_that_is_interrupted_before_its_first_save(models, tmp_path):
    def stop(batch, logs):
        if batch == 2:
            raise KeyboardInterrupt

    run(models.fresh(), [], epochs=1)
    expected, early = models.state(), keras.callbacks.LambdaCallback(on_train_batch_end=stop)
    for is_same, folder in ((True, tmp_path / "a"), (False, tmp_path / "b")):
        kept = interrupt(model := models.fresh(), [early, Checkpoint(folder, 100)], epochs=1)
        assert not files_in(folder) and kept
        model = model if is_same else models.fresh()
        model.fit(**ARRAYS, verbose=0, callbacks=[Checkpoint(folder, 100)])
        assert steps_of(model) == 6
        if BACKEND != "torch":  # whose `Dropout` has drawn other numbers
            models.assert_state(expected)


def test_the_moving_average_when_the_same_model_is_run_again(tmp_path):
    models, swap = (
        Models(kso.Adagrad(0.1, use_ema=True, ema_momentum=0.5)),
        keras.callbacks.SwapEMAWeights(True),
    )
    run(models.fresh(), [keras.callbacks.SwapEMAWeights(True)])
    expected, saving = models.state(), Checkpoint(tmp_path, 6, run="a")
    interrupt(model := models.fresh(), [swap, saving, Crash(epoch=0)])
    run(model, [swap, saving])
    models.assert_state(expected)
    model.layers[-1].bias.assign([7.0])  # as `EarlyStopping` may leave other than the average
    saving.checkpoints.save()
    with pytest.warns(UserWarning, match="finished already"):
        run(model, [saving])
    assert_close(model.layers[-1].bias, 7.0, 0)


@pytest.mark.parametrize("order", [1, -1])
def test_the_last_save_is_the_model_that_fit_leaves(order, models, tmp_path):
    stop = keras.callbacks.EarlyStopping("loss", 1e9, patience=1, restore_best_weights=True)
    run(model := models.fresh(), [Checkpoint(tmp_path, 4), stop][::order])
    np.testing.assert_equal(model.get_weights(), stop.best_weights)
    server = new_model(rate=0.25)
    assert kso.Checkpoints(server, tmp_path).restore() == 12
    assert_same_weights(server, model, 0)


@pytest.mark.parametrize("kind", ["Checkpoint", "Evict"])
def test_a_callback_that_is_in_no_list_acts_between_steps(kind, models, tmp_path):
    threads = []
    callback = Checkpoint(tmp_path, 2) if kind == "Checkpoint" else Evict(1, 2)
    act, callback.act = callback.act, lambda: (threads.append(threading.current_thread()), act())
    run(models.fresh(), callback, epochs=1)
    assert threads == [threading.main_thread()] * 3


def test_ctrl_c_waits_for_the_step_and_a_save_of_ones_own_knows_its_place(models, tmp_path):
    def on_term(*_):
        saving.checkpoints.save({"why": "preempted"})
        raise KeyboardInterrupt

    def send(batch, logs):
        if batch == 3:
            signal.raise_signal(signal.SIGTERM)

    run(models.fresh(), [], epochs=1)
    expected, saving = models.state(), Checkpoint(tmp_path, 100)
    before = signal.signal(signal.SIGTERM, on_term)
    try:
        sender = keras.callbacks.LambdaCallback(on_train_batch_begin=send)
        interrupt(models.fresh(), [sender, saving], epochs=1)
        assert signal.getsignal(signal.SIGTERM) is on_term
    finally:
        signal.signal(signal.SIGTERM, before)
    with pytest.warns(UserWarning, match="up to batch 4 of epoch 1"):
        run(models.fresh(), [saving], epochs=1)
    models.assert_state(expected)
    assert saving.checkpoints.metadata == {"why": "preempted"}


@pytest.mark.only("torch")
def test_outside_fit_it_is_refused(models, tmp_path):
    callbacks = keras.callbacks.CallbackList([Checkpoint(tmp_path, 1)], model=models.model)
    with pytest.raises(ValueError, match="inside Keras's `fit`"):
        callbacks.on_train_begin()


def job(directory=None):
    keras.utils.set_random_seed(0)
    model, callbacks = new_model(keras.optimizers.AdamW(0.01), 0.25), [Evict(10, every=7)]
    kso.attach(model)
    if directory:
        tell = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: (print("step", flush=True), time.sleep(0.01))
        )
        callbacks += [Checkpoint(directory, 3, keep=1, run="job"), tell]
    run(model, callbacks, dict(zip("xy", day(0, 240), strict=True)), batch_size=4)
    return model


@pytest.mark.heavy
def test_processes_that_are_killed_at_random_moments(tmp_path):
    script = f"""if True:
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        import test_fit
        test_fit.job(sys.argv[1])
    """
    generator = random.Random(BACKEND)
    for _ in range(2):
        child, steps = start_python("-c", script, tmp_path), generator.randrange(5, 80)
        assert steps == sum(
            1 for _ in zip(range(steps), filter("step\n".__eq__, child.stdout), strict=False)
        )
        time.sleep(generator.random() * 0.05)
        child.kill()
        assert child.wait() == -signal.SIGKILL
    with pytest.warns(UserWarning, match="Resuming"):
        resumed = job(tmp_path)
    assert steps_of(resumed) == 180
    assert_same_weights(resumed, job(), 1e-4)
