"""Folders of WAV clips."""

from collections import Counter
from pathlib import Path

import numpy as np
import soundfile

from keras_gates.tasks.files.errors import FileError, listed
from keras_gates.tasks.files.records import Clips
from keras_gates.tasks.files.source import Source
from keras_gates.tasks.files.splits import files_under, is_wav

MAX_BYTES = 2 * 10**9
_RATES = range(1_000, 384_001)
_OTHER_AUDIO = (".mp3", ".flac", ".ogg", ".m4a", ".aif", ".aiff", ".opus")


def read_clips(source: Source, paths: list[Path] | None = None) -> Clips:
    """The given clips, or else all in the source, which is a folder or one clip."""
    paths = paths or _find_clips(source)
    if (size := sum(path.stat().st_size for path in paths)) > MAX_BYTES:
        raise source.error(
            f"the clips take {size / 1e9:.1f} GB, and the limit is {MAX_BYTES / 1e9:.0f} GB. "
            "Use a part of them."
        )
    labels = _labels(source, paths)
    wanted_rate = _wanted_rate(source)
    waves, rates = map(list, zip(*map(_read_wave, paths), strict=True))
    rate = wanted_rate or Counter(rates).most_common(1)[0][0]
    source.settle(sample_rate=str(rate))
    others = [index for index, own in enumerate(rates) if own != rate]
    for index in others:
        waves[index] = _resampled(waves[index], rates[index], rate)
    if others:
        source.note(f"resampled {len(others):,} clip(s) to {rate:,} Hz.")
    return Clips(waves, rate, labels, [str(path) for path in paths])


def _find_clips(source: Source) -> list[Path]:
    if not source.path.is_dir():
        return [source.path]
    files = files_under(source.path)
    if others := [path.name for path in files if path.suffix.lower() in _OTHER_AUDIO]:
        source.note(f"left out {len(others):,} file(s) that are not WAV: {listed(others)}.")
    if not (clips := list(filter(is_wav, files))):
        raise source.error("holds no WAV files.")
    return clips


def _labels(source: Source, paths: list[Path]) -> list[str]:
    folders = {path.parent for path in paths}
    named = all("_" in path.stem[1:] for path in paths)
    in_folders = len(folders) > 1 or (not named and source.path not in (*folders, *paths))
    origin = (source.options.target or ("folder" if in_folders else "name")).lower()
    if origin not in ("folder", "name"):
        raise FileError(f"--target for clips is folder or name. Received {origin!r}.")
    if origin == "folder":
        lacking = [path for path in paths if path.parent == source.path]
        labels = [path.parent.name for path in paths]
    else:
        lacking = [path for path in paths if "_" not in path.stem[1:]]
        labels = [path.stem.partition("_")[0] for path in paths]
    if lacking and source.labelled:
        raise FileError(
            f"{lacking[0]}: has no label. Put every clip in a sub-folder named for its class, "
            "or name every clip as in yes_01.wav."
        )
    source.settle(target=origin)
    what = "sub-folders' names" if origin == "folder" else "file names up to the first '_'"
    source.note(f"labels are the {what}.")
    return [] if lacking else labels


def _wanted_rate(source: Source) -> int | None:
    wanted = source.options.sample_rate
    if wanted is not None and not (wanted.isdecimal() and int(wanted) in _RATES):
        raise FileError(
            f"--sample-rate must be from {_RATES[0]} to {_RATES[-1]} Hz. Received {wanted!r}."
        )
    return int(wanted) if wanted else None


def _read_wave(path: Path) -> tuple[np.ndarray, int]:
    try:
        channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise FileError(f"{path}: cannot be read as WAV. {error.error_string}") from error
    if not channels.size or not np.isfinite(channels).all():
        raise FileError(f"{path}: is empty or holds samples that are not finite. Remove it.")
    if rate not in _RATES:
        raise FileError(f"{path}: its rate of {rate} Hz is outside {_RATES[0]} to {_RATES[-1]} Hz.")
    return _within_range(channels.mean(axis=1)), rate


def _resampled(wave: np.ndarray, rate: int, wanted: int) -> np.ndarray:
    from scipy.signal import resample_poly  # most of a second to import

    return _within_range(resample_poly(wave, wanted, rate).astype(np.float32))


def _within_range(wave: np.ndarray) -> np.ndarray:
    """Float files and resampling can pass 1; scaling keeps the shape where clipping would not."""
    return wave / max(1.0, float(np.abs(wave).max()))
