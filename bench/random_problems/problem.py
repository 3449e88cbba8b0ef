"""A system, a survey of it and an operator: the log, and the loss of any policy."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Box, Discrete, Tuple
from numpy.random import Generator

import mf_scale as mf
from bench.random_problems.rivals import Memoryless, Tracker
from bench.random_problems.survey import Survey
from bench.random_problems.system import GAMMA, NOTCHES, Optimum, State, System
from bench.random_problems.traits import Traits

RUNS, HORIZON = 64, 60
_GRID, _ROUGH_GRID, _DRAWS = 41, 13, 12
_LEAST_CONSTANT_LOSS, _REWARD_NOISE = 0.6, 0.05


class Problem:
    """The problem with this seed. Any of the `Traits` can be fixed by name."""

    def __init__(self, seed: int, **fixed: Any) -> None:
        self.seed, self.traits = seed, Traits.draw(seed, **fixed)
        self.survey = Survey(self.traits, self._rng(1))
        self.action_space = Tuple([Box(0, 1, (1,)), Discrete(2)]) if self.traits.levers else None
        self._starts = None
        self.system = self._draw_system()
        self.optimum = Optimum(self.system, _GRID)
        self.scale = self._random_regret(1000)  # The return that a loss of 1 stands for.

    def as_evaluated(self, rows: dict[str, Any]) -> Self:
        """For a log of one episode, `mf.evaluate` begins its runs at all the logged states."""
        if rows["episodes"].any():
            return self
        problem = copy.copy(self)
        problem._starts = rows["hidden"]
        return problem

    def _start(self, runs: int, rng: Generator) -> State:
        if self._starts is None:
            return self.system.start(runs, rng)
        return self._starts.take(np.resize(rng.permutation(len(self._starts.point)), runs))

    def _rng(self, *purpose: int) -> Generator:
        return np.random.default_rng([self.seed, *purpose])

    def _draw_system(self) -> System:
        """One that no constant action solves, or a policy could do well without looking."""
        tried = []
        for attempt in range(_DRAWS):
            self.system = System(self.traits, self._rng(2, attempt))
            self.optimum = Optimum(self.system, _ROUGH_GRID)
            constants = np.arange(self.system.actions).repeat(32)
            regrets = self._regret(lambda _, a=constants: a, 32, copies=self.system.actions)
            tried.append((regrets.min() / self._random_regret(64), self.system))
            if tried[-1][0] > _LEAST_CONSTANT_LOSS:
                break
        return max(tried, key=lambda pair: pair[0])[1]

    def _regret(self, choose: Callable, runs: int, seed: int = 0, copies: int = 1) -> np.ndarray:
        """For each block of runs, the discounted sum of what `choose(state)` gave up against Q*.

        Its expectation is the shortfall in return, and it has far less noise. Runs never end here,
        but count by their chance of having lasted.
        """
        rng, rows = self._rng(3, seed), np.arange(runs * copies)
        state, weight, total = self._start(runs, rng).take(rows % runs), 1.0, 0.0
        for _ in range(HORIZON):
            scores, actions = self.optimum.scores(state), choose(state)
            total = total + weight * (scores.max(1) - scores[rows, actions])
            state = self.system.advance(state, actions, rng, copies)
            weight = weight * GAMMA * self.system.survival(state.point)
        return total.reshape(copies, runs).mean(1)

    def _random_regret(self, runs: int) -> float:
        rng = self._rng(4)
        return self._regret(lambda _: rng.integers(self.system.actions, size=runs), runs)[0]

    def hidden_loss(self, choose: Callable, runs: int = RUNS) -> float:
        """The loss of `choose(state)`, which sees the hidden state and gives the actions' numbers."""
        return float(self._regret(choose, runs)[0] / self.scale)

    def _surveyed_loss(self, choose: Callable, runs: int) -> float:
        rng, means = self._rng(5), None

        def survey_and_choose(state: State) -> np.ndarray:
            nonlocal means
            means = self.survey.wander(means, runs, rng)
            return choose(self.survey.draw(state.point, means, rng), state)

        return self.hidden_loss(survey_and_choose, runs)

    def loss(self, step: Callable, runs: int = RUNS) -> float:
        """The loss of `step(populations, context)`, such as a fresh controller's `step`.

        It is called `HORIZON` times, for `runs` episodes side by side. The context may be None.
        Every policy meets the same starts and the same luck.
        """

        def choose(agents: np.ndarray, state: State) -> np.ndarray:
            return self._numbers(step(agents, self._shown(state.context)))

        return self._surveyed_loss(choose, runs)

    def constant_loss(self, action: Any, runs: int = RUNS) -> float:
        return self.hidden_loss(lambda _: self._numbers([action]).repeat(runs), runs)

    def operator_loss(self, runs: int = RUNS) -> float:
        """With its exploration."""
        return self._loss_of(_Operator(self, self.traits, self._rng(6)), runs)

    def tracking_loss(self, runs: int = RUNS) -> float:
        """That of a filter and Q* from the true model. A learner can hardly do better."""
        traits = self.traits._replace(operator="good", explore=0, sees_truth=False)
        return self._loss_of(_Operator(self, traits, self._rng(6)), runs)

    def memoryless_loss(self, runs: int = RUNS) -> float:
        """That of the best rule found that sees only this step's population and context."""
        rule = Memoryless(self.system, self.optimum, self.survey, self._regret)
        return self._surveyed_loss(lambda agents, state: rule(agents, state.context), runs)

    def _loss_of(self, operator: "_Operator", runs: int) -> float:
        is_new = iter(np.arange(HORIZON) == 0)

        def choose(agents: np.ndarray, state: State) -> np.ndarray:
            return operator.act(agents, state, np.full(runs, next(is_new)))

        if operator.tracker is None:
            return self.hidden_loss(lambda state: choose(None, state), runs)
        return self._surveyed_loss(choose, runs)

    def _shown(self, context: np.ndarray) -> np.ndarray | None:
        if self.traits.context == "none":
            return None
        return (12 + 8 * context if self.system.has_weather else context)[:, None]

    def _numbers(self, actions: np.ndarray) -> np.ndarray:
        actions = np.asarray(actions)
        if not self.traits.levers:
            return actions.astype(int)
        dial, switch = actions.astype(float).T
        return (np.rint(dial.clip(0, 1) * (NOTCHES - 1)) + NOTCHES * switch).astype(int)

    def _written(self, actions: np.ndarray, rng: Generator) -> np.ndarray:
        if not self.traits.levers:
            return actions
        dial, switch = self.system.doses[actions].T
        dial = dial + rng.uniform(-0.49, 0.49, len(dial)) / (NOTCHES - 1)
        return np.c_[dial.clip(0, 1), switch]

    def rows(
        self, seed: int = 0, controller: Any = None, restarts: bool = True, **changes: Any
    ) -> dict[str, Any]:
        """The log as arrays with a row for each step, in the order of runs and then of time.

        The keys are agents, context, actions, propensities, rewards, terminals, episodes and the
        hidden states. The last row of an episode that was cut off only shows where it had got to.
        `changes` are to the traits of the log, such as its shape. A `controller` replaces the operator.
        Without `restarts`, a run keeps only its first episode.
        """
        traits, system, survey = self.traits._replace(**changes), self.system, self.survey
        runs, steps = traits.shape
        rng, sampling = self._rng(7, seed), self._rng(8, seed)
        operator = (
            _Steered(self, controller)
            if controller
            else _Operator(self, traits, self._rng(9, seed))
        )
        agents = np.empty((runs, steps + 1, survey.agents, survey.columns), "f")
        state, is_new, means, rows = system.start(runs, rng), np.ones(runs, bool), None, []
        owed = np.zeros((runs, self.traits.late))
        for step in range(steps + 1):
            owed[is_new] = system.harm(state.point[is_new])[:, None]
            means = survey.wander(means, runs, sampling)
            agents[:, step] = survey.draw(state.point, means, sampling)
            actions = operator.act(agents[:, step], state, is_new)
            after = system.advance(state, actions, rng)
            ends = (rng.random(runs) > system.survival(after.point)) & (step < steps)
            rewards, owed = system.settle(state, actions, after, owed, ends)
            rewards += _REWARD_NOISE * rng.standard_normal(runs)
            rows.append((*state, actions, operator.chances, rewards, ends, is_new))
            for part, fresh in zip(after, system.start(runs, rng), strict=True):
                part[ends] = fresh[ends]
            state, is_new = after, ends

        columns = [np.stack(each, 1) for each in zip(*rows, strict=True)]
        is_kept = np.ones((runs, steps + 1), bool)
        is_kept[:, -1] = ~columns[-1][:, -1]  # An episode that starts there has no transition.
        is_kept &= restarts | (columns[-1].cumsum(1) == 1)
        *hidden, actions, chances, rewards, ends, is_new = (each[is_kept] for each in columns)
        return {
            "agents": agents.reshape(-1, *agents.shape[2:]) if is_kept.all() else agents[is_kept],
            "context": self._shown(State(*hidden).context),
            "actions": np.stack(operator.given, 1)[is_kept]
            if controller
            else self._written(actions, rng),
            "propensities": chances,
            "rewards": rewards,
            "terminals": ends,
            "episodes": is_new.cumsum() - 1,
            "hidden": State(*hidden),
        }

    def log(self, seed: int = 0) -> mf.Transitions:
        """The operator's log, in whole episodes."""
        return self.as_log(self.rows(seed))

    def as_log(self, rows: dict[str, Any], **more: Any) -> mf.Transitions:
        return mf.Transitions.from_trajectories(
            mf.Populations(rows["agents"], context=rows["context"]),
            rows["actions"],
            rows["rewards"],
            episodes=rows["episodes"],
            terminals=rows["terminals"] if self.traits.endings else None,
            **more,
        )


