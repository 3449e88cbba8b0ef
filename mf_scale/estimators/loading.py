"""Opening saved files."""

from typing import Any

from mf_scale.embedding.embedded import restore_batch
from mf_scale.errors import InputError
from mf_scale.estimators.base import restore_model
from mf_scale.estimators.control import MeanFieldControl
from mf_scale.estimators.controller import Controller
from mf_scale.estimators.distribution_classifier import DistributionClassifier
from mf_scale.estimators.distribution_ridge import DistributionRidge
from mf_scale.estimators.kernel_ridge import KernelRidge
from mf_scale.estimators.mean_embedding import MeanEmbedding
from mf_scale.estimators.mffqi import MFFQI
from mf_scale.estimators.rule import Rule
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage.archive import read_archive
from mf_scale.storage.files import PathLike
from mf_scale.storage.records import from_tree

_KINDS = (
    MFFQI,
    DistributionRidge,
    DistributionClassifier,
    KernelRidge,
    MeanEmbedding,
    MeanFieldControl,
)
_MODELS = {kind.__name__: kind for kind in _KINDS}


@explaining_exhaustion()
def load(path: PathLike) -> Any:
    """Open a file that a `save` method wrote. No code in it is run.

    Returns:
        The model, controller, rule or embedded batch.

    Example:
        >>> mf.MeanEmbedding(features=8).fit([[[0.0], [1.0]]]).save("embedding.mf")
        >>> mf.load("embedding.mf")
        MeanEmbedding(features=8)
    """
    kind, tree = read_archive(path)
    if kind == "Embedded":
        return restore_batch(tree)
    if kind == "Controller":
        return Controller.from_tree(tree)
    if kind == "Rule":
        return from_tree(Rule, tree["fitted"])
    if kind not in _MODELS:
        raise InputError(
            f"{path} holds a {kind!r}, which this release cannot open; upgrade mf_scale."
        )
    return restore_model(_MODELS[kind], tree)
