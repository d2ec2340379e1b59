"""`Reach`: gradient norm against lag, and the numbers that sum it up."""

import dataclasses
import math

import numpy as np

from keras_gates.errors import InputError
from keras_gates.reach import magnitudes
from keras_gates.reach.wording import count, paragraphs

HELD_SHARE = 0.99
_TAIL = 0.2  # the far fifth of an example's window
_CENSORING_TAIL_SHARE = 0.01
_SUSTAINED_TAIL_SHARE = 0.03  # a steady fall of about 30× over the window leaves this much
_LARGE = 30
_FAINT = 1e-3  # of the output's spread
_LOST = 1e-5  # of the gradient at the recurrent layers' states
_CLIP = "Clip by global norm (global_clipnorm=1.0 in the optimiser); kg.diagnose names the layer."


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Reach:
    """How the gradient of one position's output depends on the lag. Print it for a reading.

    Attributes:
        lags: real steps back from the position; negative where the model looks ahead.
        log10_norm: by lag, the median over examples. −inf where the gradient is exactly 0, and NaN
            where it is outside the range that can be read.
        quartiles: (2, lags), the lower and upper quartiles of the same.
        counts: by lag, how many examples have it.
        out_of_range: by lag, whether `log10_norm` is NaN for that reason.
        steps: the smallest k for which the lags up to k hold 99% of an example's summed norm, on
            average over examples. None for the regimes "exploding" and "no signal".
        censored: the window was too short to tell, so `steps` is a lower bound.
        decay: the slope of `log10_norm` against lag over `decay_window`; negative if it shrinks.
        regime: "vanishing", "sustained", "exploding" or "no signal".
        both_ends: the output sums up both directions, so lags count from the nearer end: 0, 1, …
            back from the last step, and −1, −2, … on from the first.
        precision: the dtype that the model computed in for the measurement.
        has_vanished: the gradient is faint at every lag, so its shape says nothing. `steps` is 0.
        states: by layer and state part, the same measure for the gradient of that part.
    """

    lags: np.ndarray
    log10_norm: np.ndarray
    quartiles: np.ndarray
    counts: np.ndarray
    out_of_range: np.ndarray
    _by_example: np.ndarray
    steps: int | None
    censored: bool
    decay: float
    decay_window: tuple[int, int] | None
    regime: str
    both_ends: bool
    precision: str = "float64"
    has_vanished: bool = False
    states: dict[str, dict[str, "Reach"]] = dataclasses.field(default_factory=dict)

    def lag_at(self, drop: float) -> int | None:
        """The lag from which the curve stays under `drop` times its peak, if the window has one."""
        if not 0 < drop < 1:
            raise InputError(f"Argument `drop` must be between 0 and 1, such as 1e-6. Got {drop}.")
        readable = np.isfinite(self.log10_norm)
        if not readable.any() or (self.regime == "exploding" and self.out_of_range.any()):
            return None
        above = self.log10_norm >= self.log10_norm[readable].max() + math.log10(drop)
        lag = int(np.abs(self.lags[above]).max()) + 1
        return lag if lag <= np.abs(self.lags).max() else None

    def influence(self, example: int = 0) -> np.ndarray:
        """One example's log10 norms in time order: its real steps, as far as the model reads."""
        logs = self._by_example[example, ::-1]
        if self.both_ends:
            logs = np.roll(logs, int(np.sum(self.lags < 0)))
        return _readable(logs[~np.isnan(logs)])

    def __repr__(self) -> str:
        return paragraphs(describe_gradient(self), _CLIP if self.regime == "exploding" else "")


@dataclasses.dataclass(frozen=True)
class Scale:
    """What a gradient's size is judged against: the output's, and the model's rounding error."""

    size: float = 0.0
    spread: float = 0.0
    rounding: float = 0.0


def summarise(
    table: np.ndarray,
    both_ends: bool,
    precision: str,
    scale: Scale = Scale(),
    states: dict[str, dict[str, Reach]] | None = None,
) -> Reach:
    """From a table of `magnitudes.by_lag`. An input's comes with the curves of the `states`."""
    lags = np.arange(table.shape[1]) - table.shape[1] // 2
    looks_ahead = (table[:, lags < 0] > magnitudes.ZERO).any()
    kept = ~np.isnan(table).all(axis=0) & ((lags >= 0) | looks_ahead)
    table, lags = table[:, kept], lags[kept]

    counts = np.sum(~np.isnan(table), axis=0)
    lower, median, upper = _quartiles(table, counts)
    log10_norm = _readable(median)
    decay, window, steady = _fit(np.abs(lags), log10_norm, counts)
    steps, tail_share = _held(np.abs(lags), table)
    rise = decay * (window[1] - window[0]) if window else 0
    # From both ends, the far end of one direction is the near end of the other.
    rises = rise > 3 or (rise > 1 and steady) or (both_ends and _any_explodes(states or {}))
    is_unreadable = (median > magnitudes.TOO_LARGE / 10).any()
    typical, largest = _effects(table)
    floor, faint, ceiling = _limits(scale, states)
    if steps is None or largest < floor:
        regime, steps = "no signal", None
    elif is_unreadable or (rises and typical > ceiling):
        regime, steps = "exploding", None
    elif largest < faint:
        regime, steps, tail_share = "vanishing", 0, 0
    else:
        regime = "sustained" if tail_share > _SUSTAINED_TAIL_SHARE else "vanishing"
    return Reach(
        lags=lags,
        log10_norm=log10_norm,
        quartiles=_readable(np.stack([lower, upper])),
        counts=counts,
        out_of_range=np.isnan(log10_norm),
        _by_example=table,
        steps=steps,
        censored=steps is not None and tail_share > _CENSORING_TAIL_SHARE,
        decay=decay,
        decay_window=window,
        regime=regime,
        both_ends=both_ends,
        precision=precision,
        has_vanished=regime == "vanishing" and largest < faint,
        states=states or {},
    )


