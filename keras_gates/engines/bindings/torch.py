"""Routines as functions of PyTorch's autograd."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from keras_gates.compiler.cpu.runtime.routine import Routine, run
from keras_gates.engines.bindings import Function
from keras_gates.framework import private
from keras_gates.framework.private import Tensor


def thread_limit() -> int:
    return torch.get_num_threads()


def objection(primals: list[Tensor], training: bool) -> str | None:
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return "the model is being exported"
    if private.torch_is_intercepted():
        return "the call is being traced, or is inside a transform of `torch.func`"
    if any(type(t) not in (torch.Tensor, torch.nn.Parameter) or not t.is_cpu for t in primals):
        return "the kernels need ordinary tensors on a CPU"
    if any(forward_ad.unpack_dual(primal).tangent is not None for primal in primals):
        return "the call is differentiated in forward mode"
    return None


def apply(function: Function, primals: list[Tensor], fixed: list[Tensor]) -> list[Tensor]:
    if torch.is_grad_enabled() and any(primal.requires_grad for primal in primals):
        return list(_Forward.apply(function, len(primals), *primals, *fixed))
    return _call(function.forward(False), [*primals, *fixed])[:-1]


class _Forward(torch.autograd.Function):
    """Its inputs are `count` primals, and then the fixed tensors."""

    @staticmethod
    def forward(context: Any, function: Function, count: int, *inputs: Tensor) -> Any:
        *outputs, residuals = _call(function.forward(True), inputs)
        context.function, context.count = function, count
        context.save_for_backward(*inputs, residuals)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *cotangents: Tensor) -> Any:
        function, count, saved = context.function, context.count, context.saved_tensors
        wanted, stop = context.needs_input_grad[2 : 2 + count], len(saved) - 1

        def plain(*inputs: Tensor) -> list[Tensor | None]:
            def outputs(*primals: Tensor) -> list[Tensor]:
                return function.reference([*primals], [*inputs[count:stop]])

            return _pull_back(outputs, inputs[:count], wanted, inputs[stop + 1 :])

        inputs = [*saved, *cotangents]
        if private.torch_is_intercepted() or not all(map(private.torch_has_storage, cotangents)):
            found = iter(plain(*inputs))
        else:
            found = iter(_Backward.apply(function.backward(wanted), plain, *inputs))
        return None, None, *[next(found) if w else None for w in wanted], *[None] * (stop - count)


class _Backward(torch.autograd.Function):
    """A routine whose own gradient is that of `plain`, the same function in plain ops."""

    @staticmethod
    def forward(context: Any, routine: Routine, plain: Callable[..., Any], *inputs: Tensor) -> Any:
        context.plain = plain
        context.save_for_backward(*inputs)
        return tuple(_call(routine, inputs))

    @staticmethod
    def backward(context: Any, *cotangents: Tensor) -> Any:
        wanted = context.needs_input_grad[2:]
        found = iter(_pull_back(context.plain, context.saved_tensors, wanted, cotangents))
        return None, None, *[next(found) if flag else None for flag in wanted]


def _pull_back(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    wanted: Sequence[bool],
    cotangents: Sequence[Tensor],
) -> list[Tensor]:
    """The gradients of the function's wanted inputs."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that a tensor that is passed twice gets each of its gradients once.
        inputs = [tensor.view_as(tensor) for tensor in inputs]
        pairs = [
            (y, g) for y, g in zip(function(*inputs), cotangents, strict=True) if y.requires_grad
        ]
    sources = [*itertools.compress(inputs, wanted)]
    outputs, seeds = [y for y, _ in pairs], [g for _, g in pairs]
    return [
        *torch.autograd.grad(outputs, sources, seeds, create_graph=again, materialize_grads=True)
    ]


def _call(routine: Routine, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [*map(torch.from_numpy, run(routine, [tensor.numpy(force=True) for tensor in inputs]))]
