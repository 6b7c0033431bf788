"""Capture from traced gradients, custom loops, and lowering for a GPU."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from keras import layers, ops

import hlo
import keras_sparse_opt as kso
from helpers import assert_close, assert_same_weights, bag_data, bag_model, fit, lines, table
from keras_sparse_opt.core import pooled
from keras_sparse_opt.cpu.launch import Launch
from keras_sparse_opt_jax import capture, engines
from on_jax.allocations import USUAL_EMITTERS, train_state

IDS = jnp.array([[1, 3], [3, -1]])
OUTSIDE = jnp.array([1, 9, -9])


def take(t, ids=IDS, **options):
    return (jnp.take(t, ids, axis=0, **options) ** 2).sum()


def of(loss):
    return lambda a, b: jax.grad(loss, (0, 1))(a, b)


def with_effect(a, b):
    jax.debug.callback(lambda: None)
    return of(lambda a, b: take(a) + take(b))(a, b)


def both(function):
    return lambda a, b: tuple(function(g, t) for g, t in zip(LOOKUPS(a, b), (a, b), strict=True))


LOOKUPS = of(lambda a, b: take(a) + 2 * take(b, IDS[0]))

# Each gives the gradients of two tables.
ROWS = {
    "take": LOOKUPS,
    "indexing": of(lambda a, b: (a[IDS] * b[IDS[::-1]]).sum()),
    "twice": of(lambda a, b: take(a) + take(a, IDS[0]) * take(b)),
    "two tables in one jit": of(jax.jit(lambda a, b: take(b, IDS[0]) * 3 + take(a))),
    "the gradient in a jit": jax.jit(LOOKUPS),
    "remat": of(jax.checkpoint(lambda a, b: take(a) * take(b, IDS[0]))),
    "clip mode": of(lambda a, b: take(a, OUTSIDE, mode="clip") + take(b, OUTSIDE, mode="wrap")),
    "fill mode": of(
        lambda a, b: take(a, OUTSIDE, fill_value=1.0) + take(b, IDS.astype("uint8") % 5)
    ),
    "scaled": both(lambda g, t: 0.5 * g / t.sum() + g * jnp.full(g.shape, 3.0)),
    "cast": both(lambda g, t: g.astype("bfloat16").astype("float32")),
    "vmap over ids": of(lambda a, b: jax.vmap(lambda i: take(a, i) + take(b, i))(IDS).sum()),
    "unused": of(lambda a, b: take(a)),
}
DENSE = {
    "also whole": of(lambda a, b: take(a) + a.sum() + take(b) + (b**2).sum()),
    "a base that isn't zero": both(lambda g, t: jnp.ones_like(t).at[IDS[0]].add(t[:2])),
    "a base from outside": both(lambda g, t: t.at[IDS[0]].add(t[:2])),
    "set": both(lambda g, t: jnp.zeros_like(t).at[IDS[0]].set(t[:2])),
    "a constant added": both(lambda g, t: g + 1),
    "scaled by element": both(lambda g, t: g * t),
    "a denominator": both(lambda g, t: 2 / g),
    "reversed": both(lambda g, t: g[::-1]),
    "through integers": both(lambda g, t: g.astype("int32").astype("float32")),
    "an effect": jax.jit(with_effect),
    "scan": of(
        lambda a, b: jax.lax.scan(lambda c, i: (c + take(a, i) + take(b, i), None), 0.0, IDS)[0]
    ),
}
PARTS = {
    "axis 1": of(lambda a, b: (jnp.take(a, IDS, axis=1) * jnp.take(b, IDS, axis=1)).sum()),
    "part of a row": of(lambda a, b: (a[IDS, :2] * b[IDS, :2]).sum()),
    "elements": of(lambda a, b: (a[IDS, IDS] * b[IDS, IDS]).sum()),
}


def captured(gradients, shape):
    """Whether each gradient was matched. One that was must equal JAX's own."""
    matched = []

    @jax.jit
    def rebuilt(a, b):
        pairs = []
        for gradient in gradients(a, b):
            terms = capture.find_rows(gradient, "float32")
            matched.append(terms is not None)
            dense = gradient if terms is None else jnp.zeros(shape)
            for rows in map(pooled.unpooled, terms or ()):
                dense = dense.at[rows.ids].add(
                    rows.values, mode="drop", wrap_negative_indices=False
                )
            pairs.append((dense, gradient))
        return pairs

    for dense, gradient in rebuilt(*np.random.default_rng(0).uniform(1, 2, (2, *shape))):
        np.testing.assert_allclose(dense, gradient, rtol=0.01)  # one case rounds to bfloat16
    return matched


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("shape", [(5,), (5, 5), (5, 5, 5)], ids=len)
def test_rows_are_found(name, shape):
    assert captured(ROWS[name], shape) == [True, True]


@pytest.mark.parametrize("name", [*DENSE, *PARTS])
@pytest.mark.parametrize("shape", [(5, 5), (5, 5, 5)], ids=len)
def test_anything_else_is_left_dense(name, shape):
    assert captured({**DENSE, **PARTS}[name], shape) == [False, False]


