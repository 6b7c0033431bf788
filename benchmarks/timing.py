"""Clocks. Rivals take turns, so that a change in the machine's load falls on all of them."""

import ctypes
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

# Takes a number of steps, and returns the seconds that each one took.
Runner = Callable[[int], list[float]]

# With these, glibc keeps the memory that is freed. Otherwise each table-sized temporary is mapped
# anew, and its page faults can take most of a dense step.
HEAP_KEPT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
    "MALLOC_ARENA_MAX": "1",
}


def race(
    runners: Mapping[str, Runner], rounds: int = 5, seconds: float = 0.4, steps: int | None = None
) -> dict[str, float]:
    """The median milliseconds a step of each. A turn is `steps`, or about `seconds`."""
    warm = {name: min(run(3)) for name, run in runners.items()}
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            times[name] += run(steps or min(100, max(2, int(seconds / warm[name]))))
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def repeating(step: Callable[[Any], object], prepare: Callable[[], Any]) -> Runner:
    """Times `step(prepare())`, without the preparation."""

    def run(count: int) -> list[float]:
        times = []
        for _ in range(count):
            argument = prepare()
            start = time.perf_counter()
            step(argument)
            times.append(time.perf_counter() - start)
        return times

    return run


class MemoryWatch:
    """`peak` is the most bytes that the process has gained inside the scope, on Linux."""

    def __enter__(self) -> "MemoryWatch":
        ctypes.CDLL(None).malloc_trim(0)
        self.reset_peak()
        self._start = self._high_water_mark()
        return self

    def reset_peak(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")

    def __exit__(self, *error: object) -> None:
        self.peak = self._high_water_mark() - self._start

    def _high_water_mark(self) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def serve(sections: Mapping[str, Any]) -> None:
    """Runs the section that the command line names, for `measure`."""
    print(json.dumps(sections[sys.argv[1]](*map(int, sys.argv[2:]))))


def measure(
    backend: str,
    module: str,
    *arguments: object,
    timeout: float | None = None,
    python: str = sys.executable,
    **environment: str,
) -> dict[str, float]:
    """Runs a section in a process of its own, since Keras has one backend a process."""
    print(f"{backend}: {module}", *arguments, file=sys.stderr, flush=True)
    command = [python, "-m", f"benchmarks.{module}", *map(str, arguments)]
    environment = {**os.environ, "KERAS_BACKEND": backend, **environment}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])
