"""What can be shown of the path for accelerators without one."""

import collections

import keras
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import keras_sparse_opt as kso
from catalog import every_class, make
from helpers import array, lines, table
from test_rules import SHAPES, check_against_oracle


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.devices = collections.Counter(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.calls[function.overloadpacket.__name__] += 1
        tensors = [x for x in keras.tree.flatten([args, result]) if isinstance(x, torch.Tensor)]
        self.devices |= {tensor.device.type for tensor in tensors}
        return result


def step_on_meta(variant, dtype="float32", **options):
    """A meta tensor has no values, so reading one on the host raises."""
    with keras.device("meta"):
        optimizer = make(variant, **options)
        big = keras.Variable("ones", (100_000, 8), dtype, name="embeddings")
        big.constraint = keras.constraints.UnitNorm(axis=1) if optimizer.lazy else None
        variables = [
            big,
            keras.Variable("ones", (9, 8), name="embeddings"),
            keras.Variable("ones", (8,)),
        ]
        optimizer.build(variables)
        ids = torch.zeros(32, dtype=torch.int64, device="meta")
        rows = kso.RowGradient(ids, torch.ones(32, 8, device="meta"))
        gradients = [rows, rows, torch.ones(8, device="meta")]
        with Recorder() as recorder:
            optimizer.apply(gradients)
    assert recorder.devices == {"meta"}
    assert recorder.calls["index_copy_"] > 0
    assert lines(optimizer)[0][1:3] == ("rows", "native")


@every_class
def test_no_synchronisation_and_no_transfer(variant):
    step_on_meta(variant)


@pytest.mark.parametrize(
    "options",
    [
        {"clipnorm": 1.0},
        {"clipvalue": 1.0},
        {"global_clipnorm": 1.0},
        {"weight_decay": 0.1},
        {"loss_scale_factor": 2.0},
        {"use_ema": True},
        {"learning_rate": keras.optimizers.schedules.CosineDecay(0.1, 10)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_nor_with_the_options(options):
    step_on_meta("Adam", "bfloat16", **options)


@every_class
def test_the_padded_route_gives_the_right_numbers(variant, force, monkeypatch):
    force("native")
    monkeypatch.setattr("keras_sparse_opt_torch.rows.is_on_host", lambda tensor: False)
    check_against_oracle(make(variant, clipnorm=2.0), "native", SHAPES)


def test_launches_do_not_grow_with_the_number_of_small_variables():
    def calls(count):
        variables, optimizer = (
            [keras.Variable("ones", (3, i + 1)) for i in range(count)],
            kso.Adam(),
        )
        optimizer.build(variables)
        gradients = [torch.ones_like(variable.value) for variable in variables]
        with Recorder() as recorder:
            optimizer.apply(gradients)
        return recorder.calls

    assert calls(2) == calls(40)
    assert calls(2)["_foreach_copy_"] == 1


def test_deterministic_when_asked(force, monkeypatch):
    force("native")
    monkeypatch.setattr("keras_sparse_opt_torch.rows.is_on_host", lambda tensor: False)
    random = np.random.default_rng(0)
    gradient = kso.RowGradient(random.integers(50, size=20_000), random.normal(size=(20_000, 16)))

    def run():
        variable = table(np.ones((100, 16)))
        kso.Adam(0.1).apply([gradient], [variable])
        return array(variable)

    torch.use_deterministic_algorithms(True)  # an op with no deterministic form now raises
    try:
        assert (run() == run()).all()
    finally:
        torch.use_deterministic_algorithms(False)
