"""`mf-scale predict` and `mf-scale export`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from io import StringIO
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

import mf_scale as mf
from mf_scale.cli import flags, table_flags
from mf_scale.cli.table_flags import TableFlags
from mf_scale.runtime.progress import Advance, Progress
from mf_scale.runtime.text import on_one_line
from mf_scale.storage.files import replacing

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_PREFIXES = {"q_values": "q", "probabilities": "p"}  # Of a table's column for each action.

Keys = dict[str, list[object]]  # What names each row.
Columns = list[tuple[str, list[object]]]


@dataclass(frozen=True)
class _AgentFlags:
    """The flags for a policy that gives each agent its own action."""

    seed: Annotated[int | None, Option(help="Fixes the draw of each agent's action.")] = None
    rank: Annotated[bool, Option(help="List the agents, best first, with their effects.")] = False
    budget: flags.Budget = None
    total: flags.Total = None


def predict(
    model: flags.Policy,
    data: Annotated[
        Path, Argument(help="A table, an .npz file or folder with states, or one .npy file.")
    ],
    out: Annotated[
        Path | None,
        Option(help="Write a .csv, .tsv or .npz file, or a folder, instead of printing."),
    ] = None,
    steps_left: Annotated[int | None, Option(help="Until the deadline, with this one.")] = None,
    steps: table_flags.Steps = None,
    missing: table_flags.Missing = None,
    decimal: table_flags.Decimal = None,
    device: flags.Device = "auto",
    memory: flags.Memory = "auto",
    *,
    agents: _AgentFlags,
    output: flags.Output,
) -> None:
    """Print the action for each population, or for each agent, one per line."""
    from mf_scale.data.numpy_files import require_destination, write_arrays
    from mf_scale.runtime.shrinking import explaining_exhaustion

    if out is not None:
        require_destination(out, [*_DELIMITERS, ".npz"])
        flags.require_distinct(out, model, data, steps)
    if not isinstance(policy := flags.load_policy(model), mf.Rule):
        policy.set_params(memory=memory, device=device)
    table = TableFlags(steps=steps, missing=missing, decimal=decimal)
    with Progress(output.progress).stage("predict") as advance, explaining_exhaustion():
        if isinstance(policy, mf.MeanFieldControl):
            if steps_left is not None:
                raise mf.InputError("this policy has no deadline; leave --steps-left out.")
            keys, arrays = _for_agents(policy, data, table, agents)
        elif agents != _AgentFlags(agents.seed):
            raise mf.InputError(
                "this policy has one action for the whole population; leave out --rank, --budget "
                "and --total."
            )
        elif isinstance(policy, mf.Rule):
            batches, keys = _read(policy, data, table, memory, policy.actions.mask_labels)
            arrays = {"actions": np.concatenate([policy.choose([batch]) for batch in batches])}
        else:
            keys, arrays = _for_populations(policy, data, table, steps_left, advance)
    arrays["labels"] = policy.actions_
    if out is not None and out.suffix.lower() in _DELIMITERS:
        levers = getattr(policy.fitted_, "levers", None)
        _write_table(out, [*keys.items(), *_columns(arrays, levers)])
    elif out is not None:
        write_arrays(out, arrays)
    if output.as_json:
        listed = {name: array.tolist() for name, array in arrays.items()}
        print(flags.to_json(listed | ({"keys": keys} if keys else {})))
    elif out is None and agents.rank:
        header, cells = zip(*keys.items(), *_columns(arrays, None), strict=True)
        _print([header, *zip(*cells, strict=True)])
    elif out is None:
        rows = arrays["actions"].reshape(len(arrays["actions"]), -1).tolist()
        if isinstance(policy, mf.MeanFieldControl):
            rows = zip(*keys.values(), arrays["actions"].tolist(), strict=True)
        _print(rows)


def export(
    model: flags.Policy, out: Annotated[Path, Option(help="Where to write the graph.")]
) -> None:
    """Write a policy as an ONNX graph, which runs without torch."""
    flags.require_distinct(out, model)
    flags.load_policy(model, only_mffqi=True).export(out)
    print(f"Wrote {out}.")


def _for_populations(
    policy: "mf.MFFQI", data: Path, table: TableFlags, steps_left: int | None, advance: Advance
) -> tuple[Keys, dict[str, Any]]:
    from mf_scale.runtime.devices import resolve_device

    greedy = policy.fitted_.to(resolve_device(policy.device))
    labels, remembered = greedy.actions.mask_labels, greedy.remembered_actions
    batches, keys = _read(greedy.function, data, table, policy.memory, labels, remembered)
    choices = [
        greedy.choose([batch], None, policy.memory, advance, steps_left) for batch in batches
    ]
    actions, q_values = map(np.concatenate, zip(*choices, strict=True))
    return keys, {"actions": actions, "q_values": q_values}


def _for_agents(
    policy: "mf.MeanFieldControl", data: Path, table: TableFlags, asked: _AgentFlags
) -> tuple[Keys, dict[str, Any]]:
    from mf_scale.control.ranking import ranking

    fitted = replace(policy.fitted_, limits=policy.fitted_.limits.within(asked.budget, asked.total))
    batches = list(_read(fitted, data, table, policy.memory, None, per_agent=True)[0])
    names, order = _names_of_agents(batches)
    if not asked.rank:
        chances = np.concatenate([fitted.chances(each, policy.device) for each in batches])
        arrays = {"actions": fitted.drawn(chances, batches, asked.seed), "probabilities": chances}
    elif (count := sum(map(len, batches))) == 1:
        arrays, order = ranking(fitted, batches[0], policy.device)
    else:
        raise mf.InputError(f"{data} holds {count:,} populations; rank one step at a time.")
    keys = {name: column[order].tolist() for name, column in names.items()}
    *_, agents = keys.values()
    return keys, {name: each[order] for name, each in arrays.items()} | {"agents": np.array(agents)}


def _names_of_agents(batches: list[Any]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """What names each agent, and the order to list them in. Without names, that is the table's."""
    if (rows := getattr(batches[0], "rows", None)) is not None:
        return {"row": rows}, np.argsort(rows)
    sizes = np.concatenate([each.sizes for each in batches])
    names = getattr(batches[0], "agents", None) or {
        "population": np.arange(len(sizes)).repeat(sizes),
        "agent": np.concatenate([np.arange(size) for size in sizes]),
    }
    return names, np.arange(sizes.sum())


