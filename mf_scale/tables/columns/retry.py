"""Starting over when a late cell shows that a column was read wrongly, so order never matters."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from mf_scale.errors import InputError

Result = TypeVar("Result")


class Reread(Exception):
    """Raised after adding to the `Hindsight`."""


@dataclass
class Hindsight:
    """What earlier attempts found out.

    Attributes:
        text: columns that are not all numbers, with the complaint about a word in each, if any.
        verbatim: columns whose labels must be taken exactly as written.
    """

    text: dict[str, InputError | None] = field(default_factory=dict)
    verbatim: set[str] = field(default_factory=set)


def with_hindsight(read: Callable[[Hindsight], Result]) -> Result:
    hindsight = Hindsight()
    while True:
        with suppress(Reread):
            return read(hindsight)
