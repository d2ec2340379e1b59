"""The commands that only tell: `models`, `tasks` and `inspect`."""

from argparse import Namespace

from keras_gates.cli import terminal
from keras_gates.cli.arguments import fields_of
from keras_gates.models.names import FORMS, KINDS
from keras_gates.tasks import files
from keras_gates.tasks.names import TASKS


def _list(arguments: Namespace, title: str, summaries: dict[str, str]) -> None:
    if arguments.json:
        terminal.print_json({f"{title}s": summaries})
    else:
        terminal.print_table([title, "what it is"], [list(row) for row in summaries.items()])


def models(arguments: Namespace) -> None:
    _list(arguments, "model", {name: kind.summary for name, kind in KINDS.items()} | FORMS)


def tasks(arguments: Namespace) -> None:
    _list(arguments, "task", TASKS)


def inspect(arguments: Namespace) -> None:
    options = files.ReadOptions(**fields_of(arguments, files.ReadOptions))
    summary = files.summarise(files.read(arguments.files, options))
    if arguments.json:
        terminal.print_json(summary)
        return
    columns, notes, splits = summary.pop("columns", {}), summary.pop("notes"), summary.pop("splits")
    categories = summary.pop("categories", {})
    if len(splits) > 1:
        summary |= splits
    for name, value in summary.items():
        if value:
            print(
                f"{name:<12}{value:,}" if isinstance(value, int | float) else f"{name:<12}{value}"
            )
    if columns:
        print()
        rows = [
            [name, "–" if c["mean"] is None else f"{c['mean']:.6g}", f"{c['missing']:,}"]
            for name, c in columns.items()
        ]
        rows += [
            [name, f"{c['classes']:,} texts", f"{c['missing']:,}"] for name, c in categories.items()
        ]
        terminal.print_table(["column", "mean", "missing"], rows, right={1, 2})
    if notes:
        print("", *notes, sep="\n")
