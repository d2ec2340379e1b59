"""The threads that shards run on."""

import concurrent.futures
import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import tensorflow as tf

Result = TypeVar("Result")

_CGROUP_LIMIT = Path("/sys/fs/cgroup/cpu.max")


@functools.cache
def _quota() -> int:
    """The cores that this machine has, or that its container may keep busy."""
    quota, period = _CGROUP_LIMIT.read_text().split() if _CGROUP_LIMIT.exists() else ("max", "")
    return os.cpu_count() or 1 if quota == "max" else math.ceil(int(quota) / int(period))


def allowance() -> int:
    """How many threads to use: within the process's share of the machine and TensorFlow's limit."""
    limits = [
        _quota(),
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0,
        tf.config.threading.get_intra_op_parallelism_threads()
        or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0),
    ]
    return min(limit for limit in limits if limit > 0)


@functools.cache
def _pool() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(os.cpu_count(), "keras-gates")


if hasattr(os, "register_at_fork"):  # a child inherits the pool, but not its threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run_all(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Run the jobs side by side, one of them on this thread.

    A job owns references to all that it touches, so an interrupt here frees nothing under it.
    """
    others = [_pool().submit(job) for job in jobs[1:]]
    return [job() for job in jobs[:1]] + [future.result() for future in others]
