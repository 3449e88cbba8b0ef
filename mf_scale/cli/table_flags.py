"""The flags that describe a table, and the functions that read a command's DATA argument."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import mf_scale as mf
from mf_scale.errors import InputError
from mf_scale.parallel.ranks import current_ranks
from mf_scale.runtime.text import folded, printable

if TYPE_CHECKING:
    from mf_scale.data.schema import Schema

_REQUIRED = ("state", "action", "reward")
_DISPENSABLE = {"propensity": "the propensities", "cluster": "the clusters", "agent": "the agents"}
_LISTS = ("state", "episode", "context", "categorical", "late", "missing")


def _flag(text: str) -> Any:
    return Option(help=text, rich_help_panel="Tables", show_default=False)


Steps = Annotated[Path | None, _flag("A second table, with one row per step.")]
Missing = Annotated[list[str] | None, _flag("More marks for a missing value, such as . or -999.")]
Decimal = Annotated[str | None, _flag("The decimal mark, where a file leaves it open.")]


@dataclass(frozen=True)
class TableFlags:
    """The flags that are passed to `read_table` under the same names."""

    step: Annotated[str | None, _flag("The steps' numbers or times. A trial has none.")] = None
    state: Annotated[list[str] | None, _flag("The agents' columns, with commas between.")] = None
    action: Annotated[str | None, _flag("The column of actions, or one for each lever.")] = None
    reward: Annotated[str | None, _flag("The column of rewards.")] = None
    episode: Annotated[list[str] | None, _flag("The columns that tell runs apart.")] = None
    agent: Annotated[str | None, _flag("The agents' names, if each has its own action.")] = None
    terminal: Annotated[str | None, _flag("The column of terminal flags.")] = None
    propensity: Annotated[str | None, _flag("The column of the logged actions' chances.")] = None
    cluster: Annotated[str | None, _flag("The column that groups agents, as in homes.")] = None
    steps: Steps = None
    context: Annotated[list[str] | None, _flag("Columns that belong to the step.")] = None
    categorical: Annotated[list[str] | None, _flag("Columns whose numbers are categories.")] = None
    weight: Annotated[str | None, _flag("The column of agents' weights.")] = None
    allowed: Annotated[
        list[str] | None, _flag("ACTION=COLUMN for flags, or a column that lists actions.")
    ] = None
    allowed_binds: Annotated[
        str | None, _flag("policy, if the masks are a new rule that the log may break.")
    ] = None
    every: Annotated[str | None, _flag("The distance between steps, such as 15min.")] = None
    late: Annotated[list[str] | None, _flag("Columns that are logged one row late.")] = None
    size: Annotated[bool, _flag("Let the model see each population's size.")] = False
    missing: Missing = None
    lists: Annotated[str | None, _flag("What a list in a cell holds: columns or agents.")] = None
    decimal: Decimal = None

    def arguments(self) -> dict[str, Any]:
        """The flags that the user gave, as keyword arguments of `read_table`."""
        given = {name: value for name, value in asdict(self).items() if value not in (None, False)}
        given |= {name: _split(given[name]) for name in _LISTS if name in given}
        if "allowed" in given:
            items = _split(given["allowed"])
            if all("=" in item for item in items):
                given["allowed"] = dict(item.rsplit("=", 1) for item in items)
            else:
                given["allowed"] = items[0] if len(items) == 1 else items
        return given


def holds_arrays(path: Path) -> bool:
    """Whether to read `path` as NumPy arrays. That reader also reports a path that is missing."""
    from mf_scale.storage.archive import is_archive

    if path.is_dir():
        return any(path.rglob("*.[nN][pP][yzYZ]")) or not any(path.iterdir())
    if not path.is_file() or path.suffix.lower() in (".npz", ".npy") or is_archive(path):
        return True
    with path.open("rb") as file:
        return path.suffix.lower() != ".xlsx" and file.read(4) in (b"PK\x03\x04", b"\x93NUM")


def holds_decisions(path: Path, table: TableFlags) -> bool:
    """Whether the log is a trial: a table without steps, or agents' actions without next states."""
    from mf_scale.data import readers
    from mf_scale.storage.archive import is_archive

    if not (path.exists() and holds_arrays(path)):
        return bool(table.state or table.action) and not table.step
    return not is_archive(path) and readers.holds_decisions(path)


