"""Makes the log of a table in which each agent has its own action, following agents across steps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mf_scale.data.agents import AgentTransitions
from mf_scale.data.labels import warn_of_spellings
from mf_scale.data.outliers import far_rewards
from mf_scale.data.populations import Populations, read_agents, span_of, take_rows
from mf_scale.data.propensities import require_in_range
from mf_scale.data.steps import Steps
from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.runtime import mapped
from mf_scale.runtime.text import quoted
from mf_scale.tables.columns.encoders import LabelEncoder
from mf_scale.tables.columns.numbers import AS_CHANCE, NumberReader
from mf_scale.tables.formats.cells import Cells
from mf_scale.tables.steps.index import as_written
from mf_scale.tables.steps.masks import TablePopulations
from mf_scale.tables.steps.scan import Scan
from mf_scale.tables.steps.spill import SpillArray
from mf_scale.tables.steps.totals import require_no_total_among

Reader = Callable[[Cells], np.ndarray]
Columns = dict[str, np.ndarray]  # By role, such as "reward".


class AgentNames:
    """Has a scan carry the column that names the agents."""

    def __init__(self, scan: Scan) -> None:
        assert scan.layout.agent
        self._scan, self._name = scan, scan.layout.agent
        self.encoder = LabelEncoder(self._name, scan.types)
        scan.carries["agent"] = self._name, _required(self.encoder, "does not name the agent")

    def columns(self) -> Columns:
        """Each row's episode, step and agent."""
        require_no_total_among(self.encoder.labels)
        names = as_written(self.encoder)[self._scan.carried["agent"].astype(int)]
        return self._scan.keys_of_rows() | {self._name: names}