def _read(
    fitted: Any,
    data: Path,
    table: TableFlags,
    memory: Any,
    labels: Any,
    actions: Any = None,
    per_agent: bool = False,
) -> tuple[Any, Keys]:
    """Read batches of populations and, from a table, each population's episode and step."""
    from mf_scale.data.readers import read_populations
    from mf_scale.model.inputs import as_batches

    schema = fitted.schema
    if table.steps is None and table_flags.holds_arrays(data):
        shards = read_populations(data, per_agent)
        return (as_batches(shard, fitted, None, memory)[0] for shard in shards), {}
    if schema is None:
        raise mf.InputError(
            f"the policy was fitted on arrays, so it cannot match the columns of {data}; give an "
            ".npz or .npy file, or fit on a table."
        )
    from mf_scale.tables.queries import read_query
    from mf_scale.tables.read import as_marks

    marks = schema.layout.missing + as_marks(table.arguments().get("missing"))
    schema = replace(schema, layout=replace(schema.layout, missing=marks))
    query = read_query(data, table.steps, schema, memory, labels, table.decimal, actions)
    return [query.populations], query.keys()


def _columns(arrays: dict[str, Any], levers: Any) -> Columns:
    if "actions" not in arrays:  # It is a ranked list.
        return [(k, each.tolist()) for k, each in arrays.items() if k not in ("agents", "labels")]
    names, tables = levers.names if levers else ["action"], [arrays["actions"]]
    for key in _PREFIXES.keys() & arrays.keys():
        if not levers:  # Their settings are too many for a column each.
            names += [f"{_PREFIXES[key]}_{label}" for label in arrays["labels"].tolist()]
            tables.append(arrays[key])
    cells = [column for each in tables for column in each.reshape(len(each), -1).T.tolist()]
    return [*zip(names, cells, strict=True)]


def _print(rows: Iterable[Iterable[object]]) -> None:
    print("\n".join(",".join(map(on_one_line, row)) for row in rows))


def _write_table(out: Path, columns: Columns) -> None:
    from mf_scale.tables.writing import write_csv

    write_csv(text := StringIO(), columns, _DELIMITERS[out.suffix.lower()])
    with replacing(out) as (file,):
        file.write(text.getvalue().encode())
