"""Compiles JAX's step for an H100 that needn't be there, and reads the optimised program."""

import importlib.util
import os
from pathlib import Path

import jax
import keras
import numpy as np
import pytest
from jax.experimental import topologies

import hlo
import keras_sparse_opt as kso
from helpers import bag_data, bag_model

ROWS = 1_000_003
_TOOLKIT = Path(*importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations)
os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={_TOOLKIT}"

# What XLA would ask the card.
_H100 = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3_352 * 10**9,
    **{f"block_dim_limit_{a}": n for a, n in {"x": 2**31 - 1, "y": 65535, "z": 65535}.items()},
    **{f"thread_dim_limit_{a}": n for a, n in {"x": 1024, "y": 1024, "z": 64}.items()},
    "driver_version": '"13.0.0"',
    "runtime_version": '"12.8.0"',
    "compile_time_toolkit_version": '"12.8.0"',
    "dnn_version": '"9.10.0"',
    "cub_version": '"3.1.2"',
}


@pytest.fixture(scope="module")
def compile_for_the_card():
    card = " ".join(f"{name}: {value}" for name, value in _H100.items())
    config = (
        f'gpu_device_info {{ {card} }} platform_name: "CUDA" '
        f"device_description_str: {_H100['name']} dnn_version_info {{ major: 9 minor: 10 }}"
    )
    topology = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])

    def compiled(function, state, *others):
        arguments = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), (state, *others)
        )
        return jax.jit(function, donate_argnums=0).lower(*arguments).compile().as_text()

    return compiled


def update_of(optimizer, tables, count=2048, width=16):
    variables = [keras.Variable("zeros", (ROWS, width), name="embeddings") for _ in range(tables)]
    optimizer.build(variables)
    rows = kso.RowGradient(np.zeros(count, "int32"), np.zeros((count, width), "float32"))

    def update(state, gradients):
        return optimizer.stateless_apply(state[1], gradients, state[0])

    return (
        update,
        ([v.value for v in variables], [v.value for v in optimizer.variables]),
        [rows] * tables,
    )


@pytest.mark.parametrize("optimizer", [kso.Adagrad, kso.LazyAdam])
def test_26_tables(optimizer, compile_for_the_card):
    text = compile_for_the_card(*update_of(optimizer(), 26))
    executed = hlo.executed(text)
    assert 26 < len(executed) <= 250 and "while" not in executed
    assert hlo.large_results(text, ROWS) == []


def step_of(optimizer, **layer):
    model, (ids, _) = bag_model(ROWS, 8, **layer), bag_data(512)
    model.compile(optimizer)
    optimizer.build(model.trainable_variables)

    def loss(weights, ids):
        return (model.stateless_call(weights, [], ids)[0] ** 2).sum()

    def step(weights, state, ids):
        return optimizer.stateless_apply(state, jax.grad(loss)(weights, ids), weights)

    if isinstance(optimizer, kso.Optimizer | kso.LossScaleOptimizer):
        kso.attach(model)
        step = optimizer.training_step(step)
    state = [v.value for v in model.trainable_variables], [v.value for v in optimizer.variables]
    return lambda state, ids: step(*state, ids), jax.eval_shape(step, *state, ids), ids


CASES = {
    "plain": lambda: step_of(kso.RowwiseAdagrad()),
    "pooled": lambda: step_of(kso.Adagrad(clipnorm=1.0, table_l2=0.1), pooled=True),
    "deferred": lambda: step_of(kso.AdamW(lazy=False)),
    "loss scaling": lambda: step_of(kso.LossScaleOptimizer(kso.LazyAdam())),
    "16 bits": lambda: step_of(kso.LazyAdam(), dtype="bfloat16"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_whole_step_has_no_loop_and_copies_no_table(case, compile_for_the_card, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    text = compile_for_the_card(*CASES[case]())
    assert " while(" not in text and "callback" not in text
    assert hlo.large_results(text, ROWS) == []


def test_stock_keras_is_seen_to_write_whole_tables(compile_for_the_card):
    assert hlo.large_results(compile_for_the_card(*step_of(keras.optimizers.Adagrad())), ROWS)
