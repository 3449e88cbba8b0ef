"""What became of a table's rows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """Prints as a few sentences.

    Attributes:
        every: the distance between consecutive steps, in words.
        left_out: how many steps begin no transition, for each reason.
        missing: how many cells are missing, for each state or context column that has any.
    """

    rows: int
    steps: int
    episodes: int
    transitions: int
    every: str
    left_out: dict[str, int]
    missing: dict[str, int]

    def __str__(self) -> str:
        lines = [
            f"Made {_count(self.transitions, 'transition')} from {_count(self.rows, 'row')}: "
            f"{_count(self.steps, 'step')}, {self.every} apart, in {_count(self.episodes, 'episode')}."
        ]
        lines += [
            f"No transition from {_count(steps, 'step')}: {reason}."
            for reason, steps in self.left_out.items()
        ]
        lines += [
            f"Column {name!r} has {_count(cells, 'missing cell')}, which the model sees as such."
            for name, cells in self.missing.items()
        ]
        return "\n".join(lines)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
