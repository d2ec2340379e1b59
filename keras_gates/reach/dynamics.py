"""Why a layer forgets: its gates, time scales, slopes and stability."""

import dataclasses
import math
from typing import Any

import numpy as np
from keras import ops, tree

from keras_gates.cells.single_steps import states_only
from keras_gates.engines import portable
from keras_gates.engines.masks import without_padding
from keras_gates.engines.probes import norm
from keras_gates.engines.scan import Scan
from keras_gates.framework import backends
from keras_gates.framework.autodiff import Follow, backpropagate
from keras_gates.framework.private import Tensor
from keras_gates.hooks.watch import CellCall
from keras_gates.reach.gates import gate_names, memory_part, read_gates

SATURATED = 0.1  # a gate this close to 0 or 1
REPLAYED_STEPS = 8192  # at most, since every gate's value at each is kept


@dataclasses.dataclass(frozen=True, eq=False)
class Dynamics:
    """One recurrent layer at work on some examples. Padded steps are NaN, as are all after 8,192.

    Attributes:
        states: by part, (examples, time, units). A matrix is flattened.
        lyapunov: the largest Lyapunov exponent, in nats a step. Above 0, changes grow.
        input_size: the root mean square of the largest feature that the layer reads.
        is_ungated: the cell is known to have no path past its recurrent kernel.
        spectral_radius: by gate, of its block of the recurrent kernel.
        gates: by name, (examples, time, units).
        saturated: by gate, the share of its values under 0.1 or over 0.9.
        slope: the mean size of the activation's slope, or None without an activation.
        memory: the state part that carries over directly, without the recurrent kernel, if any.
        time_scales: by unit, the steps in which that direct path shrinks e-fold: −1 / ln(mean f).
        log10_forget_product: by lag from the last step, the product of the forget gates over that
            many steps. It is the root mean square over units, and the median over examples.
    """

    states: dict[str, np.ndarray]
    lyapunov: float
    input_size: float
    is_ungated: bool
    spectral_radius: dict[str, float]
    gates: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    saturated: dict[str, float] = dataclasses.field(default_factory=dict)
    slope: float | None = None
    memory: str | None = None
    time_scales: np.ndarray | None = None
    log10_forget_product: np.ndarray | None = None


def dynamics_of(call: CellCall) -> Dynamics:
    """Replay one cell's scan on its own."""
    cell, scan = call.cell, call.scan
    x = ops.convert_to_numpy(without_padding(scan))
    mask = np.ones(x.shape[:2], bool) if scan.mask is None else ops.convert_to_numpy(scan.mask)
    # Real steps first, in the order in which the layer runs them.
    order = np.argsort(~mask[:, :: -1 if scan.reverse else 1], axis=1, kind="stable")
    order = mask.shape[1] - 1 - order if scan.reverse else order
    picked = np.arange(len(x))[:, None], order[:, :REPLAYED_STEPS]
    x, real = x[picked], mask[picked]
    lengths = real.sum(axis=1)

    def in_time_order(rows: np.ndarray) -> np.ndarray:
        restored = np.full((*mask.shape, rows[0].size), np.nan, "float32")
        restored[np.nonzero(real)[0], picked[1][real]] = rows.reshape(len(rows), -1)
        return restored

    states, norms = _replay(call, x, real)
    reading = read_gates(cell, x[real], [part[:, :-1][real] for part in states])
    dynamics = Dynamics(
        states={n: in_time_order(s[:, 1:][real]) for n, s in zip(call.parts, states, strict=True)},
        lyapunov=_lyapunov(norms, lengths),
        input_size=float(np.sqrt(np.mean(x[real].astype(float) ** 2, axis=0)).max()),
        is_ungated=reading is not None and reading.is_ungated,
        spectral_radius=_spectral_radii(cell),
    )
    if reading is None:
        return dynamics
    slopes = [values.mean() for values in reading.slopes.values()]
    dynamics = dataclasses.replace(
        dynamics,
        gates={name: in_time_order(values) for name, values in reading.gates.items()},
        saturated={
            name: float(np.mean(abs(values - 0.5) > 0.5 - SATURATED))
            for name, values in reading.gates.items()
        },
        slope=float(np.mean(slopes)) if slopes else None,
    )
    if reading.forget is None:
        return dynamics
    forget = np.maximum(reading.forget, 1e-30).reshape(len(reading.forget), -1)
    with np.errstate(divide="ignore"):  # a unit that forgets nothing
        time_scales = 1 / np.abs(np.log(np.minimum(forget.mean(axis=0), 1)))
    return dataclasses.replace(
        dynamics,
        memory=memory_part(call.parts),
        time_scales=time_scales,
        log10_forget_product=_log10_product(np.split(np.log(forget), np.cumsum(lengths)[:-1])),
    )


