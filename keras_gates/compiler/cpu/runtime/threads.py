"""How many threads to use, and on which cores."""

import functools
import math
import os
from pathlib import Path

from keras_gates.compiler.cpu.codegen.ir import I64
from keras_gates.compiler.cpu.runtime.native import C_LIBRARY, CFunction, Struct

_CGROUP_LIMIT = Path("/sys/fs/cgroup/cpu.max")
_HAS_AFFINITY = hasattr(os, "sched_getaffinity")
_CPU_SET_WORDS = 16  # of 64 cores each


@functools.cache
def _quota() -> int:
    """The cores that this machine has, or that its container may keep busy."""
    quota, period = _CGROUP_LIMIT.read_text().split() if _CGROUP_LIMIT.exists() else ("max", "")
    return os.cpu_count() or 1 if quota == "max" else math.ceil(int(quota) / int(period))


def allowance(limit: int = 0) -> int:
    """How many threads to use: the process's share of the machine, and at most `limit` if set."""
    limits = [_quota(), len(os.sched_getaffinity(0)) if _HAS_AFFINITY else 0, limit]
    return min(filter(None, limits))


def keep_off_this_core(code: CFunction, worker: Struct) -> None:
    """A framework's idle threads spin, so Linux would often wake a worker on the caller's core."""
    if not _HAS_AFFINITY:
        return
    core, cores = code.invoke_int(C_LIBRARY.sched_getcpu), code.local_array(I64, _CPU_SET_WORDS)
    with code.when((core >= 0) & ~core.equals(worker.avoided_core)):
        worker.avoided_core, size = core, 8 * _CPU_SET_WORDS
        with code.when(code.invoke_int(C_LIBRARY.sched_getaffinity, 0, size, cores).equals(0)):
            cores[core >> 6] &= -1 - (code.index(1) << (core & 63))
            # This fails, and changes nothing, if the caller has only that core.
            code.invoke(C_LIBRARY.sched_setaffinity, worker.thread_id, size, cores)
