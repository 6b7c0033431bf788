"""A server that follows a run: quantized, and under a lock that its requests hold too."""

import contextlib
import itertools
import threading
import tracemalloc
from unittest import mock

import keras
import numpy as np
import pytest
from runs import SIZE, X, model_of, train

import keras_sparse_opt as kso
from helpers import BACKEND, array, assert_close, assert_same, assert_same_weights, snapshot
from keras_sparse_opt.checkpoints import files, reading
from twins import adamw

pytestmark = [pytest.mark.shared_out, pytest.mark.filterwarnings("ignore:.*were skipped")]


def quantized(model, mode="int8", **options):
    model.quantize(mode, **options)
    return model


def raw_model(optimizer=None, is_attached=False, seed=0):
    keys, start = keras.Input((3, 2), dtype="int32"), keras.initializers.RandomNormal(seed=seed)
    table = kso.layers.DynamicEmbedding(3000, 8, combiner="sum", embeddings_initializer=start)
    hidden = keras.layers.EinsumDense("ab,bc->ac", 4, bias_axes="c")(table(keys))
    model = keras.Model(keys, keras.layers.Dense(1)(hidden))
    if optimizer:
        model.compile(optimizer, "mse")
    if is_attached:
        kso.attach(model)
    return model


@pytest.mark.parametrize("is_attached", [False, True])
@pytest.mark.parametrize("kind", ["stock", "stacked", "raw"])
def test_a_quantized_server_has_what_quantizing_the_trainer_gives(kind, is_attached, tmp_path):
    def make(*args, **options):
        if kind == "raw":
            return raw_model(*args, **options)
        return model_of(*args, **options, pooled=kind == "stacked" and kind)

    trainer = make(adamw() if is_attached else kso.Adagrad(0.1), is_attached)
    server, floats = quantized(make(seed=5)), make(seed=6)
    writer, reader, witness = (
        kso.Checkpoints(each, tmp_path) for each in (trainer, server, floats)
    )
    for step, lock in enumerate([None, threading.Lock(), None], 1):
        ids = X[4 * step :][:4]
        trainer.train_on_batch(kso.keys(ids) if kind == "raw" else ids, np.ones((4, 1)))
        writer.save()
        assert reader.restore(lock=lock) == witness.restore() == step
        (expected := make()).set_weights(floats.get_weights())
        assert_same_weights(server, quantized(expected), 0)
    assert_same_weights(floats, trainer)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_quantized_softmax_follows_too(is_tied, tmp_path):
    def model(seed):
        ids, start = keras.Input((), dtype="int32"), keras.initializers.RandomNormal(seed=seed)
        items = keras.layers.Embedding(SIZE, 4, start)
        head = kso.layers.SampledSoftmax(SIZE, 5, items if is_tied else None, "in_batch")
        return keras.Model(ids, head(items(ids), ids))

    trainer, server = model(0), quantized(model(1))
    trainer.compile(kso.Adagrad(0.1), kso.layers.SampledSoftmax.loss)
    writer, reader = kso.Checkpoints(trainer, tmp_path), kso.Checkpoints(server, tmp_path)
    for ids in X[:2]:
        trainer.train_on_batch(ids, ids), writer.save(), reader.restore()
    assert_same_weights(server, quantized(trainer), 0)


def test_it_writes_the_changed_rows_alone_and_mends_any_that_were_touched(tmp_path, monkeypatch):
    trainer, server = model_of(kso.Adagrad(0.1)), quantized(model_of(seed=5))
    writer, reader = kso.Checkpoints(trainer, tmp_path), kso.Checkpoints(server, tmp_path)
    writer.save(), reader.restore()
    counts, real = [], reading._write_rows
    monkeypatch.setattr(reading, "_write_rows", lambda *a: counts.append(len(a[1])) or real(*a))
    train(trainer, 0), writer.save()
    with mock.patch("gc.collect", side_effect=AssertionError("it would stall every request")):
        reader.restore()
    assert 0 < sum(counts) <= 2 * 12
    scales, before = server.layers[0].embeddings_scale, snapshot(*server.weights)
    scales.assign(array(scales) * (1 + (np.arange(SIZE) == 77)))
    reader.restore()
    assert_same(before, server.weights)


def test_it_restores_a_quantized_models_checkpoint_too(tmp_path):
    saved, server = quantized(model_of(), filters="items"), quantized(model_of(seed=5))
    kso.Checkpoints(saved, tmp_path).save()
    kso.Checkpoints(server, tmp_path).restore()
    assert_same_weights(server, quantized(saved), 0)


