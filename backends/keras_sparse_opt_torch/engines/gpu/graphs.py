"""CUDA graphs: those that we record of a step's launches, and the user's that hold a step."""

from collections.abc import Callable

import torch

from keras_sparse_opt_torch.storage import is_capturing

_RESERVE = 2**16  # words, which is enough for a few thousand tables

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


def stream_of(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


def recorded(launches: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Runs nothing, and doesn't wait for the card. Triton's interpreter has no graphs."""
    if device.type != "cuda":
        return launches
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream(device)):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launches()
        finally:
            graph.capture_end()
    return graph.replay