class Pairing:
    """Has a scan carry what is logged for each agent, and then joins the steps by agent."""

    def __init__(self, scan: Scan, actions: LabelEncoder) -> None:
        self._scan, self._actions, self.leavers = scan, actions, 0
        tables, layout = scan.tables, scan.layout
        self._names = AgentNames(scan).encoder if layout.agent else None
        readers: dict[str, Reader] = {"action": actions}
        if tables.with_column(layout.reward) is tables.agents:
            readers["reward"] = NumberReader()
        if layout.propensity:
            readers["propensity"] = _read_chances
        if layout.cluster:
            readers["cluster"] = LabelEncoder(layout.cluster, scan.types)
        for role, read in readers.items():
            if tables.with_column(name := getattr(layout, role)) is not tables.agents:
                raise InputError(
                    f"column {name!r} is in the table of steps, but each agent has its own {role}; "
                    "have that column only in the agents' table."
                )
            if not layout.step:  # Otherwise an agent's last row may lack these.
                note = ", and an untreated agent needs one too" * (role == "action")
                read = _required(read, f"gives no {role}{note}")
            scan.carries[role] = name, read

    def follows_agents(self) -> bool:
        """Whether anyone is seen at two steps. If not, each row is a decision with nothing after it."""
        scan = self._scan
        if self._names is None:
            return False
        require_no_total_among(labels := self._names.labels)
        warn_of_spellings(f"column {scan.layout.agent!r}", labels)
        starts = np.flatnonzero(np.diff(scan.index.episodes(scan.populated), prepend=-1))
        if len(starts) == len(scan.populated):
            for number in starts.tolist():
                self._require_once(number)
            return False
        spans = map(slice, scan.offsets[starts], scan.offsets[[*starts[1:], -1]])
        return any(
            each.stop - each.start > len(labels)
            or len(np.unique(mapped.read(scan.carried["agent"], each))) < each.stop - each.start
            for each in spans
        )

    def decisions(self, populations: Populations, rewards: np.ndarray) -> AgentTransitions:
        """The log without next states. `rewards` are one agent's, or the step's, for each population."""
        scan, columns = self._scan, self._scan.carried
        # The outcomes of an episode's last step may not be known yet.
        runs = np.diff(scan.index.episodes(scan.populated), prepend=-1, append=-1)
        is_kept = ~(np.isnan(rewards) & (runs[:-1] == 0) & (runs[1:] != 0))
        numbers, varies = np.flatnonzero(is_kept), False
        for number in numbers.tolist() if scan.layout.step else ():
            own = self._carried(number)
            varies |= bool(np.ptp(own.setdefault("reward", rewards[[number]])))
            self._require_given(own, number, True)
        if not is_kept.all():
            columns = {k: each[is_kept.repeat(populations.sizes)] for k, each in columns.items()}
            populations = take_rows(populations, numbers)
        episodes = scan.index.episode_labels(scan.populated[numbers]) if scan.layout.keys else None
        shared = rewards[numbers] if scan.layout.step and not varies else None
        return self._log(populations, None, columns, numbers, shared, episodes)

    def transitions(
        self, populations: Populations, steps: Steps, episodes: np.ndarray
    ) -> AgentTransitions:
        """`steps` join whole populations, and have one agent's action and reward."""
        scan, varies, counts = self._scan, False, []
        roles = "before", "after", "weight", *(role for role in scan.carried if role != "agent")
        arrays = {role: SpillArray(scan.index.budget / 16) for role in roles}
        for number in steps.state.tolist():
            blocks = self._paired(populations, number)
            counts.append((len(blocks["after"]), np.isnan(blocks["after"][:, 0]).sum()))
            varies |= bool(np.ptp(blocks.get("reward", 0)))
            for role, array in arrays.items():
                array.append(blocks[role])
        sizes, leavers = np.transpose(counts)
        self.leavers = int(leavers.sum())
        if self.leavers == sizes.sum() and not scan.layout.every:
            raise InputError(
                f"in {scan.agents.name}, agents have several rows but none is in two consecutive "
                "steps; say with every= how far apart consecutive steps are."
            )
        self._warn_of_a_cut(steps, sizes, leavers)
        columns = {role: each.finish() for role, each in arrays.items()}
        shares = None if populations.weights is None else columns["weight"]
        sides = []
        for role, numbers in (("before", steps.state), ("after", steps.next_state)):
            assert populations.schema
            side = TablePopulations(
                columns[role], np.r_[0, sizes.cumsum()], shares, populations.schema
            )
            side.context = None if populations.context is None else populations.context[numbers]
            sides.append(side)
        shared = None if varies else steps.reward
        return self._log(sides[0], sides[1], columns, steps.state, shared, episodes[steps.episode])

    def _log(
        self,
        before: Populations,
        after: Populations | None,
        columns: Columns,
        numbers: np.ndarray,
        shared: np.ndarray | None,
        episodes: Any,
    ) -> AgentTransitions:
        """`numbers` are those of the scan's populations. `shared` are the rewards of whole steps."""
        log = AgentTransitions(
            before,
            np.array(self._actions.values)[columns["action"].astype(np.int8)],
            columns["reward"] if shared is None else shared,
            after,
            episodes=episodes,
            propensities=columns.get("propensity"),
            clusters=columns.get("cluster"),
        )
        if far := far_rewards(log.rewards):
            step = np.searchsorted(before.offsets, far.worst, "right") - 1
            is_own = shared is None
            where = self._locate(numbers[step if is_own else far.worst], far.value, is_own)
            log.reward_sources = {(far.worst, far.value): where}
        return log

    def _locate(self, number: int, reward: float, is_own: bool) -> str:
        """Name a step, and the agent who has that reward in it."""
        scan = self._scan
        where = f"in {scan.agents.name}," + f" {scan.describe(number)}," * bool(scan.layout.keys)
        if not is_own:
            return where
        if self._names is None:
            return f"{where} column {scan.layout.reward!r}"
        own = self._carried(number)
        name = self._names.show(own["agent"][np.argmax(own["reward"] == reward)])
        return f"{where} agent {quoted(name)}"

    def _carried(self, number: int) -> Columns:
        rows = slice(*self._scan.offsets[number : number + 2])
        return {role: mapped.read(each, rows) for role, each in self._scan.carried.items()}

    def _paired(self, populations: Populations, number: int) -> Columns:
        """What was carried for a step's agents, with their states, next states and weights."""
        spans = span_of(populations, number), span_of(populations, number + 1)
        (before, weights), (later, _) = (read_agents(populations, each) for each in spans)
        own = self._carried(number)
        names, next_names = map(self._require_once, (number, number + 1))
        _, stayers, theirs = np.intersect1d(names, next_names, True, return_indices=True)
        after = np.full(before.shape, np.nan, np.asarray(before).dtype)
        after[stayers] = np.asarray(later)[theirs]
        # The row of an agent's final state may have no action.
        is_kept = np.isfinite(after[:, 0]) | ~np.isnan(own["action"])
        self._require_given(own, number, is_kept)
        weights = np.ones(len(after)) if weights is None else weights
        own |= {"before": np.asarray(before), "after": after, "weight": weights}
        return {role: each[is_kept] for role, each in own.items()}

    def _warn_of_a_cut(self, steps: Steps, sizes: np.ndarray, leavers: np.ndarray) -> None:
        """An export that stops within a step makes those who come after it seem to leave."""
        episodes = self._scan.index.episodes(self._scan.populated)
        is_last = (np.diff(episodes, append=-1) != 0)[steps.next_state]
        if is_last.all():
            return
        most = sizes * (leavers / sizes.clip(min=1))[~is_last].max()
        if (is_cut := leavers > most + 4 * np.sqrt(most + 1)).any():
            k = is_cut.argmax()
            warn(
                f"{leavers[k]:,} of {sizes[k]:,} agents have no row at the last step, "
                f"{self._scan.describe(steps.next_state[k])}, and count as leaving. That is far more "
                "than at any other step; if the log stops within that step, remove its rows.",
                DataWarning,
            )

    def _require_once(self, number: int) -> np.ndarray:
        """Return the codes of a step's agents, which must all differ."""
        scan = self._scan
        names = mapped.read(scan.carried["agent"], slice(*scan.offsets[number : number + 2]))
        found, counts = np.unique(names, return_counts=True)
        remedy = "keep one, or name the runs' column in episode="
        if not scan.layout.step:
            remedy = (
                "name the column of steps in step=. If each row is a decision of its own, give the "
                "agents' column as cluster= instead of agent="
            )
        self._refuse(counts > 1, found, number, f"has several rows; {remedy}")
        return names

    def _require_given(self, own: Columns, number: int, is_kept: np.ndarray | bool) -> None:
        for role, values in own.items():
            lack = "action or reward" if role in ("action", "reward") else role
            problem = f"lacks its {lack}; fill it in"
            self._refuse(is_kept & np.isnan(values), own["agent"], number, problem)

    def _refuse(self, is_wrong: np.ndarray, names: np.ndarray, number: int, problem: str) -> None:
        if is_wrong.any():
            assert self._names
            scan, name = self._scan, self._names.show(names[is_wrong.argmax()])
            where = f" at {scan.describe(number)}," * bool(scan.layout.keys)
            raise InputError(f"in {scan.agents.name},{where} agent {quoted(name)} {problem}.")


def _required(read: Reader, problem: str) -> Reader:
    def read_all(cells: Cells) -> np.ndarray:
        if (is_missing := np.isnan(values := read(cells))).any():
            raise cells.error(is_missing.argmax(), f"{problem}; fill it in or remove the row.")
        return values

    return read_all


def _read_chances(cells: Cells) -> np.ndarray:
    def locate(k: int) -> str:
        return f"{cells.part.locate(cells.rows[k])}, column {cells.column!r}: the propensity"

    chances = NumberReader(AS_CHANCE)(cells)
    require_in_range(np.nan_to_num(chances, nan=1), False, locate)
    return chances
