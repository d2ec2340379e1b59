"""Keeping Ctrl-C out of the moments at which it would leave a run marked as running."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferring_interrupts() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        yield
        return
    received = []
    handler = signal.signal(signal.SIGINT, lambda *_: received.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if received:
        signal.raise_signal(signal.SIGINT)
