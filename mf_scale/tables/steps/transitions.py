"""Builds the transitions of a logged table, and the report on what was read."""

from dataclasses import replace
from typing import Any

import numpy as np

from mf_scale.data.agents import MOST_ACTIONS, AgentTransitions
from mf_scale.data.coded import Coded, Columns
from mf_scale.data.labels import MAX_ACTIONS, as_records, encode_actions, mask_columns
from mf_scale.data.logs import Log
from mf_scale.data.outliers import far_rewards
from mf_scale.data.propensities import are_densities
from mf_scale.data.report import Report
from mf_scale.data.schema import Layout, Schema
from mf_scale.data.steps import Steps
from mf_scale.data.store import Store
from mf_scale.data.transitions import Transitions, transitions_of
from mf_scale.errors import DataWarning, EmptyError, warn
from mf_scale.runtime.text import quoted
from mf_scale.tables.columns.encoders import LabelEncoder, TooManyLabels
from mf_scale.tables.columns.features import columns_of
from mf_scale.tables.columns.numbers import AS_CHANCE, NumberReader, read_flags, read_lever
from mf_scale.tables.columns.retry import ColumnTypes, ReadAgain
from mf_scale.tables.guessing.labels import as_values, canonical
from mf_scale.tables.guessing.numbers import as_number
from mf_scale.tables.steps.masks import MaskColumns
from mf_scale.tables.steps.pairing import Pairing
from mf_scale.tables.steps.scan import Scan, fitted_column
from mf_scale.tables.steps.spacing import in_words
from mf_scale.tables.steps.tables import Tables
from mf_scale.tables.steps.timeline import LeftOut, Timeline
from mf_scale.tables.steps.unnamed import require_no_steps
from mf_scale.tables.steps.values import MeanReward, StepColumn, values_at

_OTHER_RUNS = "if these rows are from different runs, name the column that says so in episode="
_STRAY_SHARE = 0.05  # Among numbered actions, words rarer than this are taken for mistakes.
_STRAY = (
    "is not a number, as nearly all actions are; correct it, or name the column in categorical=."
)


def read_transitions(
    tables: Tables, memory: str | float, types: ColumnTypes
) -> Transitions | AgentTransitions:
    scan = Scan(tables, tables.layout.keys, memory, types)
    layout, masks = scan.layout, MaskColumns(scan.tables, types)
    actions = _action_encoder(layout, types)
    pairing = Pairing(scan, actions) if actions and layout.is_per_agent else None
    levers, reward = _lever_columns(tables, actions), _reward_column(tables)
    terminal = chance = None
    if layout.terminal:
        remedy = "the flag ends the episode for the whole population"
        terminal = StepColumn(
            layout.terminal, tables.with_column(layout.terminal), read_flags, remedy, bool
        )
    if layout.propensity and not pairing:
        chance = StepColumn(
            layout.propensity,
            tables.with_column(layout.propensity),
            NumberReader(AS_CHANCE),
            "a step's action has one chance",
        )
    try:
        scan.run([*masks.columns, *levers, *filter(None, [reward, terminal, chance])])
    except TooManyLabels:
        if not actions or len(actions.labels) <= MAX_ACTIONS or layout.action in layout.categorical:
            raise
        types.has_dial = True
        raise ReadAgain from None
    state = scan.fitted_state()
    for feature, column in zip(scan.context, scan.context_columns, strict=True):
        feature.check(column.values)
    if isinstance(reward, MeanReward):
        reward.take_means()
    if actions and pairing and not pairing.follows_agents():
        return _decisions(scan, state, pairing, actions, reward)

    line = Timeline(scan, levers, reward, terminal)
    kept = line.kept
    report = _report(scan, scan.order[kept], line.left_out, in_words(line.every))
    if not len(kept):
        raise EmptyError(
            f"{scan.agents.name} has no two consecutive steps in one episode; check step=, episode= and "
            f"every=. {' '.join(str(report).splitlines())}"
        )
    labels, action = _action_labels(scan, line, actions) if actions else _lever_labels(line)
    _, firsts, episode = np.unique(line.episode[kept], return_index=True, return_inverse=True)
    episodes = scan.index.episode_labels(scan.order[kept[firsts]])
    before = (np.cumsum(line.has_agents) - 1)[kept]
    steps = Steps(
        labels=labels,
        state=before,
        action=action,
        reward=line.reward.values[kept],
        next_state=before + line.continues[kept],
        terminal=line.terminal[kept],
        episode=episode,
        propensity=line.propensities(chance, are_densities(labels)) if chance else None,
    )

    layout = masks.resolve(masked := mask_columns(labels))
    allowed = masks.at(scan.populated, masked, layout.allowed_for)
    context, encoded = _fitted_context(scan, steps)
    populations = scan.populations(Schema(layout, state, context, every=line.every), encoded)
    populations.set_masks(allowed, masked)
    if populations.allowed is not None:
        masks.check(populations.allowed, steps, scan.populated)
    transitions: Transitions | AgentTransitions
    if pairing:
        transitions = pairing.transitions(populations, steps, episodes)
        report = replace(report, leavers=pairing.leavers)
    else:
        log = Log(Store([("populations", populations)]), steps, episodes, is_trajectories=True)
        transitions = transitions_of(log, layout.allowed_binds)
        transitions.reward_sources = _far_reward(scan, line, steps)
    _warn_of_doubts(scan, line)
    transitions.report = report
    return transitions


