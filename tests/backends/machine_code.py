"""Compiles the Triton kernels for a GPU that need not exist, and prints what came out as JSON.

Run as `python -m tests.backends.machine_code 80 90`, without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mf_scale.backends.products import products_triton
from mf_scale.backends.setup.triton_setup import OPTIONS
from mf_scale.backends.sums import features_triton, moments_triton

UNALIGNED = ("values", "weights")


def sums_case(module, kernel, width, dtype, is_weighted, *count):
    types = {"values": dtype, "ends": "*i64", "count": "i64", "origin": dtype, "top": dtype}
    types |= {"rounded": "*fp32", "start_phases": "*fp32"}
    return (
        kernel,
        types,
        module.constants(width, *count) | ({} if is_weighted else {"weights": None}),
    )


def product_case(name, width, columns, dtype, keeps=False):
    types = dict.fromkeys(("rows", "count", "shares"), "i64")
    if dtype == torch.float32:
        types |= {"x": "*fp16", "y": "*fp16", "vectors": "*fp32"}
        types |= {f"{side}_{part}": "*fp32" for side in "xy" for part in ("scales", "norms")}
    constants = products_triton.constants(name, width, columns, dtype)
    return products_triton.multiply, types, constants | ({} if keeps else {"entries": None})


@triton.jit
def overflowing(values, WIDTH: tl.constexpr):
    """The mistake that the check on offsets must catch."""
    tl.store(values + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), 0.0)


WAVES = features_triton, features_triton.sum_waves
POWERS = moments_triton, moments_triton.sum_powers
CASES = {
    "waves, d=2": sums_case(*WAVES, 2, "*fp32", False),
    "waves, d=8": sums_case(*WAVES, 8, "*fp32", False),
    "waves, d=8, pruned": sums_case(*WAVES, 8, "*fp32", False, 32),
    "waves, d=37, float64, weighted": sums_case(*WAVES, 37, "*fp64", True),
    "powers, d=5, weighted": sums_case(*POWERS, 5, "*fp32", True),
    "product, float32, wide": product_case("matern32", 512, 3, torch.float32),
    "product, float32, narrow": product_case("rbf", 9, 16, torch.float32),
    "product, float64": product_case("matern52", 130, 3, torch.float64),
    "product, float64, there and back": product_case("rbf", 130, 1, torch.float64, keeps=True),
    "overflowing": (overflowing, {}, {"WIDTH": 64}),
}


def compiled(kernel, types, constants, capability):
    """As a launch would: pointers are float64 unless `types` says otherwise, and are aligned."""
    names = kernel.arg_names
    fixed = {name: value for name, value in constants.items() if name in names}
    signature = {name: "constexpr" if name in fixed else types.get(name, "*fp64") for name in names}
    aligned = {
        (place,): [["tt.divisibility", 16]]
        for place, name in enumerate(names)
        if signature[name].startswith("*") and name not in UNALIGNED
    }
    return triton.compile(
        ASTSource(kernel, signature, fixed, aligned),
        target=GPUTarget("cuda", capability, 32),
        options={name: value for name, value in constants.items() if name not in names} | OPTIONS,
    )


def dumped(binary, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        tools = triton.knobs.nvidia
        place = {"NVDISASM_PATH": tools.nvdisasm.path.rpartition("/")[0]}
        return subprocess.check_output(
            [tools.cuobjdump.path, flag, file.name], text=True, env=place
        )


def describe(binary):
    usage = dict(re.findall(r"([A-Z]+):(\d+)", dumped(binary, "-res-usage")))
    operations = re.findall(r"\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", dumped(binary, "-sass"))
    return {
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared": binary.metadata.shared,
        "operations": Counter(operations),
        "ttir": binary.asm["ttir"],
    }


if __name__ == "__main__":
    found = {
        capability: {
            name: describe(compiled(*case, int(capability))) for name, case in CASES.items()
        }
        for capability in sys.argv[1:]
    }
    json.dump(found, sys.stdout)
