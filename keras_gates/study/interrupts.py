"""Ctrl-C at a safe moment. At a random one it can be lost in a destructor, or orphan a run."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def deferring_interrupts() -> Iterator[Callable[[], None]]:
    """The first Ctrl-C waits for a call of the yielded function, or the end. A second doesn't."""
    previous, received = signal.getsignal(signal.SIGINT), threading.Event()
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield lambda: None
        return

    def note(*_: object) -> None:
        received.set()
        signal.signal(signal.SIGINT, previous)

    def allow() -> None:
        if received.is_set():
            received.clear()
            previous(signal.SIGINT, None)

    signal.signal(signal.SIGINT, note)
    try:
        yield allow
    finally:
        signal.signal(signal.SIGINT, previous)
    allow()
