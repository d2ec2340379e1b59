"""Between a cell's weights and the kernels' layout, where each gate is whole vectors wide."""

import numpy as np

from keras_gates.engines.fused import kernels, memory
from keras_gates.engines.fused.jit import Argument
from keras_gates.engines.fused.matmul import panel_width
from keras_gates.engines.fused.program import Program
from keras_gates.engines.fused.target import Target


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Weights:
    """One call's weights, as kernel arguments."""

    def __init__(self, program: Program, target: Target, arrays: dict[str, np.ndarray]) -> None:
        self.program, self.target, self.arrays = program, target, arrays
        self.units = arrays["kernel"].shape[1] // program.gates
        self.padded = round_up(self.units, target.lanes(program.dtype))

    def pad(self, array: np.ndarray) -> np.ndarray:
        """Widen each run of `units` columns with zeros."""
        if self.padded == self.units:
            return array
        runs = array.reshape(len(array), -1, self.units)
        padded = memory.zeros((*runs.shape[:2], self.padded), self.program.dtype)
        padded[..., : self.units] = runs
        return padded.reshape(len(array), -1)

    def unpad(self, array: np.ndarray) -> np.ndarray:
        runs = array.reshape(len(array), -1, self.padded)
        return runs[..., : self.units].reshape(len(array), -1)

    def elementwise(self) -> dict[str, Argument]:
        program, arrays = self.program, self.arrays
        bias = np.zeros((program.slots, self.padded), program.dtype)
        if "bias" in arrays:
            bias[: program.gates, : self.units] = arrays["bias"].reshape(-1, self.units)
        if "recurrent_bias" in arrays:
            recurrent_bias = arrays["recurrent_bias"].reshape(-1, self.units)
            bias[list(program.recurrent_slots), : self.units] += recurrent_bias
        unit_values = self.pad(arrays["unit_values"]) if program.unit_values else None
        return {"bias": bias, "unit_values": unit_values}

    def panels(self, name: str, *, transpose: bool, pack: bool = True) -> dict[str, Argument]:
        """The right-hand side of each product with the kernel called `name`."""
        program = self.program
        products = program.input_products if name == "kernel" else program.recurrent_products
        if not products:
            return {}
        matrix, width = self.pad(self.arrays[name]), panel_width(self.target, program.dtype)
        arguments: dict[str, Argument] = {}
        for index, product in enumerate(products):
            part = matrix[:, product.gate * self.padded :][:, : product.count * self.padded]
            stride, panel = matrix.shape[1], width
            if pack:
                part = self._pack(part, stride, transpose)
                stride, panel = width, part.shape[1] * width
            key = f"{name}{index}"
            arguments |= {key: part, f"{key}_stride": stride, f"{key}_panel": panel}
        return arguments

    def _pack(self, source: np.ndarray, stride: int, transpose: bool) -> np.ndarray:
        dtype, width = self.program.dtype, panel_width(self.target, self.program.dtype)
        depth, columns = source.T.shape if transpose else source.shape
        panels = memory.empty((-(-columns // width), depth, width), dtype)
        sizes = {"stride": stride, "depth": depth, "columns": columns, "transpose": transpose}
        kernels.pack(self.target, dtype)({"source": source, "panels": panels, **sizes})
        return panels

    def zero_gradients(self) -> dict[str, np.ndarray]:
        """What the backward kernel adds to."""
        program, width = self.program, self.program.gates * self.padded
        shapes = {
            "sums": (program.slots + program.unit_values, self.padded),
            "d_kernel": (len(self.arrays["kernel"]), width),
            "d_recurrent_kernel": (self.units if program.recurrent_products else 0, width),
        }
        return {name: memory.zeros(shape, program.dtype) for name, shape in shapes.items()}

    def gradients(self, totals: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """From the backward kernel's totals to the shapes of the cell's weights."""
        program, sums = self.program, totals["sums"][:, : self.units]
        gradients = {
            "kernel": self.unpad(totals["d_kernel"]),
            "bias": sums[: program.gates].flatten(),
            "recurrent_bias": sums[list(program.recurrent_slots)].flatten(),
            "unit_values": sums[program.slots :].copy(),
        }
        if program.recurrent_products:
            gradients["recurrent_kernel"] = self.unpad(totals["d_recurrent_kernel"])
        return gradients
