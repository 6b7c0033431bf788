"""Records a release's files, pickles and examples, which every later version must take.

Run it with the released commit first on the path, once for each backend:

    export PYTHONPATH=RELEASE:RELEASE/backends:tests/support:tests
    KERAS_BACKEND=jax python tests/saved/release.py COMMIT

Each backend writes a third of the runs. A file that exists is never written again.
"""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np

import keras_sparse_opt as kso
from examples import EXAMPLE
from helpers import BACKEND, array, bag_data, bag_model, fit, lines
from saved import layouts

FOLDER = Path(__file__).parent
X, Y = bag_data()
BACKENDS = ["tensorflow", "jax", "torch"]

# The layouts, and the optimizers whose laziness a file must keep. Keras's own are attached.
RUNS = {
    **layouts.LAYOUTS,
    "lazy_adam": lambda: kso.LazyAdam(0.1),
    "default_adam": lambda: kso.Adam(0.1),
    "default_adamw": lambda: kso.AdamW(0.1, 0.5),
    "dense_adam": lambda: kso.Adam(0.1, lazy=False),
    "attached_adamw": lambda: keras.optimizers.AdamW(0.1, 0.5, use_ema=True),
    "attached_rmsprop": lambda: keras.optimizers.RMSprop(0.1),
}


def compiled(name):
    model = bag_model(pooled=name == "embedding_bag")
    model.compile(RUNS[name](), "mse")
    if name.startswith("attached"):
        kso.attach(model)
    return model


def new(path):
    if path.exists():
        sys.exit(f"{path} has been saved already.")
    return path


def save_run(folder, name):
    model = fit(compiled(name), layouts.X[:12], layouts.Y[:12])
    model.save(new(folder / f"{name}.{BACKEND}.keras"))
    if any(word in name for word in ("adam", "lion", "attached")):
        model.save_weights(new(folder / f"{name}.{BACKEND}.weights.h5"))
        new(folder / f"{name}.{BACKEND}.pickle").write_bytes(pickle.dumps(model))
    weights = map(array, layouts.second_half(model).weights)
    np.savez(new(folder / f"{name}.{BACKEND}.npz"), *weights)


def save_pickles(folder):
    model = bag_model()
    model.compile(kso.RMSprop(0.1, rho=0.5, lazy=False, gradient_accumulation_steps=2), "mse")
    fit(model, X[:12], Y[:12])
    classes = [value for value in map(vars(kso).get, kso.__all__) if isinstance(value, type)]
    rules = [c for c in classes if issubclass(c, kso.Optimizer) and c is not kso.Optimizer]
    functions = [getattr(kso.ops, name) for name in kso.ops.__all__]
    functions += [kso.attach, kso.exchange_rows, kso.from_keras, kso.warm_start]
    objects = {
        "optimizer": model.optimizer,
        "model": model,
        "row_gradient": kso.RowGradient(np.array([1, 1]), np.array([[3.0], [4.0]], "float32")),
        "summary": lines(model.optimizer),
        "rule": kso.RowwiseAdagrad(initial_accumulator_value=0.0).rule(),
        "warning": kso.DenseGradientWarning("dense"),
        "rules": {cls.__name__: cls(lazy=False).rule() for cls in rules},
        "unbuilt": [cls() for cls in rules],
        "names": [*classes, kso.layers.EmbeddingBag, *functions],
    }
    for name, value in objects.items():
        new(folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    np.savez(new(folder / "halfway.npz"), *map(array, model.weights))
    np.savez(new(folder / "end.npz"), *map(array, fit(model, X[12:], Y[12:]).weights))


def save_examples(folder):
    """Those of the manual. architecture.md is for contributors, and promises nothing."""
    root = Path(kso.__file__).parents[1]
    (folder / "examples").mkdir()
    for page in [root / "README.md", *(root / "docs").glob("*.md")]:
        blocks = [match[0] + "\n" for match in EXAMPLE.finditer(page.read_text())]
        if blocks and page.name != "architecture.md":
            (folder / "examples" / page.name).write_text("\n".join(blocks))


if __name__ == "__main__":
    (folder := FOLDER / sys.argv[1]).mkdir(exist_ok=True)
    for name in list(RUNS)[BACKENDS.index(BACKEND) :: 3]:
        save_run(folder, name)
    if BACKEND == "jax":
        save_pickles(folder)
        save_examples(folder)
