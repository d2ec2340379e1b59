"""One file while it is read: its text, the options in force and the notes made so far."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import webencodings

from keras_gates.tasks.files.errors import FileError
from keras_gates.tasks.files.options import ReadOptions

MAX_BYTES = 256 * 10**6
HEAD_LINES = 1000
_BLOCK = 2**20


@dataclass
class Source:
    """`labelled` is false for inputs to predict on, which may lack their answers. `decides` is
    true for the training file, whose columns the others follow.
    """

    path: Path
    options: ReadOptions
    labelled: bool = True
    decides: bool = True
    notes: list[str] = field(default_factory=list)

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @cached_property
    def text(self) -> str:
        text = self._decoded().replace("\r\n", "\n").replace("\r", "\n")
        if not text or text.isspace():
            raise self.error("the file is empty.")
        if "\0" in text:
            raise self.error(
                "holds a NUL character, so it is not plain text. "
                "If it is UTF-16, pass --encoding utf-16.",
                line=text.count("\n", 0, text.index("\0")) + 1,
            )
        return unicodedata.normalize("NFC", text)

    @cached_property
    def head(self) -> list[str]:
        """The first lines, from which the layout is told."""
        return list(islice(self.lines(), HEAD_LINES))

    def lines(self) -> Iterator[str]:
        # Not splitlines(): it also breaks at U+0085 and U+2028, which occur inside texts.
        start = 0
        while start < len(self.text):
            end = self.text.find("\n", start + _BLOCK) + 1 or len(self.text)
            yield from self.text[start:end].removesuffix("\n").split("\n")
            start = end

    def error(self, message: str, line: int | None = None) -> FileError:
        return FileError(f"{self.path}{f', line {line}' if line else ''}: {message}")

    def note(self, message: str) -> None:
        self.notes.append(f"{self.path.name}: {message}")

    def settle(self, **choices: Any) -> None:
        """Hold the remaining splits to a choice that was made on this one."""
        self.options = replace(self.options, **choices)

    def _decoded(self) -> str:
        encoding = self.options.encoding or "utf-8"
        try:
            if (size := self.path.stat().st_size) > MAX_BYTES:
                raise self.error(
                    f"is {size / 1e6:,.0f} MB, and the limit is {MAX_BYTES / 1e6:,.0f} MB. "
                    "Use a part of it."
                )
            return webencodings.decode(self.path.read_bytes(), encoding, errors="strict")[0]
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}.") from error
        except LookupError as error:
            raise FileError(
                f"--encoding {encoding} is unknown. Use a name such as windows-1252 or shift_jis."
            ) from error
        except UnicodeDecodeError as error:
            raise self.error(
                f"is not {error.encoding} text. Save it as UTF-8, or name its encoding, "
                "as in --encoding windows-1252.",
                line=error.object.count(b"\n", 0, error.start) + 1,
            ) from error
