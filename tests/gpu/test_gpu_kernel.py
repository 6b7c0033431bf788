"""The GPU kernel, on a card or in Triton's interpreter. The other suites run on it too."""

import sys
import weakref

import keras
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import keras_sparse_opt as kso
from catalog import ASKED_FOR, make
from helpers import DEVICE, array, assert_close, lines, table
from interpreter import watch
from keras_sparse_opt.core.gradients import Pooling, Rows
from keras_sparse_opt.gpu import emit
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt_torch.engines.gpu import graphs, launch
from on_torch.dispatching import Recorder
from oracle import Oracle

interpreted = pytest.mark.skipif(DEVICE != "interpreter", reason="it needs the interpreter")
on_a_card = pytest.mark.skipif(DEVICE != "gpu", reason="it needs a GPU")


def rows_for(ids, width, dtype="int32"):
    values = np.random.default_rng(len(ids)).normal(0, 0.1, (len(ids), width)).astype("float32")
    with keras.device("cpu"):
        ids = torch.tensor(np.array(ids, dtype))
    return Rows(ids.to(ops.zeros(()).device), ops.array(values))


def check(shapes, gradients, optimizer=None, path="fused"):
    """One step, against float64. Returns the tables."""
    optimizer, random = optimizer or make("RowwiseAdam"), np.random.default_rng(0)
    variables = [table(random.uniform(-1, 1, shape)) for shape in shapes]
    oracles = [Oracle(*ASKED_FOR[optimizer], array(variable)) for variable in variables]
    optimizer.apply(gradients, variables)
    for variable, oracle, rows in zip(variables, oracles, gradients, strict=True):
        ids, values = rows.ids.cpu().numpy(), array(rows.values)
        if pooling := rows.pooling:
            runs = np.arange(len(ids)) // max(len(ids) // pooling.size, 1)
            values = values[runs if pooling.bags is None else pooling.bags.cpu().numpy()]
            values = values if pooling.weights is None else values * array(pooling.weights)[:, None]
        inside = (ids >= 0) & (ids < variable.shape[0])
        oracle.step(ids[inside], values[inside])
        assert_close(variable, oracle.w, 1e-4)
    assert {line.path for line in lines(optimizer)} == {path}
    return [array(variable) for variable in variables]


@pytest.mark.parametrize("width", [1, 3, 64, 100, *[1000, 8192] * (DEVICE == "gpu")])
def test_widths(width):
    ids = np.random.default_rng(0).zipf(1.3, 300) % 40 - 1
    check([(37, width)], [rows_for(ids, width)])


def test_a_row_that_is_too_wide_takes_the_native_path():
    check([(3, 8193)], [rows_for([1, 1], 8193)], optimizer := make("Adagrad"), "native")
    assert "8,192" in lines(optimizer)[0].reason


# Runs whose lengths put their ends on both sides of a chunk's.
RUNS = st.tuples(st.sampled_from([-1, 0, 1, 4, 5, 2**32 + 1]), st.sampled_from([1, 2, 31, 32, 65]))


@given(
    st.lists(st.lists(RUNS, max_size=4), min_size=1, max_size=3), st.randoms(use_true_random=True)
)
@settings(max_examples=100 if DEVICE == "gpu" else 15)
def test_any_runs_in_any_tables(tables, random):
    gradients = []
    for runs in tables:
        random.shuffle(ids := [row for row, length in runs for _ in range(length)])
        gradients.append(rows_for(ids, 64, "int64"))
    check([(5, 64)] * len(tables), gradients)


@pytest.mark.telling
def test_plain_and_pooled_gradients_share_a_launch():
    ids, random = np.arange(120) % 11 - 1, np.random.default_rng(0)
    plain, few = rows_for(ids, 64), rows_for(range(6), 64).values
    weights = ops.array(random.normal(size=120).astype("float32"))
    bags = ops.array(random.integers(5, size=120).astype("int32"))
    forms = [Pooling(6), Pooling(6, None, weights), Pooling(6, bags), Pooling(6, bags, weights)]
    check([(9, 64)] * 5, [plain, *(Rows(plain.ids, few, pooling=form) for form in forms)])