@dataclasses.dataclass
class _ShowingStates:
    """A cell whose output is its whole state, and which carries each part of that flattened."""

    cell: Any
    like: Any  # a state of the cell's own

    def __call__(self, x: Tensor, parts: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        pairs = zip(parts, tree.flatten(self.like), strict=True)
        shaped = [ops.reshape(part, (-1, *like.shape[1:])) for part, like in pairs]
        step = self.cell if callable(self.cell) else self.cell.call
        with states_only():
            new = _flattened(step(x, tree.pack_sequence_as(self.like, shaped))[1])
        return ops.concatenate(new, axis=-1), new


def _flattened(state: Any) -> list[Tensor]:
    return [ops.reshape(part, (-1, _width(part))) for part in tree.flatten(state)]


def _width(part: Tensor) -> int:
    return math.prod(part.shape[1:])


def _replay(call: CellCall, x: np.ndarray, real: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """The states, and the norms of a random vector's gradient back from the last.

    Each part of the state is (examples, 1 + time, ...), and begins with the initial state.
    """
    initial = [ops.convert_to_numpy(part) for part in tree.flatten(call.scan.states)]
    rng, probes = np.random.default_rng(0), []
    direction = np.hstack([rng.normal(size=(len(x), _width(part))) for part in initial])

    def run(follow: Follow) -> Tensor:
        probes.append(follow(ops.copy(call.probe[:, :REPLAYED_STEPS])))
        inputs, mask = ops.convert_to_tensor(x, x.dtype.name), ops.convert_to_tensor(real)
        scan = Scan(
            inputs, _flattened(call.scan.states), mask, False, True, False, probe=probes[-1]
        )
        _, steps, final = portable.run_cell(_ShowingStates(call.cell, call.scan.states), scan)
        # Only the last row sends a gradient back: the final state, after all the steps' own.
        last = ops.concatenate(final, axis=-1)[:, None]
        return ops.concatenate([ops.stop_gradient(steps), last], axis=1)

    def there_and_back() -> tuple[Tensor, Tensor]:
        steps, gradient_of = backpropagate(run, direction[:, None])
        return steps[:, :-1], norm(gradient_of(probes[-1])[..., :-1])

    steps, norms = map(ops.convert_to_numpy, backends.run_as_graph(there_and_back))
    parts = np.split(steps, np.cumsum(list(map(_width, initial)))[:-1], axis=-1)
    return [
        np.concatenate([first[:, None], later.reshape(*real.shape, *first.shape[1:])], axis=1)
        for first, later in zip(initial, parts, strict=True)
    ], norms


def _lyapunov(norms: np.ndarray, lengths: np.ndarray) -> float:
    """The growth rate over the far half of what can be read, by when the vector has aligned."""
    rates = []
    for row, length in zip(norms, lengths, strict=True):
        back = row[:length][::-1].astype(float)
        readable = np.isfinite(back) & (back > np.finfo(norms.dtype).tiny * 1e6)
        last = int(np.argmin(np.append(readable, False))) - 1
        if last > 0:
            rates.append((math.log(back[last]) - math.log(back[last // 2])) / (last - last // 2))
    return float(np.mean(rates)) if rates else -math.inf if lengths.max() > 1 else math.nan


def _spectral_radii(cell: Any) -> dict[str, float]:
    kernel = getattr(cell, "recurrent_kernel", None)
    if kernel is None or len(kernel.shape) != 2 or kernel.shape[1] % kernel.shape[0]:
        return {}
    blocks = np.hsplit(ops.convert_to_numpy(kernel), kernel.shape[1] // kernel.shape[0])
    gates = gate_names(cell)
    names = gates if len(gates) == len(blocks) else map(str, range(len(blocks)))
    return {
        name: float(np.abs(np.linalg.eigvals(block)).max())
        if np.isfinite(block).all()
        else math.nan
        for name, block in zip(names, blocks, strict=True)
    }


def _log10_product(log_forget: list[np.ndarray]) -> np.ndarray:
    """`log_forget` has each example's real steps, as (steps, units)."""
    table = np.full((len(log_forget), max(map(len, log_forget))), np.nan)
    for row, logs in zip(table, log_forget, strict=True):
        totals = np.cumsum(logs[:0:-1], axis=0)
        top = totals.max(axis=1, keepdims=True)
        rms = top[:, 0] + np.log(np.mean(np.exp(2 * (totals - top)), axis=1)) / 2
        row[: len(logs)] = np.append(0, rms / math.log(10))[: len(logs)]
    return np.nanmedian(table, axis=0)