def _decisions(
    scan: Scan, state: Columns, pairing: Pairing, actions: LabelEncoder, reward: StepColumn
) -> AgentTransitions:
    """The log of a table in which no one is seen twice."""
    layout, codes = scan.layout, scan.carried["action"]
    if not (layout.step or layout.agent or layout.cluster):
        require_no_steps(scan.tables)
    codes = codes[~np.isnan(codes)].astype(np.int8)
    if (stray := _stray_word(layout, actions, actions.labels, codes)) is not None:
        raise actions.error(codes[stray], _STRAY)
    context, encoded = _fitted_context(scan, None)
    populations = scan.populations(Schema(layout, state, context, scan.keeps_empty_rows), encoded)
    log = pairing.decisions(populations, rewards := reward.values[scan.populated])
    left_out = {
        LeftOut.NO_AGENTS: np.setdiff1d(scan.order, scan.populated),
        LeftOut.NO_REWARDS: scan.populated[np.isnan(rewards)],
    }
    report = _report(scan, scan.populated[~np.isnan(rewards)], left_out, "")
    counts = {str(label): int((log.actions == label).sum()) for label in log.labels}
    log.report = replace(report, decisions=counts)
    return log


def _warn_of_doubts(scan: Scan, line: Timeline) -> None:
    for reason in (LeftOut.GAP, LeftOut.NO_AGENTS):
        if (left := line.left_out.get(reason)) is not None:
            warn(
                f"{len(left):,} of {len(scan.order):,} steps are {reason.value} and begin no "
                f"transition, such as {line.describe(left[0])}. Consecutive steps are "
                f"{in_words(line.every)} apart.",
                DataWarning,
            )
    layout = scan.layout
    if layout.widths and layout.lists is None and scan.index.sizes.max() == 1:
        warn(
            f"each step has one row, and the lists in column {layout.state[np.argmax(layout.widths)]!r} "
            "are read as the columns of one agent; say so with lists='columns', or give "
            "lists='agents' if each item is an agent.",
            DataWarning,
        )


def _far_reward(scan: Scan, line: Timeline, steps: Steps) -> dict[tuple[int, float], str]:
    """Find the row of a far reward, for a fit to name."""
    if (far := far_rewards(steps.reward, steps.terminal)) is None:
        return {}
    step = scan.order[line.kept[far.worst] + line.reward.is_late]
    where = f"{line.reward.column.locate(step)}, column {scan.layout.reward!r}"
    return {(int(steps.state[far.worst]), far.value): where}


def _action_encoder(layout: Layout, types: ColumnTypes) -> LabelEncoder | None:
    """Return None if the actions are numbers that need no labels."""
    if layout.is_per_agent:
        limit, remedy = MOST_ACTIONS, "round it to a few levels"
    elif layout.levers or types.has_dial:
        return None
    else:
        limit, remedy = MAX_ACTIONS, "leave a continuous action out of categorical="
    return LabelEncoder(layout.action, types, limit, remedy, layout.action in layout.categorical)


def _lever_columns(tables: Tables, actions: LabelEncoder | None) -> list[StepColumn]:
    layout, agents = tables.layout, "If each agent has its own, name the agents' column in agent="
    remedy = None if layout.is_per_agent else f"a step has one action; {_OTHER_RUNS}. {agents}"
    if actions:
        return [
            StepColumn(
                layout.action, tables.with_column(layout.action), actions, remedy, actions.show
            )
        ]
    return [
        StepColumn(name, tables.with_column(name), read_lever, remedy)
        for name in layout.levers or [layout.action]
    ]


