"""Published data sets, in the folder that KERAS_GATES_DATA names."""

import os
from pathlib import Path

import pytest

from keras_gates.tasks.files import read, summarise

DATA = os.environ.get("KERAS_GATES_DATA")
pytestmark = pytest.mark.skipif(not DATA, reason="KERAS_GATES_DATA is unset")

EXPECTED = {
    "tiny_shakespeare": {"kind": "text", "records": 1_115_394, "classes": 65},
    "banking77": {"classes": 77, "splits": {"train": 10_003, "test": 3_080}},
    "sentiment_sentences/imdb_labelled.txt": {"records": 1_000, "classes": 2},
    "wnut17": {"splits": {"train": 3_394, "validation": 1_009, "test": 1_287}, "classes": 13},
    "wnut17/wnut17train.conll": {"tokens": 62_730},
    "wnut17/emerging.test.annotated": {"kind": "tagging", "tokens": 23_394},
    "ud_english_atis": {"tokens": 48_655 + 6_644 + 6_580},
    "ud_english_ewt_devtest/en_ewt-ud-dev.conllu": {"records": 2_001, "tokens": 25_147},
    "cmudict": {"kind": "pairs", "records": 135_166, "classes": 69},
    "spoken_digits": {"kind": "audio", "records": 600, "classes": 10, "rate": 8_000},
}


@pytest.mark.parametrize("name", EXPECTED)
def test_counts(name):
    summary = summarise(read([Path(DATA, name)]))
    assert {key: summary[key] for key in EXPECTED[name]} == EXPECTED[name]


def test_beijing():
    summary = summarise(read([Path(DATA, "beijing_pm25")]))
    assert (summary["records"], summary["inserted"]) == (43_824, 0)
    assert list(summary["columns"]) == ["pm2.5", "DEWP", "TEMP", "PRES", "Iws", "Is", "Ir"]
    assert summary["columns"]["pm2.5"] == {"mean": pytest.approx(98.6132146), "missing": 2_067}
