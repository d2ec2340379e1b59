"""Routines as JAX primitives, which every transformation can take.

The forward pass's derivative is a linear primitive, whose transpose is the backward pass. Each of
the three also has a form in plain ops, for what no kernel does: forward mode, higher orders and
exports.
"""

import ctypes
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
import numpy as np
from jax.interpreters import ad, batching, mlir

from keras_gates.compiler.cpu.runtime import entry, xla
from keras_gates.compiler.cpu.runtime.routine import INTEGERS, Routine, planned, run
from keras_gates.engines.bindings import Function
from keras_gates.framework import private
from keras_gates.framework.private import Tensor

Flags = tuple[bool, ...]

_PRIMITIVE = jax.extend.core.Primitive("keras_gates")
_PRIMITIVE.multiple_results = True


def thread_limit() -> int:
    return 0


def objection(primals: list[Tensor], training: bool) -> str | None:
    is_symbolic = any(jax.export.is_symbolic_dim(size) for t in primals for size in t.shape)
    if is_symbolic or private.called_from("keras.src.export.", "jax._src.export.", "jax2onnx."):
        return "the model is being exported"
    if any(not jax.typeof(primal).sharding.mesh.empty for primal in primals):
        return "the call is spread over a mesh of devices, and XLA can split only its own ops"
    return None


def apply(function: Function, primals: list[Tensor], fixed: list[Tensor]) -> list[Tensor]:
    return _Forward(function, len(primals), len(fixed), keep=False)(*primals, *fixed)[:-1]


@dataclasses.dataclass(frozen=True, eq=False)
class _Op:
    """What the primitive computes. Its inputs start with so many `primals` and so many `fixed`."""

    function: Function = dataclasses.field(repr=False)
    primals: int
    fixed: int

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        return _PRIMITIVE.bind(*inputs, op=self)

    def routine(self) -> Routine | None:
        return None

    def plain(self, *inputs: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def results(self, inputs: Sequence[Tensor]) -> list[jax.core.ShapedArray]:
        if routine := self.routine():
            shapes = routine.result_shapes([tensor.shape for tensor in inputs], INTEGERS)
            return [jax.core.ShapedArray(shape, inputs[0].dtype) for shape in shapes]
        forward = _Forward(self.function, self.primals, self.fixed, keep=False)
        return forward.results(inputs[: self.primals + self.fixed])[:-1]

    def jvp(self, inputs: Sequence[Tensor], tangents: Sequence[Tensor]) -> tuple[Any, Any]:
        moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]
        plain = _of_some(self.plain, inputs, moving)
        return self(*inputs), jax.jvp(plain, _some(inputs, moving), _some(tangents, moving))[1]

    def outputs(self, *inputs: Tensor) -> list[Tensor]:
        primals, rest = inputs[: self.primals], inputs[self.primals :]
        return list(self.function.reference([*primals], [*rest[: self.fixed]]))


@dataclasses.dataclass(frozen=True, eq=False)
class _Forward(_Op):
    """From [*primals, *fixed] to [*outputs, residuals]."""

    keep: bool

    def routine(self) -> Routine:
        return self.function.forward(self.keep)

    def plain(self, *inputs: Tensor) -> list[Tensor]:
        return [*self.outputs(*inputs), ad.zeros_like_aval(self.results(inputs)[-1])]

    def jvp(self, inputs: Sequence[Tensor], tangents: Sequence[Tensor]) -> tuple[Any, Any]:
        wanted = tuple(not isinstance(tangent, ad.Zero) for tangent in tangents[: self.primals])
        if not any(wanted):
            return self(*inputs), [*map(ad.Zero, self.results(inputs))]
        *outputs, residuals = dataclasses.replace(self, keep=True)(*inputs)
        tangent = _Tangent(self.function, self.primals, self.fixed, wanted)
        found = tangent(*inputs, residuals, *_some(tangents, wanted))
        kept = residuals if self.keep else ad.zeros_like_aval(self.results(inputs)[-1])
        return [*outputs, kept], [*found, ad.Zero(jax.typeof(kept))]


