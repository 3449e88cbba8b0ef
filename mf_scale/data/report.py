"""What became of a table's rows."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """Prints as a few sentences.

    Attributes:
        every: the distance between consecutive steps, in words.
        left_out: how many steps begin no transition, for each reason.
        missing: how many cells are missing, for each state or context column that has any.
        categories: how many categories there are, for each column that was read as such.
        is_paired_by_order: whether the table of steps had no step column.
        shared_by: the episode columns that the table of steps did not have.
        empty_rows: how many rows have no state at all, and so are not agents.
        leavers: how many agents with their own action have no row at the next step.
        decisions: how many rows have each action, if the log has no next states.
    """

    rows: int
    steps: int
    episodes: int
    transitions: int
    every: str
    left_out: dict[str, int]
    missing: dict[str, int]
    categories: dict[str, int]
    is_paired_by_order: bool
    shared_by: tuple[str, ...]
    empty_rows: int = 0
    leavers: int = 0
    decisions: dict[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        noun = "decision" if self.decisions else "transition"
        kept = sum(self.decisions.values()) or self.transitions
        made = f"Made {_count(kept, noun)} from {_count(self.rows, 'row')}"
        steps, episodes = _count(self.steps, "step"), _count(self.episodes, "episode")
        if not self.decisions:
            lines = [f"{made}: {steps}, {self.every} apart, in {episodes}."]
        elif self.steps > self.episodes:
            lines = [f"{made}: {steps} in {episodes}. No one is seen twice, so no one leaves."]
        else:
            lines = [f"{made}, with no next states."]
        lines += [
            f"No {noun} from {_count(steps, 'step')}: {reason}."
            for reason, steps in self.left_out.items()
        ]
        if self.decisions:
            counts = (f"{name!r} ({count:,})" for name, count in self.decisions.items())
            lines.append(f"Actions: {', '.join(counts)}.")
        if self.leavers:
            lines.append(f"Counted as leaving, with no next row: {_count(self.leavers, 'agent')}.")
        lines += [
            f"Column {name!r} has {_count(cells, 'missing cell')}."
            for name, cells in self.missing.items()
        ]
        if self.empty_rows:
            lines.append(f"No agent from {_count(self.empty_rows, 'row')}: without any state.")
        if self.categories:
            counts = (f"{name!r} ({count})" for name, count in self.categories.items())
            lines.append(f"Read as categories: {', '.join(counts)}.")
        if self.is_paired_by_order:
            lines.append("The table of steps has no step column, so its rows were paired by order.")
        if self.shared_by:
            lacking = ", ".join(map(repr, self.shared_by))
            lines.append(f"The table of steps has no column {lacking}, so episodes share its rows.")
        return "\n".join(lines)


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
