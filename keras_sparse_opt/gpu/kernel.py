"""A rendered program in the skeleton, with the sizes of its tiles."""

import functools
from typing import Any, Literal, TypeAlias

import triton
import triton.language as tl

from keras_sparse_opt.gpu import skeleton
from keras_sparse_opt.gpu.emit import Layout, tile_step
from keras_sparse_opt.program.nodes import Program

# The first two write: to rows that may repeat, and to rows that don't. See `Engine.read`.
Mode: TypeAlias = Literal["sorted", "listed", "look_up", "sum", "dot", "square"]

# The elements in a tile, unless one row has more, and in one warp. On an H100 no other size from
# 128 to 1,024 elements, on one to four warps, was faster.
_TILE = 256
_LONG = 100  # a program of more nodes needs twice the warps, or its registers spill
# Each operation is rounded by itself and denormal numbers are kept, as on the other paths.
# AMD's back end keeps them by itself, and refuses the option.
_EXACT = {"enable_fp_fusion": False}
_EXACT_ON_NVIDIA = {**_EXACT, "enable_reflect_ftz": False}


class Launcher:
    """One of the skeleton's kernels, on one device. Its tensors must be aligned to 16 bytes."""

    def __init__(self, function: Any, warps: int, *constants: Any) -> None:
        self.function, self.warps, self.constants = function, warps, constants
        self.compiled: Any = None

    @property
    def options(self) -> dict[str, Any]:
        is_compiled = isinstance(self.function, triton.JITFunction)  # and not interpreted
        target = triton.runtime.driver.active.get_current_target().backend if is_compiled else None
        return {"num_warps": self.warps, **(_EXACT_ON_NVIDIA if target == "cuda" else _EXACT)}

    def __call__(self, programs: int, *arguments: Any, across: int = 1) -> None:
        grid, arguments = (programs, across, 1), (*arguments, *self.constants)
        # Calling the compiled kernel spares the search for it. Triton's interpreter has none.
        self.compiled = self.compiled or self.function.warmup(*arguments, grid=grid, **self.options)
        (self.compiled or self.function)[grid](*arguments)


class Kernel:
    """All the launches of one program.

    Attributes:
        tile: The places that one program of `main` takes.
        span: What each task's places are padded to a multiple of.
        strips: How many programs share a row in `sum_chunks` and `join_chunks`.
        can_be_recorded: Its launches have passed their trial as a CUDA graph too.
    """

    can_be_recorded = False
    chunk: int = skeleton.CHUNK.value

    def __init__(self, program: Program, layout: Layout, mode: Mode, device: object) -> None:
        self.mode, self.width, self.device = mode, layout.width, device
        step, real = tile_step(program, layout), getattr(tl, program.dtype)
        columns = triton.next_power_of_2(layout.width)
        tile = max(1, min(_TILE // columns, 16 if mode == "sum" else _TILE))
        self.tile, self.span = tile, max(tile, self.chunk)
        warps = max(tile * columns // _TILE, 1) * (2 if len(program.nodes) > _LONG else 1)
        sizes = layout.width, columns, tile
        function, *constants = {
            "sorted": (skeleton.step_sorted, real, *sizes, False),
            "square": (skeleton.step_sorted, real, *sizes, True),
            "listed": (skeleton.step_listed, real, *sizes),
            "look_up": (skeleton.look_up, getattr(tl, layout.dtypes[0]), *sizes),
            "dot": (skeleton.dot, real, *sizes),
            "sum": (skeleton.pool, real, *sizes),
        }[mode]
        self.main = Launcher(function, min(warps, 16), step, *constants)
        strip = min(columns, 64)
        self.strips, warps = triton.cdiv(layout.width, strip), max(strip // 16, 1)
        self.make_keys = _shared(device, skeleton.make_keys, 1, self.span)
        self.sum_chunks = _shared(device, skeleton.sum_chunks, warps, real, layout.width, strip)
        self.join_chunks = _shared(device, skeleton.join_chunks, warps, real, layout.width, strip)


@functools.cache
def _shared(device: object, function: Any, warps: int, *constants: Any) -> Launcher:
    return Launcher(function, warps, *constants)
