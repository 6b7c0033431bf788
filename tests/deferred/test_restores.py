"""Bookkeeping is not state: no restore, reset or copy makes it disagree with its table."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_sparse_opt as kso
from helpers import array, assert_close, assert_same_weights, fit, line_of_table, snapshot
from twins import X, Y, adamw, attached, compiled, is_pending, steps, stock, twins

pytestmark = pytest.mark.shared_out


def test_it_is_not_among_the_optimizers_variables():
    ours, plain = attached(), compiled(lambda: kso.from_keras(adamw()))
    steps([ours], 1)
    plain.optimizer.build(plain.trainable_variables)
    assert is_pending(ours)
    assert [v.shape for v in ours.optimizer.variables] == [
        v.shape for v in plain.optimizer.variables
    ]


def test_compiling_and_attaching_again_with_the_same_stock_optimizer():
    def make():
        return adamw(keras.optimizers.schedules.CosineDecay(0.1, 20))

    ours, theirs = compiled(make), stock(make)
    for _ in range(2):
        for model in (ours, theirs):
            model.compile(model.optimizer, "mse")
        optimizer = ours.optimizer
        kso.attach(ours)
        for model in (ours, theirs):
            fit(model, X, Y, 3)
    assert ours.optimizer is optimizer and array(optimizer.iterations) == 16
    assert_close(optimizer.learning_rate, array(theirs.optimizer.learning_rate))
    assert_same_weights(ours, theirs)


def two_tables(is_first_frozen=False):
    ids, initial = keras.Input((3,), dtype="int32"), keras.initializers.RandomUniform(-1, 1, 1)
    first, second = (layers.Embedding(20, 2, initial, name=name) for name in "ab")
    model = keras.Model(ids, ops.sum(first(ids) * second(ids + 1), axis=(1, 2))[:, None])
    first.trainable = not is_first_frozen
    return model


@pytest.mark.parametrize("change", ["a frozen table", "other frozen rows"])
def test_a_state_tree_goes_into_a_model_that_differs(change):
    def resumed(make):
        def optimizer(frozen):
            return lambda: kso.AdamW(0.1, 0.2, epsilon=1e-3, frozen_rows=frozen, name="same")

        is_frozen = change == "a frozen table"
        old = make(optimizer([1, 2]), two_tables)
        new = make(optimizer([1, 2] if is_frozen else [5]), lambda: two_tables(is_frozen))
        steps([old], 5)
        steps([new], 2, 7)
        tree, own = old.get_state_tree("numpy_array"), new.get_state_tree()
        if is_frozen:  # Keras files a weight by whether it is trainable
            tree["non_trainable_variables"] = {"a": tree["trainable_variables"].pop("a")}
            kept = own["optimizer_variables"]
            tree["optimizer_variables"] = {
                group: {name: tree["optimizer_variables"][group][name] for name in names}
                if isinstance(names, dict)
                else tree["optimizer_variables"][group]
                for group, names in kept.items()
            }
        new.set_state_tree(tree)
        steps([new], 4, 5)
        return new

    ours = resumed(attached)
    assert is_pending(ours)
    assert_same_weights(ours, resumed(compiled))


RULES = {
    "deferred": adamw,
    "counters": functools.partial(keras.optimizers.RMSprop, 0.1, 0.5, epsilon=1e-2),
}


@pytest.mark.parametrize("rule", RULES)
def test_zeroing_or_rewinding_the_optimizers_variables(rule):
    pair = twins(RULES[rule])

    def state(model):
        return [v for v in model.optimizer.variables if v.name != "learning_rate"]

    steps(pair)
    earlier = [snapshot(*state(model)) for model in pair]
    for factor, order in ((1, 1), (1, -1), (0, 1), (0, -1)):
        steps(pair, 3, 4)
        for model, own in zip(pair, earlier, strict=True):
            for variable, value in list(zip(state(model), own, strict=True))[::order]:
                variable.assign(factor * value)
    steps(pair, 3, 1)
    assert line_of_table(pair[0]).update == "rows"
    assert_same_weights(*pair)


@pytest.mark.parametrize("rule", RULES)
def test_setting_the_step_count_alone(rule):
    pair = twins(RULES[rule])
    for count in (100, 0):
        steps(pair)
        for model in pair:
            model.optimizer.iterations.assign(count)
    steps(pair, 3, 1)
    assert_same_weights(*pair)


def test_a_stock_optimizers_checkpoint_loads_after_attach(tmp_path):
    ours, theirs = twins()
    steps([theirs])
    theirs.save_weights(file := tmp_path / "stock.weights.h5")
    steps([ours], 2, 5)
    ours.load_weights(file)
    steps([ours, theirs], 3, 3)
    assert array(ours.optimizer.iterations) == 6
    assert_same_weights(ours, theirs)


def test_variables_and_attributes_from_before_attach_stay_the_optimizers_own():
    model = compiled()
    model.optimizer.build(model.trainable_variables)
    model.optimizer.note, held = "mine", list(model.optimizer.variables)
    kso.attach(model)
    assert set(map(id, held)) == set(map(id, model.optimizer.variables))
    assert model.optimizer.note == "mine"


def test_an_optimizer_with_a_replaced_method_is_refused_and_stays_as_it_was():
    model = compiled()
    model.optimizer.update_step = lambda *arguments: None
    before = type(model.optimizer), dict(vars(model.optimizer))
    with pytest.raises(ValueError, match="`update_step` has been replaced"):
        kso.attach(model)
    assert (type(model.optimizer), vars(model.optimizer).keys()) == (before[0], before[1].keys())
    assert np.isfinite(model.train_on_batch(X[:2], Y[:2]))
