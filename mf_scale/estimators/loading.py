"""Opening saved files."""

from typing import Any

from mf_scale.embedding.embedded import Embedded
from mf_scale.errors import InputError
from mf_scale.estimators.distribution_ridge import DistributionRidge
from mf_scale.estimators.mean_embedding import MeanEmbedding
from mf_scale.estimators.mffqi import MFFQI
from mf_scale.storage.archive import read_archive
from mf_scale.storage.files import PathLike

_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (MFFQI, DistributionRidge, MeanEmbedding, Embedded)
}


def load(path: PathLike) -> Any:
    """The model or embedded batch saved at `path`, on the CPU. No code in the file is ever run."""
    kind, tree = read_archive(path)
    if kind not in _KINDS:
        raise InputError(
            f"{path} holds a {kind!r}, which this release cannot open; upgrade mf_scale."
        )
    return _KINDS[kind]._from_tree(tree)
