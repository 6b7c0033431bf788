"""Records what a release must go on honouring: its pickles and its public signatures.

Run it with the released commit first on the path, and that commit's name as the argument:

    export PYTHONPATH=RELEASE:RELEASE/backends:tests/support
    KERAS_BACKEND=jax python tests/saved/release.py COMMIT

A folder that exists is never written again.
"""

import inspect
import json
import pickle
import sys
from pathlib import Path

import numpy as np

import keras_sparse_opt as kso
from helpers import array, bag_data, bag_model, fit, lines

FOLDER = Path(__file__).parent
X, Y = bag_data()


def signatures():
    """The name, kind and default of each parameter, for all our public functions and classes."""
    found = {name: getattr(kso, name) for name in kso.__all__}
    found.update({f"ops.{name}": getattr(kso.ops, name) for name in kso.ops.__all__})
    for name, value in list(found.items()):
        members = inspect.getmembers(value, inspect.isroutine) if inspect.isclass(value) else ()
        for member, method in members:
            if not member.startswith("_"):
                found[f"{name}.{member}"] = method
    return {
        name: parameters(value)
        for name, value in found.items()
        if callable(value) and str(getattr(value, "__module__", "")).startswith("keras_sparse_opt")
    }


def parameters(function):
    if inspect.isclass(function) and issubclass(function, Warning):
        return []
    # Keras gives its optimizers a `__new__` on torch, which hides the signature.
    is_optimizer = inspect.isclass(function) and hasattr(function, "apply_gradients")
    signature = inspect.signature(function.__init__ if is_optimizer else function)
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in signature.parameters.values()
    ]


if __name__ == "__main__":
    folder = FOLDER / sys.argv[1]
    folder.mkdir()
    rows = [f" {json.dumps(name)}: {json.dumps(each)}" for name, each in signatures().items()]
    (folder / "signatures.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")

    model = bag_model()
    model.compile(kso.RMSprop(0.1, rho=0.5, lazy=False, gradient_accumulation_steps=2), "mse")
    fit(model, X[:12], Y[:12])
    objects = {
        "optimizer": model.optimizer,
        "model": model,
        "row_gradient": kso.RowGradient(np.array([1, 1]), np.array([[3.0], [4.0]], "float32")),
        "summary": lines(model.optimizer),
        "rule": kso.RowwiseAdagrad(initial_accumulator_value=0.0).rule(),
        "warning": kso.DenseGradientWarning("dense"),
    }
    for name, value in objects.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    np.savez(folder / "halfway.npz", *map(array, model.weights))
    np.savez(folder / "end.npz", *map(array, fit(model, X[12:], Y[12:]).weights))
