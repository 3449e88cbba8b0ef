"""What the Triton kernels compile to, for an A100 and an H100."""

import json
import os
import re

import pytest

from tests import samples

pytest.importorskip("triton")

_CAPABILITIES = "80", "90"
_SHARED_BYTES = 99 * 1024  # The least that a block may have on any GPU from sm_80 on.


@pytest.fixture(scope="module")
def compiled():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = samples.run_python(
        "-m", "tests.backends.machine_code", *_CAPABILITIES, env=environment
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(params=_CAPABILITIES, ids="sm_{}".format)
def kernels(compiled, request):
    return compiled[request.param]


def operations(kernels, kind):
    found = [set(each["operations"]) for name, each in kernels.items() if name.startswith(kind)]
    assert found
    return found


def test_nothing_spills(kernels):
    assert {name: each["spilled"] for name, each in kernels.items()} == dict.fromkeys(kernels, 0)
    assert max(each["shared"] for each in kernels.values()) <= _SHARED_BYTES


def test_the_embedding_uses_the_hardwares_sine_and_cosine(kernels):
    for used in operations(kernels, "waves"):
        assert {"MUFU.SIN", "MUFU.COS"} <= used


def test_products_use_tensor_cores(kernels):
    for kind, units in (("product, float32", ("HMMA", "HGMMA")), ("product, float64", "DMMA")):
        for used in operations(kernels, kind):
            assert any(operation.startswith(units) for operation in used)


def test_offsets_are_64_bit(kernels):
    narrow = [name for name in kernels if narrow_run_time_offsets(kernels[name]["ttir"])]
    assert narrow == ["overflowing"]


def narrow_run_time_offsets(ttir):
    """32-bit products and addresses that depend on a program's number, an argument or a load."""
    header = next(line for line in ttir.splitlines() if "tt.func" in line)
    varying, found = set(re.findall(r"(%\w+): i(?:32|64)", header)), []
    for line in ttir.splitlines():
        if not (match := re.match(r"\s*(%\w+)(?::\d+)? = ([\w.]+)(.*?) loc", line)):
            continue
        result, operation, rest = match.groups()
        operands = re.findall(r"%\w+", rest)[operation == "tt.addptr" :]
        if operation in ("tt.get_program_id", "tt.load", "scf.while") or varying & set(operands):
            varying.add(result)
            if operation in ("tt.addptr", "arith.muli", "arith.addi") and re.search(
                r"i32>?$", rest
            ):
                found.append(line)
        else:
            varying.discard(result)  # Another scope may have used the name.
    return found
