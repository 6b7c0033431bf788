"""Trains under `tf.distribute` on two replicas."""

import json
import os

import keras
import tensorflow as tf

import scenarios
from helpers import fit, lines, table
from scenarios import BATCH, HALVES, X, Y


def strategy_for(setup, rank, ports):
    if setup == "two workers":
        cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
        config = {"cluster": cluster, "task": {"type": "worker", "index": rank}}
        os.environ["TF_CONFIG"] = json.dumps(config)
        return tf.distribute.MultiWorkerMirroredStrategy()
    devices = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def replicas(strategy, variables):
    copies = [strategy.experimental_local_results(variable.value) for variable in variables]
    return [[copy.numpy() for copy in replica] for replica in zip(*copies, strict=True)]


def distributed_fit(strategy, model, half):
    data = tf.data.Dataset.from_tensor_slices((X[half], Y[half])).batch(BATCH)
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return fit(model, data, None, None)
    # Keras's `fit` fails under this strategy with any optimizer, so we run its `train_step`.
    with strategy.scope():
        model._symbolic_build(data_batch=next(iter(data)))
    step = tf.function(lambda batch: strategy.run(model.train_step, (batch,)), autograph=False)
    for batch in strategy.experimental_distribute_dataset(data):
        step(batch)
    model.optimizer.finalize_variable_values(model.trainable_variables)


def step_by_hand(strategy, name):
    with strategy.scope():
        (optimizer, shares), variable = scenarios.STEPS[name](), table()
        optimizer.build([variable])

    def share(context):
        ids, values = shares[context.replica_id_in_sync_group]
        return tf.constant(ids), tf.constant(values, tf.float32)[:, None]

    def step(share):
        optimizer.apply([tf.IndexedSlices(share[1], share[0])])

    tf.function(strategy.run)(step, (strategy.experimental_distribute_values_from_function(share),))
    return replicas(strategy, [variable, *optimizer.variables])


def train(setup, rank, ports, folder):
    strategy, results = strategy_for(setup, rank, ports), {}
    for name in list(scenarios.SCENARIOS)[: 4 if setup == "two workers" else None]:
        with strategy.scope():
            model = scenarios.compiled_model(name)
        distributed_fit(strategy, scenarios.prepared(name, model), HALVES[0])
        scenarios.at_halfway(model)
        model.save(folder / f"{rank}.keras")
        with strategy.scope():
            model = keras.saving.load_model(folder / f"{rank}.keras")
        distributed_fit(strategy, scenarios.prepared(name, model), HALVES[1])
        assert lines(model.optimizer)[0][1:3] == (scenarios.expected_update(name), "native")
        results[name] = replicas(strategy, scenarios.everything(model))
    results.update({name: step_by_hand(strategy, name) for name in scenarios.STEPS})
    if setup == "mirrored":
        central = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"], "CPU:0")
        results["two replicas"] += step_by_hand(central, "two replicas")
    return results


scenarios.run_setup(train)
