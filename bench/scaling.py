"""Time and memory of whole fits as n, N and D grow."""

from matplotlib.figure import Figure

from bench.common import apart, print_table
from bench.contest import OURS, Case, contenders, run
from bench.peers import PEERS

_AXES = {"n": "Transitions, n", "agents": "Agents, N", "features": "Features, D"}
_PEERS_MOST_ROWS, _PEERS_MOST_AGENTS = 30_000, 10**7
# The other peers embed as scikit-learn does, and the trees have no features.
_LEFT_OUT = {"agents": ("gpytorch", "pykeops", "Falkon"), "features": ("extra trees", "pykeops")}


def report(sweeps: dict[str, list[Case]], peers, picture):
    print("## Scaling\n\nSeconds, and peak MiB in brackets. * marks an extrapolated time.\n")
    figure = Figure(figsize=(4 * len(sweeps), 6.5), layout="constrained")
    panels = figure.subplots(2, len(sweeps), sharex="col", squeeze=False)
    for (times, memories), (axis, cases) in zip(panels.T, sweeps.items(), strict=True):
        names = [OURS, *(name for name in peers if name not in _LEFT_OUT.get(axis, ()))]
        results = {name: {} for name in names}
        for case in cases:
            is_small = case.n <= _PEERS_MOST_ROWS and case.n * case.agents <= _PEERS_MOST_AGENTS
            for name in contenders(case, names[1:] if is_small else []):
                results[name][getattr(case, axis)] = apart(run, name, case)
        rows = [
            [f"{size:,}", *(_cell(each.get(size)) for each in results.values())]
            for size in results[OURS]
        ]
        print_table([_AXES[axis], *names], rows)
        for name, by_size in results.items():
            _draw(times, memories, name, by_size)
        others = {"n": "n", "agents": "N", "features": "D"}
        title = ", ".join(
            f"{s} = {getattr(cases[0], key):,}" for key, s in others.items() if key != axis
        )
        times.set(xscale="log", yscale="log", title=title)
        memories.set(yscale="log", xlabel=_AXES[axis])
        memories.tick_params("x", which="minor", labelbottom=False)
    panels[0, 0].set_ylabel("Seconds (hollow: extrapolated)")
    panels[1, 0].set_ylabel("Peak MiB beyond the data")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    figure.savefig(picture, dpi=90)


def _cell(result):
    return "" if result is None else f"{result.time} ({result.mebibytes:,.0f})"


def _draw(times, memories, name, by_size):
    colour = f"C{[OURS, *PEERS].index(name)}"
    times.plot(list(by_size), [r.seconds for r in by_size.values()], color=colour, label=name)
    for size, result in by_size.items():
        times.plot(
            size,
            result.seconds,
            "o",
            color=colour,
            mfc="white" if result.is_extrapolated else colour,
        )
    memories.plot(
        list(by_size), [max(r.mebibytes, 1) for r in by_size.values()], "o-", color=colour
    )
