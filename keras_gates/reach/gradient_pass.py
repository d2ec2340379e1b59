"""One pass through a model and back from one position of its outputs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from keras import ops, tree

from keras_gates.engines.probes import norm
from keras_gates.errors import InputError
from keras_gates.framework import private
from keras_gates.framework.autodiff import Follow, backpropagate
from keras_gates.framework.private import Tensor
from keras_gates.hooks.watch import CellCall, Watch
from keras_gates.reach import heads
from keras_gates.reach.examples import names_in
from keras_gates.reach.heads import Head
from keras_gates.reach.magnitudes import BOTH_ENDS, FIRST, LAST
from keras_gates.reach.passes import Call, giving, noting_calls, undisturbed
from keras_gates.reach.subject import Subject

INPUT = ("", "")  # beside the keys (layer, part)

# Norms and mask, both (examples, time), and the step from which each example's lags count.
Track = tuple[Tensor, Tensor, Tensor]


@dataclasses.dataclass
class _Seen:
    """What the way there leaves for the way back.

    Attributes:
        followed: the sequences to differentiate by, each with its time axis and features' scale.
        time: each example's position among `length` steps, if the output's belong to the input's.
        valid: whether an example has the position.
        size, spread: the root mean square and standard deviation of the output there.
    """

    watch: Watch
    followed: list[tuple[Tensor, int, Any]]
    mask: Tensor
    valid: Tensor
    time: Tensor | None = None
    length: int = 0
    size: Tensor = 0.0
    spread: Tensor = 0.0


@dataclasses.dataclass(frozen=True)
class GradientPass:
    """`scales` has each float source's feature scales; `stepped` the heads that have positions."""

    subject: Subject
    scales: dict[str, Any]
    stepped: list[Head]

    def __call__(
        self, x: Any, tokens: Any, y: Any, position: Tensor | None, directions: Any, seed: Tensor
    ) -> tuple[dict[Any, Track], dict[str, Tensor]]:
        """Each input's and state's track, and facts of the output. `seed` multiplies gradients."""
        passes: list[_Seen] = []

        def run(follow: Follow) -> Tensor:
            with giving(self.subject.model, tokens):
                seen, outputs = self._forward(x, follow)
            passes.append(seen)
            return self._scores(seen, outputs, y, position, directions)

        scores, gradient_of = backpropagate(run, seed)
        seen = passes[-1]
        for call in seen.watch.cell_calls:
            call.norms = gradient_of(call.probe)
        steps, valid = tuple(seen.mask.shape), seen.valid[:, None]
        gradients = [
            ops.reshape(ops.moveaxis(gradient, axis, 1), (*steps, -1)) * ops.cast(scale, seed.dtype)
            for values, axis, scale in seen.followed
            if (gradient := gradient_of(values)) is not None
        ]
        if not gradients:
            raise InputError(
                f'The output of "{self.subject.model.name}" has no gradient by any sequence. Reach '
                "needs a float input, or tokens that go through an `Embedding`. "
                "`measure_context` needs no gradient."
            )
        lag_zero = functools.partial(_anchor, seen)
        tracks = {
            INPUT: (norm(ops.concatenate(gradients, -1)), seen.mask & valid, lag_zero(steps[1]))
        }
        for layer, own in seen.watch.by_name().items():
            norms, mask = own.norms_or_zeros(), own.scan.mask
            if norms.shape[0] == valid.shape[0]:  # not a layer that runs over something else
                mask = ops.ones(norms.shape[:2], "bool") if mask is None else mask
                for index, part in enumerate(own.parts):
                    tracks[layer, part] = (
                        norms[..., index],
                        mask & valid,
                        lag_zero(mask.shape[1], own),
                    )
        is_nan = ops.any(ops.isnan(scores) & seen.valid)
        return tracks, {"is_nan": is_nan, "size": seen.size, "spread": seen.spread}

    def _forward(self, x: Any, follow: Follow) -> tuple[_Seen, list[Tensor]]:
        model, sources = self.subject.model, self.subject.sources
        inputs = dict(zip(names_in(x), tree.flatten(x), strict=True))
        followed = []
        for source in sources:
            if source.name in self.scales:
                inputs[source.name] = follow(inputs[source.name])
                followed.append((inputs[source.name], source.axis, self.scales[source.name]))

        def probe(call: CellCall) -> Tensor:
            call.probe = follow(call.probe)
            return call.probe

        def embedded(index: int, output: Tensor) -> Tensor:
            if any(index in source.embeddings for source in sources) and len(output.shape) > 2:
                followed.append((output := follow(output), 1, 1.0))
            return output

        with undisturbed(model), Watch(model, probe).active() as watch:
            with noting_calls(watch, embedded) as calls:
                outputs = model(tree.pack_sequence_as(x, list(inputs.values())), training=False)
        first, axis, _ = followed[0] if followed else (tree.flatten(x)[0][:, None], 1, None)
        steps = first.shape[0], first.shape[axis]
        followed = [f for f in followed if (f[0].shape[0], f[0].shape[f[1]]) == steps]
        mask = _mask(calls, sources[0].mask_call, steps)
        seen = _Seen(watch, followed, mask, ops.ones(steps[:1], "bool"))
        return seen, tree.flatten(outputs)

    def _scores(
        self, seen: _Seen, outputs: list[Tensor], y: Any, position: Tensor | None, directions: Any
    ) -> Tensor:
        """For each example, the loss at the position, or the outputs there along its direction."""
        scores = []
        for place, (head, alignment) in enumerate(self.subject.heads.items()):
            output, time = outputs[head.index], None
            if head in self.stepped:
                mask = private.attached_mask(output)
                if mask is None or tuple(mask.shape) != tuple(output.shape[:2]):
                    mask = seen.mask if alignment.is_stepwise else ops.ones(output.shape[:2])
                time, valid = _locate(ops.cast(mask, "bool"), position)
                seen.valid = seen.valid & valid
                if alignment.is_stepwise:
                    seen.time, seen.length = time, output.shape[1]
            if y is None:
                values = _before_softmax(output, time, seen.valid)
                size, spread = _size_and_spread(values, seen.valid)
                if len(self.subject.heads) > 1:  # so that no head counts for more by its units
                    unit = ops.where(spread > 1e-6 * size, spread, ops.where(size > 0, size, 1))
                    values, size, spread = values / unit, size / unit, spread / unit
                seen.size, seen.spread = (
                    ops.maximum(seen.size, size),
                    ops.maximum(seen.spread, spread),
                )
                scores.append(ops.sum(values * ops.cast(directions[place], values.dtype), axis=1))
            elif (loss := heads.loss_of(self.subject.model, head)) and head.among(y) is not None:
                losses = heads.losses(loss, head.among(y), output, 1 + (time is not None))
                scores.append(_rows(losses, time)[:, 0])
        return sum(ops.cast(score, scores[0].dtype) for score in scores)


