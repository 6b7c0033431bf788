"""Runs the tests and a benchmark on a GPU, with whichever frameworks are installed."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterable

from benchmarks.publish import ROOT, publish, table

# The frameworks take memory as they need it, so that several processes can share the card.
_SHARED = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_HEADINGS = {"update": "Update: tables x rows x width, ids", "fit": "`fit` step: rows"}


def tests_pass(backends: Iterable[str], device: str, marks: str) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks]
    if importlib.util.find_spec("xdist"):  # most of the time goes to compilers, on the host
        command += ["-n", str(max(1, (os.cpu_count() or 1) // 2))]
    environment = {**os.environ, **_SHARED, "TEST_DEVICE": device, "OMP_NUM_THREADS": "1"}
    runs = [
        subprocess.Popen(command, cwd=ROOT, env={**environment, "KERAS_BACKEND": backend})
        for backend in backends
    ]
    return not any([run.wait() for run in runs])  # noqa: C419


def device_output(backend: str, *rows: int, seconds: float | None = None) -> tuple[list[str], bool]:
    """The lines that `benchmarks.device` has printed, and whether it came to its end."""
    command = [sys.executable, "-m", "benchmarks.device", *map(str, rows)]
    environment = {**os.environ, "KERAS_BACKEND": backend}
    try:
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, timeout=seconds)
    except subprocess.TimeoutExpired as error:
        return (error.stdout or b"").decode().splitlines(), False
    return done.stdout.decode().splitlines(), done.returncode == 0


def tables_of(lines: Iterable[str]) -> str:
    tables: dict[str, dict[str, dict[str, str]]] = {}
    whole = (line for line in lines if line.startswith('["') and line.endswith("]"))
    for name, row, column, value in map(json.loads, whole):
        cell = value if isinstance(value, str) else f"{value:.{3 if value < 1 else 2}f}"
        tables.setdefault(name, {}).setdefault(row, {})[column] = cell
    texts = []
    for name, rows in tables.items():
        columns = dict.fromkeys(column for cells in rows.values() for column in cells)
        body = [[row, *(cells.get(c, "-") for c in columns)] for row, cells in rows.items()]
        texts.append(table([_HEADINGS[name], *columns], body))
    return "\n\n".join(texts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["torch", "jax", "tensorflow"])
    parser.add_argument("--rows", nargs="+", type=int, default=[10**6, 10**7, 5 * 10**7])
    parser.add_argument("--seconds", type=float, default=300, help="for each backend's timings")
    parser.add_argument("--no-tests", action="store_true", help="only the benchmark")
    parser.add_argument("--telling", action="store_true", help="only the first stage of tests")
    parser.add_argument("--cpu", action="store_true", help="rehearse where there is no GPU")
    arguments = parser.parse_args()

    installed = [backend for backend in arguments.backends if importlib.util.find_spec(backend)]
    cards = {backend: "".join(device_output(backend)[0][-1:]) for backend in installed}
    cards = {backend: card for backend, card in cards.items() if card or arguments.cpu}
    if not cards:
        print(f"Expected a GPU. Received: none that {installed} can see. Install a CUDA build.")
        return 1
    device = "cpu" if arguments.cpu else "gpu"
    is_well = arguments.no_tests or tests_pass(cards, device, "telling")
    if arguments.telling or not is_well:
        return int(not is_well)
    is_well = arguments.no_tests or tests_pass(cards, device, "not heavy and not telling")
    for backend, card in cards.items():
        lines, has_ended = device_output(backend, *arguments.rows, seconds=arguments.seconds)
        text = f"Milliseconds on {backend}, with an {card or 'absent GPU'}:\n\n{tables_of(lines)}"
        is_whole = has_ended and "| failed" not in text
        if is_whole and card:
            publish(f"gpu {backend}", text)
        else:
            print(f"\n{text}\n" + ("" if has_ended else "\nThe other timings failed or ran late."))
        is_well &= is_whole
    return int(not is_well)


if __name__ == "__main__":
    sys.exit(main())
