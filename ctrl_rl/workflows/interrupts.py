"""Deferring SIGINT and SIGTERM until the run can write a consistent checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Record SIGINT and SIGTERM instead of handling them. A second SIGINT is not deferred.

    Yields:
        The numbers of the signals received so far.
    """
    received: list[int] = []

    def record_signal(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    handled = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous = {number: signal.signal(number, record_signal) for number in handled}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
