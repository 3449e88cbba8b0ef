"""`mf-scale evaluate` and `mf-scale report`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import mf_scale as mf
from mf_scale.cli import flags
from mf_scale.cli.table_flags import TableFlags, read_agent_log, read_batch

Data = Annotated[
    Path, Argument(help="A log, as for fit. A table's columns default to the policy's.")
]
Handicap = Annotated[float, Option(help="The one that the last verdict stated.")]
TrialLogs = Annotated[
    tuple[Path, Path] | None,
    Option(help="Two logs of a trial: the episodes that the policy ran, and then the others."),
]


@dataclass(frozen=True)
class _AssessFlags:
    """The flags that are passed to `mf.assess` under the same names."""

    gamma: Annotated[float | None, Option(help="The discount. By default, the policy's.")] = None
    horizon: Annotated[int | None, Option(help="The steps that count. Likewise.")] = None
    outliers: Annotated[str | None, Option(help=f"{flags.OUTLIERS} Likewise.")] = None
    leaving: Annotated[str | None, flags.number(help=f"{flags.LEAVING} Likewise.")] = None
    device: flags.Device = "auto"
    memory: flags.Memory = "auto"
    seed: flags.Seed = 0


def evaluate(
    model: flags.Policy,
    data: Data,
    save_rule: Annotated[Path | None, Option(help="Where to save the simple rule.")] = None,
    handicap: Handicap = 0.0,
    trial: TrialLogs = None,
    *,
    options: _AssessFlags,
    output: flags.Output,
    table: TableFlags,
) -> None:
    """Compare a policy with the logging policy, each constant action and a simple rule, on a log."""
    result: Any
    policy = flags.load_policy(model)
    if (handicap or trial) and not isinstance(policy, mf.MFFQI):
        raise mf.InputError(f"{model} does not hold an MFFQI; leave --handicap and --trial out.")
    if save_rule is not None:
        _require_rule(save_rule, policy, model, data, table.steps, *(trial or ()))
    if isinstance(policy, mf.Rule):
        log = read_batch(data, table, options.memory, policy.schema)
        result = mf.evaluate(policy, log, baseline=mf.LOGGED, **vars(options))
        output.show(result.to_dict() | {"rule": {"text": str(policy)}}, f"{policy}\n{result}")
        return
    logged = _log_for(policy, data, table, options.memory)
    if isinstance(logged, mf.AgentTransitions) and not logged.has_agent_rewards:
        result = mf.evaluate(policy, logged, baseline=mf.LOGGED, **vars(options))
    else:
        result = _assessed(policy, logged, handicap, trial, options, output, table)
    if save_rule is not None:
        result.rule.save(save_rule)
    output.show(result.to_dict(), result)


def _assessed(
    policy: Any,
    log: Any,
    handicap: float,
    trial: tuple[Path, Path] | None,
    options: _AssessFlags,
    output: flags.Output,
    table: TableFlags,
) -> Any:
    if trial and table.steps:
        raise mf.InputError(
            "--steps belongs to one log; with --trial, join it to each table first."
        )
    arms = trial and [_log_for(policy, each, table, options.memory) for each in trial]
    given: Any = vars(options) | {"handicap": handicap, "trial": arms}
    return mf.assess(policy, log, **given, progress=output.progress)


def _log_for(policy: Any, data: Path, table: TableFlags, memory: str) -> Any:
    read = read_agent_log if isinstance(policy, mf.MeanFieldControl) else read_batch
    return read(data, table, memory, policy.fitted_.schema)


def _require_rule(out: Path, policy: Any, model: Path, data: Path, *others: Path | None) -> None:
    """Refuse --save-rule before the work is done."""
    from mf_scale.storage.archive import is_archive

    if not isinstance(policy, mf.MFFQI):
        raise mf.InputError(f"no simple rule can be saved from {model}; leave --save-rule out.")
    if is_archive(data):
        raise mf.InputError(
            f"--save-rule needs the data's own units, which {data} does not keep; give the log itself."
        )
    flags.require_new_file(out, model, data, *others, flag="--save-rule")


def report(
    model: flags.Policy,
    data: Data,
    out: Annotated[Path, Option(help="Where to write the page.")] = Path("report.html"),
    handicap: Handicap = 0.0,
    trial: TrialLogs = None,
    *,
    options: _AssessFlags,
    output: flags.Output,
    table: TableFlags,
) -> None:
    """Write that comparison, with pictures of what the policy does, as one HTML page."""
    flags.require_new_file(out, model, data, table.steps, *(trial or ()))
    policy = flags.load_policy(model)
    if isinstance(policy, mf.Rule):
        raise mf.InputError(f"{model} holds Rule; use predict or evaluate with it.")
    log = _log_for(policy, data, table, options.memory)
    result = _assessed(policy, log, handicap, trial, options, output, table)
    result.save(out)
    output.show(
        result.to_dict() | {"out": str(out)}, f"{result.advice}\n{result.verdict}\nWrote {out}."
    )
