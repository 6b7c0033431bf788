"""Installs the project into three clean environments, with one framework each, and trains there.

Two get the wheel, and one gets the checkout's last commit through a git URL. Each then
uninstalls it, and resumes a model that was detached.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent.resolve()
BACKENDS = ("jax", "tensorflow", "torch")

TRAIN = """
import importlib.util, sys
import keras, numpy as np
import keras_sparse_opt as kso

assert kso.__file__.startswith(sys.prefix)
assert [n for n in ("jax", "tensorflow", "torch") if importlib.util.find_spec(n)] == sys.argv[1:]
model = keras.Sequential([keras.layers.Embedding(100_000, 8), keras.layers.Dense(1)])
model.compile(kso.Adagrad(0.1), "mse")
losses = model.fit(np.arange(64), np.ones((64, 1)), epochs=5, verbose=0).history["loss"]
assert losses[-1] < losses[0] / 2
assert model.optimizer.summary()[0][1:3] == ("rows", "fused")

model = keras.Sequential([keras.layers.Embedding(300_000, 8), keras.layers.Dense(1)])
model.compile(keras.optimizers.AdamW(0.1), "mse")
kso.attach(model)
model.fit(np.arange(64), np.ones((64, 1)), verbose=0)
assert model.optimizer.summary()[0].idle_rows == "deferred"
kso.detach(model)
model.save("detached.keras")
model.train_on_batch(np.arange(8), np.ones((8, 1)))
np.save("expected.npy", model.get_weights()[0])
"""

RESUME = """
import importlib.util
import keras, numpy as np

# The folder stays behind, for numba's cache in it.
assert not getattr(importlib.util.find_spec("keras_sparse_opt"), "origin", None)
model = keras.saving.load_model("detached.keras")
model.train_on_batch(np.arange(8), np.ones((8, 1)))
assert model.optimizer.iterations.numpy() == 3
np.testing.assert_allclose(model.get_weights()[0], np.load("expected.npy"), 1e-6, 1e-6)
"""


def run(*command, **options):
    subprocess.run([str(part) for part in command], check=True, **options)


def build_wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ROOT)
    (wheel,) = Path(folder).glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    packages = {"keras_sparse_opt", *(f"keras_sparse_opt_{backend}" for backend in BACKENDS)}
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == packages
    assert {f"{package}/py.typed" for package in packages} <= set(names)
    return wheel


def train_in_a_clean_environment(backend, source):
    with tempfile.TemporaryDirectory() as folder:
        uv, python = [sys.executable, "-m", "uv", "--quiet"], Path(folder) / "bin" / "python"
        run(*uv, "venv", "--python", sys.executable, folder)
        wanted = [f"keras-sparse-opt[{backend}] @ {source}"] + ["torch==2.13.0"] * (
            backend == "torch"
        )
        run(*uv, "pip", "install", "--python", python, *wanted)
        options = {"cwd": folder, "env": {**os.environ, "KERAS_BACKEND": backend}}
        run(python, "-c", TRAIN, backend, **options)
        run(*uv, "pip", "uninstall", "--python", python, "keras-sparse-opt")
        run(python, "-c", RESUME, **options)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        wheel = build_wheel(folder).as_uri()
        git = f"git+{ROOT.as_uri()}"
        for backend, source in zip(BACKENDS, (git, wheel, wheel), strict=True):
            print(f"{backend}, from {source}", flush=True)
            train_in_a_clean_environment(backend, source)
