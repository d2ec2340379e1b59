"""One model being fitted to one task: its data, its optimiser, and its best weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gates.layers.whole_model import recurrent_layers, truncate_bptt
from keras_gates.models.build import build_model, units_for
from keras_gates.study.settings import Settings
from keras_gates.tasks.scores import HIGHER_IS_BETTER, Scores
from keras_gates.tasks.task import Task

Progress = Callable[[int, int, float], None]  # steps done, steps in all, recent loss

_ROUNDS, _SHORTEST_ROUND = 10, 20  # the weights are validated after each round


class Fitting(keras.callbacks.Callback):
    """`settings` holds every setting's value. `step` counts the training steps taken."""

    def __init__(self, task: Task, name: str, settings: Settings, seed: int) -> None:
        super().__init__()
        self.task, self.seed, shape = task, seed, task.codec.shape
        self.settings = values = settings.completed(task.codec.defaults(task.examples["train"]))
        if values["parameters"]:
            values["units"] = units_for(values["parameters"], name, shape, values["embedding"])
        keras.utils.set_random_seed(seed)
        sizes = {key: values[key] for key in ("units", "embedding", "dropout")}
        self.set_model(truncate_bptt(build_model(name, shape, **sizes), values["truncate"]))
        steps, warmup = values["steps"], min(100, values["steps"] // 20)
        rate = keras.optimizers.schedules.CosineDecay(
            0.0,
            steps - warmup,
            alpha=0.02,
            warmup_target=values["learning_rate"],
            warmup_steps=warmup,
        )
        loss = (
            "mse"
            if shape.regression
            else keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        )
        self.model.compile(
            keras.optimizers.Adam(rate, global_clipnorm=values["clip"] or None), loss
        )
        self.step, self.diverged = 0, False
        self.best_step, self.best_rank = 0, math.inf
        self.best_weights: list[np.ndarray] = []

    def run(
        self,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        progress: Progress | None = None,
        on_validation: Callable[[Scores], bool | None] = lambda scores: None,
    ) -> None:
        """Train, and end on the best weights. True from `on_validation` stops."""
        self._progress, self._on_validation = progress, on_validation
        steps = self.settings["steps"]
        per_round = min(steps, max(_SHORTEST_ROUND, math.ceil(steps / _ROUNDS)))
        self.model.fit(
            self.batches(),
            steps_per_epoch=per_round,
            epochs=math.ceil(steps / per_round),
            callbacks=[*callbacks, self],
            shuffle=False,
            verbose=0,
        )
        if not self.diverged:
            self.model.set_weights(self.best_weights)

    def batches(self) -> tf.data.Dataset:
        batch_at = self.task.examples["train"].batch_by_step(self.settings["batch_size"], self.seed)
        structure = batch_at(0)
        arrays = tf.nest.flatten(structure)

        def load(step: tf.Tensor) -> Any:
            dtypes = [array.dtype for array in arrays]
            tensors = tf.numpy_function(lambda n: tf.nest.flatten(batch_at(int(n))), [step], dtypes)
            for tensor, array in zip(tensors, arrays, strict=True):
                tensor.set_shape([None] * array.ndim)
            return tf.nest.pack_sequence_as(structure, tensors)

        # Rounds are whole, so the last may ask for more steps than are taken.
        steps = tf.data.Dataset.range(2 * self.settings["steps"])
        options = tf.data.Options()
        options.autotune.enabled = False  # there is nothing to tune, and its thread is slow to stop
        batches = steps.map(tf.autograph.experimental.do_not_convert(load)).prefetch(2)
        return batches.with_options(options)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self.step:
            layers = recurrent_layers(self.model).values()
            self.engine = max(layer.last_engine.name for layer in layers)  # "portable" if any is
        self.step += 1
        self.diverged = not math.isfinite(logs["loss"])
        if self._progress:
            self._progress(self.step, self.settings["steps"], logs["loss"])
        self.model.stop_training = self.diverged or self.step == self.settings["steps"]

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.diverged:
            return
        scores = self.evaluate("validation")
        metric, value = next(iter(scores.items()))
        rank = -value if metric in HIGHER_IS_BETTER else value
        self.diverged = not all(map(math.isfinite, scores.values()))
        if rank <= self.best_rank:
            self.best_step, self.best_rank, self.best_weights = (
                self.step,
                rank,
                self.model.get_weights(),
            )
        if self.diverged or self._on_validation(scores):
            self.model.stop_training = True

    def evaluate(self, part: str) -> Scores:
        codec = self.task.codec
        score = codec.validate if part == "validation" else codec.score
        return score(self.model.predict_on_batch, self.task.records[part], self.task.examples[part])
