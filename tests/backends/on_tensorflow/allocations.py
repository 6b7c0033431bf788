import math

import networkx as nx
import tensorflow as tf
from tensorflow.python.eager import context

import hlo


def makes_a_table(model, x, y, size=None):
    size, data = size or model.weights[0].shape[0], tf.nest.map_structure(tf.constant, (x, y))
    model._symbolic_build(data_batch=data)
    model.make_train_function()  # which builds an attached model's optimizer
    step = tf.function(model.train_step, jit_compile=model.jit_compile, autograph=False)
    if model.run_eagerly:
        step = model.train_step
    if model.jit_compile:
        text = step.experimental_get_compiler_ir(data)(stage="optimized_hlo")
        return bool(hlo.large_results(text, size))
    context.enable_run_metadata()
    try:
        step(data)
        functions = context.export_run_metadata().function_graphs
        step(data)
        peak = peak_bytes(lambda: [step(data) for _ in range(2)])
    finally:
        context.disable_run_metadata()
    graphs = [graph for function in functions for graph in function.partition_graphs]
    return peak >= size or any(race for graph in graphs for race in races(graph, size))


def races(definition, size):
    """The pairs of ops in an optimised graph that copy a variable if they run in the wrong order.

    A gather or a scatter copies one that a read still holds, and so does a read just after it.
    """
    nodes, order, data = {node.name: node for node in definition.node}, nx.DiGraph(), nx.DiGraph()
    data.add_nodes_from(nodes)
    for node in definition.node:
        for name in node.input:
            for graph in (order, data)[: 1 if name[0] == "^" else 2]:
                graph.add_edge(name.lstrip("^").partition(":")[0], node.name)

    def users(name):
        for user in data[name]:
            yield user
            if nodes[user].op in ("Identity", "Reshape"):
                yield from users(user)

    for name, node in nodes.items():
        shapes = node.attr["_handle_shapes"].list.shape if node.op == "_Arg" else []
        if not any(math.prod(axis.size for axis in shape.dim) >= size for shape in shapes):
            continue
        reads = [user for user in data[name] if nodes[user].op == "ReadVariableOp"]
        for sparse in (user for user in data[name] if nodes[user].op.startswith("Resource")):
            before, after = nx.ancestors(order, sparse), nx.descendants(order, sparse)
            for read in set(reads) - after:
                yield from ((late, sparse) for late in {read, *users(read)} - before)


def peak_bytes(function):
    tf.config.experimental.reset_memory_stats("CPU:0")
    # Not "current", which falls if an earlier model is freed just now.
    start = tf.config.experimental.get_memory_info("CPU:0")["peak"]
    function()
    return tf.config.experimental.get_memory_info("CPU:0")["peak"] - start
