"""The one way from Keras' recurrent layers to the engines: `inner_loop`.

Our layers override it. `accelerate` and the hooks put it on stock instances.
"""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_gates.cells.changes import change_in
from keras_gates.engines import own_loops
from keras_gates.engines.choice import Choice, run_best
from keras_gates.engines.guards import check_time_distributed, with_batch_checked
from keras_gates.engines.probes import OBSERVER
from keras_gates.engines.scan import Scan, ScanOutputs
from keras_gates.framework import private
from keras_gates.framework.patching import method_author
from keras_gates.framework.private import Tensor


def inner_loop(
    layer: Any, sequences: Tensor, initial_state: Any, mask: Any, training: bool = False
) -> ScanOutputs:
    """Run the layer's cell, or each of its stacked cells in turn, and note the engine."""
    check_time_distributed(layer)
    mask = tree.flatten(mask)[0]
    if layer.stateful:  # on PyTorch these are overwritten before the backward pass reads them
        initial_state = tree.map_structure(ops.copy, initial_state)
    scan = Scan(
        x=sequences,
        states=list(initial_state) if tree.is_nested(initial_state) else [initial_state],
        mask=None if mask is None else _as_steps(mask),
        reverse=layer.go_backwards,
        sequences=layer.return_sequences,
        zero_masked=layer.zero_output_for_mask,
        unroll=layer.unroll,
        training=bool(training),
    )
    if (chunk := getattr(layer, "bptt_steps", None)) and (training or private.in_training_call()):
        scan = dataclasses.replace(scan, cuts=_cuts(scan, chunk))
    return own_loops.arriving(layer, functools.partial(_run_layer, layer, scan))


class _StandIn:
    """Set on a layer in place of its method `name`. Code of the user's own still runs."""

    def __init__(self, layer: Any, name: str) -> None:
        self.layer, self.name, self.replaced = layer, name, vars(layer).get(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.layer
        if self.name == "inner_loop" and not self.replaced and own_loops.is_stock(layer):
            return inner_loop(layer, *args, **kwargs)
        code = functools.partial(self.__wrapped__, *args, **kwargs)
        return own_loops.run_as_written(layer, code, inner_loop)

    @property
    def __wrapped__(self) -> Callable[..., Any]:  # whose signature Keras reads
        return self.replaced or types.MethodType(getattr(type(self.layer), self.name), self.layer)


def attach(layer: Any) -> bool:
    """Send a layer's loop to the engines. False if it goes there already."""
    attributes = vars(layer)
    if any(isinstance(attributes.get(name), _StandIn) for name in ("inner_loop", "call")):
        return False
    names = []
    if "inner_loop" in attributes or type(layer).inner_loop is not inner_loop:
        names.append("inner_loop")
    # A `tf.function` is left alone: once traced it runs no Python, and would seem to reach no loop.
    is_python = isinstance(layer.call, types.FunctionType | types.MethodType)
    if is_python and method_author(layer, "call") not in own_loops.KNOWN_AUTHORS:
        names.append("call")
    attributes.update({name: _StandIn(layer, name) for name in names})
    return bool(names)


def detach(layer: Any) -> None:
    """Undo an `attach` that returned True."""
    attributes = vars(layer)
    for name in ("inner_loop", "call"):
        if isinstance(stand_in := attributes.get(name), _StandIn):
            del attributes[name]
            if stand_in.replaced:
                attributes[name] = stand_in.replaced
    if not hasattr(type(layer), "last_engine"):  # a stock layer is left as it was found
        attributes.pop("last_engine", None)


def cells_of(layer: Any) -> list[Any]:
    """The cells that the engines run in turn. A stack that has been changed runs as one."""
    return list(layer.cell.cells) if _is_plain_stack(layer.cell) else [layer.cell]


def _is_plain_stack(cell: Any) -> bool:
    return type(cell) is keras.layers.StackedRNNCells and not change_in(cell, "keras")


def _as_steps(mask: Tensor) -> Tensor:
    mask = ops.cast(mask, "bool")
    return ops.squeeze(mask, -1) if len(mask.shape) == 3 else mask


def _cuts(scan: Scan, chunk: int) -> Tensor:
    """The first step of each chunk. Chunks are counted from the end, so the last one is whole."""
    real = ops.ones(ops.shape(scan.x)[:2], "bool") if scan.mask is None else scan.mask
    done = ops.cumsum(ops.cast(real, "int32"), axis=1)
    to_go = done if scan.reverse else done[:, -1:] - done + 1
    return ops.logical_and(ops.equal(to_go % chunk, 0), to_go < done[:, -1:])


def _run_layer(layer: Any, scan: Scan) -> ScanOutputs:
    if _is_plain_stack(layer.cell):
        result, engine = _run_stack(layer, scan)
    else:
        result, engine = _run(layer, layer.cell, scan)
    object.__setattr__(layer, "last_engine", engine)
    return result


def _run_stack(layer: Any, scan: Scan) -> tuple[ScanOutputs, Choice]:
    cells, states, engines = layer.cell.cells, [], []
    for index, (cell, state) in enumerate(zip(cells, scan.states, strict=True)):
        own = dataclasses.replace(
            scan,
            states=list(state) if tree.is_nested(state) else [state],
            sequences=scan.sequences or index < len(cells) - 1,
        )
        (last, outputs, final), engine = _run(layer, cell, own)
        states.append(final if tree.is_nested(state) else final[0])
        engines.append(engine)
        if index < len(cells) - 1:  # the next cell reads the outputs in the input's order
            scan = dataclasses.replace(scan, x=ops.flip(outputs, 1) if scan.reverse else outputs)
    return (last, outputs, states), next((e for e in engines if e.name != "fused"), engines[0])


def _run(layer: Any, cell: Any, scan: Scan) -> tuple[ScanOutputs, Choice]:
    if observer := OBSERVER.get():
        scan = dataclasses.replace(scan, probe=observer(layer, cell, scan))
    return run_best(layer, cell, with_batch_checked(layer, scan))