def read_transitions(
    path: Path,
    table: TableFlags,
    memory: str,
    schema: "Schema | None" = None,
    per_agent: bool = False,
) -> "mf.Transitions":
    """Read arrays or a table. A fitted model's `schema` supplies the flags that were left out."""
    from mf_scale.tables.names import MissingColumn

    arguments = table.arguments()
    if arguments.keys() <= {"allowed_binds"} and holds_arrays(path):
        return mf.Transitions.from_chunks(path, **arguments)
    if schema is not None:
        _require_fitted_columns(arguments, schema)
        arguments = schema.arguments(arguments)
    arguments |= {name: arguments.get(name) or None for name in _DISPENSABLE}
    required = _REQUIRED if per_agent else ("step", *_REQUIRED)
    if missing := [f"--{name}" for name in required if not arguments.get(name)]:
        raise InputError(
            f"to read {path} as a table, name its columns with {', '.join(missing)}; arrays go in "
            "an .npz file, or a folder of .npy files."
        )
    try:
        data = mf.read_table(path, **arguments, memory=memory)
    except MissingColumn as error:
        for flag, held in _DISPENSABLE.items():
            if error.name == arguments[flag] and getattr(table, flag) is None:
                raise InputError(
                    f"{path} has no column {error.name!r}, which held {held} in the fit; name "
                    f'their column with --{flag}, or give --{flag} "" if this log has none.'
                ) from None
        # A single column's name may itself hold commas, so that reading comes first.
        if error.name != table.action or len(levers := _split([error.name])) < 2:
            raise
        arguments["action"] = levers
        data = mf.read_table(path, **arguments, memory=memory)
    if current_ranks().is_leader:
        print(printable(data.report), file=sys.stderr)
    return data


def read_agent_log(
    path: Path, table: TableFlags, memory: str, schema: "Schema | None" = None
) -> "mf.AgentTransitions":
    """Read a log in which each agent has its own action."""
    from mf_scale.data.readers import read_agent_transitions

    if not table.arguments() and holds_arrays(path):
        return read_agent_transitions(path)
    data = read_transitions(path, table, memory, schema, per_agent=True)
    if not isinstance(data, mf.AgentTransitions):
        raise InputError(
            "to give each agent its own action, name the agents' column with --agent, or leave "
            "--step out if each row is another person."
        )
    return data


def read_batch(
    path: Path, table: TableFlags, memory: str, schema: "Schema | None" = None
) -> "mf.Transitions | mf.Embedded":
    from mf_scale.storage.archive import is_archive

    if not is_archive(path):
        return read_transitions(path, table, memory, schema)
    if arguments := table.arguments():
        raise InputError(f"{path} is already embedded; leave out --{next(iter(arguments))}.")
    return mf.load(path)


def _require_fitted_columns(arguments: dict[str, Any], schema: "Schema") -> None:
    """Refuse flags that leave out a state or context column that the policy was fitted on."""
    from mf_scale.runtime.text import listed

    for flag, fitted in (("state", schema.layout.state), ("context", schema.layout.context)):
        given = set(map(folded, arguments.get(flag, fitted)))
        if lacking := [name for name in fitted if folded(name) not in given]:
            raise InputError(
                f"--{flag} leaves out {listed(lacking)}, which the policy finds by name; leave out "
                f"--{flag}, and give the table's columns the names they had in the fit."
            )


def _split(items: list[str]) -> list[str]:
    r"""Split at commas, except those that are escaped as `\,`."""
    parts = [part for item in items for part in item.replace("\\,", "\0").split(",")]
    return [part.replace("\0", ",").strip() for part in parts if part.strip()]
