"""Each field's metrics."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy.special

from keras_gates.tasks.examples import Examples
from keras_gates.tasks.vocabulary import PADDING, best

Predict = Callable[[Any], np.ndarray]  # a model, from a batch of inputs to its outputs
Scores = dict[str, float]

HIGHER_IS_BETTER = {"accuracy", "f1"}


def outputs_of(
    predict: Predict, examples: Examples
) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
    """Indices, outputs and targets, batch by batch."""
    for indices in examples.in_order_of_length():
        x, y = examples.take(indices)
        yield indices, predict(x), y


def gathered(predict: Predict, examples: Examples) -> np.ndarray:
    """The outputs of a model with one output a sequence, in the examples' order."""
    indices, outputs, _ = zip(*outputs_of(predict, examples), strict=True)
    return np.concatenate(outputs)[np.argsort(np.concatenate(indices))]


def classified(predict: Predict, examples: Examples) -> Scores:
    """Cross-entropy and accuracy over every target that isn't padding."""
    loss = right = count = 0.0
    for _, logits, y in outputs_of(predict, examples):
        logits, y = logits[y != PADDING], y[y != PADDING]
        with np.errstate(invalid="ignore"):  # the logits of a diverged model
            chances = scipy.special.log_softmax(logits, axis=-1)
        loss -= chances[np.arange(len(y)), y].sum(dtype=float)
        right += np.sum(best(logits) == y)
        count += len(y)
    return {"loss": float(loss / count), "accuracy": float(right / count)}


def squared_error(predict: Predict, examples: Examples) -> float:
    errors = [output - y for _, output, y in outputs_of(predict, examples)]
    return float(np.mean(np.concatenate(errors).astype(float) ** 2))


def by_frequency(seen: np.ndarray, held_out: np.ndarray, classes: int) -> Scores:
    """The scores of always answering with the training targets' frequencies."""
    counts = np.bincount(seen, minlength=classes) + 1
    loss = -np.log(counts / counts.sum())[held_out].mean()
    return {"loss": float(loss), "accuracy": float(np.mean(held_out == best(counts)))}


def with_bits(scores: Scores) -> Scores:
    return {"bits_per_char": scores["loss"] / math.log(2), **scores}


def entities(tags: Sequence[str]) -> set[tuple[int, int, str]]:
    """(start, stop, type) of each entity in BIO or BIOES tags, read as conlleval reads them."""
    found, start, kind = set(), None, ""
    for index, tag in enumerate([*tags, "O"]):
        mark, _, name = tag.partition("-")
        if start is not None and (mark not in ("I", "E", "L") or name != kind):
            found.add((start, index, kind))
            start = None
        if start is None and name:
            start, kind = index, name
        if start is not None and mark in ("E", "L", "S", "U"):
            found.add((start, index + 1, kind))
            start = None
    return found


def entity_f1(guesses: Sequence[Sequence[str]], truths: Sequence[Sequence[str]]) -> float:
    pairs = [(entities(g), entities(t)) for g, t in zip(guesses, truths, strict=True)]
    total = sum(len(guess) + len(truth) for guess, truth in pairs)
    return 2 * sum(len(guess & truth) for guess, truth in pairs) / total if total else 0.0


def edit_distance(a: Sequence[Any], b: Sequence[Any]) -> int:
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(above[j + 1] + 1, row[j] + 1, above[j] + (x != y)))
    return row[-1]
