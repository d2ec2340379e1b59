"""Readers of users' files: text, CoNLL, tables, pronouncing dictionaries and WAV clips."""

from keras_gates.tasks.files.errors import FileError
from keras_gates.tasks.files.options import KINDS, ReadOptions
from keras_gates.tasks.files.reading import read, read_inputs
from keras_gates.tasks.files.records import (
    Clips,
    Corpus,
    Labelled,
    Pairs,
    Records,
    Series,
    Tagged,
    Text,
)
from keras_gates.tasks.files.summary import summarise

__all__ = [
    "KINDS",
    "Clips",
    "Corpus",
    "FileError",
    "Labelled",
    "Pairs",
    "ReadOptions",
    "Records",
    "Series",
    "Tagged",
    "Text",
    "read",
    "read_inputs",
    "summarise",
]