def _reward_column(tables: Tables) -> StepColumn:
    name = tables.layout.reward
    if (table := tables.with_column(name)) is not tables.agents:
        return StepColumn(name, table, NumberReader(), f"a step has one reward; {_OTHER_RUNS}")
    if tables.layout.is_per_agent:
        return StepColumn(name, table, NumberReader(". Write yes and no as 1 and 0"))
    return MeanReward(name, table)


def _lever_labels(line: Timeline) -> tuple[np.ndarray, np.ndarray]:
    rows = np.column_stack([lever.values[line.kept] for lever in line.levers])
    names = [lever.column.name for lever in line.levers]
    return encode_actions(as_records(rows, names) if len(names) > 1 else rows[:, 0])


def _action_labels(
    scan: Scan, line: Timeline, actions: LabelEncoder
) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels and each transition's code. Labels become numbers or booleans if all are."""
    used, codes = np.unique(line.action.values[line.kept], return_inverse=True)
    labels: list[Any] = [actions.show(code) for code in used]
    if (stray := _stray_word(scan.layout, actions, labels, codes)) is not None:
        step = scan.order[line.kept[stray] + line.action.is_late]
        raise line.action.column.error(step, f"{quoted(labels[codes[stray]])} {_STRAY}")
    values = labels if actions.holds_names else as_values(labels)
    table, positions = encode_actions(np.array(values))
    return table, positions[codes]


def _stray_word(
    layout: Layout, actions: LabelEncoder, labels: list[str], codes: np.ndarray
) -> int | None:
    """The first of the `codes` that stands for a rare word among numbers."""
    if actions.holds_names or layout.action in layout.categorical or not len(codes):
        return None
    is_word = np.array([as_number(canonical(label)) is None for label in labels])[codes]
    return int(is_word.argmax()) if 0 < is_word.mean() < _STRAY_SHARE else None


def _fitted_context(scan: Scan, steps: Steps | None) -> tuple[Columns, np.ndarray]:
    """Return the context's columns as a model keeps them, and each population's features."""
    cells = values_at(scan.context_columns, scan.populated)
    if steps is not None:
        for name, values in zip(scan.layout.context, cells.T, strict=True):
            _fill_last_steps(name, values, steps)
    found = columns_of(scan.context, np.isnan(cells).sum(axis=0))
    fitted = tuple(map(fitted_column, found, cells.T))
    return fitted, Coded(cells, found, fitted)[:]


def _fill_last_steps(name: str, values: np.ndarray, steps: Steps) -> None:
    """Copy the previous step's context where it is missing only at steps that begin no transition.

    A fit sees no action taken at such steps, so it could not learn what a missing value means.
    """
    is_missing = np.isnan(values)
    if is_missing.any() and not is_missing[steps.state].any():
        lacking = is_missing[steps.next_state]
        values[is_missing] = values[steps.state[0]]  # This covers steps that no transition uses.
        values[steps.next_state[lacking]] = values[steps.state[lacking]]
        if count := np.count_nonzero(lacking & ~steps.terminal):
            warn(
                f"context column {name!r} is missing in {count:,} last steps only; the value of the "
                "step before stands in.",
                DataWarning,
            )


def _report(
    scan: Scan, kept: np.ndarray, left_out: dict[LeftOut, np.ndarray], every: str
) -> Report:
    context = values_at(scan.context_columns, kept)
    features, table = [*scan.state, *scan.context], scan.tables.steps
    counts = [*(scan.missing + scan.empty_rows), *np.isnan(context).sum(axis=0)]
    missing = {each.name: int(count) for each, count in zip(features, counts, strict=True)}
    return Report(
        rows=len(scan.cells) + scan.empty_rows,
        steps=len(scan.order),
        episodes=int(scan.index.episodes(scan.order)[-1]) + 1,
        transitions=len(kept),
        every=every,
        left_out={reason.value: len(steps) for reason, steps in left_out.items() if len(steps)},
        missing={name: count for name, count in missing.items() if count},
        categories={each.name: len(each.levels) for each in features if each.levels},
        is_paired_by_order=scan.is_paired_by_order,
        shared_by=tuple(k for k in scan.layout.episode if table and not table.has(k)),
        empty_rows=scan.empty_rows,
    )
