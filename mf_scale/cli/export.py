"""`mf-scale export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mf_scale.cli import flags


def export(
    model: flags.Policy, out: Annotated[Path, Option(help="Where to write the graph.")]
) -> None:
    """Write a policy as an ONNX graph, which runs without torch."""
    flags.require_distinct(out, model)
    flags.load_policy(model).export(out)
    print(f"Wrote {out}.")
