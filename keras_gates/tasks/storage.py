"""Records of every kind as TensorFlow Datasets examples, and back.

An example holds a block of records, since TFDS spends far longer on each example than on its bytes.
A record is up to two lists of strings and an array of numbers; `sizes` says how long each is.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from keras_gates.tasks.files import Clips, Labelled, Pairs, Records, Series, Tagged, Text

Row = tuple[Sequence[str], Sequence[str], np.ndarray]

_BLOCK_RECORDS, _BLOCK_CHARACTERS = 256, 1 << 16
_NOTHING = np.zeros(0)


def features() -> tfds.features.FeaturesDict:
    raw = tfds.features.Encoding.BYTES  # otherwise float64 is stored as float32
    return tfds.features.FeaturesDict(
        {
            "source": tfds.features.Tensor(shape=(None,), dtype=np.str_),
            "target": tfds.features.Tensor(shape=(None,), dtype=np.str_),
            "values": tfds.features.Tensor(shape=(None,), dtype=np.float64, encoding=raw),
            "sizes": tfds.features.Tensor(shape=(None, 3), dtype=np.int64, encoding=raw),
        }
    )


def details(records: Records) -> dict[str, Any]:
    """The fields that describe all of the records."""
    return {
        k: v for k, v in vars(records).items() if k != "text" and isinstance(v, int | str | None)
    }


def _rows(records: Records) -> Iterable[Row]:
    match records:
        case Text(text):
            starts = range(0, len(text), _BLOCK_CHARACTERS)
            return (([text[start : start + _BLOCK_CHARACTERS]], [], _NOTHING) for start in starts)
        case Tagged(sources, targets) | Pairs(sources, targets):
            return ((a, b, _NOTHING) for a, b in zip(sources, targets, strict=True))
        case Labelled(texts, labels):
            return (([a], [b], _NOTHING) for a, b in zip(texts, labels, strict=True))
        case Clips(waves, _, labels):
            return (([], [label], wave) for wave, label in zip(waves, labels, strict=True))
        case Series(columns, categories):
            texts_of = {
                name: [value or "" for value in values] for name, values in categories.items()
            }
            numeric: list[Row] = [([name], [], values) for name, values in columns.items()]
            return numeric + [([name], values, _NOTHING) for name, values in texts_of.items()]


def to_examples(records: Records) -> Iterator[dict[str, Any]]:
    size = 1 if isinstance(records, Series | Clips) else _BLOCK_RECORDS
    rows = iter(_rows(records))
    while block := list(itertools.islice(rows, size)):
        sources, targets, values = zip(*block, strict=True)
        yield {
            "source": np.array([s.encode() for s in itertools.chain(*sources)], object),
            "target": np.array([s.encode() for s in itertools.chain(*targets)], object),
            "values": np.concatenate(values).astype("float64"),
            "sizes": np.array([(len(a), len(b), len(c)) for a, b, c in block], "int64"),
        }


def from_examples(kind: str, dataset: Any, details: dict[str, Any]) -> Records:
    sources: list[Any] = []
    targets: list[Any] = []
    values: list[Any] = []
    for block in dataset.as_numpy_iterator():
        flat = [[s.decode() for s in block[name]] for name in ("source", "target")]
        flat.append(block["values"].astype("float32") if kind == "audio" else block["values"])
        edges = np.cumsum(np.vstack([[0, 0, 0], block["sizes"]]), axis=0).T.tolist()
        for column, items, cuts in zip((sources, targets, values), flat, edges, strict=True):
            column += [items[start:stop] for start, stop in itertools.pairwise(cuts)]
    match kind:
        case "text":
            return Text("".join(source for (source,) in sources))
        case "tagging":
            return Tagged(sources, targets)
        case "pairs":
            return Pairs(sources, targets, **details)
        case "classification":
            return Labelled([text for (text,) in sources], [label for (label,) in targets])
        case "audio":
            return Clips(values, labels=[label for (label,) in targets], **details)
    rows = list(zip(sources, targets, values, strict=True))
    columns = {name: numbers for (name,), texts, numbers in rows if not texts}
    categories = {name: [text or None for text in texts] for (name,), texts, _ in rows if texts}
    return Series(columns, categories, **details)
