"""Clocks. Rivals take turns, so that a change in the machine's load falls on all of them."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

# Takes a number of steps, and returns the seconds that each one took.
Runner = Callable[[int], list[float]]


def race(runners: Mapping[str, Runner], rounds: int = 5, seconds: float = 0.4) -> dict[str, float]:
    """The median milliseconds a step of each, over turns of about `seconds`."""
    steps = {name: min(100, max(3, int(seconds / min(run(4))))) for name, run in runners.items()}
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            times[name] += run(steps[name])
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
