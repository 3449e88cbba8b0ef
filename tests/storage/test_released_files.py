"""What a release saved opens, answers the same, and resumes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mf_scale as mf
from mf_scale.config import DEFAULTS
from mf_scale.storage.archive import FORMAT_VERSION, digest, read_archive
from tests import samples
from tests.saved import cases

SAVED = Path(cases.__file__).parent
V1 = SAVED / "v1"

# These logs are tiny, and are meant to be.
pytestmark = pytest.mark.filterwarnings("ignore::mf_scale.errors.DataWarning")


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="v{}".format)
def folder(request):
    return SAVED / f"v{request.param}"


def assert_answers(folder, name, model, source, atol):
    recorded = json.loads((folder / "answers.json").read_text())[name]
    found = cases.answers(folder, model, source)
    for key, expected in recorded.items():
        if np.asarray(expected).dtype.kind == "f":
            assert_allclose(found[key], expected, atol=atol, rtol=0, err_msg=key)
        else:
            assert found[key] == expected


@pytest.mark.parametrize("name", cases.MODELS)
def test_a_model_answers_the_same(folder, name):
    model = mf.load(folder / "models" / f"{name}.mf")
    assert_answers(folder, f"models/{name}", model, cases.MODELS[name][2], atol=2e-5)


@pytest.mark.parametrize("name", [name for name in cases.MODELS if "embedding" not in name])
def test_a_models_settings_repeat_its_fit(folder, name):
    kind, _, source = cases.MODELS[name]
    settings = mf.load(folder / "models" / f"{name}.mf").settings_
    settings.pop("gamma", None)
    with cases.sized_for(name):
        refitted = cases.fit(folder, kind, settings | {"device": "cpu"}, source)
    assert_answers(folder, f"models/{name}", refitted, source, atol=1e-3)


@pytest.mark.parametrize(
    "name", [*map("models/{}".format, cases.MODELS), *map("batches/{}".format, cases.BATCHES)]
)
def test_opening_and_saving_loses_nothing(folder, name, tmp_path):
    def contents(node):
        if isinstance(node, dict):
            return {key: contents(value) for key, value in node.items() if key != "device"}
        return list(map(contents, node)) if isinstance(node, list) else digest({"leaf": node})

    mf.load(folder / f"{name}.mf").save(tmp_path / "again.mf")
    (kind, tree), again = read_archive(folder / f"{name}.mf"), read_archive(tmp_path / "again.mf")
    if "options" in tree:  # Those that are newer than the file have their defaults.
        tree["options"] = {name: DEFAULTS[name] for name in again[1]["options"]} | tree["options"]
    assert (again[0], contents(again[1])) == (kind, contents(tree))


@pytest.mark.parametrize("name", cases.STOPPED_FITS)
def test_a_stopped_fit_resumes(folder, name, tmp_path):
    options, source = cases.STOPPED_FITS[name]
    checkpoint = shutil.copytree(folder / "fits" / name, tmp_path / "work")
    model = cases.policy(options).fit(cases.read(folder, source), checkpoint=checkpoint)
    job = model.summary()["job"]
    assert job["resumed_at_step"] == 3
    assert job["shards"] is None if "batch" in name else job["shards"]["embedded"] == 0
    assert_answers(folder, f"fits/{name}", model, source, atol=1e-3)


@pytest.mark.parametrize("name", cases.STOPPED_EMBEDDINGS)
def test_a_stopped_embedding_resumes(folder, name, tmp_path):
    checkpoint = shutil.copytree(folder / "embeddings" / name, tmp_path / "work")
    (finished,) = checkpoint.glob("embedding/populations-*")
    written, options = finished.stat().st_mtime_ns, cases.STOPPED_EMBEDDINGS[name]
    batch = mf.embed(cases.read(folder, "arrays"), **cases.SMALL | options, checkpoint=checkpoint)
    assert finished.stat().st_mtime_ns == written
    model = cases.policy(cases.GIVEN).fit(batch)
    assert_answers(folder, f"fits/batch_{name}", model, "arrays", atol=1e-3)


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


def test_the_first_checkpoint_of_version_1_resumes(tmp_path, probes):
    checkpoint = shutil.copytree(V1 / "checkpoint", tmp_path / "checkpoint")
    data = mf.Transitions(**np.load(V1 / "checkpointed.npz"))
    model = mf.MFFQI(0.5, **samples.CHECKPOINTED)
    resumed = model.fit(data, checkpoint=checkpoint).q_values(probes)
    assert model.summary()["job"]["shards"] == {"embedded": 0, "resumed": 2}
    assert model.summary()["job"]["resumed_at_step"] > 0
    assert_allclose(resumed, model.fit(data).q_values(probes), atol=1e-3)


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
