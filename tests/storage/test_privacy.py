"""No file holds an agent's row, in any units, unless predictions need it."""

from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import mf_scale as mf
from mf_scale.control import search
from mf_scale.storage.archive import read_archive
from tests import alarms

RNG = np.random.default_rng(0)
# Age and a heavy-tailed income. Everyone is seen, unchanged, at about half of the steps.
PEOPLE = np.c_[RNG.uniform(18, 90, 200), 3e4 * RNG.lognormal(size=200)]
STATES = PEOPLE[RNG.permuted(np.tile(np.arange(200), (60, 1)), axis=1)[:, :100]]
ACTIONS, Y = RNG.integers(2, size=60), STATES[..., 0].mean(1)


def tables_in(path):
    arrays = load_file(path).values()
    tables = [each.reshape(-1, each.shape[-1]) for each in arrays if each.ndim > 1 and each.size]
    return [*tables, *(each.T for each in tables)]


def people_in(points, rows=PEOPLE):
    return int((np.abs(points[:, None] - rows).max(2) < 1e-6 * np.abs(rows).max(1)).any(0).sum())


def holds_people(path):
    """Whether two columns of a table hold someone's row, or pair up everyone's ranks."""
    pairing = PEOPLE[PEOPLE[:, 0].argsort(), 1].argsort()
    for table in tables_in(path):
        if table.shape[1] == 2 and people_in(table):
            return True
        for x, y in permutations(table.T[:4], 2):
            kept = np.unique(x, return_index=True)[1]
            if np.array_equal(y[kept].argsort(), pairing):
                return True
    return False


@pytest.mark.filterwarnings("ignore:The logging rule varied how many:mf_scale.DataWarning")
def test_a_per_agent_policy_and_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_EVALUATIONS", 2)
    actions = np.random.default_rng(1).random((60, 100)) < np.linspace(0.2, 0.8, 60)[:, None]
    data = mf.AgentTransitions(STATES, actions, actions * (STATES[..., 0] - 50), STATES)
    mf.MeanFieldControl(0).fit(data, tmp_path).save(tmp_path / "policy.mf")
    assert [holds_people(path) for path in tmp_path.rglob("*.mf")] == [False] * 7
    features = mf.load(tmp_path / "policy.mf").fitted_.features
    own = features.standardised(features.centre.new_tensor(PEOPLE)) * features.rates
    assert people_in(features.centres.numpy(), own.numpy()) == 0


def test_saving_an_older_policy_again_drops_its_agents(tmp_path):
    old = Path(__file__).parents[1] / "saved/v1/models/control.mf"
    mf.load(old).save(tmp_path / "again.mf")
    agents = load_file(old)["16"]  # The planner's.
    assert not any(np.array_equal(agents, each) for each in tables_in(tmp_path / "again.mf"))
    assert "agents" not in read_archive(tmp_path / "again.mf")[1]["fitted"]["planned"]["planner"]


@alarms.few_agents
def test_every_other_kind_of_file(tmp_path):
    data = mf.Transitions(STATES, ACTIONS, Y * ACTIONS, STATES[::-1])
    model = mf.MFFQI(0.5, features=16, backup="log").fit(data, tmp_path / "policy")
    (controller := model.controller()).step(STATES)
    saved = [
        model,
        controller,
        mf.embed(data, features=16, checkpoint=tmp_path / "batch"),
        mf.DistributionRidge(features=16).fit(STATES, Y, tmp_path / "ridge"),
        mf.DistributionClassifier(features=16).fit(STATES, ACTIONS),
        mf.MeanEmbedding(16).fit(STATES),
    ]
    for number, each in enumerate(saved):
        each.save(tmp_path / f"{number}.mf")
    mf.KernelRidge().fit(PEOPLE, PEOPLE[:, 0] % 9, checkpoint=tmp_path / "rows")
    assert not [path for path in tmp_path.rglob("*.mf") if holds_people(path)]


def test_kernels_on_rows_keep_only_those_that_they_need(tmp_path):
    def rows_kept(model):
        model.save(tmp_path / "model.mf")
        return max(len(each) for each in tables_in(tmp_path / "model.mf") if each.shape[1] == 2)

    weights = np.arange(200) % 2
    ridge = mf.KernelRidge({"name": "rbf", "lengthscale": [20, 2e4]}, 1e-3)
    assert rows_kept(ridge.fit(PEOPLE, PEOPLE[:, 0], weights)) == 100
    assert rows_kept(ridge.set_params(centers=16).fit(PEOPLE, PEOPLE[:, 0])) == 16
    exact = mf.MeanEmbedding("exact")
    assert rows_kept(exact.fit(mf.Populations(PEOPLE.reshape(4, 50, 2), weights=weights))) == 100
    exact.fit(PEOPLE.reshape(4, 50, 2)).save(tmp_path / "exact.mf")
    assert holds_people(tmp_path / "exact.mf")  # So the search does find them.
