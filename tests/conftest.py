import collections
import functools
import gc
import itertools
import os
import tempfile
import traceback
from importlib import metadata
from unittest import mock

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Machine code for tiny programs isn't worth optimising. XLA's own passes still run.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + (
    " --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    " --xla_cpu_parallel_codegen_split_count=1"
)
programs = tempfile.TemporaryDirectory()  # many tests compile the same ones
os.environ.update(
    JAX_COMPILATION_CACHE_DIR=programs.name,
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    JAX_TRACEBACK_IN_LOCATIONS_LIMIT="0",
)
os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # the one that counts its bytes
os.environ.pop("KERAS_SPARSE_OPT_PATH", None)

# "cpu"; "gpu"; or "interpreter", where Triton's interpreter runs the GPU kernel on the CPU.
DEVICE = os.environ.setdefault("TEST_DEVICE", "cpu")
if DEVICE != "gpu":
    os.environ.update(KERAS_TORCH_DEVICE="cpu", JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="-1")
os.environ["TRITON_INTERPRET"] = str(int(DEVICE == "interpreter"))

import keras
import numpy as np
import pytest
from hypothesis import settings

BACKEND = keras.backend.backend()
# Which of a test's cases run: "all"; "turns", as `shared_out` says; or "few", a quarter of them.
CASES = os.environ.get("CASES", "turns")

if BACKEND == "tensorflow" and DEVICE != "gpu":
    import tensorflow as tf
    from tensorflow.python.util import tf_stack

    tf.config.set_visible_devices([], "GPU")  # Apple's is no CUDA device
    # Noting each op's Python stack is a tenth of a trace.
    tf_stack.extract_stack = functools.cache(tf_stack.extract_stack)
if BACKEND == "jax" and DEVICE == "cpu":
    import jax
    from jax._src.interpreters import mlir

    # Making a context for each tiny program is a seventh of its cost.
    mlir.make_ir_context = functools.cache(mlir.make_ir_context)
if BACKEND == "jax" and DEVICE == "cpu" and metadata.version("jax").startswith("0.10."):
    # The older emitters compile in half the time. XLA reads its flags once, at the first program.
    flags = os.environ["XLA_FLAGS"] + " --xla_cpu_use_fusion_emitters=false"
    with mock.patch.dict(os.environ, XLA_FLAGS=flags):
        jax.jit(lambda: 0)()
if DEVICE == "interpreter":
    import interpreter

    interpreter.install()

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# These import their framework, and a run needs only the one that it is for.
collect_ignore = [name for name in ("tensorflow", "jax", "torch") if name != BACKEND]
collect_ignore = [f"backends/on_{name}" for name in collect_ignore]
# These need heavy installs, so their make targets name them.
collect_ignore += ["compilers", "exports", "libraries"]
collect_ignore += ["gpu"] * (DEVICE == "cpu" or BACKEND != "torch")
collect_ignore += ["cpu"] * (DEVICE != "cpu")


def pytest_configure(config):
    """In pyproject.toml, this would import the framework before the device is chosen above."""
    config.addinivalue_line("filterwarnings", "error::keras_sparse_opt.DenseGradientWarning")


def pytest_report_header():
    return f"Keras backend: {BACKEND}, device: {DEVICE}"


def pytest_collection_modifyitems(config, items):
    def applies(item):
        if DEVICE != "cpu" and item.get_closest_marker("cpu"):
            return False
        return all(BACKEND in mark.args for mark in item.iter_markers("only"))

    def group_of(item):
        """The cases of one test on one path. Some of each run, unless no model gets that path."""
        given = item.callspec.params if hasattr(item, "callspec") else {}
        path = given.get("path", given.get("forced"))
        return getattr(item, "function", None), given.get("xla"), path

    def is_its_turn(item):
        """A trace takes ten times as long as a step on torch, so torch runs every case."""
        is_shared = BACKEND != "torch" and item.get_closest_marker("shared_out")
        if CASES == "all" or not hasattr(item, "callspec") or not (is_shared or CASES == "few"):
            return True
        if any(map(item.get_closest_marker, ("only", "everywhere", "heavy"))) and CASES != "few":
            return True
        group = group_of(item)
        is_optional = group[2] == "portable" or (group[2], CASES) == ("native", "few")
        # The sum of a count's digits, unlike the count, doesn't follow any one parameter.
        turn = sum(map(int, np.base_repr(next(turns[group]), 4))) % 4
        return turn == (BACKEND == "jax" and totals[group] > 1) + 2 * is_optional

    totals = collections.Counter(map(group_of, items))
    turns = collections.defaultdict(itertools.count)
    chosen = [applies(item) and is_its_turn(item) for item in items]
    config.hook.pytest_deselected(items=[i for i, c in zip(items, chosen, strict=True) if not c])
    items[:] = itertools.compress(items, chosen)


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """The frameworks keep millions of objects, which each collection and each scan would walk."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=DEVICE != "cpu" and BACKEND == "torch")
def no_quiet_fallback(request, monkeypatch):
    """A GPU kernel that fails leaves the step to the native path, and most tests would pass."""
    from keras_sparse_opt_torch.engines.gpu import trial

    def agrees(*arguments, real=trial.agrees):
        try:
            assert real(*arguments), "the GPU kernel disagrees with the native path"
        except Exception:
            pytest.fail(traceback.format_exc())
        return True

    if not request.node.get_closest_marker("falls_back"):
        monkeypatch.setattr(trial, "agrees", agrees)


@pytest.fixture
def force(monkeypatch):
    def force(path):
        if (path, DEVICE) == ("fused", "gpu") and BACKEND != "torch":
            pytest.skip("on a GPU, torch alone has a kernel")
        monkeypatch.setenv("KERAS_SPARSE_OPT_PATH", path)

    return force


@pytest.fixture(params=["portable", "native", "fused"])
def path(request, force):
    force(request.param)
    return request.param


@pytest.fixture
def x64():
    """Lets JAX make float64 arrays. Keras's own `x64_mode` stays at its default."""
    if BACKEND != "jax":
        yield
        return
    import jax

    with jax.enable_x64():
        yield


@pytest.fixture
def policy():
    yield keras.config.set_dtype_policy
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def always_pooled(monkeypatch):
    """However small the batch."""
    monkeypatch.setattr("keras_sparse_opt.core.pooled.SMALL_BATCH", 0)


@pytest.fixture
def short_history(monkeypatch):
    """So that a few steps go round it."""
    monkeypatch.setattr("keras_sparse_opt.deferred.history.LENGTH", 8)


@pytest.fixture
def real_sizes(monkeypatch):
    """Small tables are stepped whole, as they are for a user."""
    from helpers import SMALLEST_DEFERRED, current_backend

    monkeypatch.setattr(current_backend().steps, "smallest_table", SMALLEST_DEFERRED)


@pytest.fixture
def always_logged(monkeypatch):
    """Accumulation lists its ids, however small the table."""
    monkeypatch.setattr("keras_sparse_opt.training.accumulation.SMALL_TABLE", 0)
