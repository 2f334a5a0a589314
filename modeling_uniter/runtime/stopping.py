"""Ctrl-C and SIGTERM, held back until what has been computed is saved."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

STOPS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def stops_deferred() -> Iterator[list[int]]:
    """The signals that have come, for a long block to check. They take effect at its end; a second Ctrl-C, at once."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    can_handle = threading.current_thread() is threading.main_thread()
    handled = [number for number in STOPS if can_handle and signal.getsignal(number) not in (signal.SIG_IGN, None)]
    earlier = {number: signal.signal(number, note) for number in handled}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])


@contextmanager
def termination_unwinds() -> Iterator[None]:
    """SIGTERM raises `SystemExit`, as Ctrl-C raises `KeyboardInterrupt`, so that writers get to commit."""
    is_ours = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if is_ours:
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def ignore_stops(worker: int) -> None:
    """For loader workers: terminals and schedulers signal them too, and the update in progress still needs them."""
    for number in STOPS:
        signal.signal(number, signal.SIG_IGN)
