"""Flow, context and reach of your own `fit`, in MLflow."""

import os
import weakref
from collections.abc import Sequence
from typing import Any

import keras
import mlflow
from mlflow.utils.autologging_utils import autologging_is_disabled

from keras_gates.errors import InputError
from keras_gates.framework.fitting import once_weights_are_final
from keras_gates.hooks.backends import steps_class
from keras_gates.tracking import store
from keras_gates.tracking.outbox import send_leftovers
from keras_gates.tracking.recorder import Recorder
from keras_gates.tracking.run_log import RunLog, key_part
from keras_gates.tracking.versions import versions


class MlflowCallback(Recorder):
    """A `GradientFlow` that also measures context and reach, and logs all with their figures.

    It writes to the active MLflow run, which it leaves open. With none, each `fit` gets a new run.
    Afterwards `run_id` names the run, and `context` and `diagnosis` are the trained model's. Of
    several workers, give it to each: only the chief measures and writes.

    Wrong arguments raise before the first step. A measurement that fails costs only itself: it is
    warned of, and listed in `missed` and in the run's tag of that name.

    Args:
        x, y, sample_weight: examples to measure on, as for `diagnose`.
        every: record flow, the loss and the gradient's norm every this many training steps.
        tokens: the first example's text, by step, to draw shaded by its influence.
        run_name: of a new run. Default: the model's name.
        **reach_options: `position`, `source`, `output`, `aligned`, `time_axis` and `seed`.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        every: int = 1,
        tokens: Sequence[str] | None = None,
        run_name: str | None = None,
        **reach_options: Any,
    ) -> None:
        super().__init__(
            x, y, sample_weight=sample_weight, every=every, tokens=tokens, **reach_options
        )
        self.run_name = run_name
        self.run_id: str | None = None
        self._unfinished: Any = None

    def on_train_begin(self, logs: Any = None) -> None:
        self.writes = steps_class().is_chief(self.model)
        if self.writes:
            self._open_run()
        super().on_train_begin(logs)

    def _open_run(self) -> None:
        if self._unfinished:
            self._unfinished()
        self._own_run = (active := mlflow.active_run()) is None
        if active is not None:
            uri = mlflow.get_tracking_uri()
            client, run_id = store.connect(uri), active.info.run_id
            send_leftovers(client, uri, run_id)  # of a killed process that this one takes over from
            self.log = RunLog(client, uri, run_id)
        else:
            chosen = mlflow.is_tracking_uri_set() or os.environ.get("MLFLOW_EXPERIMENT_ID")
            uri = mlflow.get_tracking_uri() if chosen else store.default_uri()
            self.log = RunLog.new(
                store.Store(_experiment(uri), uri), self.run_name or self.model.name
            )
            self.log.params(versions(keras.backend.backend()))
        self.run_id = self.log.run_id
        # Keras doesn't tell a callback that `fit` failed.
        self._unfinished = weakref.finalize(
            self, self.log.close, "FAILED" if self._own_run else None
        )
        autologged = not all(map(autologging_is_disabled, ("keras", "tensorflow")))
        self.loss_key = "batch_loss" if autologged else "loss"  # theirs is by epoch

    def _start(self) -> None:
        try:
            super()._start()
        except InputError:
            self._unfinished()
            raise

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        if not self.writes:
            return
        with self.missed.if_failing("metrics"):
            if self._own_run:
                scalars = {k: v for k, v in (logs or {}).items() if isinstance(v, int | float)}
                self.log.metrics(
                    {f"epoch/{key_part(k)}": v for k, v in scalars.items()}, self.steps_done
                )
            self.log.flush()  # a checkpoint is likely now

    def on_train_end(self, logs: Any = None) -> None:
        super().on_train_end(logs)
        if self.writes:  # `EarlyStopping` may yet restore the best weights
            once_weights_are_final(self, self._close_run)

    def _close_run(self) -> None:
        self.finish()
        self._unfinished.detach()
        with self.missed.if_failing("the run's end"):
            self.log.close("FINISHED" if self._own_run else None)


def _experiment(uri: str) -> str:
    """The one chosen with `mlflow.set_experiment` or in the environment, if any."""
    if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
        return store.connect(uri).get_experiment(chosen).name
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or "keras-gates"
