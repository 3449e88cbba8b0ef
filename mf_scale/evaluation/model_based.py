"""A policy's value in fitted dynamics, and each transition's influence on it."""

import math
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.dynamics.algebra import cubature, identity
from mf_scale.dynamics.anchors import AnchorProblem
from mf_scale.dynamics.observed import SAMPLE
from mf_scale.dynamics.planning import leaving
from mf_scale.embedding.repeats import distinct_rows
from mf_scale.embedding.timeline import Timeline
from mf_scale.embedding.views.latent import LatentView
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.policies import Choices, Table
from mf_scale.evaluation.probes import Probes, Sight, nearest
from mf_scale.evaluation.results import NOISE, Terms
from mf_scale.evaluation.returns import return_weights
from mf_scale.fqi.fitted_backup import fit_dynamics
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU

MOST_GAMMA = 0.998  # Past this, the backups would take too long.
ANCHORS = "anchors"  # The allowance for their being too few.
_LEFT_OUT = 1e-4
_ROWS_AT_ONCE, _ROWS_PER_NEIGHBOUR = 4096, 128
# The correction for sampling noise is of first order, and has been off by about this share of itself.
_ERROR_OF_CORRECTION = 0.4
_ERROR_OUTSIDE = 0.5  # Of a step outside the log, in deviations of the reward.
_MOST_OUTSIDE = 0.4
_MOST_COMPARED = 512
_WALKS, _MOST_STEPS, _FADED = 128, 48, 0.1
_FAR = 100  # A walk stops there, so that it cannot overflow.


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
        weights: (features, targets) they turn a row's features into the influence of its residuals.
    """

    stages: list[_Stage]
    parts: np.ndarray
    visits: Tensor
    later: Tensor
    weights: Tensor

    @property
    def values(self) -> Tensor:
        return torch.cat([stage.values for stage in self.stages], dim=1)


class ModelEvaluation:
    """The value is found at the anchors, where a policy acts as it does at nearby logged states."""

    def __init__(self, data: EvaluationData, view: LatentView) -> None:
        steps, view, self._data = data.steps, view.to(CPU), data
        self._rows = distinct_rows(data.originals, len(steps), data.seed)
        seen = [
            view.read(data.summaries, each, data.budget) for each in (steps.state, steps.reached())
        ]
        sizes, timeline = data.summaries.sizes, Timeline.of(data.summaries, steps, self._rows)
        model, self._log, self._scores, _ = fit_dynamics(
            data.problem, view, seen[0], seen[1], sizes, self._rows, timeline, data.seed
        )
        places = np.zeros(len(steps), np.int64)
        places[data.originals[self._rows]] = np.arange(len(self._rows))
        self._points = [
            each[places[data.originals]] for each in (self._log.before, self._log.after)
        ]
        self._dynamics = model.dynamics
        self._problem = AnchorProblem.of(
            self._log, self._dynamics, data.gamma, model.has_narrow_log
        )
        anchors, self._sample = self._problem.anchors, self._log.take(SAMPLE)
        pairs = self._log.design.at_each(anchors)
        self._design = self._dynamics.features(*pairs)
        self._reached = self._dynamics(*pairs).draws.mean(0)
        metric, layout = self._problem.metric, self._log.layout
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

    def needs_history(self, policy: Choices) -> bool:
        """Whether a method that takes one population for the state would misjudge the policy."""
        layout = self._log.layout
        return bool(policy.tables and (layout.lags or (layout.hidden and policy.own.has_memory)))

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
        if self._strays:
            return False
        regions = self._data.actions.in_region
        return not policy.tables or self._sights[policy.own.has_memory].explains(
            policy.own, regions
        )

    def solve(self, policy: Choices) -> Terms:
        data, scale = self._data, self._data.units.scale
        in_time = policy.in_time(data.horizon or 1)
        if policy.tables:
            folds = (
                zip(*(each.tables for each in in_time), strict=True)
                if len(policy.tables) > 1
                else ()
            )
            runs = [self._follow(list(each)) for each in ([each.own for each in in_time], *folds)]
        else:
            runs = [self._follow_log()]
        run, influences = runs[0], self._influences(runs)
        between = (
            self._between_anchors([each.own for each in in_time], run) if policy.tables else 0.0
        )
        parts = run.parts + between * data.start_weights
        # Fitting has shrunk the residuals.
        used = max(fit.freedom for fit in self._dynamics.posteriors) / len(self._log)
        parts[self._rows] += (influences[0] - influences[0].mean()) / (1 - used)
        if len(runs) > 1:
            # A refit gains from the luck of its own rows, and the model gains as much from all rows.
            held_out = np.take_along_axis(influences[1:], data.fold[None, self._rows], axis=0)[0]
            parts[self._rows] += held_out - influences[1:].mean(0)

        # Without the correction for noise, the influences would add up to the prior's pull.
        means = torch.column_stack([fit.mean for fit in self._dynamics.posteriors])
        correction = float((run.weights * means / self._priors).sum()) - influences[0].sum()
        unlearned = run.weights / self._priors.sqrt()
        outside = self._outside(run)
        guessed = _ERROR_OUTSIDE * outside / (1 - data.endless_gamma)
        left_out = (run.visits * self._problem.interpolation.left_out_errors(run.values)).sum(1)
        noise = [_ERROR_OF_CORRECTION * correction, self._curvature(run)]
        allowances = {
            # For the logging policy, this would count the luck of its actions a second time.
            ANCHORS: scale * bool(policy.tables) * np.append(left_out.numpy(), between / 2),
            "dynamics": scale * np.append(unlearned.numpy(), guessed),
            f"{NOISE} in the dynamics": scale * np.array(noise),
        }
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
            both = self._problem.interpolation(
                torch.cat([stage.values, stage.q], 1), self._probe_points
            )
            gains.append((self._chances(table, 1) * both[:, 1:]).sum(1) - both[:, 0])
        first, later = np.split(torch.column_stack(gains).numpy(), [probes.starts])
        cells = self._probe_cells[probes.starts :]
        weights = run.later.numpy()[cells] / np.bincount(cells)[cells, None]
        return first[:, 0].mean() + (later * weights).sum()

    def _outside(self, run: _Run) -> float:
        """The share of the steps that end outside the log. The anchors would hold a run inside."""
        data, metric, anchors = self._data, self._problem.metric, self._problem.anchors
        sources, rng = (run.visits - run.later)[:, 0].relu(), np.random.default_rng([data.seed, 15])

        def drawn(chances: Tensor) -> Tensor:
            below = chances.cumsum(1)
            return (below < below[:, -1:] * torch.from_numpy(rng.random((_WALKS, 1)))).sum(1)

        states, points = anchors[drawn(sources.expand(_WALKS, -1))], metric(anchors)
        alive, weights, reached = sources.sum().expand(_WALKS), [], []
        for step in range(min(data.horizon or _MOST_STEPS, _MOST_STEPS)):
            chances = run.stages[step if data.horizon else 0].chances
            action = drawn(chances[nearest(metric(states), points)[:, 0]])
            draws, _, continues = self._dynamics(states, self._log.design.effects[action])
            weights.append(alive := alive * continues)
            reached.append(draws.mean(0))
            states = draws[rng.integers(len(draws), size=_WALKS), np.arange(_WALKS)]
            states, alive = states.clamp(-_FAR, _FAR), data.gamma * alive
            if alive.mean() < _FADED:
                break
        leaves = leaving(torch.cat(reached), self._sample, data.seed).view(-1, _WALKS)
        share = (torch.stack(weights) * leaves).sum(0) * (1 - data.endless_gamma)
        # The last step stands for those that were not walked.
        rest = alive * leaves[-1] * (len(leaves) != data.horizon)
        return min(float((share + rest).mean()), 1.0)

    def _curvature(self, run: _Run) -> float:
        """What sampling noise does to the value at second order, which is not corrected."""
        anchors, interpolation = self._problem.anchors, self._problem.interpolation
        errors = pad(cubature(self._log.noise), (0, anchors.shape[1] - len(self._log.noise)))
        blurred = [interpolation(run.values, anchors + each) for each in errors]
        changes = torch.stack(blurred).mean(0) - interpolation(run.values, anchors)
        return float((run.later * changes).sum())

    def _follow_log(self) -> _Run:
        """The logging policy is estimated from the actions near each anchor, which adds their luck."""
        sample, count = self._sample, max(len(self._sample) // _ROWS_PER_NEIGHBOUR, 4)
        metric = self._problem.metric
        near = nearest(metric(self._problem.anchors), metric(sample.before), count)
        taken = identity(self._problem.rewards)[sample.action[near]]
        chances = taken.mean(1)
        run = self._run([chances] * (self._data.horizon or 1), return_weights(self._data))
        weighted = (torch.stack([each.q for each in run.stages], 2) * run.visits[:, None]).sum(2)
        luck = ((taken - chances[:, None]) * weighted[:, None]).sum(2) / count
        np.add.at(run.parts, self._rows[near], luck.numpy())
        return run

    def _stages(self, chances: list[Tensor]) -> list[_Stage]:
        problem, stages = self._problem, list[_Stage]()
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
        moves = (self._problem.moves(each.ahead, each.chances) for each in stages)
        if self._data.horizon:
            return torch.column_stack([*accumulate(moves, torch.matmul, initial=sources)][:-1])
        return torch.linalg.solve((identity(sources) - next(moves)).T, sources)[:, None]

    def _run(self, chances: list[Tensor], counted: np.ndarray) -> _Run:
        """`counted` are the weights of the logged rewards. Values make up for the rest."""
        data, problem, stages = self._data, self._problem, self._stages(chances)
        values = stages[0].values
        parts, sources = counted * data.rewards / data.units.scale, np.zeros(len(values))
        ends = data.start_weights - counted, counted * data.discounts
        for weights, points, cells in zip(ends, self._points, self._cells, strict=True):
            if len(rows := np.flatnonzero(weights)):
                found = problem.interpolation(values, points[rows])[:, 0].numpy()
                parts[rows] += weights[rows] * found
                sources += np.bincount(cells, weights, len(values))
        visits = self._visits(stages, torch.from_numpy(sources))
        pairs = (visits[:, None] * torch.stack(chances, 2)).flatten(0, 1)
        slopes = problem.slopes(
            torch.cat([each.ahead for each in stages], 1), self._reached, self._log.layout.moving
        )
        weights = [
            torch.cholesky_solve(self._design.T @ (pairs * slope).sum(1, keepdim=True), fit.lower)
            for slope, fit in zip(slopes, self._dynamics.posteriors, strict=False)
        ]
        later = visits.clone()
        later[:, 0] -= torch.from_numpy(sources)
        return _Run(stages, parts, visits, later, torch.cat(weights, dim=1))

    def _influences(self, runs: list[_Run]) -> np.ndarray:
        """(runs, distinct rows) how far each row's residuals have moved each value."""
        weights, blocks = torch.stack([run.weights for run in runs]), []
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
