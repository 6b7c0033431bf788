"""The CPU kernel at sizes that use its threads, and beside other threads and processes."""

import os
import threading
from pathlib import Path
from unittest import mock

import keras
import numba
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import keras_sparse_opt as kso
from catalog import ASKED_FOR, make
from helpers import array, assert_close, finish, lines, start_python, stepper, table
from keras_sparse_opt.core.gradients import Pooling, Rows
from keras_sparse_opt.cpu import emit, launch, pages, skeleton, team, threads
from keras_sparse_opt.cpu.call import data_of
from keras_sparse_opt.cpu.engine import job_for
from keras_sparse_opt.rules.formula import Formula, stored_weight
from keras_sparse_opt.runtime.engine import Read, Update
from oracle import Oracle

pytestmark = pytest.mark.shared_out


@pytest.fixture(autouse=True)
def four_threads(monkeypatch, force):
    force("fused")
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 4)
    monkeypatch.setattr(threads.Team.__new__, "__defaults__", (1000,))


def zipf_run(optimizer, shapes, count=20_000):
    random = np.random.default_rng(0)
    variables = [table(random.uniform(-1, 1, shape)) for shape in shapes]
    step = stepper(optimizer, variables)
    oracles = [Oracle(*ASKED_FOR[optimizer], array(v)) for v in variables]
    for _ in range(2):
        gradients = [
            kso.RowGradient(
                (random.zipf(1.2, count) * 16 % shape[0]).astype("int32"),  # with a hot row
                random.normal(0, 0.1, (count, *shape[1:])).astype("float32"),
            )
            for shape in shapes
        ]
        step(gradients)
        for oracle, gradient in zip(oracles, gradients, strict=True):
            oracle.step(*gradient)
    for variable, oracle in zip(variables, oracles, strict=True):
        assert_close(variable, oracle.w, 1e-4)
    assert {line.path for line in lines(optimizer)} == {"fused"}


@pytest.mark.filterwarnings("ignore:.*kso.attach")
@pytest.mark.parametrize("options", [{}, {"clipvalue": 1.0}, {"lazy": False}], ids=str)
def test_several_tables_on_several_threads(options):
    zipf_run(make("RowwiseAdam", **options), [(40_001, 20), (3, 200), (50_000,)])


@pytest.mark.only("torch")
@pytest.mark.parametrize("rule", ["RowwiseAdam", "Ftrl"])
def test_each_large_table_gets_a_step_for_its_width(rule, monkeypatch):
    monkeypatch.setattr(emit, "row_step", spy := mock.Mock(wraps=emit.row_step))
    zipf_run(make(rule), [(2**20,), (15_001, 75), (2**16, 2, 8), (2**17, 9), (1000, 64)])
    assert {call.args[3] for call in spy.call_args_list} == {1, 75, 16, 9, None}


@pytest.mark.only("torch")
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("kind", ["uniform", "one row", "ends", "ascending", "outside"])
def test_threads_share_out_any_ids_and_agree_with_one_thread(kind, dtype):
    """The rows are cut into ranges by a sample of the ids, which may hold few rows or none."""
    random, size, count = np.random.default_rng(0), 70_000, 3 * 2048 + 5
    ids = {
        "uniform": random.integers(size, size=count),
        "one row": np.full(count, 7),
        "ends": random.choice([0, size - 1], count),
        "ascending": np.arange(count) ** 2 % size,
        "outside": random.choice([-1, -(2**31), size, 2**31 - 1], count),
    }[kind].astype(dtype)
    ids[1], values = size - 2, random.normal(size=(count, 3)).astype("float32")
    call = launch_for(table(np.zeros((size, 3))), ids)

    def stepped(team_size):
        arrays = [np.zeros((size, 3), "float32"), ids, values]
        crew = team.own_team()._replace(size=team_size, grain=1)
        call([a.ctypes.data for a in arrays], tuple(a.nbytes for a in arrays), (), crew)
        return arrays[0]

    expected, is_real = np.zeros((size, 3)), (ids >= 0) & (ids < size)
    np.subtract.at(expected, ids[is_real], values[is_real])
    assert_close(alone := stepped(1), expected, 1e-3)
    for team_size in (2, 3, 16):
        np.testing.assert_array_equal(stepped(team_size), alone)


