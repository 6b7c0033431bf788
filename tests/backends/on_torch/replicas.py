"""Trains under `DistributedDataParallel` on two ranks, with or without the exchange of rows."""

import os
from unittest import mock

import keras
import numpy as np
import pytest
import torch.distributed as dist
from keras import ops

import keras_sparse_opt as kso
import scenarios
from helpers import Probe, array, assert_close, bag_data, bag_model, fit, lines
from scenarios import BATCH, HALVES, X, Y


def arrays(model):
    return [[array(variable) for variable in scenarios.everything(model)]]


def fit_share(model, x, y, rank):
    shares = (values.reshape(-1, 2, BATCH // 2, values.shape[1])[:, rank] for values in (x, y))
    for batch in zip(*shares, strict=True):
        model.train_on_batch(*batch)
    model.optimizer.finalize_variable_values(model.trainable_variables)


def check_unused_and_dense_tables(rank):
    class Uneven(keras.Model):
        """Rank 1 skips the second table, and reads the whole of the third."""

        def __init__(self):
            super().__init__()
            # Each rank starts differently, so the first rank's values must be sent to the other.
            initial = keras.initializers.Constant(1 + rank)
            self.tables = [keras.layers.Embedding(3, 1, initial) for _ in range(3)]
            for layer in self.tables:
                layer.build()
            self.built = True

        def call(self, ids):
            first, second, third = self.tables
            return first(ids) + (ops.sum(third.embeddings) if rank else second(ids) + third(ids))

    model = Uneven()
    model.compile(kso.SGD(1.0), lambda y, prediction: ops.sum(prediction))
    kso.exchange_rows(model)
    fit(model, np.array([rank]), np.zeros(1))
    assert_close(np.array(model.get_weights()), [[0.5, 0.5, 1], [0.5, 1, 1], [0, 0.5, 0.5]])


def check_traffic_and_a_later_stock_optimizer(rank):
    model, (x, y) = bag_model(50_000), bag_data(BATCH, 50_000)
    model.compile(kso.Adagrad(0.1), "mse")
    kso.exchange_rows(model)
    spies = {name: mock.Mock(wraps=getattr(dist, name)) for name in ("all_gather", "all_reduce")}
    with mock.patch.multiple(dist, **spies):
        fit_share(model, x, y, rank)
    sent = [
        call.args[name == "all_gather"].numel() for name in spies for call in spies[name].mock_calls
    ]
    assert 0 < max(sent) <= BATCH // 2 * 3 * 4
    assert not any(p is model.weights[0].value for p in model.ddp_model._module_parameters)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    fit_share(model, x, y, rank)
    both = [None, None]
    dist.all_gather_object(both, model.get_weights()[0])
    assert (both[0] == both[1]).all()


def check_detach(rank):
    model, (x, y) = bag_model(), bag_data(BATCH)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    table = model.weights[0].value
    kso.attach(model)
    fit_share(model, x, y, rank)
    kso.detach(model)
    assert not table._backward_hooks and not hasattr(model, "_ddp_params_and_buffers_to_ignore")
    fit_share(model, x, y, rank)
    assert any(parameter is table for parameter in model.ddp_model._module_parameters)


def check_messages(rank):
    model = bag_model(50_000)
    model.compile(kso.Adagrad(), "mse")
    with pytest.warns(kso.DenseGradientWarning, match=r"kso\.exchange_rows\(model\)"):
        fit_share(model, *bag_data(BATCH), rank)
    with pytest.raises(ValueError, match="before `fit`"):
        kso.exchange_rows(model)
    model, *batch = scenarios.on_keys()
    with pytest.raises(NotImplementedError, match="sharded=True"):
        model.train_on_batch(*batch)
    mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"], ["cpu:0", "cpu:1"])
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*embeddings"] = ("model", None)
    with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        layer = keras.layers.Embedding(4, 2, "ones")
        layer.build()
        with pytest.raises(NotImplementedError, match="under `ModelParallel`"):
            kso.Adagrad().build(layer.weights)


def train(setup, rank, ports, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    prepare = kso.exchange_rows if setup == "exchange" else lambda model: None
    results = {}
    for name in scenarios.SCENARIOS:
        model = scenarios.compiled_model(name)
        for half in HALVES:
            prepare(scenarios.prepared(name, model))
            fit_share(model, X[half], Y[half], rank)
            if half is HALVES[0]:
                scenarios.at_halfway(model)
                model.save(folder / f"{rank}.keras")
                model = scenarios.resumed(name, folder / f"{rank}.keras")
        exchanges = setup == "exchange" or name in scenarios.ATTACHED
        expected = scenarios.expected_update(name) if exchanges else "dense"
        assert lines(model.optimizer)[0].update == expected
        results[name] = arrays(model)
    for name, make in scenarios.STEPS.items():
        optimizer, shares = make()
        probe, (ids, values) = Probe(optimizer), shares[rank]
        prepare(probe.model)
        probe.step(ids, 2 * np.array(values))  # DDP averages where the others sum
        results[name] = arrays(probe.model)
    if setup == "exchange":
        check_detach(rank)
        check_unused_and_dense_tables(rank)
        check_traffic_and_a_later_stock_optimizer(rank)
        scenarios.check_checkpoints(
            folder, lambda m, x, y: m.train_on_batch(x[rank::2], y[rank::2])
        )
    else:
        check_messages(rank)
    dist.barrier()
    dist.destroy_process_group()
    return results


scenarios.run_setup(train)
