"""What a release saved opens, answers the same, and resumes."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mf_scale as mf
from mf_scale.storage.archive import FORMAT_VERSION, read_archive
from mf_scale.storage.migrate import migrate
from mf_scale.storage.trees import digest
from tests import alarms, samples
from tests.control import roads
from tests.saved import cases

SAVED = Path(cases.__file__).parent
V1 = SAVED / "v1"

# These logs are tiny, and are meant to be. The Q of "levers" ran to its bound when it was recorded.
pytestmark = [
    alarms.few_agents,
    alarms.rare_actions,
    pytest.mark.filterwarnings(
        "ignore:A clock among the columns",
        "ignore:Most episodes are flagged terminal",
        "ignore:populations has no column 'run'",
        "ignore:Q ran to its bound",
        "ignore:The policy may be poor. half of the log",
    ),
]


@pytest.fixture(params=sorted(SAVED.glob("v*")), ids=lambda folder: folder.name)
def folder(request):
    return request.param


def stopped(kind):
    return [
        pytest.param(path, id=f"{path.parts[-3]}-{path.name}")
        for path in sorted(SAVED.glob(f"v*/{kind}/*"))
    ]


def test_every_format_has_samples():
    found = {folder.name for folder in SAVED.glob("v*")}
    expected = {f"v{k + 1}" for k in range(FORMAT_VERSION)}
    assert found == expected, "run python -m tests.saved.record"


def assert_answers(folder, name, model, source, atol):
    recorded = json.loads((folder / "answers.json").read_text())[name]
    assert_same(cases.answers(folder, model, source), recorded, atol)


def assert_drives_as_well(name, model):
    """By the true reward of the drivers in `roads`, whose x was logged only as low or high."""
    x = 0.25 + 0.5 * pd.read_csv(V1 / "agents.csv").x[:20]
    recorded = json.loads((V1 / "answers.json").read_text())[name]
    new, old = (
        np.array(each["values"])[:, 0] for each in (cases.answers(V1, model, "agents"), recorded)
    )
    assert new.mean() <= 0.4 + 1e-9
    assert np.mean(new * (1 - new.mean() - x)) >= np.mean(old * (1 - old.mean() - x))


def assert_same(found, recorded, atol):
    for key, expected in recorded.items():
        if np.asarray(expected).dtype.kind == "f":
            assert_allclose(found[key], expected, atol=atol, rtol=0, err_msg=key)
        else:
            assert found[key] == expected


@pytest.mark.parametrize("name", cases.MODELS)
def test_a_model_answers_the_same(folder, name):
    model = mf.load(folder / "models" / f"{name}.mf")
    assert_answers(folder, f"models/{name}", model, cases.MODELS[name][2], atol=2e-5)


@pytest.mark.parametrize("path", stopped("controllers"))
def test_a_controller_goes_on_where_it_stopped(path):
    recorded = json.loads((path.parents[1] / "answers.json").read_text())
    found = cases.controller_answers(mf.load(path), path.stem, 2)
    assert_same(found, recorded[f"controllers/{path.stem}"], atol=2e-5)


@pytest.mark.parametrize("name", [name for name in cases.MODELS if "embedding" not in name])
@pytest.mark.parametrize(
    "folder", [SAVED / f"v{k}" for k in range(1, FORMAT_VERSION)], ids=lambda folder: folder.name
)
def test_an_older_models_settings_repeat_its_fit(folder, name):
    kind, _, source = cases.MODELS[name]
    settings = mf.load(folder / "models" / f"{name}.mf").settings_
    settings.pop("gamma", None)
    with cases.sized_for(name):
        refitted = cases.fit(folder, kind, settings | {"device": "cpu"}, source)
    if folder == V1 and settings.get("view") == "latent":  # Its dynamics were fitted another way.
        for key in ("backup", "view", "outer", "ridge", "pessimism"):
            assert refitted.settings_[key] == settings[key]
        assert np.isfinite(cases.answers(folder, refitted, source)["q_values"]).all()
    elif folder == V1 and name == "control":  # Its rule was planned another way.
        assert_drives_as_well(f"models/{name}", refitted)
    else:
        assert_answers(folder, f"models/{name}", refitted, source, atol=1e-3)


@pytest.mark.parametrize(
    "name", [*map("models/{}".format, cases.MODELS), *map("batches/{}".format, cases.BATCHES)]
)
def test_opening_and_saving_loses_nothing(folder, name, tmp_path):
    def leaves(node, place=()):
        if not isinstance(node, dict | list):
            return {} if "device" in place else {place: digest({"leaf": node})}
        entries = node.items() if isinstance(node, dict) else enumerate(node)
        return {k: v for key, each in entries for k, v in leaves(each, (*place, key)).items()}

    mf.load(folder / f"{name}.mf").save(tmp_path / "again.mf")
    saved, again = (
        leaves([*read_archive(path)]) for path in (folder / f"{name}.mf", tmp_path / "again.mf")
    )
    assert {place: again.get(place) for place in saved} == saved


@pytest.mark.parametrize("name", ["fourier", "relu", "exact", "table"])
def test_a_batch_can_be_fitted(folder, name):
    kind, options, source = cases.BATCH_FITS[f"batch_{name}"]
    model = cases.fit(folder, kind, options, source)
    assert_answers(folder, f"fits/batch_{name}", model, source, atol=1e-3)


@pytest.mark.parametrize("path", stopped("fits"))
def test_a_stopped_fit_finishes_and_says_what_it_redoes(path, tmp_path, recwarn):
    folder, (kind, _, source) = path.parents[1], (case := cases.STOPPED_FITS[path.name])
    checkpoint = shutil.copytree(path, tmp_path / "work")
    shards = {
        each: each.stat().st_mtime_ns
        for each in [*checkpoint.glob("[es]*/*.mf"), *checkpoint.glob("*/embed.mf")]
    }
    with cases.sized_for(path.name):
        model = cases.fit(folder, *case, checkpoint=checkpoint)
        assert shards == {each: each.stat().st_mtime_ns for each in shards}
        said = [str(each.message) for each in recwarn if each.category is mf.FallbackWarning]
        if folder == V1 and kind == "MeanFieldControl":
            assert [re.search("the (.*) is done again", each)[1] for each in said] == [
                "search for indices",
                "regression on all steps",
            ]
            # The kept sums give today's model, whose rule is as good as the release's.
            fits = model, cases.fit(folder, *case)
            assert_allclose(
                *(each.fitted_.planned.planner.model.weights for each in fits), atol=1e-3
            )
            assert_drives_as_well(f"fits/{path.name}", model)
        elif folder == V1:
            assert [re.search("the (.*) is done again", each)[1] for each in said] == [
                "tuning",
                "iteration",
            ]
            found, expected = (
                cases.answers(folder, each, source) for each in (model, cases.fit(folder, *case))
            )
            assert_same(found, expected, atol=1e-3)
        else:
            assert not said
            assert kind != "MFFQI" or model.summary()["job"]["resumed_at_step"] >= 3
            assert_answers(folder, f"fits/{path.name}", model, source, atol=1e-3)


@pytest.mark.parametrize("path", stopped("embeddings"))
def test_a_stopped_embedding_resumes(path, tmp_path):
    folder, checkpoint = path.parents[1], shutil.copytree(path, tmp_path / "work")
    (finished,) = checkpoint.glob("embedding/populations-*")
    written, options = finished.stat().st_mtime_ns, cases.STOPPED_EMBEDDINGS[path.name]
    batch = mf.embed(cases.read(folder, "arrays"), **cases.SMALL | options, checkpoint=checkpoint)
    assert finished.stat().st_mtime_ns == written
    model = cases.policy(cases.LOG | cases.GIVEN).fit(batch)
    assert_answers(folder, f"fits/batch_{path.name}", model, "arrays", atol=1e-3)


@pytest.mark.parametrize(
    ("name", "option", "used"),
    [
        ("defaults", "auto", "log"),
        ("given_ridge", "log", "log"),
        ("latent_context", "auto", "dynamics"),
    ],
)
def test_a_model_from_before_the_option_names_its_backup(name, option, used):
    model = mf.load(V1 / "models" / f"{name}.mf")
    assert model.backup == option
    assert model.settings_["backup"] == model.summary()["model"]["backup"] == used


@pytest.mark.parametrize(("has_missing", "keeps"), [([True, True], True), ([True, False], False)])
def test_the_first_models_count_empty_rows_if_they_could_have_learned_from_them(has_missing, keeps):
    schema = {"state": [{"has_missing": each} for each in has_missing]}
    for more, expected in ({}, keeps), ({"keeps_empty_rows": False}, False):
        tree = migrate({"kind": "MeanEmbedding", "fitted": {"schema": schema | more}}, 1)
        assert tree["fitted"]["schema"]["keeps_empty_rows"] == expected


def test_the_first_samples_of_version_1_open():
    recorded = json.loads((V1 / "expected.json").read_text())
    probes = mf.Populations(recorded["probes"], context=recorded["context"])
    for name in ("policy", "denoised", "exact", "deep_sets", "paper"):
        policy = mf.load(V1 / f"{name}.mf")
        assert_allclose(policy.q_values(probes), recorded[name], atol=1e-4)
        assert policy.actions_.tolist() == ["down", "hold", "up"]
    assert_allclose(mf.load(V1 / "ridge.mf").predict(probes), recorded["ridge"], atol=1e-4)
    embedding = mf.load(V1 / "embedding.mf")
    assert_allclose(embedding.transform(probes), recorded["embedding"], atol=1e-5)
    refitted = mf.MFFQI(**policy.settings_).fit(mf.load(V1 / "batch.mf"))
    assert_allclose(refitted.q_values(probes), recorded["paper"], atol=1e-4)
    decisions = vars(mf.load(V1 / "table.mf").decide(recorded["table_probes"]))
    for name, column in recorded["table"].items():
        assert decisions[name].tolist() == pytest.approx(column, abs=1e-4)


def test_the_first_checkpoint_of_version_1_is_upgraded_once(tmp_path, probes):
    checkpoint = shutil.copytree(V1 / "checkpoint", tmp_path / "checkpoint")
    data = mf.Transitions(**np.load(V1 / "checkpointed.npz"))
    model = mf.MFFQI(0.5, **samples.CHECKPOINTED)
    with pytest.warns(mf.FallbackWarning, match="from an earlier release"):
        resumed = model.fit(data, checkpoint=checkpoint).q_values(probes)
    assert model.summary()["job"]["shards"] == {"embedded": 0, "resumed": 2}
    assert_allclose(resumed, model.fit(data, checkpoint=checkpoint).q_values(probes), atol=1e-3)
    assert_allclose(resumed, model.fit(data).q_values(probes), atol=1e-3)


@pytest.mark.parametrize(("changed", "cause"), [("rewards", "rewards"), ("next_states", "agents")])
def test_an_older_checkpoint_refuses_other_data(changed, cause, tmp_path):
    checkpoint = shutil.copytree(V1 / "checkpoint", tmp_path / "checkpoint")
    log = dict(np.load(V1 / "checkpointed.npz"))
    data = mf.Transitions(**log | {changed: log[changed] + 1})
    with pytest.raises(mf.InputError, match=f"differs in .*{cause}"):
        mf.MFFQI(0.5, **samples.CHECKPOINTED).fit(data, checkpoint=checkpoint)
    assert (checkpoint / "fit" / "setting.mf").exists()


@pytest.mark.parametrize("column", ["gain", "x"])
def test_an_older_checkpoint_of_agents_notices_a_cell_that_it_never_sampled(column, tmp_path):
    checkpoint = shutil.copytree(V1 / "fits" / "control", tmp_path / "work")
    table = pd.read_csv(V1 / "agents.csv")
    table.loc[2, column] = 1 - table.loc[2, column]
    model = mf.MeanFieldControl(0.5, **cases.MODELS["control"][1])
    with pytest.raises(mf.InputError, match="differs in the data's cells"):
        model.fit(mf.read_table(table, **roads.ROLES), checkpoint)


def test_a_model_with_the_latent_view_answers_the_same():
    model, probes = mf.load(V1 / "latent.mf"), np.load(V1 / "latent.npz")
    assert "embedding" in model.summary()["why"]["view"]
    assert_allclose(model.q_values(probes["populations"]), probes["q_values"], atol=2e-5)
    assert_allclose(model.decide(probes["populations"]).uncertainty, probes["sd"], atol=2e-5)


@pytest.mark.parametrize("name", ["levers", "kernel_ridge", "classifier", "control"])
def test_the_later_kinds_of_model_answer_the_same(name):
    model, probes = mf.load(V1 / f"{name}.mf"), np.load(V1 / "later_kinds.npz")
    sets = probes["populations"]
    answers = {
        "levers": lambda: [model.q_values(sets, steps_left=2), model.q_values(sets)],
        "kernel_ridge": lambda: model.predict(sets[:, 0], return_std=True),
        "classifier": lambda: model.predict_proba(sets),
        "control": lambda: model.predict_proba(sets[:, :, :1] > 0),
    }
    assert_allclose(answers[name](), probes[name], atol=2e-5)
