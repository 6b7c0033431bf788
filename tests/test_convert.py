"""`kso.from_keras` continues a stock run."""

import keras
import numpy as np
import pytest

import keras_sparse_opt as kso
from catalog import IN_KERAS, make, multi
from helpers import array, assert_close, stepper, table

pytestmark = pytest.mark.shared_out


def stock_multi():
    return multi(keras.optimizers.Adagrad(0.1), keras.optimizers)


def with_options():
    rate = keras.optimizers.schedules.CosineDecay(0.1, 9)
    optimizer = keras.optimizers.AdamW(rate, 0.5, use_ema=True, gradient_accumulation_steps=2)
    optimizer.exclude_from_weight_decay(var_names=["kernel"])
    return optimizer


STOCK = {
    **{
        variant: lambda variant=variant: make(variant, keras.optimizers)
        for variant in [*IN_KERAS, "Adam-amsgrad", "RMSprop-centered", "RMSprop-momentum"]
    },
    "SGD-momentum": lambda: keras.optimizers.SGD(0.1, 0.5, nesterov=True),
    "AdamW-options": with_options,
    "MultiOptimizer": stock_multi,
    "LossScaleOptimizer": lambda: keras.optimizers.LossScaleOptimizer(stock_multi(), 2.0, 2),
}


@pytest.mark.parametrize("name", STOCK)
def test_a_run_continues(name):
    gradients = np.random.default_rng(0).normal(size=(6, 3, 5, 1)).astype("float32")
    gradients[3:5, :, 0] = 0

    def run(switch):
        variables, optimizer = [table(), table(), table(name="kernel")], STOCK[name]()
        for step, gradient in enumerate(gradients):
            if step == 3 and switch:
                optimizer = kso.from_keras(optimizer, lazy=False)
                assert type(optimizer) is getattr(kso, name.partition("-")[0])
            if step in (0, 3):
                apply = stepper(optimizer, variables)
            apply([keras.ops.array(g) for g in gradient])
        optimizer.finalize_variable_values(variables)
        return np.array([array(variable) for variable in variables])

    assert_close(run(switch=True), run(switch=False))


def test_the_stock_optimizer_is_left_as_it_is(force):
    force("fused")
    variable, stock = table(), keras.optimizers.Adagrad(0.1, 0.5)
    stock.build([variable])
    ours = kso.from_keras(stock)
    stepper(ours, [variable])([kso.RowGradient(np.array([1]), np.ones((1, 1), "float32"))])
    assert ours.lazy
    assert_close(ours.state_of(variable)["accumulator"], [0.5, 1.5, 0.5, 0.5, 0.5])
    assert_close(stock.variables[-1], 0.5)


def test_an_unbuilt_optimizer():
    ours = kso.from_keras(keras.optimizers.RMSprop(0.5, rho=0.25, clipnorm=3.0))
    assert (ours.built, ours.rho, ours.clipnorm) == (False, 0.25, 3.0)


def test_with_no_equivalent_it_lists_what_there_is():
    subclass = type("Adam", (keras.optimizers.Adam,), {"update_step": print})
    for optimizer in (keras.optimizers.Lamb(), subclass()):
        with pytest.raises(ValueError, match=r"Adadelta, Adagrad, Adam.*Received"):
            kso.from_keras(optimizer)
    with pytest.raises(ValueError, match="beta_1"):
        kso.from_keras(keras.optimizers.Adam(), beta_1=0.5)
