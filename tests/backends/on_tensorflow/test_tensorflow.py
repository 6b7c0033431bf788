"""`IndexedSlices`, the choice of resource ops, and TensorFlow's own inputs and loops."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_sparse_opt as kso
from helpers import (
    assert_close,
    assert_same_weights,
    bag_data,
    bag_model,
    densely,
    finish,
    fit,
    lines,
    rows,
    start_python,
    table,
)
from keras_sparse_opt_tensorflow import internals


def test_indexed_slices_for_a_bare_variable(path):
    variable, optimizer = tf.Variable(tf.ones((5, 1))), kso.Adagrad(0.1, 0.0)
    slices = tf.IndexedSlices(tf.constant([[3.0], [4.0]]), tf.constant([1, 1]))
    optimizer.apply_gradients([(slices, variable)])
    assert_close(variable.numpy(), [1, 0.9, 1, 1, 1])
    assert lines(optimizer)[0][1:3] == ("rows", path)


def ops_of(optimizer, gradient=None, xla=False, **variable):
    optimizer.build([table(**variable)])
    step = tf.function(lambda: optimizer.apply([gradient or rows([1], [1])]), jit_compile=xla)
    graph = step.get_concrete_function().graph.as_graph_def()
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return {node.op for node in nodes if "Apply" in node.op or "Scatter" in node.op}


@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}, {"xla": True}], ids=str)
def test_the_native_path_writes_in_place(options, force):
    force("native")
    assert ops_of(kso.KerasMomentum(), **options) == {"ResourceScatterUpdate"}


def test_an_ops_kernels_are_known_by_device():
    assert internals.has_kernel("ResourceSparseApplyMomentum", "CPU", tf.float32)
    assert not internals.has_kernel("ResourceSparseApplyMomentum", "GPU", tf.float32)


def test_xla_is_recognised(monkeypatch):
    def seen(xla):
        return bool(tf.function(lambda: internals.is_in_xla(), jit_compile=xla)())

    assert (internals.is_in_xla(), seen(False), seen(True)) == (False, False, True)
    monkeypatch.delattr(tf.__internal__, "get_enclosing_xla_context")
    assert seen(False)


@pytest.mark.parametrize("in_graph", [False, True])
def test_the_kernel_writes_to_the_variable_alone(in_graph, force):
    force("fused")
    shared = tf.ones((5, 1))
    variable, twin, optimizer = tf.Variable(shared), tf.Variable(shared), kso.SGD(0.5)

    def two_steps():
        reads = [variable.read_value()]
        for _ in range(2):
            optimizer.apply([rows([1], [1])], [variable])
            reads.append(variable.read_value())
        return reads

    reads = (tf.function(two_steps) if in_graph else two_steps)()
    assert [float(read[1, 0]) for read in (*reads, shared, twin)] == [1, 0.5, 0, 1, 1]
    assert lines(optimizer)[0].path == "fused"


@pytest.mark.parametrize("kind", ["ragged", "sparse"])
def test_ragged_and_sparse_ids(kind, path):
    ids = tf.ragged.constant([[1, 2, 2], [3], [4, 1], [0]] * 2)
    data = tf.data.Dataset.from_tensors(
        (ids if kind == "ragged" else ids.to_sparse(), tf.ones((8, 1)))
    )

    class Bags(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = keras.layers.Embedding(9, 4, keras.initializers.RandomUniform(seed=1))

        def call(self, ids):
            return tf.reduce_sum(self.table(ids), axis=[1, 2])[:, None]

    model, stock = Bags(), Bags()
    model.compile(kso.Adagrad(0.1), "mse")
    stock.compile(densely(keras.optimizers.Adagrad(0.1)), "mse")
    assert_same_weights(
        fit(model, data.repeat(3), None, None), fit(stock, data.repeat(3), None, None)
    )
    assert lines(model.optimizer)[0][1:3] == ("rows", path)


@pytest.mark.parametrize("style", ["eager loop", "graph loop", "train_step"])
def test_custom_training(style, force):
    force("fused")

    class Custom(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = keras.losses.MeanSquaredError()(data[1], self(data[0], training=True))
            optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    model, reference = Custom([keras.Input((3,), dtype="int32"), *bag_model().layers]), bag_model()
    optimizer = kso.LazyAdam(0.1)
    if style == "train_step":
        model.compile(optimizer)
        fit(model, *bag_data())
    else:
        step = tf.function(model.train_step) if style == "graph loop" else model.train_step
        for batch in tf.data.Dataset.from_tensor_slices(bag_data()).batch(4):
            step(batch)
    reference.compile(kso.LazyAdam(0.1), "mse")
    assert_same_weights(model, fit(reference, *bag_data()))
    assert lines(optimizer)[0][1:3] == ("rows", "fused")


def test_tensorflows_own_checkpoints(tmp_path):
    def trained(steps):
        model = bag_model()
        model.compile(kso.AddSign(), "mse")
        return fit(model, *bag_data(4 * steps)).optimizer

    saved, loaded = trained(3), trained(1)
    file = tf.train.Checkpoint(optimizer=saved).save(tmp_path / "checkpoint")
    tf.train.Checkpoint(optimizer=loaded).restore(file).assert_consumed()
    for ours, theirs in zip(loaded.variables, saved.variables, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())


class Trainer(tf.Module):
    def __init__(self):
        self.table, self.optimizer = tf.Variable(tf.ones((50_000, 4))), kso.Adagrad(0.1, 0.0)
        self.optimizer.build([self.table])

    @tf.function(input_signature=[tf.TensorSpec([None], "int32")], autograph=False)
    def train(self, ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(self.table, ids))
        self.optimizer.apply(tape.gradient(loss, [self.table]))
        return self.table[:3, 0]


@pytest.mark.heavy
def test_a_saved_model_trains_in_a_new_process(tmp_path):
    trainer = Trainer()
    trainer.train([1])
    assert lines(trainer.optimizer)[0].path == "fused"
    concrete = trainer.train.get_concrete_function()
    with pytest.raises(ValueError, match=r"Save the `tf\.function` itself"):
        tf.saved_model.save(trainer, tmp_path / "refused", signatures=concrete)
    tf.saved_model.save(trainer, tmp_path / "model", signatures=trainer.train)
    script = (
        "import sys, tensorflow as tf; m = tf.saved_model.load(sys.argv[1]); print(m.train([2]))"
    )
    assert "[1.  0.9 0.9]" in finish(start_python("-c", script, tmp_path / "model"))
