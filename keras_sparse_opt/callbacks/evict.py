"""Eviction during `fit`."""

from keras_sparse_opt.callbacks.periodic import Periodic
from keras_sparse_opt.core import checks
from keras_sparse_opt.eviction import evict, evictable


class Evict(Periodic):
    """Calls `kso.evict` during `fit`. The step isn't traced again.

    Args:
        idle_steps: The training steps that a row must have missed.
        every: The steps between two evictions, each of which reads all the keys. By default, a
            quarter of `idle_steps`.

    Attributes:
        freed: The rows that it has freed so far.
    """

    def __init__(self, idle_steps: int, every: int | None = None) -> None:
        self.idle_steps, self.freed = checks.at_least(1)("idle_steps", idle_steps), 0
        super().__init__(-(-self.idle_steps // 4) if every is None else every)

    def steps_taken(self) -> int:
        layers = [layer for layer, _ in evictable(self.model) if layer.trainable]
        return max((layer.steps_seen() for layer in layers), default=0)

    def act(self) -> None:
        self.freed += evict(self.model, self.idle_steps)
