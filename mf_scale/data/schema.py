"""What a table's columns mean. Batches and models carry it, to match later tables by name."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from mf_scale.storage.records import stored


@stored("name", "levels", "has_missing", "fill")
@dataclass(frozen=True)
class Column:
    """A column of numbers, or of the categories `levels`. `fill` replaces a missing number."""

    name: str
    levels: tuple[str, ...] | None = None
    has_missing: bool = False
    fill: float = 0.0

    @property
    def features(self) -> list[str]:
        """The names of the features that this column expands into."""
        own = [self.name] if self.levels is None else [f"{self.name}={v}" for v in self.levels]
        return own + [f"{self.name} is missing"] * self.has_missing


@stored(
    *("step", "state", "action", "reward", "episode", "terminal", "context", "categorical"),
    *("weight", "allowed", "allowed_for", "every", "late", "size"),
)
@dataclass(frozen=True)
class Layout:
    """The arguments of `read_table` that describe a table.

    `allowed` is one column that lists the allowed actions, or one flag column for each action.
    `allowed_for` holds the action of each flag column, once that is known.
    """

    step: str
    state: tuple[str, ...]
    action: str
    reward: str
    episode: tuple[str, ...] = ()
    terminal: str | None = None
    context: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    weight: str | None = None
    allowed: str | tuple[str, ...] = ()
    allowed_for: tuple[str, ...] = ()
    every: str | float | None = None
    late: tuple[str, ...] = ()
    size: bool = False

    @property
    def mask_columns(self) -> tuple[str, ...]:
        return (self.allowed,) if isinstance(self.allowed, str) else self.allowed

    @property
    def names(self) -> list[str]:
        """Every column that is read."""
        keys, outcome = (*self.episode, self.step), (self.action, self.reward, self.terminal)
        names = *keys, *self.state, self.weight, *outcome, *self.context, *self.mask_columns
        return [name for name in dict.fromkeys(names) if name is not None]


@stored("layout", "state", "context")
@dataclass(frozen=True)
class Schema:
    """A layout, and what its state and context columns were found to hold."""

    layout: Layout
    state: tuple[Column, ...]
    context: tuple[Column, ...]

    @property
    def state_features(self) -> list[str]:
        return features(self.state)

    @property
    def context_features(self) -> list[str]:
        return features(self.context) + ["log of the size"] * self.layout.size

    @property
    def encoding(self) -> tuple[object, ...]:
        """A value that is equal for two schemas if their features mean the same."""
        fills = [column.fill for column in self.state + self.context if column.has_missing]
        return self.state_features, self.context_features, fills

    def arguments(self, changes: dict[str, Any]) -> dict[str, Any]:
        """The arguments of `read_table` for another table like this one, with `changes` applied."""
        arguments = asdict(self.layout)
        if labels := arguments.pop("allowed_for"):
            arguments["allowed"] = dict(zip(labels, self.layout.allowed, strict=True))
        roles = {arguments[role]: role for role in ("action", "reward", "terminal")}
        arguments["late"] = [roles[name] for name in self.layout.late]
        arguments |= changes
        known = [each.name for each in self.state + self.context if each.levels is not None]
        named = *arguments["state"], *arguments["context"], arguments["action"]
        categorical = dict.fromkeys([*arguments["categorical"], *known])
        return arguments | {"categorical": [name for name in categorical if name in named]}

    def of_agents(self) -> "Schema":
        """This schema without its context columns."""
        return Schema(replace(self.layout, context=(), size=False), self.state, ())


def moment_names(schema: Schema | None, columns: int, context: int, unit: str = "") -> list[str]:
    """Names for each column's mean, each column's spread and the context, in that order."""
    state = schema.state_features if schema else [f"column {k}" for k in range(columns)]
    names = [f"{kind} of {name}{unit}" for kind in ("mean", "spread") for name in state]
    return names + (schema.context_features if schema else [f"context {k}" for k in range(context)])


def features(columns: tuple[Column, ...]) -> list[str]:
    return [name for column in columns for name in column.features]
