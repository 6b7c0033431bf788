"""Holds Ctrl-C back while several variables are written, so that it finds all of them or none."""

import _signal as signal  # `signal` adds enums, slowly
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

# A job that is preempted often handles SIGTERM in Python, to save or to exit.
_SIGNALS: tuple[int, ...] = signal.SIGINT, signal.SIGTERM

_firm_holds: list[None] = []


@contextlib.contextmanager
def held_back(gives_way: bool = False) -> Iterator[None]:
    """A scope at whose end Python's handlers get the signals that came during it.

    Args:
        gives_way: A second signal gets through at once, for a scope that may wait for long.
    """
    if _firm_holds or threading.current_thread() is not threading.main_thread():
        yield  # Python runs no handler in another thread
        return
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in _SIGNALS}
    received: dict[int, Any] = {}

    def note(number: int, frame: Any) -> None:
        if gives_way and number in received:
            handlers[number](number, received.pop(number))
        else:
            received[number] = frame

    numbers = [number for number in _SIGNALS if callable(handlers[number])]
    try:
        for number in numbers:
            signal.signal(number, note)
        _firm_holds.extend([] if gives_way else [None])
        yield
    finally:
        _firm_holds.clear()
        for number in reversed(numbers):
            signal.signal(number, handlers[number])
        for number, frame in received.items():
            handlers[number](number, frame)
