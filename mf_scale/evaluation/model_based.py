"""A policy's value in fitted dynamics, and each transition's influence on it."""

import math
from functools import cached_property
from itertools import accumulate, cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.dynamics.anchors import AnchorProblem
from mf_scale.dynamics.learning import Learned
from mf_scale.dynamics.observed import SAMPLE
from mf_scale.dynamics.planning import leaving
from mf_scale.dynamics.reading import fit_dynamics
from mf_scale.embedding.repeats import distinct_rows
from mf_scale.embedding.timeline import Timeline
from mf_scale.embedding.views.latent import LatentView
from mf_scale.evaluation.closed_loop import Remembering, SimulatedController
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.policies import Choices, Table
from mf_scale.evaluation.probes import Probes, Sight, nearest
from mf_scale.evaluation.refutation import Refutation
from mf_scale.evaluation.results import NOISE, Terms
from mf_scale.evaluation.returns import return_weights
from mf_scale.evaluation.walks import MOST_STEPS, WALKS, Walks
from mf_scale.ridge.algebra import cubature, identity
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU

MOST_GAMMA = 0.998  # Past this, the backups would take too long.
ANCHORS = "anchors"  # The allowance for their being too few.
_LEFT_OUT = 1e-4
_ROWS_AT_ONCE, _ROWS_PER_NEIGHBOUR = 4096, 128
_MOST_OUTSIDE = 0.4
_MOST_COMPARED, _MOST_TESTED = 512, 2**14
_NEAREST_VISITS = 8


class _Stage(NamedTuple):
    """One step of a run at the anchors. Without a horizon, a single stage stands for all steps.

    Attributes:
        chances, q: (M, A).
        values, ahead: (M, 1) those of this stage, and of the one that follows it.
    """

    chances: Tensor
    q: Tensor
    values: Tensor
    ahead: Tensor


class _Run(NamedTuple):
    """One policy, followed in the model. Values are in the dynamics' units.

    Attributes:
        parts: (n,) they add up to the value.
        visits, later: (M, stages) the discounted time at each anchor, with and without the first step.
    """

    stages: list[_Stage]
    parts: np.ndarray
    visits: Tensor
    later: Tensor

    @property
    def values(self) -> Tensor:
        return torch.cat([stage.values for stage in self.stages], dim=1)


class _Followed(NamedTuple):
    """A policy at the anchors, what it gains `between` them, and its walks if it had to be run."""

    run: _Run
    between: float
    walks: Walks | None

    @property
    def value(self) -> float:
        return self.run.parts.sum() + self.between


