"""`mf-scale evaluate` and `mf-scale report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import mf_scale as mf
from mf_scale.cli import flags
from mf_scale.cli.table_flags import TableFlags, read_batch, with_table_flags
from mf_scale.storage.files import require_writable

if TYPE_CHECKING:
    from mf_scale.report.assessment import Assessment

Model = Annotated[Path, Argument(help="A policy saved by fit.")]
Data = Annotated[
    Path, Argument(help="A log, as for fit. A table's columns default to the policy's.")
]
Gamma = Annotated[float | None, Option(help="The discount. By default, the policy's.")]


@with_table_flags
def evaluate(
    model: Model,
    data: Data,
    gamma: Gamma = None,
    device: flags.Device = "auto",
    memory: flags.Memory = "auto",
    seed: flags.Seed = 0,
    progress: flags.ShowProgress = True,
    as_json: flags.Json = False,
    *,
    table: TableFlags,
) -> None:
    """Compare a policy with the logging policy and each constant action, from a log alone."""
    result = _assess(
        model, data, table, gamma=gamma, device=device, memory=memory, seed=seed, progress=progress
    )
    if as_json:
        flags.print_json(result.to_dict())
    else:
        print(result)


@with_table_flags
def report(
    model: Model,
    data: Data,
    out: Annotated[Path, Option(help="Where to write the page.")] = Path("report.html"),
    gamma: Gamma = None,
    device: flags.Device = "auto",
    memory: flags.Memory = "auto",
    seed: flags.Seed = 0,
    progress: flags.ShowProgress = True,
    as_json: flags.Json = False,
    *,
    table: TableFlags,
) -> None:
    """Write that comparison, with pictures of what the policy does, as one HTML page."""
    require_writable(out)
    flags.require_distinct(out, model, data, table.steps)
    result = _assess(
        model, data, table, gamma=gamma, device=device, memory=memory, seed=seed, progress=progress
    )
    result.save(out)
    if as_json:
        flags.print_json(result.to_dict() | {"out": str(out)})
    else:
        print(f"{result.verdict}\nWrote {out}.")


def _assess(model: Path, data: Path, table: TableFlags, **options: Any) -> "Assessment":
    policy = flags.load_policy(model)
    return mf.assess(
        policy, read_batch(data, table, options["memory"], policy.fitted_.schema), **options
    )
