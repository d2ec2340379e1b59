"""How every peer is timed: after a warm-up, the median of three rounds."""

import statistics
import time
from collections.abc import Callable

ROUNDS, ROUND_SECONDS = 3, 0.15


def elapsed(action: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    return time.perf_counter() - start


def repeats_for(action: Callable[[], object]) -> int:
    """Warm `action` up, and say how many calls fill a round."""
    action()
    return max(1, round(ROUND_SECONDS / elapsed(action)))


def seconds(action: Callable[[], object]) -> float:
    repeats = repeats_for(action)
    return statistics.median(elapsed(action, repeats) for _ in range(ROUNDS)) / repeats