class _Steered:
    def __init__(self, problem: Problem, controller: Any) -> None:
        self.problem, self.controller = problem, controller
        self.given: list[np.ndarray] = []

    def act(self, agents: np.ndarray, state: State, is_new: np.ndarray) -> np.ndarray:
        self.controller.reset(is_new)
        self.chances = np.ones(len(agents))
        self.given.append(self.controller.step(agents, self.problem._shown(state.context)))
        return self.problem._numbers(self.given[-1])


class _Operator:
    def __init__(self, problem: Problem, traits: Traits, rng: Generator) -> None:
        self.optimum, self.rng, doses = problem.optimum, rng, problem.system.doses
        self.explore = 1 if traits.operator == "random" else traits.explore
        favourite = 1 if problem.seed % 2 else -1
        self.bias = {
            "biased": 0.15 * favourite * (doses[:, 0] - doses[:, 1]),
            "idle": -1e6 * doses.sum(1),
        }.get(traits.operator, 0)
        must_track = not traits.sees_truth and traits.operator in ("good", "biased")
        self.tracker = Tracker(problem.system, problem.survey, rng) if must_track else None

    def act(self, agents: np.ndarray | None, state: State, is_new: np.ndarray) -> np.ndarray:
        believed = self.tracker.estimate(agents, state, is_new) if self.tracker else state
        scores = self.optimum.scores(believed) + self.bias
        at_random = self.rng.integers(scores.shape[1], size=len(scores))
        actions = np.where(self.rng.random(len(scores)) < self.explore, at_random, scores.argmax(1))
        is_meant = actions == scores.argmax(1)
        self.chances = self.explore / scores.shape[1] + (1 - self.explore) * is_meant
        if self.tracker:
            self.tracker.advance(state, actions)
        return actions
