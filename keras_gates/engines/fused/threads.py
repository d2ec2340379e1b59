"""The threads that shards run on."""

import collections
import contextlib
import ctypes
import functools
import math
import os
import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tensorflow as tf

Result = TypeVar("Result")

_CGROUP_LIMIT = Path("/sys/fs/cgroup/cpu.max")
_HAS_AFFINITY = hasattr(os, "sched_getaffinity")
_current_core = ctypes.PyDLL(None).sched_getcpu if _HAS_AFFINITY else None


@functools.cache
def _quota() -> int:
    """The cores that this machine has, or that its container may keep busy."""
    quota, period = _CGROUP_LIMIT.read_text().split() if _CGROUP_LIMIT.exists() else ("max", "")
    return os.cpu_count() or 1 if quota == "max" else math.ceil(int(quota) / int(period))


def allowance() -> int:
    """How many threads to use: within the process's share of the machine and TensorFlow's limit."""
    limits = [
        _quota(),
        len(os.sched_getaffinity(0)) if _HAS_AFFINITY else 0,
        tf.config.threading.get_intra_op_parallelism_threads()
        or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0),
    ]
    return min(limit for limit in limits if limit > 0)


class _Worker(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="keras-gates", daemon=True)
        self.jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.start()

    def run(self) -> None:
        while True:
            self._do(*self.jobs.get())

    def _do(self, job: Callable[[], Any], outcome: queue.SimpleQueue[Any]) -> None:
        try:
            result = job()
        except BaseException as error:
            result = error
        _idle.append(self)
        outcome.put(result)

    def submit(self, job: Callable[[], Any]) -> queue.SimpleQueue[Any]:
        """TensorFlow's idle threads spin, so Linux would often wake this on the caller's core."""
        if _current_core and self.native_id:
            with contextlib.suppress(OSError):  # the caller has only that core
                os.sched_setaffinity(self.native_id, os.sched_getaffinity(0) - {_current_core()})
        outcome: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.jobs.put((job, outcome))
        return outcome


_idle: collections.deque[_Worker] = collections.deque()
if hasattr(os, "register_at_fork"):  # a child inherits the workers, but not their threads
    os.register_at_fork(after_in_child=_idle.clear)


def _worker() -> _Worker:
    try:
        return _idle.pop()
    except IndexError:
        return _Worker()


def run_all(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Run the jobs side by side, one of them on this thread.

    A job owns references to all that it touches, so an interrupt here frees nothing under it.
    """
    outcomes = [_worker().submit(job) for job in jobs[1:]]
    results = [job() for job in jobs[:1]] + [outcome.get() for outcome in outcomes]
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
