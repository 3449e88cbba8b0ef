"""`mf-scale fit`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import mf_scale as mf
from mf_scale.cli import flags
from mf_scale.cli.flags import kernel, number, numbers
from mf_scale.cli.launch import launched
from mf_scale.cli.table_flags import TableFlags, holds_decisions, read_agent_log, read_batch
from mf_scale.runtime.options import checked_gamma

_DATA = "A table, an .npz file, a folder of either or of .npy files, or an embedded batch."
_SPACE = "For each lever, LOW:HIGH or a count of values from 0, such as 0:1,2."
_GAMMA = "The discount, at least 0 and below 1, or 1 with --horizon. A trial needs none."
_SHARED = "outliers", "device", "memory", "seed"
_VARIANT = "default, paper for Algorithm 1 as published, or deep_sets."


@dataclass(frozen=True)
class _ModelFlags:
    """The flags that are passed to `MFFQI` under the same names."""

    horizon: Annotated[int | None, Option(help="Plan for this many steps.")] = None
    action_space: Annotated[str | None, Option(callback=flags.space, help=_SPACE)] = None
    backup: flags.Backup = "auto"
    variant: Annotated[str, Option(help=_VARIANT)] = "default"
    features: flags.Features = "auto"
    inner: flags.Inner = "auto"
    view: Annotated[
        str, Option(help="auto, latent, moments, denoised, pruned, focused or raw.")
    ] = "auto"
    outer: Annotated[str, kernel(help="The kernel on that view, as for --inner.")] = "auto"
    rank: Annotated[str, number(help="Directions of the embedding kept, or none for all.")] = "auto"
    ridge: Annotated[str, number(help="The ridge penalty, lambda.")] = "auto"
    pessimism: Annotated[str, number(help="The penalty on uncertain actions; 0 is none.")] = "auto"
    outliers: Annotated[str, Option(help=flags.OUTLIERS)] = "refuse"
    iterations: Annotated[str, number(help="Take exactly this many steps.")] = "auto"
    tol: Annotated[str, number(help="The error allowed in Q, over its spread.")] = "auto"
    initial_q: Annotated[str, numbers(help="Q_0: a number, or one per action.")] = "auto"
    q_bounds: Annotated[str, numbers(help="LOW,HIGH; either may be none.")] = "auto"
    solver: flags.Solver = "auto"
    centers: Annotated[str, number(help="How many centres nystrom takes.")] = "auto"
    backend: flags.Backend = "auto"
    device: flags.Device = "auto"
    dtype: flags.Dtype = "auto"
    memory: flags.Memory = "auto"
    seed: flags.Seed = 0


@dataclass(frozen=True)
class _ControlFlags:
    """The flags for `MeanFieldControl`."""

    per_agent: Annotated[
        bool, Option(help="Give each agent its own action. --agent or a trial implies it.")
    ] = False
    cost: Annotated[
        list[str] | None, Option(help="ACTION=COST or ACTION=COLUMN, for each that is not free.")
    ] = None
    budget: flags.Budget = None
    total: flags.Total = None
    eligible: Annotated[
        list[str] | None, Option(help="The column of who may be treated, or ACTION=COLUMN.")
    ] = None
    leaving: Annotated[str, number(help=flags.LEAVING)] = "auto"

    def options(self, labels: list[object]) -> dict[str, Any]:
        """Those of `MeanFieldControl`, with the actions spelt as the log's `labels` are."""
        from mf_scale.tables.guessing.names import find_action

        def action(name: str) -> object:
            place = find_action(name, list(map(str, labels)))
            return name if place is None else labels[place]

        costs = [each.rpartition("=") for each in self.cost or ()]
        if not all(name and text for name, _, text in costs):
            raise mf.InputError(f"--cost is {self.cost}; give each as ACTION=COST, such as wait=1.")
        # A category's column has a sign too, as in zone=north.
        pairs = [each.partition("=") for each in self.eligible or ()]
        is_one = len(pairs) == 1 and not (pairs[0][1] and action(pairs[0][0]) in labels)
        by_action = {action(name): column for name, _, column in pairs}
        return {
            "costs": {action(name): flags.parsed(text) for name, _, text in costs} or None,
            "budget": self.budget,
            "total": self.total,
            "eligible": "".join(pairs[0]) if is_one else by_action or None,
            "leaving": self.leaving,
        }


def fit(
    data: Annotated[Path, Argument(help=_DATA)],
    *,
    gamma: Annotated[float | None, Option(help=_GAMMA)] = None,
    out: Annotated[Path, Option(help="Where to save the policy.")],
    options: _ModelFlags,
    control: _ControlFlags,
    checkpoint: flags.Checkpoint = None,
    output: flags.Output,
    table: TableFlags,
) -> None:
    """Learn a policy from logged transitions and save it."""
    is_trial = holds_decisions(data, table)
    if gamma is None and not is_trial:
        raise mf.InputError("--gamma is missing; give the discount, such as --gamma 0.9.")
    gamma, given = checked_gamma(gamma or 0.0, options.horizon), dict(vars(options))
    model: mf.MFFQI | mf.MeanFieldControl
    if is_trial or table.agent or control != _ControlFlags():
        shared = {name: given.pop(name) for name in _SHARED}
        for name, value in given.items():
            if value != getattr(_ModelFlags, name):
                flag = name.replace("_", "-")
                remedy = ", or name the table's steps with --step" * (
                    is_trial and bool(table.action)
                )
                raise mf.InputError(f"--{flag} is not for per-agent actions; leave it out{remedy}.")
        model = mf.MeanFieldControl(gamma, **shared)
    else:
        model = mf.MFFQI(gamma, **given)
    model.progress = output.progress
    with launched(options.device, checkpoint) as is_leader:
        if is_leader:
            flags.require_new_file(out, data, table.steps)
        if isinstance(model, mf.MeanFieldControl):
            log = read_agent_log(data, table, options.memory)
            model.set_params(**control.options(log.labels.tolist())).fit(log, checkpoint)
        else:
            model.fit(read_batch(data, table, options.memory), checkpoint=checkpoint)
        if not is_leader:
            return
        model.save(out)
    summary = model.summary()
    output.show(summary, f"{summary}\nSaved the policy to {out}.")
