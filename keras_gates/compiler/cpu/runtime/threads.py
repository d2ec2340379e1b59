"""The threads that scripts run on."""

import collections
import contextlib
import ctypes
import functools
import math
import os
import threading
from pathlib import Path

from keras_gates.compiler.cpu.codegen import jit, target
from keras_gates.compiler.cpu.runtime import queue

_CGROUP_LIMIT = Path("/sys/fs/cgroup/cpu.max")
_HAS_AFFINITY = hasattr(os, "sched_getaffinity")
_current_core = ctypes.PyDLL(None).sched_getcpu if _HAS_AFFINITY else None
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))


@functools.cache
def _quota() -> int:
    """The cores that this machine has, or that its container may keep busy."""
    quota, period = _CGROUP_LIMIT.read_text().split() if _CGROUP_LIMIT.exists() else ("max", "")
    return os.cpu_count() or 1 if quota == "max" else math.ceil(int(quota) / int(period))


def allowance(limit: int = 0) -> int:
    """How many threads to use: the process's share of the machine, and at most `limit` if set."""
    limits = [_quota(), len(os.sched_getaffinity(0)) if _HAS_AFFINITY else 0, limit]
    return min(filter(None, limits))


class _Worker(threading.Thread):
    """A thread that lives in the `serve` kernel, and so never asks for the GIL."""

    def __init__(self) -> None:
        super().__init__(name="keras-gates", daemon=True)
        self.serve, self.avoided_core = jit.shared(queue.emit_serve, target.host()), None
        self.mailbox = (ctypes.c_int64 * (queue.JOB + 1))()
        self.mailbox[queue.LOCK] = _new_lock()
        self.mailbox[queue.SIGNALLED] = 1  # as a new lock is free
        self.start()

    def run(self) -> None:
        self.serve(self.mailbox)

    def avoid_this_core(self) -> None:
        """TensorFlow's idle threads spin, so Linux would often wake this on the caller's core."""
        if _current_core and self.native_id and (core := _current_core()) != self.avoided_core:
            self.avoided_core = core
            with contextlib.suppress(OSError):  # the caller has only that core
                os.sched_setaffinity(self.native_id, os.sched_getaffinity(0) - {core})


_idle: collections.deque[_Worker] = collections.deque()
if hasattr(os, "register_at_fork"):  # a child inherits the workers, but not their threads
    os.register_at_fork(after_in_child=_idle.clear)


def _worker() -> _Worker:
    try:
        worker = _idle.pop()
    except IndexError:
        worker = _Worker()
    worker.avoid_this_core()
    return worker


def run(script: int, addresses: list[int], threads: int) -> None:
    """Run the script at this address on `threads` threads, this one among them."""
    workers = [_worker() for _ in range(threads - 1)]
    mailboxes = [ctypes.addressof(worker.mailbox) for worker in workers]
    words = [script, len(workers), 0, 0, *mailboxes, *addresses]
    try:
        jit.shared(queue.emit_lead, target.host())((ctypes.c_int64 * len(words))(*words))
    finally:
        _idle.extend(workers)
