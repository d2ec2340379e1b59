"""Sound as a sequence of spectra."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

BANDS = 40
_WINDOW_SECONDS, _HOP_SECONDS = 0.025, 0.01


def log_mel(wave: np.ndarray, rate: int, to_rate: int | None = None) -> np.ndarray:
    """(frames, bands) log energies, 100 frames a second, relative to the clip's own loudness."""
    if to_rate and to_rate != rate:
        from scipy.signal import resample_poly

        wave, rate = resample_poly(wave, to_rate, rate), to_rate
    width, hop = max(2, round(_WINDOW_SECONDS * rate)), max(1, round(_HOP_SECONDS * rate))
    wave = np.pad(wave, (0, max(0, width - len(wave))))
    frames = sliding_window_view(wave, width)[::hop] * np.hanning(width)
    energies = np.abs(np.fft.rfft(frames, 2 * width)) ** 2 @ _filters(rate, width)
    return np.log(energies / (energies.mean() + 1e-20) + 1e-5)


@functools.cache
def _filters(rate: int, width: int) -> np.ndarray:
    """Triangles, evenly spaced on the mel scale."""
    mels = np.log1p(np.fft.rfftfreq(2 * width, 1 / rate) / 700)
    centres, spacing = np.linspace(0, mels[-1], BANDS + 2, retstep=True)
    return np.maximum(0, 1 - np.abs(mels[:, None] - centres[1:-1]) / spacing)
