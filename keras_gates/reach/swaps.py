"""Giving each example a part of another's history, and seeing how far the outputs move."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from keras_gates.errors import InputError
from keras_gates.reach import heads
from keras_gates.reach.examples import Group, Sample
from keras_gates.reach.heads import Alignment, Head
from keras_gates.reach.layout import Source
from keras_gates.reach.passes import NotANumber, Pass, as_tensors, rounding_error
from keras_gates.reach.subject import Subject

Feature = tuple[int, int | None]  # a source's place, and a place in its steps or None for all


@dataclasses.dataclass(frozen=True)
class Moves:
    """How one head's scored positions answered one swap. All arrays have an entry for each.

    Attributes:
        example: its example's place in the sample.
        history: the real steps up to the position, itself included.
        moved: half the squared distance that the output moved there.
        hurt: how much the loss rose there; zeros without targets.
    """

    example: np.ndarray
    history: np.ndarray
    weight: np.ndarray
    moved: np.ndarray
    hurt: np.ndarray


class _Lender:
    """One source's real steps, ready to be lent from example to example."""

    def __init__(self, subject: Subject, source: Source) -> None:
        self.source, self.real = source, subject.real(source)
        self.values = [source.values(group) for group in subject.sample]
        self.lengths = np.concatenate([real.sum(axis=1) for real in self.real])
        self._starts = np.cumsum(self.lengths) - self.lengths
        self._steps = np.concatenate([v[r] for v, r in zip(self.values, self.real, strict=True)])

    def lent(self, donors: np.ndarray) -> list[np.ndarray]:
        """For each group, the donors' steps in the places of its own.

        What lies at a sequence's start or end must stay there, so a donor of another length
        loses or repeats steps in its middle.
        """
        parts, lent = np.split(donors, np.cumsum(list(map(len, self.real)))[:-1]), []
        for part, real in zip(parts, self.real, strict=True):
            step, own = np.cumsum(real, axis=1) - 1, real.sum(axis=1, keepdims=True)
            theirs = self.lengths[part, None]
            step = np.where(2 * step < own, step, step + theirs - own)
            lent.append(self._steps[self._starts[part, None] + step % theirs])
        return lent

    def by_lag(self, example: np.ndarray, history: np.ndarray) -> np.ndarray:
        """(examples, lags, features), back from each `history`; the first step repeats past it."""
        last = np.minimum(history, self.lengths[example])[:, None] - 1
        ranks = np.maximum(last - np.arange(history.max()), 0)
        return self._steps[self._starts[example, None] + ranks].reshape(*ranks.shape, -1)


@dataclasses.dataclass(frozen=True)
class _Scored:
    """One head on one group, before any swap. Arrays are (examples, positions, ...)."""

    history: np.ndarray
    weight: np.ndarray
    values: np.ndarray
    losses: np.ndarray | None


