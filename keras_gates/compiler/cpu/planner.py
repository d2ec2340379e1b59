"""Writes the commands of a pass, for one shape of input.

The examples are dealt out to *shards*, usually one a thread. Threads share nothing that they write
until the weights' gradients are added up.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from keras_gates.compiler.cpu import cache
from keras_gates.compiler.cpu.codegen import jit
from keras_gates.compiler.cpu.kernels.matmul import emit_matmul
from keras_gates.compiler.cpu.kernels.schedule import emit_schedule
from keras_gates.compiler.cpu.loops import Product
from keras_gates.compiler.cpu.program import LoweredBackward, LoweredForward
from keras_gates.compiler.cpu.residuals import residual_layout
from keras_gates.compiler.cpu.runtime.commands import Argument, BufferView, CommandBuffer, Commands
from keras_gates.compiler.cpu.runtime.routine import INTEGERS
from keras_gates.compiler.cpu.signature import Signature
from keras_gates.compiler.cpu.weights import Totals, packed
from keras_gates.compiler.graph import Shape
from keras_gates.errors import InputError

Arguments = dict[str, Argument]  # of a kernel, by name

_THREAD_COST = 4_000_000  # multiplications in the time that it takes to wake one more thread
# A chunk is deep enough for the weight gradients' product, and small enough for the cache.
_CHUNK_ENTRIES, _CHUNK_BYTES = 128, 2 << 20


@dataclasses.dataclass(frozen=True)
class _Shard:
    """`first` counts the rows of earlier shards. `tables` are its part of the schedule."""

    first: int
    rows: int
    tables: dict[str, BufferView]

    @property
    def examples(self) -> BufferView:
        return self.tables["examples"].band(0, self.rows)


class Planner:
    """Use it for one call of `forward` or `backward`."""

    def __init__(self, signature: Signature, shapes: Sequence[Shape]) -> None:
        signature.check(signature.unpack(shapes)[0])
        self.signature, self.step, self.target = signature, signature.step, signature.target
        self.program = program = cache.program(self.step, self.target)
        self.batch, self.length, _ = shapes[0]
        self.residuals = residual_layout(program, self.batch, self.length, INTEGERS)

        useful = round((self.batch * self.length * program.cost / _THREAD_COST) ** 0.5)
        self.threads = max(1, min(signature.threads, useful, self.batch))
        self.commands = commands = CommandBuffer(self.target, self.step.dtype, self.threads, shapes)
        self.preparation: list[Commands] = [[] for _ in range(self.threads)]
        self.inputs, self.further_inputs = signature.unpack(range(len(shapes)))
        inputs = self.inputs
        self.weights = list(map(commands.input, inputs.weights))
        self.common: Arguments = {
            "matmul": jit.shared(emit_matmul, self.target, self.step.dtype).address,
            "batch": self.batch,
            "length": self.length,
            "begin": 0,
            "end": self.length,
            "reverse": signature.reverse,
            "sequences": signature.sequences,
            "hold": signature.hold and signature.has_mask,
            "input": commands.input(inputs.x),
            "constants": commands.input(inputs.constants),
            "mask": None if inputs.mask is None else commands.input(inputs.mask, "bool"),
            "cuts": None if inputs.cuts is None else commands.input(inputs.cuts, "bool"),
            **{f"weight{n}": weight for n, weight in enumerate(self.weights)},
            **{f"dropout{n}": commands.input(mask) for n, mask in enumerate(inputs.dropout)},
        }
        # With no product in the step, an example can run alone, so its state stays in the cache.
        runs_alone = program.has_matrix_state and not program.has_product_in_step
        self.shards = self._shards(max(self.batch, 1) if runs_alone else self.threads)

    def forward(self, keeps_residuals: bool) -> CommandBuffer:
        commands, is_segmented = self.commands, keeps_residuals and self.residuals.is_segmented
        output_shape, *state_shapes = self.signature.output_shapes(self.batch, self.length)
        outputs = self._result_by_step(output_shape)
        final = list(map(commands.result, state_shapes))
        kept = commands.result(self.residuals.shape if keeps_residuals else (0, 0, 0))
        initial = list(map(commands.input, self.inputs.states))
        lowered, kernel = cache.forward(
            self.step, self.target, keeps_residuals and not is_segmented
        )
        common = self.common | self._panels(lowered) | {"outputs": outputs}

        def task(shards: list[_Shard]) -> Iterator[list[int]]:
            workspace, carry = self._workspace(lowered)
            for shard in shards:
                arguments = common | workspace | shard.tables
                yield from self._gather(carry, initial, shard)
                if is_segmented:
                    for span, checkpoint in self._checkpoints(kept, shard):
                        yield commands.copy(checkpoint, carry)
                        yield commands.call(kernel, arguments | span)
                else:
                    yield commands.call(kernel, arguments | {"record": self._share(kept, shard)})
                yield from self._scatter(final, carry, shard)

        tasks = [list(task(self.shards[n :: self.threads])) for n in range(self.threads)]
        commands.stage(self.preparation)
        commands.stage(tasks)
        return commands.finish()

    def backward(self, wanted: Sequence[bool]) -> CommandBuffer:
        commands, inputs = self.commands, self.inputs
        self._check_gradients()
        kept, d_outputs, *d_final = map(commands.input, self.further_inputs)
        results: dict[int | None, BufferView] = {}
        for index in (index for index in inputs.primals if wanted[index]):
            shape, is_probe = commands.inputs[index], index == inputs.probe
            by_step = is_probe or index == inputs.x
            results[index] = (
                self._result_by_step(shape, is_probe) if by_step else commands.result(shape)
            )
        d_weights = {n: results[i] for n, i in enumerate(inputs.weights) if i in results}
        initial = list(map(commands.input, inputs.states))

        lowered, kernel = cache.backward(self.step, self.target)
        totals = Totals(commands, lowered, bool(d_weights))
        common = self.common | self._panels(lowered, inputs.x in results) | {"outputs": d_outputs}
        common |= {"d_input": results.get(inputs.x), "norms": results.get(inputs.probe)}
        if is_segmented := self.residuals.is_segmented:
            replay, replay_kernel = cache.forward(self.step, self.target, True)
            replay_common = self.common | self._panels(replay) | {"outputs": None}

        def task(thread: int) -> Iterator[list[int]]:
            workspace, carry = self._workspace(lowered)
            if is_segmented:
                replay_workspace, states = self._workspace(replay)
                steps = min(self.residuals.segment_steps, self.length)
                record = commands.scratch(steps * self.shards[0].rows, self.program.record.width)
            else:
                states = commands.scratch(carry.rows, carry.stride)
            yield from totals.cleared(thread)
            for shard in self.shards[thread :: self.threads]:
                arguments = common | workspace | shard.tables | totals.arguments(thread)
                yield from self._gather(carry, d_final, shard)
                if is_segmented:
                    for span, checkpoint in reversed(self._checkpoints(kept, shard)):
                        span |= {"record": record, "initial": checkpoint}
                        yield commands.copy(states, checkpoint)
                        yield commands.call(
                            replay_kernel, replay_common | replay_workspace | shard.tables | span
                        )
                        yield commands.call(kernel, arguments | span)
                else:
                    yield from self._gather(states, initial, shard) if lowered.restored else ()
                    own = {"record": self._share(kept, shard), "initial": states}
                    yield commands.call(kernel, arguments | own)
                yield from self._scatter(list(map(results.get, inputs.states)), carry, shard)

        tasks = [list(task(thread)) for thread in range(self.threads)]
        commands.stage(self.preparation)
        commands.stage(tasks)
        commands.stage(totals.summed(d_weights))
        return commands.finish()

    def _check_gradients(self) -> None:
        expected = [self.residuals.shape, *self.signature.output_shapes(self.batch, self.length)]
        if (given := [self.commands.inputs[index] for index in self.further_inputs]) != expected:
            raise InputError(
                f"The residuals and the gradients need shapes {expected}. Received {given}."
            )

    def _shards(self, count: int) -> list[_Shard]:
        commands = self.commands

        def integers(rows: int, columns: int) -> BufferView:
            return commands.scratch(rows, columns, itemsize=8)

        most = -(-self.batch // count)
        sizes = {"examples": most, "firsts": most, "entries_before": self.length + 1, "steps": 1}
        tables = {name: integers(count, size) for name, size in sizes.items()}
        positions = self.batch * self.length + 1
        self.common["positions"] = integers(1, positions) if self.signature.has_mask else None
        working = {"starts": integers(1, self.batch + 1), "longer": integers(1, self.length + 1)}
        arguments = {**self.common, **tables, **working, "shards": count}
        self.preparation[-1].append(
            commands.call(jit.shared(emit_schedule, self.target), arguments)
        )

        shards, first = [], 0
        for n in range(count):
            rows = len(range(n, self.batch, count))
            shards.append(_Shard(first, rows, {name: t.part(n, 1) for name, t in tables.items()}))
            first += rows
        return shards

    def _panels(
        self, lowered: LoweredForward | LoweredBackward, with_d_input: bool = True
    ) -> Arguments:
        """The weights of each product that will run, packed for `matmul`."""
        in_step = {op.band for op in lowered.step if isinstance(op, Product)}
        return {
            f"panels{n}": packed(self.commands, self.weights[band.weight], band, self.preparation)
            if with_d_input or band in in_step
            else None
            for n, band in enumerate(lowered.bands)
        }

    def _workspace(self, lowered: LoweredForward | LoweredBackward) -> tuple[Arguments, BufferView]:
        """One thread's regions, and among them the carry."""
        scratch, regions, rows = self.commands.scratch, lowered.regions, self.shards[0].rows
        fitting = _CHUNK_BYTES // (regions["chunk"].stride * self.commands.itemsize)
        steps = max(1, min(self.length, min(_CHUNK_ENTRIES, fitting) // max(rows, 1)))
        heights = {"shared": 1, "chunk": rows * steps, "step": rows}
        carry, spare = (scratch(rows, self.program.carry.stride) for _ in range(2))
        workspace = {
            name: scratch(height, regions[name].stride) for name, height in heights.items()
        }
        return {**workspace, "carry": carry, "spare_carry": spare, "chunk_steps": steps}, carry

    def _result_by_step(self, shape: Shape, is_partly_written: bool = False) -> BufferView:
        """Masked steps are never visited, so what would be written there must start as zeros."""
        result = self.commands.result(shape)
        if is_partly_written or self.signature.has_mask:
            rows = -(-result.rows // self.threads)
            for n, task in enumerate(self.preparation):
                if (count := min(rows, result.rows - n * rows)) > 0:
                    share = result.part(n * rows, count)
                    task.append(self.commands.clear(share.folded(count * result.columns)))
        return result

    def _share(self, kept: BufferView, shard: _Shard) -> BufferView:
        """The shard's part of the residuals."""
        each = self.residuals.shape[0]
        return kept.part(each * shard.first, each * shard.rows)

    def _checkpoints(self, kept: BufferView, shard: _Shard) -> list[tuple[Arguments, BufferView]]:
        """Each segment's steps, and the place of the carry that it starts from."""
        share, steps = self._share(kept, shard), self.residuals.segment_steps
        return [
            ({"begin": begin, "end": begin + steps}, share.part(n * shard.rows, shard.rows))
            for n, begin in enumerate(range(0, self.length, steps))
        ]

    def _gather(self, carry: BufferView, states: list[BufferView], shard: _Shard) -> Commands:
        """Fill the carry with the shard's rows of the states."""
        return [self.commands.clear(carry)] + [
            self.commands.copy(
                carry.band(part.offset, part.size), state, source_rows=shard.examples
            )
            for part, state in zip(self.program.old, states, strict=False)
        ]

    def _scatter(
        self, states: Sequence[BufferView | None], carry: BufferView, shard: _Shard
    ) -> Commands:
        return [
            self.commands.copy(state, carry.band(part.offset, part.size), out_rows=shard.examples)
            for part, state in zip(self.program.old, states, strict=False)
            if state
        ]
