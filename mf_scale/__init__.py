"""Mean-field fitted Q-iteration: learn to steer a huge population from logged data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mf_scale.errors import ConvergenceWarning, DataWarning, FallbackWarning, InputError

if TYPE_CHECKING:
    from mf_scale import envs
    from mf_scale.data.labels import Constant
    from mf_scale.data.populations import Populations
    from mf_scale.data.transitions import Transitions
    from mf_scale.embedding.embedded import Embedded, embed
    from mf_scale.envs.collecting import collect
    from mf_scale.evaluation import plots
    from mf_scale.evaluation.assessment import assess
    from mf_scale.evaluation.evaluate import evaluate
    from mf_scale.evaluation.subjects import LOGGED
    from mf_scale.learn.loading import load
    from mf_scale.learn.mean_embedding import MeanEmbedding
    from mf_scale.learn.mffqi import MFFQI
    from mf_scale.learn.ridge import DistributionRidge
    from mf_scale.runtime.ranks import alone
    from mf_scale.tables.read import read_table

__version__ = "0.1.0"

__all__ = [
    "LOGGED",
    "MFFQI",
    "Constant",
    "ConvergenceWarning",
    "DataWarning",
    "DistributionRidge",
    "Embedded",
    "FallbackWarning",
    "InputError",
    "MeanEmbedding",
    "Populations",
    "Transitions",
    "alone",
    "assess",
    "collect",
    "embed",
    "envs",
    "evaluate",
    "load",
    "plots",
    "read_table",
]

# Loaded on first use: torch alone takes seconds to import.
_MODULES = {"envs": "envs", "plots": "evaluation.plots"}
_HOMES = {
    "MFFQI": "learn.mffqi",
    "DistributionRidge": "learn.ridge",
    "Embedded": "embedding.embedded",
    "MeanEmbedding": "learn.mean_embedding",
    "Populations": "data.populations",
    "Transitions": "data.transitions",
    "embed": "embedding.embedded",
    "load": "learn.loading",
    "read_table": "tables.read",
    "assess": "evaluation.assessment",
    "evaluate": "evaluation.evaluate",
    "Constant": "data.labels",
    "LOGGED": "evaluation.subjects",
    "collect": "envs.collecting",
    "alone": "runtime.ranks",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"mf_scale.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(import_module(f"mf_scale.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'mf_scale' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
