"""The arguments of a pass over a batch."""

import dataclasses
from collections.abc import Sequence
from typing import Generic, TypeVar

from keras_gates.compiler.cpu.codegen.target import Target
from keras_gates.compiler.graph import Shape
from keras_gates.compiler.step import Step
from keras_gates.errors import InputError

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Operands(Generic[T]):
    """The inputs of a pass: as tensors, as shapes, or as their places in the list of inputs.

    Attributes:
        x: (batch, time, features).
        states: each (batch, size).
        probe: (batch, time, parts + 1). Its "gradient" is the norm of each state's gradient, and of
            what the step adds to the recurrent kernel's.
        mask: (batch, time), false at the steps to skip.
        cuts: (batch, time), true at the steps that pass no gradient back to the state they read.
    """

    x: T
    states: Sequence[T]
    weights: Sequence[T]
    probe: T | None
    constants: T
    dropout: Sequence[T]
    mask: T | None
    cuts: T | None

    @property
    def primals(self) -> list[T]:
        """Those with a gradient."""
        return [x for x in (self.x, *self.states, *self.weights, self.probe) if x is not None]

    def with_primals(self, primals: Sequence[T]) -> "Operands[T]":
        x, *rest = primals
        probe, parts = None if self.probe is None else rest.pop(), len(self.states)
        return dataclasses.replace(
            self, x=x, states=rest[:parts], weights=rest[parts:], probe=probe
        )

    @property
    def fixed(self) -> list[T]:
        return [x for x in (self.constants, *self.dropout, self.mask, self.cuts) if x is not None]


@dataclasses.dataclass(frozen=True)
class Signature:
    """What is settled before the arrays arrive.

    Attributes:
        reverse: run from the last step to the first. The outputs stay in that order.
        sequences: every step's output is wanted, not just the last.
        hold: masked steps repeat the previous output, rather than show zeros.
    """

    step: Step
    target: Target
    threads: int
    reverse: bool = False
    sequences: bool = True
    hold: bool = True
    has_probe: bool = False
    has_mask: bool = False
    has_cuts: bool = False

    def unpack(self, inputs: Sequence[T]) -> tuple[Operands[T], list[T]]:
        """The operands with which `inputs` start, and the rest."""
        rest, step = iter(inputs), self.step
        operands = Operands(
            x=next(rest),
            states=[next(rest) for _ in step.new_states],
            weights=[next(rest) for _ in step.weights],
            probe=next(rest) if self.has_probe else None,
            constants=next(rest),
            dropout=[next(rest) for _ in step.dropout],
            mask=next(rest) if self.has_mask else None,
            cuts=next(rest) if self.has_cuts else None,
        )
        return operands, list(rest)

    def output_shapes(self, batch: T, length: T) -> list[tuple[T | int, ...]]:
        """Of the outputs, and then of each final state."""
        steps = (batch, length) if self.sequences else (batch,)
        return [(*steps, self.step.output_size), *((batch, s.size) for s in self.step.new_states)]

    def check(self, given: Operands[Shape]) -> None:
        """Each shape must be exactly what the kernels will assume."""
        step, x = self.step, given.x
        if len(x) != 3 or x[1] == 0:
            raise InputError(
                "A recurrent layer needs input of shape (batch, time, features) with at least one "
                f"time step. Received shape {x}."
            )
        batch, length, _ = x
        for state in given.states:
            if state[:1] != (batch,):
                raise InputError(
                    f"If this layer is stateful, every batch must have the batch size of "
                    f"{state[0]} that it was built for. Otherwise `initial_state` needs one row "
                    f"for each example. Received a batch of {batch}, and states for {state[0]}."
                )
        expected: Operands[Shape] = Operands(
            x=(batch, length, step.features),
            states=[(batch, state.size) for state in step.new_states],
            weights=list(step.weights),
            probe=(batch, length, len(step.new_states) + 1),
            constants=(max(step.constants, 1),),
            dropout=[(batch, width) for width in step.dropout],
            mask=(batch, length),
            cuts=(batch, length),
        )
        for name, shape in vars(given).items():
            if shape is not None and shape != getattr(expected, name):
                raise InputError(
                    f"For input of shape {x}, a layer built for {step.features} features needs "
                    f"`{name}` of shape {getattr(expected, name)}. Received {shape}."
                )
