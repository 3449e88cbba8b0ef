"""A log, made ready for evaluating policies on it."""

from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from mf_scale.config import Config
from mf_scale.coverage.behaviour import FOLDS, assign_folds
from mf_scale.data.actions import ActionSet
from mf_scale.data.batch import Batch
from mf_scale.data.labels import MAX_ACTIONS
from mf_scale.data.levers import Levers
from mf_scale.data.steps import Steps
from mf_scale.data.store import Store
from mf_scale.dynamics.learning.reading import Units, reward_units
from mf_scale.embedding.embedded import Source, unpack
from mf_scale.embedding.repeats import independent_runs, original_steps
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.summarise import summarise
from mf_scale.embedding.timeline import Timeline
from mf_scale.errors import InputError
from mf_scale.evaluation.starts import is_jumbled
from mf_scale.fqi.problem import Problem
from mf_scale.model.encoding import Encoding
from mf_scale.parallel.job import Job
from mf_scale.policy.clocks import deadline_doubts
from mf_scale.ridge.footprint import Size
from mf_scale.ridge.plan import plan_solver
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.sampling import distinct

_LEAST_TRANSITIONS, _ENOUGH_STARTS = 4 * FOLDS, 5


@dataclass(frozen=True, eq=False)
class EvaluationData:
    """`summaries` use the first model's maps, so that the agents are read only once.

    Attributes:
        source, matched: the populations as given, and with their columns matched to that model's.
        logged, steps: the transitions as given, and with any levers at their nearest levels.
        actions, action: the actions that occur, and each transition's place among them.
        allowed: each population's flags for those actions, if the log has masks.
    """

    source: Source
    matched: Source
    logged: Steps
    steps: Steps
    config: Config
    summaries: Summaries
    actions: ActionSet
    action: np.ndarray
    allowed: np.ndarray | None

    @classmethod
    def of(
        cls, data: object, config: Config, encoding: Encoding | None, like: Levers | None = None
    ) -> "EvaluationData":
        """`like` are a model's levers, which say which of the log's are dials."""
        source, steps = unpack(data)
        if len(steps) < _LEAST_TRANSITIONS:
            raise InputError(
                f"data has {len(steps)} transitions; an evaluation needs {_LEAST_TRANSITIONS} or more."
            )
        if not config.keeps_outliers:
            cast(Batch, data).screen()
        matched = encoding.matched(source) if encoding else source
        summaries = _summarised(matched, steps, config, encoding)
        given, allowed, levers = steps, summaries.allowed, None
        # Numbers that seldom repeat are a dial, unless a model takes them for labels.
        seldom_repeat = steps.labels.dtype.kind == "f" and 2 * len(steps.labels) > len(steps)
        is_dial = seldom_repeat and not encoding
        if like or is_dial or steps.labels.dtype.names or len(steps.labels) > MAX_ACTIONS:
            levers = like.refitted(steps) if like else Levers.fit(steps, None)
            steps, allowed = levers.snapped(steps, allowed)
        logged, action = steps.logged_actions()
        return cls(
            source=source,
            matched=matched,
            logged=given,
            steps=steps,
            config=config,
            summaries=summaries,
            actions=ActionSet(steps.labels[logged], levers),
            action=action,
            allowed=None if allowed is None else allowed[:, logged],
        )

    @property
    def labels(self) -> np.ndarray:
        return self.actions.labels

    @property
    def gamma(self) -> float:
        return (self.config.iteration.horizon or self.config.iteration).gamma

    @property
    def horizon(self) -> int | None:
        return getattr(self.config.iteration.horizon, "steps", None)

    @property
    def stages(self) -> int:
        """Without a horizon, one stage follows itself."""
        return self.horizon or 1

    @property
    def endless_gamma(self) -> float:
        """The steps that count have a total weight of 1 / (1 - this)."""
        return self.config.iteration.gamma

    @property
    def seed(self) -> int:
        return self.config.seed

    @property
    def budget(self) -> Budget:
        return self.config.budget

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the populations before and after each step."""
        return self.steps.state, self.steps.next_state

    @cached_property
    def originals(self) -> np.ndarray:
        """The first transition that each is a copy of, or else its own number."""
        return original_steps(self.summaries, self.steps)

    @cached_property
    def run(self) -> np.ndarray:
        """Each transition's episode, or stretch of one. Runs are resampled whole."""
        return independent_runs(self.steps, self.originals)

    @cached_property
    def fold(self) -> np.ndarray:
        """The part of the log that each transition is held out with."""
        return assign_folds(self.run, self.seed)

    @cached_property
    def starts(self) -> np.ndarray:
        """The transitions over whose states a value is averaged."""
        return self.steps.first_rows(None if self.steps.episode is None else self.timeline.order)

    @cached_property
    def doubts_of_order(self) -> list[str]:
        copies = len(self.steps) - len(distinct(self.originals))
        doubt = (
            "The rows of the log's episodes are not in time order, so it is not known where each "
            "began; sort the rows by time."
        )
        return [doubt] if is_jumbled(self.steps, self.summaries, self.timeline, copies) else []

    @cached_property
    def doubts(self) -> list[str]:
        """Those that hold for any policy."""
        doubts = list(self.doubts_of_order)
        if len(self.starts) < _ENOUGH_STARTS:
            doubts.append(
                f"The value is over the first states of only {len(self.starts)} episodes, and may not "
                "hold for others."
            )
        horizon = self.config.iteration.horizon
        return doubts + deadline_doubts(self.summaries, self.steps, horizon, self.seed)

    @cached_property
    def problem(self) -> Problem:
        options, levers = self.config.iteration, self.actions.levers
        return Problem.of(self.logged, self.summaries.allowed, options, self.budget.device, levers)

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline.of(self.summaries, self.steps, distinct(self.originals))

    @cached_property
    def units(self) -> Units:
        return reward_units(self.problem)

    @cached_property
    def rewards(self) -> np.ndarray:
        """Less the units' origin, so that a large offset costs no precision."""
        return self.steps.reward - self.units.origin

    @cached_property
    def discounts(self) -> np.ndarray:
        return self.gamma * ~self.steps.terminal

    @cached_property
    def start_weights(self) -> np.ndarray:
        return np.bincount(self.starts, minlength=len(self.steps)) / len(self.starts)

    def summaries_for(self, encoding: Encoding) -> Summaries:
        """The populations as one model sees them."""
        source = self.summaries if encoding.made(self.summaries) else encoding.matched(self.source)
        return _summarised(source, self.steps, self.config, encoding)

    def same_actions(self, labels: np.ndarray) -> np.ndarray:
        """(len(labels), A) flags for which of a model's labels is which logged action."""
        return self.actions.places(labels)[:, None] == np.arange(len(self.labels))

    def allowed_of(self, labels: np.ndarray, numbers: np.ndarray) -> np.ndarray | None:
        """The masks of some populations, for a model's labels. An action never logged is allowed."""
        if self.allowed is None:
            return None
        return ~(~self.allowed[numbers] @ self.same_actions(labels).T)


def _summarised(
    source: Source, steps: Steps, config: Config, encoding: Encoding | None
) -> Summaries:
    if isinstance(source, Store):
        options = config.embedding.like(encoding.maps[0]) if encoding else config.embedding
        options.require_memory(source)
        size = Size(len(steps), 32, len(steps.labels), has_queries=True)
        # An evaluation never solves on the whole log at once, so no log is refused for its size.
        plan = plan_solver(config.solver, Size(rows=1)).holding(options.result_bytes(source), size)
        maps = encoding.maps if encoding else None
        source = summarise(
            source, steps.state, steps.reward, options, Job(config.progress), plan.scratch, maps
        )
    elif encoding and not encoding.made(source):
        raise InputError(
            "data was embedded with another scaling than the model's; give the log itself, or "
            "embed it with mf.embed(data, like=model)."
        )
    if encoding:
        encoding.require_context(source)
    return source
