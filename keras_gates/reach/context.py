"""Used context: how much history a model's predictions actually need."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_gates.framework.private import Tensor
from keras_gates.hooks.watch import Watch
from keras_gates.reach import readings
from keras_gates.reach.curve import HELD_SHARE
from keras_gates.reach.examples import batches, groups
from keras_gates.reach.view import (
    compiled_if_slow,
    example_losses,
    likeliest_first,
    require_built,
    undisturbed,
    view,
)

_NOISE = 3  # standard errors


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Context:
    """The loss at the last position against the steps that are kept. Print it for a reading.

    Attributes:
        kept: how many last steps were left as they are; 1 is no history at all.
        loss: the mean loss with each.
        gain: the loss with no history, less that with all of it.
        standard_error: of `gain`.
        steps: the fewest steps that keep 99% of the gain; None if the gain is within noise.
    """

    kept: np.ndarray
    loss: np.ndarray
    gain: float
    standard_error: float
    steps: int | None

    def __repr__(self) -> str:
        return readings.of_context(self)


def measure_context(
    model: keras.Model, x: Any, y: Any = True, *, output: int | str | None = None, seed: int = 0
) -> Context:
    """Replace all but the last k steps by another example's, and see how the loss suffers.

    This cross-checks the gradient, which misses what saturated gates have latched.

    Args:
        model: compiled, since its loss is used. A sequence output is scored at its last real step.
        x: arrays, or a batched `tf.data.Dataset` of (x, y), of which 256 examples are taken.
        y: the targets, for arrays.
        output: the index or name of an output. Default: the first.
        seed: decides which example lends its history to which.
    """
    require_built(model)

    def score(x: Any, y: Any) -> tuple[Tensor, Tensor | None]:
        with undisturbed(model), Watch(model, lambda _: None).active() as watch:
            seen = view(watch, x, output=output)
            losses = example_losses(model, seen, y, output)
        sequences = likeliest_first(seen.sequences)
        return tf.where(seen.valid, losses, np.nan), sequences[0].mask if sequences else None

    compiled, rng = compiled_if_slow(model, score), np.random.default_rng(seed)
    sets = [_Swapper(model, compiled, *group, rng) for group in groups(x, y)]
    sets = [swapper for swapper in sets if swapper.donors is not None]
    if not sets:
        raise ValueError("Used context swaps histories between examples. Pass at least two.")
    longest = max(swapper.longest for swapper in sets)

    @functools.cache
    def losses(kept: int) -> np.ndarray:
        found = np.concatenate([swapper.losses(kept) for swapper in sets])
        tried[kept] = np.nanmean(found)
        return found

    tried: dict[int, float] = {}
    gains = losses(1) - losses(longest)
    gain, error = float(np.nanmean(gains)), float(np.nanstd(gains) / np.sqrt(len(gains) - 1))
    steps = None
    if gain > _NOISE * error:
        limit = tried[longest] + (1 - HELD_SHARE) * gain
        steps = _first(lambda kept: np.nanmean(losses(kept)) <= limit, longest)
    kept, loss = map(np.array, zip(*sorted(tried.items()), strict=True))
    return Context(kept, loss, gain, error, steps)


def _first(enough: Callable[[int], Any], longest: int) -> int:
    """Double until it is enough, then bisect. One step is known to be too few."""
    low, high = 1, 2
    while high < longest and not enough(high):
        low, high = high, min(2 * high, longest)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high


class _Swapper:
    """One array of examples, each paired with another whose history it can be given."""

    def __init__(
        self,
        model: keras.Model,
        score: Callable[..., Any],
        x: Any,
        y: Any,
        rng: np.random.Generator,
    ) -> None:
        self.model, self.score, self.x, self.y = model, score, x, y
        _, masks = self._run(x)
        first = next(array for array in tree.flatten(x) if array.ndim > 1)
        self.mask = np.ones(first.shape[:2], bool) if masks[0] is None else np.concatenate(masks)
        self.lengths = self.mask.sum(axis=1)
        self.longest = int(self.lengths.max())
        order = rng.permutation(np.flatnonzero(self.lengths))
        self.donors = np.arange(len(self.mask)) if len(order) > 1 else None
        if self.donors is not None:
            self.donors[order] = np.roll(order, 1)

    def _run(self, x: Any) -> tuple[np.ndarray, list[Any]]:
        losses, masks = [], []
        for batch in batches(self.model, x, self.y):
            loss, mask = self.score(*batch.tensors(keras.config.floatx())[:2])
            losses.append(np.asarray(loss, float)[: batch.count])
            masks.append(None if mask is None else np.asarray(mask)[: batch.count])
        return np.concatenate(losses), masks

    def losses(self, kept: int) -> np.ndarray:
        assert self.donors is not None
        rank = np.cumsum(self.mask, axis=1) - 1
        rows, times = np.nonzero(self.mask & (rank < self.lengths[:, None] - kept))
        donors, real_first = self.donors[rows], np.argsort(~self.mask, axis=1, kind="stable")
        lent = real_first[donors, rank[rows, times] % self.lengths[donors]]  # a short donor repeats

        def swapped(array: np.ndarray) -> np.ndarray:
            if array.shape[:2] != self.mask.shape:
                return array
            new = array.copy()
            new[rows, times] = array[donors, lent]
            return new

        return self._run(tree.map_structure(swapped, self.x))[0]
