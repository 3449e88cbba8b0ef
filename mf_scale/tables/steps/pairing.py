"""Follows each agent from one step to the next, in a table where each has its own action."""

import numpy as np

from mf_scale.data.agents import AgentTransitions
from mf_scale.data.labels import warn_of_spellings
from mf_scale.data.outliers import far_rewards
from mf_scale.data.populations import Populations, read_agents, span_of
from mf_scale.data.steps import Steps
from mf_scale.errors import InputError
from mf_scale.runtime import mapped
from mf_scale.tables.columns.encoders import LabelEncoder
from mf_scale.tables.columns.numbers import NumberReader
from mf_scale.tables.formats.cells import Cells
from mf_scale.tables.names import quoted
from mf_scale.tables.steps.index import as_written
from mf_scale.tables.steps.masks import TablePopulations
from mf_scale.tables.steps.scan import Scan
from mf_scale.tables.steps.spill import SpillArray
from mf_scale.tables.steps.totals import require_no_total_among


class AgentNames:
    """Has a scan carry the column that names the agents, as the first of `carried`."""

    def __init__(self, scan: Scan) -> None:
        assert scan.layout.agent
        self._scan, self._name = scan, scan.layout.agent
        self.encoder, scan.carries[self._name] = LabelEncoder(self._name, scan.types), self._read

    def columns(self) -> dict[str, np.ndarray]:
        """Each row's episode, step and agent."""
        scan = self._scan
        require_no_total_among(self.encoder.labels)
        keys = scan.index.key_columns(scan.populated)
        columns = {
            name: np.array(each, object).repeat(np.diff(scan.offsets))
            for name, each in keys.items()
        }
        return columns | {self._name: as_written(self.encoder)[scan.carried[:, 0].astype(int)]}

    def _read(self, cells: Cells) -> np.ndarray:
        if (is_missing := np.isnan(codes := self.encoder(cells))).any():
            raise cells.error(
                is_missing.argmax(), "does not name the agent; fill it in or remove the row."
            )
        return codes


class Pairing:
    """Has a scan carry each row's agent, action and reward, and then joins the steps by agent."""

    def __init__(self, scan: Scan, actions: LabelEncoder) -> None:
        self._scan, self._actions, self._names = scan, actions, AgentNames(scan).encoder
        tables, layout = scan.tables, scan.layout
        if (
            tables.with_column(layout.action) is not tables.agents
            or len({layout.agent, layout.action, layout.reward}) < 3
        ):
            raise InputError(
                "with agent=, the agents' table needs one column for the agent and one for its action."
            )
        scan.carries[layout.action] = actions
        if tables.with_column(layout.reward) is tables.agents:
            scan.carries[layout.reward] = NumberReader()

    def transitions(
        self, populations: Populations, steps: Steps, episodes: np.ndarray
    ) -> AgentTransitions:
        """`steps` join whole populations, and have one agent's action and reward."""
        arrays = [SpillArray(self._scan.index.budget / 16) for _ in range(5)]
        layout, sizes, varies, stays = self._scan.layout, [], False, False
        require_no_total_among(self._names.labels)
        for number in steps.state.tolist():
            blocks = self._paired(populations, number)
            sizes.append(len(blocks[0]))
            varies |= bool(np.ptp(blocks[-1]))
            stays |= bool(np.isfinite(blocks[1]).any())
            for array, block in zip(arrays, blocks, strict=True):
                array.append(block)
        if not (stays or layout.every) and len(self._names.labels) * len(episodes) < sum(sizes):
            raise InputError(
                f"in {self._scan.agents.name}, agents have several rows but none is in two consecutive "
                "steps; say with every= how far apart consecutive steps are."
            )
        warn_of_spellings(f"column {layout.agent!r}", self._names.labels)
        before, after, weights, codes, rewards = (each.finish() for each in arrays)
        shares = None if populations.weights is None else weights
        offsets, sides = np.cumsum([0, *sizes]), []
        for values, numbers in ((before, steps.state), (after, steps.next_state)):
            assert populations.schema
            side = TablePopulations(values, offsets, shares, populations.schema)
            side.context = None if populations.context is None else populations.context[numbers]
            sides.append(side)
        labels = np.array(self._actions.values)
        rewards = rewards if varies else steps.reward
        log = AgentTransitions(
            sides[0], labels[codes], rewards, sides[1], episodes=episodes[steps.episode]
        )

        if far := far_rewards(log.rewards):
            step = np.searchsorted(offsets, far.worst, "right") - 1 if varies else far.worst
            where = self._locate(populations, steps.state[step], far.value if varies else None)
            log.reward_sources = {(far.worst, far.value): where}
        return log

    def _locate(self, populations: Populations, number: int, reward: float | None) -> str:
        """Name a step, and the agent who has that reward in it."""
        scan = self._scan
        where = f"in {scan.agents.name}, {scan.describe(number)},"
        if reward is None:
            return where
        names, *_, rewards = mapped.read(scan.carried, span_of(populations, number)).T
        return f"{where} agent {quoted(self._names.show(names[np.argmax(rewards == reward)]))}"

    def _paired(self, populations: Populations, number: int) -> list[np.ndarray]:
        """A step's states, next states, weights, actions' codes and rewards."""
        spans = span_of(populations, number), span_of(populations, number + 1)
        (before, weights), (later, _) = (read_agents(populations, each) for each in spans)
        (names, *outcomes), (next_names, *_) = (
            mapped.read(self._scan.carried, each).T for each in spans
        )
        for step, each in enumerate((names, next_names), number):
            found, counts = np.unique(each, return_counts=True)
            problem = "has several rows; keep one, or name the runs' column in episode="
            self._refuse(counts > 1, found, step, problem)
        _, own, theirs = np.intersect1d(names, next_names, assume_unique=True, return_indices=True)
        after = np.full(before.shape, np.nan, np.asarray(before).dtype)
        after[own] = np.asarray(later)[theirs]
        # The row of an agent's final state may have no action.
        is_kept = np.isfinite(after[:, 0]) | ~np.isnan(outcomes[0])
        is_lacking = is_kept & np.isnan(outcomes).any(axis=0)
        self._refuse(is_lacking, names, number, "lacks its action or reward; fill it in")
        weights = np.ones(len(names)) if weights is None else weights
        codes = np.nan_to_num(outcomes[0]).astype(np.int8)
        rewards = outcomes[1] if len(outcomes) > 1 else np.zeros(len(names))
        return [each[is_kept] for each in (np.asarray(before), after, weights, codes, rewards)]

    def _refuse(self, is_wrong: np.ndarray, names: np.ndarray, number: int, problem: str) -> None:
        if is_wrong.any():
            scan, name = self._scan, self._names.show(names[is_wrong.argmax()])
            where = scan.describe(number)
            raise InputError(f"in {scan.agents.name}, at {where}, agent {quoted(name)} {problem}.")
