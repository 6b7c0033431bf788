import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Machine code for tiny programs isn't worth optimising. XLA's own passes still run.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # the one that counts its bytes
os.environ.pop("KERAS_SPARSE_OPT_PATH", None)

import keras
import pytest
from hypothesis import settings

BACKEND = keras.backend.backend()

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# These import their framework, and a run needs only the one that it is for.
collect_ignore = [name for name in ("tensorflow", "jax", "torch") if name != BACKEND]
collect_ignore = [f"backends/on_{name}" for name in collect_ignore]


def pytest_report_header():
    return f"Keras backend: {BACKEND}"


def pytest_collection_modifyitems(config, items):
    def applies(item):
        return all(BACKEND in mark.args for mark in item.iter_markers("only"))

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = [item for item in items if applies(item)]


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """The frameworks keep millions of objects, which each collection and each scan would walk."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def force(monkeypatch):
    return lambda path: monkeypatch.setenv("KERAS_SPARSE_OPT_PATH", path)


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
    monkeypatch.setattr("keras_sparse_opt.training.history.LENGTH", 8)
