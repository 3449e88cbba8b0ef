"""What a table's columns mean. Batches and models carry it, to match later tables by name."""

from dataclasses import asdict, dataclass, replace
from itertools import zip_longest
from typing import Any

from mf_scale.storage.records import stored


@stored()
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
        return [*own, f"{self.name} is missing"] if self.has_missing else own


@stored()
@dataclass(frozen=True)
class Layout:
    """The arguments of `read_table` that describe a table.

    `allowed` is one column that lists the allowed actions, or one flag column for each action.
    `allowed_for` holds the action of each flag column, once that is known.
    `widths` is then the length of the lists in each state column, or 0. It is empty if all are 0.
    `levers` holds the action's columns if there are several, and `action` is then the first.
    A table of labelled sets has "" for its step, action and reward, and its sets are the episodes.
    A trial has "" for its step alone.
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
    missing: tuple[str, ...] = ()
    lists: str | None = None
    widths: tuple[int, ...] = ()
    allowed_binds: str = "log"
    levers: tuple[str, ...] = ()
    agent: str | None = None
    propensity: str | None = None
    cluster: str | None = None

    @property
    def is_trial(self) -> bool:
        return bool(self.action) and not self.step

    @property
    def is_per_agent(self) -> bool:
        """Whether each agent has its own action."""
        return bool(self.agent) or self.is_trial

    @property
    def state_columns(self) -> list[str]:
        """The state, with a column for each place in a list."""
        pairs = zip_longest(self.state, self.widths)
        return [each for name, width in pairs for each in places_in(name, width or 0) or [name]]

    @property
    def keys(self) -> list[str]:
        """The columns that say which population a row belongs to."""
        return [*self.episode, *filter(None, [self.step])]

    @property
    def mask_columns(self) -> tuple[str, ...]:
        return (self.allowed,) if isinstance(self.allowed, str) else self.allowed

    @property
    def names(self) -> list[str]:
        """Every column that is read."""
        agents = *self.state, self.weight, self.agent, self.cluster
        outcomes = self.action, self.reward, self.terminal, *self.levers, self.propensity
        names = *self.keys, *agents, *outcomes, *self.context, *self.mask_columns
        return [name for name in dict.fromkeys(names) if name]


@stored()
@dataclass(frozen=True)
class Schema:
    """A layout, and what its state and context columns were found to hold.

    With `keeps_empty_rows`, a row without any state is an agent, as in a trial or a migrated file.
    `every` is how far apart the log's steps were, in the form of that argument.
    """

    layout: Layout
    state: tuple[Column, ...]
    context: tuple[Column, ...]
    keeps_empty_rows: bool = False
    every: str | float | None = None

    @property
    def state_features(self) -> list[str]:
        return features(self.state)

    @property
    def context_features(self) -> list[str]:
        return features(self.context) + (["log of the size"] if self.layout.size else [])

    @property
    def encoding(self) -> tuple[object, ...]:
        """A value that is equal for two schemas if their features mean the same."""
        fills = [column.fill for column in self.state + self.context if column.has_missing]
        return self.state_features, self.context_features, fills

    def arguments(self, changes: dict[str, Any]) -> dict[str, Any]:
        """The arguments of `read_table` for another table like this one, with `changes` applied."""
        arguments = asdict(self.layout)
        del arguments["widths"]
        if labels := arguments.pop("allowed_for"):
            arguments["allowed"] = dict(zip(labels, self.layout.allowed, strict=True))
        roles = {arguments[role]: role for role in ("action", "reward", "terminal")}
        arguments["late"] = [roles.get(name, name) for name in self.layout.late]
        if levers := arguments.pop("levers"):
            arguments["action"] = levers
            arguments["late"] = [levers[0] if k == "action" else k for k in arguments["late"]]
        arguments |= changes
        known = [each.name for each in self.state + self.context if each.levels is not None]
        named = *arguments["state"], *arguments["context"], arguments["action"]
        categorical = dict.fromkeys([*arguments["categorical"], *known])
        return arguments | {"categorical": [name for name in categorical if name in named]}

    def of_agents(self) -> "Schema":
        """This schema without its context columns."""
        return replace(self, layout=replace(self.layout, context=(), size=False), context=())


def places_in(name: str, width: int) -> list[str]:
    return [f"{name}[{place}]" for place in range(width)]


def features(columns: tuple[Column, ...]) -> list[str]:
    return [name for column in columns for name in column.features]