class ModelEvaluation:
    """The value is found at the anchors, where a policy acts as it does at nearby logged states."""

    @classmethod
    def of(cls, data: EvaluationData, view: LatentView) -> "ModelEvaluation":
        """In the best model, with its rivals."""
        steps, view = data.steps, view.to(CPU)
        rows = distinct_rows(data.originals, len(steps), data.seed)
        before, after = (
            view.read(data.summaries, each, data.budget) for each in (steps.state, steps.reached())
        )
        sizes, timeline = data.summaries.sizes, Timeline.of(data.summaries, steps, rows)
        found = fit_dynamics(data.problem, view, before, after, sizes, rows, timeline, data.seed)
        best, *rivals = (cls(data, each, rows, [before, after]) for each in found)
        best._rivals = rivals
        return best

    def __init__(
        self, data: EvaluationData, learned: Learned, rows: np.ndarray, seen: list[Tensor]
    ) -> None:
        """`learned` has the distinct `rows`, and `seen` all rows' coordinates before and after."""
        steps, self._data, self._rows, self._seen = data.steps, data, rows, seen
        model, self._log, self._scores, _ = self.learned = learned
        places = np.zeros(len(steps), np.int64)
        places[data.originals[self._rows]] = np.arange(len(self._rows))
        self._places = places[data.originals]
        self._points = [each[self._places] for each in (self._log.before, self._log.after)]
        self._dynamics, self.has_runs = model.dynamics, model.has_runs
        self._rivals, self._runs = list[ModelEvaluation](), dict[Choices, _Followed]()
        self.problem = AnchorProblem.of(self._log, self._dynamics, data.gamma, model.has_narrow_log)
        anchors, self._sample = self.problem.anchors, self._log.take(SAMPLE)
        pairs = self._log.design.at_each(anchors)
        self._design = self._dynamics.features(*pairs)
        self._reached = self._dynamics(*pairs).draws.mean(0)
        metric, layout = self.problem.metric, self._log.layout
        self._cells = [nearest(metric(each), metric(anchors))[:, 0] for each in self._points]
        blocks = self._dynamics.features.numbers
        self._priors = torch.column_stack([fit.priors[blocks] for fit in self._dynamics.posteriors])
        self._probes = probes = Probes(data, self._rows)
        self._probe_points, self._probe_cells = (
            probes.of(self._points),
            probes.of(list(map(torch.from_numpy, self._cells))).numpy(),
        )
        # A policy with memory acts on something like the whole state, and any other on one population.
        noise = torch.block_diag(
            model.noise.covariance, seen[0].new_zeros(layout.context, layout.context)
        )
        whole = [metric(each) for each in self._points]
        self._sights = {
            False: Sight(
                probes,
                seen,
                noise,
                [layout.visible(each) for each in (anchors, self._probe_points)],
            ),
            True: Sight(
                probes,
                whole,
                0 * identity(whole[0]),
                [metric(each) for each in (anchors, self._probe_points)],
            ),
        }

    @property
    def seen(self) -> Tensor:
        """Each transition's coordinates, as its agents show them."""
        return self._seen[0]

    @property
    def states(self) -> Tensor:
        """Each transition's smoothed state."""
        return self._points[0]

    def doubts(self, name: str, policy: Choices) -> list[str]:
        """They hold whichever method gives its value."""
        if not (policy.tables and self.has_runs):
            return []
        layout, labels = self._log.layout, self._data.actions.region_labels
        doubts = self._refutation.doubts(name, self._counts(policy), labels)
        if (layout.lags or layout.hidden) and not self.can_follow(policy):
            doubts.append(
                f"Earlier steps matter in this log, but the estimate for {name} could not allow for them."
            )
        return doubts

    def missed(self, policy: Choices) -> np.ndarray:
        """Each transition's part of what the model's errors say that it misses of the value."""
        data, stages = self._data, self._followed(policy).run.stages
        found = self._refutation.missed(stages[len(stages) // 2].ahead, self._counts(policy))
        return data.units.scale * np.bincount(
            data.timeline.order[: len(found)], found, len(data.steps)
        )

    def _counts(self, policy: Choices) -> Tensor:
        """Its discounted steps in each region of actions."""
        run = self._followed(policy).run
        chances = torch.stack([each.chances for each in run.stages], 2)
        return (run.visits[:, None] * chances).sum((0, 2)) @ self._log.design.regions

    @cached_property
    def _refutation(self) -> Refutation:
        order, follows = (each[:_MOST_TESTED] for each in self._data.timeline[:2])
        in_time = self.learned.take(torch.from_numpy(self._places[order]))
        return Refutation(
            in_time, self.problem, torch.from_numpy(follows), self._data.endless_gamma
        )

    @cached_property
    def _strays(self) -> bool:
        """Whether the model's steps leave the log where the logged ones do not, as with a few levels."""
        rows = self._sample.take(slice(_MOST_COMPARED))
        modelled, logged = (
            leaving(each, self._sample, self._data.seed) @ rows.continues / len(rows)
            for each in (self._dynamics(rows.before, rows.taken).draws.mean(0), rows.after)
        )
        return bool(modelled - logged > _MOST_OUTSIDE / 2)

    def can_follow(self, policy: Choices) -> bool:
        # Weights take out what the operator knew, and the logging policy earned by knowing it.
        if self._strays or (self._log.is_weighted and not policy.tables):
            return False
        regions = self._data.actions.in_region
        if policy.controller or not policy.tables:
            return True
        return self._sights[False].explains(policy.own, regions)

    def _followed(self, policy: Choices) -> _Followed:
        if policy not in self._runs:
            self._runs[policy] = self._follow_whole(policy)
        return self._runs[policy]

    def _follow_whole(self, policy: Choices) -> _Followed:
        if not policy.tables:
            return _Followed(self._follow_log(), 0.0, None)
        if policy.controller:
            return self._in_closed_loop(policy.controller)
        tables = [each.own for each in policy.in_time(self._data.horizon or 1)]
        run = self._follow(tables)
        return _Followed(run, self._between_anchors(tables, run), None)

    def _in_closed_loop(self, policy: Remembering) -> _Followed:
        """A policy without memory that acts alike at the same states has the same value."""
        data, problem = self._data, self.problem
        rng, model = np.random.default_rng([data.seed, 16]), self.learned.model
        starts = self._points[0][np.resize(rng.permutation(data.starts), WALKS)]
        choose = SimulatedController(policy, model, problem, self._seen[0], data.horizon, rng)
        walks = Walks.of(self._dynamics, starts, choose, data.horizon or MOST_STEPS, data, rng)
        stages = walks if data.horizon else [each.flatten(0, 1)[None] for each in walks]
        chances, every = [], identity(problem.rewards)
        for states, actions, *_ in zip(*stages, strict=True):
            near = nearest(problem.metric(problem.anchors), problem.metric(states), _NEAREST_VISITS)
            chances.append(every[actions[near]].mean(1))
        run, between = self._run(chances, np.zeros(len(data.steps))), 0.0
        for stage, states, actions, weights, _ in zip(run.stages, *stages, strict=True):
            advantages = problem.interpolation(stage.q - stage.values, states)
            between += float(weights @ advantages.gather(1, actions[:, None]))
        return _Followed(run, between, walks)

    def solve(self, policy: Choices) -> Terms:
        data, scale = self._data, self._data.units.scale
        run, between, walks = followed = self._followed(policy)
        in_time = policy.in_time(data.horizon or 1)
        folds = zip(*(each.tables for each in in_time), strict=True)
        runs = [run, *(self._follow(list(each)) for each in folds if len(policy.tables) > 1)]
        influences = self._influences(weights := self._weights(runs))
        parts = run.parts + between * data.start_weights
        # Fitting has shrunk the residuals.
        used = max(fit.freedom for fit in self._dynamics.posteriors) / len(self._log)
        parts[self._rows] += (influences[0] - influences[0].mean()) / (1 - used)
        if len(runs) > 1:
            # A refit gains from the luck of its own rows, and the model gains as much from all rows.
            held_out = np.take_along_axis(influences[1:], data.fold[None, self._rows], axis=0)[0]
            parts[self._rows] += held_out - influences[1:].mean(0)

        left_out = (run.visits * self.problem.interpolation.left_out_errors(run.values)).sum(1)
        rivals = [each._followed(policy).value - followed.value for each in self._rivals]
        allowances = {
            # For the logging policy, this would count the luck of its actions a second time.
            ANCHORS: scale * bool(policy.tables) * left_out.numpy(),
            "dynamics": scale * (weights[0] / self._priors.sqrt()).numpy().ravel(),
            "rivals": scale * np.array(rivals),
            f"{NOISE} in the dynamics": scale * np.array([self._curvature(run)]),
        }
        outside = self._outside(walks or self._walks_of(run))
        cells = self._cells[1]
        visits = run.visits.sum(1).numpy()[cells] / np.bincount(cells)[cells]
        return Terms(scale * parts, allowances, visits, outside * (outside > _MOST_OUTSIDE))

    def _follow(self, tables: list[Table]) -> _Run:
        chances = {each: self._chances(each, 0) for each in dict.fromkeys(tables)}
        return self._run([chances[each] for each in tables], np.zeros(len(self._data.steps)))

    def _between_anchors(self, tables: list[Table], run: _Run) -> float:
        """What the policy gains from its own choices there, over those that the anchors suggest."""
        probes, gains = self._probes, []
        for table, stage in zip(tables, run.stages, strict=True):
            both = self.problem.interpolation(
                torch.cat([stage.values, stage.q], 1), self._probe_points
            )
            gains.append((self._chances(table, 1) * both[:, 1:]).sum(1) - both[:, 0])
        first, later = np.split(torch.column_stack(gains).numpy(), [probes.starts])
        cells = self._probe_cells[probes.starts :]
        weights = run.later.numpy()[cells] / np.bincount(cells)[cells, None]
        return first[:, 0].mean() + (later * weights).sum()

    def _walks_of(self, run: _Run) -> Walks:
        """Without the anchors, which would hold a run inside the log."""
        data, problem = self._data, self.problem
        sources, rng = (run.visits - run.later)[:, 0].relu(), np.random.default_rng([data.seed, 15])
        stages = cycle(run.stages)

        def drawn(chances: Tensor) -> Tensor:
            below = chances.cumsum(1)
            return (below < below[:, -1:] * torch.from_numpy(rng.random((WALKS, 1)))).sum(1)

        def choose(states: Tensor) -> Tensor:
            return drawn(next(stages).chances[problem.nearest(states)])

        starts = problem.anchors[drawn(sources.expand(WALKS, -1))]
        most = min(data.horizon or MOST_STEPS, MOST_STEPS)
        walks = Walks.of(self._dynamics, starts, choose, most, data, rng)
        return walks._replace(weights=walks.weights * sources.sum())

    def _outside(self, walks: Walks) -> float:
        """The share of the steps that end outside the log."""
        leaves = leaving(walks.reached.flatten(0, 1), self._sample, self._data.seed)
        return min(float(walks.weights.flatten() @ leaves) * (1 - self._data.endless_gamma), 1.0)

    def _curvature(self, run: _Run) -> float:
        """What sampling noise does to the value at second order, which is not corrected."""
        anchors, interpolation = self.problem.anchors, self.problem.interpolation
        errors = pad(cubature(self._log.noise), (0, anchors.shape[1] - len(self._log.noise)))
        blurred = [interpolation(run.values, anchors + each) for each in errors]
        changes = torch.stack(blurred).mean(0) - interpolation(run.values, anchors)
        return float((run.later * changes).sum())

    def _follow_log(self) -> _Run:
        """The logging policy is estimated from the actions near each anchor, which adds their luck."""
        sample, count = self._sample, max(len(self._sample) // _ROWS_PER_NEIGHBOUR, 4)
        metric = self.problem.metric
        near = nearest(metric(self.problem.anchors), metric(sample.before), count)
        taken = identity(self.problem.rewards)[sample.action[near]]
        chances = taken.mean(1)
        run = self._run([chances] * (self._data.horizon or 1), return_weights(self._data))
        weighted = (torch.stack([each.q for each in run.stages], 2) * run.visits[:, None]).sum(2)
        luck = ((taken - chances[:, None]) * weighted[:, None]).sum(2) / count
        np.add.at(run.parts, self._rows[near], luck.numpy())
        return run

    def _stages(self, chances: list[Tensor]) -> list[_Stage]:
        problem, stages = self.problem, list[_Stage]()
        if not self._data.horizon:
            steps = math.ceil(math.log(_LEFT_OUT) / math.log(problem.gamma))
            q = problem.policy_q(chances[0], problem.rewards[:, :, None], steps)[:, :, 0]
            values = (chances[0] * q).sum(1, keepdim=True)
            return [_Stage(chances[0], q, values, values)]
        for each in reversed(chances):
            ahead = stages[0].values if stages else torch.zeros_like(each[:, :1])
            q = problem.rewards + problem.later(ahead)[:, :, 0]
            stages.insert(0, _Stage(each, q, (each * q).sum(1, keepdim=True), ahead))
        return stages

    def _visits(self, stages: list[_Stage], sources: Tensor) -> Tensor:
        moves = (self.problem.moves(each.ahead, each.chances) for each in stages)
        if self._data.horizon:
            return torch.column_stack([*accumulate(moves, torch.matmul, initial=sources)][:-1])
        return torch.linalg.solve((identity(sources) - next(moves)).T, sources)[:, None]

    def _run(self, chances: list[Tensor], counted: np.ndarray) -> _Run:
        """`counted` are the weights of the logged rewards. Values make up for the rest."""
        data, problem, stages = self._data, self.problem, self._stages(chances)
        values = stages[0].values
        parts, sources = counted * data.rewards / data.units.scale, np.zeros(len(values))
        ends = data.start_weights - counted, counted * data.discounts
        for weights, points, cells in zip(ends, self._points, self._cells, strict=True):
            if len(rows := np.flatnonzero(weights)):
                found = problem.interpolation(values, points[rows])[:, 0].numpy()
                parts[rows] += weights[rows] * found
                sources += np.bincount(cells, weights, len(values))
        visits = self._visits(stages, torch.from_numpy(sources))
        later = visits.clone()
        later[:, 0] -= torch.from_numpy(sources)
        return _Run(stages, parts, visits, later)

    def _weights(self, runs: list[_Run]) -> Tensor:
        """(runs, features, targets) they turn a row's features into the influence of its residuals."""
        stages = [stage for run in runs for stage in run.stages]
        visits = torch.cat([run.visits for run in runs], dim=1)
        pairs = (visits[:, None] * torch.stack([each.chances for each in stages], 2)).flatten(0, 1)
        aheads = torch.cat([each.ahead for each in stages], dim=1)
        slopes = self.problem.slopes(aheads, self._reached, self._log.layout.moving)
        sums = ((pairs * slope).unflatten(1, (len(runs), -1)).sum(2) for slope in slopes)
        weights = [
            torch.cholesky_solve(self._design.T @ each, fit.lower).T
            for each, fit in zip(sums, self._dynamics.posteriors, strict=False)
        ]
        return torch.stack(weights, dim=2)

    def _influences(self, weights: Tensor) -> np.ndarray:
        """(runs, distinct rows) how far each row's residuals have moved each value."""
        blocks = []
        for span in spans(len(self._log), _ROWS_AT_ONCE):
            rows = self._log.take(span)
            design = self._dynamics.features(rows.before, rows.taken)
            blocks.append((design @ weights * self._scores[span]).sum(2))
        return torch.cat(blocks, dim=1).numpy()

    def _chances(self, table: Table, place: int) -> Tensor:
        """At the anchors, or at the probes. An action that the log lacks counts as a random one."""
        chances = torch.from_numpy(
            table[self._sights[table.has_memory].seen[place]].mean(1, np.float64)
        )
        return chances + (1 - chances.sum(1, keepdim=True)) / chances.shape[1]
