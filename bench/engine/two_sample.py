"""`mmd_test`: its false alarms, its power beside the quadratic-time test, and its speed."""

from functools import partial

import numpy as np
from scipy.signal import lfilter
from scipy.spatial.distance import pdist, squareform

import mf_scale as mf
from bench.common import measured, print_table

_PERMUTATIONS = 199


def normal(rng, rows, width):
    return rng.normal(size=(rows, width))


def mixed(rng, rows, width):
    """Skewed, 0/1 and counted columns, sorted by the first."""
    table = np.column_stack(
        [rng.lognormal(0, 2, rows), rng.random(rows) < 0.05, rng.poisson(2, (rows, width - 2))]
    )
    return table[table[:, 0].argsort()]


def series(rng, rows, width):
    """Consecutive readings, each correlated by 0.95 with the one before."""
    return lfilter([1], [1, -0.95], normal(rng, rows + 200, width), axis=0)[200:]


def changed(rng, rows, width, change):
    table = normal(rng, rows, width)
    table[:, 0] = change(table, rng)
    return table


def blobs(rng, rows, width, correlation=0.0):
    """A 3 x 3 grid of small clusters. Only their shape can differ."""
    shape = np.linalg.cholesky([[1, correlation], [correlation, 1]])
    return 10 * rng.integers(3, size=(rows, 2)) + normal(rng, rows, 2) @ shape.T


ALTERNATIVES = {
    "Every mean moves by 0.07": (10, normal, lambda *given: normal(*given) + 0.07),
    "Every mean moves by 0.05": (50, normal, lambda *given: normal(*given) + 0.05),
    "One mean moves by 0.25": (50, normal, partial(changed, change=lambda x, _: x[:, 0] + 0.25)),
    "One spread grows by 25%": (10, normal, partial(changed, change=lambda x, _: 1.25 * x[:, 0])),
    "Every spread grows by 3%": (50, normal, lambda *given: 1.03 * normal(*given)),
    "Two columns correlate by 0.6": (
        10,
        normal,
        partial(changed, change=lambda x, _: 0.8 * x[:, 0] + 0.6 * x[:, 1]),
    ),
    "Small clusters tilt": (2, blobs, partial(blobs, correlation=0.6)),
}


def quadratic_test(x, y, rng):
    """The permutation test of Gretton et al. (2012), with an RBF kernel at the median distance."""
    distances = pdist(np.concatenate([x, y]))
    kernel = squareform(np.exp(-((distances / np.median(distances)) ** 2) / 2))
    signs = np.r_[np.full(len(x), 1 / len(x)), np.full(len(y), -1 / len(y))]
    signs = np.vstack([signs, rng.permuted(np.tile(signs, (_PERMUTATIONS, 1)), axis=1)])
    values = ((signs @ kernel) * signs).sum(1)
    return np.mean(values >= values[0])


def own_test(x, y, rng):
    return mf.mmd_test(x, y, permutations=_PERMUTATIONS, seed=int(rng.integers(2**31)))


def false_alarms(
    runs=1000, cases=((normal, 2000, 2000, 5), (mixed, 30, 3000, 5), (series, 500, 500, 2))
):
    rows = []
    for draw, first, second, width in cases:
        results = [
            own_test(draw(rng, first, width), draw(rng, second, width), rng)
            for rng in map(np.random.default_rng, range(runs))
        ]
        shares = np.mean([(each.p_value <= 0.05, bool(each.columns)) for each in results], axis=0)
        rows.append(
            [draw.__name__, f"{first:,} and {second:,}", *(f"{each:.1%}" for each in shares)]
        )
    print_table(["Columns", "Rows", "p at most 0.05", "A column is named"], rows)


def power(runs=100, size=500):
    rows = []
    for name, (width, first, second) in ALTERNATIVES.items():
        found = []
        for rng in map(np.random.default_rng, range(runs)):
            x, y = first(rng, size, width), second(rng, size, width)
            found.append([own_test(x, y, rng).p_value, quadratic_test(x, y, rng)])
        rows.append([name, width, *(f"{each:.0%}" for each in np.less_equal(found, 0.05).mean(0))])
    print_table(["Change", "Columns", "mf_scale", "Quadratic-time test"], rows)


def speed(sizes=(10**4, 10**6, 10**7), width=10, most_quadratic=10**4):
    rows, rng = [], np.random.default_rng(0)
    own_test(
        *rng.standard_normal((2, 100, width), np.float32), rng
    )  # This loads the compiled loop.
    for size in sizes:
        x, y = rng.standard_normal((2, size // 2, width), np.float32)
        seconds, mebibytes = measured(partial(mf.mmd_test, x, y))
        peer = (
            f"{measured(partial(quadratic_test, x, y, rng))[0]:.1f}"
            if size <= most_quadratic
            else ""
        )
        rows.append([f"{size:,}", f"{seconds:.1f}", f"{mebibytes:.0f}", peer])
    print_table(["Rows in all", "Seconds", "Peak MiB", "Quadratic-time test, s"], rows)
