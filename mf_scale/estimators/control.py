"""Mean-field control: each agent gets its own action."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from mf_scale.control.behaviour import Variation
from mf_scale.control.diagnosis import doubts
from mf_scale.control.leaving import checked_leaving, counted_by_default
from mf_scale.control.limits import Limits
from mf_scale.control.policy import AgentPolicy
from mf_scale.control.ranking import ranking
from mf_scale.control.sample import Sample
from mf_scale.control.stages import ControlStages
from mf_scale.data.agents import AgentTransitions, screen_agents
from mf_scale.data.containers import is_flat
from mf_scale.data.outliers import keeps_outliers
from mf_scale.data.populations import Populations
from mf_scale.errors import DataWarning, InputError
from mf_scale.estimators.base import ReportingModel
from mf_scale.estimators.saved_options import options_from_tree, options_to_tree
from mf_scale.evaluation.agents.policies import AgentsPolicy
from mf_scale.evaluation.policies import stands_for_its_model
from mf_scale.model.inputs import as_agents, as_batches
from mf_scale.parallel.job import Job
from mf_scale.runtime.devices import resolve_device
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.options import checked_gamma, checked_seed
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage import Tree
from mf_scale.storage.files import PathLike

_OPTIONAL = "total", "eligible", "leaving"  # A checkpoint names these only if they are given.


@dataclass(eq=False, repr=False)
class MeanFieldControl(ReportingModel):
    """Learns one rule that gives each agent its own action, for the good of the whole population.

    It learns what each action does to the agent itself, and adds effects on the others as far as the
    log's steps show them.

    Args:
        gamma: the discount, in [0, 1). It plays no part if the log has no next states.
        costs: a mapping from actions to what each costs: a number, or the name of a column that
            holds each agent's cost. An action that is left out is free.
        budget: the most that an agent may cost on average, at every step.
        total: in place of `budget`, the most that all agents together may cost at a step.
        eligible: the name of a column that is true for those who may get more than the cheapest
            action, or a mapping from actions to such names.
        leaving: the reward per step of an agent who has left, or "ignore". "auto" is 0, unless
            leaving is pure chance.
        outliers: "refuse" a few rewards that lie far beyond all others, or "keep" them as real.
        device: a torch device for the passes over the agents; "auto" takes a CUDA GPU if there is one.
        memory: a budget such as "4GiB"; "auto" is what is free.
        seed: fixes every random choice of the fit.
        progress: show progress on standard error.

    Attributes:
        actions_: the distinct logged labels, sorted.
        settings_: the options, which repeat the fit.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> need = rng.normal(size=(2000, 1))  # Treatment helps where this is positive.
        >>> treated = rng.random(2000) < 0.3
        >>> trial = mf.AgentTransitions(need, treated, treated * need[:, 0] + rng.normal(size=2000))
        >>> mf.MeanFieldControl().fit(trial).predict([[[-1.5], [1.5]]], seed=0)
        [array([False,  True])]
    """

    _kind, _record = "MeanFieldControl", AgentPolicy

    gamma: float = 0.95
    costs: Mapping[Any, float | str] | None = None
    budget: float | None = None
    _: KW_ONLY
    total: float | None = None
    eligible: str | Mapping[Any, str] | None = None
    leaving: float | str = "auto"
    outliers: str = "refuse"
    device: str | torch.device = "auto"
    memory: float | str = "auto"
    seed: int = 0
    progress: bool = False

    @explaining_exhaustion()
    @torch.inference_mode(False)  # The planner takes derivatives, whatever the caller's mode is.
    def fit(self, data: AgentTransitions, checkpoint: PathLike | None = None) -> Self:
        """Learn from a log. Checkpoints and process groups work as for `MFFQI.fit`.

        Returns:
            This model.
        """
        if not isinstance(data, AgentTransitions):
            raise InputError(
                f"data is a {type(data).__name__}; give mf.AgentTransitions, or the result of "
                "mf.read_table with agent=. For one action per population, use mf.MFFQI."
            )
        gamma, seed = checked_gamma(self.gamma), checked_seed(self.seed)
        limits, leaving = self._limits(data), checked_leaving(self.leaving)
        extremes = [] if keeps_outliers(self.outliers) else screen_agents(data)
        memory = Budget.parse(self.memory, resolve_device(self.device))
        options = options_to_tree(self._options())
        identity = {name: options[name] for name in ("gamma", "costs", "budget", "seed")}
        identity |= {
            name: options[name] for name in _OPTIONAL if options[name] not in (None, "auto")
        }
        with Job.open(data.fingerprint, checkpoint, self.progress) as job:
            saved, sample = job.checkpoint("control", identity), Sample.of(data, memory, seed)
            stages = ControlStages(
                data=data,
                sample=sample,
                gamma=0.0 if data.next_states is None else gamma,
                limits=limits,
                leaving=leaving,
                seed=seed,
                memory=memory,
                job=job,
                checkpoint=saved,
            )
            fitted = stages.run()
            self._keep(fitted.policy)
            self.settings_ = options_from_tree(options)
            found = extremes + limits.doubts() + doubts(fitted, data)
            if leaving == "auto" and fitted.policy.leaving is not None:
                found.append(counted_by_default())
            self._report(self._sections(data, fitted.variation), job, list(map(DataWarning, found)))
        return self

    @stands_for_its_model
    @explaining_exhaustion()
    def predict_proba(
        self,
        populations: Any,
        context: Any = None,
        *,
        budget: float | None = None,
        total: float | None = None,
    ) -> Any:
        """Give each agent its chances of the `actions_`. A `budget` or `total` replaces the model's.

        Returns:
            An (m, N, A) array for an array, a list for a list, a row for each row of `values` for
            `Populations`, and a DataFrame by agent for a table.
        """
        batches, policy = self._batches(populations, context), self._within(budget, total)
        return _shaped(self._chances(policy, batches), populations, batches, self.actions_)

    @stands_for_its_model
    @explaining_exhaustion()
    def predict(
        self,
        populations: Any,
        context: Any = None,
        *,
        seed: int | None = None,
        budget: float | None = None,
        total: float | None = None,
    ) -> Any:
        """Draw actions with those chances, within the budget. Without a `seed`, each call draws afresh.

        Returns:
            A label for each agent, in the form in which the agents were given.
        """
        batches, policy = self._batches(populations, context), self._within(budget, total)
        drawn = policy.drawn(self._chances(policy, batches), batches, seed)
        return _shaped(drawn, populations, batches, None)

    @explaining_exhaustion()
    def rank(
        self,
        population: Any,
        context: Any = None,
        *,
        budget: float | None = None,
        total: float | None = None,
    ) -> Any:
        """List one population's agents in the order in which the policy would serve them.

        Returns:
            A DataFrame by agent, with each one's best `action` other than doing nothing, its `chance`
            of that, and the `cost`. The `effect` on the total return is the sum of the `direct` one and
            that `on_others`, and has a standard `error`.
        """
        from mf_scale.tables.agents import ranked  # pandas loads only for tables.

        batches, policy = self._batches(population, context), self._within(budget, total)
        if (count := sum(map(len, batches))) != 1:
            raise InputError(
                f"population holds {count:,} populations; rank one at a time, or leave out a table's "
                "step and episode columns to rank all its rows together."
            )
        columns, order = ranking(policy, batches[0], self.device)
        return ranked(columns, order, _shaped(np.arange(len(order)), population, batches, None))

    def __policy__(self) -> AgentsPolicy:
        """How `mf.evaluate` sees this model."""
        self._require_fitted()
        return AgentsPolicy(self, self.fitted_, self._summary)

    def _keep(self, fitted: AgentPolicy) -> None:
        self.fitted_, self.actions_ = fitted, fitted.labels

    def _batches(self, populations: Any, context: Any) -> list[Populations]:
        self._require_fitted()
        populations = as_agents(populations, self.fitted_)
        return as_batches(populations, self.fitted_, context, self.memory)

    def _within(self, budget: float | None, total: float | None) -> AgentPolicy:
        return replace(self.fitted_, limits=self.fitted_.limits.within(budget, total))

    def _chances(self, policy: AgentPolicy, batches: list[Populations]) -> np.ndarray:
        return np.concatenate([policy.chances(each, self.device) for each in batches])

    def _limits(self, data: AgentTransitions) -> Limits:
        has_limit = self.budget is not None or self.total is not None
        if self.costs is not None and not has_limit and self.eligible is None:
            raise InputError(
                "give costs and budget together, as in costs={'curtail': 1}, budget=0.2."
            )
        names = [*data.states.column_names, *data.states.context_names]
        return Limits.parse(self.costs, self.eligible, data.labels, names).within(
            self.budget, self.total
        )

    def _sections(self, data: AgentTransitions, variation: Variation) -> Tree:
        fitted: AgentPolicy = self.fitted_
        model = fitted.planned.planner.model if fitted.planned else None
        policy: Tree = {
            "aim": "the whole population's good"
            if model and model.is_coupled
            else "each agent's own good",
            "leaving": "not counted" if fitted.leaving is None else fitted.leaving,
        }
        if fitted.effects:
            policy["effects_against"] = data.labels.tolist()[fitted.effects.reference]
        if fitted.planned:
            gain = fitted.units.scale * fitted.planned.gains[0]
            policy |= {"estimated_gain": gain, "error_of_gain": fitted.error}
        return {
            "data": {
                "transitions": len(data),
                "agent_rows": len(data.actions),
                "state": data.states.column_names,
                "context": data.states.context_names,
                "actions": data.labels.tolist(),
                "rewards": "per agent" if data.has_agent_rewards else "per step",
            },
            "variation": variation._asdict(),
            "model": {
                "features": fitted.features.width,
                "indices": len(model.indices) if model else 0,
                "has_crowding": bool(model and fitted.effects and model.quadratic.is_curved),
            },
            "policy": policy,
        }


def _shaped(
    rows: np.ndarray, given: Any, batches: list[Populations], labels: np.ndarray | None
) -> Any:
    """One entry for each agent, in the form of `given`."""
    if isinstance(given, Populations):
        return rows
    if (is_flat(given) and hasattr(given, "columns")) or hasattr(batches[0], "agents"):
        from mf_scale.tables.agents import by_agent  # pandas loads only for tables.

        return by_agent(rows, given, batches, labels)
    if is_flat(given):
        return rows
    (batch,) = batches
    if isinstance(given, list | tuple) or np.ptp(batch.sizes):
        return np.split(rows, batch.offsets[1:-1])
    return rows.reshape(len(batch), -1, *rows.shape[1:])
