import errno
import fcntl
import pickle
import resource

import gpytorch
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file, save_file

import mf_scale as mf
from mf_scale.storage import archive
from tests import alarms, samples


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "policy.mf")
    return tmp_path / "policy.mf"


def test_a_policy_comes_back_whole(model, path, probes):
    loaded = mf.load(path)
    path.write_bytes(b"The loaded model must not depend on the file.")
    assert_array_equal(loaded.q_values(probes), model.q_values(probes))
    assert loaded.summary() == model.summary()
    assert loaded.settings_ == model.settings_
    assert loaded.get_params() == model.get_params()


@pytest.mark.parametrize("variant", ["default", "paper"])
def test_unusual_options_and_labels_come_back(tmp_path, probes, variant):
    log = samples.log()
    data = mf.Transitions(**log | {"actions": np.array(["é", "=1+1", "$tensor"])[log["actions"]]})
    model = mf.MFFQI(
        np.float32(0.5),
        variant=variant,
        features=np.int64(16),
        inner=gpytorch.kernels.MaternKernel(ard_num_dims=2),
        initial_q=torch.ones(90, 3),
        q_bounds=(-np.inf, 7),
        dtype=np.float64,
        device=torch.device("cpu"),
    ).fit(data)
    model.save(tmp_path / "policy.mf")
    loaded = mf.load(tmp_path / "policy.mf").set_params(device="cpu")
    assert_array_equal(loaded.predict(probes), model.predict(probes))
    assert_allclose(loaded.fit(data).q_values(probes), model.q_values(probes), atol=1e-12)


def test_the_other_estimators_come_back(tmp_path, probes):
    for estimator, method in (
        (mf.DistributionRidge(), "predict"),
        (mf.MeanEmbedding(), "transform"),
    ):
        estimator.fit(probes, probes.mean(axis=(1, 2))).save(tmp_path / "saved.mf")
        loaded = mf.load(tmp_path / "saved.mf")
        assert_array_equal(getattr(loaded, method)(probes), getattr(estimator, method)(probes))


def test_a_batch_embedded_to_disk_fits_like_one_in_memory(data, model, probes, tmp_path):
    on_disk = mf.embed(data, out=tmp_path / "batch.mf")
    assert [file.name for file in tmp_path.iterdir()] == ["batch.mf"]
    for batch in (on_disk, mf.load(tmp_path / "batch.mf")):
        assert_allclose(
            samples.on_the_log(0.9).fit(batch).q_values(probes), model.q_values(probes), atol=1e-6
        )


def test_safetensors_reads_what_was_saved(data, tmp_path):
    batch = mf.embed(data)
    batch.save(tmp_path / "batch.mf")
    tensors = load_file(tmp_path / "batch.mf").values()
    for saved in (
        batch._summaries.embeddings.cpu(),
        torch.tensor(data.rewards),
        torch.tensor(data.terminals),
    ):
        assert any(torch.equal(tensor, saved) for tensor in tensors)


@alarms.rare_actions
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_saved_selection_holds_only_its_own_populations(data, probes, tmp_path, on_disk):
    chosen = mf.embed(data, out=tmp_path / "all.mf" if on_disk else None)[80:20:-2]
    chosen.save(tmp_path / "part.mf")
    loaded = mf.load(tmp_path / "part.mf")
    assert len(loaded._summaries.embeddings) == 60
    assert_array_equal(
        *(
            samples.on_the_log(0.5, ridge=0.01).fit(batch).q_values(probes)
            for batch in (chosen, loaded)
        )
    )


@pytest.mark.parametrize("kept", [0, 4, 100, -1000, -1])
def test_a_truncated_file(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(mf.InputError, match="truncated"):
        mf.load(path)


def test_any_flipped_bit_is_noticed(path):
    whole = path.read_bytes()
    for place in np.geomspace(10, len(whole) - 1, 80).astype(int):
        damaged = bytearray(whole)
        damaged[place] ^= 1
        path.write_bytes(damaged)
        with pytest.raises(mf.InputError):
            mf.load(path)


def test_foreign_files(path, model, monkeypatch):
    path.write_bytes(pickle.dumps({"weights": [1, 2, 3]}))
    with pytest.raises(mf.InputError, match="not an mf_scale file"):
        mf.load(path)
    save_file({"weights": torch.ones(3)}, path)
    with pytest.raises(mf.InputError, match="another program"):
        mf.load(path)
    with pytest.raises(mf.InputError, match="not a file"):
        mf.load(path.parent)
    with monkeypatch.context() as future:
        future.setattr(archive, "FORMAT_VERSION", 99)
        model.save(path)
    with pytest.raises(mf.InputError, match=r"version 99.*upgrade"):
        mf.load(path)


def test_a_failed_save_leaves_the_old_file_whole(path, model):
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="unchanged"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_can_be_saved_to(model, tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    model.save(tmp_path / "policy.mf")
    assert mf.load(tmp_path / "policy.mf").settings_ == model.settings_
    assert [file.name for file in tmp_path.iterdir()] == ["policy.mf"]


def test_saving_keeps_links_and_permissions(path, model):
    link = path.with_name("latest.mf")
    link.symlink_to(path)
    path.chmod(0o640)
    model.save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
