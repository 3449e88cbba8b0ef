"""`read_table`: a long table as transitions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np

from mf_scale.data.coded import Coded
from mf_scale.data.labels import MAX_ACTIONS, encode_actions
from mf_scale.data.logs import Log
from mf_scale.data.report import Report
from mf_scale.data.schema import Column, Layout, Schema
from mf_scale.data.steps import Steps
from mf_scale.data.store import Store
from mf_scale.data.transitions import Transitions, transitions_of
from mf_scale.errors import DataWarning, EmptyError, warn
from mf_scale.runtime.mapped import gather
from mf_scale.tables.arguments import parse_layout
from mf_scale.tables.columns.encoders import Vocabulary
from mf_scale.tables.columns.features import Feature, Numbers
from mf_scale.tables.columns.retry import Hindsight, with_hindsight
from mf_scale.tables.formats.cells import Cells
from mf_scale.tables.guessing.labels import as_number, spelling
from mf_scale.tables.names import quoted
from mf_scale.tables.permissions import TablePopulations
from mf_scale.tables.steps import timeline
from mf_scale.tables.steps.masks import Masks
from mf_scale.tables.steps.scan import Scan, open_tables
from mf_scale.tables.steps.spill import median
from mf_scale.tables.steps.timeline import Timeline
from mf_scale.tables.steps.values import Average, Fact

Names = str | Sequence[str]

_ENOUGH_ROWS = 2**16
_STRAY_SHARE = 0.05  # Rarer words than this, among numbered actions, are taken for mistakes.


def read_table(
    source: Any,
    *,
    step: str,
    state: Names,
    action: str,
    reward: str,
    episode: Names | None = None,
    terminal: str | None = None,
    steps: Any = None,
    context: Names = (),
    categorical: Names = (),
    weight: str | None = None,
    allowed: Names | Mapping[Any, str] | None = None,
    every: str | float | timedelta | None = None,
    late: Names = (),
    size: bool = False,
    decimal: str | None = None,
    memory: str | float = "auto",
) -> Transitions:
    """Transitions from a table with one row per agent and step, in any order.

    Each step is joined to the next of its episode, never across a gap. The result's `report` says
    what was made and what was left out.

    Args:
        source: a DataFrame, a CSV, TSV or Parquet file, a folder of such files, or a list of these.
        step: the column of step numbers or timestamps.
        state: the columns that describe an agent. Text becomes categories.
        action: the column with the controller's action at that step.
        reward: the column with what that action earned.
        episode: the column, or columns, that tell runs apart. Without it there is one run.
        terminal: a column of flags. Nothing is earned after a flagged step.
        steps: a second table, with one row per step, for the columns that belong to a step.
        context: columns that belong to the step, such as the weather.
        categorical: columns whose numbers are names of categories.
        weight: a column of weights. Weight 2 embeds like a duplicate.
        allowed: a mapping from actions to columns of flags, or one column that lists actions.
        every: the distance between consecutive steps, such as 5 or "15min", if it is not obvious.
        late: which of the action, reward and terminal columns are logged on the next step's rows.
        size: let the model see each population's size, or total weight.
        decimal: "." or ",", for a file whose numbers do not show which it uses.
        memory: a budget such as "4GiB". Agents that would take over a sixteenth go to a scratch file.
    """
    layout = parse_layout(
        step=step,
        state=state,
        action=action,
        reward=reward,
        episode=episode,
        terminal=terminal,
        context=context,
        categorical=categorical,
        weight=weight,
        allowed=allowed,
        every=every,
        late=late,
        size=size,
    )
    tables = open_tables(source, steps, layout, decimal)
    return with_hindsight(
        lambda known: _Reading(Scan(*tables, layout, memory, known), layout, known)
    ).result()


class _Reading:
    def __init__(self, scan: Scan, layout: Layout, hindsight: Hindsight) -> None:
        self._scan, self._layout = scan, layout
        self._state, self._context = (
            [Feature(name, name in layout.categorical, hindsight) for name in names]
            for names in (layout.state, layout.context)
        )
        self._context_facts = [scan.ask_context(feature) for feature in self._context]
        self._actions = Vocabulary(
            layout.action,
            hindsight,
            MAX_ACTIONS,
            "round a continuous action to a few levels",
            may_be_names=layout.action in layout.categorical,
        )
        self._masks = Masks(layout, scan.home, hindsight)
        for fact in self._masks.facts:
            scan.ask(fact)
        facts = self._ask_outcomes()
        scan.run(self._state)
        for feature in self._state:
            feature.settle()
        for feature, fact in zip(self._context, self._context_facts, strict=True):
            feature.settle(fact.values)
        if isinstance(reward := facts[1], Average):
            _settle(reward)
        self._line = line = Timeline(scan.ledger, scan.order, layout)
        self._action, self._reward, *terminal = map(line.outcome, facts)
        may_die_out = scan.pairing is not None and scan.pairing.is_by_order
        line.join(self._action, self._reward, terminal[0] if terminal else None, may_die_out)
        self._kept = np.flatnonzero(line.is_kept)

    def result(self) -> Transitions:
        line, kept = self._line, self._kept
        report = self._report()
        if not len(kept):
            raise EmptyError(
                f"{self._scan.agents.name} has no two consecutive steps in one episode; check "
                f"step=, episode= and every=. {' '.join(str(report).splitlines())}"
            )
        labels, action = self._labels()
        state = (np.cumsum(line.has_agents) - 1)[kept]
        episodes, episode = np.unique(line.episode[kept], return_inverse=True)
        reward, following = self._reward.values[kept], state + line.goes_on[kept]
        steps = Steps(labels, state, action, reward, following, line.terminal[kept], episode)
        populations = self._populations(self._masks.settle(labels), steps)
        populations.permit(self._masks.permissions(self._scan.populated, labels), labels)
        if populations.allowed is not None:
            self._check_masks(populations.allowed, steps)
        for reason in (timeline.GAP, timeline.NO_AGENTS):
            if (left := line.left_out.get(reason)) is not None:
                warn(
                    f"{len(left):,} of {report.steps:,} steps are {reason} and begin no transition, "
                    f"such as {line.describe(left[0])}. Consecutive steps are {line.every} apart.",
                    DataWarning,
                )
        store = Store([("populations", populations)])
        transitions = transitions_of(Log(store, steps, episodes, is_trajectories=True))
        transitions.report = report
        return transitions

    def _ask_outcomes(self) -> list[Fact]:
        scan, layout, actions = self._scan, self._layout, self._actions
        runs = "; if these rows are from different runs, name the column that says so in episode="
        remedy = f"a step has one action{runs}"
        facts = [Fact(layout.action, scan.home(layout.action), actions, remedy, actions.show)]
        if (home := scan.home(layout.reward)) is scan.agents:
            facts.append(Average(layout.reward, home))
        else:
            facts.append(Fact(layout.reward, home, Numbers(), f"a step has one reward{runs}"))
        if (name := layout.terminal) is not None:
            remedy = "the flag ends the episode for the whole population"
            facts.append(Fact(name, scan.home(name), Cells.flags, remedy, bool))
        return [scan.ask(fact) for fact in facts]

    def _labels(self) -> tuple[np.ndarray, np.ndarray]:
        """The actions' table and codes. Labels are numbers or booleans if all that are used are."""
        used, codes = np.unique(self._action.values[self._kept], return_inverse=True)
        labels: list[Any] = [self._actions.show(code) for code in used]
        plain = list(map(spelling, labels))
        numbers = list(map(as_number, plain))
        is_word = np.array([number is None for number in numbers])[codes]
        if self._actions.holds_names:
            pass
        elif set(plain) <= {"True", "False"}:
            labels = [label == "True" for label in plain]
        elif not is_word.any():
            labels = numbers
        elif is_word.mean() < _STRAY_SHARE and self._layout.action not in self._layout.categorical:
            index = is_word.argmax()
            raise self._action.fact.error(
                self._scan.order[self._kept[index] + self._action.is_late],
                f"{quoted(labels[codes[index]])} is not a number, as nearly all actions are; "
                "correct it, or name the column in categorical=.",
            )
        table, places = encode_actions(np.array(labels))
        return table, places[codes]

    def _populations(self, layout: Layout, steps: Steps) -> TablePopulations:
        scan = self._scan
        found = tuple(feature.column(feature.missing > 0) for feature in self._state)
        state = tuple(
            _settled(column, cells, scan.weights)
            for column, cells in zip(found, scan.cells.T, strict=True)
        )
        table = np.empty((len(scan.populated), len(self._context)))
        for place, fact in enumerate(self._context_facts):
            table[:, place] = self._context_values(fact, steps)
        has_missing = [bool(np.isnan(column).any()) for column in table.T]
        seen = tuple(map(Feature.column, self._context, has_missing))
        context = tuple(map(_settled, seen, table.T))
        schema = Schema(layout, state, context)
        return scan.populations(found, schema, Coded(table, seen, context)[:])

    def _context_values(self, fact: Fact, steps: Steps) -> np.ndarray:
        values = fact.values[self._scan.populated]
        is_missing = np.isnan(values)
        # No fit could say what a missing value means that only ever ends an episode.
        if is_missing.any() and not is_missing[steps.state].any():
            lacking = is_missing[steps.next_state]
            values[is_missing] = values[steps.state[0]]  # For steps that no transition uses.
            values[steps.next_state[lacking]] = values[steps.state[lacking]]
            if count := np.count_nonzero(lacking & ~steps.terminal):
                warn(
                    f"context column {fact.name!r} is missing in {count:,} last steps only; the "
                    "value of the step before stands in.",
                    DataWarning,
                )
        return values

    def _check_masks(self, allowed: np.ndarray, steps: Steps) -> None:
        populated = self._scan.populated
        if (forbidden := ~allowed[steps.state, steps.action]).any():
            label = steps.labels[steps.action[forbidden.argmax()]].item()
            raise self._masks.error(
                populated[steps.state[forbidden.argmax()]],
                label,
                f"this forbids {quoted(label)}, which the step took; correct the mask or the action.",
            )
        if (stuck := ~allowed[steps.next_state].any(axis=1) & ~steps.terminal).any():
            raise self._masks.error(
                populated[steps.next_state[stuck.argmax()]],
                None,
                "this step allows no logged action; allow one, or flag the step as terminal.",
            )

    def _report(self) -> Report:
        scan, line = self._scan, self._line
        missing = {feature.name: feature.missing for feature in self._state}
        for fact in self._context_facts:
            missing[fact.name] = int(np.isnan(fact.values[scan.order[self._kept]]).sum())
        columns = [feature.column(False) for feature in (*self._state, *self._context)]
        return Report(
            rows=len(scan.cells),
            steps=len(scan.order),
            episodes=int(line.episode[-1]) + 1,
            transitions=len(self._kept),
            every=line.every,
            left_out={reason: len(steps) for reason, steps in line.left_out.items()},
            missing={name: count for name, count in missing.items() if count},
            categories={each.name: len(each.levels) for each in columns if each.levels},
            is_paired_by_order=scan.pairing is not None and scan.pairing.is_by_order,
            shared_by=tuple(scan.pairing.shared_by if scan.pairing else ()),
        )


def _settle(reward: Average) -> None:
    reward.settle()
    if reward.varies.any():
        warn(
            f"column {reward.name!r} differs between the agents of {reward.varies.sum():,} steps, such as "
            f"that of {reward.source.where(reward.places[reward.varies.argmax()])}; their mean is the "
            "step's reward.",
            DataWarning,
        )


def _settled(found: Column, cells: np.ndarray, weights: np.ndarray | None = None) -> Column:
    """The column in a form that does not depend on the order of the rows."""
    if found.levels is not None:
        return replace(found, levels=tuple(sorted(found.levels)))
    if not found.has_missing and len(cells) > _ENOUGH_ROWS:  # Only later tables may need it.
        rows = np.linspace(0, len(cells) - 1, _ENOUGH_ROWS).astype(np.int64)
        cells, weights = gather(cells, rows), None if weights is None else gather(weights, rows)
    return replace(found, fill=median(cells, weights))
