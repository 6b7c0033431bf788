"""A step that is like the last decides nothing again, and any change is noticed."""

import cProfile
import functools
import pstats

import keras
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from keras import layers

import keras_sparse_opt as kso
from helpers import array, assert_close, lines, rows, table
from keras_sparse_opt.runtime.backend import current_backend
from twins import adamw, attached, is_pending, steps, twins

pytestmark = pytest.mark.filterwarnings("ignore::keras_sparse_opt.DenseGradientWarning")


def make(optimizer):
    keras.utils.set_random_seed(0)
    ids = keras.Input((None,), dtype="int32")
    bag, plain = kso.layers.EmbeddingBag(600, 8), layers.Embedding(600, 8)
    joined = layers.concatenate([bag(ids), keras.ops.sum(plain(ids), axis=1)])
    (model := keras.Model(ids, layers.Dense(1)(joined))).compile(optimizer, "mse")
    kso.attach(model)
    return model


def relaid(variable):
    variable.value.data = variable.value.data.T.contiguous().T


def moved(variable):
    variable.value.data = variable.value.data.clone()


def velocity(model):
    return list(model.optimizer.state_of(model.weights[1]).values())[-1]


DECAY = keras.optimizers.schedules.CosineDecay(0.5, 9)
CHANGES = {
    "nothing": lambda model: None,
    "rate": lambda model: setattr(model.optimizer, "learning_rate", 0.25),
    "argument": lambda model: setattr(model.optimizer, "beta_1", 0.5),
    "decay": lambda model: setattr(model.optimizer, "weight_decay", DECAY),
    "clipping": lambda model: setattr(model.optimizer, "clipvalue", 0.01),
    "frozen rows": lambda model: setattr(model.optimizer, "frozen_rows", range(5)),
    "constraint": lambda model: setattr(model.weights[0], "constraint", keras.constraints.NonNeg()),
    "hook": lambda model: model.weights[1].value.register_hook(lambda gradient: 3 * gradient),
    "strides": lambda model: relaid(model.weights[0]),
    "address": lambda model: moved(model.weights[1]),
    "strides of state": lambda model: relaid(velocity(model)),
    "address of state": lambda model: moved(velocity(model)),
    "weights": lambda model: model.set_weights([each / 2 for each in model.get_weights()]),
    "step count": lambda model: model.optimizer.iterations.assign(40),
}
BATCHES = st.tuples(st.sampled_from([(4, 3), (4, 3), (3, 4), (2, 1)]), st.sampled_from([0, -1]))


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    lazy=st.booleans(),
    script=st.lists(st.tuples(st.sampled_from(list(CHANGES)), BATCHES), min_size=3, max_size=6),
)
def test_it_equals_a_run_without_replay(lazy, script):
    def run():
        model, random = make(kso.AdamW(0.1, lazy=lazy)), np.random.default_rng(0)
        for change, (shape, least) in [("nothing", ((4, 3), 0)), *script]:
            CHANGES[change](model)
            for _ in range(2):
                ids = random.integers(least, 9, shape).astype("int32")
                model.train_on_batch(ids, np.ones((len(ids), 1), "float32"))
        return [line[1:] for line in lines(model.optimizer)], model.get_weights()

    summary, weights = run()
    with pytest.MonkeyPatch.context() as patch:
        turn_off(patch)
        expected_summary, expected = run()
    assert summary == expected_summary
    for ours, theirs in zip(weights, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def turn_off(patch):
    patch.setattr(current_backend().control, "signature", lambda works: None)
    patch.setattr(current_backend().steps, "short_cut", lambda *given: None)


def test_a_gradient_of_another_form_is_checked_anew():
    variable, optimizer = table(np.zeros((5000, 1))), kso.SGD(1.0)

    def gradient(ids, values, **kind):
        return kso.RowGradient(torch.tensor(ids), torch.tensor(values, **kind))

    for _ in range(3):
        optimizer.apply([gradient([1, 2], [[1.0], [1.0]])], [variable])
    with pytest.raises(ValueError, match="index 5000"):
        optimizer.apply([gradient([1, 5000], [[1.0], [1.0]])])
    with pytest.raises(ValueError, match="must have shape"):
        optimizer.apply([gradient([1, 2], [[1.0]])])
    optimizer.apply([gradient([1, 2], [[1.0], [2.0]], dtype=torch.float64)])
    optimizer.apply([rows([3], [1.0])])
    assert_close(array(variable)[:4], [0, -4, -5, -1])


@pytest.mark.cpu
def test_a_replayed_step_prepares_nothing_and_makes_fewer_calls(monkeypatch):
    variables, optimizer = [table(np.zeros((500, 16))) for _ in range(26)], kso.RowwiseAdagrad()
    gradients = [kso.RowGradient(torch.arange(9), torch.ones(9, 16))] * 26

    def calls():
        for _ in range(3):
            optimizer.apply(gradients, variables)
        (profile := cProfile.Profile()).runcall(optimizer.apply, gradients)
        stats = pstats.Stats(profile)
        return stats.total_calls, {name for _, _, name in stats.stats}

    count, names = calls()
    turn_off(monkeypatch)
    decisions, (usual, usual_names) = {"prepare", "_counts", "_part"}, calls()
    assert decisions <= usual_names and not decisions & names
    assert count < 0.7 * usual


def functions_in(work):
    (profile := cProfile.Profile()).runcall(work)
    return {name for _, _, name in pstats.Stats(profile).stats}


@pytest.mark.cpu
@pytest.mark.parametrize("layer", [layers.Embedding, kso.layers.EmbeddingBag])
def test_no_look_up_is_planned_again_in_a_model_of_many_tables(layer):
    ids = keras.Input((3,), dtype="int32")
    model = keras.Model(ids, layers.add([layer(5000 + i, 1)(ids) for i in range(70)]))
    model.compile(adamw(), lambda _, outputs: outputs.sum())
    kso.attach(model)
    steps([model])
    names = functions_in(lambda: steps([model], 1))
    assert "_work" in names and "plan" not in names


@pytest.mark.cpu
def test_look_ups_of_two_sizes_both_take_the_short_cut():
    steps([model := attached()])
    sizes = [torch.zeros(count, dtype=torch.int32) for count in (2, 7)]

    def look_up():
        return [keras.ops.take(model.weights[0], ids, axis=0) for ids in sizes]

    assert "signature" in functions_in(look_up)
    assert not {"signature", "can_look_up"} & functions_in(look_up) and is_pending(model)


def in_a_stateless_scope(variable, ids):
    with keras.StatelessScope([(variable, torch.arange(80.0).view(20, 4))]):
        return keras.ops.take(variable, ids, axis=0)


IDS = torch.tensor([[19, 3, 4], [0, 19, 7]], dtype=torch.int32)
OTHER_LOOK_UPS = {
    "strided": lambda take: take(IDS.T),
    "wide": lambda take: take(IDS.long()),
    "narrow": lambda take: take(IDS.short()),
    "negative": lambda take: take(-IDS),
    "one": lambda take: take(IDS[0, 0]),
    "none": lambda take: take(IDS[:0]),
    "a list": lambda take: take(IDS.tolist()),
    "mapped": lambda take: torch.vmap(take)(IDS),
    "stateless": lambda take: in_a_stateless_scope(*take.args, IDS),
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", OTHER_LOOK_UPS)
def test_another_kind_of_look_up_after_a_prepared_one(name):
    steps(models := twins())
    ours, theirs = (functools.partial(keras.ops.take, m.weights[0], axis=0) for m in models)
    with pytest.raises(IndexError):
        ours(IDS + 1)
    assert_close(ours(IDS), array(theirs(IDS)))
    assert is_pending(models[0])
    found, expected = (OTHER_LOOK_UPS[name](take) for take in (ours, theirs))
    assert found.shape == expected.shape
    assert_close(found, array(expected))


@pytest.mark.cpu
def test_a_prepared_look_up_follows_the_forced_path(force):
    steps([model := attached()])
    look_up = functools.partial(keras.ops.take, model.weights[0], IDS, axis=0)
    for path in ("fused", "native", "fused"):
        force(path)
        look_up()
        assert ("new_values" in functions_in(look_up)) == (path == "native")


def test_a_large_gradient_is_not_changed_by_a_write_to_one_that_shared_its_memory():
    variable, other = table(np.zeros((9, 64))), torch.zeros(4096 * 64, requires_grad=True)
    (optimizer := kso.SGD(1.0)).build([variable])
    found = keras.ops.take(variable, torch.zeros(4096, dtype=torch.int64), axis=0)
    optimizer.scale_loss(((found.view(-1) + other.view(4096, 64).view(-1)) * 2).sum()).backward()
    other.grad.zero_()
    optimizer.apply([variable.value.grad])
    assert_close(array(variable)[0], -2 * 4096)
