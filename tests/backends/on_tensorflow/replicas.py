"""Trains under `tf.distribute` on two replicas."""

import functools
import json
import os

import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import keras_sparse_opt as kso
import scenarios
from helpers import assert_same_weights, fit, lines, table
from scenarios import BATCH, HALVES, X, Y
from twins import compiled, stock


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

    def share(replica):
        ids, values = shares[replica.replica_id_in_sync_group]
        return tf.constant(ids), tf.constant(values, tf.float32)[:, None]

    def step(share):
        optimizer.apply([tf.IndexedSlices(share[1], share[0])])

    tf.function(strategy.run)(step, (strategy.experimental_distribute_values_from_function(share),))
    return replicas(strategy, [variable, *optimizer.variables])


def check_that_lookups_precede_writes(strategy):
    """In the graph that runs, where only luck would show a missing edge in the results."""
    with strategy.scope():
        model = compiled()
    kso.attach(model)
    context.enable_graph_collection()
    distributed_fit(strategy, model, HALVES[0])
    graphs = [
        each.post_optimization_graph for each in context.export_run_metadata().function_graphs
    ]
    context.disable_graph_collection()
    nodes = {node.name: node for node in max(graphs, key=lambda graph: len(graph.node)).node}

    @functools.cache
    def before(name):
        inputs = [each.lstrip("^").partition(":")[0] for each in nodes[name].input]
        return frozenset(inputs).union(*map(before, inputs))

    pairs = [
        (read.name, write.name)
        for read in nodes.values()
        for write in nodes.values()
        if read.op == "ResourceGather" and "items/" in read.name
        if write.op == "AssignVariableOp" and write.input[0] == read.input[0]
    ]
    assert len(pairs) == 6
    assert [(read, write) for read, write in pairs if read not in before(write)] == []
    assert_same_weights(model, fit(stock(), X[HALVES[0]], Y[HALVES[0]], BATCH))


def check_checkpoints_and_keys(strategy, folder):
    functions = {}

    def step(model, *batch):
        if id(model) not in functions:
            with strategy.scope():
                model._symbolic_build(data_batch=batch)
            functions[id(model)] = tf.function(lambda own: strategy.run(model.train_step, (own,)))
        data = tf.data.Dataset.from_tensor_slices(batch).batch(BATCH)
        functions[id(model)](next(iter(strategy.experimental_distribute_dataset(data))))

    with strategy.scope():
        model, *batch = scenarios.on_keys()
    with pytest.raises(NotImplementedError, match="several replicas"):
        step(model, *map(tf.constant, batch))
    scenarios.check_checkpoints(folder, step, strategy.scope)


def train(setup, rank, ports, folder):
    strategy, results = strategy_for(setup, rank, ports), {}
    for name in list(scenarios.SCENARIOS)[: 3 if setup == "two workers" else None]:
        with strategy.scope():
            model = scenarios.compiled_model(name)
        distributed_fit(strategy, scenarios.prepared(name, model), HALVES[0])
        scenarios.at_halfway(model)
        model.save(folder / f"{rank}.keras")
        with strategy.scope():
            model = scenarios.resumed(name, folder / f"{rank}.keras")
        distributed_fit(strategy, scenarios.prepared(name, model), HALVES[1])
        assert lines(model.optimizer)[0][1:3] == (scenarios.expected_update(name), "native")
        results[name] = replicas(strategy, scenarios.everything(model))
    results.update({name: step_by_hand(strategy, name) for name in scenarios.STEPS})
    check_checkpoints_and_keys(strategy, folder)
    if setup == "mirrored":
        central = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"], "CPU:0")
        results["two replicas"] += step_by_hand(central, "two replicas")
        check_that_lookups_precede_writes(central)
    return results


scenarios.run_setup(train)
