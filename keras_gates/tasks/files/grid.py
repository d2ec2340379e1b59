"""The regular time steps that a series' rows lie on."""

import numpy as np

_DAY = np.timedelta64(1, "D")


def grid_positions(times: np.ndarray) -> np.ndarray | None:
    """The step on which each of these sorted times falls, or None if they keep to no grid.

    Rows with equal times, as when clocks go back, each take a step. A grid that would be more
    than half empty is no grid.
    """
    gaps = np.diff(_ticks(times))
    sizes, counts = np.unique(gaps[gaps > 0], return_counts=True)
    if not len(sizes):
        return np.arange(len(times))
    steps = gaps / sizes[counts.argmax()]
    whole = np.maximum(steps.round(), 1)
    jitter = np.abs(steps - whole)[gaps > 0].max()
    if jitter > 0.1 or whole.sum() >= 2 * len(times):
        return None
    return np.concatenate([[0], whole.cumsum()]).astype(np.int64)


def _ticks(times: np.ndarray) -> np.ndarray:
    """Times as numbers, in a unit that evens out months and leaves out idle weekends."""
    if times.dtype.kind != "M" or len(times) < 2:
        return times.astype(np.float64)
    days, gaps = times.astype("M8[D]"), np.diff(times)
    months = times.astype("M8[M]").astype(np.int64)
    if gaps.min() >= 28 * _DAY and np.diff(months).min() > 0 and np.ptp(gaps) > 0:
        return months
    if gaps.min() == _DAY and np.is_busday(days).all():
        return np.busday_count(days[0], days)
    return (times - times[0]).astype(np.int64)
