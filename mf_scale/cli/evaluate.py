"""`mf-scale evaluate` and `mf-scale report`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import mf_scale as mf
from mf_scale.cli import flags
from mf_scale.cli.table_flags import TableFlags, read_agent_log, read_batch
from mf_scale.storage.files import require_writable

if TYPE_CHECKING:
    from mf_scale.report.assessment import Assessment

Data = Annotated[
    Path, Argument(help="A log, as for fit. A table's columns default to the policy's.")
]


@dataclass(frozen=True)
class _AssessFlags:
    """The flags that are passed to `mf.assess` under the same names."""

    gamma: Annotated[float | None, Option(help="The discount. By default, the policy's.")] = None
    horizon: Annotated[int | None, Option(help="The steps that count. Likewise.")] = None
    outliers: Annotated[str | None, Option(help=f"{flags.OUTLIERS} Likewise.")] = None
    device: flags.Device = "auto"
    memory: flags.Memory = "auto"
    seed: flags.Seed = 0


def evaluate(
    model: flags.Policy, data: Data, options: _AssessFlags, output: flags.Output, table: TableFlags
) -> None:
    """Compare a policy with the logging policy and each constant action, from a log alone."""
    result: Any
    if isinstance(policy := flags.load_policy(model, may_be_per_agent=True), mf.MeanFieldControl):
        log = read_agent_log(data, table, options.memory, policy.fitted_.schema)
        result = mf.evaluate(policy, log, baseline=mf.LOGGED, **vars(options))
    else:
        result = _assess(policy, data, options, output, table)
    output.show(result.to_dict(), result)


def report(
    model: flags.Policy,
    data: Data,
    out: Annotated[Path, Option(help="Where to write the page.")] = Path("report.html"),
    *,
    options: _AssessFlags,
    output: flags.Output,
    table: TableFlags,
) -> None:
    """Write that comparison, with pictures of what the policy does, as one HTML page."""
    require_writable(out)
    flags.require_distinct(out, model, data, table.steps)
    result = _assess(flags.load_policy(model), data, options, output, table)
    result.save(out)
    output.show(
        result.to_dict() | {"out": str(out)}, f"{result.advice}\n{result.verdict}\nWrote {out}."
    )


def _assess(
    policy: "mf.MFFQI", data: Path, options: _AssessFlags, output: flags.Output, table: TableFlags
) -> "Assessment":
    log = read_batch(data, table, options.memory, policy.fitted_.schema)
    return mf.assess(policy, log, **vars(options), progress=output.progress)
