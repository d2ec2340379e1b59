"""Which path is the training, validation or test split."""

import re
from collections.abc import Sequence
from pathlib import Path

from keras_gates.tasks.files.errors import FileError, listed

_SPLITS = ("train", "validation", "test")
_WORDS = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["dev", "devel", "development", "val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing", "testset", "testb"], "test"),
    "testa": "validation",  # CoNLL-2003
}
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|sha\d+sums)\b.*|.*\.(md|names|symbols|py|ipynb|pdf)", re.I
)


def is_wav(path: Path) -> bool:
    return path.suffix.lower() in (".wav", ".wave")


def files_under(folder: Path, _above: frozenset[Path] = frozenset()) -> list[Path]:
    """All files, through links too, but the hidden ones, such as the "._" twins of macOS."""
    found = []
    for path in sorted(folder.iterdir()):
        if _is_hidden(path.name):
            continue
        if path.is_file():
            found.append(path)
        elif path.is_dir() and path.resolve() not in (above := _above | {folder.resolve()}):
            found += files_under(path, above)
    return found


def assign_splits(paths: Sequence[Path], notes: list[str]) -> dict[str, Path]:
    """Splits in the order train, validation, test. A remaining folder holds clips."""
    if len(paths) == 1 and paths[0].is_dir():
        paths = _contents(paths[0], notes)
    if len(paths) == 1:
        return {"all": _only_file(paths[0])}
    if not 1 < len(paths) <= len(_SPLITS):
        raise FileError(
            f"Give one file, or two or three as train, validation and test. Received {len(paths)}."
        )
    if len({path.resolve() for path in paths}) < len(paths):
        raise FileError(f"{listed(paths)}: a file is given twice, so nothing would be held out.")

    splits: dict[str, Path] = {}
    for path in paths:
        if (split := _split_named(path)) and splits.setdefault(split, path) != path:
            raise FileError(
                f"{splits[split]} and {path} are both named as {split} files. Join or rename them."
            )
    unnamed = [path for path in paths if path not in splits.values()]
    order = _SPLITS if len(paths) == 3 else ("train", "test")
    splits |= zip([split for split in order if split not in splits], unnamed, strict=False)
    if "train" not in splits:
        splits["train"] = splits.pop("validation")
    splits = {split: _only_file(splits[split]) for split in _SPLITS if split in splits}
    notes.append(", ".join(f"{split}: {path.name}" for split, path in splits.items()) + ".")
    return splits


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "~$"))


def _split_named(path: Path) -> str | None:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path.name)
    said = [_WORDS[word.lower()] for word in words if word.lower() in _WORDS]
    return said[-1] if said else None


def _contents(folder: Path, notes: list[str]) -> list[Path]:
    """The splits in a folder, or the folder itself if it is one set."""
    entries = _data_in(folder)
    folders = [path for path in entries if path.is_dir() and path.name.lower() in _WORDS]
    files = [path for path in entries if path.is_file() and _split_named(path)]
    if not folders and any(map(is_wav, files_under(folder))):
        return [folder]
    named = folders or files
    if named and (others := [path.name for path in entries if path not in named]):
        notes.append(f"{folder.name}: left out {listed(others)}, not named as a split.")
    return named or [folder]


def _data_in(folder: Path) -> list[Path]:
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise FileError(f"{folder}: cannot be read: {error.strerror}.") from error
    return [p for p in entries if not (_is_hidden(p.name) or _ABOUT_THE_DATA.fullmatch(p.name))]


def _only_file(path: Path) -> Path:
    """The one data file in a folder. Files and folders of clips stand for themselves."""
    if not path.is_dir() or any(map(is_wav, files_under(path))):
        return path
    files = [entry for entry in _data_in(path) if entry.is_file()]
    if not files:
        raise FileError(f"{path}: holds no data files or WAV clips.")
    if len(files) > 1:
        raise FileError(
            f"{path}: holds {listed(file.name for file in files)}, and their names don't say "
            "which is train, validation or test. Name the file or files to read."
        )
    return files[0]
