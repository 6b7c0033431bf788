import torch


def makes_a_table(model, x, y, size=None):
    model.train_on_batch(x, y)
    with torch.profiler.profile(profile_memory=True) as profile:
        for _ in range(2):
            model.train_on_batch(x, y)
    largest = max(event.nbytes() for event in profile.profiler.kineto_results.events())
    return largest >= (size or model.weights[0].shape[0])
