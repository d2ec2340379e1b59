"""Used context: how far back a model's predictions depend on its input, found by intervention."""

import itertools
import math
from typing import Any

import keras
import numpy as np

from keras_gates.errors import InputError
from keras_gates.reach import examples as data
from keras_gates.reach import features
from keras_gates.reach.blocks import NOISE, Blocks
from keras_gates.reach.context_curve import EDGE_PARTS, NEGLIGIBLE, SMOOTH, Context, crossings
from keras_gates.reach.heads import Head
from keras_gates.reach.subject import Subject
from keras_gates.reach.swaps import Moves, Swapper

_SHARES = (0.9, 0.99, 0.5)  # whose steps are looked for first
_FEWEST_SWAPS, _MOST_SWAPS = 17, 64  # passes over the examples
_CHEAP_STEPS = 2**21  # small data gets more passes, up to this many steps in all
_MOST_OUTPUTS = 2**25  # values that are held, to compare with
_ALL = np.iinfo("int32").max  # as a lag: back to the first step


def measure_context(
    model: keras.Layer,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    source: int | str | None = None,
    output: int | str | None = None,
    aligned: bool | None = None,
    time_axis: int | None = None,
    examples: int | None = None,
    seed: int = 0,
) -> Context:
    """Replace all but the last k steps by another example's, and see how far the output moves.

    It works on any Keras model and backend, and leaves the model as it was.

        context = kg.measure_context(model, x)
        context.steps, context.interval, context.steps_for(0.99)

    Args:
        x: the model's input, as arrays, a batched data set or a generator.
        y: targets. With them, history counts only if it lowers the compiled loss beyond noise.
            A compiled model takes a data set's own; `False` ignores those.
        sample_weight: by example or position, as in `fit`. A weight of 0 isn't scored.
        source: the index or key of an input, or the name of the `Embedding` that reads it.
            Default: every sequence, apart from what a decoder is fed.
        output: the index or name of an output. Default: all, each in units of its own variance.
        aligned: whether step t of an output belongs to step t of an input of the same length.
            Default: found by trying the model, which raises if it is in doubt.
        time_axis: of the inputs. Default: found in the same way.
        examples: how many to draw from across the data. Default: as many as have half a million
            steps, from 8 to 2,048. More narrow the interval.
        seed: decides which examples are drawn, and which lends its history to which.
    """
    sample = data.drawn(x, welcome_targets(model, y), sample_weight, examples, seed)
    subject = Subject.of(model, sample, source, output, aligned, time_axis)
    return context_of(Swapper(affordable(subject), seed))


def welcome_targets(model: keras.Layer, y: Any) -> Any:
    """Without a loss, a data set's own targets are of no use."""
    return False if y is None and getattr(model, "loss", None) is None else y


