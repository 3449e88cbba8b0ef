"""Mean-field fitted Q-iteration: learn to steer a huge population from logged data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mf_scale.errors import ConvergenceWarning, DataWarning, FallbackWarning, InputError
from mf_scale.version import __version__ as __version__

if TYPE_CHECKING:
    from mf_scale import envs
    from mf_scale.data.agents import AgentTransitions
    from mf_scale.data.labels import Constant
    from mf_scale.data.populations import Populations
    from mf_scale.data.transitions import Transitions
    from mf_scale.embedding.concat import concat
    from mf_scale.embedding.embedded import Embedded
    from mf_scale.envs.collecting import collect
    from mf_scale.estimators.control import MeanFieldControl
    from mf_scale.estimators.controller import Controller
    from mf_scale.estimators.distribution_classifier import DistributionClassifier
    from mf_scale.estimators.distribution_ridge import DistributionRidge
    from mf_scale.estimators.embed import embed
    from mf_scale.estimators.kernel_ridge import KernelRidge
    from mf_scale.estimators.loading import load
    from mf_scale.estimators.mean_embedding import MeanEmbedding
    from mf_scale.estimators.mffqi import MFFQI
    from mf_scale.estimators.rule import Rule
    from mf_scale.evaluation.evaluate import evaluate
    from mf_scale.evaluation.policies import LOGGED
    from mf_scale.evaluation.splitting import EpisodeSplit
    from mf_scale.parallel.ranks import alone
    from mf_scale.report import plots
    from mf_scale.report.assessment import assess
    from mf_scale.tables.read import read_table
    from mf_scale.two_sample.discrepancy import mmd
    from mf_scale.two_sample.permutation import mmd_test

__all__ = [
    "LOGGED",
    "MFFQI",
    "AgentTransitions",
    "Constant",
    "Controller",
    "ConvergenceWarning",
    "DataWarning",
    "DistributionClassifier",
    "DistributionRidge",
    "Embedded",
    "EpisodeSplit",
    "FallbackWarning",
    "InputError",
    "KernelRidge",
    "MeanEmbedding",
    "MeanFieldControl",
    "Populations",
    "Rule",
    "Transitions",
    "alone",
    "assess",
    "collect",
    "concat",
    "embed",
    "envs",
    "evaluate",
    "load",
    "mmd",
    "mmd_test",
    "plots",
    "read_table",
]

# Loaded on first use: torch alone takes seconds to import.
_MODULES = {"envs": "envs", "plots": "report.plots"}
_HOMES = {
    "MFFQI": "estimators.mffqi",
    "Controller": "estimators.controller",
    "Rule": "estimators.rule",
    "MeanFieldControl": "estimators.control",
    "AgentTransitions": "data.agents",
    "DistributionRidge": "estimators.distribution_ridge",
    "DistributionClassifier": "estimators.distribution_classifier",
    "KernelRidge": "estimators.kernel_ridge",
    "mmd": "two_sample.discrepancy",
    "mmd_test": "two_sample.permutation",
    "Embedded": "embedding.embedded",
    "MeanEmbedding": "estimators.mean_embedding",
    "Populations": "data.populations",
    "Transitions": "data.transitions",
    "concat": "embedding.concat",
    "EpisodeSplit": "evaluation.splitting",
    "embed": "estimators.embed",
    "load": "estimators.loading",
    "read_table": "tables.read",
    "assess": "report.assessment",
    "evaluate": "evaluation.evaluate",
    "Constant": "data.labels",
    "LOGGED": "evaluation.policies",
    "collect": "envs.collecting",
    "alone": "parallel.ranks",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"mf_scale.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(import_module(f"mf_scale.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'mf_scale' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
