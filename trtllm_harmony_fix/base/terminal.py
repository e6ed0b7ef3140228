"""Escapes, clips and wraps text for a terminal."""

import textwrap

WIDTH = 80


def printable(text: object) -> str:
    """Text from a model or a server, with its control characters escaped."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def clipped(text: str, width: int = WIDTH) -> str:
    text = printable(text[: width + 1])
    return text if len(text) <= width else text[: width - 1] + "…"


def wrapped(text: str) -> str:
    return textwrap.fill(printable(text), WIDTH, subsequent_indent="  ")
