"""Measure the paper's claims: python -m bench.claims"""

import argparse
import warnings
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

import torch

import mf_scale as mf
from bench.claims import records
from bench.common import print_hardware

STUDIES = ("embedding", "iterations", "blessing", "phase", "features", "curse")


def run(name: str, folder: Path, quick: bool, redraw: bool) -> None:
    """Leave the study's rows, tables and picture in `folder`."""
    study = import_module(f"bench.claims.{name}")
    results, tables, picture = (folder / f"{name}.{kind}" for kind in ("json", "md", "png"))
    if not redraw:
        with warnings.catch_warnings():
            # The studies go out of their way to fit on logs that are too small.
            warnings.simplefilter("ignore", mf.DataWarning)
            warnings.simplefilter("ignore", mf.ConvergenceWarning)
            records.write(results, study.measure(study.QUICK if quick else study.FULL))
    with tables.open("w") as file, redirect_stdout(file):
        figure = study.report(records.read(results))
    figure.savefig(picture, dpi=80)
    print(f"## {name}\n\n{tables.read_text()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=STUDIES)
    parser.add_argument("--out", type=Path, default=Path("bench-results/claims"), help="a folder")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--redraw", action="store_true", help="report on the rows already in --out")
    given = parser.parse_args()
    for name in given.studies:
        if given.redraw and not (given.out / f"{name}.json").exists():
            parser.error(f"{given.out} holds no {name}.json; measure it first, without --redraw")
    given.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # Times are CPU seconds, which idle threads would inflate.
    print_hardware()
    for name in given.studies:
        run(name, given.out, given.quick, given.redraw)


if __name__ == "__main__":
    main()
