"""Runs the kernels on NumPy arrays. Every shape is checked here, before any pointer is taken."""

import dataclasses
import functools
from collections.abc import Collection

import numpy as np

from keras_gates.engines.fused import kernels, memory, threads
from keras_gates.engines.fused.jit import Argument
from keras_gates.engines.fused.program import Program
from keras_gates.engines.fused.schedule import Shard, schedule
from keras_gates.engines.fused.target import Target
from keras_gates.engines.fused.weights import Weights, round_up

Arrays = dict[str, np.ndarray]

# A history larger than this is not kept. Its segments are recomputed from checkpoints instead.
HISTORY_BYTES = 512 << 20
SEGMENT_BYTES = 16 << 20
_THREAD_COST = 20_000_000  # multiplications in the time that it takes to start one more thread
_STEPS_WORTH_PACKING = 4


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is settled before the arrays arrive."""

    program: Program
    target: Target
    threads: int
    reverse: bool
    sequences: bool  # whether every step's output is wanted
    hold: bool  # whether masked steps repeat the last output, rather than show zeros


class Run:
    """One call of a layer.

    `arrays` holds "x", "states" (parts, batch, units) and the `Recurrence`'s weights, and may hold
    "mask", "cuts", "input_masks" and "recurrent_masks". The backward pass reads "d_states",
    "history" and, for sequences, "d_outputs".
    """

    def __init__(self, plan: Plan, arrays: Arrays) -> None:
        self.plan, self.program, self.dtype = plan, plan.program, plan.program.dtype
        self.arrays = arrays = _checked(plan.program, arrays)
        self.weights = Weights(plan.program, plan.target, arrays)
        self.units, self.padded = self.weights.units, self.weights.padded
        self.batch, self.length, self.features = arrays["x"].shape

        mask = arrays.get("mask")
        if mask is not None and plan.reverse:
            mask = mask[:, ::-1]
        # An update costs about as much as a product with 64 more rows.
        work = self.batch * self.length * (self.features + self.units + 64) * self.units
        useful = max(1, round((work * self.program.gates / _THREAD_COST) ** 0.5))
        self.schedule = schedule(self.batch, self.length, mask, min(plan.threads, useful))
        # Masked steps are never visited, so what would be written there must start as zeros.
        self.blank = memory.empty if self.schedule.positions is None else memory.zeros

        self.record_width = (self.program.slots + self.program.recorded_states) * self.padded
        record_bytes = self.record_width * arrays["x"].itemsize
        self.segmented = self.schedule.entries * record_bytes > HISTORY_BYTES
        self.segment_steps = max(
            SEGMENT_BYTES // (max(self.batch, 1) * record_bytes), int(self.length**0.5)
        )

    def forward(self, keep_history: bool) -> Arrays:
        """Returns "outputs", the final "states" and a flat "history", empty unless kept."""
        width = self.units * len(self.program.outputs)
        length = self.length if self.plan.sequences else 0
        outputs = self.blank((self.batch, length, width), self.dtype)
        states = memory.empty(self.arrays["states"].shape, self.dtype)
        history = memory.empty((sum(self._history_sizes()) if keep_history else 0,), self.dtype)
        shared = self._forward_arguments() | {"outputs": outputs if length else None}

        def run(shard: Shard, kept: np.ndarray) -> None:
            state = self._gather_states("states", shard)
            arguments = shared | self._shard_arguments(shard, state) | {"history": None}
            kernel = kernels.forward(self.program, self.plan.target)
            if keep_history and self.segmented:
                for span, checkpoint in self._segments(shard, kept):
                    checkpoint[:] = state
                    kernel(arguments | span)
            else:
                kernel(arguments | {"history": kept if keep_history else None})
            self._scatter_states(state, shard, states)

        threads.run_all([functools.partial(run, *pair) for pair in self._by_shard(history)])
        return {"outputs": outputs, "states": states, "history": history}

    def backward(self, wanted: Collection[str]) -> Arrays:
        """Returns the gradients of "states" and of those among "x" and the weights that are wanted.

        That of "probe" is (batch, time, parts + 1) norms: of each state part's gradient, and of
        what the step adds to the recurrent kernel's.
        """
        history = self.arrays["history"]
        if history.size != sum(self._history_sizes()):
            history = self.forward(keep_history=True)["history"]
        results = {"states": memory.empty(self.arrays["states"].shape, self.dtype)}
        if "x" in wanted:
            results["x"] = self.blank(self.arrays["x"].shape, self.dtype)
        if "probe" in wanted:
            shape = (self.batch, self.length, self.program.states + 1)
            results["probe"] = memory.zeros(shape, self.dtype)
        shared = self._shared_arguments() | {
            "outputs": self.arrays.get("d_outputs"),
            "cuts": self.arrays.get("cuts"),
            "dx": results.get("x"),
            "norms": results.get("probe"),
            "zeros": np.zeros(self.padded + self._whole(self.features), self.dtype),
            **self.weights.panels("recurrent_kernel", transpose=True),
            **self.weights.panels("kernel", transpose=True, pack="x" in wanted),
        }
        replay = self._forward_arguments() | {"outputs": None} if self.segmented else {}

        def run(shard: Shard, kept: np.ndarray) -> Arrays:
            state, totals = self._gather_states("d_states", shard), self.weights.zero_gradients()
            arguments = shared | self._shard_arguments(shard, state) | _with_strides(totals)
            if "kernel" not in wanted:
                arguments["sums"] = None
            kernel = kernels.backward(self.program, self.plan.target)
            if self.segmented:
                history = memory.empty(
                    (self.segment_steps, shard.rows, self.record_width), self.dtype
                )
                for span, checkpoint in reversed(self._segments(shard, kept)):
                    span |= {"history": history}
                    forward = replay | self._shard_arguments(shard, checkpoint.copy()) | span
                    kernels.forward(self.program, self.plan.target)(forward)
                    kernel(arguments | span | _with_strides({"initial": checkpoint}))
            else:
                initial = (
                    {}
                    if self.program.recorded_states
                    else {"initial": self._gather_states("states", shard)}
                )
                kernel(arguments | {"history": kept} | _with_strides(initial))
            self._scatter_states(state, shard, results["states"])
            return totals

        jobs = [functools.partial(run, *pair) for pair in self._by_shard(history)]
        totals, *others = threads.run_all(jobs) or [self.weights.zero_gradients()]
        for other in others:
            for name, total in totals.items():
                total += other[name]
        return results | self.weights.gradients(totals)

    def _whole(self, count: int) -> int:
        return round_up(count, self.plan.target.lanes(self.dtype))

    def _stride(self, width: int) -> int:
        """A spare vector keeps the rows of power-of-two widths off the same cache sets."""
        return self._whole(width + 1)

    def _history_sizes(self) -> list[int]:
        if not self.segmented:
            return [shard.entries * self.record_width for shard in self.schedule.shards]
        stride = self._stride(self.program.states * self.padded)
        return [-(-s.steps // self.segment_steps) * s.rows * stride for s in self.schedule.shards]

    def _by_shard(self, history: np.ndarray) -> list[tuple[Shard, np.ndarray]]:
        pairs, start = [], 0
        for shard, size in zip(self.schedule.shards, self._history_sizes(), strict=True):
            pairs.append((shard, history[start : start + size]))
            start += size
        return pairs

    def _segments(
        self, shard: Shard, history: np.ndarray
    ) -> list[tuple[dict[str, Argument], np.ndarray]]:
        """Each segment's steps, and the place of the states that it starts from."""
        begins = range(0, shard.steps, self.segment_steps)
        stride = self._stride(self.program.states * self.padded)
        return [
            ({"begin": begin, "end": min(begin + self.segment_steps, shard.steps)}, checkpoint)
            for begin, checkpoint in zip(
                begins, history.reshape(-1, shard.rows, stride), strict=True
            )
        ]

    def _gather_states(self, name: str, shard: Shard) -> np.ndarray:
        rows = memory.zeros(
            (shard.rows, self._stride(self.program.states * self.padded)), self.dtype
        )
        for index, part in enumerate(self.arrays[name]):
            rows[:, index * self.padded :][:, : self.units] = part[shard.examples]
        return rows

    def _scatter_states(self, rows: np.ndarray, shard: Shard, out: np.ndarray) -> None:
        for index, part in enumerate(out):
            part[shard.examples] = rows[:, index * self.padded :][:, : self.units]

    def _shared_arguments(self) -> dict[str, Argument]:
        return {
            "matmul": kernels.matmul(self.plan.target, self.dtype).address,
            "batch": self.batch,
            "length": self.length,
            "features": self.features,
            "units": self.units,
            "padded_units": self.padded,
            "positions": self.schedule.positions,
            "reverse": self.plan.reverse,
            "hold": self.plan.hold and self.schedule.positions is not None,
            **{name: self.arrays.get(name) for name in ("x", "input_masks", "recurrent_masks")},
            **self.weights.elementwise(),
        }

    def _forward_arguments(self) -> dict[str, Argument]:
        pack = self.length >= _STEPS_WORTH_PACKING
        return {
            **self._shared_arguments(),
            **self.weights.panels("kernel", transpose=False, pack=pack),
            **self.weights.panels("recurrent_kernel", transpose=False, pack=pack),
        }

    def _shard_arguments(self, shard: Shard, states: np.ndarray) -> dict[str, Argument]:
        """The shard's schedule, and scratch matrices with a row for each entry of a chunk."""
        program, entries = self.program, shard.rows * shard.chunk_steps
        widths = {
            "slots": (program.slots + program.unit_values) * self.padded,
            "inputs": max(1, program.input_masks) * self._whole(self.features),
            "previous": max(1, program.recurrent_masks) * self.padded,
            "spare": max(self.padded, self.features),
        }
        scratch = {
            n: memory.empty((entries, self._stride(w)), self.dtype) for n, w in widths.items()
        }
        if self.padded != self.units:
            scratch["previous"].fill(0)  # norms read its padding
        return {
            "examples": shard.examples,
            "firsts": shard.firsts,
            "entries_before": shard.entries_before,
            "chunk_steps": shard.chunk_steps,
            "begin": 0,
            "end": shard.steps,
            **_with_strides(scratch | {"states": states}),
        }


