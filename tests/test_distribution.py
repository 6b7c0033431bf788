"""Real replicas on the CPU. Each set-up is a script, since devices are fixed at start-up."""

import pickle

import pytest

import scenarios
from helpers import BACKEND, ROOT, finish, free_ports, start_python

TRAINED, BY_HAND = list(scenarios.SCENARIOS), list(scenarios.STEPS)

# The number of processes in each set-up, and what it must run.
SETUPS = {
    "jax": {
        "data": (1, TRAINED + BY_HAND),
        "rows": (1, TRAINED),
        "columns": (1, TRAINED[:3]),
        "two processes": (2, TRAINED[:2]),
    },
    "tensorflow": {"mirrored": (1, TRAINED + BY_HAND), "two workers": (2, TRAINED[:3] + BY_HAND)},
    "torch": {"ddp": (2, TRAINED + BY_HAND), "exchange": (2, TRAINED + BY_HAND)},
}[BACKEND]


@pytest.fixture(scope="module")
def expected():
    return {name: scenarios.on_one_device(name) for name in scenarios.SCENARIOS}


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.heavy
def test_equals_one_device(setup, expected, tmp_path):
    script, ports = (
        ROOT / "tests" / "backends" / f"on_{BACKEND}" / "replicas.py",
        ",".join(free_ports(2)),
    )
    ranks, names = range(SETUPS[setup][0]), SETUPS[setup][1]
    finish(*(start_python(script, setup, rank, ports, tmp_path) for rank in ranks))
    results = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in ranks]
    assert [list(result) for result in results] == [names] * len(ranks)
    for name in names:
        replicas = [replica for result in results for replica in result[name]]
        assert len(replicas) >= 2
        scenarios.assert_reproduced({**expected, **scenarios.BY_HAND}[name], replicas)
