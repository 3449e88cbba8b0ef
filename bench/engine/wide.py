"""Random problems in which a few of 40 columns matter, beside a fit that is given only those."""

import numpy as np

import mf_scale as mf
from bench.common import print_table

COLUMNS, TESTED = 40, 500


def correlate(pair, level):
    strength = 1.8 * level - 0.9
    pair[..., 1] = strength * pair[..., 0] + np.sqrt(1 - strength**2) * pair[..., 1]


def split(column, level):
    """Into two modes, with the mean and the variance unchanged."""
    gap = 0.95 * np.sqrt(level)
    signs = np.sign(np.roll(column, 1, axis=1))
    column[:] = gap * signs + np.sqrt(1 - gap**2) * column


def skew(column, level):
    bend = 0.8 * level - 0.4
    column[:] = (column + bend * (column**2 - 1)) / np.sqrt(1 + 2 * bend**2)


def correlation(pair, first, second):
    correlate(pair, first)
    return first


def modes_and_skew(pair, first, second):
    split(pair[..., 0], first)
    skew(pair[..., 1], second)
    return first + second


def strength_and_mean(pair, first, second):
    correlate(pair, first)
    pair[..., 0] += 2 * second
    return 2 * np.abs(first - 0.5) + second


def product_of_means(pair, first, second):
    pair += 2 * np.stack([first, second], axis=2)
    return (first - 0.5) * (second - 0.5)


def subgroup(pair, first, second):
    """Up to a tenth of the agents are high in one column and low in the other."""
    belongs = np.arange(pair.shape[1]) < first * pair.shape[1] / 10
    pair += belongs[..., None] * [2.5, -2.5]
    return first


SIGNALS = correlation, modes_and_skew, strength_and_mean, product_of_means, subgroup


def problem(signal, seed):
    """The populations, their targets and the two columns. The others may vary too, to no effect."""
    rng = np.random.default_rng([seed, SIGNALS.index(signal)])
    count = rng.choice([200, 400, 1000]) + TESTED
    sets = rng.standard_normal((count, rng.choice([100, 300]), COLUMNS), "f")
    y = signal(sets[..., :2], *rng.random((2, count, 1)))[:, 0]
    if seed % 3 == 2:
        for first in range(2, COLUMNS, 4):
            correlate(sets[..., first : first + 2], rng.random((count, 1)))
            skew(sets[..., first], rng.random((count, 1)))
    if seed % 3:
        shape = count, 1, COLUMNS - 2
        sets[..., 2:] = sets[..., 2:] * rng.lognormal(0, 0.2, shape) + rng.normal(0, 0.5, shape)
    order, units = rng.permutation(COLUMNS), 10 ** rng.uniform(-2, 3, COLUMNS)
    noisy = y + 0.15 * y.std() * rng.standard_normal(count)
    return (sets[..., order] * units).astype("f"), noisy, np.flatnonzero(order < 2)


def explained(sets, y):
    return mf.DistributionRidge().fit(sets[TESTED:], y[TESTED:]).score(sets[:TESTED], y[:TESTED])


def compare(seeds=range(1000, 1006)):
    rows = []
    for signal in SIGNALS:
        drawn = (problem(signal, seed) for seed in seeds)
        own, told = np.transpose([[explained(x, y), explained(x[..., k], y)] for x, y, k in drawn])
        figures = own.mean(), told.mean(), (told - own).max()
        within = f"{(told - own <= 0.03).sum()} of {len(seeds)}"
        rows.append([signal.__name__.replace("_", " "), *(f"{k:.2f}" for k in figures), within])
    print_table(["Signal", "R2", "Given the two columns", "Largest gap", "Within 0.03"], rows)
