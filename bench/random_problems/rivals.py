"""Policies that know the true model, and see only what the learner sees."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from bench.random_problems.survey import Survey
from bench.random_problems.system import Optimum, State, System

_MEMBERS = 48
_GENERATIONS, _CANDIDATES, _ELITE, _RUNS = 30, 40, 8, 40


class Tracker:
    """An ensemble Kalman filter. The context and the queue need no tracking, as they are known."""

    def __init__(self, system: System, survey: Survey, rng: Generator) -> None:
        self.system, self.survey, self.rng, self.members = system, survey, rng, None

    def estimate(self, agents: np.ndarray, state: State, is_new: np.ndarray) -> State:
        runs, survey = len(agents), self.survey
        fresh = self.system.start(runs * _MEMBERS, self.rng).point.reshape(runs, _MEMBERS, -1)
        members = fresh if is_new.all() else np.where(is_new[:, None, None], fresh, self.members)
        readings = survey.read(agents)
        noise = survey.error((survey.levels(members.mean(1)) + readings) / 2) ** 2
        for column, (view, offset) in enumerate(zip(survey.view.T, survey.offset, strict=True)):
            centre = members.mean(1, keepdims=True)
            spread = (members - centre) @ view
            total = spread.var(1) + noise[:, column]
            gain = (spread[:, None] @ (members - centre)) / (_MEMBERS * total[:, None, None])
            surprise = readings[:, [column]] - centre @ view - offset
            # The square-root form shrinks the ensemble without adding noise to the readings.
            shrink = 1 / (1 + np.sqrt(noise[:, column] / total))
            members = members + gain * (surprise - shrink[:, None] * spread)[..., None]
        self.members = members
        return state._replace(point=members.mean(1))

    def advance(self, state: State, actions: np.ndarray) -> None:
        rows = np.arange(len(actions)).repeat(_MEMBERS)
        members = state.take(rows)._replace(point=self.members.reshape(len(rows), -1))
        moved = self.system.advance(members, actions[rows], self.rng)
        self.members = moved.point.reshape(self.members.shape)


class Memoryless:
    """The best rule of one step's readings and context that a direct search finds in the true model.

    A rule guesses the core and the queue, and takes Q* there, plus a bonus for each action that is
    linear in what it sees. It may also dither, which can pay when there is no memory. The search is
    the cross-entropy method on the closed-loop loss, and starts from the least-squares guess.
    """

    def __init__(self, system: System, optimum: Optimum, survey: Survey, regret: Callable) -> None:
        self.system, self.optimum, self.survey = system, optimum, survey
        self.rng = np.random.default_rng(0)
        doses = system.doses
        self.effects = np.c_[doses, 4 * doses[:, 0] * (1 - doses[:, 0])].T
        self._guess_from(self._visits(regret))

        def losses(rules: np.ndarray, runs: int, seed: int) -> np.ndarray:
            def choose(state: State) -> np.ndarray:
                readings = self._readings(state.point, copies=len(rules))
                return self._choose(rules, readings, state.context)

            return regret(choose, runs, seed, copies=len(rules))

        # For each feature: two columns move the guess, and three are bonuses. One more dithers.
        mean = np.zeros((len(self.to_core), 6))
        spread, tried = np.full_like(mean, 0.06), [mean]
        for generation in range(_GENERATIONS):
            steps = spread * self.rng.standard_normal((_CANDIDATES // 2, *mean.shape))
            rules = np.concatenate([mean + steps, mean - steps])
            elite = rules[losses(rules, _RUNS, 100 + generation).argsort()[:_ELITE]]
            spread = np.sqrt(0.7 * spread**2 + 0.3 * elite.var(0, ddof=1))
            mean = elite.mean(0)
            tried.append(mean)
        finalists = np.stack([*tried[::5], np.mean(tried[-8:], 0)])
        self.rule = finalists[losses(finalists, 10 * _RUNS, 99).argmin()]

    def __call__(self, agents: np.ndarray, context: np.ndarray) -> np.ndarray:
        return self._choose(self.rule[None], self.survey.read(agents), context)

    def _visits(self, regret: Callable) -> State:
        seen = []

        def choose(state: State) -> np.ndarray:
            seen.append(state)
            return self.optimum.scores(state).argmax(1)

        regret(choose, 200, 98)
        return State(*map(np.concatenate, zip(*seen[:25], strict=True)))

    def _guess_from(self, visits: State) -> None:
        readings = self._readings(visits.point)
        raw = self._raw(readings, visits.context)
        self.centre, self.scale = raw.mean(0), raw.std(0)
        features = self._features(readings, visits.context)
        self.to_core = np.linalg.lstsq(features, visits.point[:, :2])[0]
        self.usual_queue = np.bincount(visits.queue).argmax()

    def _readings(self, point: np.ndarray, copies: int = 1) -> np.ndarray:
        """Drawing their error, and not the agents, makes the search cheap at any N."""
        levels = self.survey.levels(point)
        luck = self.rng.standard_normal((len(levels) // copies, levels.shape[1]))
        return levels + self.survey.error(levels) * np.tile(luck, (copies, 1))

    def _raw(self, readings: np.ndarray, context: np.ndarray) -> np.ndarray:
        system, columns = self.system, [readings, readings[:, 0] ** 2]
        if system.traits.context != "none":
            columns.append(system.demand(context))
        if system.period > 1:
            angle = 2 * np.pi * context / system.period
            columns += [np.cos(angle), np.sin(angle)]
        return np.column_stack(columns)

    def _features(self, readings: np.ndarray, context: np.ndarray) -> np.ndarray:
        scaled = (self._raw(readings, context) - self.centre) / self.scale
        return np.c_[np.ones(len(scaled)), scaled]

    def _choose(self, rules: np.ndarray, readings: np.ndarray, context: np.ndarray) -> np.ndarray:
        """Each rule acts on its own block of runs."""
        features, runs = self._features(readings, context), len(readings) // len(rules)
        outputs = (features.reshape(len(rules), runs, -1) @ rules).reshape(len(readings), -1)
        core = features @ self.to_core + 0.5 * outputs[:, :2]
        guess = State(core, context, np.full(len(core), self.usual_queue))
        dither = np.tile(self.rng.standard_normal((runs, 3)), (len(rules), 1))
        bonuses = outputs[:, 2:5] + rules[:, 0, 5:].repeat(runs, 0) * dither
        return (self.optimum.scores(guess) + bonuses @ self.effects).argmax(1)
