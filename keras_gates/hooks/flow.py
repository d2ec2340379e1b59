"""Per-time-step gradient norms during `fit`."""

from typing import Any

import keras
import numpy as np

from keras_gates.errors import InputError
from keras_gates.hooks.backends import steps_class
from keras_gates.hooks.execution import Runner
from keras_gates.hooks.missed import Missed
from keras_gates.hooks.record import Record, pack, unpack
from keras_gates.layers.whole_model import recurrent_layers

_RECORD_OVERHEAD = 1000  # bytes of Python objects


class GradientFlow(keras.callbacks.Callback):
    """Records the training loss's gradient norm at every time step of every recurrent layer.

    Example:
        flow = kg.GradientFlow()
        model.fit(x, y, callbacks=[flow])
        flow.norms["lstm"]["c"]  # (recorded training steps, time)

    A further `fit` of the same model adds to the record, and one of another model starts afresh.
    What can't be recorded is warned of and listed in `missed`, and the training goes on.

    Args:
        every: record every this many training steps. The others run untouched.
        max_bytes: when the record outgrows this, every other row is dropped, and from then on
            half as many are kept. `steps` always says which training steps the rows are.
    """

    def __init__(self, every: int = 1, max_bytes: int = 256 << 20) -> None:
        super().__init__()
        if not isinstance(every, int | np.integer) or every < 1:
            raise InputError(f"Argument `every` must be a positive integer. Received: {every!r}.")
        self.every, self.max_bytes = every, max_bytes
        self._records: dict[int, Record] = {}
        self._kept_every, self._bytes, self._steps_done = every, 0, 0
        self._recorded_model: keras.Model | None = None
        self._runner: Runner | None = None
        self.missed = Missed()

    @property
    def steps_done(self) -> int:
        """The training steps taken so far. Set it to make the next `fit` count on from there."""
        return self._steps_done

    @steps_done.setter
    def steps_done(self, steps: int) -> None:
        self._steps_done, self._recorded_model = int(steps), None

    @property
    def steps(self) -> np.ndarray:
        """The training step of each row, counted from 0."""
        return np.array(list(self._records), dtype=int)

    @property
    def norms(self) -> dict[str, dict[str, np.ndarray]]:
        """By layer and state part: (steps, time) means over examples. NaN where all are padding.

        The loss's division by the batch size, and any loss scaling, are undone.
        """
        return {
            layer: dict(zip(parts, self._table(layer), strict=False))
            for layer, parts in self.layers.items()
        }

    @property
    def shares(self) -> dict[str, np.ndarray]:
        """By layer: (steps, time), each time step's share of the recurrent kernel's gradient."""
        sizes = {layer: self._table(layer)[-1] for layer in self.layers}
        with np.errstate(invalid="ignore"):  # a cell without such a kernel
            return {layer: s / np.nansum(s, axis=1, keepdims=True) for layer, s in sizes.items()}

    @property
    def weight_norms(self) -> dict[str, np.ndarray]:
        """By weight: the norm of its gradient at each recorded step, before any clipping."""
        records = self._records.values()
        paths = dict.fromkeys(path for record in records for path in record.weights)
        return {path: np.array([r.weights.get(path, np.nan) for r in records]) for path in paths}

    @property
    def grad_norm(self) -> np.ndarray:
        """The global norm of the weights' gradient at each recorded step, before any clipping."""
        return np.array([record.grad_norm for record in self._records.values()])

    @property
    def clipped(self) -> np.ndarray:
        """Whether `global_clipnorm`, `clipnorm` or `clipvalue` fired at each recorded step."""
        return np.array([record.clipped for record in self._records.values()], dtype=bool)

    def state(self) -> dict[str, Any]:
        """The record so far, as dicts, lists, scalars and arrays, for a checkpoint."""
        return {
            "steps_done": self.steps_done,
            "kept_every": int(self._kept_every),
            "steps": self.steps,
            "records": pack(list(self._records.values())),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Make the next `fit` go on from `state`."""
        self.steps_done, self._kept_every = state["steps_done"], state["kept_every"]
        self._keep(dict(zip(state["steps"].tolist(), unpack(state["records"]), strict=True)))

    def _keep(self, records: dict[int, Record]) -> None:
        self._records, self._bytes = records, sum(map(_size, records.values()))

    @property
    def layers(self) -> dict[str, tuple[str, ...]]:
        """The recorded layers, and the names of their state parts."""
        return {name: r.parts[name] for r in self._records.values() for name in r.by_time}

    def _table(self, layer: str) -> np.ndarray:
        """(columns, steps, time), as long as the longest batch."""
        rows = {
            n: r.by_time[layer] for n, r in enumerate(self._records.values()) if layer in r.by_time
        }
        longest = max(rows.values(), key=len)
        table = np.full((longest.shape[1], len(self._records), len(longest)), np.nan, longest.dtype)
        for index, row in rows.items():
            table[:, index, : len(row)] = row.T
        return table

    def on_train_begin(self, logs: Any = None) -> None:
        if self._recorded_model not in (None, self.model):
            self._steps_done = 0
        self._keep({step: r for step, r in self._records.items() if step < self._steps_done})
        if not self._records:
            self._kept_every = self.every
        self._recorded_model, self._runner, self.missed = self.model, Runner(self.model), Missed()

    def on_train_end(self, logs: Any = None) -> None:
        self._runner = None  # it holds graphs, which would keep the record from being pickled

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._runner:
            self._runner.run_next(self)

    def steps_until_record(self) -> int:
        return -self._steps_done % self.every

    def on_first_step(self) -> None:
        if self.model.built and not recurrent_layers(self.model):
            raise InputError(
                f'No recurrent layer is in "{self.model.name}", so it has no flow to record. '
                "`MlflowCallback` and `measure_reach` take any model."
            )

    def on_steps(self, count: int, record: Record | None = None) -> None:
        step, self._steps_done = self._steps_done, self._steps_done + count
        if record and step % self.every == 0:
            if not self._records:
                self._check(record)
            self.on_record(step, record)

    def _check(self, record: Record) -> None:
        if not self.model.trainable_weights:
            return
        if not record.by_time and recurrent_layers(self.model):
            why = f"The recurrent layers ran {steps_class().out_of_sight}."
            self.missed.add("flow", why)
        if not record.weights:
            self.missed.add("the gradient's norm", "The step used no Keras optimiser.")

    def on_record(self, step: int, record: Record) -> None:
        """Called for each recorded training step. Extend it to send the norms elsewhere."""
        if step % self._kept_every:
            return
        self._records[step] = record
        self._bytes += _size(record)
        while self._bytes > self.max_bytes and len(self._records) > 1:
            self._kept_every *= 2
            self._keep({s: r for s, r in self._records.items() if s % self._kept_every == 0})


def _size(record: Record) -> int:
    tables = sum(table.nbytes for table in record.by_time.values())
    return _RECORD_OVERHEAD + tables + 100 * len(record.weights)
