"""`mf-scale predict`."""

from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import mf_scale as mf
from mf_scale.cli import flags, table_flags
from mf_scale.runtime.progress import Progress
from mf_scale.runtime.text import on_one_line
from mf_scale.storage.files import replacing

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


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
    output: flags.Output,
) -> None:
    """Print the best action for each population, one per line."""
    import numpy as np

    from mf_scale.data.numpy_files import require_destination, write_arrays
    from mf_scale.runtime.devices import resolve_device

    if out is not None:
        require_destination(out, [*_DELIMITERS, ".npz"])
        flags.require_distinct(out, model, data, steps)
    policy = flags.load_policy(model).set_params(memory=memory)
    with Progress(output.progress).stage("predict") as advance:
        batches, keys = _read(
            policy, data, table_flags.TableFlags(steps=steps, missing=missing, decimal=decimal)
        )
        greedy = policy.fitted_.to(resolve_device(device))
        choices = [greedy.choose([batch], None, memory, advance, steps_left) for batch in batches]
    actions, q_values = map(np.concatenate, zip(*choices, strict=True))
    arrays = {"actions": actions, "q_values": q_values, "labels": policy.actions_}
    if out is not None and out.suffix.lower() in _DELIMITERS:
        _write_table(out, keys, arrays, greedy.levers.names if greedy.levers else None)
    elif out is not None:
        write_arrays(out, arrays)
    if output.as_json:
        listed = {name: array.tolist() for name, array in arrays.items()}
        print(flags.to_json(listed | ({"keys": keys} if keys else {})))
    elif out is None:
        rows = actions.reshape(len(actions), -1).tolist()
        print("\n".join(",".join(map(on_one_line, row)) for row in rows))


def _read(
    policy: "mf.MFFQI", data: Path, table: table_flags.TableFlags
) -> tuple[Any, dict[str, list[object]]]:
    """Read batches of populations and, from a table, each population's episode and step."""
    from mf_scale.data.readers import read_populations
    from mf_scale.model.inputs import as_batches

    schema = policy.fitted_.schema
    if table.steps is None and table_flags.holds_arrays(data):
        shards = read_populations(data)
        return (
            as_batches(shard, policy.fitted_.function, None, policy.memory)[0] for shard in shards
        ), {}
    if schema is None:
        raise mf.InputError(
            f"the policy was fitted on arrays, so it cannot match the columns of {data}; give an "
            ".npz or .npy file, or fit on a table."
        )
    from mf_scale.tables.queries import read_query
    from mf_scale.tables.read import as_marks

    marks = schema.layout.missing + as_marks(table.arguments().get("missing"))
    schema = replace(schema, layout=replace(schema.layout, missing=marks))
    labels = policy.fitted_.actions.mask_labels
    query = read_query(data, table.steps, schema, policy.memory, labels, table.decimal)
    return [query.populations], query.keys()


def _write_table(
    out: Path, keys: dict[str, list[object]], arrays: dict[str, Any], levers: list[str] | None
) -> None:
    from mf_scale.tables.writing import write_csv

    actions = arrays["actions"].reshape(len(arrays["actions"]), -1).T.tolist()
    columns = [*keys.items(), *zip(levers or ["action"], actions, strict=True)]
    if not levers:  # Their settings are too many for a column each.
        values = zip(arrays["labels"].tolist(), arrays["q_values"].T.tolist(), strict=True)
        columns += [(f"q_{label}", column) for label, column in values]
    write_csv(text := StringIO(), columns, _DELIMITERS[out.suffix.lower()])
    with replacing(out) as (file,):
        file.write(text.getvalue().encode())
