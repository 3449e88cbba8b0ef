"""Comparing and showing users' labels."""

import unicodedata


def folded(name: str) -> str:
    """The name without differences of letter case, spacing or Unicode form."""
    return " ".join(
        unicodedata.normalize("NFKC", name).strip('\ufeff\u200b" \t').split()
    ).casefold()


def on_one_line(label: object) -> str:
    """The label as text, with line breaks and other unprintable characters escaped."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(label))


def printable(text: object) -> str:
    """Lines of text, with nothing in them that a terminal would take for a command."""
    return "\n".join(map(on_one_line, str(text).split("\n")))