def test_weights_that_do_not_match_are_refused():
    rows = rows_for([1, 2, 3, 4], 64)
    rows = Rows(rows.ids, rows.values[:2], pooling=Pooling(2, None, ops.ones(3)))
    with pytest.raises(ValueError, match="one of 2 rows of values for each of 4 ids"):
        check([(9, 64)], [rows])


def test_a_hot_id():
    count = 500_000 if DEVICE == "gpu" else 4500
    ids = np.where(np.random.default_rng(0).random(count) < 0.95, 7, np.arange(count) % 50)
    check([(50, 64)], [rows_for(ids, 64)])


@interpreted
def test_a_hot_id_does_not_serialise_it(monkeypatch):
    def longest(count):
        trips.clear()
        check([(50, 64)], [rows_for([7] * count, 64)])
        return max(trips)

    trips, end = [], watch.end
    monkeypatch.setattr(watch, "end", lambda: (end(), trips.append(max(watch.trips.values()))))
    assert longest(2500) <= longest(100)


def test_sums_have_a_fixed_order_whatever_shares_the_launch():
    count = 200_000 if DEVICE == "gpu" else 300
    rows = rows_for(np.random.default_rng(0).zipf(1.2, count) % 50, 64)
    other = rows_for([1, 2, 2], 64)
    alone, together = (
        check([(50, 64)] * 2, [first, rows], make("SGD"))[1] for first in (rows, other)
    )
    np.testing.assert_array_equal(alone, together)


def test_tables_whose_keys_would_overflow_get_launches_of_their_own(monkeypatch):
    check([(40, 64)], [rows_for([1], 64)])  # its trial
    monkeypatch.setattr(launch, "MOST", 100)
    check([(40, 64)] * 5, [rows_for([i, 39, i], 64) for i in range(5)])


def test_a_gradient_that_is_misaligned_strided_or_the_table_itself():
    rows = rows_for([3, 1, 3], 129)
    check([(5, 64)], [Rows(rows.ids[1:], rows.values.ravel()[1:129].view(2, 64))])
    check([(5, 64)], [Rows(rows.ids, rows.values[:, 1::2])])
    variable = table(before := np.arange(64.0 * 64).reshape(64, 64))
    kso.SGD(1.0).apply([kso.RowGradient(np.arange(64)[::-1].copy(), variable.value)], [variable])
    assert_close(variable, before - before[::-1])


@pytest.mark.parametrize("variant", ["Adagrad", "Adam"])
def test_26_tables_and_their_dense_layers_take_few_ops(variant, monkeypatch):
    def count(launcher, *arguments, call=emit.Launcher.__call__, **options):
        recorder.calls["launch"] += 1
        with torch.utils._python_dispatch._disable_current_modes():  # the interpreter's own
            call(launcher, *arguments, **options)

    variables = [table(np.ones((10 + i, 16))) for i in range(26)]
    variables += [table(np.ones((3, i + 1)), name="kernel") for i in range(4)]
    gradients = [rows_for(np.arange(5 + i) % 7, 16) for i in range(26)]
    gradients += [ops.ones(variable.shape) for variable in variables[26:]]
    (optimizer := make(variant)).apply(gradients, variables)
    monkeypatch.setattr(emit.Launcher, "__call__", count)
    with Recorder() as recorder:
        optimizer.apply(gradients)
    assert recorder.calls["launch"] == 5 and recorder.calls.total() <= 25
    assert "_local_scalar_dense" not in recorder.calls


