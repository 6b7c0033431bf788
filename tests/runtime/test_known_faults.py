"""Faults that sparse optimizers are known for. Each expected value is worked out by hand."""

from unittest import mock

import keras
import numpy as np
import pytest
from keras import ops

import keras_sparse_opt as kso
from helpers import (
    BACKEND,
    KERAS_VERSION,
    Probe,
    array,
    assert_close,
    assert_same,
    assert_same_weights,
    bag_data,
    bag_model,
    compiled,
    fit,
    lines,
    rows,
    snapshot,
    stepper,
    table,
    total,
)
from keras_sparse_opt.cpu import engine

pytestmark = pytest.mark.shared_out


def adagrad(**options):
    return kso.Adagrad(0.1, initial_accumulator_value=0.0, **options)


def test_a_repeated_id_takes_one_step(path):
    probe = Probe(adagrad())
    assert_close(probe.step([1, 1], [3, 4]), [1, 0.9, 1, 1, 1])
    assert_close(probe.state("accumulator"), [0, 49, 0, 0, 0])
    assert lines(probe.optimizer)[0][1:3] == ("rows", path)


def test_one_layer_called_twice(path):
    layer, ids = keras.layers.Embedding(5, 1, "ones"), keras.Input((), dtype="int32")
    model = keras.Model(ids, 3 * layer(ids) + 4 * layer(ids + 0))
    model.compile(adagrad(), total)
    fit(model, np.array([1]), np.zeros(1))
    assert_close(layer.embeddings, [1, 0.9, 1, 1, 1])
    assert_close(model.optimizer.state_of(layer.embeddings)["accumulator"], [0, 49, 0, 0, 0])
    assert lines(model.optimizer)[0].update == "rows"


def test_a_table_also_used_whole():
    class Tied(keras.layers.Embedding):
        def call(self, ids):
            return super().call(ids) + ops.sum(self.embeddings)

    model = keras.Sequential([keras.Input((), dtype="int32"), Tied(3, 1)])
    model.set_weights([np.array([[1.0], [2.0], [3.0]])])
    model.compile(kso.SGD(0.1), total)
    fit(model, np.array([0]), np.zeros(1))
    assert_close(model.weights[0], [0.8, 1.9, 2.9])
    assert "tied output layer" in lines(model.optimizer)[0].reason


def test_a_regularizer_reaches_idle_rows():
    probe = Probe(kso.SGD(0.1), layer={"embeddings_regularizer": keras.regularizers.L2(0.05)})
    assert_close(probe.step([1], [1]), [0.99, 0.89, 0.99, 0.99, 0.99])


@pytest.mark.parametrize(("lazy", "expected"), [(True, -2.5), (False, -2.75)])
def test_an_idle_step(lazy, expected, path):
    probe = Probe(kso.KerasMomentum(1.0, 0.5, lazy=lazy), initial=0.0)
    for ids in ([1], [0], [1]):
        weights = probe.step(ids, [1])
    assert_close(weights[1], expected)


@pytest.mark.parametrize("path", ["auto", "portable", "native", "fused"], indirect=True)
def test_a_row_looked_up_with_a_zero_gradient_steps(path):
    probe = Probe(kso.KerasMomentum(1.0, 0.5), initial=0.0)
    probe.step([1, 1], [1, 0])
    assert_close(probe.step([1, 1], [2, -2])[1], -1.5)


def test_with_capture_off_that_row_idles(force):
    force("dense")
    probe = Probe(kso.KerasMomentum(1.0, 0.5), initial=0.0)
    probe.step([1, 1], [1, 0])
    assert_close(probe.step([1, 1], [2, -2])[1], -1.0)
    assert lines(probe.optimizer)[0].update == "dense"


@pytest.mark.parametrize("options", [{}, {"global_clipnorm": 1.0}], ids=str)
@pytest.mark.parametrize("path", ["auto", "portable", "native", "fused"], indirect=True)
def test_nothing_to_do(options, path):
    variable, optimizer = table(), adagrad(epsilon=0.0, **options)
    step = stepper(optimizer, [variable])
    step([rows([], [])])
    step([rows([1, 2], [0, 0])])
    optimizer.apply([kso.RowGradient([], [])])
    assert_close(variable, 1.0, 0)
    assert array(optimizer.iterations) == 3


def test_an_id_past_the_end_raises_when_eager(path):
    variables, optimizer = [table(name="first"), table()], adagrad()
    optimizer.build(variables)
    before = snapshot(*variables, *optimizer.variables)
    with pytest.raises(ValueError, match=r"5 rows.*index 5"):
        optimizer.apply([rows([1], [1]), kso.RowGradient([1, 5], [[1.0], [1.0]])])
    assert_same(before, [*variables, *optimizer.variables])