@dataclasses.dataclass(frozen=True, eq=False)
class _Tangent(_Op):
    """From [*primals, *fixed, residuals, *wanted primals' tangents] to the outputs' tangents."""

    wanted: Flags

    def plain(self, *inputs: Tensor) -> list[Tensor]:
        outputs, tangents = _of_some(self.outputs, inputs, self.wanted), inputs[-sum(self.wanted) :]
        return jax.jvp(outputs, _some(inputs, self.wanted), tangents)[1]

    def transpose(self, cotangents: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        known = inputs[: -sum(self.wanted)]
        backward = _Backward(self.function, self.primals, self.fixed, self.wanted)
        return [None] * len(known) + backward(*known, *map(ad.instantiate_zeros, cotangents))


@dataclasses.dataclass(frozen=True, eq=False)
class _Backward(_Op):
    """From [*primals, *fixed, residuals, *cotangents] to the wanted primals' gradients."""

    wanted: Flags

    def routine(self) -> Routine:
        return self.function.backward(self.wanted)

    def plain(self, *inputs: Tensor) -> list[Tensor]:
        outputs = _of_some(self.outputs, inputs, self.wanted)
        pull_back = jax.vjp(outputs, *_some(inputs, self.wanted))[1]
        return list(pull_back([*inputs[self.primals + self.fixed + 1 :]]))


def _some(items: Sequence[Tensor], flags: Sequence[bool]) -> tuple[Tensor, ...]:
    return tuple(itertools.compress(items, flags))


def _of_some(
    function: Callable[..., list[Tensor]], inputs: Sequence[Tensor], flags: Sequence[bool]
) -> Callable[..., list[Tensor]]:
    """The function of its flagged inputs alone."""

    def partial(*some: Tensor) -> list[Tensor]:
        given = dict(zip(_some(range(len(inputs)), flags), some, strict=True))
        return function(*(given.get(n, tensor) for n, tensor in enumerate(inputs)))

    return partial


@_PRIMITIVE.def_impl
def _run_eagerly(*inputs: Tensor, op: _Op) -> list[Tensor]:
    if routine := op.routine():
        placed = (t.sharding for t in inputs if isinstance(t, jax.Array) and t.committed)
        device, results = next(placed, None), run(routine, [*map(np.asarray, inputs)])
        return [jax.numpy.asarray(array, array.dtype, device=device) for array in results]
    return op.plain(*inputs)


def _lower(context: Any, *inputs: Any, op: _Op) -> Any:
    """A trace is cached, and so may be exported, or compiled for a GPU, after it was made."""
    module, routine = context.module_context, op.routine()
    if not routine or module.lowering_parameters.for_export or [*module.platforms] != ["cpu"]:
        return mlir.lower_fun(op.plain)(context, *inputs)
    _register_handler()
    planned(routine, tuple(value.shape for value in context.avals_in))  # raises for wrong shapes
    call = jax.ffi.ffi_call(xla.CALL_TARGET, context.avals_out)
    return mlir.lower_fun(functools.partial(call, entry.key_of(routine)))(context, *inputs)


def _batch(inputs: Sequence[Tensor], axes: Sequence[int | None], op: _Op) -> tuple[Any, Any]:
    if op.routine():
        mapped = [axis is not None for axis in axes]
        stacks = map(
            jax.numpy.moveaxis, _some(inputs, mapped), _some(axes, mapped), [0] * len(axes)
        )
        results = jax.lax.map(lambda some: _of_some(op, inputs, mapped)(*some), [*stacks])
    else:
        results = jax.vmap(op.plain, tuple(axes))(*inputs)
    return results, [0] * len(results)


@functools.cache
def _register_handler() -> None:
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(xla.handler()))
    jax.ffi.register_ffi_target(xla.CALL_TARGET, capsule, platform="cpu")


_PRIMITIVE.def_abstract_eval(lambda *inputs, op: op.results(inputs))
mlir.register_lowering(_PRIMITIVE, _lower)
ad.primitive_jvps[_PRIMITIVE] = lambda inputs, tangents, op: op.jvp(inputs, tangents)
ad.primitive_transposes[_PRIMITIVE] = lambda seeds, *inputs, op: op.transpose(seeds, inputs)
batching.primitive_batchers[_PRIMITIVE] = _batch