@on_a_card
@pytest.mark.parametrize("kind", [keras.layers.Embedding, kso.layers.EmbeddingBag])
@pytest.mark.parametrize("options", [{}, {"lazy": False}, {"clipnorm": 1.0}], ids=str)
def test_a_step_never_waits_for_the_card(kind, options):
    model = keras.Sequential([keras.Input((8,), dtype="int32"), kind(100_000, 64)])
    model.compile(optimizer := kso.LazyAdam(**options))
    kso.attach(model)
    optimizer.build(model.trainable_variables)
    ids = ops.array(np.random.default_rng(0).integers(100_000, size=(512, 8)))

    @optimizer.training_step
    def step():
        model.zero_grad()
        optimizer.scale_loss(model(ids).sum()).backward()
        optimizer.apply([variable.value.grad for variable in model.trainable_variables])

    step(), step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert lines(optimizer)[0][1:3] == ("rows", "fused")


@on_a_card
def test_a_stream_of_ones_own():
    with torch.cuda.stream(torch.cuda.Stream()):
        rows = rows_for([1, 4, 1], 64)
        torch.cuda._sleep(10**8)  # a launch on another stream would see the values too early
        check([(5, 64)], [Rows(rows.ids, rows.values * 3)])


@on_a_card
@pytest.mark.telling
def test_a_cuda_graph_holds_the_kernel_and_reads_the_rate_and_the_step_from_the_card():
    rows, variables = rows_for([1, 4, 1], 64), [table(np.zeros((5, 64))) for _ in range(2)]
    captured, plain = kso.LazyAdam(0.1), kso.LazyAdam(0.1)
    captured.apply([rows], variables[:1])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.apply([rows])
    assert lines(captured)[0].path == "fused"
    plain.apply([rows], variables[1:])
    for rate in (0.1, 0.3):
        captured.learning_rate = plain.learning_rate = rate
        graph.replay(), plain.apply([rows])
    assert_close(variables[0], array(variables[1]))


@pytest.mark.telling
def test_once_its_sizes_repeat_a_step_is_one_upload_and_one_graph(monkeypatch):
    """The interpreter's graph is the first step's launches again, so all else must be uploaded."""
    recorded, replays = graphs.recorded, []

    def counted(*arguments):
        replay, number = recorded(*arguments), len(set(replays))
        return lambda: replays.append(number) or replay()

    optimizer, variables = make("RowwiseAdam"), [table(np.ones((9, 4))) for _ in range(2)]
    oracles, random = [Oracle(*ASKED_FOR[optimizer], np.ones((9, 4))) for _ in "ab"], np.random
    for step, count in enumerate([5] * 6 + [300, 3]):
        gradients = [
            rows_for(random.default_rng([step, i]).integers(9, size=count), 4) for i in (0, 1)
        ]
        optimizer.apply(gradients, variables)
        monkeypatch.setattr(graphs, "recorded", counted)  # past the trial's
        for variable, oracle, rows in zip(variables, oracles, gradients, strict=True):
            oracle.step(rows.ids.cpu().numpy(), array(rows.values))
            assert_close(variable, oracle.w, 1e-4)
    assert replays == [0] * 5


@pytest.mark.telling
def test_ragged_batches_share_a_few_graphs(monkeypatch):
    """Each takes the places of a larger batch, and the watch sees any access beyond its own ids."""
    recorded, made = graphs.recorded, []
    optimizer, variable = make("Adagrad"), table(np.ones((9, 64)))
    oracle, random = Oracle(*ASKED_FOR[optimizer], np.ones((9, 64))), np.random.default_rng(0)
    for count in (5, 258, 290, 270, 319, 257, 300):
        rows = rows_for(random.integers(9, size=count), 64)
        optimizer.apply([rows], [variable])
        monkeypatch.setattr(graphs, "recorded", lambda *given: made.append(1) or recorded(*given))
        oracle.step(rows.ids.cpu().numpy(), array(rows.values))
        assert_close(variable, oracle.w, 1e-4)
    assert made == [1]


