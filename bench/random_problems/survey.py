"""How the hidden state shows in a sample of agents, and how one who knew that would read it back."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from bench.random_problems.traits import Traits

_LEVELS = np.linspace(0, 1, 11)


class Display(NamedTuple):
    """`show` makes a level in [0, 1] out of (runs, agents, width) standard normals. `read` undoes it."""

    show: Callable
    read: Callable
    width: int = 1


def _correlate(normals: np.ndarray, level: np.ndarray, rng: Generator) -> np.ndarray:
    correlation, first = 1.7 * level - 0.85, normals[..., :1]
    return np.dstack([first, correlation * first + np.sqrt(1 - correlation**2) * normals[..., 1:]])


def _read_correlation(x: np.ndarray) -> np.ndarray:
    return (x.prod(2).mean(1) / np.sqrt((x**2).mean(1).prod(1)) + 0.85) / 1.7


def _gap(level: np.ndarray) -> np.ndarray:
    return np.sqrt(0.55 + 0.43 * level)


def _split(normals: np.ndarray, level: np.ndarray, rng: Generator) -> np.ndarray:
    """Two camps that draw apart, with a mean of 0 and a variance of 1 throughout."""
    camps = 2 * rng.integers(2, size=normals.shape, dtype=np.int8) - 1
    return _gap(level) * camps + np.sqrt(1 - _gap(level) ** 2) * normals


def _read_split(x: np.ndarray) -> np.ndarray:
    levels = np.linspace(-0.3, 1.04, 60)
    expected = -np.cos(np.pi * _gap(levels)) * np.exp(np.pi**2 * (_gap(levels) ** 2 - 1) / 2)
    return np.interp(-np.cos(np.pi * x).mean((1, 2)), expected, levels)


DISPLAYS = {
    "mean": Display(lambda x, level, _: x + 3 * level, lambda x: x.mean((1, 2)) / 3),
    "spread": Display(
        lambda x, level, _: x * (0.5 + 1.75 * level),
        lambda x: (np.sqrt((x**2).mean((1, 2))) - 0.5) / 1.75,
    ),
    "share": Display(
        lambda x, level, rng: rng.random(x.shape, "f") < 0.06 + 0.8 * level,
        lambda x: (x.mean((1, 2)) - 0.06) / 0.8,
    ),
    "skewed": Display(
        lambda x, level, _: np.exp(0.6 * x + 1.8 * level), lambda x: np.log(x).mean((1, 2)) / 1.8
    ),
    "correlation": Display(_correlate, _read_correlation, width=2),
    "shape": Display(_split, _read_split),
}
_SIGNALS = {"moments": list(DISPLAYS)[:4], "embedding": list(DISPLAYS)[4:]}


class Survey:
    """Each shown coordinate has its own columns. Of the rest, some drift and some are plain noise."""

    def __init__(self, traits: Traits, rng: Generator) -> None:
        self.agents, size = traits.agents, traits.dimensions
        shown = [each for each in range(size) if not (traits.hidden and each == 1)]
        names = _SIGNALS[traits.signal]
        self.names = [names[each % len(names)] for each in rng.integers(4, size=5)[shown]]
        self.displays = [DISPLAYS[name] for name in self.names]

        # Wear leaks into the core's columns, so the core cannot be read without it.
        view, offset, leaks = np.eye(size), np.full(size, 0.5), rng.uniform(-0.4, 0.4, (3, 2))
        view[2:, :2], offset[:2] = leaks[: size - 2], 0.1 * (size > 2)
        view[:2, :2] *= 1 - 2 * offset[0]
        self.view, self.offset = view[:, shown], offset[shown]

        ends = np.cumsum([each.width for each in self.displays])
        self.columns = max(traits.columns, ends[-1])
        *self.places, spare = np.split(rng.permutation(self.columns), ends)
        self.drifting = spare[: self.columns // 4]
        self.memory = rng.choice([0, 0.7, 0.95], len(self.drifting))
        self.units = (10 ** rng.uniform(-2, 4, self.columns)).astype("f")

    def levels(self, point: np.ndarray) -> np.ndarray:
        return (point @ self.view + self.offset).clip(0, 1)

    def wander(self, means: np.ndarray | None, runs: int, rng: Generator) -> np.ndarray:
        """The drifting columns' next means. They start from None."""
        fresh = 0.7 * rng.standard_normal((runs, len(self.drifting)))
        return fresh if means is None else self.memory * means + np.sqrt(1 - self.memory**2) * fresh

    def draw(self, point: np.ndarray, means: np.ndarray, rng: Generator) -> np.ndarray:
        """(runs, agents, columns)"""
        agents = rng.standard_normal((len(point), self.agents, self.columns), "f")
        agents[..., self.drifting] += means[:, None].astype("f")
        levels = self.levels(point).T.astype("f")[..., None, None]
        for display, place, level in zip(self.displays, self.places, levels, strict=True):
            agents[..., place] = display.show(agents[..., place], level, rng)
        agents *= self.units
        return agents

    def read(self, agents: np.ndarray) -> np.ndarray:
        """(runs, shown) estimates of the levels."""
        pairs = zip(self.displays, self.places, strict=True)
        return np.stack([each.read(agents[..., at] / self.units[at]) for each, at in pairs], 1)

    @cached_property
    def _errors(self) -> np.ndarray:
        rng, levels = np.random.default_rng(0), _LEVELS.repeat(100)
        errors = []
        for each in self.displays:
            normals = rng.standard_normal((len(levels), self.agents, each.width), "f")
            readings = each.read(each.show(normals, levels[:, None, None], rng))
            errors.append((readings - levels).reshape(len(_LEVELS), -1))
        return np.sqrt(np.square(errors).mean(2))

    def error(self, levels: np.ndarray) -> np.ndarray:
        """The root mean square error of readings at these levels."""
        pairs = zip(levels.T, self._errors, strict=True)
        return np.stack([np.interp(level, _LEVELS, errors) for level, errors in pairs], 1)