class Swapper:
    """Holds a subject's outputs as they are, to compare those after each swap with.

    Examples are numbered through the groups in turn.

    Attributes:
        lengths: by example, the real steps of its longest source.
        places: by example, its place in the data.
        variances: by head, of its output, summed over the output's entries.
    """

    def __init__(self, subject: Subject, seed: int) -> None:
        self.subject, self.rng = subject, np.random.default_rng(seed)
        if (y := subject.sample[0].y) is not None:
            heads.require_loss(subject.model, list(subject.heads), y)
        self._lenders = [_Lender(subject, source) for source in subject.sources]
        lengths = np.array([lender.lengths for lender in self._lenders])
        self.lengths, self._able = lengths.max(axis=0), np.flatnonzero(lengths.min(axis=0))
        if len(self._able) < 2:
            raise InputError(
                "Used context swaps histories between examples. Pass at least two that aren't all "
                "padding. To measure one long sequence, cut it into windows."
            )
        self.places = np.concatenate([group.rows for group in subject.sample])
        sizes = np.cumsum(list(map(len, subject.sample)))
        self._examples = np.split(np.arange(sizes[-1]), sizes[:-1])
        self._losses = {head: heads.loss_of(subject.model, head) for head in subject.heads}
        self._rounding = 2 * min(rounding_error(subject.model), 2.0**-23)
        self.scored = {
            head: [self._as_it_is(head, index) for index in range(len(subject.sample))]
            for head in subject.heads
        }
        if not any(part.weight.any() for parts in self.scored.values() for part in parts):
            raise InputError("No position is scored: all are padding, or have a weight of 0.")
        self.variances = {head: _variance(parts) for head, parts in self.scored.items()}
        self.draw_donors()

    def on(self, sample: Sample) -> "Swapper":
        """The same on a part of its examples, unless too few of those have anything to score."""
        try:
            if sample.size < len(self.lengths):
                return Swapper(self.subject.on(sample), int(self.rng.integers(2**31)))
        except InputError:
            pass
        return self

    def noise(self) -> float:
        """The effect of no swap at all, on one group."""
        group = self.subject.sample[0][:8]
        once, again = (self.subject.caller.run(group).outputs for _ in range(2))
        moved = []
        for head, variance in self.variances.items():
            a, b = (
                heads.as_probabilities(self._losses[head], o[head.index]) for o in (once, again)
            )
            width = self.scored[head][0].values.shape[1]
            moved.append(np.nanmean((a - b) ** 2, dtype=float) * width / 2 / (variance or 1.0))
        return float(np.mean(moved))

    def anchors(self, of: list[Head]) -> list[tuple[list[Head], np.ndarray]]:
        """For each example, the history of one scored position; the heads that share those.

        Positions with a long history are preferred, since they have every lag.
        """
        found: dict[bytes, tuple[list[Head], np.ndarray]] = {}
        for head in of:
            example, history = self.scored_positions(head)
            tickets = np.random.default_rng(0).random(len(history)) ** (1 / history)
            order = np.lexsort((tickets, example))
            anchors = np.zeros_like(self.lengths)
            anchors[example[order]] = history[order]  # the last to be written has the best ticket
            found.setdefault(anchors.tobytes(), ([], anchors))[0].append(head)
        return list(found.values())

    def draw_donors(self) -> None:
        """Each example borrows from one of its own length, or else from the next in length."""
        order = self.rng.permutation(self._able)
        order = order[np.argsort(self.lengths[order], kind="stable")]
        donors = np.full(len(self.lengths), order[0])
        donors[order] = np.append(order[1:], order[-2])
        self._lent = [lender.lent(donors) for lender in self._lenders]

    def swap(
        self,
        nearest: np.ndarray | int,
        farthest: np.ndarray | int,
        of: list[Head],
        feature: Feature | None = None,
    ) -> dict[Head, Moves]:
        """Swap the steps from `nearest` to `farthest` real steps before each example's end."""
        near, far = (np.broadcast_to(bound, self.lengths.shape) for bound in (nearest, farthest))
        parts = []
        for index, (group, own) in enumerate(zip(self.subject.sample, self._examples, strict=True)):
            changed = self._swapped(index, near[own, None], far[own, None], feature)
            found = self.subject.caller.run(
                group.with_inputs(changed), self.subject.outputs_of(group)
            )
            parts.append([self._moves(head, index, found) for head in of])
        return {
            head: Moves(*map(np.concatenate, zip(*(part[n] for part in parts), strict=True)))
            for n, head in enumerate(of)
        }

    def _swapped(
        self, index: int, nearest: np.ndarray, farthest: np.ndarray, feature: Feature | None
    ) -> dict[str, np.ndarray]:
        changed: dict[str, np.ndarray] = {}
        for place, (lender, lent) in enumerate(zip(self._lenders, self._lent, strict=True)):
            if feature and feature[0] != place:
                continue
            real, values = lender.real[index], lender.values[index].copy()
            lags = real.sum(axis=1, keepdims=True) - np.cumsum(real, axis=1)
            where: Any = real & (nearest <= lags) & (lags <= farthest)
            if feature and feature[1] is not None:
                where = where, feature[1]
            values[where] = lent[index][where]
            changed |= lender.source.as_input(values)
        return changed

    def _as_it_is(self, head: Head, index: int) -> _Scored:
        subject, alignment = self.subject, self.subject.heads[head]
        group, found, real = (
            subject.sample[index],
            subject.passes[index],
            self._lenders[0].real[index],
        )
        output, lengths = found.outputs[head.index], self.lengths[self._examples[index], None]
        if alignment is Alignment.IN_DOUBT:
            raise heads.in_doubt(output.shape[1])
        weight = self._weights(head, group, found)
        if alignment.is_stepwise:
            order = slice(None, None, -1 if alignment is Alignment.REVERSED else 1)
            history, weight = np.cumsum(real, axis=1)[:, order], weight * real[:, order]
        else:
            history = np.broadcast_to(lengths, weight.shape)
        if alignment is Alignment.TRAILING:
            weight = weight * (np.cumsum(weight[:, ::-1] > 0, axis=1)[:, ::-1] == 1)
        weight = weight * (lengths > 0)
        return _Scored(history, weight, *self._read(head, group, output, weight > 0))

    def _weights(self, head: Head, group: Group, found: Pass) -> np.ndarray:
        """(examples, positions). An output without steps has one position."""
        output, mask = found.outputs[head.index], found.masks[head.index]
        has_steps = output.ndim > 2 or self.subject.heads[head].is_stepwise
        weight = np.ones(output.shape[:2] if has_steps else (len(output), 1))
        factors = [head.among(group.weight), mask if has_steps else None]
        ignored, y = heads.option_of(self._losses[head], "ignore_class"), head.among(group.y)
        if ignored is not None and y is not None:
            factors.append(y != ignored)
        for factor in factors:
            if factor is not None:
                if factor.shape[1:2] not in ((), (1,), weight.shape[1:]):
                    raise InputError(
                        f"Weights of shape {factor.shape} don't fit outputs of shape "
                        f"{output.shape}. Pass one for each example, or for each position."
                    )
                weight = weight * factor.reshape(*(*factor.shape, 1)[:2], -1).mean(axis=2)
        return weight

    def _read(
        self, head: Head, group: Group, output: np.ndarray, scored: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The output's values and losses at the scored positions."""
        loss, y = self._losses[head], head.among(group.y)
        values = heads.as_probabilities(loss, output).reshape(*scored.shape, -1)
        values = values.reshape(-1, values.shape[-1]) if scored.all() else values[scored]
        if not np.isfinite(values).all():
            raise NotANumber
        if loss is None or y is None:
            return values, None
        axes = 2 if output.ndim > 2 or self.subject.heads[head].is_stepwise else 1
        losses = ops.convert_to_numpy(heads.losses(loss, as_tensors(y), as_tensors(output), axes))
        if not np.isfinite(losses := losses.reshape(scored.shape)[scored].astype(float)).all():
            raise InputError("The loss is NaN or infinite for some examples. Check `y` for NaN.")
        return values, losses

    def _moves(self, head: Head, index: int, found: Pass) -> tuple[np.ndarray, ...]:
        before, group = self.scored[head][index], self.subject.sample[index]
        scored = before.weight > 0
        values, losses = self._read(head, group, found.outputs[head.index], scored)
        moved = np.abs(values - before.values)
        moved[moved <= self._rounding * np.abs(before.values)] = 0
        return (
            self._examples[index][np.nonzero(scored)[0]],
            before.history[scored],
            before.weight[scored],
            np.einsum("ij,ij->i", moved, moved, dtype=float) / 2,
            np.zeros(len(moved)) if losses is None else losses - before.losses,
        )

    def steps_by_lag(self, example: np.ndarray, history: np.ndarray) -> np.ndarray:
        return self._lenders[0].by_lag(example, history)

    def pooled(self, head: Head, field: Callable[[_Scored], Any]) -> np.ndarray:
        return np.concatenate(list(map(field, self.scored[head])))

    def mean_loss(self, head: Head) -> float | None:
        """None without a loss or targets for this head."""
        if self.scored[head][0].losses is None:
            return None
        weight = self.pooled(head, lambda part: part.weight[part.weight > 0])
        return float(np.average(self.pooled(head, lambda part: part.losses), weights=weight))

    def scored_positions(self, head: Head) -> tuple[np.ndarray, np.ndarray]:
        """Each one's example and history, in the order of `Moves`."""
        pairs = zip(self.scored[head], self._examples, strict=True)
        example = np.concatenate([own[np.nonzero(part.weight)[0]] for part, own in pairs])
        return example, self.pooled(head, lambda part: part.history[part.weight > 0])


def _variance(parts: list[_Scored]) -> float:
    count = sum(len(part.values) for part in parts)
    if not count or len({part.values.shape[1] for part in parts}) > 1:
        return 0.0
    mean = np.sum([part.values.sum(axis=0, dtype=float) for part in parts], axis=0) / count
    centred = (part.values - mean.astype(part.values.dtype) for part in parts)
    return float(sum(np.einsum("ij,ij->", c, c, dtype=float) for c in centred) / count)
