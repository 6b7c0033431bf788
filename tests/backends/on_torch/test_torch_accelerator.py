"""What can be shown of the path for accelerators without one."""

import keras
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import keras_sparse_opt as kso
from benchmarks import launches
from catalog import ASKED_FOR, every_class, make
from helpers import KERAS_VERSION, array, assert_close, lines, table
from keras_sparse_opt.core.gradients import Rows
from on_torch.dispatching import Recorder
from oracle import Oracle
from parity import SHAPES, check_against_oracle


@pytest.fixture
def padded(force, monkeypatch):
    """The CPU takes an accelerator's route."""
    force("native")
    for module in ("rows", "engines.native", "engines.cpu"):
        monkeypatch.setattr(f"keras_sparse_opt_torch.{module}.is_on_host", lambda tensor: False)


def step_on_meta(variant, dtype="float32", **options):
    """A meta tensor has no values, so reading one on the host raises."""
    if KERAS_VERSION < (3, 16):
        pytest.skip("this Keras can't fill a tensor on the meta device")
    with keras.device("meta"):
        optimizer = make(variant, **options)
        big = keras.Variable("ones", (100_000, 8), dtype, name="embeddings")
        big.constraint = keras.constraints.UnitNorm(axis=1) if optimizer.lazy else None
        variables = [
            big,
            keras.Variable("ones", (9, 8), name="embeddings"),
            keras.Variable("ones", (8,)),
        ]
        optimizer.build(variables)
        ids = torch.zeros(32, dtype=torch.int64, device="meta")
        rows = kso.RowGradient(ids, torch.ones(32, 8, device="meta"))
        gradients = [rows, rows, torch.ones(8, device="meta")]
        with Recorder() as recorder:
            optimizer.apply(gradients)
    assert recorder.devices == {"meta"}
    assert recorder.calls["index_copy_"] > 0
    assert lines(optimizer)[0][1:3] == ("dense" if optimizer.use_ema else "rows", "native")


@every_class
def test_no_synchronisation_and_no_transfer(variant):
    step_on_meta(variant)


