"""The ops that a GPU gets outside XLA, run on the CPU and looked up in the GPU's kernels."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import config, kernels

import keras_sparse_opt as kso
from helpers import assert_same_weights, bag_data, bag_model, fit, line_of_table, rows, table
from keras_sparse_opt_tensorflow import rows as tf_rows
from on_tensorflow.allocations import makes_a_table

pytestmark = pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="it has no GPU kernels")

ROWS = 1_000_003
X, Y = bag_data(8)
OPTIMIZERS = {
    "counters": lambda: kso.RMSprop(0.1, lazy=False, table_l2=0.1),
    "stamps": lambda: kso.AdamW(0.1, lazy=False),
}


@pytest.fixture
def as_on_a_gpu(monkeypatch, force):
    force("native")
    return lambda: monkeypatch.setattr(tf_rows, "device_type", lambda variable: "GPU")


def model_of(optimizer):
    model = bag_model(ROWS)
    model.compile(optimizer, "mse", jit_compile=False)
    kso.attach(model)
    return model


def ops_on_variables(model):
    step = tf.function(model.train_step).get_concrete_function((tf.constant(X), tf.constant(Y)))
    return [op for op in step.graph.get_operations() if "dtype" in op.node_def.attr and op.inputs]


def scatters(model):
    """An empty one only takes hold of the buffer."""
    found = [op for op in ops_on_variables(model) if op.type == "ResourceScatterUpdate"]
    return {op.get_attr("dtype").name for op in found if op.inputs[1].shape != [0]}


def runs_on_a_gpu(op):
    return any(
        kernel.device_type in ("GPU", "DEFAULT")
        and all(
            op.node_def.attr[each.name].type in each.allowed_values.list.type
            for each in kernel.constraint
        )
        for kernel in kernels.get_registered_kernels_for_op(op.type).kernel
    )


@pytest.mark.parametrize("case", OPTIMIZERS)
def test_no_variable_goes_through_the_host(case, as_on_a_gpu):
    plain = fit(model_of(OPTIMIZERS[case]()), X, Y)
    assert scatters(plain) == {"float32", "int64"}
    as_on_a_gpu()
    model = fit(model_of(OPTIMIZERS[case]()), X, Y)
    assert_same_weights(model, plain, 1e-6)
    assert not scatters(model) and line_of_table(model)[1:3] == ("rows", "native")
    assert [op.type for op in ops_on_variables(model) if not runs_on_a_gpu(op)] == []
    assert not makes_a_table(model, X, Y, 8 * ROWS)


@pytest.mark.parametrize("compiled", [lambda function: function, tf.function])
def test_a_value_that_was_read_earlier_stays_as_it_was(compiled, as_on_a_gpu):
    as_on_a_gpu()
    (optimizer := kso.SGD(0.5)).build([variable := table()])

    def step():
        before = tf.convert_to_tensor(variable.value)
        optimizer.apply([rows([1], [1])])
        return before - tf.convert_to_tensor(variable.value)

    for _ in range(2):
        np.testing.assert_array_equal(compiled(step)()[:, 0], [0, 0.5, 0, 0, 0])


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_with_no_other_op_it_warns(is_deterministic, as_on_a_gpu, monkeypatch):
    as_on_a_gpu()
    monkeypatch.setattr(tf_rows, "has_kernel", lambda *arguments: False)
    monkeypatch.setattr(config, "is_op_determinism_enabled", lambda: is_deterministic)
    optimizer = kso.LazyAdam() if is_deterministic else keras.optimizers.RMSprop()
    with pytest.warns(kso.DenseGradientWarning, match="to the host and back"):
        fit(model_of(optimizer), X, Y)


def test_a_table_of_more_than_2_to_the_31_elements_gets_64_bit_ids():
    ids = tf.constant([1])
    for shape, dtype in (((2**25, 64), tf.int64), ((2**25 - 1, 64), tf.int32)):
        assert tf_rows.wide(ids, tf.TensorSpec(shape)).dtype == dtype


def test_every_op_on_rows_takes_those_ids(force, monkeypatch):
    force("native")
    monkeypatch.setattr(tf_rows, "size_of", lambda variable: 2**31)
    for optimizer in (kso.KerasMomentum(), kso.LazyAdam()):
        optimizer.build([table()])
        step = tf.function(optimizer.apply).get_concrete_function([rows([1], [1])])
        found = [op for op in step.graph.get_operations() if "Tindices" in op.node_def.attr]
        assert {op.get_attr("Tindices") for op in found if "Resource" in op.type} == {tf.int64}