def _any_explodes(states: dict[str, dict[str, Reach]]) -> bool:
    return any(part.regime == "exploding" for parts in states.values() for part in parts.values())


def _effects(table: np.ndarray) -> tuple[float, float]:
    """How far a unit of noise at every step moves the output: the median and the most."""
    with np.errstate(over="ignore"):
        effects = np.sqrt(np.nansum(10 ** (2 * table), axis=1))[~np.isnan(table).all(axis=1)]
    return (np.sort(effects)[len(effects) // 2], effects.max()) if len(effects) else (0, 0)


def _limits(scale: Scale, states: dict[str, dict[str, Reach]] | None) -> tuple[float, float, float]:
    """The effects under which there is no signal or it has vanished, and over which it explodes.

    A bounded model may well weigh old steps most. It explodes if its gradient is far larger than
    its output's real spread, as in chaos, or if it is large because the recurrence amplifies it.
    """
    if states is None:
        return 0, 0, _LARGE
    curves = [curve for parts in states.values() for curve in parts.values()]
    peaks = [curve.log10_norm[np.isfinite(curve.log10_norm)].max(initial=-99) for curve in curves]
    lost_inside = _LOST * 10 ** min(0, max(peaks, default=-99))
    spread = scale.spread if scale.spread > 1e-6 * scale.size else 0
    ceiling = _LARGE * (spread or scale.size or 1)
    if _any_explodes(states):
        ceiling = min(ceiling, _LARGE)
    return scale.rounding * scale.size, max(_FAINT * spread, lost_inside), ceiling


def _quartiles(table: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Interpolated as usual, except next to a stand-in, where the larger neighbour is taken."""
    ordered, places = np.sort(table, axis=0), np.outer([0.25, 0.5, 0.75], counts - 1)
    low, high = (np.take_along_axis(ordered, f(places).astype(int), 0) for f in (np.floor, np.ceil))
    return np.where(np.abs(high - low) < 1e6, low + (high - low) * (places % 1), high)


def _readable(logs: np.ndarray) -> np.ndarray:
    return np.where(logs == magnitudes.ZERO, -np.inf, np.where(np.abs(logs) < 1e6, logs, np.nan))


def _fit(
    distances: np.ndarray, curve: np.ndarray, counts: np.ndarray
) -> tuple[float, tuple[int, int] | None, bool]:
    """A line through the lags that half the examples have: slope, window, and if it fits."""
    usable = np.isfinite(curve) & (2 * counts >= counts.max(initial=0))
    for nearest in (1, 0):  # lag 0 doesn't pass through the recurrence
        x, y = distances[usable & (distances >= nearest)], curve[usable & (distances >= nearest)]
        if len(set(x)) > 1:
            slope, intercept = np.polyfit(x, y, 1)
            steady = np.var(y - slope * x - intercept) <= 0.1 * np.var(y)
            return float(slope), (int(x.min()), int(x.max())), bool(steady)
    return math.nan, None, False


def _held(distances: np.ndarray, table: np.ndarray) -> tuple[int | None, float]:
    """The lag that holds 99% of the norm, and the share that lies far back in the window."""
    table = table[(table > magnitudes.TOO_SMALL).any(axis=1)]
    if not len(table):
        return None, 0.0
    sizes = np.nan_to_num(10 ** (table - np.nanmax(table, axis=1, keepdims=True)))
    shares = sizes / sizes.sum(axis=1, keepdims=True)
    held = np.cumsum(np.bincount(distances, shares.mean(axis=0)))
    windows = np.where(np.isnan(table), 0, distances).max(axis=1, keepdims=True)
    tail_share = (shares * (distances >= (1 - _TAIL) * windows)).sum(axis=1).mean()
    return int(np.searchsorted(held, HELD_SHARE - 1e-12)), float(tail_share)


def describe_gradient(reach: Reach) -> str:
    window, rate = int(np.abs(reach.lags).max(initial=0)), ""
    if reach.decay_window and abs(reach.decay) * window > 0.5:
        tenfold = 1 / abs(reach.decay)
        pace = f"10× every {tenfold:.3g} steps" if tenfold > 1 else f"10^{1 / tenfold:.1f}× a step"
        verb = "grows" if reach.decay > 0 else "shrinks"
        rate = f" It {verb} {pace} over lags {reach.decay_window[0]} to {reach.decay_window[1]}."
    peak = reach.log10_norm[np.isfinite(reach.log10_norm)].max(initial=-math.inf)
    at_most = f"at most 10^{peak:.0f} for the median example" if peak > -math.inf else "zero"
    if reach.regime == "no signal":
        return (
            f"Gradient: no signal. It has vanished, being {at_most}, too small to move the output."
        )
    if reach.has_vanished:
        return f"Gradient: vanishing. It has vanished at every lag, being {at_most}."
    if reach.steps is None:
        return "Gradient: exploding. It is large, and larger the further back it goes." + rate
    if reach.censored:
        return (
            f"Gradient: {reach.regime}. It carries at least {count(reach.steps)}, "
            f"in a window of {window:,}." + rate
        )
    ends = " of either end" * reach.both_ends
    return f"Gradient: vanishing. 99% of it lies within {count(reach.steps)}{ends}." + rate
