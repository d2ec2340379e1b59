"""The models and data that every peer is timed on."""

import dataclasses
import itertools

import numpy as np

GATES = {"SimpleRNN": 1, "LSTM": 4, "GRU": 3}
VARIANTS = ("plain", "stacked", "bidirectional", "masked", "dropout", "embedding", "plain")
VOCABULARY, DROPOUT = 1000, 0.2
_MOST_MULTIPLICATIONS = 4e9  # in one layer's forward pass; keeps the slowest peer's step in seconds


@dataclasses.dataclass(frozen=True)
class Case:
    """Recurrent layers, a dense layer with one output, mean squared error and Adam."""

    cell: str
    batch: int
    length: int
    features: int
    units: int
    variant: str = "plain"
    sequences: bool = False

    def __str__(self) -> str:
        notes = [self.variant] * (self.variant != "plain") + ["sequences"] * self.sequences
        shape = f"{self.batch}×{self.length}×{self.features}→{self.units}"
        return " ".join([self.cell, shape, *notes])

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """One batch. In masked cases up to half of each row is padding, on the right."""
        rng = np.random.default_rng(0)
        steps = (self.batch, self.length)
        x = rng.normal(size=(*steps, self.features)).astype("float32")
        if self.variant == "masked":
            lengths = rng.integers(self.length // 2, self.length + 1, (self.batch, 1))
            x[np.arange(self.length) >= lengths] = 0
        if self.variant == "embedding":
            x = rng.integers(VOCABULARY, size=steps).astype("int32")
        return x, rng.normal(size=(*steps[: 1 + self.sequences], 1)).astype("float32")

    @property
    def training_flops(self) -> int:
        """Of the matrix products in a plain case. The input needs no gradient."""
        steps = self.batch * self.length
        return 2 * steps * GATES[self.cell] * self.units * (2 * self.features + 3 * self.units)


DESIGN = [
    Case("LSTM", *shape)
    for shape in [
        (32, 100, 8, 32),
        (32, 500, 2, 64),
        (64, 200, 32, 128),
        (32, 784, 1, 128),
        (64, 100, 128, 256),
        (1, 1000, 8, 64),
    ]
]


def drawn(seed: int, count: int, least_batch: int = 1, least_units: int = 16) -> list[Case]:
    """Shapes drawn log-uniformly. Cells, variants and kinds of output take turns."""
    rng = np.random.default_rng(seed)
    ranges = np.log([(least_batch, 256), (20, 5000), (1, 128), (least_units, 512)]).T
    cases = []
    for cell, variant in zip(itertools.cycle(GATES), itertools.cycle(VARIANTS)):
        while True:
            batch, length, features, units = (
                np.exp(rng.uniform(*ranges)).round().astype(int).tolist()
            )
            if batch * length * units * (units + features) * GATES[cell] <= _MOST_MULTIPLICATIONS:
                break
        cases.append(Case(cell, batch, length, features, units, variant, len(cases) % 2 == 1))
        if len(cases) == count:
            break
    return cases
