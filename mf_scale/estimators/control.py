"""Mean-field control: each agent gets its own action."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
import torch

from mf_scale.control.diagnosis import doubts
from mf_scale.control.policy import AgentPolicy
from mf_scale.control.rule import Cap
from mf_scale.control.sample import Sample
from mf_scale.control.stages import ControlStages
from mf_scale.data.agents import AgentTransitions, screen_agents
from mf_scale.data.containers import is_flat
from mf_scale.data.labels import plain_action
from mf_scale.data.outliers import keeps_outliers
from mf_scale.data.populations import Populations
from mf_scale.errors import DataWarning, InputError
from mf_scale.estimators.base import ReportingModel
from mf_scale.estimators.saved_options import options_from_tree, options_to_tree
from mf_scale.evaluation.agents import AgentsPolicy
from mf_scale.model.inputs import as_agents, as_batches
from mf_scale.parallel.job import Job
from mf_scale.runtime.devices import CPU, resolve_device
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.options import checked_gamma, checked_seed
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage import Tree
from mf_scale.storage.files import PathLike


@dataclass(eq=False, repr=False)
class MeanFieldControl(ReportingModel):
    """Learns one rule that gives each agent its own action, for the good of the whole population.

    Args:
        gamma: the discount, in [0, 1).
        costs: a mapping from actions to what each costs. An action that is left out is free.
        budget: the most that an agent may cost on average, at every step.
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
        >>> need = rng.normal(size=(40, 300))  # Treatment helps where this is positive.
        >>> treated = rng.logistic(size=(40, 300)) < rng.normal(size=(40, 1)) * need + need[:, :1]
        >>> log = mf.AgentTransitions(need[..., None], treated, treated * need, need[::-1, :, None])
        >>> mf.MeanFieldControl(gamma=0).fit(log).predict([[[-1.5], [1.5]]], seed=0)
        [array([False,  True])]
    """

    _kind, _record = "MeanFieldControl", AgentPolicy

    gamma: float = 0.95
    costs: Mapping[Any, float] | None = None
    budget: float | None = None
    _: KW_ONLY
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
        gamma = checked_gamma(self.gamma)
        seed = checked_seed(self.seed)
        cap = self._cap(data.labels)
        extremes = [] if keeps_outliers(self.outliers) else screen_agents(data)
        memory = Budget.parse(self.memory, resolve_device(self.device))
        options = options_to_tree(self._options())
        identity = {name: options[name] for name in ("gamma", "costs", "budget", "seed")}
        with Job.open(data.fingerprint, checkpoint, self.progress) as job:
            saved, sample = job.checkpoint("control", identity), Sample.of(data, memory, seed)
            stages = ControlStages(
                data=data,
                sample=sample,
                gamma=gamma,
                cap=cap,
                seed=seed,
                memory=memory,
                job=job,
                checkpoint=saved,
            )
            (features, units), planned = stages.run()
            policy = AgentPolicy(
                features=features,
                units=units,
                planned=planned,
                labels=data.labels,
                schema=data.states.schema,
                names=data.states.names,
            )
            self._keep(policy)
            self.settings_ = options_from_tree(options)
            found = extremes + doubts(planned, features, sample.agents, data.labels)
            self._report(self._sections(data), job, list(map(DataWarning, found)))
        return self

    @explaining_exhaustion()
    def predict_proba(self, populations: Any, context: Any = None) -> Any:
        """Give each agent its chances of the `actions_`.

        Returns:
            An (m, N, A) array for an array, a list for a list, a row for each row of `values` for
            `Populations`, and a DataFrame by agent for a table.
        """
        batches = self._batches(populations, context)
        return _shaped(self._chances(batches), populations, batches, self.actions_)

    @explaining_exhaustion()
    def predict(self, populations: Any, context: Any = None, *, seed: int | None = None) -> Any:
        """Draw actions with those chances, within the budget. Without a `seed`, each call draws afresh.

        Returns:
            A label for each agent, in the form in which the agents were given.
        """
        batches = self._batches(populations, context)
        drawn = self.fitted_.drawn(self._chances(batches), batches, seed)
        return _shaped(drawn, populations, batches, None)

    def __policy__(self) -> AgentsPolicy:
        """How `mf.evaluate` sees this model."""
        self._require_fitted()
        return AgentsPolicy(self, self.fitted_, self._summary["warnings"], self.settings_["seed"])

    def _keep(self, fitted: AgentPolicy) -> None:
        self.fitted_, self.actions_ = fitted, fitted.labels

    def _batches(self, populations: Any, context: Any) -> list[Populations]:
        self._require_fitted()
        populations = as_agents(populations, self.fitted_)
        return as_batches(populations, self.fitted_, context, self.memory)

    def _chances(self, batches: list[Populations]) -> np.ndarray:
        return np.concatenate([self.fitted_.chances(each, self.device) for each in batches])

    def _cap(self, labels: np.ndarray) -> Cap | None:
        if self.costs is None and self.budget is None:
            return None
        if not isinstance(self.costs, Mapping) or self.budget is None:
            raise InputError(
                "give costs and budget together, as in costs={'curtail': 1}, budget=0.2."
            )
        given = {plain_action(label): cost for label, cost in self.costs.items()}
        if unknown := [label for label in given if label not in labels.tolist()]:
            raise InputError(
                f"costs names {unknown[0]!r}; give only the logged actions, {labels.tolist()}."
            )
        costs = [given.get(label, 0) for label in labels.tolist()]
        if not all(
            isinstance(each, Real) and math.isfinite(each) for each in [*costs, self.budget]
        ):
            raise InputError(
                f"costs are {given} and budget is {self.budget!r}; give finite numbers."
            )
        if self.budget < min(costs):
            raise InputError(
                f"budget is {self.budget}, but the cheapest action costs {min(costs)}; raise it."
            )
        if self.budget >= max(costs):
            return None
        return Cap(torch.tensor(costs, dtype=torch.float64, device=CPU), float(self.budget))

    def _sections(self, data: AgentTransitions) -> Tree:
        fitted: AgentPolicy = self.fitted_
        model = fitted.planner.model
        gain = fitted.own_share * fitted.units.scale * fitted.planned.gains[0]
        return {
            "data": {
                "transitions": len(data),
                "agent_rows": len(data.actions),
                "state": data.states.column_names,
                "context": data.states.context_names,
                "actions": data.labels.tolist(),
                "rewards": "per agent" if data.has_agent_rewards else "per step",
            },
            "variation": fitted.planned.variation._asdict(),
            "model": {
                "features": fitted.features.width,
                "indices": len(model.indices),
                "has_crowding": data.has_agent_rewards and bool(model.quadratic.matrix.any()),
            },
            "policy": {
                "estimated_gain": gain,
                "error_of_gain": fitted.error,
                "own_share": fitted.own_share,
            },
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
