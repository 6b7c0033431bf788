"""Real replicas on the CPU. Each set-up is a script, since devices are fixed at start-up."""

import pickle
import socket

import pytest

import scenarios
from helpers import BACKEND, ROOT, finish, start_python

# The number of processes in each set-up.
SETUPS = {
    "jax": {"data": 1, "rows": 1, "columns": 1, "two processes": 2},
    "tensorflow": {"mirrored": 1, "two workers": 2},
    "torch": {"ddp": 2, "exchange": 2},
}[BACKEND]


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [str(each.getsockname()[1]) for each in sockets]
    for each in sockets:
        each.close()
    return ports


@pytest.fixture(scope="module")
def expected():
    return {name: scenarios.on_one_device(name) for name in scenarios.SCENARIOS}


@pytest.mark.parametrize("setup", SETUPS)
def test_equals_one_device(setup, expected, tmp_path):
    script, ports = ROOT / "tests" / f"on_{BACKEND}" / "replicas.py", ",".join(free_ports(2))
    ranks = range(SETUPS[setup])
    finish(*(start_python(script, setup, rank, ports, tmp_path) for rank in ranks))
    results = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in ranks]
    assert results[0].keys() & expected.keys()
    for name in results[0]:
        replicas = [replica for result in results for replica in result[name]]
        scenarios.assert_reproduced({**expected, **scenarios.BY_HAND}[name], replicas)
