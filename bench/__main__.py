"""Speed and memory, beside the peers: python -m bench"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from bench import cold, contest, disk, embedding, ranks, scaling, solvers, tables
from bench.common import print_hardware
from bench.contest import Case
from bench.peers import PEERS

PARTS = ("peers", "embedding", "solvers", "scaling", "disk", "generator", "tables", "ranks", "cold")


def run(parts, peers, folder, quick):
    """Print the tables, and return whether mf_scale's policies were as good as the peers'."""
    print_hardware()
    is_as_good = True
    if "peers" in parts:
        is_as_good = contest.report(*((200, 400, peers, 0) if quick else (2000, 30_000, peers, 50)))
    if "embedding" in parts:
        embedding.report(*((4000, 1) if quick else (2_000_000, 3)))
    if "solvers" in parts:
        solvers.report(*(([200], [4]) if quick else ([2000, 6000, 20_000], [4, 8, 64])))
    if "scaling" in parts:
        sweeps = {
            "n": [Case(n, 100) for n in (1000, 3000, 10_000, 30_000, 100_000, 300_000)],
            "agents": [Case(1000, agents) for agents in (100, 1000, 10_000, 100_000)],
            "features": [Case(10_000, 100, features) for features in (128, 512, 2048)],
        }
        scaling.report(
            {"n": [Case(n, 10, patience=0) for n in (100, 200)]} if quick else sweeps,
            peers,
            folder / "scaling.png",
        )
    if "disk" in parts:
        disk.report([(100, 10)] if quick else [(10**4, 100), (10**6, 100), (100, 10**6)], "4GiB")
    if "generator" in parts:
        disk.report_generated([100] if quick else [10**5, 10**6, 10**7], 32)
    if "tables" in parts:
        orders = ["by step", "by agent", "shuffled"]
        tables.report(*((10**4, "2GiB", orders[2:]) if quick else (5 * 10**7, "2GiB", orders)))
    if "ranks" in parts:
        ranks.report(*(((300, 10), (600, 20)) if quick else ((40_000, 1000), (120_000, 1000))))
        ranks.report_long([(300, 10)] if quick else [(1_500_000, 32)])
    if "cold" in parts:
        cold.report(200 if quick else 2000)
    return is_as_good


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--out", type=Path, default=Path("bench-results"), help="a folder")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    results = given.out / "results.md"
    print(f"Writing to {results} as results come.", file=sys.stderr)
    with results.open("w", buffering=1) as file, redirect_stdout(file):
        is_as_good = run(given.parts, given.peers, given.out, given.quick)
    print(results.read_text())
    if not is_as_good:
        sys.exit("A peer learned a clearly better policy, so the times do not compare.")


if __name__ == "__main__":
    main()
