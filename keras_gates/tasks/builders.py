"""The synthetic tasks, as a TensorFlow Datasets builder."""

import functools
import hashlib
import shutil
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

from keras_gates.tasks.kinds.synthetic import Arrays, Synthetic
from keras_gates.tasks.preparing import DamagedCopy, opened, prepare, quietly

_HELD_OUT = 1000
_TRAINING_STEPS = 20_000_000  # summed over examples; long sequences get fewer of them
_READ_STEPS = 500_000  # in one batch, which TensorFlow copies more than once
_BYTES = tfds.features.Encoding.BYTES


class KerasGatesSynthetic(tfds.core.GeneratorBasedBuilder):
    """A synthetic task at one length, drawn from fixed seeds."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, *, task: Synthetic, **kwargs: Any) -> None:
        self.task = task
        sample = task.draw(2, np.random.default_rng(0))
        # TFDS serves whatever it finds under a name, so the name covers all that decides the data.
        recipe = repr((self._counts(), [array.tobytes() for array in sample]))
        name = f"{task.kind}_{task.length}_{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
        super().__init__(config=tfds.core.BuilderConfig(name=name), **kwargs)

    def _info(self) -> tfds.core.DatasetInfo:
        sample = zip("xy", self.task.draw(1, np.random.default_rng(0)), strict=True)
        features = {
            name: tfds.features.Tensor(shape=array.shape[1:], dtype=array.dtype, encoding=_BYTES)
            for name, array in sample
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.task.__doc__,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("x", "y"),
            disable_shuffling=True,
        )

    def _counts(self) -> dict[str, int]:
        train = int(np.clip(_TRAINING_STEPS // self.task.length, 200, 20_000))
        held_out = min(_HELD_OUT, train // 4)
        return {"train": train, "validation": held_out, "test": held_out}

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        counts = self._counts()
        return {
            name: self._generate_examples(n, seed)
            for seed, (name, n) in enumerate(counts.items(), 1)
        }

    def _generate_examples(self, count: int, seed: int) -> Iterator[tuple[int, dict[str, Any]]]:
        x, y = self.task.draw(count, np.random.default_rng(seed))
        for index in range(count):
            yield index, {"x": x[index], "y": y[index]}


@quietly()
def load_synthetic(task: Synthetic) -> tuple[dict[str, Arrays], str]:
    """Each split's arrays, and the data set's full name. A damaged copy is made again."""
    try:
        return _load(task)
    except DamagedCopy as damaged:
        shutil.rmtree(damaged.folder, ignore_errors=True)  # another process may be as quick
        return _load(task)


def _load(task: Synthetic) -> tuple[dict[str, Arrays], str]:
    with opened(functools.partial(KerasGatesSynthetic, task=task)) as builder:
        prepare(builder)
        splits = {name: _arrays(builder, name) for name in builder.info.splits}
    return splits, builder.info.full_name


def _arrays(builder: KerasGatesSynthetic, split: str) -> Arrays:
    """Decodes the records in batches. `as_dataset` takes them one by one, ten times as slowly."""
    stored, size = builder.info.splits[split], max(1, _READ_STEPS // builder.task.length)
    records = tf.data.TFRecordDataset(list(map(str, stored.filepaths)))
    records = records.apply(tf.data.experimental.assert_cardinality(stored.num_examples))
    arrays = {
        name: np.empty((stored.num_examples, *feature.shape), feature.np_dtype)
        for name, feature in builder.info.features.items()
    }
    as_bytes = dict.fromkeys(arrays, tf.io.FixedLenFeature((), tf.string))
    for index, batch in enumerate(records.batch(size)):
        for name, column in tf.io.parse_example(batch, as_bytes).items():
            rows = arrays[name][index * size : (index + 1) * size]
            rows[:] = np.reshape(tf.io.decode_raw(column, rows.dtype), rows.shape)
    return arrays["x"], arrays["y"]
