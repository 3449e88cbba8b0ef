"""An assessment as one HTML page that needs no other file, script or connection."""

import base64
import io
import warnings
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from mf_scale.errors import InputError
from mf_scale.report import plots
from mf_scale.report.advice import DEPLOY, DO_NOT_DEPLOY, LOG_MORE
from mf_scale.report.findings import Findings
from mf_scale.storage.files import PathLike, replacing, require_writable
from mf_scale.version import __version__

# Text stays text, because the browser's fonts cover more scripts than matplotlib's.
_SVG_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "mf_scale"}
_TONES = {DEPLOY: "good", DO_NOT_DEPLOY: "bad", LOG_MORE: "doubt"}


def write_page(assessment: Findings, path: PathLike) -> None:
    require_writable(path)
    sample, data = assessment.sample, assessment.data
    source = files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    chosen, pictures, missing = sample.chosen(), {}, {}
    for name in plots.__all__:
        try:
            pictures[name] = _picture(getattr(plots, name)(assessment))
        except InputError as error:
            missing[name] = str(error)
    page = template.render(
        assessment=assessment,
        tone=_TONES[assessment.decision],
        rule=str(assessment.rule or "").splitlines(),
        summary=assessment.policy.summary,
        transitions=len(data.steps),
        starts=len(data.starts),
        sampled=len(sample.logged),
        flagged=sample.decisions.flagged.mean(),
        actions=[_coverage(assessment, label) for label in sample.labels.tolist()],
        chosen=[label for label, _ in chosen],
        traits=[
            (trait.name, [trait.shown(np.median(trait.values[gets])) for _, gets in chosen])
            for trait in sample.telling_traits()
        ],
        pictures=pictures,
        missing=missing,
        version=__version__,
    )
    with replacing(path) as (file,):
        file.write(page.encode("utf-8", "backslashreplace"))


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