def test_without_the_private_api_the_gradient_is_dense(monkeypatch):
    class Bare:
        effects = ()

    monkeypatch.setattr(capture, "equation_of", lambda value: Bare())
    assert captured(LOOKUPS, (5, 5)) == [False, False]


@pytest.mark.parametrize(("part", "value"), [("equation_of", lambda value: None), ("CALLS", ())])
def test_a_changed_private_api_is_named(part, value, monkeypatch):
    monkeypatch.setattr(capture, part, value)
    model = bag_model(50_000)
    model.compile(kso.Adagrad(), "mse")
    with pytest.warns(kso.DenseGradientWarning, match=f"private API.*JAX {jax.__version__}"):
        fit(model, *bag_data(4))


@pytest.mark.parametrize("donated", [(), (0, 1)], ids=["kept", "donated"])
def test_a_decay_cannot_change_while_a_loop_holds_the_state(donated):
    variable, optimizer = table(), kso.RMSprop(lazy=False)
    optimizer.build([variable])
    gradient = kso.RowGradient(IDS[0], jnp.ones((2, 1)))
    step = jax.jit(lambda w, s: optimizer.stateless_apply(s, [gradient], w), donate_argnums=donated)
    _, state = step([variable.value], [v.value for v in optimizer.variables])
    with pytest.raises(ValueError, match=r"assign the state to `optimizer\.variables` first"):
        optimizer.rho = 0.5
    assert optimizer.rho == 0.9
    optimizer.set_weights(state)
    optimizer.rho = 0.5
    assert_close(optimizer.state_of(variable)["last_step"], 1)


def test_nor_a_variable_while_fit_holds_its_value():
    model, optimizer = bag_model(), kso.SGD(momentum=keras.Variable(0.5))
    model.compile(optimizer, "mse")
    change = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: setattr(optimizer, "momentum", 0.9)
    )
    with pytest.raises(ValueError, match=r"go through `self\.model\.optimizer`"):
        fit(model, *bag_data(8), callbacks=[change])


def test_eager_jax_is_named_as_the_cause():
    model = bag_model(50_000)
    model.compile(kso.Adagrad(), "mse", run_eagerly=True)
    with pytest.warns(kso.DenseGradientWarning, match="jax.jit"):
        fit(model, *bag_data(4))


@pytest.mark.parametrize(
    "wrap", [lambda inner: inner, kso.LossScaleOptimizer], ids=["bare", "scaled"]
)
def test_a_custom_loop(wrap, force):
    force("fused")
    model, reference, optimizer = bag_model(), bag_model(), wrap(kso.LazyAdam(0.1))
    optimizer.build(model.trainable_variables)

    def loss(weights, x, y):
        predictions, _ = model.stateless_call(weights, [], x)
        return optimizer.scale_loss(keras.losses.MeanSquaredError()(y, predictions))

    @jax.jit
    def step(weights, state, x, y):
        return optimizer.stateless_apply(state, jax.grad(loss)(weights, x, y), weights)

    x, y = bag_data()
    first = weights = [variable.value for variable in model.trainable_variables]
    state = [variable.value for variable in optimizer.variables]
    for start in range(0, 24, 4):
        weights, state = step(weights, state, x[start : start + 4], y[start : start + 4])
    assert_close(first[0], reference.get_weights()[0], 0)  # it wasn't donated, so it must stay
    model.set_weights(weights)
    reference.compile(kso.LazyAdam(0.1), "mse")
    assert_same_weights(model, fit(reference, x, y))
    assert lines(optimizer)[0][1:3] == ("rows", "fused")


def test_a_custom_train_step():
    class Custom(keras.Sequential):
        def train_step(self, state, data):
            weights, fixed, slots, metrics = state

            def loss(weights):
                return ((self.stateless_call(weights, fixed, data[0])[0] - data[1]) ** 2).mean()

            value, gradients = jax.value_and_grad(loss)(weights)
            weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
            return {"loss": value}, (weights, fixed, slots, metrics)

    model, reference = Custom([keras.Input((3,), dtype="int32"), *bag_model().layers]), bag_model()
    for each in (model, reference):
        each.compile(kso.LazyAdam(0.1), "mse")
    assert_same_weights(fit(model, *bag_data()), fit(reference, *bag_data()))
    assert lines(model.optimizer)[0].update == "rows"


def test_an_eager_step_leaves_the_old_array_alone(force):
    force("fused")
    variable = table()
    old = variable.value
    kso.SGD(0.5).apply([kso.RowGradient([1], [[1.0]])], [variable])
    assert_close(old, 1.0, 0)
    assert_close(variable, [1, 0.5, 1, 1, 1])


