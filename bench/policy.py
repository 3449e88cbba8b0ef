"""Closed-loop quality on herding, over several seeds: python -m bench.policy"""

import argparse

import numpy as np

import mf_scale as mf
from bench.common import print_table


def gaps_closed(variant: str, count: int, agents: int, seeds: int) -> list[object]:
    env = mf.envs.make("herding")
    constant = max(env.value(action) for action in range(len(env.action_names)))
    values = [
        env.value(
            mf.MFFQI(env.gamma, variant=variant, seed=seed).fit(env.sample(count, agents, seed)),
            agents=agents,
            seed=seed,
        )
        for seed in range(1, seeds + 1)
    ]
    closed = (np.array(values) - constant) / (env.optimal_value() - constant)
    return [f"{count:,}", f"{agents:,}", variant, f"{closed.mean():.1%}", f"{closed.min():.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = parser.parse_args().seeds
    print("The share of the gap between the best constant action and the optimum that is closed.\n")
    print_table(
        ["n", "N", "Variant", "Mean", "Worst seed"],
        [
            gaps_closed(variant, count, agents, seeds)
            for count, agents in ((2500, 4000), (2000, 500), (300, 100))
            for variant in ("default", "paper")
        ],
    )


if __name__ == "__main__":
    main()
