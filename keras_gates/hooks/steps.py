"""Taking a model's training steps, with probes or without."""

from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_gates.framework.private import Tensor
from keras_gates.hooks.probed_step import Measured, Probes
from keras_gates.hooks.record import Record

Logs = dict[str, Tensor]


class Steps:
    """Each backend has a subclass. By default a train function takes a list of batches.

    Attributes:
        plain: the model's own train function.
        logs: of the latest probed step, once it has updated the weights: None if it failed before.
        unseen: the weights that it updated out of sight. Their norms are NaN.
    """

    out_of_sight: str  # where the hooks can't follow, to end a sentence with
    memory_errors: tuple[type[Exception], ...] = (MemoryError,)

    def __init__(self, model: keras.Model, plain: Callable[..., Any]) -> None:
        self.model, self.plain, self.probes = model, plain, Probes(model)
        self.logs: Logs | None = None
        self.unseen: list[keras.Variable] = []

    @staticmethod
    def is_chief(model: keras.Model) -> bool:
        """Whether this is the one process of a training that writes its runs."""
        raise NotImplementedError

    def batches_in(self, *arguments: Any) -> Iterator[Any]:
        """The batches among the arguments that `fit` gives its train function."""
        return iter(*arguments)

    def result(self, logs: Logs | None) -> Any:
        """What `fit` expects its train function to return."""
        return logs

    def built_for(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Make the weights, if `fit` leaves that to the first step. Returns the same batches."""
        return batches

    def take_all(self, batches: Iterator[Any]) -> tuple[Logs | None, int]:
        """Up to `steps_per_execution` plain steps, and how many they were."""
        return self.plain(given := list(batches)), len(given)

    def take_one(self, batch: Any) -> Logs:
        return self.plain([batch])

    def take_probed(self, batch: Any) -> Record:
        self.logs = None
        measured = self._take_probed(batch)
        return self.probes.record(measured, self.unseen)

    def _take_probed(self, batch: Any) -> Measured:
        """Also sets `logs` and `unseen`."""
        raise NotImplementedError

    def is_the_models_own(self, error: Exception) -> bool:
        """Probes that have run before can still fail in a new trace, or for want of memory."""
        return not isinstance(error, self.memory_errors)
