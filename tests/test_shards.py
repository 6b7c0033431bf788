"""`sharded=True`, in real processes. `support/sharded_runs.py` has what those check."""

import keras
import numpy as np
import pytest

import keras_sparse_opt as kso
import sharded_runs as runs
from helpers import ROOT, assert_close, finish, free_ports, start_python
from keras_sparse_opt.core.shards import Shard


def launch(backend, processes, folder, *names, devices=1):
    script, (port,) = ROOT / "tests" / "support" / "sharded_runs.py", free_ports(1)
    ranks = [(processes, devices, rank, port, folder, *names) for rank in range(processes)]
    environment = {"KERAS_BACKEND": backend, "OMP_NUM_THREADS": "1"}
    finish(*(start_python(script, *arguments, **environment) for arguments in ranks))


def assert_alike(model, other):
    for ours, theirs in zip(runs.whole(model), runs.whole(other), strict=bool(model.compiled)):
        assert_close(ours, theirs, 1e-5)


def saved_whole(folder):
    model = runs.train(runs.attached(runs.model_of(runs.raw(combiner="sum"), "adam")))
    model.save(folder / "whole.keras"), np.savez(folder / "whole.npz", *runs.whole(model))
    return model


@pytest.mark.parametrize(("size", "block", "count"), [(1, 1, 3), (41, 1, 2), (81, 16, 3)])
def test_each_row_has_one_place(size, block, count):
    rows, found = np.arange(size), []
    for number in range(count):
        shard = Shard(size, block, number, count)
        own = rows[rows // block % count == number]
        assert (shard.places(own) == np.arange(len(own))).all()
        assert [shard.count_below(row) for row in rows] == own.searchsorted(rows).tolist()
        found += shard.rows(np.arange(shard.count_below(size))).tolist()
    assert sorted(found) == rows.tolist()


def test_on_one_device_it_is_the_ordinary_layer(tmp_path):
    layer = runs.raw(combiner="sum", embeddings_regularizer="l2")
    config = layer.get_config()
    assert config.pop("sharded") and type(layer).from_config(layer.get_config()).sharded
    models = [runs.model_of(each, "adam") for each in (layer, type(layer).from_config(config))]
    runs.train(models[0], [0]).save_weights(path := tmp_path / "model.weights.h5")
    models[1].optimizer.build(models[1].trainable_variables), models[1].load_weights(path)
    assert_alike(*models)


@pytest.mark.only("tensorflow")
def test_a_strategy_is_refused():
    import tensorflow as tf

    scope = tf.distribute.OneDeviceStrategy("CPU:0").scope()
    with scope, pytest.raises(NotImplementedError, match="a whole copy of each variable"):
        runs.bag().build()


@pytest.mark.heavy
@pytest.mark.only("torch")
def test_a_run_goes_from_two_ranks_to_jax_to_three_ranks_to_one(tmp_path):
    saved_whole(tmp_path)
    alone, served = runs.relay_model(0.25), runs.relay_model(1.0, is_trained=False)
    server, names = kso.Checkpoints(served, tmp_path / "relay"), [r.__name__ for r in runs.RUNS]
    legs = [
        (
            "torch",
            2,
            1,
            [*names, "files", "refusals", "large", "interrupted", "relay", "parting", "faults"],
        ),
        ("jax", 2, 2, ["raw_ids", "files", "model_parallel", "relay"]),
        ("torch", 3, 1, [*names[1:], "relay"]),
    ]
    for leg, (backend, processes, devices, checks) in enumerate(legs):
        launch(backend, processes, tmp_path, *checks, devices=devices)
        for step in range(leg * runs.LEG, (leg + 1) * runs.LEG):
            runs.relay_step(alone, step)
            assert server.restore(step + 1) == step + 1
            assert_alike(served, alone)
            if step == 2:  # the last save that ended before a rank died in the next
                other = runs.relay_model(1.0)
                assert kso.Checkpoints(other, tmp_path / "faults").restore() == 3
                assert_alike(other, alone)
    checkpoints = kso.Checkpoints(resumed := runs.relay_model(1.0), tmp_path / "relay", keep=1)
    assert checkpoints.restore() == 6
    runs.relay_step(resumed, 0), runs.relay_step(alone, 0), checkpoints.save()
    assert server.restore() == 7 and not list(tmp_path.glob("relay/*/*.h5"))
    assert_alike(served, alone), assert_alike(resumed, alone)


@pytest.mark.heavy
@pytest.mark.only("jax")
def test_three_devices_give_the_numbers_of_one(tmp_path):
    model = saved_whole(tmp_path)
    names = "options", "accumulated", "without_other_layers", "softmax", "exact_gradient"
    launch("jax", 1, tmp_path, *names, "files", "refusals", "large", devices=3)
    assert_alike(keras.saving.load_model(tmp_path / "back.keras"), runs.train(model, [4]))
