"""What a fit chose and how it went."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mf_scale.backends.sums.choose import name_sums
from mf_scale.config import Config, options_from_tree, options_to_tree
from mf_scale.embedding.maps import Embedder, features_option
from mf_scale.parallel.job import Job
from mf_scale.ridge.prepare import PreparedRidge
from mf_scale.runtime.options import is_auto
from mf_scale.storage import Tree
from mf_scale.tuning.result import Tuned


class Summary(dict[str, Any]):
    """A JSON-ready dict that prints as a short report."""

    def __str__(self) -> str:
        lines = []
        for section, content in self.items():
            if isinstance(content, dict):
                lines.append(section)
                lines += [f"  {key:<23}{_brief(value)}" for key, value in content.items()]
            elif content:
                lines += [section, *(f"  {item}" for item in content)]
        return "\n".join(lines)


class Outcome(NamedTuple):
    """The options that repeat a fit, its summary, and the warnings that this rank should raise."""

    settings: dict[str, Any]
    summary: Tree
    warnings: list[Warning]


def describe(
    config: Config,
    embedder: Embedder,
    tuned: Tuned,
    ridge: PreparedRidge,
    job: Job,
    sections: Mapping[str, Mapping[str, Any]],
    warnings: Sequence[Warning] = (),
) -> Outcome:
    """`sections` and `warnings` are those that only the estimator knows. They must include "data"."""
    why = tuned.why
    chosen = {
        "variant": config.variant.name,
        "features": features_option(embedder),
        "inner": embedder.kernel.to_tree(),
        "view": tuned.spec.view.name,
        "outer": tuned.spec.outer.to_tree(),
        "rank": tuned.spec.view.rank,
        "ridge": tuned.ridge,
        "seed": embedder.seed,
    }
    if "pessimism" in config.given:
        chosen["pessimism"], why = (
            config.model.pessimism,
            why | {"pessimism": _why_pessimism(config)},
        )
    warnings, device = [*ridge.warnings(), *warnings], config.budget.device
    engine = {"embedding": name_sums(device, embedder.dtype), **ridge.report()}
    summary: Tree = {
        "data": sections["data"],
        "model": chosen,
        "why": why,
        "engine": engine,
        **sections,
    }
    summary |= job.report() | {"warnings": list(map(str, warnings))}
    settings = options_from_tree(options_to_tree(config.given | chosen))
    return Outcome(settings, summary, warnings if job.ranks.is_leader else [])


def _why_pessimism(config: Config) -> str:
    if not is_auto(config.given["pessimism"]):
        return "given"
    if config.variant.is_literal:
        return "the paper has none"
    return "keeps the policy to actions that the log covers"


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_brief(item)}" for key, item in value.items())
    if isinstance(value, list):
        shown = [_brief(item) for item in value[:6]] + ["..."] * (len(value) > 6)
        return f"[{', '.join(shown)}]"
    if isinstance(value, float):
        return f"{value:.3g}"
    return f"{value:,}" if type(value) is int else str(value)
