"""Schemas and migrations keep files readable when the classes change."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import mf_scale as mf
from mf_scale.storage import archive, migrate
from mf_scale.storage.archive import digest, read_archive, write_archive
from mf_scale.storage.records import Key, Tag, from_tree, stored, to_tree


@stored(Tag("shape", "ring"), "radius", "sizes")
@dataclass
class Released:
    radius: float
    sizes: np.ndarray


@stored(Tag("shape", "ring"), Key("radius", "reach"), "sizes", Key("holes", "holes", True))
@dataclass
class Later:
    sizes: np.ndarray
    reach: float
    holes: tuple[int, ...] = ()


def test_renaming_reordering_and_adding_fields_leaves_the_file_alone():
    tree = to_tree(Released(2.5, np.arange(3)))
    later = from_tree(Later, tree)
    assert (later.reach, later.sizes.tolist(), later.holes) == (2.5, [0, 1, 2], ())
    assert digest(to_tree(later)) == digest(tree)
    later.holes = (4, 5)
    assert from_tree(Later, to_tree(later)).holes == (4, 5)


def test_a_schema_that_does_not_match_its_class_is_refused_at_once():
    with pytest.raises(TypeError, match=r"\['radius', 'reach'\].*Key\("):

        @stored("radius")
        @dataclass
        class Renamed:
            reach: float


def test_only_the_migrations_after_a_files_version_run(tmp_path, monkeypatch):
    steps = [lambda tree, k=k: tree | {"seen": [*tree["seen"], k]} for k in (1, 2)]
    monkeypatch.setattr(migrate, "MIGRATIONS", steps)
    for version in (1, 2, 3):
        monkeypatch.setattr(archive, "FORMAT_VERSION", version)
        write_archive(tmp_path / f"{version}.mf", "note", {"seen": [], "x": torch.ones(2)})
    trees = [read_archive(tmp_path / f"{version}.mf")[1] for version in (1, 2, 3)]
    assert [tree["seen"] for tree in trees] == [[1, 2], [2], []]
    assert trees[0]["x"].tolist() == [1, 1]


def test_a_checkpoint_from_before_an_option_resumes_only_at_its_default(data, probes, tmp_path):
    expected = mf.MFFQI(0.5, features=16).fit(data, checkpoint=tmp_path).q_values(probes)
    for path in tmp_path.glob("fit/*.mf"):
        kind, tree = read_archive(path)
        del tree["identity"]["pessimism"]
        write_archive(path, kind, tree)
    written = (tmp_path / "fit/setting.mf").read_bytes()
    resumed = mf.MFFQI(0.5, features=16).fit(data, checkpoint=tmp_path)
    assert (tmp_path / "fit/setting.mf").read_bytes() == written
    assert_array_equal(resumed.q_values(probes), expected)
    with pytest.raises(mf.InputError, match=r"pessimism \(auto against 1\)"):
        mf.MFFQI(0.5, features=16, pessimism=1).fit(data, checkpoint=tmp_path)
