"""The norms of each example at each step, as a training loop of one's own reads them."""

import math

from keras import ops

from keras_gates.framework.private import Tensor
from keras_gates.hooks.watch import CellCall


class ExampleNorms:
    _loss_scale: Tensor = 1.0

    def _calls(self) -> dict[str, CellCall]:
        """By name, with their norms. Raises if there are none."""
        raise NotImplementedError

    @property
    def norms(self) -> dict[str, dict[str, Tensor]]:
        """By layer and state part, ‖∂target/∂state‖ as (batch, time). Padded steps are NaN."""
        return {
            name: dict(zip(call.parts, self._columns(call), strict=False))
            for name, call in self._calls().items()
        }

    @property
    def shares(self) -> dict[str, Tensor]:
        """By layer, each step's share of an example's gradient of the recurrent kernel."""
        shares = {}
        for name, call in self._calls().items():
            sizes = self._columns(call)[-1]
            real = ops.where(ops.isnan(sizes), ops.zeros_like(sizes), sizes)
            shares[name] = sizes / ops.sum(real, axis=1, keepdims=True)
        return shares

    def _columns(self, call: CellCall) -> list[Tensor]:
        norms = call.norms_or_zeros()
        norms = norms / ops.cast(self._loss_scale, norms.dtype)
        if call.scan.mask is not None:
            norms = ops.where(call.scan.mask[..., None], norms, ops.cast(math.nan, norms.dtype))
        return ops.unstack(norms, len(call.parts) + 1, axis=-1)
