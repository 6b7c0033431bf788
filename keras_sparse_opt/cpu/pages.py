"""Asks Linux to back large tables with huge pages.

With 4 KiB pages nearly every row of a large table misses the TLB, in the look-up as well as in the
update. The frameworks' allocators don't ask for huge pages by themselves.
"""

import ctypes
import functools
import sys
from collections.abc import Iterable
from pathlib import Path

_HUGE = 2**21
LEAST = 2**22  # bytes
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25


def enlarge(arrays: Iterable[tuple[int, int]]) -> None:
    """Takes (address, bytes) pairs. The contents stay as they are, and failure does no harm."""
    for address, size in arrays:
        if size >= LEAST and _is_allowed():
            _advise(address, size)


@functools.cache
def _is_allowed() -> bool:
    """MADV_COLLAPSE ignores the system's setting, so we honour it here."""
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    try:
        return sys.platform == "linux" and "[never]" not in setting.read_text()
    except OSError:
        return False


@functools.lru_cache(maxsize=4096)
def _advise(address: int, size: int) -> None:
    start, end = -(-address // _HUGE) * _HUGE, (address + size) // _HUGE * _HUGE
    madvise = ctypes.CDLL(None).madvise
    for advice in (_MADV_HUGEPAGE, _MADV_COLLAPSE):
        madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)
