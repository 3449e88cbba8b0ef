"""A policy's value in fitted dynamics, with what may be wrong with it."""

from dataclasses import replace
from functools import cached_property, partial
from itertools import cycle

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.dynamics.learning.learn import Learned
from mf_scale.dynamics.learning.reading import fit_dynamics
from mf_scale.dynamics.model.observed import SAMPLE
from mf_scale.dynamics.planning.anchors import AnchorProblem
from mf_scale.dynamics.planning.plan import leaving
from mf_scale.embedding.repeats import distinct_rows
from mf_scale.embedding.timeline import Timeline
from mf_scale.embedding.views.latent import LatentView
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.influence import Influence
from mf_scale.evaluation.policies import Choices, Table
from mf_scale.evaluation.probes import Probes, nearest
from mf_scale.evaluation.refutation import Refutation
from mf_scale.evaluation.results import MODEL, NOISE, Terms
from mf_scale.evaluation.returns import return_weights
from mf_scale.evaluation.runs import Run, cells
from mf_scale.evaluation.saving import MOST_ROWS
from mf_scale.evaluation.walks import WALKS, Choose, SimulatedController, Walks, drawn
from mf_scale.ridge.algebra import cubature, identity
from mf_scale.runtime.devices import CPU

MOST_GAMMA = 0.998  # Past this, the backups would take too long.
_ROWS_PER_NEIGHBOUR, _NEAREST_STATES = 128, 8
_MOST_OUTSIDE = 0.4
_WIDENING, _BIAS = 1.6, 0.125  # After an operator. Errors on random problems were so large.
_MOST_COMPARED = 512


