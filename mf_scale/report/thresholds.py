"""Decision lists of a few thresholds that have the least regret, by a local search."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import permutations, product

import numpy as np
from scipy.sparse import csr_array

from mf_scale.estimators.rule import Condition, first_that_holds
from mf_scale.report.traits import Trait

Conditions = tuple[tuple[Condition, ...], ...]  # Those of each clause. The last has none.
Score = Callable[[np.ndarray], np.ndarray]

_MOST_THRESHOLDS, _MOST_TRAITS, _MOST_ACTIONS = 3, 6, 8
_BINS, _ROUGH_BINS = 64, 16
_LEAST_EXPLAINED = 0.01  # Of the variance that other traits leave.
_SLACK = 0.002  # The unit of what plainer words may lose, as a share of the best constant action's regret.


def relevant(traits: list[Trait], regrets: np.ndarray, runs: np.ndarray) -> list[Trait]:
    """Those that an additive model of the actions' gains needs, by forward selection.

    Each half of the runs checks the other, as a column that drifts can match one run by chance.
    """
    weights, chosen = np.ones(len(runs)), list[int]()
    gains, traits = _gains(regrets, weights)[:, 1:], [each for each in traits if each.varies]
    if not traits or not gains.size:
        return []
    targets = (gains - gains.mean(axis=0)) / gains.std(axis=0)
    bins = min(_ROUGH_BINS, len(runs) // _ROUGH_BINS + 2)
    halves = np.eye(2)[np.unique(runs, return_inverse=True)[1] % 2][:, :, None]
    members = _binned(traits, bins)[1]
    counts = (members @ halves[:, :, 0])[:, :, None]
    while len(chosen) < _MOST_TRAITS:
        sums = members @ (halves * targets[:, None]).reshape(len(runs), -1)
        sums = sums.reshape(len(counts), 2, -1)
        others = (sums / (counts + 1))[:, ::-1]
        explained = (others * (2 * sums - counts * others)).reshape(len(traits), -1).sum(axis=1)
        explained[chosen] = 0
        if explained.max() <= _LEAST_EXPLAINED * np.square(targets).sum():
            break
        chosen.append(best := int(explained.argmax()))
        own = slice(best * bins, (best + 1) * bins)
        means = sums[own].sum(axis=1) / counts[own].sum(axis=1).clip(min=1)
        targets = targets - members[own].T @ means
    return [traits[each] for each in chosen]


class Search:
    """For (n, A) `regrets` of rows that count by their `weights`. Each clause takes its best action."""

    def __init__(self, traits: list[Trait], regrets: np.ndarray, weights: np.ndarray) -> None:
        self._traits, self.weights, gains = traits, weights, _gains(regrets, weights)
        self._values = {(each.statistic, each.column): each.values for each in traits}
        self._terms: dict[Score, np.ndarray] = {
            score: weights[:, None] * np.column_stack([np.ones(len(gains)), targets])
            for score, targets in ((_best_gain, gains), (_explained, gains.clip(min=0)))
        }
        self._slack = _SLACK * (weights @ regrets).min()
        self._grown, self._loss = cache(self._grow), cache(self._lose)
        if traits:
            self._edges, self._members = _binned(traits, _BINS)

    def places(self, clauses: Conditions) -> np.ndarray:
        return first_that_holds(clauses, lambda each: self._values[each[:2]], len(self.weights))

    def candidates(self) -> Iterator[Conditions]:
        """The best list with each number of thresholds."""
        best: Conditions = ((),)
        yield (guess := best)
        for _ in range(_MOST_THRESHOLDS if self._traits else 0):
            guess = min(self._grown(guess, _explained))[1]
            starts = min(self._grown(best, _best_gain))[1], guess
            yield (best := min(map(self.polished, starts), key=self._loss))

    def polished(self, clauses: Conditions) -> Conditions:
        """Swap one condition for another, anywhere in the list, for as long as that helps."""
        shorter = (_replaced(clauses, each) for each in sum(clauses, ()))
        swaps = (swap for each in shorter for swap in self._grown(each, _best_gain))
        best = min(swaps, default=(0, clauses))[1]
        return self.polished(best) if self._loss(best) < self._loss(clauses) else clauses

    def plainest(self, clauses: Conditions) -> Conditions:
        """With round thresholds and few words, and with the most common case left for the end."""
        for each in sum(clauses, ()):
            clauses = self._rounded(each, clauses)

        def cost(own: Conditions) -> float:
            words = sum(map(len, own)) + len(own) / 2
            return self._loss(own) + self._slack * words

        forms = [*_arrangements(sum(clauses, ()))]
        least = min(map(cost, forms)) + 1e-6 * self._slack
        ties = [each for each in forms if cost(each) <= least]
        return max(ties, key=lambda each: np.count_nonzero(self.places(each) == len(each) - 1))

    def _sums(self, places: np.ndarray, count: int, score: Score) -> np.ndarray:
        return (np.arange(count)[:, None] == places) @ self._terms[score]

    def _lose(self, clauses: Conditions) -> float:
        return -_best_gain(self._sums(self.places(clauses), len(clauses), _best_gain)).sum()

    def _grow(self, clauses: Conditions, score: Score) -> list[tuple[float, Conditions]]:
        """Minus the score and the list, for the best further condition of each side in each place."""
        joined = [(clauses, place) for place in range(len(clauses) - 1)]
        added = [((*clauses[:k], (), *clauses[k:]), k) for k in range(len(clauses))]
        found, terms = [], self._terms[score]
        for base, place in joined + added:
            failing = self.places(base[:place] + base[place + 1 :])
            failing += failing >= place
            is_at_stake, sums = self.places(base) == place, self._sums(failing, len(base), score)
            # Where the condition holds, a row leaves its later clause for this one.
            moves = np.zeros((len(base), *self._edges.shape, terms.shape[1]))
            for later in range(place + 1, len(base)):
                binned = self._members @ (terms * (is_at_stake & (failing == later))[:, None])
                moves[later] = -binned.reshape(moves.shape[1:]).cumsum(axis=1)
            moves[place] = -moves.sum(axis=0)
            for is_above, moved in ((True, moves[:, :, -1:] - moves), (False, moves)):
                scores = score(sums[:, None, None] + moved).sum(axis=0)
                number, edge = np.unravel_index(scores.argmax(), scores.shape)
                trait, threshold = self._traits[number], float(self._edges[number, edge])
                own = (*base[place], Condition(trait.statistic, trait.column, is_above, threshold))
                found.append((-scores.max(), (*base[:place], own, *base[place + 1 :])))
        return found

    def _rounded(self, old: Condition, clauses: Conditions) -> Conditions:
        def moved(threshold: float) -> Conditions:
            return _replaced(clauses, old, old._replace(threshold=float(f"{threshold:.13g}")))

        values = np.unique(self._values[old[:2]])
        middles, at = (values[1:] + values[:-1]) / 2, values.searchsorted(old.threshold)
        reach = len(values) // _BINS + 1  # The search tried only the bins' edges.
        best = min(middles[max(at - reach, 0) : at + reach], key=lambda k: self._loss(moved(k)))
        most, forms = (
            self._loss(moved(best)) + 2 * self._slack,
            map(moved, _roundings(best, values)),
        )
        return next((each for each in forms if self._loss(each) <= most), moved(best))


def _gains(regrets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Over the best constant action. It is first, and each other column adds most to those before."""
    chosen = [int((weights @ regrets).argmin())]
    while len(chosen) < _MOST_ACTIONS:
        added = weights @ (regrets[:, chosen].min(axis=1, keepdims=True) - regrets).clip(min=0)
        if not added.any():
            break
        chosen.append(int(added.argmax()))
    return regrets[:, chosen[:1]] - regrets[:, chosen]


