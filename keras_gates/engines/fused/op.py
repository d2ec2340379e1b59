"""The kernels as a TensorFlow function that can be differentiated any number of times."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_gates.cells.equations import Recurrence
from keras_gates.compiler.cpu.codegen import target
from keras_gates.compiler.cpu.runtime import threads
from keras_gates.engines import portable
from keras_gates.engines.fused import runner
from keras_gates.engines.fused.passes import Plan
from keras_gates.engines.fused.program import Program
from keras_gates.engines.fused.runner import Arrays
from keras_gates.engines.scan import Result, Scan
from keras_gates.framework import private
from keras_gates.framework.private import Tensor

Tensors = dict[str, Tensor]


def run(program: Program, recurrence: Recurrence, scan: Scan) -> Result:
    plan = Plan(
        program,
        target.host(),
        threads.allowance(),
        reverse=scan.reverse,
        sequences=scan.sequences,
        hold=not scan.zero_masked,
    )
    outputs, stacked = _Call(plan, recurrence, scan).forward()
    states = tf.unstack(stacked, len(scan.states))
    last = recurrence.output(states)
    if scan.mask is not None:
        final = 0 if scan.reverse else -1
        shown = scan.mask[:, final] if scan.zero_masked else tf.reduce_any(scan.mask, axis=1)
        last = tf.where(shown[:, None], last, tf.zeros_like(last))
    return last, outputs if scan.sequences else last, states


class _Call:
    """One call of a layer, and the ops that differentiate it."""

    def __init__(self, plan: Plan, recurrence: Recurrence, scan: Scan) -> None:
        self.plan, self.recurrence, self.scan = plan, recurrence, scan
        self.primals: Tensors = {"x": scan.x, "states": tf.stack(scan.states), **recurrence.weights}
        if scan.probe is not None:
            self.primals["probe"] = scan.probe
        masks = {
            "input_masks": recurrence.input_masks,
            "recurrent_masks": recurrence.recurrent_masks,
        }
        self.fixed: Tensors = {name: tf.stack(group) for name, group in masks.items() if group}
        flags = {"mask": scan.mask, "cuts": scan.cuts}
        self.fixed |= {name: tensor for name, tensor in flags.items() if tensor is not None}

        # What a tape follows now is a hint at which gradients will be asked for.
        taped = {name for name, tensor in self.primals.items() if private.on_tape([tensor])}
        self.keep_history = bool(taped)
        self.wanted = (taped or set(self.primals)) | {"states"}
        if self.wanted & set(recurrence.weights):
            self.wanted |= set(recurrence.weights)

    def forward(self) -> tuple[Tensor, Tensor]:
        plan, keep_history, (batch, length, _) = self.plan, self.keep_history, self.scan.x.shape
        units = self.recurrence.cell.units
        # The batch size is the input's, not the states', so no op trips over a mismatch before us.
        shapes = {
            "outputs": (batch, length if plan.sequences else 0, units * len(plan.program.outputs)),
            "final": (plan.program.states, batch, units),
            "history": (None, None, None),
        }

        @tf.custom_gradient
        def forward(*tensors: Tensor) -> tuple[Any, Callable[..., Any]]:
            primals = dict(zip(self.primals, tensors, strict=True))
            results = self._on_host(
                lambda a: runner.forward(plan, a, keep_history), primals, shapes
            )

            def backward(d_outputs: Tensor, d_final: Tensor) -> list[Tensor]:
                seeds = {"d_final": d_final} | ({"d_outputs": d_outputs} if plan.sequences else {})
                seeds = {name: tf.convert_to_tensor(seed) for name, seed in seeds.items()}
                return self._backward(primals | seeds, results["history"])

            return (results["outputs"], results["final"]), backward

        return forward(*self.primals.values())

    def _backward(self, inputs: Tensors, history: Tensor) -> list[Tensor]:
        plan = self.plan

        def gradients(given: Tensors, names: set[str]) -> Tensors:
            shapes = {f"d_{name}": given[name].shape for name in self.primals if name in names}
            arguments, wanted = given | {"history": history}, frozenset(names)
            found = self._on_host(lambda a: runner.backward(plan, a, wanted), arguments, shapes)
            return {name.removeprefix("d_"): gradient for name, gradient in found.items()}

        @tf.custom_gradient
        def backward(*tensors: Tensor) -> tuple[Any, Callable[..., Any]]:
            given = dict(zip(inputs, tensors, strict=True))
            return list(gradients(given, self.wanted).values()), self._second_order(given)

        names = [name for name in self.primals if name in self.wanted]
        found = dict(zip(names, backward(*inputs.values()), strict=True))
        if not tf.executing_eagerly() and (rest := set(self.primals) - self.wanted):
            # A tape outside this graph may want more. TensorFlow prunes this op if none does.
            found |= gradients(inputs, rest)
        return [found.get(name) for name in self.primals]

    def _second_order(self, given: Tensors) -> Callable[..., Any]:
        """The backward pass's gradient, found by redoing both passes on the portable engine."""

        def gradient(*cotangents: Tensor) -> list[Tensor]:
            names = [name for name in self.primals if name in self.wanted]
            pairs = {n: c for n, c in zip(names, cotangents, strict=True) if n != "probe"}
            with private.apart_from_forward_mode():
                return _differentiate_twice(self.recurrence, self.scan, given, pairs)

        return gradient

    def _on_host(
        self, function: Callable[[Arrays], Arrays], inputs: Tensors, shapes: dict[str, Any]
    ) -> Tensors:
        """Call a function of NumPy arrays without copying them in or out."""
        inputs = {name: t for name, t in (inputs | self.fixed).items() if name != "probe"}
        names, results = list(inputs), list(shapes)

        def flat(*arrays: np.ndarray) -> list[np.ndarray]:
            found = function(dict(zip(names, arrays, strict=True)))
            return [found[name] for name in results]

        if tf.executing_eagerly():
            tensors = [_adopt(array) for array in flat(*map(np.asarray, inputs.values()))]
        else:
            private.forbid_saving(
                "It was traced for training, and holds keras-gates' fused engine, which can't be "
                "saved. Export with `model.export`, pass the `tf.function` itself rather than a "
                'concrete one, or build the layer with engine="portable".'
            )
            dtypes = [self.plan.program.dtype] * len(results)
            tensors = tf.numpy_function(flat, list(inputs.values()), dtypes, stateful=False)
            tensors = tf.nest.flatten(tensors)
            for tensor, shape in zip(tensors, shapes.values(), strict=True):
                tensor.set_shape(shape)
        return dict(zip(results, tensors, strict=True))


def _adopt(array: np.ndarray) -> Tensor:
    if array.size and array.flags.c_contiguous and array.ctypes.data % 64 == 0:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf.convert_to_tensor(array)


def _differentiate_twice(
    recurrence: Recurrence, scan: Scan, given: Tensors, cotangents: Tensors
) -> list[Tensor]:
    zero = tf.UnconnectedGradients.ZERO
    with tf.GradientTape() as outer:
        outer.watch(given)
        with tf.GradientTape() as inner:
            inner.watch(given)
            weights = {name: given[name] for name in recurrence.weights}
            states = tf.unstack(given["states"], len(scan.states))
            _, outputs, states = portable.run(
                dataclasses.replace(recurrence, weights=weights),
                dataclasses.replace(scan, x=given["x"], states=states, probe=None),
            )
            score = tf.reduce_sum(tf.stack(states) * given["d_final"])
            if scan.sequences:
                score += tf.reduce_sum(outputs * given["d_outputs"])
        first = inner.gradient(score, {n: given[n] for n in cotangents}, unconnected_gradients=zero)
        score = tf.add_n([tf.reduce_sum(first[name] * cotangents[name]) for name in cotangents])
    return outer.gradient(score, list(given.values()), unconnected_gradients=zero)
