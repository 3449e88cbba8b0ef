"""A folder of finished work, from which the same job can go on."""

import os
from pathlib import Path

from mf_scale.errors import FallbackWarning, InputError, NewerFileError, warn
from mf_scale.storage import Tree, first_difference
from mf_scale.storage.archive import read_archive, write_archive
from mf_scale.storage.files import PathLike, remove_scratch


class Checkpoint:
    """Named trees in `folder / stage`. With no folder, nothing is kept.

    Every file holds the job's `identity`, so none can be mistaken for another job's. A migration
    may list parts of that as `unchecked`, or replace the content by the name of `outdated` work.

    Attributes:
        unchecked: the parts of the identity that some file which was read could not confirm.
    """

    def __init__(self, folder: PathLike | None, stage: str, identity: Tree) -> None:
        self.folder = None if folder is None else _prepared(folder, stage)
        self.identity = identity
        self.unchecked: set[str] = set()

    def load(self, name: str) -> Tree | None:
        """None if it was never saved, or is damaged or outdated."""
        if self.folder is None or not (path := self.folder / f"{name}.mf").exists():
            return None
        if (saved := self._read(path)) is None:
            warn(f"{path} is damaged, so that work is done again.", FallbackWarning)
            return None
        if work := saved.get("outdated"):
            path.unlink()
            warn(
                f"{path} is from an earlier release, so the {work} is done again. Finished "
                "embeddings are kept.",
                FallbackWarning,
            )
        return saved.get("content")

    def save(self, name: str, tree: Tree) -> None:
        if self.folder is not None:
            saved = {"identity": self.identity, "content": tree}
            write_archive(self.folder / f"{name}.mf", "checkpoint", saved)

    def refusal(self, reason: str) -> InputError:
        assert self.folder is not None
        return InputError(
            f"the checkpoint {self.folder.parent} is from a job that differs in {reason}; repeat "
            f"that job, name another checkpoint, or delete {self.folder}."
        )

    def inspect(self) -> Tree:
        """Refuse another job's folder before any work, and clear away half-written files."""
        assert self.folder is not None
        for path in sorted(self.folder.glob("*.mf"), key=lambda path: path.stat().st_size):
            if self._read(path) is not None:
                break
        remove_scratch(self.folder)
        return {}

    def _read(self, path: Path) -> Tree | None:
        """None if the file is damaged. One from another job is refused."""
        try:
            kind, saved = read_archive(path)
        except NewerFileError:
            raise
        except InputError:
            return None
        if kind != "checkpoint":
            raise InputError(f"{path} is not part of a checkpoint; move it, or name another one.")
        if "identity" in saved:
            self.unchecked.update(unchecked := saved.get("unchecked", ()))
            ours = {key: value for key, value in self.identity.items() if key not in unchecked}
            theirs = {key: saved["identity"].get(key) for key in ours}
            if difference := first_difference(theirs, ours):
                raise self.refusal(difference)
        return saved


def is_saved(folder: PathLike, stage: str, name: str) -> bool:
    return (_checked(folder) / stage / f"{name}.mf").exists()


def identity_of(folder: PathLike, stage: str, name: str) -> Tree:
    try:
        return read_archive(_checked(folder) / stage / f"{name}.mf")[1].get("identity", {})
    except (InputError, FileNotFoundError):  # Loading it will say what is wrong.
        return {}


def _checked(folder: PathLike) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise InputError(f"checkpoint is {folder!r}; give the path of a folder.")
    return Path(folder)


def _prepared(folder: PathLike, stage: str) -> Path:
    try:
        (path := _checked(folder) / stage).mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(
            f"cannot keep a checkpoint in {folder} ({error.strerror}); give a writable folder."
        ) from None
    return path
