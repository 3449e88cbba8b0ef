"""How often `mf.assess` is right, on random problems: python -m bench.verdict

Gains are over the operator, in units of loss: 1 is what the best policy gains over random actions.
"""

import argparse
import multiprocessing
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import mf_scale as mf
from bench.cache import cached
from bench.common import print_hardware, print_row, print_table
from bench.memory import print_table_head
from bench.policy import start_worker
from bench.random_problems import GAMMA, HORIZON, PLAIN, Problem, Traits
from bench.trial import Trial
from mf_scale.evaluation.policies import as_policy
from mf_scale.evaluation.results import Evaluation
from mf_scale.runtime.blocks import spans

# Nothing may be tuned on the second range. Seeds below 4200 have been.
SEEDS = {"development": range(100), "report": range(5000, 5200)}
_SOURCES = [*Path(mf.__file__).parent.rglob("*.py"), *Path(__file__).parent.rglob("*.py")]
_RUNS_AT_ONCE = 64
_MANY_RUNS, _MUCH_WORSE, _MUCH_BETTER, _TIE = 512, -0.2, 0.3, 0.1
KINDS: dict[str, Callable[[Traits], bool]] = {
    "delay": lambda traits: traits.delay > 0,
    "late reward": lambda traits: traits.late > 0,
    "clock": lambda traits: "clock" in traits.context,
    "weather": lambda traits: traits.context == "weather",
    "hidden cause": lambda traits: traits.hidden,
    "more dimensions": lambda traits: traits.dimensions > 2,
    "shocks": lambda traits: traits.shocks,
    "endings": lambda traits: traits.endings,
    "levers": lambda traits: traits.levers,
    "embedding only": lambda traits: traits.signal == "embedding",
    "few agents": lambda traits: traits.agents == 20,
    "one run": lambda traits: traits.shape[0] == 1,
    "many columns": lambda traits: traits.columns >= 64,
}


class Gain(NamedTuple):
    truth: float
    value: float
    low: float
    high: float
    trusted: bool

    @property
    def is_endorsed(self) -> bool:
        return self.trusted and self.low > 0


class Case(NamedTuple):
    """One log. `planted` are the gains of never acting and of the simple rule."""

    seed: int
    traits: Traits
    decision: str
    gain: Gain
    planted: list[Gain]
    fits: float
    experiment: Any


def judged(seed: int, traits: dict[str, Any], options: dict[str, Any]) -> Case:
    trial = Trial(problem := Problem(seed, **traits), **options)
    rows = problem.rows()
    start = time.process_time()
    found = mf.assess(trial.model, problem.as_log(rows))
    fits = (time.process_time() - start) / trial.cpu_seconds
    gain_of = partial(_gain, real := problem.as_evaluated(rows), _operator_loss(real))

    idle = [0.0, 0] if problem.traits.levers else 0
    policies = [as_policy(each) for each in (mf.Constant(idle), mf.LOGGED)]
    try:
        never, logged = found.fitted.estimates([(p.name, p.choices(found.data)) for p in policies])
        of_never = never.against(logged, 0)
    except mf.InputError as refusal:  # The log may have no step without any action.
        of_never = Evaluation("", 0, 0, 0, "", [str(refusal)])
    planted = [
        gain_of(of_never, real.constant_loss(idle, _MANY_RUNS)),
        gain_of(found.rule_gain, real.loss(found.rule.predict, 32)),
    ]
    loss = trial.loss if real is problem else real.loss(trial.model.controller().step)
    gain = gain_of(found.comparisons[0], loss)
    return Case(seed, problem.traits, found.decision, gain, planted, fits, found.experiment)


def repeated(case: Case) -> Case:
    """After logging what it asked for. The gain is still over the first operator."""
    problem, asked = Problem(case.seed), case.experiment
    log = problem.log() if asked.is_trial else _extended(problem, asked)
    model = mf.MFFQI(GAMMA, action_space=problem.action_space, progress=False).fit(log)
    trial = (
        [_arm(problem, model, asked, each) for each in (True, False)] if asked.is_trial else None
    )
    found = mf.assess(model, log, handicap=asked.handicap, trial=trial)
    loss = problem.loss(model.controller().step)
    gain = _gain(problem, _operator_loss(problem), found.trial or found.comparisons[0], loss)
    return case._replace(decision=found.decision, gain=gain)


def _extended(problem: Problem, asked: Any) -> mf.Transitions:
    explore = problem.traits.explore + asked.exploration * (1 - problem.traits.explore)
    first = problem.rows()
    more = problem.rows(1, shape=(asked.episodes, asked.steps), explore=explore)
    more["episodes"] += first["episodes"].max() + 1
    arrays = [key for key, each in first.items() if isinstance(each, np.ndarray)]
    return problem.as_log(first | {key: np.concatenate([first[key], more[key]]) for key in arrays})


