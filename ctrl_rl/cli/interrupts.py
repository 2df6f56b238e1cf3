"""Ctrl-C during an import. Extension modules turn it into another error, discard it, or abort."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

RETRY_SECONDS = 0.05
TIMEOUT_SECONDS = 20.0
"""After this long, an import is interrupted regardless."""


def _is_importing(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return True
        frame = frame.f_back
    return False


@contextmanager
def defer_interrupts_in_imports() -> Iterator[None]:
    """Raise the KeyboardInterrupt of a SIGINT only once no import is in progress."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    deadline: float | None = None
    retry: threading.Timer | None = None

    def handle_interrupt(signal_number: int, frame: FrameType | None) -> None:
        nonlocal deadline, retry
        if retry is not None:
            retry.cancel()
        deadline = deadline or time.monotonic() + TIMEOUT_SECONDS
        if not _is_importing(frame) or time.monotonic() > deadline:
            raise KeyboardInterrupt
        retry = threading.Timer(RETRY_SECONDS, os.kill, (os.getpid(), signal_number))
        retry.start()

    signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield
    finally:
        if retry is not None:
            retry.cancel()
        signal.signal(signal.SIGINT, signal.default_int_handler)
