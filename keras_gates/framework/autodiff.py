"""Gradients by tensors in the middle of a model, on each of Keras' backends."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_gates.framework.private import Tensor

# Takes a tensor whose gradient is wanted, and returns the one to use in its place.
Follow = Callable[[Tensor], Tensor]
Differentiable = Callable[[Follow], Tensor]


def backpropagate(run: Differentiable, seed: Tensor) -> tuple[Tensor, Callable[[Tensor], Any]]:
    """Call `run`, and send `seed` back from each entry of its result.

    Returns that result, and a function from what `Follow` returned to its gradient. That is None
    where the backend can tell that the result doesn't depend on it. `run` may be called twice.
    """
    differentiate = {"tensorflow": _by_tape, "torch": _by_autograd, "jax": _by_vjp}
    result, followed, gradients = differentiate[keras.backend.backend()](run, seed)
    return result, lambda tensor: next(
        gradient for known, gradient in zip(followed, gradients, strict=True) if known is tensor
    )


def _seeds(result: Tensor, seed: Tensor) -> Tensor:
    return ops.ones_like(result) * ops.cast(seed, result.dtype)


def _by_tape(run: Differentiable, seed: Tensor) -> tuple[Tensor, list[Tensor], Any]:
    import tensorflow as tf

    followed: list[Tensor] = []

    def follow(tensor: Tensor) -> Tensor:
        tape.watch(tensor)
        followed.append(tensor)
        return tensor

    with tf.GradientTape(watch_accessed_variables=False) as tape:
        result = run(follow)
    return result, followed, tape.gradient(result, followed, _seeds(result, seed))


def _by_autograd(run: Differentiable, seed: Tensor) -> tuple[Tensor, list[Tensor], Any]:
    import torch

    followed: list[Tensor] = []

    def follow(tensor: Tensor) -> Tensor:
        followed.append(tensor.requires_grad_())
        return tensor

    with torch.enable_grad():
        result = run(follow)
    if not (followed and result.requires_grad):
        return result, followed, [None] * len(followed)
    gradients = torch.autograd.grad(result, followed, _seeds(result, seed), allow_unused=True)
    return result.detach(), followed, gradients


def _by_vjp(run: Differentiable, seed: Tensor) -> tuple[Tensor, list[Tensor], Any]:
    """JAX differentiates by arguments only, so zeros are passed in and added to each tensor."""
    import jax

    shapes: list[Any] = []
    followed: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        shapes.append((tensor.shape, tensor.dtype.name))
        return tensor

    def perturbed(zeros: list[Tensor]) -> Tensor:
        def follow(tensor: Tensor) -> Tensor:
            followed.append(tensor + zeros[len(followed)])
            return followed[-1]

        return run(follow)

    jax.eval_shape(lambda: run(note))
    result, pull_back = jax.vjp(perturbed, [ops.zeros(*shape) for shape in shapes])
    return result, followed, pull_back(_seeds(result, seed))[0]