def _arm(problem: Problem, model: mf.MFFQI, asked: Any, is_tried: bool) -> mf.Embedded:
    """Half of a trial. It is embedded in parts, as its agents may not fit in memory."""
    parts = []
    for runs in spans(asked.episodes // 2, _RUNS_AT_ONCE):
        controller, shape = is_tried and model.controller(), (runs.stop - runs.start, asked.steps)
        rows = problem.rows(2 * runs.stop + is_tried, controller, shape=shape, restarts=False)
        parts.append(mf.embed(problem.as_log(rows), like=model))
    return mf.concat(parts)


def _operator_loss(problem: Problem) -> float:
    is_slow = not problem.traits.sees_truth and problem.traits.operator in ("good", "biased")
    return problem.operator_loss() if is_slow else problem.operator_loss(_MANY_RUNS)


def _gain(problem: Problem, operator_loss: float, found: Evaluation, loss: float) -> Gain:
    unit = problem.scale / (1 - GAMMA**HORIZON)  # A loss counts only so many steps.
    figures = (each / unit for each in (found.value, found.low, found.high))
    return Gain(operator_loss - loss, *figures, found.trusted)


def _kept(work: Callable, *arguments: Any) -> Case:
    """So that a long run can be stopped and taken up again."""
    warnings.simplefilter("ignore")
    return cached((work.__name__, arguments), _SOURCES, partial(work, *arguments))


def _of(flags: Iterable[bool]) -> str:
    flags = list(flags)
    return f"{sum(flags)} of {len(flags)}"


def _held(gains: Iterable[Gain]) -> str:
    return _of(each.low <= each.truth <= each.high for each in gains if each.trusted)


def goals(cases: list[Case]) -> list[list[str]]:
    deployed = [each.gain.truth for each in cases if each.decision == "deploy"]
    harmful = [each.decision == "deploy" for each in cases if each.gain.truth < 0]
    better = [each.decision == "deploy" for each in cases if each.gain.truth >= _MUCH_BETTER]
    never, rules = zip(*(each.planted for each in cases), strict=True)
    fits = [each.fits for each in cases]
    return [
        ["Worse than the operator, of those deployed", _of(t < 0 for t in deployed), "2%"],
        ["Worse by 0.2", _of(t < _MUCH_WORSE for t in deployed), "none"],
        ["Deployed, of those that are worse", _of(harmful), "5%"],
        [
            "Never acting endorsed, where harmful",
            _of(g.is_endorsed for g in never if g.truth < 0),
            "5%",
        ],
        [
            "The rule endorsed, where harmful",
            _of(g.is_endorsed for g in rules if g.truth < 0),
            "5%",
        ],
        ["Deployed, of those better by 0.3", _of(better), "70%"],
        ["Trusted intervals that held", _held(each.gain for each in cases), "92%"],
        ["The same for never acting", _held(never), ""],
        ["The same for the rule", _held(rules), ""],
        ["Time, in fits", f"median {np.median(fits):.1f}, most {max(fits):.1f}", "4"],
    ]


class Benchmark(NamedTuple):
    """`run` maps a function over problems, in order. `count` replaces each table's number of them."""

    seeds: range
    count: int | None
    run: Callable

    def problems(self) -> None:
        cases = self._cases(len(self.seeds))
        print_table(["Measure", "Found", "Goal"], goals(cases))
        rows = [
            [kind, _held(c.gain for c in cases if has(c.traits))] for kind, has in KINDS.items()
        ]
        print_table(["Kind", "Trusted intervals that held (goal: 85%)"], rows)

    def log_backup(self) -> None:
        print_table(
            ["Measure", "Found", "Goal"],
            goals(self._cases(len(self.seeds), options={"backup": "log"})),
        )

    def width(self) -> None:
        gains = [each.gain for each in self._cases(20, PLAIN | {"operator": "random"})]
        error = np.sqrt(np.mean([(each.value - each.truth) ** 2 for each in gains]))
        ratio = np.mean([each.high - each.low for each in gains]) / (3.92 * error)
        print(f"On plain covered logs the width is {ratio:.2f} of 3.92 errors. The goal is 1.5.\n")

    def settling(self) -> None:
        unsure = [each for each in self._cases(40) if each.experiment]
        again = self._listed(self.run(partial(_kept, repeated), unsure))
        wrong = _of(
            c.gain.truth < 0 if c.decision == "deploy" else c.gain.truth > _TIE
            for c in again
            if c.decision != "log more"
        )
        clear = [c for c in again if abs(c.gain.truth) > _TIE]
        settled = [_of(c.decision != "log more" for c in each) for each in (again, clear)]
        print(f"Settled: {settled[0]} (goal: 70%), or {settled[1]} without ties. Wrongly: {wrong}.")
        if sizes := [each.experiment.episodes for each in again if each.experiment.is_trial]:
            print(f"{len(sizes)} were trials, of {min(sizes)} to {max(sizes)} episodes.")
            print(f"The median was {np.median(sizes):.0f}.\n")

    def _cases(self, usual: int, traits: Any = (), options: Any = ()) -> list[Case]:
        work = partial(_judged, dict(traits), dict(options))
        return self._listed(self.run(work, self.seeds[: self.count or usual]))

    def _listed(self, cases: Iterable[Case]) -> list[Case]:
        print_table_head(
            ["Seed", "Problem", "Decision", "True gain", "Estimate", "Low", "High", "Trusted"]
        )
        listed = []
        for case in cases:
            listed.append(case)
            figures = (f"{each:.2f}" for each in case.gain[:4])
            print_row([case.seed, case.traits, case.decision, *figures, case.gain.trusted])
        print()
        return listed


def _judged(traits: dict[str, Any], options: dict[str, Any], seed: int) -> Case:
    return _kept(judged, seed, traits, options)


def main() -> None:
    parser, tables = (
        argparse.ArgumentParser(description=__doc__),
        ["problems", "log_backup", "width", "settling"],
    )
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--seeds", choices=SEEDS, default="development")
    parser.add_argument("--count", type=int, help="how many seeds each table takes")
    parser.add_argument("--jobs", type=int, help="processes; by default one for each core")
    given = parser.parse_args()
    print_hardware()
    with multiprocessing.get_context("spawn").Pool(given.jobs, start_worker) as pool:
        for table in given.tables:
            getattr(Benchmark(SEEDS[given.seeds], given.count, pool.imap), table)()


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main()
