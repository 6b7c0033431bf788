"""The kernels' own threads."""

import ctypes
import os
import threading
import time
from concurrent import futures

import pytest

from helpers import finish, start_python
from keras_sparse_opt.cpu import team

pytestmark = pytest.mark.only("torch")  # no framework takes part


def run(function, count, argument=0):
    callback = ctypes.CFUNCTYPE(None, ctypes.c_int64)(function)
    team.own_team().run(ctypes.cast(callback, ctypes.c_void_p).value, argument, count)


def meeting(count, linger=0.0):
    """The threads that got the argument, met all the others, and ended before the call did."""
    barrier, caller, ended = threading.Barrier(count, timeout=60), threading.get_ident(), set()

    def meet(argument):
        barrier.wait()
        time.sleep(linger * (threading.get_ident() != caller))
        ended.update([threading.get_ident()] * (argument == 2**40))

    run(meet, count, 2**40)
    return ended.copy()


@pytest.mark.parametrize("linger", [0.0, 0.05], ids=["spinning", "asleep"])
@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_call_runs_on_its_threads_at_once_and_waits_for_all(count, linger):
    first = meeting(count, linger)
    assert len(first) == count and threading.get_ident() in first
    started = len(team._helpers)
    assert len(meeting(count)) == count and len(team._helpers) == started


def test_a_call_runs_alone_while_others_have_the_helpers():
    meeting(2)
    count, inner = len(team._helpers) + 1, []

    def outer(_):
        run(lambda _: inner.append(threading.get_ident()), count)
        barrier.wait()

    barrier = threading.Barrier(count, timeout=60)
    run(outer, count)
    assert len(inner) == len(set(inner)) == count


def test_no_helper_outlasts_a_call_or_gets_anothers_argument():
    """Most of these calls end before their helpers wake, and take their offers back."""

    def caller(own):
        calls = []
        for number in range(own, own + 2000):
            run((seen := []).append, 4, number)
            calls.append((number, seen, len(seen)))
        return calls

    with futures.ThreadPoolExecutor(3) as pool:
        calls = [call for each in pool.map(caller, (0, 10**4, 10**5)) for call in each]
    assert all(1 <= count <= 4 and seen == [number] * count for number, seen, count in calls)
    assert sorted(team._idle) == sorted(words.ctypes.data for words in team._helpers)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_helpers_of_its_own():
    meeting(3)
    if (child := os.fork()) == 0:
        try:
            os._exit(len(meeting(3)))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


@pytest.mark.heavy
def test_the_kernel_runs_while_the_interpreter_exits():
    script = """if True:
        import atexit, numpy as np, keras, keras_sparse_opt as kso
        from keras_sparse_opt_torch.engines import cpu
        cpu.team = lambda: None
        table, optimizer = keras.Variable("zeros", (2**14, 64)), kso.SGD(1.0)
        gradient = kso.RowGradient(np.arange(2**14), np.ones(table.shape, "float32"))
        atexit.register(lambda: print("all at", np.unique(table.numpy())))
        atexit.register(optimizer.apply, [gradient], [table])
        optimizer.apply([gradient], [table])
    """
    assert "all at [-2.]" in finish(start_python("-c", script, NUMBA_NUM_THREADS="4"))
