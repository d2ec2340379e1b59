"""`Cause`, and one whose remedy is to replace a layer."""

import dataclasses
import textwrap

import keras

from keras_gates.reach import layer_code
from keras_gates.reach.wording import paragraphs


@dataclasses.dataclass(frozen=True, repr=False)
class Cause:
    """One thing that limits a model.

    Attributes:
        name: "unscaled-inputs", "padding", "dead-units", "exploding", "truncation",
            "receptive-field", "no-gates" or "short-time-scales".
        evidence: what was measured.
        advice: what to do, in words.
        layer: the name of the layer that `code` replaces; None if it replaces none.
        code: to paste, with `keras` and `kg` imported. Classes of your own go by their bare names.
    """

    name: str
    evidence: str
    advice: str
    layer: str | None
    code: str

    @property
    def remedy(self) -> str:
        """The advice, and then the code."""
        return f"{self.advice}\n{self.code}"

    def __repr__(self) -> str:
        text = paragraphs(f"Cause: {self.name}. {self.evidence}", f"Remedy: {self.advice}")
        return f"{text}\n{textwrap.indent(self.code, '    ')}"


def replacing(
    name: str, evidence: str, layer: keras.Layer, edit: layer_code.Edit, which: str, then: str = ""
) -> Cause:
    """The advice reads: Replace `layer` by this, `which`, and train anew. `then`."""
    try:
        advice = f'Replace "{layer.name}" by this, {which}, and train anew. {then}'
        return Cause(name, evidence, advice.strip(), layer.name, layer_code.code_of(layer, edit))
    except layer_code.Unwritable:
        change = edit(layer_code.innermost(layer)[0])
        advice = (
            f'The settings of "{layer.name}" can\'t be written as code. Give it these arguments '
            f"where you make it, and train anew. {then}"
        )
        code = f"dict({', '.join(layer_code.listed(change.arguments))})"
        return Cause(name, evidence, advice.strip(), None, code)
