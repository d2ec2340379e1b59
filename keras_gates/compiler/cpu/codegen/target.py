"""The processor that kernels are compiled for."""

import dataclasses
import functools

import llvmlite.binding as llvm
import numpy as np


@dataclasses.dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str  # in LLVM's spelling: "+avx2,+fma"

    @functools.cached_property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx2" in features else 16

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def registers(self) -> int:
        return 32 if self.vector_bytes == 64 or self.is_arm else 16

    @property
    def panel_vectors(self) -> int:
        """The width of a matrix product's tile, at which six rows of sums fill the registers."""
        return self.registers // 8

    def lanes(self, dtype: str) -> int:
        return self.vector_bytes // np.dtype(dtype).itemsize


@functools.cache
def host() -> Target:
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