class ModelEvaluation:
    """The value is found at the anchors, where a policy acts as it does at nearby logged states.

    Attributes:
        learned: the model, with the distinct `rows`.
        seen, states: all rows' coordinates before and after, as their agents show them and smoothed.
    """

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
        self._data, self.learned, self._rows, self.seen = data, learned, rows, seen
        model, log = learned.model, learned.log
        places = np.zeros(len(data.steps), np.int64)
        places[data.originals[rows]] = np.arange(len(rows))
        self._places = places[data.originals]
        self.states = [each[self._places] for each in (log.before, log.after)]
        self._dynamics, self._sample, self.has_runs = (
            model.dynamics,
            log.take(SAMPLE),
            model.has_runs,
        )
        self.problem = AnchorProblem.of(log, model.dynamics, data.gamma, model.has_narrow_log)
        self._probes = Probes(data, model, self.problem, rows, seen, self.states)
        self._run = partial(Run.of, self.problem, data, self.states)
        self._rivals, self._runs = list[ModelEvaluation](), dict[Choices, Run]()

    def can_follow(self, policy: Choices) -> bool:
        # Weights take out what the operator knew, and the logging policy earned by knowing it.
        if self._strays or (self.learned.log.is_weighted and not policy.tables):
            return False
        if policy.controller or not policy.tables:
            return True
        return self._probes.explain(policy.own, self._data.actions.in_region)

    def solve(self, policy: Choices) -> Terms:
        data, problem, run = self._data, self.problem, self._followed(policy)
        refits = []
        if len(policy.tables) > 1:
            by_fold = zip(*(each.tables for each in policy.in_time(data.stages)), strict=True)
            refits = [self._follow(list(tables)) for tables in by_fold]
        of_rows, of_prior = self._influence.on([run, *refits])
        own, of_refits, parts = of_rows[0], of_rows[1:], run.parts.copy()
        # Fitting has shrunk the residuals.
        used = max(fit.freedom for fit in self._dynamics.posteriors) / len(self._rows)
        parts[self._rows] += (own - own.mean()) / (1 - used)
        if refits:
            # A refit gains from the luck of its own rows, and the model gains as much from all rows.
            held_out = of_refits[data.fold[self._rows], np.arange(len(self._rows))]
            parts[self._rows] += held_out - of_refits.mean(0)

        rivals = [each._followed(policy).parts.sum() - run.parts.sum() for each in self._rivals]
        allowances = {
            "dynamics": of_prior,
            f"{MODEL}'s rivals": np.array(rivals),
            f"{NOISE} in the dynamics": np.array([self._curvature(run)]),
        }
        outside, harms, widening = self._outside(policy), np.zeros(1), 1.0
        if policy.tables:  # For the logging policy, it would count the luck of its actions twice.
            left_out = problem.interpolation.left_out_errors(run.values)
            allowances[f"{MODEL}'s anchors"] = (run.visits * left_out).sum(1).numpy()
            # A step outside the log may earn as any logged one does.
            spread = float(self._sample.rewards.std()) / (1 - data.endless_gamma)
            allowances["outside"] = np.array([outside * spread])
        if policy.tables and self.has_runs:
            test, ahead = self._refutation, run.aheads[:, data.stages // 2, None]
            harms = test.harms(run.q[..., 0], ahead, self._counts(policy))
            if test.may_be_confounded:  # More rows do not lessen that bias.
                allowances[f"{MODEL}'s bias"] = np.array([_BIAS * test.departures(run)])
                widening = _WIDENING
        return Terms(
            parts=data.units.scale * parts,
            allowances={name: data.units.scale * each for name, each in allowances.items()},
            visits=self._visits(run, self.states[1]),
            outside=outside if outside > _MOST_OUTSIDE else 0.0,
            harms=data.units.scale * harms,
            widening=widening,
        )

    def missed(self, policy: Choices) -> np.ndarray:
        """Each transition's part of what the model's errors say that it misses of the value."""
        data, aheads = self._data, self._followed(policy).aheads
        found = self._refutation.missed(aheads[:, data.stages // 2, None], self._counts(policy))
        rows = data.timeline.order[: len(found)]
        return data.units.scale * np.bincount(rows, found, len(data.steps))

    def doubts(self, name: str, policy: Choices) -> list[str]:
        """They hold whichever method gives its value."""
        if not (policy.tables and self.has_runs):
            return []
        layout, labels = self._dynamics.layout, self._data.actions.region_labels
        doubts = self._refutation.doubts(name, self._counts(policy), labels)
        if (layout.lags or layout.hidden) and not self.can_follow(policy):
            doubts.append(
                f"Earlier steps matter in this log, but the estimate for {name} could not allow for them."
            )
        return doubts

    def actor(self, policy: Choices, rng: np.random.Generator) -> Choose:
        """For one batch of simulated runs. A policy without memory acts as at the nearest anchor."""
        if own := policy.controller:
            model, horizon = self.learned.model, self._data.horizon
            return SimulatedController(own, model, self.problem, self.seen[0], horizon, rng)
        stages = cycle(self._followed(policy).chances.unbind(2))
        return lambda states: drawn(next(stages)[self.problem.nearest(states)], rng)

    def time_at(self, rows: np.ndarray, chances: np.ndarray) -> np.ndarray:
        """The shares of its time at those rows' states, for a policy with these chances there."""
        states = self.states[0][rows]
        near = self._near_anchors(states)
        at_anchors = torch.from_numpy(chances).to(states)[near].mean(1)
        visits = self._run([at_anchors] * self._data.stages).visits.sum(1).relu().numpy()
        # Every anchor hands its visits on, even one that is no state's nearest.
        shares = np.bincount(near.ravel(), visits.repeat(near.shape[1]), len(rows))
        return shares / (shares.sum() or 1)

    def _near_anchors(self, states: Tensor) -> np.ndarray:
        """(M, a few) the nearest of some states."""
        metric, count = self.problem.metric, min(_NEAREST_STATES, len(states))
        return nearest(metric(self.problem.anchors), metric(states), count)

    def _visits(self, run: Run, states: Tensor) -> np.ndarray:
        """Each anchor's, split among the states that have it as their nearest."""
        anchors = cells(self.problem, states)
        return run.visits.sum(1).numpy()[anchors] / np.bincount(anchors)[anchors]

    def _followed(self, policy: Choices) -> Run:
        if policy not in self._runs:
            if not policy.tables:
                self._runs[policy] = self._follow_log()
            elif policy.controller:
                self._runs[policy] = self._follow_controller(policy)
            else:
                in_time = policy.in_time(self._data.stages)
                self._runs[policy] = self._follow([each.own for each in in_time])
        return self._runs[policy]

    def _follow(self, tables: list[Table]) -> Run:
        chances = {each: self._probes.at_anchors(each) for each in dict.fromkeys(tables)}
        return self._run([chances[each] for each in tables])

    def _follow_controller(self, policy: Choices) -> Run:
        """A policy without memory that acts alike at the same states has the same value."""
        data, problem = self._data, self.problem
        rng = np.random.default_rng([data.seed, 16])
        starts = self.states[0][np.resize(rng.permutation(data.starts), WALKS)]
        walks = Walks.of(self._dynamics, starts, self.actor(policy, rng), data, rng)
        by_stage = (each.flatten(0, 1).chunk(data.stages) for each in walks)
        stages, every, gain = [*map(Walks, *by_stage)], identity(problem.rewards), 0.0
        near = (each.actions[self._near_anchors(each.states)] for each in stages)
        run = self._run([every[actions].mean(1) for actions in near])
        for stage, each in enumerate(stages):
            at_anchors = run.q[..., stage] - run.values[:, stage, None]
            advantages = problem.interpolation(at_anchors, each.states)
            gain += float(each.weights @ advantages.gather(1, each.actions[:, None]))
        return run._replace(parts=run.parts + gain * data.start_weights, walks=walks)

    def _follow_log(self) -> Run:
        """The logging policy is estimated from the actions near each anchor, which adds their luck."""
        sample, metric = self._sample, self.problem.metric
        count = max(len(sample) // _ROWS_PER_NEIGHBOUR, 4)
        near = nearest(metric(self.problem.anchors), metric(sample.before), count)
        taken = identity(self.problem.rewards)[sample.action[near]]
        chances = taken.mean(1)
        run = self._run([chances] * self._data.stages, return_weights(self._data))
        weighted = (run.q * run.visits[:, None]).sum(2)
        luck = ((taken - chances[:, None]) * weighted[:, None]).sum(2) / count
        np.add.at(run.parts, self._rows[near], luck.numpy())
        return run

    def _counts(self, policy: Choices) -> Tensor:
        """Its discounted steps in each region of actions."""
        return self._followed(policy).pairs.sum((0, 2)) @ self._sample.design.regions

    @cached_property
    def _influence(self) -> Influence:
        return Influence(self.learned, self.problem)

    @cached_property
    def _refutation(self) -> Refutation:
        order, follows = (each[:MOST_ROWS] for each in self._data.timeline[:2])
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

    def _outside(self, policy: Choices) -> float:
        """The share of its steps that end outside the log."""
        data, run = self._data, self._followed(policy)
        if (walks := run.walks) is None:  # The anchors would hold a run inside the log.
            rng, sources = np.random.default_rng([data.seed, 15]), run.sources.relu()
            starts = self.problem.anchors[drawn(sources.expand(WALKS, -1), rng)]
            walks = Walks.of(self._dynamics, starts, self.actor(policy, rng), data, rng)
            walks = walks._replace(weights=walks.weights * sources.sum())
        # Smoothing has shrunk the logged values of a hidden cause, so simulated ones would seem new.
        layout = self._dynamics.layout
        logged = replace(
            self._sample,
            before=layout.visible(self._sample.before),
            layout=layout._replace(hidden=0),
        )
        leaves = leaving(layout.visible(walks.reached.flatten(0, 1)), logged, data.seed)
        return min(float(walks.weights.flatten() @ leaves) * (1 - data.endless_gamma), 1.0)

    def _curvature(self, run: Run) -> float:
        """What sampling noise does to the value at second order, which is not corrected."""
        anchors, interpolation = self.problem.anchors, self.problem.interpolation
        noise = self.learned.log.noise
        errors = pad(cubature(noise), (0, anchors.shape[1] - len(noise)))
        blurred = [interpolation(run.values, anchors + each) for each in errors]
        changes = torch.stack(blurred).mean(0) - interpolation(run.values, anchors)
        # The starts are the logged ones, so their noise does not count.
        return float((run.visits * changes).sum() - run.sources @ changes[:, 0])
