"""Compiles the GPU kernel for cards that needn't be there, and reads what the compiler made."""

import re
import subprocess
import types
import weakref

import numpy as np
import pytest
import triton
from triton.backends.compiler import GPUTarget

import keras_sparse_opt as kso
from catalog import every_variant, make
from helpers import bag_data, bag_model, fit, lines, table
from keras_sparse_opt.gpu import emit, skeleton
from keras_sparse_opt.runtime.backend import current_backend


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled(request, monkeypatch, tmp_path):
    """The names of the kernels that a step would launch. Each is checked, and none is run."""

    def compile_only(launcher, programs, *arguments, across=1):
        result = launcher.function.warmup(
            *arguments, *launcher.constants, grid=(1,), **launcher.options
        )
        (file := tmp_path / "emit.cubin").write_bytes(result.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file])
        # The assembler may give up two registers, to fit one more block on a core.
        assert sum(map(int, re.findall(rb"(?:STACK|LOCAL):(\d+)", usage))) <= 8, "it spills"
        assert not re.search(r"\b(atom|red)\.", result.asm["ptx"])
        names[result.name] = result.asm["ptx"]

    names, engine = {}, current_backend().engines[0]
    driver = types.SimpleNamespace(
        get_current_device=lambda: request.param,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    triton.runtime.driver.set_active(driver)
    monkeypatch.setattr(emit.Launcher, "__call__", compile_only)
    monkeypatch.setattr("keras_sparse_opt_torch.engines.gpu.trial.agrees", lambda *arguments: True)
    monkeypatch.setattr(engine, "device_type", "cpu")
    monkeypatch.setattr(engine, "by_formula", weakref.WeakKeyDictionary())
    return names


def step(optimizer, dtype="float32"):
    variables = [table(np.ones((9, 64)), dtype)]
    optimizer.apply([kso.RowGradient([1, 1], np.ones((2, 64)))], variables)
    assert lines(optimizer)[0].path == "fused"


@every_variant
def test_every_rule(variant, compiled):
    step(make(variant))
    assert compiled.keys() == {"make_keys", "sum_chunks", "join_chunks", "step_sorted"}
    assert "st.global.v4" in compiled["step_sorted"]  # 16 bytes at a time


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_dtypes(dtype, compiled):
    step(make("Adam"), dtype)
    assert "step_sorted" in compiled


@pytest.mark.parametrize("pooled", [False, True])
def test_deferred_steps(pooled, compiled):
    model = bag_model(width=64, pooled=pooled)
    model.compile(make("AdamW", lazy=False, clipnorm=1.0 if pooled else None, table_l2=0.1), "mse")
    kso.attach(model)
    fit(model, *bag_data(8))
    assert {"step_sorted", "step_listed", "pool" if pooled else "look_up"} <= compiled.keys()


def test_a_tile_that_is_too_large_is_seen_to_spill(compiled, monkeypatch):
    monkeypatch.setattr(emit, "_TILE", 2048)
    monkeypatch.setattr(current_backend().engines[0], "by_program", {})
    with pytest.raises(AssertionError, match="it spills"):
        step(make("RowwiseAdam"))


def test_amds_back_end_takes_the_options():
    from triton.backends.amd.compiler import HIPOptions

    driver = types.SimpleNamespace(get_current_target=lambda: GPUTarget("hip", "gfx942", 64))
    triton.runtime.driver.set_active(driver)
    options = emit.Launcher(skeleton.make_keys, 1).options
    assert options.keys() <= HIPOptions.__dataclass_fields__.keys()