@pytest.mark.parametrize("optimizer", [kso.Adagrad, kso.AddSign, kso.RowwiseAdam])
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.cpu
def test_the_step_lowers_for_accelerators(optimizer, platform):
    model, data = bag_model(100_003, 8), bag_data(4)
    model.compile(optimizer(), "mse")
    model._symbolic_build(data_batch=data)
    step = jax.jit(model.train_step, donate_argnums=0)
    exported = jax.export.export(step, platforms=[platform])(train_state(model), data)
    text = exported.mlir_module()
    assert "callback" not in text and "custom_call" not in text
    assert "stablehlo.while" not in text
    # The program for CUDA is plain StableHLO, so the CPU's compiler can show its copies.
    as_cpu = dataclasses.replace(exported, platforms=("cpu",))
    program = (
        jax.jit(as_cpu.call, donate_argnums=0)
        .lower(train_state(model), data)
        .compile(USUAL_EMITTERS)
    )
    assert hlo.large_results(program.as_text(), 100_003) == []


def test_a_single_id_copies_no_table(force):
    force("native")
    variable, optimizer = table(np.ones((100_003, 8))), kso.LazyAdam()
    optimizer.build([variable])
    gradient = kso.RowGradient(jnp.array([1]), jnp.ones((1, 8)))
    step = jax.jit(
        lambda w, state, g: optimizer.stateless_apply(state, [g], w), donate_argnums=(0, 1)
    )
    program = step.lower([variable.value], [v.value for v in optimizer.variables], gradient)
    assert hlo.large_results(program.compile(USUAL_EMITTERS).as_text(), 100_003) == []


# Each joins three look-ups of shape (batch, 2, width), and has how many are then read in place.
JOINS = {
    "stacked": (lambda a, b, c: ops.stack([a, b, c], 2), 3),
    "stacked last": (lambda a, b, c: ops.stack([a, b, c], 3), 0),
    "side by side": (lambda a, b, c: ops.concatenate([c, a, b], 2), 3),
    "in a row": (lambda a, b, c: ops.concatenate([b, c, a], 1), 3),
    "out of line": (lambda a, b, c: ops.concatenate([a, b[..., :1], c, b[..., 1:]], 2), 1),
    "summed": (lambda *parts: ops.stack([ops.sum(each, 1) for each in parts], 1), 0),
}


@pytest.mark.parametrize(
    ("name", "rule"), [*((name, "Adagrad") for name in JOINS), ("stacked", "Adam")]
)
@pytest.mark.cpu
def test_the_kernel_reads_a_part_of_a_joint_gradient_in_place(name, rule, force, monkeypatch):
    force("fused"), monkeypatch.setattr(engines, "_SMALLEST_UNCUT", 0)
    (join, in_place), x = JOINS[name], np.random.default_rng(0).integers(9, size=(12, 3, 2))

    def compiled():
        keras.utils.set_random_seed(0)
        ids = keras.Input((3, 2), dtype="int32")
        parts = [layers.Embedding(9, 4)(ids[:, i]) for i in range(3)]
        model = keras.Model(ids, layers.Dense(2)(layers.Flatten()(join(*parts))))
        model.compile(getattr(keras.optimizers, rule)(0.1, epsilon=1e-3), "mse")
        return model

    kso.attach(ours := compiled())
    with mock.patch.object(Launch, "__call__", autospec=True, side_effect=Launch.__call__) as spy:
        fit(ours, x, np.eye(12, 2))
    assert_same_weights(ours, fit(compiled(), x, np.eye(12, 2)), 1e-4)
    plans = [call.args[0].plan for call in spy.mock_calls]
    assert max(sum(part.is_pooled for part in plan.parts) for plan in plans) == in_place


def test_a_step_under_vmap(force):
    force("fused")
    optimizer = kso.SGD(1.0)
    optimizer.build([table()])
    state = [variable.value for variable in optimizer.variables]

    @jax.jit
    def step(weights, ids):
        return optimizer.stateless_apply(state, [kso.RowGradient(ids, jnp.ones((1, 1)))], [weights])

    (tables,), _ = jax.vmap(step)(jnp.ones((2, 5, 1)), jnp.array([[0], [4]]))
    assert_close(tables, [[0, 1, 1, 1, 1], [1, 1, 1, 1, 0]])


def test_a_bags_second_derivative_is_right_in_reverse_mode_and_forward_mode_raises():
    values = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")
    layer, ids = kso.layers.EmbeddingBag(5, 4, "sum", weights=values), jnp.array([[1, 3], [3, 0]])

    def ours(table, weights):
        return layer.stateless_call([table], [], ids, weights)[0]

    def penalty(sums):
        first = jax.grad(lambda *given: jnp.sin(sums(*given)).sum(), (0, 1))
        total = jax.grad(lambda *given: sum((g**2).sum() for g in first(*given)), (0, 1))
        return jax.jit(total)(values, values[:2, :2])

    expected = penalty(lambda table, weights: (table[ids] * weights[..., None]).sum(1))
    for own, other in zip(penalty(ours), expected, strict=True):
        assert_close(own, np.array(other), 1e-4)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(ours, (values, values[:2, :2]), (values, values[:2, :2]))
