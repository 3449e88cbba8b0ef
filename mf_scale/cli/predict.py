"""`mf-scale predict`."""

from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import mf_scale as mf
from mf_scale.cli import flags, table_flags
from mf_scale.runtime.progress import Advance, Progress
from mf_scale.runtime.text import on_one_line
from mf_scale.storage.files import replacing

_DELIMITERS = {".csv": ",", ".tsv": "\t"}

Columns = list[tuple[str, list[object]]]
# What names each row, the results as arrays, and the results as a table's columns.
Results = tuple[dict[str, list[object]], dict[str, Any], Columns]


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
    if not isinstance(policy := load_runnable(model), mf.Rule):
        policy.set_params(memory=memory, device=device)
    table = table_flags.TableFlags(steps=steps, missing=missing, decimal=decimal)
    with Progress(output.progress).stage("predict") as advance, explaining_exhaustion():
        if isinstance(policy, mf.MeanFieldControl):
            if steps_left is not None:
                raise mf.InputError("this policy has no deadline; leave --steps-left out.")
            keys, arrays, columns = _for_agents(policy, data, table, seed)
        elif isinstance(policy, mf.Rule):
            keys, arrays, columns = _by_rule(policy, data, table, memory)
        else:
            keys, arrays, columns = _for_populations(policy, data, table, steps_left, advance)
    if out is not None and out.suffix.lower() in _DELIMITERS:
        _write_table(out, [*keys.items(), *columns])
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


def load_runnable(path: Path) -> Any:
    """A policy or a rule. Any other file is refused in the usual words."""
    found = mf.load(path)
    is_runnable = isinstance(found, mf.MFFQI | mf.MeanFieldControl | mf.Rule)
    return found if is_runnable else flags.load_policy(path)


def _by_rule(rule: "mf.Rule", data: Path, table: table_flags.TableFlags, memory: str) -> Results:
    import numpy as np

    batches, keys = _read(rule, data, table, memory, rule.actions.mask_labels)
    actions = np.concatenate([rule.choose([batch]) for batch in batches])
    return keys, {"actions": actions, "labels": rule.actions_}, _by_lever(rule.levers, actions)


def _for_populations(
    policy: "mf.MFFQI",
    data: Path,
    table: table_flags.TableFlags,
    steps_left: int | None,
    advance: Advance,
) -> Results:
    import numpy as np

    from mf_scale.runtime.devices import resolve_device

    greedy = policy.fitted_.to(resolve_device(policy.device))
    labels, remembered = greedy.actions.mask_labels, greedy.remembered_actions
    batches, keys = _read(greedy.function, data, table, policy.memory, labels, remembered)
    choices = [
        greedy.choose([batch], None, policy.memory, advance, steps_left) for batch in batches
    ]
    actions, q_values = map(np.concatenate, zip(*choices, strict=True))
    columns = _by_lever(greedy.levers, actions)
    if not greedy.levers:  # Their settings are too many for a column each.
        columns += _by_label("q", policy.actions_, q_values)
    return keys, {"actions": actions, "q_values": q_values, "labels": policy.actions_}, columns


def _for_agents(
    policy: "mf.MeanFieldControl", data: Path, table: table_flags.TableFlags, seed: int | None
) -> Results:
    import numpy as np

    batches = list(_read(policy.fitted_, data, table, policy.memory, None)[0])
    chances = np.concatenate([policy.fitted_.chances(each, policy.device) for each in batches])
    actions = policy.fitted_.drawn(chances, batches, seed)
    sizes = np.concatenate([each.sizes for each in batches])
    numbered = {
        "population": np.arange(len(sizes)).repeat(sizes),
        "agent": np.concatenate([*map(np.arange, sizes)]),
    }
    keys = {
        k: each.tolist() for k, each in (getattr(batches[0], "agents", None) or numbered).items()
    }
    columns = [("action", actions.tolist()), *_by_label("p", policy.actions_, chances)]
    arrays = {"actions": actions, "probabilities": chances, "labels": policy.actions_}
    return keys, arrays | {"agents": np.array([*keys.values()][-1])}, columns


def _by_lever(levers: Any, actions: Any) -> Columns:
    names = levers.names if levers else ["action"]
    return [*zip(names, actions.reshape(len(actions), -1).T.tolist(), strict=True)]


def _by_label(prefix: str, labels: Any, table: Any) -> Columns:
    return [
        (f"{prefix}_{k}", each) for k, each in zip(labels.tolist(), table.T.tolist(), strict=True)
    ]


def _read(
    fitted: Any,
    data: Path,
    table: table_flags.TableFlags,
    memory: str | float,
    labels: Any,
    actions: Any = None,
) -> tuple[Any, dict[str, list[object]]]:
    """Read batches of populations and, from a table, each population's episode and step."""
    from mf_scale.data.readers import read_populations
    from mf_scale.model.inputs import as_batches

    schema = fitted.schema
    if table.steps is None and table_flags.holds_arrays(data):
        shards = read_populations(data)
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


def _write_table(out: Path, columns: Columns) -> None:
    from mf_scale.tables.writing import write_csv

    write_csv(text := StringIO(), columns, _DELIMITERS[out.suffix.lower()])
    with replacing(out) as (file,):
        file.write(text.getvalue().encode())
