"""Programs and pickles that were made for a release keep working."""

import functools
import json
import pickle

import numpy as np
import pytest

import keras_sparse_opt as kso
from helpers import BACKEND, assert_close, bag_model, fit, table
from saved.release import FOLDER, X, Y, parameters

RELEASE = FOLDER / "bf15ff5"
SIGNATURES = json.loads((RELEASE / "signatures.json").read_text())


def unpickled(name):
    return pickle.loads((RELEASE / f"{name}.pickle").read_bytes())


def arrays(name):
    with np.load(RELEASE / f"{name}.npz") as saved:
        return list(saved.values())


def breaks(released, today):
    """The released parameters that have moved or changed, and any new one that must be passed."""
    names = [name for name, _, _ in released]
    by_position = [each for each in released if each[1] == "POSITIONAL_OR_KEYWORD"]
    moved = [each for index, each in enumerate(by_position) if today[index : index + 1] != [each]]
    required = [
        each for each in today if each[0] not in names and each[2] is None and "VAR" not in each[1]
    ]
    return [*moved, *(each for each in released if each not in today), *required]


def test_the_public_signatures_hold():
    assert len(SIGNATURES) > 200
    for name, released in SIGNATURES.items():
        today = parameters(functools.reduce(getattr, name.split("."), kso))
        assert breaks(released, today) == [], name


@pytest.mark.parametrize(
    "changed",
    [lambda b=1, a=0: 0, lambda a=0, b=2: 0, lambda a=0: 0, lambda a=0, b=1, *, c: 0],
    ids=["order", "default", "removed", "required"],
)
def test_a_changed_signature_is_noticed(changed):
    assert breaks(parameters(lambda a=0, b=1: 0), parameters(changed))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["model", "optimizer"])
def test_a_pickled_run_resumes(name):
    model = unpickled("model") if name == "model" else bag_model()
    if name == "optimizer":
        model.set_weights(arrays("halfway"))
        model.compile(unpickled("optimizer"), "mse")
    model.jit_compile = BACKEND == "jax"
    assert type(model.optimizer) is kso.RMSprop
    for variable, expected in zip(fit(model, X[12:], Y[12:]).weights, arrays("end"), strict=True):
        assert_close(variable, expected)


def test_a_pickled_row_gradient_and_rule():
    class Own(kso.RowwiseAdagrad):
        def rule(self):
            return unpickled("rule")

    gradient, variable = unpickled("row_gradient"), table()
    assert (type(gradient), type(Own().rule())) == (kso.RowGradient, kso.Rule)
    Own(0.1).apply([gradient], [variable])
    assert_close(variable, [1, 0.9, 1, 1, 1])


def test_a_pickled_summary_and_warning():
    line = unpickled("summary")[0]
    assert (line.name, line.update, line.state_bytes) == ("bags/items/embeddings", "rows", 800)
    assert type(unpickled("warning")) is kso.DenseGradientWarning