@interpreted
def test_a_capture_reads_nothing_on_the_host_and_keeps_the_words_that_it_uploads(monkeypatch):
    variable, optimizer, rows = table(np.zeros((5, 4))), kso.LazyAdam(), rows_for([1, 4], 4)
    rows.inside = True  # on a card the ids aren't checked
    optimizer.apply([rows], [variable])
    for module in ("control", "engines.gpu.engine", "engines.gpu.graphs"):
        monkeypatch.setattr(f"keras_sparse_opt_torch.{module}.is_capturing", lambda: True)
    monkeypatch.setattr(emit.Launcher, "__call__", lambda *arguments, **options: None)
    with Recorder() as recorder:
        optimizer.apply([rows])
    assert lines(optimizer)[0].path == "fused" and "_local_scalar_dense" not in recorder.calls
    (untried := kso.Lion(lazy=True)).apply([rows], [variable])
    assert "Take a step before the capture" in lines(untried)[0].reason

    monkeypatch.setattr(graphs, "_unused", [torch.zeros(5, dtype=torch.int64)])
    pieces = [graphs.pinned([1, 2]), graphs.pinned([3, 4])]
    assert [piece.tolist() for piece in pieces] == [[1, 2], [3, 4]]
    with pytest.raises(RuntimeError, match="Capture fewer"):
        graphs.pinned([5, 6])


@on_a_card
def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("it needs 16 GiB")
    variable = keras.Variable("zeros", (size := 2**26 + 3, 64), "float16", name="embeddings")
    kso.SGD(1.0).apply([kso.RowGradient([size - 1, 3, size - 1], np.ones((3, 64)))], [variable])
    assert variable.value[[2, 3, -1], 5].tolist() == [0, -1, -2]


@pytest.fixture
def unseen(monkeypatch):
    """No kernel has been compiled or tried, before the test or after it."""
    engine = current_backend().engines[0]
    monkeypatch.setattr(engine, "by_formula", weakref.WeakKeyDictionary())
    monkeypatch.setattr(engine, "by_program", {})
    emit.tile_step.cache_clear()
    yield
    emit.tile_step.cache_clear()


@pytest.fixture
def plant(unseen, monkeypatch):
    def change(old, new, real=emit._lines):
        def changed(*arguments):
            assert any(old in line for line in real(*arguments))
            return [line.replace(old, new) for line in real(*arguments)]

        monkeypatch.setattr(emit, "_lines", changed)

    return change


def falls_back(reason, **options):
    optimizer = make("Adagrad", **options)
    check([(5, 3)], [rows_for([1, 4, 1], 3)], optimizer, "native")
    assert reason in lines(optimizer)[0].reason


@pytest.mark.falls_back
def test_without_triton(unseen, monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_sparse_opt.gpu.emit", None)
    falls_back("Triton can't be imported")


@pytest.mark.falls_back
def test_when_triton_fails(plant):
    plant("lanes.sqrt", "lanes.missing")
    falls_back("Triton can't run")


@pytest.mark.falls_back
@pytest.mark.parametrize("rate", [0.125, 0.0])
def test_when_the_kernel_disagrees(rate, plant):
    plant("lanes.sqrt(", "1.01 * lanes.sqrt(")
    with pytest.warns(RuntimeWarning, match="other numbers than the native path"):
        falls_back("other numbers", learning_rate=rate)


def test_its_trial_leaves_the_seeds_alone(unseen):
    np.random.seed(0), torch.manual_seed(0)
    expected = np.random.random(), ops.zeros(()).uniform_().item()
    np.random.seed(0), torch.manual_seed(0)
    check([(5, 3)], [rows_for([1], 3)])
    assert (np.random.random(), ops.zeros(()).uniform_().item()) == expected


@interpreted
@pytest.mark.falls_back
@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("row * 3 + column", "row * 30 + column", "out of bounds"),
        ("row * 3", "row % 2 * 3", "race"),
    ],
)
def test_the_watch_catches_planted_bugs(old, new, reason, plant):
    plant(old, new)
    falls_back(reason)
