"""Keras's training options on rows. Expected values are worked out by hand, or come from Keras."""

import warnings

import keras
import numpy as np
import pytest
from keras import constraints, ops

import keras_sparse_opt as kso
from catalog import make, multi
from helpers import (
    BACKEND,
    Probe,
    array,
    assert_close,
    assert_same,
    assert_same_weights,
    bag_data,
    bag_model,
    densely,
    fit,
    lines,
    rows,
    snapshot,
    stepper,
    table,
)

pytestmark = pytest.mark.shared_out

X, Y = bag_data()


@pytest.mark.parametrize("clipping", ["clipnorm", "clipvalue"])
def test_repeats_are_summed_before_clipping(clipping, path):
    probe = Probe(kso.SGD(1.0, **{clipping: 1.0}))
    assert_close(probe.step([1, 1], [3, 4]), [1, 0, 1, 1, 1])
    assert lines(probe.optimizer)[0].update == "rows"


def test_global_norm(path):
    variables = [table(), keras.Variable(1.0)]
    stepper(kso.SGD(1.0, global_clipnorm=1.0), variables)([rows([1, 1], [1, 2]), ops.array(4.0)])
    assert_close(variables[0], [1, 0.4, 1, 1, 1])
    assert_close(variables[1], 0.2)


@pytest.mark.parametrize(("lazy", "expected"), [(True, 1.0), (False, 0.81450625)])
def test_weight_decay_of_an_idle_row(lazy, expected, path):
    probe = Probe(kso.SGD(0.1, weight_decay=0.5, lazy=lazy))
    for _ in range(4):
        weights = probe.step([1, 1], [0, 0])
    assert_close(weights[:2], [expected, 0.81450625])  # once a step, not once a repeat


@pytest.mark.parametrize(
    "options",
    [
        {"clipvalue": 0.05},
        {"clipnorm": 0.1},
        {"global_clipnorm": 0.1},
        {"weight_decay": 0.3},
        {"loss_scale_factor": 1024.0},
        {"gradient_accumulation_steps": 3, "clipnorm": 0.1, "weight_decay": 0.3},
        {"use_ema": True, "ema_momentum": 0.5},
        {"use_ema": True, "ema_overwrite_frequency": 2, "gradient_accumulation_steps": 2},
    ],
    ids=lambda options: "+".join(options),
)
@pytest.mark.parametrize(
    "variant", ["RMSprop", pytest.param("Adam", marks=pytest.mark.only("torch"))]
)
def test_equals_stock_keras(variant, options, force):
    force("fused" if variant == "RMSprop" else "auto")
    model, stock = bag_model(), bag_model()
    model.compile(make(variant, lazy=False, **options), "mse")
    stock.compile(densely(make(variant, keras.optimizers, **options)), "mse")
    for each in (model, stock):
        each.optimizer.exclude_from_weight_decay(var_names=["kernel"])
        fit(each, X, Y)
    assert_same_weights(model, stock)
    stays = variant == "RMSprop" and not options.keys() & {"weight_decay", "use_ema"}
    assert lines(model.optimizer)[0].update == ("rows" if stays else "dense")


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        (constraints.UnitNorm(axis=1), [0.6, -0.8]),
        (constraints.MaxNorm(2.5, axis=-1), [1.5, -2]),
        (constraints.MinMaxNorm(10, 20, axis=[1]), [6, -8]),
        (constraints.NonNeg(), [3, 0]),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("path", ["auto", "portable", "fused"], indirect=True)
def test_a_row_constraint_acts_on_the_rows_looked_up(constraint, expected, path):
    variable, optimizer = table([[3, -4]] * 3), kso.SGD()
    variable.constraint = constraint
    stepper(optimizer, [variable])([kso.RowGradient(np.array([1, 1]), np.zeros((2, 2), "float32"))])
    assert_close(variable, [[3, -4], expected, [3, -4]])
    assert lines(optimizer)[0].update == "rows"


class Halving(constraints.NonNeg):
    def __call__(self, w):
        return w / 2


@pytest.mark.parametrize(
    "constraint", [constraints.UnitNorm(axis=0), Halving()], ids=["axis", "own"]
)
def test_any_other_constraint_takes_the_whole_table_and_warns(constraint):
    probe = Probe(kso.SGD(), size=4, layer={"embeddings_constraint": constraint})
    with pytest.warns(kso.DenseGradientWarning, match="constraint.*axis=1"):
        assert_close(probe.step([1], [0]), 0.5)


def test_without_laziness_a_constraint_acts_on_every_row():
    layer = {"embeddings_constraint": constraints.UnitNorm(axis=1)}
    assert_close(Probe(kso.SGD(lazy=False), initial=3.0, layer=layer).step([1], [0]), 1.0)