def _best_gain(sums: np.ndarray) -> np.ndarray:
    """From (..., 1 + A) sums of the weights and of the weighted gains."""
    return np.maximum.reduce(np.moveaxis(sums[..., 1:], -1, 0).copy())


def _explained(sums: np.ndarray) -> np.ndarray:
    """A regression tree's score. It finds thresholds that gain only together, as on a clock."""
    return np.square(sums[..., 1:]).sum(axis=-1) / sums[..., 0].clip(min=1e-9)


def _binned(traits: list[Trait], bins: int) -> tuple[np.ndarray, csr_array]:
    """(traits, bins) the bins' upper edges, and (traits * bins, n) ones for the rows in each."""
    table = np.array([each.values for each in traits])
    edges = np.sort(table)[:, (np.arange(1, bins + 1) * table.shape[1] - 1) // bins]
    places = np.array([*map(np.searchsorted, edges, table)]).T + bins * np.arange(len(traits))
    entries = np.ones(places.size), places.ravel(), np.arange(0, places.size + 1, len(traits))
    return edges, csr_array(entries, (len(places), edges.size)).T


def _replaced(clauses: Conditions, old: Condition, *new: Condition) -> Conditions:
    kept = (sum((new if each is old else (each,) for each in own), ()) for own in clauses)
    return (*filter(None, kept), ())


def _arrangements(conditions: tuple[Condition, ...]) -> Iterator[Conditions]:
    """All the lists that can be made of some of these thresholds."""
    yield ((),)
    for count in range(1, len(conditions) + 1):
        sides, breaks = product((True, False), repeat=count), product((0, 1), repeat=count - 1)
        for order, are_above, steps in product(permutations(conditions, count), sides, breaks):
            clauses: list[tuple[Condition, ...]] = [()] * (sum(steps) + 2)
            for k, each in enumerate(order):
                clauses[sum(steps[:k])] += (each._replace(is_above=are_above[k]),)
            yield tuple(clauses)


def _roundings(threshold: float, values: np.ndarray) -> Iterator[float]:
    """Its neighbours among the multiples of ... 10, 5, 1, 0.5 ..., the roundest and nearest first."""
    first = int(np.ceil(np.log10(np.abs(values).max())))
    for power, factor in product(range(first, first - 13, -1), (1, 0.5)):
        step = factor * 10.0**power
        multiples = (np.floor(threshold / step) + np.arange(2)) * step
        yield from multiples[np.abs(multiples - threshold).argsort(kind="stable")]
