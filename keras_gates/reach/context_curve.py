"""`Context`: how far the output moves against the steps kept, and the numbers that sum it up."""

import dataclasses
import math

import numpy as np

from keras_gates.errors import InputError
from keras_gates.reach.wording import count, paragraphs

NEGLIGIBLE = 1e-10  # of the output's variance: rounding moves it that far
WINDOW_SHARE = 0.99  # of history's effect, that a window should hold
USUAL_SHARE = 0.9
SMOOTH = 1.3  # a fall by less than this factor is interpolated well enough
EDGE_PARTS = 50  # the window's far edge is its earliest fiftieth


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Context:
    """How many steps of history a model's predictions use. Print it for a reading.

    Attributes:
        kept: numbers of last steps that were left as they are, from 1 to the window's length.
        effect: for each, how far the output moves when all earlier steps are another example's,
            as a share of the output's variance.
        loss: for each, the mean loss; None without targets.
        gain: the loss with no history, less that with all of it; None without targets.
        standard_error: of `gain`.
        uses_history: history moves the output and, with targets, lowers the loss beyond noise.
        by_feature: (features, bands), the effect of one feature in one band of lags alone.
        bands: (bands, 2), each band's first and last lag.
        examples: how many it was measured on.
    """

    kept: np.ndarray
    effect: np.ndarray
    loss: np.ndarray | None
    gain: float | None
    standard_error: float | None
    uses_history: bool
    by_feature: np.ndarray
    bands: np.ndarray
    examples: int
    _resampled: np.ndarray  # `effect` in each draw of the bootstrap
    _edge: int  # the steps kept when only the far edge is swapped

    @property
    def window(self) -> int:
        """The most real steps that any scored position has up to it."""
        return int(self.kept[-1])

    @property
    def steps(self) -> int | None:
        """The fewest last steps that hold 90% of history's effect; None if it uses no history."""
        return self.steps_for(USUAL_SHARE)

    @property
    def interval(self) -> tuple[int, int] | None:
        """A 90% bootstrap interval for `steps`."""
        return self.interval_for(USUAL_SHARE)

    @property
    def censored(self) -> bool:
        """The window is too short to tell, so `steps` is a lower bound."""
        return self.censored_for(USUAL_SHARE)

    def steps_for(self, share: float) -> int | None:
        """The fewest last steps that hold `share` of history's effect."""
        return int(self._crossings(self.effect[None], share)[0]) if self.uses_history else None

    def interval_for(self, share: float) -> tuple[int, int] | None:
        if (steps := self.steps_for(share)) is None:
            return None
        found = self._crossings(self._resampled, share)
        bounds = [steps, *np.quantile(found, [0.05, 0.95], method="nearest")]
        after = np.searchsorted(self.kept, steps)
        if self.effect[after - 1] > SMOOTH * self.effect[after]:
            bounds += [self.kept[after - 1] + 1, self.kept[after]]  # it may fall anywhere between
        return int(min(bounds)), int(max(bounds))

    def censored_for(self, share: float) -> bool:
        """Whether steps before the window may hold more than 1 − `share` of history's effect.

        It supposes a further window of steps, each with the effect of one at this one's far edge.
        """
        if not self.uses_history:
            return False
        edge_steps = math.ceil(self._edge / (EDGE_PARTS - 1))
        per_step = np.interp(self._edge, self.kept, self.effect) / edge_steps
        return bool(per_step * self.window > (1 - share) * self.effect[0])

    def _crossings(self, curves: np.ndarray, share: float) -> np.ndarray:
        if not 0 < share <= 1:
            raise InputError(f"Argument `share` must be above 0 and at most 1. Received: {share}.")
        return crossings(self.kept, curves, share)

    def __repr__(self) -> str:
        return _describe(self)


def crossings(kept: np.ndarray, curves: np.ndarray, share: float) -> np.ndarray:
    """For each curve, the first k at which it is down to 1 − `share` of its start.

    Between the values of `kept`, a curve is taken to fall by a steady factor, or along a line to 0.
    """
    limit, rows = (1 - share) * curves[:, 0], np.arange(len(curves))
    after = np.maximum(np.argmax(curves <= limit[:, None], axis=1), 1)
    high, low = curves[rows, after - 1], curves[rows, after]
    with np.errstate(divide="ignore", invalid="ignore"):
        part = np.where(low > 0, np.log(high / limit) / np.log(high / low), 1 - limit / high)
    gap = kept[after] - kept[after - 1]
    return kept[after - 1] + np.ceil(np.nan_to_num(part) * gap).clip(1, gap).astype(int)


def _interval(bounds: tuple[int, int] | None) -> str:
    return (
        f" (90% interval: {bounds[0]:,} to {bounds[1]:,})"
        if bounds and len(set(bounds)) > 1
        else ""
    )


def describe_window(context: Context) -> str:
    """Which window the model needs."""
    if (steps := context.steps_for(WINDOW_SHARE)) is None:
        return ""
    if context.censored_for(WINDOW_SHARE):
        return "Window: longer than this one, since its earliest steps still count."
    interval = _interval(context.interval_for(WINDOW_SHARE))
    return f"Window: {count(steps)}{interval} would keep 99% of that effect."


def _describe(context: Context) -> str:
    gain = "" if context.gain is None else f"{context.gain:.3g} ± {context.standard_error:.2g}"
    if context.steps is None:
        moves = context.effect[0] > NEGLIGIBLE and gain
        why = (
            f"doesn't lower the loss beyond noise (a gain of {gain})" if moves else "moves nothing"
        )
        return paragraphs(f"Context: the model makes no use of history, which {why}.")
    used = "at least " * context.censored + f"its last {count(context.steps)}"
    share = f"{min(context.effect[0], 1):.0%}" if context.effect[0] >= 0.01 else "under 1%"
    return paragraphs(
        f"Context: the model uses {used} of {context.window:,}{_interval(context.interval)}. "
        f"They hold 90% of the effect of history, which makes up {share} of the output's variance"
        + (f" and lowers the loss by {gain}." if gain else "."),
        describe_window(context),
    )
