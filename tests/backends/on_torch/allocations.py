import itertools

import torch


def allocations(function):
    """In bytes, and negative for what is freed."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return [event.nbytes() for event in events]


def makes_a_table(model, x, y, size=None):
    def two_steps():
        for _ in range(2):
            model.train_on_batch(x, y)

    two_steps()
    return max(allocations(two_steps)) >= (size or model.weights[0].shape[0])


def peak_bytes(function):
    return max(itertools.accumulate(allocations(function)))
