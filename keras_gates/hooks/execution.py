"""Running `fit`'s training steps for it, so as to count them all and probe some."""

import itertools
from collections.abc import Iterator
from typing import Any, Protocol

import keras

from keras_gates.framework import private
from keras_gates.hooks.backends import steps_class
from keras_gates.hooks.missed import Missed
from keras_gates.hooks.record import Record
from keras_gates.hooks.steps import Logs, Steps
from keras_gates.layers.whole_model import recurrent_layers


class Listener(Protocol):
    missed: Missed

    def steps_until_record(self) -> int:
        """0 if the next step is to be recorded."""

    def on_first_step(self) -> None:
        """Every callback has begun, the model is built if it can be, and nothing is trained yet."""

    def on_steps(self, count: int, record: Record | None = None) -> None:
        """`count` steps were taken. A single one may come with its record."""


class Runner:
    """Takes the place of `model.train_function` for one call at a time, during one `fit`.

    Keras doesn't tell a callback that `fit` failed, so nothing may be left in place for longer.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model, self._history = model, getattr(model, "history", None)
        self._listeners: list[Listener] = []
        self._has_begun = self._has_probed = self._probe_failed = False
        if isinstance(stale := model.train_function, Runner):
            model.train_function = stale._steps.plain
        self._steps: Steps = steps_class()(model, model.train_function)

    def run_next(self, listener: Listener) -> None:
        """From `on_train_batch_begin`. Of several callbacks' runners, the first serves all."""
        function = self.model.train_function
        if isinstance(function, Runner):
            function._listeners.append(listener)
            return
        if function is not self._steps.plain:  # a callback has compiled the model again
            self._steps = steps_class()(self.model, function)
        self._listeners = [listener]
        vars(self.model)["train_function"] = self  # Keras' `__setattr__` is slow

    def __call__(self, *arguments: Any) -> Any:
        steps = self._steps
        vars(self.model)["train_function"] = steps.plain
        if getattr(self.model, "history", None) is not self._history:  # left by a failed `fit`
            return steps.plain(*arguments)
        batches = steps.batches_in(*arguments)
        if not self._has_begun:
            return steps.result(self._one_by_one(self._begin(batches)))
        if self._is_record_due(self.model.steps_per_execution):
            return steps.result(self._one_by_one(batches))
        logs, count = steps.take_all(batches)
        for listener in self._listeners:
            listener.on_steps(count)
        return steps.result(logs)

    def _begin(self, batches: Iterator[Any]) -> Iterator[Any]:
        batches, self._has_begun = self._steps.built_for(batches), True
        for listener in self._listeners:
            listener.on_first_step()
        return batches

    def _is_record_due(self, within: int) -> bool:
        soonest = min(listener.steps_until_record() for listener in self._listeners)
        return soonest < within and not self._probe_failed

    def _one_by_one(self, batches: Iterator[Any]) -> Logs | None:
        logs, is_exhausted = None, True
        for batch in itertools.islice(batches, self.model.steps_per_execution):
            logs, record = self._probe(batch) if self._is_record_due(1) else self._skip(batch)
            is_exhausted = False
            for listener in self._listeners:
                listener.on_steps(1, record)
        if is_exhausted:
            raise StopIteration
        return logs

    def _skip(self, batch: Any) -> tuple[Logs | None, None]:
        return self._steps.take_one(batch), None

    def _probe(self, batch: Any) -> tuple[Logs | None, Record | None]:
        """If probing fails, this step and the rest are taken without it."""
        steps = self._steps
        try:
            record = steps.take_probed(batch)
        except Exception as error:
            if steps.logs is None and self._has_probed and steps.is_the_models_own(error):
                raise
            failure = error
        else:
            self._has_probed = True
            self._note_unseen()
            return steps.logs, record
        self._probe_failed = True
        for layer in recurrent_layers(self.model).values():  # they are of the abandoned graph
            private.clear_dropout_masks(layer)
        logs = steps.take_one(batch) if steps.logs is None else steps.logs
        self._note_missed("flow, the loss and the gradient's norm", failure)
        return logs, None

    def _note_unseen(self) -> None:
        where = self._steps.out_of_sight
        for layer in self._steps.probes.hidden:
            self._note_missed(f'the flow of "{layer}"', f"Its gradient was taken {where}.")
        for weight in self._steps.unseen[:1]:
            self._note_missed(
                "the gradient's norm",
                f'The optimiser of "{weight.path}" ran {where}. At such steps `grad_norm` is NaN, '
                "and `clipped` leaves that optimiser out.",
            )

    def _note_missed(self, what: str, why: Exception | str) -> None:
        for listener in self._listeners:
            listener.missed.add(what, why)