def test_calls_from_several_threads():
    errors = []

    def work():
        try:
            zipf_run(make("Adagrad"), [(10_001, 8)])
        except BaseException as error:
            errors.append(error)

    callers = [threading.Thread(target=work) for _ in range(3)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert errors == []


def launch_for(variable, ids):
    """The kernel's call for SGD at a rate of 1, to be made on any memory."""
    formula = Formula(kso.SGD().rule(), "float32")
    update = Update(formula, [variable], Rows(ids, None), {"learning_rate": 1.0})
    return launch.Plan([job_for(update)]).bind([update])[0]


def test_an_arrays_address_is_numpys_own():
    whole = np.zeros((9, 4), "float16")
    for each in (whole, whole[3:], whole[:0], np.array(1.0), np.frombuffer(b"read only", "uint8")):
        assert data_of(each) == each.ctypes.data


def test_bad_ids_touch_no_memory():
    ids = np.array([-1, 5, 2, -(2**63), 2**63 - 1, 2**32 + 1, 2**61 + 3])
    memory = np.zeros((25, 4), "float32")
    call = launch_for(table(memory[:5]), ids)
    call.on_arrays([memory[10:15], ids, np.ones((7, 4), "float32")])
    assert memory.sum() == memory[12].sum() == -4
    with pytest.raises(ValueError, match="one row of values for each index"):
        call.on_arrays([memory[10:15], ids, np.ones((6, 4), "float32")])


def test_offsets_beyond_32_bits(monkeypatch):
    monkeypatch.setattr(pages, "enlarge", lambda arrays: None)  # the zeros stay untouched pages
    memory, ids = np.zeros((2**22 + 1, 256), "float32"), np.array([2**22], "int32")
    call = launch_for(table(memory[:1]), ids)
    call.plan.parts[0] = call.plan.parts[0]._replace(rows=len(memory))
    call.on_arrays([memory, ids, np.ones((1, 256), "float32")])
    assert (memory[-1] == -1).all() and not memory[0].any()


@pytest.mark.only("torch")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_work_in_a_forked_child():
    ids, memory = np.arange(4096), np.zeros((4096, 64), "float32")
    call = launch_for(table(memory), ids)
    arrays = [memory, ids, np.ones_like(memory)]
    call.on_arrays(arrays)
    if (child := os.fork()) == 0:
        call.on_arrays(arrays)
        os._exit(0 if team._helpers and (memory == -2).all() else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_the_steps_of_a_fit_share_their_working_memory(monkeypatch):
    seen, real = [], threads._working_memory
    monkeypatch.setattr(threads, "_working_memory", lambda n: seen.append(real(n)) or seen[-1])
    model = keras.Sequential([keras.layers.Embedding(2**15, 8), keras.layers.Dense(1)])
    model.compile(kso.Adagrad(), "mse")
    model.fit(np.arange(400), np.ones(400), 100, verbose=0)
    assert len(seen) >= 4 and seen[-1] is seen[-2] is seen[-3]


@pytest.mark.only("torch")
@pytest.mark.heavy
def test_without_numba_the_native_path_runs():
    script = """if True:
        import sys
        import keras, keras_sparse_opt as kso
        assert "numba" not in sys.modules
        sys.modules["numba"] = None
        table, optimizer = keras.Variable([1.0, 1.0]), kso.SGD(0.5)
        optimizer.apply([kso.RowGradient([1], [1.0])], [table])
        print(table.numpy(), *optimizer.summary(lambda text: None)[0])
    """
    output = finish(start_python("-c", script))
    assert "[1.  0.5]" in output and "rows native 0 numba can't be imported" in output


@pytest.mark.only("torch")
@pytest.mark.heavy
def test_a_damaged_cache_is_replaced(tmp_path):
    def hits():  # the module stands alone, which spares each process the import of Keras
        script = "import skeleton; print(skeleton.work.cache_hits)"
        folder = Path(skeleton.__file__).parent
        return int(finish(start_python("-c", script, PYTHONPATH=folder, NUMBA_CACHE_DIR=tmp_path)))

    def cut(suffix, share):
        (file,) = tmp_path.rglob(f"*.{suffix}")
        file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])

    hits()
    cut("nbc", 0.5)
    assert hits() == 0
    cut("nbi", 0)
    assert [hits(), hits(), hits()] == [0, 0, 1]