def affordable(subject: Subject) -> Subject:
    """On fewer examples if the outputs are large, as with a large vocabulary."""
    sample = subject.sample
    outputs = sum(len(group) * subject.outputs_of(group) for group in sample)
    return subject.on(sample.spread(max(4, sample.size * _MOST_OUTPUTS // outputs)))


def context_of(swapper: Swapper) -> Context:
    subject = swapper.subject
    blocks = Blocks.of(swapper)
    tallies = [_Tally(swapper, head, blocks) for head in subject.heads]
    tallies = [tally for tally in tallies if tally.window]
    steps = int(swapper.lengths.sum())
    budget = int(np.clip(_CHEAP_STEPS // steps, _FEWEST_SWAPS, _MOST_SWAPS))
    _cut_anywhere(swapper, [tally for tally in tallies if tally.has_many_positions], budget)
    _search(swapper, tallies, budget)

    # Row 0 counts each block once, and is the estimate. The other rows are the bootstrap's.
    kept, effects = _curves(tallies, np.vstack([np.ones(blocks.count), blocks.resampled()]))
    moving = [tally for tally in tallies if tally.start > NEGLIGIBLE]
    if moving:
        _require_repeatable(swapper, effects[0, 0])
    uses_history, loss, gain, error = bool(moving), None, None, None
    if scored := [tally for tally in tallies if tally.loss is not None]:
        gains = np.array([tally.gain() for tally in scored])
        gain, error = float(gains[:, 0].sum()), float(np.hypot.reduce(gains[:, 1]))
        loss = np.sum([tally.losses(kept) for tally in scored], axis=0)
        unscored = [tally for tally in moving if tally not in scored]
        uses_history &= bool(unscored) or bool((gains[:, 0] > NOISE * gains[:, 1]).any())
    bands = features.bands_in(int(kept[-1]))
    by_feature = features.by_feature(swapper, bands)
    return Context(
        kept=kept,
        effect=effects[0],
        loss=loss,
        gain=gain,
        standard_error=error,
        uses_history=uses_history,
        by_feature=by_feature,
        bands=bands,
        examples=subject.sample.size,
        _resampled=effects[1:],
        _edge=_far_edge(tallies),
    )


class _Tally:
    """One head's moves so far, summed by block of examples and by the steps that were kept."""

    def __init__(self, swapper: Swapper, head: Head, blocks: Blocks) -> None:
        self.head, self.blocks = head, blocks
        self.loss, self.unit = swapper.mean_loss(head), swapper.variances[head] or 1.0
        example, history = swapper.scored_positions(head)
        self.window = int(history.max(initial=0))
        self.last = np.zeros_like(swapper.lengths)  # by example, its last scored position's history
        np.maximum.at(self.last, example, history)
        self.has_many_positions = bool((history < self.last[example]).any())
        self._weight, self._moved, self._hurt = np.zeros((3, blocks.count, self.window + 1))

    def add(self, moves: Moves, swapped: np.ndarray) -> None:
        """`swapped` is by example: how many of its first steps were. Later positions count."""
        kept = moves.history - swapped[moves.example]
        counts = (kept > 0) & (kept < moves.history)
        cells = self.blocks.of_example[moves.example] * (self.window + 1) + kept
        for table, values in (
            (self._weight, 1),
            (self._moved, moves.moved),
            (self._hurt, moves.hurt),
        ):
            sums = np.bincount(cells[counts], (moves.weight * values)[counts], table.size)
            table += sums.reshape(table.shape)

    @property
    def kept(self) -> np.ndarray:
        """The values that have been tried. With the whole window kept, nothing moves."""
        return np.append(np.flatnonzero(self._weight.any(axis=0)), self.window)

    @property
    def start(self) -> float:
        """The effect of all history: only the last step is kept."""
        return float(self.effects(np.array([1]), np.ones((1, self.blocks.count)))[0, 0])

    def effects(self, kept: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """(draws, kept), where a draw says how often each block counts."""
        return self._means(self._moved, kept, draws) / self.unit

    def losses(self, kept: np.ndarray) -> np.ndarray:
        return self.loss + self._means(self._hurt, kept, np.ones((1, self.blocks.count)))[0]

    def _means(self, table: np.ndarray, kept: np.ndarray, draws: np.ndarray) -> np.ndarray:
        tried = self.kept
        weights, sums = draws @ self._weight[:, tried], draws @ table[:, tried]
        weights[:, -1] = 1  # the whole window is never tried, and its sum is rightly 0
        rows = zip(sums, weights, strict=True)
        return np.array([np.interp(kept, tried[w > 0], s[w > 0] / w[w > 0]) for s, w in rows])

    def gain(self) -> tuple[float, float]:
        """By how much history lowers the loss, and the standard error of that."""
        first = self.kept[0]
        return self.blocks.mean_and_error(self._hurt[:, first], self._weight[:, first])


def _far_edge(tallies: list[_Tally]) -> int:
    """The steps that are kept when only the window's far fiftieth is swapped.

    Where lengths differ, it is the window that eight examples fill, as one would say too little.
    """
    window = max(int(np.sort(tally.last)[-8:][0]) for tally in tallies)
    return max(1, window - math.ceil(window / EDGE_PARTS))


def _curves(tallies: list[_Tally], draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The steps kept, and for each draw the heads' mean effect."""
    kept = np.unique(np.concatenate([[1], *(tally.kept for tally in tallies)]))
    return kept, np.mean([tally.effects(kept, draws) for tally in tallies], axis=0)


def _cut_anywhere(swapper: Swapper, tallies: list[_Tally], budget: int) -> None:
    """For outputs with many positions: one cut gives every later position's effect at its lag.

    Cuts are spread evenly over each example's length, and every example is cut as often.
    """
    if not tallies:
        return
    last, rng = np.max([tally.last for tally in tallies], axis=0), swapper.rng
    places = rng.permutation(budget * len(last)).reshape(budget, -1) / (budget * len(last))
    places[0, np.argmax(last)] = 0  # so that the far edge is tried
    for place in places:
        swapped = 1 + (place * (last - 1)).astype(int)
        found = swapper.swap(swapper.lengths - swapped, _ALL, [tally.head for tally in tallies])
        for tally in tallies:
            moves = found[tally.head]
            # Each cut of a long example is tried less often, so it stands for more.
            moves.weight[:] *= (last - 1)[moves.example]
            tally.add(moves, swapped)
        swapper.draw_donors()


def _search(swapper: Swapper, tallies: list[_Tally], budget: int) -> None:
    """For outputs with one position: try a coarse grid of steps, then split what matters most."""
    searched = [tally for tally in tallies if not tally.has_many_positions]
    if not searched:
        return
    window = max(tally.window for tally in searched)
    grid = [4**n for n in range(math.ceil(math.log(window, 4)))] + [_far_edge(tallies)]
    queue, tried = sorted(set(grid)), {window}
    while queue and len(tried) <= budget:
        tried.add(kept := queue.pop(0))
        # Heads whose positions are the same share a pass.
        for _, same in itertools.groupby(searched, lambda tally: tally.last.tobytes()):
            group = list(same)
            swapped = np.maximum(group[0].last - kept, 0)
            found = swapper.swap(swapper.lengths - swapped, _ALL, [tally.head for tally in group])
            for tally in group:
                tally.add(found[tally.head], swapped)
        if all(tally.start <= NEGLIGIBLE for tally in searched):
            return
        queue = queue or _next_to_try(tallies, np.array(sorted(tried)))


def _next_to_try(tallies: list[_Tally], tried: np.ndarray) -> list[int]:
    """The middle of the gap that most needs splitting, if any does.

    First come the gaps where the curve crosses one of `_SHARES` steeply, then where it crosses
    gently, and then the others by how far it falls in them.
    """
    ones = np.ones((1, tallies[0].blocks.count))
    curve = np.mean([tally.effects(tried, ones) for tally in tallies], axis=0)
    gaps = [np.searchsorted(tried, crossings(tried, curve, share)[0]) - 1 for share in _SHARES]
    high, low, is_open = curve[0, :-1], curve[0, 1:], np.diff(tried) > 1
    steep = [gap for gap in gaps if high[gap] > SMOOTH * low[gap]]
    falling = [gap for gap in np.argsort(low - high) if high[gap] - low[gap] > 1e-4 * high[0]]
    gap = next((gap for gap in (*steep, *gaps, *falling) if is_open[gap]), None)
    return [] if gap is None else [int(tried[gap] + tried[gap + 1]) // 2]


def _require_repeatable(swapper: Swapper, effect: float) -> None:
    if swapper.noise() > 1e-3 * effect:
        raise InputError(
            f'"{swapper.subject.model.name}" gives other outputs each time for the same input, '
            "which would count as an effect of history. Turn its noise off when it isn't training, "
            "or draw the noise with a `keras.random.SeedGenerator`, which is held still."
        )
