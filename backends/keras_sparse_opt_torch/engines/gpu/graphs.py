"""CUDA graphs: those that we record of a step's launches, and the user's that hold a step."""

import collections
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from keras_sparse_opt_torch.storage import is_capturing

_RESERVE = 2**16  # words, which is enough for a few thousand tables
_PATIENCE = 2  # the steps of one size that come before its graph
_MOST_GRAPHS = 8
_NON_BLOCKING = 1  # the stream doesn't wait for the default one

_capturing = threading.Lock()
# The graphs that share a pool of memory. torch can't use a pool again once they have all gone.
_by_stream = collections.defaultdict[Any, "weakref.WeakSet[Any]"](weakref.WeakSet)

# Pinned memory can't be allocated during a capture, and a graph reads it again at each replay. So
# some is kept ready, and a piece that a graph has taken is kept for good.
_unused: list[torch.Tensor] = []
_taken: list[torch.Tensor] = []


def pinned(words: list[int]) -> torch.Tensor:
    """The words in host memory, from which a copy to the card needn't wait."""
    if not is_capturing():
        if not _unused or len(_unused[0]) < max(_RESERVE // 2, 4 * len(words)):
            size = max(_RESERVE, 8 * len(words))
            _unused[:] = [torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=True)]
        return torch.tensor(words, dtype=torch.int64, device="cpu", pin_memory=True)
    if not _unused or len(_unused[0]) < len(words):
        raise RuntimeError(
            "Expected a step outside the CUDA graph before each capture, to set aside its memory. "
            "Received: too many steps in graphs since the last. Capture fewer at a time."
        )
    piece, _unused[0] = _unused[0][: len(words)], _unused[0][len(words) :]
    _taken.append(piece)
    return piece.copy_(torch.tensor(words, dtype=torch.int64, device="cpu"))


class Graphs:
    """The graphs of one kernel's steps: one for each size of batch that repeats, up to a few.

    Attributes:
        has_failed: A capture has raised, so no other is tried.
    """

    def __init__(self, device: torch.device, patience: int = _PATIENCE) -> None:
        self.device, self.patience, self._replaying = device, patience, threading.Lock()
        self._sights = collections.Counter[Hashable]()
        self._graphs: dict[Hashable, tuple[torch.Tensor, Callable[[], None]]] = {}
        self.has_failed = False

    def replayed(
        self,
        sizes: Hashable,
        upload: Callable[[torch.Tensor | None], torch.Tensor],
        launch: Callable[[torch.Tensor], None],
    ) -> bool:
        """Runs a step as a graph, or runs nothing and returns false.

        Args:
            sizes: All that the launches depend on, beside the words.
            upload: Puts the step's words on the card, in the tensor that it is given if any.
            launch: Takes those.
        """
        is_on_card = self.device.type == "cuda"
        key = sizes, torch.cuda.current_stream(self.device).cuda_stream if is_on_card else 0
        with self._replaying:
            if key in self._graphs:
                upload(self._graphs[key][0])
            elif self.has_failed or len(self._graphs) >= _MOST_GRAPHS:
                return False
            else:
                self._sights[key] += 1
                if self._sights[key] <= self.patience:
                    return False
                words = upload(None)
                try:
                    replay = recorded(functools.partial(launch, words), self.device)
                except (OSError, RuntimeError):  # as when torch's cached blocks fill the card
                    self.has_failed = True
                    return False
                self._graphs[key] = words, replay
            self._graphs[key][1]()
        return True


def rounded_up(places: int, span: int) -> int:
    """Adds at most a quarter, so that batches of many sizes need few graphs."""
    unit = max(2 ** places.bit_length() // 8, span)
    return -(-places // unit) * unit


def recorded(launches: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Runs nothing, and doesn't wait for the card. Triton's interpreter has no graphs."""
    if device.type != "cuda":
        return launches
    with _capturing:
        # Those that are replayed on one stream never overlap, and keep nothing in their memory.
        peers = _by_stream[device, torch.cuda.current_stream(device).cuda_stream]
        graph, peer = torch.cuda.CUDAGraph(), next(iter(peers), None)
        with torch.cuda.stream(_private_stream(device)):
            graph.capture_begin(peer and peer.pool(), capture_error_mode="thread_local")
            try:
                launches()
            finally:
                graph.capture_end()
        peers.add(graph)
    return graph.replay


@functools.cache
def _private_stream(device: torch.device) -> torch.cuda.Stream:
    """`torch.cuda.Stream()` hands out one of 32, on which another thread may be working.

    The device must be the current one.
    """
    torch.cuda.current_stream(
        device
    ).query()  # the driver needs the device's context in this thread
    handle = ctypes.c_void_p()
    if error := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
        raise RuntimeError(f"Expected a CUDA stream. Received: error {error} from the driver.")
    return torch.cuda.ExternalStream(handle.value, device)
