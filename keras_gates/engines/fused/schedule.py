"""Which examples each thread runs, and at which of their steps.

Masked steps are left out altogether. An example's k-th step is its k-th unmasked one, wherever
that lies, and a shard's rows are sorted longest first, so those still active are always a prefix.
"""

import dataclasses

import numpy as np

# Entries per chunk: deep enough for the weight gradients' product, small enough for the cache.
_CHUNK_ENTRIES = 128


@dataclasses.dataclass(frozen=True)
class Shard:
    """One thread's examples.

    Attributes:
        examples: by row, its index in the batch.
        firsts: by row, the index of its first step in `Schedule.positions`.
        entries_before: by step, how many (example, step) pairs come before it; one past the end.
    """

    examples: np.ndarray
    firsts: np.ndarray
    entries_before: np.ndarray

    @property
    def rows(self) -> int:
        return len(self.examples)

    @property
    def steps(self) -> int:
        return len(self.entries_before) - 1

    @property
    def entries(self) -> int:
        return int(self.entries_before[-1])

    @property
    def chunk_steps(self) -> int:
        return max(1, min(self.steps, _CHUNK_ENTRIES // self.rows))


@dataclasses.dataclass(frozen=True)
class Schedule:
    """`positions` lists the unmasked steps as example · length + time; None means all of them."""

    shards: list[Shard]
    positions: np.ndarray | None

    @property
    def entries(self) -> int:
        return sum(shard.entries for shard in self.shards)


def schedule(batch: int, length: int, mask: np.ndarray | None, threads: int) -> Schedule:
    """Deal the examples out to `threads` shards. `mask` is in the order in which steps are run."""
    threads = min(threads, batch)
    if mask is None or mask.all():
        groups = (np.arange(n, batch, threads) for n in range(threads))
        steps = np.arange(length + 1)
        return Schedule([Shard(rows, rows * length, steps * len(rows)) for rows in groups], None)

    lengths = mask.sum(axis=1)
    firsts, longest_first = np.cumsum(lengths) - lengths, np.argsort(-lengths, kind="stable")
    shards = []
    for n in range(threads):
        rows = longest_first[n::threads].copy()
        active = len(rows) - np.cumsum(np.bincount(lengths[rows]))[:-1]
        shards.append(Shard(rows, firsts[rows], np.concatenate([[0], np.cumsum(active)])))
    return Schedule(shards, np.append(np.flatnonzero(mask), mask.size))
