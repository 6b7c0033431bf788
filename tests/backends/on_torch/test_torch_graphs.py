"""How CUDA graphs are kept and recorded, against stand-ins for torch's API and the driver's."""

import collections
import contextlib
import gc
import types
import weakref

import numpy as np
import pytest
import torch

from keras_sparse_opt_torch.engines.gpu import graphs

CARD = torch.device("cuda", 0)


@pytest.fixture
def cuda(monkeypatch):
    """Notes each capture's pool and stream, and the flags of each stream that is created."""
    seen = types.SimpleNamespace(captures=[], flags=[], stream=1, replays=0, is_capturing=False)

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            assert capture_error_mode == "thread_local"
            self.own_pool, seen.is_capturing = pool or object(), True
            seen.captures.append((self.own_pool, seen.stream))

        def capture_end(self):
            seen.is_capturing = False

        def pool(self):
            return self.own_pool

        def replay(self):
            seen.replays += 1

    @contextlib.contextmanager
    def stream(handle):
        before, seen.stream = seen.stream, handle
        try:
            yield
        finally:
            seen.stream = before

    def create(pointer, flags):
        pointer._obj.value = 1000
        return seen.flags.append(flags) or 0

    def current_stream(device):
        return types.SimpleNamespace(cuda_stream=seen.stream, query=lambda: True)

    stand_ins = {"CUDAGraph": Graph, "stream": stream, "current_stream": current_stream}
    stand_ins |= {"Stream": None, "ExternalStream": lambda handle, device: handle}
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    driver = types.SimpleNamespace(cuStreamCreate=create)
    monkeypatch.setattr(graphs.ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(graphs, "_by_stream", collections.defaultdict(weakref.WeakSet))
    graphs._private_stream.cache_clear()
    yield seen
    graphs._private_stream.cache_clear()


def step(kept, sizes, launch=lambda words: None):
    return kept.replayed(sizes, lambda into: "words", launch)


def test_ragged_batches_need_few_graphs_in_one_pool_and_on_a_private_stream(cuda):
    kept, counts = graphs.Graphs(CARD), np.random.default_rng(0).normal(20_000, 1500, 10_000)
    sizes = [graphs.rounded_up(int(count), 32) for count in counts]
    assert all(
        0 <= size - int(n) <= n / 4 and size % 32 == 0
        for size, n in zip(sizes, counts, strict=True)
    )
    assert sum(step(kept, size) for size in sizes) == cuda.replays > 9_980
    assert 2 < len(cuda.captures) <= 5
    for size in [*range(50)] * 3:
        step(kept, size)
    assert step(graphs.Graphs(CARD, 0), 5)  # another kernel's
    assert len(cuda.captures) == 9 and {stream for _, stream in cuda.captures} == {1000}
    assert len({pool for pool, _ in cuda.captures}) == 1 and cuda.flags == [1]


def test_a_pool_serves_one_stream_and_only_while_it_has_a_graph(cuda):
    step(kept := graphs.Graphs(CARD, 0), 5)
    with torch.cuda.stream(2):
        step(kept, 5)
    del kept
    gc.collect(), step(graphs.Graphs(CARD, 0), 5)
    assert len({pool for pool, _ in cuda.captures}) == 3


def test_a_capture_that_runs_out_of_memory_leaves_the_step_to_plain_launches(cuda):
    def launch(words):
        raise torch.OutOfMemoryError

    assert step(kept := graphs.Graphs(CARD, 0), 5)
    assert not step(kept, 6, launch) and not step(kept, 6) and not cuda.is_capturing
    assert len(cuda.captures) == 2 and cuda.stream == 1
    assert step(kept, 5) and cuda.replays == 2
