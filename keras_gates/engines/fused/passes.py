"""The scripts of a layer's forward and backward passes, for one shape of input.

The examples are dealt out to *shards*, one a thread, which share nothing that they write until the
weights' gradients are added up.
"""

import dataclasses
from collections.abc import Collection

from keras_gates.compiler.cpu.codegen.target import Target
from keras_gates.compiler.cpu.runtime.commands import Argument, BufferView, CommandBuffer, Commands
from keras_gates.compiler.cpu.runtime.memory import round_up
from keras_gates.engines.fused import kernels
from keras_gates.engines.fused.named import Named
from keras_gates.engines.fused.program import Program
from keras_gates.engines.fused.weights import Weights

Shapes = dict[str, tuple[int, ...]]
Arguments = dict[str, Argument]

# A history larger than this is not kept. Its segments are recomputed from checkpoints instead.
HISTORY_BYTES = 512 << 20
SEGMENT_BYTES = 16 << 20
_THREAD_COST = 4_000_000  # multiplications in the time that it takes to wake one more thread
# Entries per chunk: deep enough for the weight gradients' product, small enough for the cache.
_CHUNK_ENTRIES = 128


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is settled before the arrays arrive."""

    program: Program
    target: Target
    threads: int
    reverse: bool
    sequences: bool  # whether every step's output is wanted
    hold: bool  # whether masked steps repeat the last output, rather than show zeros


@dataclasses.dataclass(frozen=True)
class _Shard:
    """`matrices` holds its row of each table of the schedule, and its scratch."""

    rows: int
    chunk_steps: int
    history: BufferView  # a row for each entry or, if segmented, for each row of each checkpoint
    matrices: dict[str, BufferView]

    @property
    def examples(self) -> BufferView:
        return self.matrices["examples"].band(0, self.rows)

    @property
    def arguments(self) -> Arguments:
        return {**self.matrices, "chunk_steps": self.chunk_steps}


class Pass:
    """Writes one script. `shapes` are those of the arrays that `runner` describes."""

    def __init__(self, plan: Plan, shapes: Shapes, results: Shapes) -> None:
        self.plan, self.program, self.shapes = plan, plan.program, shapes
        self.batch, self.length, self.features = shapes["x"]
        self.units = shapes["states"][2]
        # An update costs about as much as a product with 64 more rows.
        work = self.batch * self.length * (self.features + self.units + 64) * self.units
        useful = round((work * self.program.gates / _THREAD_COST) ** 0.5)
        threads = max(1, min(plan.threads, useful, self.batch))
        self.script = script = Named(plan.target, self.program.dtype, threads, shapes, results)
        self.weights = weights = Weights(script, self.program, self.features, self.units)
        self.padded, self.state_width = weights.padded, self.program.states * weights.padded

        self.record_width = (self.program.slots + self.program.recorded_states) * self.padded
        step_bytes = max(self.batch, 1) * self.record_width * script.itemsize
        self.segmented = self.length * step_bytes > HISTORY_BYTES
        self.segment_steps = max(SEGMENT_BYTES // step_bytes, int(self.length**0.5))
        self.segments = range(0, self.length, self.segment_steps)
        self.history_shape = (
            (len(self.segments), self.batch, self.state_width)
            if self.segmented
            else (self.length, self.batch, self.record_width)
        )

        self.shared: Arguments = {
            "matmul": kernels.matmul(plan.target, script.dtype).address,
            "batch": self.batch,
            "length": self.length,
            "features": self.features,
            "units": self.units,
            "padded_units": self.padded,
            "reverse": plan.reverse,
            "hold": plan.hold and "mask" in shapes,
            "begin": 0,
            "end": self.length,
            "constants": script.given("constants") if self.program.constants else None,
            **{
                name: script.given(name) if name in shapes else None
                for name in ("x", "mask", "cuts", "input_masks", "recurrent_masks")
            },
            **weights.elementwise(shapes),
        }
        self.shards = self._shards()

    def forward(self, keep_history: bool) -> CommandBuffer:
        """Makes "outputs", the "final" states and a "history", which is empty unless kept."""
        script, kernel = self.script, kernels.forward(self.program, self.plan.target)
        width, length = self.units * len(self.program.outputs), self.length * self.plan.sequences
        outputs = self._result_by_step("outputs", (self.batch, length, width))
        final = script.made("final", self.shapes["states"])
        shared = self._forward_arguments() | {"outputs": outputs if length else None}

        def run(shard: _Shard) -> Commands:
            states, task = self._gathered("states", shard)
            arguments = shared | shard.arguments | {"states": states, "history": None}
            if keep_history and self.segmented:
                for span, checkpoint in self._checkpoints(shard):
                    task += [script.copy(checkpoint, states), script.call(kernel, arguments | span)]
            else:
                arguments["history"] = shard.history if keep_history else None
                task.append(script.call(kernel, arguments))
            return task + self._scatter(final, states, shard)

        script.stage(self.weights.preparation)
        script.stage(map(run, self.shards))
        return script.finish()

    def backward(self, wanted: Collection[str]) -> CommandBuffer:
        """Makes "d_states", and "d_" + name for the wanted ones of "x", "probe" and the weights.

        That of "probe" is (batch, time, parts + 1) norms: of each state part's gradient, and of
        what the step adds to the recurrent kernel's.
        """
        script, weights = self.script, self.weights
        initial = script.made("d_states", self.shapes["states"])
        zeros = script.scratch(1, self.padded + round_up(self.features, weights.lanes))
        weights.preparation[0].append(script.clear(zeros))
        shared = self.shared | weights.panels("recurrent_kernel", transpose=True)
        shared |= {"zeros": zeros, "dx": None, "norms": None, "outputs": None}
        shared |= {f"kernel{n}": None for n in range(len(self.program.input_products))}
        if "d_outputs" in self.shapes:
            shared["outputs"] = script.given("d_outputs")
        if "x" in wanted:
            shared["dx"] = self._result_by_step("d_x", self.shapes["x"])
            shared |= weights.panels("kernel", transpose=True)
        if "probe" in wanted:
            shape = (self.batch, self.length, self.program.states + 1)
            shared["norms"] = self._result_by_step("d_probe", shape, blank=True)
        replay = self._forward_arguments() | {"outputs": None} if self.segmented else {}

        def run(shard: _Shard, totals: dict[str, BufferView]) -> Commands:
            states, task = self._gathered("d_final", shard)
            task += map(script.clear, totals.values())
            task.append(script.clear(shard.matrices["previous"]))  # norms read its padding
            arguments = shared | shard.arguments | totals | {"states": states}
            if "kernel" not in wanted:
                arguments["sums"] = None
            task += self._back_through_time(shard, arguments, replay | shard.arguments)
            return task + self._scatter(initial, states, shard)

        script.stage(weights.preparation)
        script.stage(map(run, self.shards, map(weights.totals, range(script.threads))))
        if "kernel" in wanted:
            script.stage(weights.gradients(self.shapes))
        return script.finish()

    def _back_through_time(
        self, shard: _Shard, arguments: Arguments, replay: Arguments
    ) -> Commands:
        script, backward = self.script, kernels.backward(self.program, self.plan.target)
        states, task = self._gathered("states", shard)
        if not self.segmented:
            arguments = arguments | {"history": shard.history, "initial": states}
            return [*task, script.call(backward, arguments)]
        forward = kernels.forward(self.program, self.plan.target)
        history = script.scratch(self.segment_steps * shard.rows, self.record_width)
        for span, checkpoint in reversed(self._checkpoints(shard)):
            span |= {"history": history, "initial": checkpoint}
            task += [
                script.copy(states, checkpoint),
                script.call(forward, replay | span | {"states": states}),
                script.call(backward, arguments | span),
            ]
        return task

    def _shards(self) -> list[_Shard]:
        script, count = self.script, self.script.threads

        def integers(rows: int, columns: int) -> BufferView:
            return script.scratch(rows, columns, itemsize=8)

        most = -(-self.batch // count)
        sizes = {"examples": most, "firsts": most, "entries_before": self.length + 1, "steps": 1}
        tables = {name: integers(count, size) for name, size in sizes.items()}
        masked = "mask" in self.shapes
        self.shared["positions"] = integers(1, self.batch * self.length + 1) if masked else None
        working = {"starts": integers(1, self.batch + 1), "longer": integers(1, self.length + 1)}
        arguments = {**self.shared, **tables, **working, "shards": count}
        self.weights.preparation[-1].append(
            script.call(kernels.schedule(self.plan.target), arguments)
        )

        kept, _, width = self.history_shape
        history, shards, done = script.given("history", kept * self.batch, width), [], 0
        for n in range(count):
            rows = len(range(n, self.batch, count))
            steps = max(1, min(self.length, _CHUNK_ENTRIES // max(rows, 1)))
            own = {name: table.part(n, 1) for name, table in tables.items()}
            part = history.part(kept * done, kept * rows)
            shards.append(_Shard(rows, steps, part, own | self._chunk(rows * steps)))
            done += rows
        return shards

    def _chunk(self, entries: int) -> dict[str, BufferView]:
        """Scratch matrices with a row for each entry of a chunk."""
        program = self.program
        widths = {
            "slots": (program.slots + program.unit_values) * self.padded,
            "inputs": max(1, program.input_masks) * round_up(self.features, self.weights.lanes),
            "previous": max(1, program.recurrent_masks) * self.padded,
            "spare": max(self.padded, self.features),
        }
        return {name: self._matrix(entries, width) for name, width in widths.items()}

    def _matrix(self, rows: int, width: int) -> BufferView:
        """A spare vector keeps the rows of power-of-two widths off the same cache sets."""
        return self.script.scratch(rows, round_up(width + 1, self.weights.lanes))

    def _forward_arguments(self) -> Arguments:
        return {
            **self.shared,
            **self.weights.panels("kernel", transpose=False),
            **self.weights.panels("recurrent_kernel", transpose=False),
        }

    def _result_by_step(self, name: str, shape: tuple[int, ...], blank: bool = False) -> BufferView:
        """Masked steps are never visited, so what would be written there must start as zeros."""
        result = self.script.made(name, shape)
        if blank or "mask" in self.shapes:
            rows = -(-result.rows // self.script.threads)
            for n, task in enumerate(self.weights.preparation):
                if (count := min(rows, result.rows - n * rows)) > 0:
                    share = result.part(n * rows, count)
                    task.append(self.script.clear(share.folded(count * result.columns)))
        return result

    def _checkpoints(self, shard: _Shard) -> list[tuple[Arguments, BufferView]]:
        """Each segment's steps, and the place of the states that it starts from."""
        return [
            (
                {"begin": begin, "end": begin + self.segment_steps},
                shard.history.part(n * shard.rows, shard.rows),
            )
            for n, begin in enumerate(self.segments)
        ]

    def _gathered(self, name: str, shard: _Shard) -> tuple[BufferView, Commands]:
        """The shard's rows of some states, with their parts side by side, and how to fill them."""
        rows = self._matrix(shard.rows, self.state_width)
        given = self.script.given(name, self.program.states * self.batch, self.units)
        return rows, [self.script.clear(rows)] + [
            self.script.copy(ours, theirs, source_rows=shard.examples)
            for ours, theirs in self._parts(rows, given)
        ]

    def _scatter(self, out: BufferView, rows: BufferView, shard: _Shard) -> Commands:
        return [
            self.script.copy(theirs, ours, out_rows=shard.examples)
            for ours, theirs in self._parts(rows, out)
        ]

    def _parts(self, rows: BufferView, stacked: BufferView) -> list[tuple[BufferView, BufferView]]:
        return [
            (rows.band(n * self.padded, self.units), stacked.part(n * self.batch, self.batch))
            for n in range(self.program.states)
        ]
