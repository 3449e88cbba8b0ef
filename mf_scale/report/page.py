"""An assessment as one HTML page that needs no other file, script or connection."""

import base64
import io
import warnings
from typing import Any

import jinja2
import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from mf_scale.errors import InputError
from mf_scale.report import plots
from mf_scale.report.advice import DEPLOY, DO_NOT_DEPLOY, LOG_MORE
from mf_scale.report.agents.findings import AgentFindings
from mf_scale.report.findings import Findings
from mf_scale.storage.files import PathLike, replacing, require_writable
from mf_scale.version import __version__

# Text stays text, because the browser's fonts cover more scripts than matplotlib's.
_SVG_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "mf_scale"}
_TONES = {DEPLOY: "good", DO_NOT_DEPLOY: "bad", LOG_MORE: "doubt"}


def write_page(assessment: Findings | AgentFindings, path: PathLike) -> None:
    require_writable(path)
    pictures, missing = {}, {}
    for name in plots.__all__:
        try:
            pictures[name] = _picture(getattr(plots, name)(assessment))
        except InputError as error:
            missing[name] = str(error)
    if isinstance(assessment, Findings):
        template, details = "populations.html", _of_populations(assessment)
    else:
        template, details = "agents.html", {"warnings": assessment.warnings}
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = templates.get_template(template).render(
        details,
        assessment=assessment,
        tone=_TONES[assessment.decision],
        rule=str(assessment.rule or "").splitlines(),
        pictures=pictures,
        missing=missing,
        share="{:.0%}".format,
        count="{:,}".format,
        figure=lambda number: f"{float(f'{number:.3g}'):z,g}",
        version=__version__,
    )
    with replacing(path) as (file,):
        file.write(page.encode("utf-8", "backslashreplace"))


def _of_populations(assessment: Findings) -> dict[str, Any]:
    sample, summary, chosen = (
        assessment.sample,
        assessment.policy.summary,
        assessment.sample.chosen(),
    )
    return {
        "summary": summary,
        "warnings": summary["warnings"],
        "dynamics": assessment.fitted.model,
        "transitions": len(assessment.data.steps),
        "starts": len(assessment.data.starts),
        "sampled": len(sample.logged),
        "flagged": sample.decisions.flagged.mean(),
        "actions": [_coverage(assessment, label) for label in sample.labels.tolist()],
        "chosen": [label for label, _ in chosen],
        "traits": [
            (trait.name, [trait.shown(np.median(trait.values[gets])) for _, gets in chosen])
            for trait in sample.telling_traits()
        ],
    }


def _coverage(assessment: Findings, label: object) -> dict[str, Any]:
    sample = assessment.sample
    gets = sample.decisions.action == label
    return {
        "label": label,
        "logged": int(sample.counts[sample.labels == label].sum()),
        "chosen": gets.mean(),
        "tried": (sample.logged[gets] == label).mean() if gets.any() else None,
    }


def _picture(figure: Figure) -> str:
    drawn = io.BytesIO()
    with rc_context(_SVG_SETTINGS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(drawn, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(drawn.getvalue()).decode()
