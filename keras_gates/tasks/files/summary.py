"""What `keras-gates inspect` reports."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np

from keras_gates.tasks.files.records import Clips, Corpus, Labelled, Pairs, Series, Tagged, Text

Summary = dict[str, Any]


def summarise(corpus: Corpus) -> Summary:
    """Counts over all splits, as strict JSON."""
    splits = list(corpus.splits.values())
    return {
        "kind": corpus.kind,
        "records": sum(map(len, splits)),
        **_DETAILS[corpus.kind](splits),
        "splits": {name: len(records) for name, records in corpus.splits.items()},
        "notes": list(corpus.notes),
    }


def _distinct(groups: Iterable[Iterable[str | None]]) -> int:
    return len(set(chain.from_iterable(groups)) - {None})


def _text(splits: list[Text]) -> Summary:
    return {"tokens": sum(map(len, splits)), "classes": _distinct(s.text for s in splits)}


def _tagging(splits: list[Tagged]) -> Summary:
    tags = [sentence for split in splits for sentence in split.tags]
    return {"tokens": sum(map(len, tags)), "classes": _distinct(tags)}


def _classification(splits: list[Labelled]) -> Summary:
    return {
        "tokens": sum(len(text.split()) for split in splits for text in split.texts),
        "classes": _distinct(split.labels for split in splits),
    }


def _pairs(splits: list[Pairs]) -> Summary:
    targets = [target for split in splits for target in split.targets]
    return {
        "tokens": sum(len(source) for split in splits for source in split.sources),
        "target_tokens": sum(map(len, targets)),
        "classes": _distinct(targets),
    }


def _audio(splits: list[Clips]) -> Summary:
    samples = sum(len(wave) for split in splits for wave in split.waves)
    return {
        "classes": _distinct(split.labels for split in splits),
        "rate": splits[0].rate,
        "seconds": samples / splits[0].rate,
    }


def _series(splits: list[Series]) -> Summary:
    inserted = sum(split.inserted for split in splits)
    columns, categories = {}, {}
    for name in splits[0].columns:
        values = np.concatenate([split.columns[name] for split in splits])
        known = values[~np.isnan(values)]
        mean = float((known / len(known)).sum()) if len(known) else None
        columns[name] = {"mean": mean, "missing": len(values) - len(known) - inserted}
    for name in splits[0].categories:
        cells = [cell for split in splits for cell in split.categories[name]]
        categories[name] = {"classes": _distinct([cells]), "missing": cells.count(None) - inserted}
    return {
        "columns": columns,
        "categories": categories,
        "target": splits[0].target,
        "inserted": inserted,
    }


_DETAILS: dict[str, Any] = {
    "text": _text,
    "tagging": _tagging,
    "classification": _classification,
    "series": _series,
    "pairs": _pairs,
    "audio": _audio,
}
