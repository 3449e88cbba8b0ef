"""`mf-scale predict` and `mf-scale export`."""

from dataclasses import replace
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
    seed: Annotated[int | None, Option(help="Fixes the draw of each agent's action.")] = None,
    steps: table_flags.Steps = None,
    missing: table_flags.Missing = None,
    decimal: table_flags.Decimal = None,
    device: flags.Device = "auto",
    memory: flags.Memory = "auto",
    *,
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
            keys, arrays = _for_agents(policy, data, table, seed)
        elif isinstance(policy, mf.Rule):
            batches, keys = _read(policy, data, table, memory, policy.actions.mask_labels)
            arrays = {"actions": np.concatenate([policy.choose([batch]) for batch in batches])}
        else:
            keys, arrays = _for_populations(policy, data, table, steps_left, advance)
    arrays["labels"] = policy.actions_
    if out is not None and out.suffix.lower() in _DELIMITERS:
        _write_table(out, keys, arrays, getattr(policy.fitted_, "levers", None))
    elif out is not None:
        write_arrays(out, arrays)
    if output.as_json:
        listed = {name: array.tolist() for name, array in arrays.items()}
        print(flags.to_json(listed | ({"keys": keys} if keys else {})))
    elif out is None:
        rows = arrays["actions"].reshape(len(arrays["actions"]), -1).tolist()
        if isinstance(policy, mf.MeanFieldControl):
            rows = zip(*keys.values(), arrays["actions"].tolist(), strict=True)
        print("\n".join(",".join(map(on_one_line, row)) for row in rows))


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
    policy: "mf.MeanFieldControl", data: Path, table: TableFlags, seed: int | None
) -> tuple[Keys, dict[str, Any]]:
    batches = list(_read(policy.fitted_, data, table, policy.memory, None, per_agent=True)[0])
    chances = np.concatenate([policy.fitted_.chances(each, policy.device) for each in batches])
    actions = policy.fitted_.drawn(chances, batches, seed)
    names, order = _names_of_agents(batches)
    keys = {name: column[order].tolist() for name, column in names.items()}
    *_, agents = keys.values()
    return keys, {
        "actions": actions[order],
        "probabilities": chances[order],
        "agents": np.array(agents),
    }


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


def _write_table(out: Path, keys: Keys, arrays: dict[str, Any], levers: Any) -> None:
    from mf_scale.tables.writing import write_csv

    names, tables = levers.names if levers else ["action"], [arrays["actions"]]
    for key in _PREFIXES.keys() & arrays.keys():
        if not levers:  # Their settings are too many for a column each.
            names += [f"{_PREFIXES[key]}_{label}" for label in arrays["labels"].tolist()]
            tables.append(arrays[key])
    cells = [column for each in tables for column in each.reshape(len(each), -1).T.tolist()]
    columns = [*keys.items(), *zip(names, cells, strict=True)]
    write_csv(text := StringIO(), columns, _DELIMITERS[out.suffix.lower()])
    with replacing(out) as (file,):
        file.write(text.getvalue().encode())
