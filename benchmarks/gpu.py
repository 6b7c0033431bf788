"""Runs the parity tests and a benchmark on a GPU, with whichever frameworks are installed."""

import argparse
import importlib.util
import os
import subprocess
import sys
import time

from benchmarks.publish import ROOT, table
from benchmarks.timing import measure

_SECONDS = 470
# The frameworks share the card while their tests run.
_SHARED = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


def start_tests(backend: str) -> subprocess.Popen[bytes]:
    files = ["tests/rules", "tests/runtime/test_known_faults.py", "tests/training/test_options.py"]
    command = [sys.executable, "-m", "pytest", "-q", *files, "-k", "native or under_xla"]
    return subprocess.Popen(
        command, cwd=ROOT, env={**os.environ, **_SHARED, "KERAS_BACKEND": backend}
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["torch", "jax", "tensorflow"])
    parser.add_argument("--rows", nargs="+", type=int, default=[10**6, 10**7, 5 * 10**7])
    parser.add_argument("--no-tests", action="store_true", help="only the benchmark")
    parser.add_argument("--cpu", action="store_true", help="rehearse where there is no GPU")
    arguments = parser.parse_args()
    deadline = time.monotonic() + _SECONDS

    installed = [backend for backend in arguments.backends if importlib.util.find_spec(backend)]
    cards = {backend: measure(backend, "device", "card")["name"] for backend in installed}
    cards = {backend: card or "no GPU" for backend, card in cards.items() if card or arguments.cpu}
    if not cards:
        print(f"Expected a GPU. Received: none that {installed} can see. Install a CUDA build.")
        return 1
    tests = [] if arguments.no_tests else [start_tests(backend) for backend in cards]
    failures = sum(process.wait() != 0 for process in tests)

    results: dict[str, dict[int, dict[str, float]]] = {backend: {} for backend in cards}
    for rows in arguments.rows:
        for backend in cards:
            try:
                left = deadline - time.monotonic()
                results[backend][rows] = measure(backend, "device", "size", rows, timeout=left)
            except subprocess.TimeoutExpired:
                print(f"Out of time for {backend} at {rows:,} rows. Pass --backends and --rows.")
    for backend, by_size in results.items():
        names = dict.fromkeys(name for times in by_size.values() for name in times)
        cells = [
            [name, *(f"{t[name]:.2f}" if t.get(name) else "no memory" for t in by_size.values())]
            for name in names
        ]
        header = [f"{backend}, {cards[backend]} (ms)", *(f"{rows:,} rows" for rows in by_size)]
        print(f"\n{table(header, cells)}")
    return failures


if __name__ == "__main__":
    sys.exit(main())