def test_sixteen_bit_repeats_are_summed_in_float32(path):
    probe = Probe(kso.Adagrad(0.5, 0.0), layer={"dtype": "float16"})
    assert_close(probe.step([1, 1], [40_000, 40_000]), [1, 0.5, 1, 1, 1], 0)
    assert_close(probe.state("accumulator")[1], 6.4e9)


def test_an_epsilon_below_float16s_range(path):
    probe = Probe(kso.Adagrad(0.1, 0.0, 1e-8), layer={"dtype": "float16"})
    assert_close(probe.step([1], [0]), 1.0, 0)


def test_a_loss_scale_changes_nothing_and_an_overflow_skips_the_step(path, always_pooled):
    """Where the gradient stays pooled, the overflow is in an id's weight."""
    plain, scaled = Probe(kso.AddSign()), Probe(kso.LossScaleOptimizer(kso.AddSign(), 1024.0, 2))
    for probe in (plain, scaled):
        probe.step([1, 1], [3, 4])
    variables = [scaled.table, *scaled.optimizer.inner_optimizer.variables]
    before = snapshot(*variables)
    scaled.step([1, 2], [1, np.inf])
    assert_same(before, variables)
    assert array(scaled.optimizer.dynamic_scale) == 512
    for _ in range(2):
        assert_close(scaled.step([1, 2], [-1, 2]), plain.step([1, 2], [-1, 2]))
    assert array(scaled.optimizer.dynamic_scale) == 1024
    assert lines(scaled.optimizer)[0][1:3] == ("rows", path)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("library", [kso, keras.optimizers], ids=["ours", "stock"])
def test_wrappers_give_the_stock_result(library, scaled):
    model, stock = bag_model(), bag_model()
    optimizer = multi(inner := kso.Adagrad(0.1), library)
    model.compile(library.LossScaleOptimizer(optimizer) if scaled else optimizer, "mse")
    stock.compile(multi(densely(keras.optimizers.Adagrad(0.1)), keras.optimizers), "mse")
    assert_same_weights(fit(model, X, Y), fit(stock, X, Y))
    line = lines(inner)[0]
    if library is kso or not (scaled or BACKEND == "torch"):
        assert line.update == "rows"
    else:
        assert f"kso.{'LossScale' if scaled else 'Multi'}Optimizer" in line.reason


def test_a_table_given_to_a_stock_optimizer_gets_its_repeats_summed():
    probe = Probe(multi(keras.optimizers.Adagrad(0.1, 0.0)))
    assert_close(probe.step([1, 1], [3, 4]), [1, 0.9, 1, 1, 1])
    assert lines(probe.optimizer)[0][1:4] == ("dense", "stock", 20)


def test_an_overflow_skips_stock_inner_optimizers_too():
    variables = [table(), table(name="kernel")]
    optimizer = kso.LossScaleOptimizer(multi(kso.Adagrad(gradient_accumulation_steps=2)))
    step = stepper(optimizer, variables)
    watched = [*variables, *optimizer.inner_optimizer.variables]
    before = snapshot(*watched)
    step([rows([1], [np.nan]), ops.ones((5, 1))])
    assert_same(before, watched)
    step([rows([1], [1]), ops.ones((5, 1))])
    assert (array(variables[1]) < 1).all()


def test_a_bad_gradient_stops_all_inner_optimizers():
    variables, optimizer = [table(), table(name="kernel")], multi(kso.Adagrad())
    with pytest.raises(ValueError, match="must have shape"):
        optimizer.apply([rows([1], [1]), ops.ones((4, 1))], variables)
    assert_close(variables[0], 1.0, 0)


