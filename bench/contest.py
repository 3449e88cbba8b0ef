"""Whole fits of the economy problem, by mf_scale and by its peers."""

import math
from functools import partial
from typing import NamedTuple

import mf_scale as mf
from bench.common import apart, measured, print_table
from bench.peers import CENTRES, NOISE, PEERS, ExtraTrees, dense, median_distance

OURS, TUNED = "mf_scale", "mf_scale, tuned beforehand"
_ENOUGH_STEPS = 30  # For a policy to be worth judging: gamma^30 is 4%.
_AS_GOOD = 0.01  # In loss.


class Case(NamedTuple):
    """`patience` is the seconds of steps after which a peer's time is extrapolated."""

    n: int
    agents: int = 200
    features: int = 512
    is_embedded: bool = False
    is_judged: bool = False
    patience: float = 3.0


class Result(NamedTuple):
    seconds: float
    is_extrapolated: bool
    mebibytes: float
    loss: float | None

    @property
    def time(self):
        return f"{self.seconds:,.1f}" + "*" * self.is_extrapolated


def run(name, case):
    env = mf.envs.make("economy")
    # Compiling and importing are not timed.
    _contender(name, case._replace(patience=0), env.gamma, env.sample(60, 2000))[1]()
    model, fit = _contender(name, case, env.gamma, env.sample(case.n, case.agents, seed=1))
    seconds, memory = measured(fit)
    skipped, loss = model.skipped if name in PEERS else 0, None
    if case.is_judged and (name not in PEERS or model.steps >= _ENOUGH_STEPS):
        loss = env.regret(model, episodes=128, agents=case.agents)
    return Result(seconds + skipped, skipped > 0, memory, loss)


def _contender(name, case, gamma, data):
    """A model, and the work to time."""
    if name not in PEERS:
        model = mf.MFFQI(gamma, features=case.features, device="cpu")
    else:
        model = PEERS[name](gamma, features=case.features, patience=case.patience)
    if not case.is_embedded:
        return model, partial(model.fit, data)

    states, next_states = dense(data.states), dense(data.next_states)
    embedding = mf.MeanEmbedding(case.features, device="cpu").fit(states)
    if name in PEERS:
        model.describe = (
            model.describer(states) if isinstance(model, ExtraTrees) else embedding.transform
        )
        return model, partial(
            model.fit_described, data, *map(model.describe, (states, next_states))
        )
    batch = mf.embed(data, features=case.features, device="cpu")
    # The peers' own settings, on all the features.
    outer = {"name": "rbf", "lengthscale": median_distance(embedding.transform(states[:1000]))}
    model.set_params(backup="log")
    settings = (
        model.fit(batch).settings_
        if name == TUNED
        else {"outer": outer, "ridge": NOISE / len(data)}
    )
    model.set_params(**settings | {"centers": CENTRES, "iterations": 100})
    return model, partial(model.fit, batch)


def contenders(case, peers):
    ours = [OURS, TUNED] if case.is_embedded else [OURS]
    return ours + [name for name in peers if case.n <= PEERS[name].most_rows]


def report(small, large, peers, patience):
    """Print the tables, and return whether mf_scale's policy was as good as every peer's."""
    print("## Against the peers\n\n* marks a time extrapolated from fewer than 100 steps.\n")
    is_as_good = True
    for n, is_embedded in ((small, True), (large, True), (large, False)):
        case = Case(n, is_embedded=is_embedded, is_judged=True, patience=patience)
        results = {name: apart(run, name, case) for name in contenders(case, peers)}
        ours = results[OURS]
        best = min(
            (r.loss for name, r in results.items() if name in PEERS and r.loss is not None),
            default=math.inf,
        )
        is_as_good &= ours.loss <= best + _AS_GOOD
        if best == math.inf:
            print("No peer got far enough for the policies to be compared.\n")
        print(
            f"n = {n:,}, "
            + ("embedded, fixed settings.\n" if is_embedded else "from the agents.\n")
        )
        print_table(
            ["Library", "Seconds", "x mf_scale", "Peak MiB", "Loss"],
            [
                [
                    name,
                    result.time,
                    f"{result.seconds / ours.seconds:.1f}" + "*" * result.is_extrapolated,
                    f"{result.mebibytes:,.0f}",
                    "not reached" if result.loss is None else f"{result.loss:.3f}",
                ]
                for name, result in results.items()
            ],
        )
    return is_as_good