@pytest.mark.parametrize(
    "options",
    [
        {"clipnorm": 1.0},
        {"clipvalue": 1.0},
        {"global_clipnorm": 1.0},
        {"weight_decay": 0.1},
        {"loss_scale_factor": 2.0},
        {"use_ema": True},
        {"learning_rate": keras.optimizers.schedules.CosineDecay(0.1, 10)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_nor_with_the_options(options):
    step_on_meta("Adam", "bfloat16", **options)


@every_class
def test_the_padded_route_gives_the_right_numbers(variant, padded):
    check_against_oracle(make(variant, clipnorm=2.0), "native", SHAPES)


def test_launches_do_not_grow_with_the_number_of_small_variables(force):
    force("native")

    def calls(count):
        variables, optimizer = (
            [keras.Variable("ones", (3, i + 1)) for i in range(count)],
            kso.LazyAdam(),
        )
        optimizer.build(variables)
        gradients = [torch.ones_like(variable.value) for variable in variables]
        with Recorder() as recorder:
            optimizer.apply(gradients)
        return recorder.calls

    assert calls(2) == calls(40)
    assert calls(2)["_foreach_copy_"] == 1


@pytest.mark.parametrize("variant", ["Adagrad", "Adam"])
def test_26_tables_take_few_ops(variant, padded):
    variables = [table(np.ones((10 + 400 * i, 16))) for i in range(26)]
    gradients = [rows_on_device(np.arange(30 + i) % 7, 16) for i in range(26)]
    (optimizer := make(variant)).build(variables)
    with Recorder() as recorder:
        optimizer.apply(gradients)
    assert 26 * 4 < recorder.calls.total() <= 700


def rows_on_device(ids, width):
    """Past the check of ids that the host can read."""
    values = np.random.default_rng(len(ids)).normal(size=(len(ids), width)).astype("float32")
    return Rows(keras.ops.array(np.array(ids, "int32")), keras.ops.array(values))


@given(st.lists(st.lists(st.integers(-3, 12), max_size=12), min_size=3, max_size=3))
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_tables_that_step_together_keep_their_rows_apart(padded, ids):
    variables = [table(np.arange(2.0 * size).reshape(size, 2)) for size in (1, 9, 5)]
    optimizer, gradients = make("RowwiseAdam"), [rows_on_device(own, 2) for own in ids]
    oracles = [Oracle(*ASKED_FOR[optimizer], array(variable)) for variable in variables]
    optimizer.apply(gradients, variables)
    for variable, oracle, own, rows in zip(variables, oracles, ids, gradients, strict=True):
        inside = np.isin(own, range(variable.shape[0]))
        oracle.step(np.array(own, "int32")[inside], array(rows.values)[inside])
        assert_close(variable, oracle.w)


@pytest.mark.parametrize("share", [0.5, 1.0])
@pytest.mark.parametrize("options", [{}, {"clipnorm": 1.0}], ids=str)
def test_padding_does_not_pile_onto_one_row(share, options, padded):
    class Writes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket.__name__ == "index_copy_" and len(args[0]) == 100_000:
                piles.append(int(args[2].unique(return_counts=True)[1].max()))
            return function(*args, **(kwargs or {}))

    random, piles = np.random.default_rng(0), []
    ids = np.where(random.random(4096) < share, -1, random.integers(100_000, size=4096))
    variable = table(np.ones((100_000, 2)))
    variable.constraint = keras.constraints.NonNeg()
    with Writes():
        kso.Adagrad(**options).apply([rows_on_device(ids, 2)], [variable])
    assert len(piles) == 3 and max(piles) <= 6


class Racing(TorchDispatchMode):
    """Does what a GPU may: writes in any order, and sums in any order unless told not to."""

    def __init__(self, seed):
        super().__init__()
        self.random = np.random.default_rng(seed)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        is_ordered = torch.are_deterministic_algorithms_enabled()
        # torch has no deterministic form of these on CUDA.
        assert name not in ("put_", "scatter_reduce_", "index_reduce_", "histc", "bincount")
        assert name != "cumsum" or not args[0].is_floating_point()
        if name == "index_copy_" or (name == "index_add_" and not is_ordered):
            target, axis, ids, values = args
            order = torch.from_numpy(self.random.permutation(len(ids)))
            args = (target, axis, ids[order], values[order])
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("is_asked", [True, False])
def test_deterministic_when_asked(is_asked, padded):
    random = np.random.default_rng(0)
    gradient = kso.RowGradient(random.integers(50, size=20_000), random.normal(size=(20_000, 16)))

    def run(seed):
        variable = table(np.ones((100, 16)))
        with Racing(seed):
            kso.SGD(0.1).apply([gradient], [variable])
        return array(variable)

    torch.use_deterministic_algorithms(is_asked)
    try:
        assert (run(1) == run(2)).all() == is_asked
    finally:
        torch.use_deterministic_algorithms(False)


def test_nor_when_steps_are_deferred():
    if KERAS_VERSION < (3, 16):
        pytest.skip("this Keras can't fill a tensor on the meta device")
    with keras.device("meta"):
        layer = keras.layers.Embedding(100_000, 8, "ones")
        model = keras.Sequential([keras.Input((), dtype="int32"), layer])
        model.compile(optimizer := kso.AdamW(lazy=False))
        kso.attach(model)
        optimizer.build(model.trainable_variables)
        ids = torch.zeros(32, dtype=torch.int64, device="meta")

        @optimizer.training_step
        def step():
            optimizer.apply([kso.RowGradient(ids, layer(ids).detach())])

        with Recorder() as recorder:
            step()
            step()
    assert recorder.devices == {"meta"}
    assert lines(optimizer)[0][1:3] == ("rows", "native")


def test_checks_that_need_a_value_wait_for_it(monkeypatch):
    class Centred(keras.constraints.Constraint):
        row_wise = True

        def __call__(self, rows):
            return rows - rows.mean(0)

    ids, weights = (keras.ops.array(each).to_sparse() for each in ([[1, 0]], [[0.0, 1.0]]))
    monkeypatch.setattr("keras_sparse_opt_torch.storage.is_on_host", lambda tensor: False)
    (variable := table()).constraint = Centred()
    with pytest.raises(ValueError, match="Remove `row_wise`"):
        kso.SGD().build([variable])
    with pytest.raises(ValueError, match="in other places"):
        kso.layers.EmbeddingBag(5, 1)(ids, weights)


@pytest.mark.cpu
@pytest.mark.parametrize("name", launches.LAYERS)
def test_a_layers_launches_do_not_grow_and_it_adds_no_wait(name):
    small, large = (launches.counts_of(name, rows) for rows in (10**4, 10**5))
    assert small["launches"] == large["launches"] > 0
    assert large["waits"] == ("Softmax" in name)  # Keras reads a sampler's seed on the host