@pytest.mark.parametrize("name", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_stays_on_rows(name, policy):
    reference = bag_model(20_000, 8)
    reference.compile(kso.Adagrad(0.1), "mse")
    policy(name)
    model, optimizer = bag_model(20_000, 8, dtype="float32"), kso.Adagrad(0.1)
    model.compile(kso.LossScaleOptimizer(optimizer, 64.0) if "_f" in name else optimizer, "mse")
    assert_same_weights(fit(model, X, Y), fit(reference, X, Y), 0.01)
    assert lines(model.optimizer)[0][1:3] == ("rows", "fused")


def test_a_table_that_its_policy_casts():
    reference = bag_model(20_000, 8)
    reference.compile(kso.Adagrad(0.1), "mse")
    model = bag_model(20_000, 8, dtype="mixed_bfloat16")
    model.compile(kso.Adagrad(0.1), "mse")
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same_weights(fit(model, X, Y), fit(reference, X, Y), 0.01)
    advice = [w for w in caught if 'Embedding(..., dtype="float32")' in str(w.message)]
    assert len(advice) == (BACKEND != "jax")  # XLA casts only the rows that it gathers


def test_the_wrapper_that_compile_adds_is_named(policy):
    policy("mixed_float16")
    model = bag_model(20_000, 8, dtype="float32")
    model.compile(kso.Adagrad(0.1), "mse")
    model.optimizer.initial_scale = 4.0
    with pytest.warns(kso.DenseGradientWarning, match=r"kso\.LossScaleOptimizer"):
        fit(model, X, Y)


def test_variables_that_are_overwritten_with_their_gradient():
    variables = [table(), keras.Variable([0.0])]
    variables[1].overwrite_with_gradient = True
    stepper(kso.SGD(0.1, loss_scale_factor=2.0), variables)([rows([1], [2]), ops.array([7.0])])
    assert_close(variables[0], [1, 0.9, 1, 1, 1])
    assert_close(variables[1], 7.0)


@pytest.mark.parametrize("swaps", [False, True], ids=["plain", "SwapEMAWeights"])
@pytest.mark.parametrize("library", [kso, keras.optimizers], ids=["ours", "stock"])
def test_an_average_that_has_seen_no_step_leaves_the_weights(library, swaps):
    model = bag_model()
    model.compile(library.LossScaleOptimizer(kso.Adam(use_ema=True)), "mse")
    if not swaps:  # the weights change after the averages were made
        model.optimizer.build(model.trainable_variables)
        model.set_weights(bag_model(seed=5).get_weights())
    before = snapshot(*model.weights)
    fit(model, X, Y * np.inf, callbacks=[keras.callbacks.SwapEMAWeights(True)] * swaps)
    assert_same(before, model.weights)


def test_nor_does_that_of_a_stock_inner_optimizer():
    model = bag_model()
    optimizer = multi(kso.Adam(use_ema=True), on_others=keras.optimizers.Adam(use_ema=True))
    model.compile(kso.LossScaleOptimizer(optimizer), "mse")
    before = snapshot(*model.weights)
    assert_same(before, fit(model, X, Y * np.inf).weights)
    stock = bag_model()
    stock.compile(densely(keras.optimizers.Adam(use_ema=True)), "mse")
    model.optimizer.inner_optimizer.optimizers[0].lazy = False
    assert_same_weights(fit(model, X, Y), fit(stock, X, Y))


def test_state_of_reaches_through_wrappers():
    model, optimizer = bag_model(), kso.LossScaleOptimizer(multi())
    optimizer.build(model.trainable_variables)
    (ours, stock), (table, kernel, _) = optimizer.optimizers, model.weights
    assert optimizer.state_of(table)["accumulator"] is ours.state_of(table)["accumulator"]
    assert optimizer.state_of(kernel).keys() == {"momentum", "velocity"}
    assert optimizer.state_of(kernel)["velocity"] is stock._velocities[0]
    with pytest.raises(ValueError, match="Unknown variable"):
        optimizer.state_of(keras.Variable(1.0))


@pytest.mark.parametrize("is_attached", [False, True])
def test_the_average_of_a_16_bit_table_is_swapped_in_and_out(is_attached):
    model = bag_model(dtype="bfloat16")
    model.compile(kso.Adagrad(0.5, use_ema=True, ema_momentum=0.5), "mse")
    if is_attached:
        kso.attach(model)
    for start in (0, 4, 8):
        model.train_on_batch(X[start : start + 4], Y[start : start + 4])
    (swap := keras.callbacks.SwapEMAWeights()).set_model(model)
    weights, average = snapshot(model.weights[0], model.optimizer.variables[2])
    assert np.abs(weights - average).max() > 0.02
    swap.on_test_begin()
    assert_close(model.weights[0], array(ops.cast(average, "bfloat16")), 0)
    swap.on_test_end()
    assert_close(model.weights[0], weights, 0)
    swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
    fit(model, X[:8], Y[:8], callbacks=[swap])
    assert_close(model.optimizer.variables[2], array(model.weights[0]), 0)


@pytest.mark.parametrize("rule", [kso.Adagrad, kso.RowwiseAdagrad])
def test_a_norm_in_the_formula_equals_keras_own_constraint(rule, path):
    class Same(constraints.MinMaxNorm):
        row_wise = True  # a subclass is called as it is

    ours, theirs = (
        bag_model(width=11, embeddings_constraint=kind(0.5, 1.5, 0.7, axis=1))
        for kind in (constraints.MinMaxNorm, Same)
    )
    for model in (ours, theirs):
        model.compile(rule(0.5, clipvalue=0.01), "mse")
        fit(model, *bag_data())
    assert_same_weights(ours, theirs)
