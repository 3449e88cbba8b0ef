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

from mf_scale import __version__
from mf_scale.report import plots
from mf_scale.report.assessment import Assessment
from mf_scale.storage.files import PathLike, replacing, require_writable

_SVG_SETTINGS = {
    "svg.fonttype": "none",
    "svg.hashsalt": "mf_scale",
}  # The browser's fonts know more scripts.


def write_page(assessment: Assessment, path: PathLike) -> None:
    require_writable(path)
    portrait, book, gain = assessment._portrait, assessment._book, assessment.comparisons[0]
    source = files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
        source
    )
    chosen = portrait.chosen()
    page = template.render(
        assessment=assessment,
        tone="doubt"
        if gain.doubts
        else "good"
        if gain.low > 0
        else "bad"
        if gain.high < 0
        else "doubt",
        rows=zip(assessment.values, [None, *assessment.comparisons], strict=True),
        doubts=dict.fromkeys(doubt for each in assessment.values for doubt in each.doubts),
        summary=assessment._model.summary(),
        transitions=len(book.steps),
        starts=len(book.starts),
        gamma=book.gamma,
        sampled=len(portrait.logged),
        flagged=portrait.decisions.flagged.mean(),
        actions=[_coverage(assessment, label) for label in portrait.labels.tolist()],
        chosen=[label for label, _ in chosen],
        traits=[
            (portrait.names[trait], [np.median(portrait.traits[gets, trait]) for _, gets in chosen])
            for trait in portrait.telling_traits()
        ],
        pictures={name: _picture(getattr(plots, name)(assessment)) for name in plots.__all__},
        version=__version__,
    )
    with replacing(path) as scratch:
        scratch.write_text(page, "utf-8", "backslashreplace")


def _coverage(assessment: Assessment, label: object) -> dict[str, Any]:
    portrait, book = assessment._portrait, assessment._book
    gets = portrait.decisions.action == label
    return {
        "label": label,
        "logged": int((book.labels == label)[book.action].sum()),
        "chosen": gets.mean(),
        "tried": (portrait.logged[gets] == label).mean() if gets.any() else None,
    }


def _picture(figure: Figure) -> str:
    drawn = io.BytesIO()
    with rc_context(_SVG_SETTINGS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(drawn, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(drawn.getvalue()).decode()
