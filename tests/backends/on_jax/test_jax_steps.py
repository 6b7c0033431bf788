"""A `train_step` of one's own holds bare arrays, and may do anything with an attached table."""

import functools

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest

import hlo
import keras_sparse_opt as kso
from helpers import array, assert_close, assert_same_weights, bag_data, bag_model, fit, lines
from keras_sparse_opt.cpu.launch import Launch
from keras_sparse_opt_jax import ordering
from on_jax.allocations import USUAL_EMITTERS
from twins import X, Y, attached, is_pending, steps, twins


def logs_the_norm(step, model, state, data):
    logs, new = step(state, data)
    return {**logs, "norm": jnp.linalg.norm(new[0][0])}, new


def replaces_the_table(step, model, state, data):
    logs, (weights, *others) = step(state, data)
    return logs, ([jnp.full(weights[0].shape, 0.5), *weights[1:]], *others)


def consults_a_teacher(step, model, state, data):
    teacher = [jnp.full(weight.shape, 0.5) for weight in state[0]]
    return step(state, (data[0], model.stateless_call(teacher, [], data[0])[0] + data[1]))


def plain(step, model, state, data):
    return step(state, data)


@pytest.mark.parametrize("change", [logs_the_norm, replaces_the_table, consults_a_teacher, plain])
def test_a_train_step_that_uses_the_arrays(change):
    class Model(keras.Sequential):
        def train_step(self, state, data):
            return change(super().train_step, self, state, data)

    ours, theirs = twins(model=lambda: Model([keras.Input((3,)), *bag_model().layers]))
    assert_same_weights(fit(ours, X, Y), fit(theirs, X, Y))
    for name, values in theirs.history.history.items():
        assert_close(np.array(ours.history.history[name]), values)
    assert lines(ours.optimizer)[0].update == ("rows" if change is plain else "dense")


def test_a_step_with_the_wrong_arguments_or_results():
    model = attached()
    model.optimizer.build(model.trainable_variables)
    groups = model.trainable_variables, model.optimizer.variables
    weights, state = ([variable.value for variable in group] for group in groups)
    step = jax.jit(model.optimizer.training_step(lambda weights, state: weights))
    with pytest.raises(ValueError, match="Expected the values of"):
        step(state, weights)
    with pytest.raises(ValueError, match="returns the new weights and optimizer state"):
        step(weights, state)
    with pytest.raises(ValueError, match="Expected the values of"):
        model.optimizer.stateless_catch_up(weights, state)


def test_an_id_outside_the_table_gives_nan_as_in_keras(force):
    force("fused")
    ours, theirs = twins(functools.partial(keras.optimizers.SGD, momentum=0.9))
    for model in (ours, theirs):
        model.train_on_batch(X[:2], Y[:2])
        assert np.isnan(array(model.layers[0](np.array([20, 1])))).any(1).tolist() == [True, False]
        assert np.isnan(model.train_on_batch(np.array([[1, 2, 20], [1, 2, 3]], "int32"), Y[:2]))
    assert isinstance(ours.optimizer, kso.SGD)


@pytest.mark.filterwarnings("ignore::keras_sparse_opt.DenseGradientWarning")
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: kso.LossScaleOptimizer(kso.Adam(0.1, gradient_accumulation_steps=2)),
        lambda: kso.AdamW(0.1, lazy=False, use_ema=True, ema_overwrite_frequency=2),
    ],
)
def test_an_accelerators_branches_give_the_same_numbers(optimizer, force, monkeypatch):
    def trained():
        (model := bag_model()).compile(optimizer(), "mse")
        kso.attach(model)
        return fit(model, X, Y)

    force("native")
    expected = trained()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert_same_weights(trained(), expected)


def test_a_loops_arrays_cannot_be_used_while_their_steps_are_pending():
    model = attached()
    (optimizer := model.optimizer).build(model.trainable_variables)

    @jax.jit
    @optimizer.training_step
    def step(weights, state):
        gradients = jax.grad(lambda w: model.stateless_call(w, [], X[:2])[0].sum())(weights)
        return optimizer.stateless_apply(state, gradients, weights)

    first = [[v.value for v in group] for group in (model.trainable_variables, optimizer.variables)]
    second = step(*first)
    third = step(*second)
    for use in (np.asarray, model.weights[0].assign, lambda table: table[0]):
        with pytest.raises(ValueError, match="stateless_catch_up"):
            use(third[0][0])
    with pytest.raises(ValueError, match="as one step returned them"):
        step(third[0], first[1])
    assert np.isnan(optimizer.stateless_catch_up(second[1], third[0])[0][0]).all()
    assert np.isfinite(optimizer.stateless_catch_up(third[1], third[0])[0][0]).all()


@pytest.mark.parametrize("path", ["fused", "native"], indirect=True)
def test_predicting_between_steps_allocates_no_table(path, monkeypatch):
    def jit(function, **options):
        def call(*arguments):
            programs.append(jitted.lower(*arguments).compile(USUAL_EMITTERS).as_text())
            return jitted(*arguments)

        jitted = jax.jit(function, **options)
        return call

    programs, model = [], attached(model=lambda: bag_model(1_000_003, 2))
    steps([model], 1)
    monkeypatch.setattr("keras.src.backend.jax.trainer.jit", jit)
    model.predict_on_batch(X[:2])
    assert hlo.large_results(programs[0], 1_000_003) == [] and is_pending(model)


@pytest.mark.cpu
@pytest.mark.parametrize(("batch", "expected"), [(8, 1), (2**12, 2)])
def test_a_small_look_up_is_caught_up_without_a_callback(batch, expected, monkeypatch):
    calls, real = [], Launch.on_arrays
    monkeypatch.setattr(Launch, "on_arrays", lambda *given: calls.append(1) or real(*given))
    model = attached(model=lambda: bag_model(2**14, 16))
    model.train_on_batch(*bag_data(batch, 2**14))
    assert len(calls) == expected


def test_an_update_waits_for_no_look_up_that_its_gradient_comes_from(monkeypatch):
    waits, real = [], ordering.after
    monkeypatch.setattr(ordering, "after", lambda v, rows: waits.extend(rows) or real(v, rows))
    ids = keras.Input((3,), dtype="int32")
    stacked = keras.ops.stack([keras.layers.Embedding(20, 4)(ids[:, i]) for i in range(3)], 1)
    model = keras.Model(ids, keras.ops.sum(stacked * stacked, (1, 2)))
    model.compile(kso.Adagrad(), "mse")
    model.train_on_batch(*bag_data(2))
    assert lines(model.optimizer)[0].update == "rows"
    assert not waits