def _with_strides(matrices: Arrays) -> dict[str, Argument]:
    return {**matrices, **{f"{name}_stride": m.shape[1] for name, m in matrices.items()}}


def _checked(program: Program, arrays: Arrays) -> Arrays:
    """The arrays in C order, once each has exactly the shape that the kernels will assume."""
    x, kernel = arrays["x"], arrays["kernel"]
    if x.ndim != 3 or x.shape[1] == 0:
        raise ValueError(
            "A recurrent layer needs input of shape (batch, time, features) with at least one "
            f"time step. Received shape {x.shape}."
        )
    (batch, length, _), features, units = x.shape, len(kernel), kernel.shape[1] // program.gates
    expected = {
        "x": (batch, length, features),
        "mask": (batch, length),
        "cuts": (batch, length),
        "states": (program.states, batch, units),
        "kernel": (features, program.gates * units),
        "recurrent_kernel": (units, program.gates * units),
        "bias": (program.gates * units,),
        "recurrent_bias": (program.gates * units,),
        "unit_values": (program.unit_values, units),
        "input_masks": (program.input_masks, batch, features),
        "recurrent_masks": (program.recurrent_masks, batch, units),
        "d_states": (program.states, batch, units),
        "d_outputs": (batch, length, units * len(program.outputs)),
    }
    for name, array in arrays.items():
        if name != "history" and array.shape != expected[name]:
            raise ValueError(
                f"For input of shape {x.shape}, a layer of {units} units built for {features} "
                f"features needs `{name}` of shape {expected[name]}. Received {array.shape}."
            )
    return {
        name: np.ascontiguousarray(array, bool if name in ("mask", "cuts") else program.dtype)
        for name, array in arrays.items()
    }
