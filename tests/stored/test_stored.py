"""Files saved by each released version still open, and give the same answers."""

from pathlib import Path

import keras
import numpy as np
import pytest
from support import assert_close, normal

import keras_gates as kg

VERSIONS = sorted(Path(__file__).parent.glob("[0-9]*"))
each_version = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)


@each_version
def test_a_model_of_every_layer(folder):
    model = keras.saving.load_model(folder / "layers.keras")
    assert_close(model(normal(1, 5, 2))[0], np.loadtxt(folder / "layers.txt"))


@each_version
def test_a_model_with_its_vocabulary(folder):
    tagger = kg.Predictor.load(folder / "tagger.keras")
    tags = tagger.predict(["then we met Paris", "we saw it in Paris"])
    assert tags == [["O", "O", "O", "B-PER"], ["O", "O", "O", "O", "B-LOC"]]