def _mask(calls: list[Call], index: int | None, steps: tuple[int, int]) -> Tensor:
    if index is None or calls[index].mask.shape[1] != steps[1]:  # type: ignore[union-attr]
        return ops.ones(steps, "bool")
    return ops.any(ops.reshape(ops.cast(calls[index].mask, "bool"), (*steps, -1)), axis=2)


def _locate(mask: Tensor, position: Tensor | None) -> tuple[Tensor, Tensor]:
    """Negative positions count back from each example's last real step."""
    real = ops.cast(mask, "int32")
    position = -ops.ones_like(real[:, :1]) if position is None else position[:, None]
    from_end = -ops.flip(ops.cumsum(ops.flip(real, 1), axis=1), 1)
    hits = mask & (ops.where(position < 0, from_end, ops.arange(mask.shape[1])) == position)
    return ops.argmax(ops.cast(hits, "int32"), axis=1), ops.any(hits, axis=1)


def _rows(values: Tensor, time: Tensor | None) -> Tensor:
    """(examples, entries), at each example's position if there is one."""
    if time is not None:
        time = ops.reshape(time, (-1, *[1] * (len(values.shape) - 1)))
        values = ops.take_along_axis(values, time, axis=1)
    return ops.reshape(values, (values.shape[0], -1))


def _before_softmax(output: Tensor, time: Tensor | None, valid: Tensor) -> Tensor:
    """The output's rows; or, if they come from a softmax, which would flatten them, its logits."""
    values = _rows(output, time)
    if values.shape[1] == 1:
        return values
    sums_to_one = ops.abs(ops.sum(values, axis=1) - 1) < 1e-5
    is_softmax = ops.all(sums_to_one & ops.all(values >= 0, axis=1) | ~valid)
    if (logits := private.logits_behind(output)) is not None:
        return ops.where(is_softmax, _rows(logits, time), values)
    # A softmax from elsewhere: centred log-probabilities are the centred logits.
    logs = ops.log(ops.where(is_softmax & (values > 0), values, ops.ones_like(values)))
    return ops.where(is_softmax, logs - ops.mean(logs, axis=1, keepdims=True), values)


def _size_and_spread(values: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    values = ops.where(valid[:, None], ops.stop_gradient(values), ops.zeros_like(values))
    share = ops.cast(valid[:, None], values.dtype)
    share = share / ops.maximum(ops.sum(share), 1)
    centred = values - ops.sum(share * values, axis=0)
    return tuple(ops.sqrt(ops.mean(ops.sum(share * v**2, axis=0))) for v in (values, centred))


def _anchor(seen: _Seen, length: int, own: CellCall | None = None) -> Tensor:
    """Lag 0 in a sequence of `length`: each example's step, or the end where the model finishes.

    `own` is the layer whose states the sequence holds, if it isn't an input.
    """
    scans: Sequence[Any] = [s for s in seen.watch.cell_calls if s.scan.x.shape[1] == length]
    *_, before, last = [None, None, *scans]
    backward = last is not None and last.scan.reverse
    pair = backward and before and last and before.scan.x is last.scan.x and not before.scan.reverse
    if seen.time is not None and seen.length == length:
        # A lone backward layer leaves its outputs reversed.
        return length - 1 - seen.time if backward and not pair else seen.time
    if not backward or (pair and own is before):
        end = LAST
    else:
        end = BOTH_ENDS if pair and own is not last else FIRST
    return ops.full(tuple(seen.valid.shape), end, "int32")
