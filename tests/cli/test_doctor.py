import json
import os
from types import SimpleNamespace

import torch

from mf_scale.backends import health
from mf_scale.cli import main
from tests import samples


def test_all_works_on_the_cpu(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("works") == 4
    assert ("absent: " in printed) != torch.cuda.is_available()


def test_a_missing_compiler_is_named_with_its_remedy(tmp_path):
    bare = {name: value for name, value in os.environ.items() if name != "CXX"} | {"PATH": tmp_path}
    result = samples.run_python("-m", "mf_scale", "doctor", "--device", "cpu", "--json", env=bare)
    assert result.returncode == 1
    faults = {c["backend"]: c["fault"] for c in json.loads(result.stdout)["checks"] if c["fault"]}
    assert faults == {"keops": "there is no C++ compiler; install g++ or set CXX"}


def test_windows_is_not_blamed_for_having_no_keops(monkeypatch):
    monkeypatch.setattr(health, "sys", SimpleNamespace(platform="win32"))
    found = health.examine(torch.device("cpu"))
    assert [each.backend for each in found if each.job == "products"] == ["torch"]
