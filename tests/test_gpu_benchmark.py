"""`make gpu` keeps what it has measured when something fails."""

import json
import subprocess

import pytest

from benchmarks import device, gpu

pytestmark = pytest.mark.only("torch")


def test_a_timing_that_fails_costs_its_own_cell_alone(monkeypatch, capsys):
    def full():
        raise RuntimeError("CUDA out of memory")

    takes = {"first": lambda: 1.5, "broken": lambda: 1 / 0, "full": full, "last": lambda: 0.25}
    monkeypatch.setattr(device, "_cells", lambda sizes: [("fit", "1M", *t) for t in takes.items()])
    device.main([])
    text = gpu.tables_of(capsys.readouterr().out.splitlines())
    assert text.endswith("| 1M | 1.50 | failed | no memory | 0.250 |")


def test_a_run_that_is_stopped_keeps_its_timings(monkeypatch):
    def run(command, timeout, **options):
        line = json.dumps(["fit", "1M", "ours", 2.0]).encode()
        raise subprocess.TimeoutExpired(command, timeout, output=line + b"\n" + line[:9])

    monkeypatch.setattr(subprocess, "run", run)
    lines, has_ended = gpu.device_output("torch", 1, seconds=1)
    assert not has_ended and gpu.tables_of(lines).endswith("| 1M | 2.00 |")