def test_a_table_of_another_mode_is_refused(tmp_path):
    kso.Checkpoints(model_of(), tmp_path).save()
    before = snapshot(*(server := quantized(model_of(seed=5), "int4")).weights)
    with pytest.raises(ValueError, match=r"Expected a plain int8 table.*Nothing was changed"):
        kso.Checkpoints(server, tmp_path).restore()
    assert_same(before, server.weights)


@pytest.mark.parametrize("is_attached", [False, True])
def test_it_never_holds_a_float_table(is_attached, tmp_path):
    def model(**options):
        bag = kso.layers.EmbeddingBag(300_000, 32, **options)
        return keras.Sequential([keras.Input((3,), dtype="int32"), bag])

    trainer, server = model(), model(dtype="int8_from_float32")
    trainer.compile(adamw() if is_attached else kso.Adagrad(), "mse")
    kso.attach(trainer)
    trainer.train_on_batch(X[:4], np.ones((4, 32)))
    kso.Checkpoints(trainer, tmp_path).save()
    kso.Checkpoints(server, tmp_path).restore()  # whatever it compiles is no table's memory
    tracemalloc.start()
    kso.Checkpoints(server, tmp_path).restore()
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 0.4 * 300_000 * 32 * 4
    assert_same_weights(server, quantized(trainer), 0)


class Watching(contextlib.AbstractContextManager):
    """A lock that notes the model's weights whenever it is taken or let go."""

    def __init__(self, model):
        self.model, self.is_held, self.seen = model, False, []

    def __enter__(self):
        self.is_held = True
        self.seen.append(snapshot(*self.model.weights))

    def __exit__(self, *error):
        self.is_held = False
        self.seen.append(snapshot(*self.model.weights))


@pytest.mark.parametrize("is_attached", [False, True])
def test_all_writes_are_in_one_hold_of_the_lock_and_no_read_is(is_attached, tmp_path, monkeypatch):
    trainer, server = model_of(adamw() if is_attached else kso.SGD(), is_attached), model_of(seed=5)
    writer, reader = kso.Checkpoints(trainer, tmp_path), kso.Checkpoints(server, tmp_path)
    lock, reads, real = Watching(server), [], files.h5py.Dataset.__getitem__
    spy = lambda *given, **more: reads.append(lock.is_held) or real(*given, **more)  # noqa: E731
    monkeypatch.setattr(files.h5py.Dataset, "__getitem__", spy)
    for step in range(2):
        train(trainer, step), writer.save()
        lock.seen = [snapshot(*server.weights)]
        reader.restore(lock=lock)
        states = [*lock.seen, snapshot(*server.weights)]
        pairs = itertools.pairwise(states)
        changes = [not all(map(np.array_equal, *pair)) for pair in pairs]
        assert sum(changes) == sum(changes[1::2]) == 1
        assert len(changes) == 3 or BACKEND == "jax"
    assert reads and not any(reads)
    assert_same_weights(server, trainer)


def test_a_request_sees_one_checkpoint_or_the_next(tmp_path):
    trainer, server = model_of(kso.SGD(0.5)), model_of(seed=5)
    writer, reader = kso.Checkpoints(trainer, tmp_path, 9), kso.Checkpoints(server, tmp_path)
    versions, answers, lock, is_over = [], [], threading.Lock(), threading.Event()
    for step in range(6):
        train(trainer, step), writer.save()
        versions.append(trainer.predict_on_batch(X))
    reader.restore(1)
    server.predict_on_batch(X)

    def serve():
        while not is_over.wait(1e-4):
            with lock:
                answers.append(server.predict_on_batch(X))

    (thread := threading.Thread(target=serve)).start()
    for step in range(2, 7):
        reader.restore(step, lock)
    is_alive, _ = thread.is_alive(), is_over.set()
    thread.join()
    assert is_alive and answers
    for answer in answers:
        assert_close(min(np.abs(answer - each).max() for each in versions).item(), 0.0, 1e-6)


def test_a_lock_that_cannot_be_taken_again_is_refused(tmp_path):
    for lock in (True, contextlib.contextmanager(lambda: (yield))()):
        with pytest.raises(ValueError, match="`lock` must be usable"):
            kso.Checkpoints(model_of(), tmp_path).restore(lock=lock)
