"""What the printed descriptions of measurements share."""

import textwrap


def paragraphs(*texts: str) -> str:
    return "\n".join(textwrap.fill(text, 100, subsequent_indent="  ") for text in texts if text)


def count(steps: int) -> str:
    return f"{steps:,} step{'s' * (steps != 1)}"
