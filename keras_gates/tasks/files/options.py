"""The flags that settle what a file leaves open."""

from dataclasses import dataclass, field, fields
from typing import Any

from keras_gates.tasks.files.errors import FileError

KINDS = ("text", "tagging", "classification", "series", "pairs", "audio")
SEPARATORS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
UNITS = ("words", "characters")


def _flag(help: str, choices: tuple[str, ...] | None = None) -> Any:
    return field(default=None, metadata={"help": help, "choices": choices})


@dataclass(frozen=True)
class ReadOptions:
    """Each field is a command-line flag of the same name. None leaves it to the file."""

    kind: str | None = _flag("what the files hold", KINDS)
    target: str | None = _flag(
        "column to predict, by name or by number from 1; "
        "for CoNLL-U upos, xpos or deprel; for audio folder or name"
    )
    text_column: str | None = _flag("column of the texts, tokens or sources, by name or number")
    time_column: str | None = _flag("column that orders a series, or 'none' for the file's order")
    header: str | None = _flag("whether a table's first row names its columns", ("yes", "no"))
    separator: str | None = _flag("what separates a table's columns", tuple(SEPARATORS))
    decimal: str | None = _flag("the decimal mark", ("point", "comma"))
    date_order: str | None = _flag("how to read 01/02/2024", ("day-first", "month-first"))
    source_unit: str | None = _flag("what the source of a pair is split into", UNITS)
    target_unit: str | None = _flag("what the target of a pair is split into", UNITS)
    sample_rate: str | None = _flag("rate in Hz to resample clips to (default: the commonest)")
    encoding: str | None = _flag("encoding of files with no byte-order mark (default: utf-8)")

    def __post_init__(self) -> None:
        for option in fields(self):
            value, choices = getattr(self, option.name), option.metadata["choices"]
            if value is not None and choices and value not in choices:
                flag = "--" + option.name.replace("_", "-")
                raise FileError(f"{flag} must be one of {', '.join(choices)}. Received {value!r}.")
