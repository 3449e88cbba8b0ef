"""What all ONNX graphs share: reading raw cells, embedding agents, and writing the file."""

import json
import math
import warnings
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from mf_scale.backends.sums.moments_torch import squash
from mf_scale.data.coded import Columns
from mf_scale.embedding.maps.exact import ExactEmbedder
from mf_scale.embedding.maps.fourier import FourierEmbedder
from mf_scale.embedding.maps.joint import Joint
from mf_scale.embedding.maps.moments import Moments
from mf_scale.errors import InputError
from mf_scale.model.function import KernelFunction
from mf_scale.storage.files import PathLike, replacing, require_writable


def write_graph(
    graph: torch.nn.Module,
    inputs: dict[str, Tensor],
    outputs: list[str],
    described: dict[str, Any],
    path: PathLike,
) -> None:
    """Tracing leaves placeholders in what a model caches, so the `graph` must hold a copy of it."""
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError("export needs the ONNX packages; run pip install 'mf-scale[onnx]'.")
    require_writable(path)
    graph(**inputs)  # This fills those caches with real values.
    length = torch.export.Dim("rows" if "rows" in inputs else "agents")
    shapes = {
        name: {0: length} if name in ("rows", "agents", "weights") else None for name in inputs
    }
    with warnings.catch_warnings(action="ignore"):  # They are about torch's own internals.
        program = torch.onnx.export(
            graph.eval(), kwargs=inputs, dynamic_shapes=shapes, output_names=outputs, verbose=False
        )
    assert program is not None
    program.model.metadata_props.update(
        {name: json.dumps(each) for name, each in described.items()}
    )
    for node in program.model.graph:
        node.metadata_props.clear()  # They hold the paths of the source files.
        if node.op_type == "MatMul":
            _replace_matmul(node)
    with replacing(path) as (file,):
        file.write(program.model_proto.SerializeToString())


def _replace_matmul(product: Any) -> None:
    """onnxruntime before 1.25 fuses a MatMul with its neighbours into a node that lacks float64."""
    from onnxscript import ir

    left, right = (len(each.shape) for each in product.inputs)
    if left == right == 2:
        product.op_type = "Gemm"  # Einsum would crash those versions on an empty matrix.
        return
    first, second = "abcij"[-left:], "abcjk"[-right:] if right > 1 else "j"
    result = "".join(sorted({*first, *second} - {"j"}))
    product.op_type = "Einsum"
    product.attributes["equation"] = ir.AttrString("equation", f"{first},{second}->{result}")


def require_fourier(function: KernelFunction) -> None:
    if not isinstance(feature_map := function.feature_map, FourierEmbedder | Moments | Joint):
        option = "features='exact'" if isinstance(feature_map, ExactEmbedder) else "inner='relu'"
        raise InputError(f"a model with {option} cannot be exported; fit it with Fourier features.")


def categories_of(columns: Columns) -> dict[str, Any]:
    """For the metadata. A graph takes a category as its place in these lists."""
    return {"categories": {each.name: each.levels for each in columns if each.levels is not None}}


def filled(cells: Tensor, columns: Columns) -> Tensor:
    """A table's features, as `Coded` makes them."""
    features = [cells[:, :0]]
    for k, column in enumerate(columns):
        values = cells[:, k : k + 1]
        if column.levels is None:
            features.append(values.where(~values.isnan(), cells.new_tensor(column.fill)))
        elif column.levels:
            features.append((values == cells.new_tensor(range(len(column.levels)))).double())
        if column.has_missing:
            features.append(values.isnan().double())
    return torch.cat(features, dim=1)


def viewed(
    function: KernelFunction, agents: Tensor, context: Tensor | None, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """One population's (1, any) coordinates, its number of agents, and whether its input is valid."""
    schema, agents = function.schema, agents.double()
    is_agent = torch.ones_like(agents[:, 0])
    if schema and not schema.keeps_empty_rows:
        is_agent = ((~agents.isnan()).double().sum(1) > 0).double()
    weights = is_agent if weights is None else weights.double()
    is_valid = (weights < 0).double().sum() == 0
    weights = weights.masked_fill(is_agent == 0, 0)
    context = agents.new_zeros(1, 0) if context is None else context.double()[None]
    if schema:
        agents, context = filled(agents, schema.state), filled(context, schema.context)
        if schema.layout.size:
            context = torch.cat([context, weights.sum().log().view(1, 1)], dim=1)
    means = (weights / weights.sum())[None] @ _features(function.feature_map, agents)
    is_valid = is_valid & (weights.sum() > 0) & (means.sum() + context.sum()).isfinite()
    if function.spec.view.uses_size:
        context = torch.cat([context, is_agent.sum().log().view(1, 1)], dim=1)
    return function.spec.view(means, context), is_agent.sum().view(1), is_valid


def _features(feature_map: Any, agents: Tensor) -> Tensor:
    if isinstance(feature_map, Joint):
        return torch.cat(
            [_features(feature_map.moments, agents), _features(feature_map.embedder, agents)], dim=1
        )
    centred = agents - feature_map.centre
    if isinstance(feature_map, Moments):
        squashed = squash(centred / feature_map.scales)
        return torch.cat([squashed, squashed * squashed], dim=1)
    turns = centred @ feature_map.frequencies
    # Many runtimes have sines only in float32, which is enough once whole turns are removed.
    angles = (2 * math.pi * (turns - turns.floor())).float()
    length = math.sqrt(2 * feature_map.kernel.variance / feature_map.features)
    return length * torch.cat([angles.cos(), angles.sin()], dim=1).double()
