"""Real trials, and synthetic ones whose effects are known.

The real ones are read from bench-results/trials, which you fill:

- social.rda: data/social.rda of github.com/kosukeimai/qss-package. Gerber, Green and Larimer (2008)
  sent voters one of three letters, or none. The outcome is whether they voted.
- hillstrom.csv: Kevin Hillstrom's MineThatData e-mail challenge (2008), as in data/hillstrom of
  github.com/W-Tran/uplift-modelling. Customers got one of two e-mails, or none. The outcome is a visit.
- welfare-small.csv: from github.com/junlong-feng/econ5280, which has it from Athey and Wager's extract
  of NORC's General Social Survey. People were asked about "assistance to the poor", or "welfare". The
  outcome is that they did not find the spending too high.
"""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

FOLDER = Path(__file__).parents[1] / "bench-results" / "trials"
_NEW_PEOPLE = 20_000


class Trial(NamedTuple):
    """Arm 0 is no treatment. Each other arm costs the same."""

    states: np.ndarray
    arms: np.ndarray
    outcomes: np.ndarray
    clusters: np.ndarray

    def take(self, rows: np.ndarray) -> "Trial":
        return Trial(*(part[rows] for part in self))


def _from_table(
    states: pd.DataFrame, arms: pd.Series, control: object, outcomes: pd.Series
) -> Trial:
    codes = pd.Index([control, *sorted(set(arms) - {control})]).get_indexer(arms)
    columns = pd.get_dummies(states, drop_first=True).to_numpy(float)
    return Trial(columns, codes, outcomes.to_numpy(float), np.arange(len(codes)))


def _voters(path: Path) -> Trial:
    import rdata  # Only this benchmark needs it.

    with warnings.catch_warnings(action="ignore"):  # Of R classes that only describe the columns.
        table = rdata.read_rda(path)["social"]
    states = table[["sex", "yearofbirth", "primary2004", "hhsize"]]
    trial = _from_table(states, table.messages, "Control", table.primary2006)
    # Whole households got a letter. They have no number, but their members are in adjacent rows.
    households = np.cumsum(1 / table.hhsize.to_numpy(float)).round(4)
    return trial._replace(clusters=np.ceil(households).astype(int) - 1)


def _customers(path: Path) -> Trial:
    table = pd.read_csv(path)
    states = table[["recency", "history", "mens", "womens", "zip_code", "newbie", "channel"]]
    return _from_table(states, table.segment, "No E-Mail", table.visit)


def _respondents(path: Path) -> Trial:
    table = pd.read_csv(path, dtype={"marital": "category"})
    states = table[["age", "polviews", "income", "educ", "marital", "sex"]]
    return _from_table(states, table.D, 0, 1 - table.Y)


READERS = {"social.rda": _voters, "hillstrom.csv": _customers, "welfare-small.csv": _respondents}

_EFFECTS = {
    "linear": lambda z: z[:, :3] @ [1, 0.6, 0.3],
    "threshold": lambda z: 1.0 * (z[:, 0] > 0.6),
    "bump": lambda z: np.exp(-((z[:, 0] - 0.4) ** 2) - z[:, 1] ** 2 / 2),
    "interaction": lambda z: z[:, 0] * z[:, 1],
}
# From a normal draw to a column as it is recorded.
_COLUMNS = (
    lambda u: 45 + 15 * u,
    lambda u: 100 * np.exp(u),
    lambda u: 1.0 * (u > 0.5),
    lambda u: np.clip(np.rint(3 + 1.2 * u), 1, 5),
)


class Synthetic(NamedTuple):
    """A trial, and new people with the true effect of each arm on them."""

    trial: Trial
    people: np.ndarray
    effects: np.ndarray
    budget: float
    shape: str
    outcome: str
    is_confounded: bool


def synthetic(seed: int) -> Synthetic:
    rng = np.random.default_rng(seed)
    size, width = int(2000 * 25 ** (rng.random() ** 2)), int(rng.integers(5, 31))
    count, treatments = size + _NEW_PEOPLE, rng.choice([1, 1, 2])
    # Successive seeds take each shape, kind of outcome and kind of assignment in turn.
    shape, outcome = list(_EFFECTS)[seed % 4], ("normal", "binary", "skewed")[seed % 3]
    is_confounded = seed % 5 < 2

    draws = rng.normal(size=(count, width + 2))
    draws = _standard(draws[:, 2:] + draws[:, :2] @ rng.normal(0, 0.5, (2, width)))
    kinds = rng.integers(len(_COLUMNS), size=width)
    states = np.column_stack([_COLUMNS[k](u) for k, u in zip(kinds, draws.T, strict=True)])
    causes = np.where(kinds < 2, draws, _standard(states))  # All of them show in the columns.

    z = rng.permutation(causes, axis=1)
    base = _standard(np.sin(2 * z[:, 0]) + abs(z[:, 1]) + z[:, 2] * z[:, 3] / 2 + z[:, 4])
    lifts = [np.zeros(count)]
    for _ in range(treatments):
        varying = _standard(_EFFECTS[shape](rng.permutation(causes, axis=1)))
        lifts.append(rng.uniform(0.1, 0.4) * (varying + rng.uniform(-0.3, 1)))
    scores = rng.uniform(0.3, 1.5) * base[:, None] + np.column_stack(lifts)
    if outcome == "binary":
        means = expit(1.5 * scores - rng.uniform(0, 2))
        outcomes = 1.0 * (rng.random(means.shape) < means)
    elif outcome == "skewed":
        means = np.exp(np.tanh(scores / 3) * 2)
        outcomes = rng.exponential(means)
    else:
        means, outcomes = scores, rng.normal(scores)

    lean = is_confounded * np.tanh(base + z[:, 1] / 2)
    logits = (np.arange(1 + treatments) > 0) * (rng.uniform(-1.5, 0) + 1.5 * lean[:, None])
    arms = rng.multinomial(1, softmax(logits, 1)).argmax(1)
    rows = np.arange(size)
    trial = Trial(states[rows], arms[rows], outcomes[rows, arms[rows]], rows)
    effects, budget = (means - means[:, :1])[size:], float(rng.choice([0.05, 0.1, 0.2, 0.4]))
    return Synthetic(trial, states[size:], effects, budget, shape, outcome, is_confounded)


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(0)) / values.std(0)