@pytest.mark.parametrize(("size", "width"), [(3, 85), (5000, 20), (2**17, 1)])
def test_pooling_on_several_threads_equals_float64(size, width, monkeypatch):
    """The sizes take one pass of the sort and two. Most ids are one hot row, and some are bad."""
    monkeypatch.setattr(threads.Team.__new__, "__defaults__", (1,))
    random, count = np.random.default_rng(0), 20_000
    ids = np.where(random.random(count) < 0.6, 1, random.integers(-1, size + 1, count))
    bags, weights = random.integers(50, size=count, dtype="int32"), random.random(count, "float32")
    matrix, values = (random.random((n, width), "float32") - 0.5 for n in (size, 50))
    variable, is_real = table(matrix), (ids >= 0) & (ids < size)

    rows = Rows(ids, values, pooling=Pooling(50, bags, weights))

    def run(work, *others):
        launch.Plan([job_for(work)]).bind([work])[0].on_arrays(
            [matrix, ids, bags, weights, *others]
        )
        return others[-1]

    def result(kind, shape, *given):
        read = Read(kind, stored_weight("float32"), [variable], rows)
        return run(read, *given, np.full(shape, np.nan, "float32"))

    found = np.where(is_real[:, None], matrix[ids % size], 0).astype("float64")
    sums, gradient = np.zeros((50, width)), np.zeros((size, width))
    np.add.at(sums, bags, found * weights[:, None])
    np.add.at(gradient, ids[is_real], (values[bags] * weights[:, None])[is_real])
    assert_close(result("sum", (50, width)), sums, 1e-4)
    assert_close(result("dot", count, values), (found * values[bags]).sum(axis=1))
    assert_close(float(result("square", count, values).sum()), (gradient**2).sum(), 1e-4)
    stepped = matrix - gradient
    run(
        Update(Formula(kso.SGD().rule(), "float32"), [variable], rows, {"learning_rate": 1.0}),
        values,
    )
    assert_close(matrix, stepped, 1e-3)
    bags[-1] = 50
    with pytest.raises(ValueError, match="one of the 50 bags"):
        result("sum", (50, width))


@pytest.mark.only("torch")
@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    bags=st.integers(1, 70),
    length=st.sampled_from([1, 2, 3, 64, 65]),
    size=st.sampled_from([1, 512, 513, 2**18 + 1]),
    dtype=st.sampled_from(["int32", "int64"]),
    bad=st.lists(st.sampled_from([-1, 2**18 + 1, 2**31, 2**32, -(2**32)]), max_size=2),
    is_weighted=st.booleans(),
)
def test_equal_bags_of_any_count_equal_numpy(bags, length, size, dtype, bad, is_weighted):
    """Ids are tested 64 at a time and sorted four at a time. Whole numbers add up exactly."""
    random = np.random.default_rng(bags)
    ids = size - 1 - random.zipf(1.2, bags * length) % size
    ids[random.integers(len(ids), size=len(bad))] = bad
    ids, weights = ids.astype(dtype), random.integers(1, 3, len(ids)).astype("float32")
    matrix, values = (random.integers(-3, 4, (n, 3)).astype("float32") for n in (size, bags))
    factors = ((ids >= 0) & (ids < size)) * (weights if is_weighted else 1)
    rows = Rows(ids, values, pooling=Pooling(bags, None, weights if is_weighted else None))
    variable, inputs = table(matrix), [matrix, ids, *[weights] * is_weighted]

    sums, read = (
        np.full_like(values, np.nan),
        Read("sum", stored_weight("float32"), [variable], rows),
    )
    launch.Plan([job_for(read)]).bind([read])[0].on_arrays([*inputs, sums])
    assert_close(sums, (matrix[ids % size] * factors[:, None]).reshape(bags, -1, 3).sum(1), 0)

    stepped = matrix.copy()
    np.subtract.at(stepped, ids % size, values.repeat(length, 0) * factors[:, None])
    step = Update(Formula(kso.SGD().rule(), "float32"), [variable], rows, {"learning_rate": 1.0})
    launch.Plan([job_for(step)]).bind([step])[0].on_arrays([*inputs, values])
    np.testing.assert_array_equal(matrix, stepped)
