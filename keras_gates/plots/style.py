"""What all figures share. They are made without pyplot, so they need no screen and leak nothing."""

import io
from typing import Any

import matplotlib.figure

# Okabe and Ito's colours, which the colour-blind can tell apart; dashes tell apart the rest.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")


class Figure(matplotlib.figure.Figure):
    """A Matplotlib figure that a notebook shows by itself."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), dpi=120, layout="constrained")

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png")
        return png.getvalue()

    def panels(self, rows: int = 1, columns: int = 1) -> Any:
        grid = self.subplots(rows, columns, squeeze=False)
        for axes in grid.flat:
            axes.spines[["top", "right"]].set_visible(False)
        return grid


def line(index: int) -> dict[str, Any]:
    turn, colour = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": _DASHES[turn % len(_DASHES)]}


def literal(text: str) -> str:
    """Users' text, kept from being read as mathematics."""
    return text.replace("$", r"\$")


def powers_of_ten(axis: Any) -> None:
    """Label an axis of logarithms, which reach far beyond what a log scale can hold."""
    axis.get_major_locator().set_params(integer=True)
    axis.set_major_formatter(lambda value, _: f"$10^{{{value:g}}}$")