@pytest.mark.parametrize("xla", [False, True] if BACKEND == "tensorflow" else [False])
@pytest.mark.parametrize("path", ["auto", "portable", "native", "fused"], indirect=True)
@pytest.mark.parametrize("clipnorm", [None, 1.0])
def test_an_id_outside_is_dropped_when_compiled(xla, path, clipnorm, monkeypatch):
    if BACKEND == "torch":  # as on a GPU
        monkeypatch.setattr(
            "keras_sparse_opt_torch.TorchStorage.host_value", lambda self, tensor: None
        )
    variable = table()
    variable.constraint = keras.constraints.NonNeg()
    step = stepper(kso.SGD(0.1, weight_decay=1.0, clipnorm=clipnorm), [variable], xla)
    step([rows([5, 1, -1, 2**31 - 1], [9, 1, 9, np.nan])])
    step([rows([5, -5, 6, 5], [9, 9, 9, 9])])
    assert_close(variable, [1, 0.8, 1, 1, 1])


def test_a_negative_id_in_a_lookup_wraps(path):
    probe = Probe(adagrad())
    assert_close(probe.step([-1, 4], [3, 4]), [1, 1, 1, 1, 0.9])
    assert_close(probe.state("accumulator")[4], 49)


@pytest.mark.cpu
def test_the_number_of_ids_causes_no_second_compilation(path, monkeypatch):
    """JAX traces each shape anew, but nothing of ours is compiled again."""
    traced = mock.Mock(wraps=engine.trace)
    monkeypatch.setattr(engine, "trace", traced)
    variable, optimizer = table(), adagrad()
    optimizer.build([variable])
    apply = mock.Mock(wraps=optimizer.apply)

    def step(ids, values):
        apply([kso.RowGradient(ids, values)])

    if BACKEND == "tensorflow":
        import tensorflow as tf

        specs = [tf.TensorSpec([None], "int32"), tf.TensorSpec([None, 1])]
        step = tf.function(step, input_signature=specs, autograph=False)
    else:
        step = compiled(step, [variable, *optimizer.variables])
    for ids, values in (([1, 1], [2, 2]), ([0, 1], [3, 3]), ([2, 3, 3], [1, 1, 1])):
        step(*rows(ids, values))
    assert_close(variable, [0.9, 0.84, 0.9, 0.9, 1])
    assert apply.call_count == {"tensorflow": 1, "jax": 2, "torch": 3}[BACKEND]
    assert traced.call_count == (path == "fused")


@pytest.mark.parametrize(
    "options",
    [{"run_eagerly": True}, {"steps_per_execution": 4}]
    + [{"jit_compile": BACKEND != "jax"}] * (BACKEND != "torch"),
    ids=str,
)
def test_compilers_agree(options, force):
    force("fused")
    if BACKEND == "torch" and "steps_per_execution" in options and KERAS_VERSION < (3, 16):
        pytest.skip("this Keras takes one step at a time on torch")
    model, reference = bag_model(), bag_model()
    model.compile(kso.LazyAdam(0.1), "mse", **options)
    reference.compile(kso.LazyAdam(0.1), "mse")
    assert_same_weights(fit(model, *bag_data()), fit(reference, *bag_data()))
    is_eager_jax = BACKEND == "jax" and "steps_per_execution" not in options
    assert lines(model.optimizer)[0].update == ("dense" if is_eager_jax else "rows")


def test_idle_rows_stay_bit_for_bit(path):
    model = bag_model()
    model.compile(kso.AdamW(0.1, lazy=True), "mse")
    fit(model, np.array([[18, 19, 0]]), np.ones((1, 1)))
    variables = [model.weights[0], *model.optimizer.state_of(model.weights[0]).values()]
    before = snapshot(*variables)
    fit(model, *bag_data())
    for old, new in zip(before, snapshot(*variables), strict=True):
        assert (old[18:] == new[18:]).all()
        assert (old[0] != new[0]).all()


@pytest.mark.parametrize(("lazy", "expected"), [(True, [0.9, 0.9]), (False, [0.8330, 0.7812])])
def test_adams_idle_row(lazy, expected):
    probe = Probe(kso.Adam(0.1, lazy=lazy))
    probe.step([1], [1])
    assert_close(np.array([probe.step([0], [1])[1] for _ in range(2)]), expected, 1e-4)


def test_ftrl_leaves_unseen_rows():
    weights = Probe(kso.Ftrl(0.1)).step([1], [1])
    assert weights[1] != 1
    assert_close(np.delete(weights, 1), 1.0, 0)


def test_a_step_without_a_gradient_is_no_missed_decay():
    def run(library, **options):
        variable, other = table(), table(name="other")
        optimizer = library.RMSprop(0.1, rho=0.5, **options)
        optimizer.build([variable, other])
        for used in (variable, other, other, variable):
            optimizer.apply([ops.ones((5, 1))], [used])
        return array(variable)

    assert_close(run(kso, lazy=False), run(keras.optimizers))
