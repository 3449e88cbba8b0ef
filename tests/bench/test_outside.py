"""The harness for outside simulators, on one whose answers are known. Then those that are installed."""

import re

import numpy as np
import pytest

from bench import cache, outside
from bench.simulators.batteries import RATES, Batteries
from bench.simulators.epidemic import Epidemic
from bench.simulators.episodes import STEPS, follow, run, tune


class Guessing:
    """The reward is 1 for naming the third of [0, 3] in which the agents stand."""

    HABIT, GRID = (0.25, 2.75), ((0.5, 1, 1.5), (1.5, 2, 2.5))

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def look(self):
        self.place = self.rng.uniform(0, 3)
        return self.place + 0.1 * self.rng.standard_normal((30, 1)), [self.rng.random()]

    def act(self, action):
        return float(action == int(self.place))

    @staticmethod
    def rule(settings, agents, context):
        return np.digitize(agents.mean((1, 2)), settings)


def test_tuning_finds_the_true_thresholds():
    assert tune(Guessing, range(3)) == (1, 2)


def test_the_table_holds_the_returns_that_theory_gives(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cache, "FOLDER", tmp_path)
    monkeypatch.setattr(outside, "TUNING", range(3))
    monkeypatch.setattr(outside, "LOGGING", {"habit": range(3, 9)})
    outside.compare(Guessing, "guessing")
    row = re.search(r"\| habit .*", capsys.readouterr().out)[0]
    operator, tuned, fitted, gain, _ = map(float, re.findall(r"(\S+) ±", row))
    assert operator / STEPS == pytest.approx(0.85 * 0.5 + 0.15 / 3, abs=0.03)
    assert tuned / STEPS == pytest.approx(1, abs=0.03)
    assert fitted > operator
    assert gain == pytest.approx(fitted - operator, abs=0.02)


def test_a_missing_simulator_is_met_with_how_to_install_it():
    with pytest.raises(SystemExit, match=r"(?s)not installed.*pip install"):
        outside.report("no-such-simulator")


def test_the_batteries_match_citylearns_own_step():
    pytest.importorskip("citylearn")
    ours, theirs = Batteries(0), Batteries(0).env
    for action in [1] * 8 + [0] * 4 + [2] * 6:
        reward = ours.act(action)
        seen, imports, *_ = theirs.step([[RATES[action]]] * len(theirs.buildings))
        seen = dict(zip(theirs.observation_names[0], np.transpose(seen), strict=True))
        columns = [
            seen[n] for n in ("non_shiftable_load", "solar_generation", "electrical_storage_soc")
        ]
        assert ours.look()[0] == pytest.approx(np.transpose(columns))
        assert ours.look()[1] == [seen["hour"][0]]
        assert reward == pytest.approx(np.mean(imports * seen["electricity_pricing"]), abs=1e-6)


def test_the_epidemic_follows_its_seed_and_yields_to_orders():
    pytest.importorskip("starsim")
    alone, beside = (follow(Epidemic, Epidemic.HABIT, range(count)) for count in (1, 2))
    assert alone.rewards[0].tolist() == beside.rewards[0].tolist()
    mixed = run(Epidemic, lambda *_: [0, 0, 2, 2], range(4)).agents[..., 0].mean((1, 2))
    assert mixed[:2].min() > 2 * mixed[2:].max()
