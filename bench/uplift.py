"""Whom to treat in a trial, beside the usual uplift methods: python -m bench.uplift

The rivals and the reader of R's files are no dependencies of the project:

    pip install econml==0.17.1 rdata

bench/uplift_trials.py says where to get the real trials. The rivals are told whether a trial was
randomised, and mf_scale is not.
"""

import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import joblib
import numpy as np

import mf_scale as mf
from bench import uplift_rivals, uplift_trials
from bench.cache import cached
from bench.common import print_table, run_tables
from bench.outside import with_error
from bench.uplift_rivals import RIVALS, allocate, clustered_error, doubly_robust, folds_of
from bench.uplift_trials import READERS, Trial, synthetic

BUDGET, OURS = 0.2, "mf_scale"


def read(name: str) -> Trial:
    if not (path := uplift_trials.FOLDER / name).exists():
        sys.exit(f"{path} is missing.\n\n{uplift_trials.__doc__}")
    return READERS[name](path)


def as_log(trial: Trial) -> mf.AgentTransitions:
    clusters = trial.clusters if np.bincount(trial.clusters).max() > 1 else None
    return mf.AgentTransitions(trial.states, trial.arms, trial.outcomes, clusters=clusters)


def fit(trial: Trial, budget: float) -> mf.MeanFieldControl:
    costs = dict.fromkeys(range(1, trial.arms.max() + 1), 1)
    return mf.MeanFieldControl(costs=costs, budget=budget).fit(as_log(trial))


def decide(
    method: str, trial: Trial, people: np.ndarray, budget: float, is_randomised: bool = True
) -> tuple[np.ndarray, float]:
    """The people's chances of each arm, and the CPU seconds of the fit."""

    def timed(learn: Callable, *arguments: Any) -> tuple[Any, float]:
        start = time.process_time()
        return learn(trial, budget, *arguments), time.process_time() - start

    def by_rival() -> tuple[np.ndarray, float]:
        effects, seconds = timed(RIVALS[method], is_randomised)
        return allocate(effects(people), budget), seconds

    if method in RIVALS:
        key = version("econml"), method, budget, is_randomised, joblib.hash([trial, people])
        return cached(key, [Path(uplift_rivals.__file__)], by_rival)
    model, seconds = timed(fit)
    chances = model.predict_proba(people[None])[0]
    if (share := chances[:, 1:].sum(1).mean()) > budget + 1e-6:
        raise ValueError(f"the model treats a share of {share}, but the budget is {budget}.")
    return chances, seconds


def real() -> None:
    print(
        f"## Real trials\n\nThe gain in 1,000 people over no treatment, if {BUDGET:.0%} may be "
        "treated, with its standard error. Each third of a trial is scored after a fit on the rest.\n"
    )
    rows = []
    for name in READERS:
        trial, gains = read(name), {}
        scores = 1000 * doubly_robust(trial, is_randomised=True)
        for method in (OURS, *RIVALS):
            gains[method], times = np.empty(len(scores)), []
            for held in folds_of(trial):
                chances, seconds = decide(method, trial.take(~held), trial.states[held], BUDGET)
                gains[method][held] = np.vecdot(chances, scores[held])
                times.append(seconds)
            figures = [
                f"{each.mean():.1f} ± {clustered_error(each, trial.clusters):.1f}"
                for each in (gains[method], gains[OURS] - gains[method])
            ]
            rows.append([name, method, *figures, f"{np.mean(times):.1f}"])
    print_table(["Trial", "Method", "Gain", f"{OURS} less this", "Fit, CPU s"], rows)


def shuffled(seeds: range = range(200)) -> None:
    print(
        f"## Shuffled arms\n\nEach of {len(seeds)} runs shuffles the arms of 4,000 to 20,000 rows of a "
        "real trial, so that no policy gains. It fits on half, and compares with no treatment.\n"
    )
    trials, counts = list(map(read, READERS)), {"Held out": Counter(), "Seen": Counter()}
    for seed in seeds:
        rng, whole = np.random.default_rng(seed), trials[seed % len(trials)]
        size = int(4000 * 5 ** rng.random())
        trial = whole.take(rng.choice(len(whole.arms), size, replace=False))
        trial = trial._replace(arms=rng.permutation(trial.arms), clusters=np.arange(size))
        held, seen = map(trial.take, np.array_split(np.arange(size), 2))
        model = fit(seen, BUDGET)
        for part, count in zip((held, seen), counts.values(), strict=True):
            gain = mf.evaluate(model, as_log(part), baseline=mf.Constant(0))
            count["Above zero"] += int(gain.low > 0)
            count["Below zero"] += int(gain.high < 0)
            count["Of no width"] += int(gain.low == gain.high)
            count["Trusted"] += int(gain.trusted)
    rows = [[name, *count.values()] for name, count in counts.items()]
    print_table(["Intervals on rows", *counts["Seen"]], rows)


def known(seeds: range = range(30)) -> None:
    print(
        "## Synthetic trials\n\nThe percentage of the possible gain within the budget, on new people. "
        "Means come with their standard errors.\n"
    )
    methods, rows, results = [OURS, *RIVALS], [], []
    for seed in seeds:
        trial, people, effects, budget, shape, outcome, is_confounded = synthetic(seed)
        possible = np.vdot(allocate(effects, budget), effects)
        decided = [decide(each, trial, people, budget, not is_confounded) for each in methods]
        results.append([(100 * np.vdot(c, effects) / possible, seconds) for c, seconds in decided])
        traits = [
            "{:,} by {}".format(*trial.states.shape),
            effects.shape[1],
            budget,
            shape,
            outcome,
        ]
        figures = [f"{share:.0f}" for share, _ in results[-1]]
        rows.append([seed, *traits, "yes" if is_confounded else "no", *figures])
    header = ["Seed", "Size", "Arms", "Budget", "Effect", "Outcome", "Confounded"]
    print_table([*header, *methods], rows)
    shares, times = np.transpose(results)
    rows = [
        [method, with_error(own), f"{np.median(own):.0f}", with_error(shares[0] - own), f"{t:.1f}"]
        for method, own, t in zip(methods, shares, times.mean(1), strict=True)
    ]
    print_table(["Method", "Mean", "Median", f"{OURS} less this", "Fit, CPU s"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", mf.DataWarning)
    run_tables({"real": real, "shuffled": shuffled, "synthetic": known}, __doc__)
