"""Emits the loops and products of a stage."""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping

from keras_gates.compiler.cpu.codegen.ir import Array, Code, Value, Variable
from keras_gates.compiler.cpu.codegen.vector_math import evaluate, maximum
from keras_gates.compiler.cpu.kernels.context import Rows
from keras_gates.compiler.cpu.kernels.matmul import Matrix, multiply, panel_width
from keras_gates.compiler.cpu.layout import WORKSPACE, Place, round_up
from keras_gates.compiler.cpu.loops import Loop, Product, Stage
from keras_gates.compiler.graph import in_order

_FEW_PLACES = 12  # that a loop reads and writes; with more, registers run short

# reduction -> how two values combine, and the value that changes nothing
_REDUCTIONS: dict[str | None, tuple[Callable[[Value, Value], Value], float]] = {
    "sum": (operator.add, 0),
    "max": (maximum, -float("inf")),
}


def emit_once(code: Code, stage: Stage) -> None:
    """A stage of shared values, whose regions have one row."""
    loops = [op for op in stage if isinstance(op, Loop)]
    for loop in loops:
        _emit_loop(code, loop, {region: code.array(region) for region in _regions(loops)})


def emit_stage(rows: Rows, stage: Stage) -> None:
    """Products take all rows at once. The loops between two of them take one row after another."""
    code = rows.context.code
    for _, group in itertools.groupby(stage, type):
        ops = list(group)
        for product in (op for op in ops if isinstance(op, Product)):
            _emit_product(rows, product)
        if loops := [op for op in ops if isinstance(op, Loop)]:
            for row in rows:
                starts = {region: row.start(region) for region in _regions(loops)}
                upcoming = rows.upcoming.row(row.index) if rows.upcoming else None
                for loop in loops:
                    _emit_loop(code, loop, starts, upcoming)


def _loads(loop: Loop) -> list[Place]:
    nodes = in_order(store.value for store in loop.stores)
    return [node.label[1] for node in nodes if node.op == "leaf"]


def _regions(loops: Iterable[Loop]) -> list[str]:
    places = (p for loop in loops for p in (*_loads(loop), *(s.target for s in loop.stores)))
    return sorted({place.region for place in places})


def _can_read_past(place: Place) -> bool:
    """Whether a whole vector may be read where the elements end. The rest of it is garbage."""
    return place.strides[-1] <= 1 and (place.region in WORKSPACE or place.is_padded)


def _emit_product(rows: Rows, product: Product) -> None:
    code, band = rows.context.code, product.band
    width, depth = panel_width(code.target, code.dtype), product.vector.size
    multiply(
        rows.matrix(product.target),
        rows.matrix(product.addend),
        rows.matrix(product.vector),
        Matrix(code.array(f"panels{rows.context.lowered.bands.index(band)}"), width),
        (rows.count, round_up(product.target.size, code.lanes), depth),
        b_panel=round_up(depth, code.lanes) * width,
    )


def _emit_loop(
    code: Code, loop: Loop, starts: Mapping[str, Array], upcoming: Array | None = None
) -> None:
    size, loads, lanes = loop.shape[-1], _loads(loop), code.lanes
    if all(map(_can_read_past, loads)) and all(store.target.is_padded for store in loop.stores):
        size = round_up(size, lanes)  # the last vector needs no code of its own
    # A gate is a long chain of ops that each wait for the last, so several vectors go at once.
    most = 4 if len(loads) + len(loop.stores) <= _FEW_PLACES else 2
    with code.interleaving(1 if size % lanes else math.gcd(size // lanes, most)):
        _emit_nest(code, loop, size, starts, upcoming)


def _emit_nest(
    code: Code, loop: Loop, size: int, starts: Mapping[str, Array], upcoming: Array | None
) -> None:
    with contextlib.ExitStack() as nest:
        outer = [nest.enter_context(code.loop(length)) for length in loop.shape[:-1]]

        def line(place: Place, start: Array | None = None) -> Array:
            """Where the place's last axis begins."""
            steps = (i * stride for i, stride in zip(outer, place.strides, strict=False) if stride)
            return (start or starts[place.region]) + sum(steps, code.index(place.offset))

        # A reduction along the last axis keeps a vector of partial results.
        partial = {
            store: Variable(code.constant(_REDUCTIONS[store.reduction][1], code.vector))
            for store in loop.stores
            if store.target.strides[-1] == 0
        }
        for first, count in code.strips(size):
            loaded = {}
            for place in _loads(loop):
                read = code.lanes if _can_read_past(place) else count
                loaded[place] = line(place).strided(first, place.strides[-1], read)
            for place in loaded:
                if upcoming and place.region == "record":
                    for offset in range(0, count, code.target.lanes(code.dtype)):
                        line(place, upcoming).prefetch(first + offset)
            values = evaluate(code, [store.value for store in loop.stores], loaded)
            for store, value in zip(loop.stores, values, strict=True):
                target, stride = line(store.target), store.target.strides[-1]
                if store in partial:
                    combine, neutral = _REDUCTIONS[store.reduction]
                    value = code.lanes_below(code.index(count)).pick(value, neutral)
                    partial[store].value = combine(partial[store].value, value)
                    continue
                if store.reduction:
                    value = _REDUCTIONS[store.reduction][0](
                        target.strided(first, stride, count), value
                    )
                target.set_strided(
                    first, stride, code.lanes if store.target.is_padded else count, value
                )
        for store, vector in partial.items():
            combine, target = _REDUCTIONS[store.reduction][0], line(store.target)
            value = vector.value.fold(combine)
            target[0] = combine(target[0], value) if 0 in store.target.strides[:-1] else value
