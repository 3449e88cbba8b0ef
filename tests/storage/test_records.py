"""Schemas and migrations keep files readable when the classes change."""

from dataclasses import dataclass

import numpy as np
import torch

from mf_scale.storage import archive, migrate
from mf_scale.storage.archive import read_archive, write_archive
from mf_scale.storage.records import from_tree, stored, to_tree


@stored(shape="ring")
@dataclass
class Released:
    radius: float
    sizes: np.ndarray


@stored(shape="ring", without=("colour",))
@dataclass
class Later:
    sizes: np.ndarray
    radius: float
    colour: str
    holes: tuple[int, ...] = ()


def test_fields_can_be_reordered_and_added_without_a_migration():
    later = from_tree(Later, to_tree(Released(2.5, np.arange(3))), colour="red")
    assert (later.radius, later.sizes.tolist(), later.holes) == (2.5, [0, 1, 2], ())
    later.holes = (4, 5)
    assert list(tree := to_tree(later)) == ["shape", "sizes", "radius", "holes"]
    assert from_tree(Later, tree, colour="blue").holes == (4, 5)


def test_only_the_migrations_after_a_files_version_run(tmp_path, monkeypatch):
    steps = [lambda tree, k=k: tree | {"seen": [*tree["seen"], k]} for k in (1, 2)]
    monkeypatch.setattr(migrate, "MIGRATIONS", steps)
    for version in (1, 2, 3):
        monkeypatch.setattr(archive, "FORMAT_VERSION", version)
        write_archive(tmp_path / f"{version}.mf", "note", {"seen": [], "x": torch.ones(2)})
    trees = [read_archive(tmp_path / f"{version}.mf")[1] for version in (1, 2, 3)]
    assert [tree["seen"] for tree in trees] == [[1, 2], [2], []]
    assert trees[0]["x"].tolist() == [1, 1]
