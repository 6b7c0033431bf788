"""Trains under `keras.distribution` on a few devices, and reads the compiled step."""

import os
import sys

import jax

jax.config.update("jax_num_cpu_devices", {"two processes": 1, "rows": 4}.get(sys.argv[1], 2))
if sys.argv[1] == "two processes":
    address = "127.0.0.1:" + sys.argv[3].split(",")[0]
    jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)

import keras
import numpy as np
from keras import distribution

import hlo
import keras_sparse_opt as kso
import scenarios
from helpers import Probe, array, assert_close, bag_data, bag_model, fit, lines
from on_jax.allocations import compiled_step
from scenarios import BATCH, HALVES, X, Y

TABLE = np.linspace(-1, 1, 40, dtype="float32").reshape(20, 2)


def use(setup):
    if setup in ("data", "two processes"):
        return distribution.set_distribution(distribution.DataParallel(auto_shard_dataset=False))
    mesh = distribution.DeviceMesh((jax.device_count() // 2, 2), ["batch", "model"])
    layouts = distribution.LayoutMap(mesh)
    layouts[".*items/embeddings"] = ("model", None) if setup == "rows" else (None, "model")
    distribution.set_distribution(
        distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")
    )


def replicas(variables):
    """Each local device's copy of a replicated variable, or the whole of a sharded one."""
    values = [variable.value for variable in variables]
    return [
        [np.array(v.addressable_data(i) if v.is_fully_replicated else v) for v in values]
        for i in range(jax.local_device_count())
    ]


def own_share(values, rank):
    return values.reshape(-1, jax.process_count(), BATCH // jax.process_count(), values.shape[1])[
        :, rank
    ]


def check_program(name, setup, **more):
    size, width = 100_004, 8
    optimizer, layer = scenarios.SCENARIOS[name]()
    model = bag_model(size, width, **layer, **more)
    optimizer.use_ema = False
    model.compile(optimizer, "mse")
    scenarios.prepared(name, model)
    layout = distribution.distribution().get_data_layout((BATCH, 3)).backend_layout
    text = compiled_step(model, *jax.device_put(bag_data(BATCH, size), layout)).as_text()
    assert 0 < max(hlo.collective_sizes(text)) <= BATCH * 3 * width * 2
    if setup == "rows" and name != "counters, accumulated":
        # Each id's row and its gradient may cross, or each bag's. Its state would be as much again.
        rows = BATCH * (1 if name == "bags" else 3)
        most = 4 if name == "hybrid" else 2.5  # Adafactor's sums need the rows' weights again
        assert rows * width <= hlo.floats_sent(text) < most * rows * width, name
    skip_loops = bool(optimizer.gradient_accumulation_steps)  # one is the pass for a lost log
    assert hlo.large_results(text, size // 2, skip_loops) == []
    table = model.weights[0].value
    for variable in optimizer.variables:
        if variable.shape[:1] == (size,):
            shard = table.addressable_data(0).shape[: len(variable.shape)]
            assert variable.value.addressable_data(0).shape == shard


def after_keys():
    model, keys, y = scenarios.on_keys()
    return fit(model, keys, y, BATCH, epochs=2).predict_on_batch(keys)


def after_odd_ids():
    """Padded bags with weights that train, and a 16-bit table with ids that count from its end."""
    start = keras.initializers.RandomUniform(-1, 1, 1)
    ids, bag = keras.Input((3,), dtype="int32"), kso.layers.EmbeddingBag(20, 2, weights=TABLE)
    narrow = keras.layers.Embedding(20, 2, weights=TABLE, dtype="bfloat16")
    weights = keras.layers.Dense(3, kernel_initializer=start)(keras.ops.cast(ids, "float32") / 9)
    sums = keras.ops.sum(keras.ops.cast(narrow(ids), "float32"), axis=1)
    model = keras.Model(ids, keras.ops.concatenate([bag(ids, weights**2 + 1), sums], axis=1))
    model.compile(kso.AdamW(0.01, 0.5, epsilon=1e-3), "mse"), kso.attach(model)
    fit(model, X - 2, np.tile(Y, 4), BATCH)
    return np.concatenate([array(weight).ravel() for weight in model.weights])


def train(setup, rank, ports, folder):
    expected = after_keys() if setup in ("data", "rows") else None
    if setup == "rows":  # so that these small tables are stepped in their shards, as large ones are
        os.environ["KERAS_SPARSE_OPT_PATH"] = "native"
        on_one_device = after_odd_ids()
    use(setup)
    if setup == "rows":  # a last bit of the 16 may fall either way, but other noise would move many
        assert (np.abs(after_odd_ids() - on_one_device) > 1e-4).sum() <= 2
        check_program("wrapped", setup, embeddings_constraint="non_neg")
    if expected is not None:
        assert_close(after_keys(), expected)

    def step(model, *batch):
        model.train_on_batch(*(own_share(values, rank)[0] for values in batch))

    scenarios.check_checkpoints(folder, step)
    results = {}
    for name in list(scenarios.SCENARIOS)[: {"two processes": 2, "columns": 3}.get(setup)]:
        model = scenarios.compiled_model(name)
        for half in HALVES:
            shares = zip(own_share(X[half], rank), own_share(Y[half], rank), strict=True)
            scenarios.prepared(name, model)
            fit(model, (batch for batch in shares), None, None, steps_per_epoch=3)
            if half is HALVES[0]:
                scenarios.at_halfway(model)
                model.save(folder / f"{rank}.keras")
                model = scenarios.resumed(name, folder / f"{rank}.keras")
        assert lines(model.optimizer)[0].update == scenarios.expected_update(name)
        results[name] = replicas(scenarios.everything(model))
        if "dense" not in name and setup != "two processes":
            check_program(name, setup)
    for name, make in scenarios.STEPS.items() if setup == "data" else ():
        optimizer, shares = make()
        probe = Probe(optimizer)
        # The shares are rows of one batch, so a repeat with no gradient pads the shorter.
        ids = np.array([(ids * 2)[:2] for ids, _ in shares], "int32")
        factors = np.array([[*values, 0][:2] for _, values in shares], "float32")[..., None]
        fit(probe.model, [ids, factors], np.zeros(2))
        results[name] = replicas(scenarios.everything(probe.model))
    return results


scenarios.run_setup(train)
