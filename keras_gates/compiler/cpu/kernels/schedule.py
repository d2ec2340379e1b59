"""Which examples each shard runs, and at which of their steps.

Masked steps are left out altogether. An example's k-th step is its k-th unmasked one, wherever
that lies, and a shard's rows are sorted longest first, so those still active are always a prefix.

The kernel writes, for the whole batch:
    positions: with a mask, the unmasked steps as example · length + time, and then one past them.
and a row for each shard in:
    examples: by row, its index in the batch.
    firsts: by row, the index of its first step in `positions`.
    entries_before: by step, how many (example, step) pairs come before it.
    steps: how many steps its longest example has.
"""

from keras_gates.compiler.cpu.codegen.ir import I8, I64, Array, Code, Value, Variable
from keras_gates.compiler.cpu.codegen.target import Target


def emit_schedule(target: Target) -> Code:
    code = Code("schedule", target, "float32")
    batch, length, shards = map(code.integer, ("batch", "length", "shards"))
    starts, longer = code.array("starts", I64), code.array("longer", I64)

    def row_of(name: str, shard: Value) -> Array:
        return code.array(name, I64) + shard * code.integer(f"{name}_stride")

    def length_of(example: Value) -> Value:
        return starts[example + 1] - starts[example]

    _list_positions(code, starts)

    # A counting sort: longer[n] becomes the number of examples with more than n steps.
    with code.loop(length + 1) as n:
        longer[n] = code.index(0)
    with code.loop(batch) as example, code.when(length_of(example) > 0):
        longer[length_of(example) - 1] += 1
    with code.loop(length) as back:
        longer[length - 1 - back] += longer[length - back]

    # The examples are dealt out in turn, so the shards' work is as even as can be.
    with code.loop(shards) as shard:
        before, steps = row_of("entries_before", shard), row_of("steps", shard)
        before[0] = steps[0] = code.index(0)
        with code.loop(length) as step, code.when(longer[step] > shard):
            before[step + 1] = before[step] + (longer[step] - shard + shards - 1) // shards
            steps[0] = step + 1
    with code.loop(batch) as example:
        rank = longer[length_of(example)]
        longer[length_of(example)] = rank + 1
        row_of("examples", rank % shards)[rank // shards] = example
        row_of("firsts", rank % shards)[rank // shards] = starts[example]
    return code


def _list_positions(code: Code, starts: Array) -> None:
    """Also sets `starts`: by example, how many steps come before its own."""
    batch, length = code.integer("batch"), code.integer("length")
    positions, count = code.array("positions", I64), Variable(code.index(0))
    with code.loop(batch) as example:
        starts[example] = count.value
        with code.when(~code.given("mask")):
            count.value += length
        with code.when(code.given("mask")), code.loop(length) as step:
            time = code.given("reverse").pick(length - 1 - step, step)
            with code.when(code.array("mask", I8)[example * length + time] > 0):
                positions[count.value] = example * length + step
                count.value += 1
    starts[batch] = count.value
    with code.when(code.given("mask")):
        positions[count.value] = batch * length
