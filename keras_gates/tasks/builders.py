"""Our TensorFlow Datasets builders: the synthetic tasks, and users' own files."""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from keras_gates.tasks import files, storage
from keras_gates.tasks.files.splits import files_under
from keras_gates.tasks.kinds.synthetic import Synthetic
from keras_gates.tasks.preparing import in_order, prepare, quietly

_HELD_OUT = 1000
_TRAINING_STEPS = 20_000_000  # summed over examples; long sequences get fewer of them
_BYTES = tfds.features.Encoding.BYTES


def _fingerprint(*parts: Any, sources: Sequence[Path]) -> str:
    """TFDS serves whatever it finds under a name, so the name covers all that decides the data."""
    digest = hashlib.sha256(repr(parts).encode())
    for path in sources:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:20]


class KerasGatesSynthetic(tfds.core.GeneratorBasedBuilder):
    """A synthetic task at one length, drawn from fixed seeds."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, *, task: Synthetic, **kwargs: Any) -> None:
        self.task = task
        sample = task.draw(2, np.random.default_rng(0))
        recipe = _fingerprint(self._counts(), [array.tobytes() for array in sample], sources=[])
        name = f"{task.kind}_{task.length}_{recipe[:8]}"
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
        train = int(np.clip(_TRAINING_STEPS // self.task.length, 500, 20_000))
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
def load_synthetic(task: Synthetic) -> tuple[dict[str, Any], str]:
    """Each split's arrays, and the data set's full name."""
    prepare(builder := KerasGatesSynthetic(task=task))
    splits = {}
    for name, split in builder.info.splits.items():
        arrays = next(in_order(builder, name).batch(split.num_examples).as_numpy_iterator())
        splits[name] = arrays["x"], arrays["y"]
    return splits, builder.info.full_name


class KerasGatesFiles(tfds.core.GeneratorBasedBuilder):
    """The records in a user's files, under a name made from their content."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, *, paths: Sequence[Path], options: files.ReadOptions, **kwargs: Any) -> None:
        self.paths, self.options = paths, options
        found = [f for path in paths for f in (files_under(path) if path.is_dir() else [path])]
        found = [path for path in found if path.is_file()]
        readers = [*sorted(Path(files.__file__).parent.glob("*.py")), Path(storage.__file__)]
        # Names count too: they say which split a file is, and a clip's label.
        names = [str(path.absolute()) for path in [*paths, *found]]
        name = _fingerprint(names, dataclasses.asdict(options), sources=found + readers)
        super().__init__(config=tfds.core.BuilderConfig(name=name), **kwargs)

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=storage.features(),
            metadata=tfds.core.MetadataDict(),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        corpus = files.read(self.paths, self.options)
        splits = {"train" if name == "all" else name: part for name, part in corpus.splits.items()}
        details = {name: storage.details(records) for name, records in splits.items()}
        self.info.metadata.update(kind=corpus.kind, notes=corpus.notes, details=details)
        return {name: self._generate_examples(records) for name, records in splits.items()}

    def _generate_examples(self, records: files.Records) -> Iterator[tuple[int, dict[str, Any]]]:
        yield from enumerate(storage.to_examples(records))


@quietly()
def load_files(paths: Sequence[Path], options: files.ReadOptions) -> tuple[files.Corpus, str]:
    """The files' records, and the data set's full name."""
    prepare(builder := KerasGatesFiles(paths=paths, options=options))
    kind, notes, details = (builder.info.metadata[key] for key in ("kind", "notes", "details"))
    splits = {
        name: storage.from_examples(kind, in_order(builder, name), details[name])
        for name in details
    }
    return files.Corpus(kind, splits, notes), builder.info.full_name
