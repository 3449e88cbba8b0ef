"""A policy as one ONNX graph, from a population's raw values to its action."""

import json
import math
import warnings
from copy import deepcopy
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from mf_scale.backends.sums.moments_torch import squash
from mf_scale.embedding.maps.exact import ExactEmbedder
from mf_scale.embedding.maps.fourier import FourierEmbedder
from mf_scale.embedding.maps.joint import Joint
from mf_scale.embedding.maps.moments import Moments
from mf_scale.errors import InputError
from mf_scale.model.function import KernelFunction
from mf_scale.policy.greedy import GreedyPolicy
from mf_scale.runtime.devices import CPU
from mf_scale.storage.files import PathLike, replacing, require_writable

_MOST_OFFSET = 1e3  # In a column's scales. Further from zero, float32 inputs would lose its detail.


def export_policy(policy: GreedyPolicy, has_masks: bool, path: PathLike) -> None:
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError("export needs the ONNX packages; run pip install 'mf-scale[onnx]'.")
    _require_exportable(policy)
    require_writable(path)
    # Tracing leaves placeholders in what the policy caches, so it gets a copy.
    graph = _Graph(deepcopy(policy.to(CPU)))
    inputs, agents = graph.example_inputs(has_masks), torch.export.Dim("agents")
    graph(**inputs)  # This fills those caches with real values.
    shapes = {name: {0: agents} if name in ("agents", "weights") else None for name in inputs}
    with warnings.catch_warnings(action="ignore"):  # They are about torch's own internals.
        program = torch.onnx.export(
            graph.eval(),
            kwargs=inputs,
            dynamic_shapes=shapes,
            output_names=["q", "action", "next_state"] if policy.memory else ["q", "action"],
            verbose=False,
        )
    assert program is not None
    described = {
        "columns": graph.columns,
        "context": graph.context,
        "actions": policy.labels.tolist(),
        "levers": policy.levers and policy.levers.names,
        "allowed": policy.actions.mask_labels.tolist(),
    }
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


def _require_exportable(policy: GreedyPolicy) -> None:
    feature_map, schema = policy.function.feature_map, policy.schema
    if not isinstance(feature_map, FourierEmbedder | Moments | Joint):
        option = "features='exact'" if isinstance(feature_map, ExactEmbedder) else "inner='relu'"
        raise InputError(f"a model with {option} cannot be exported; fit it with Fourier features.")
    for column in (*schema.state, *schema.context) if schema else ():
        if column.levels is not None:
            raise InputError(
                f"column {column.name!r} holds categories, which cannot be exported; fit on a 0/1 "
                "column for each."
            )


class _Graph(torch.nn.Module):
    """Only the pass over the agents is written here. The rest is the model's own code."""

    def __init__(self, policy: GreedyPolicy) -> None:
        super().__init__()
        self._policy, self._schema = policy, policy.schema
        levers = policy.levers
        self._needs = torch.from_numpy(levers.needs(policy.labels)).double() if levers else None
        self.columns, self.context = policy.column_names()
        if schema := self._schema:
            self.columns, self.context = (
                [each.name for each in part] for part in (schema.state, schema.context)
            )

    def example_inputs(self, has_masks: bool) -> dict[str, Tensor]:
        moments, view = self._policy.coverage.moment_map, self._policy.function.spec.view
        offsets = torch.cat(
            [moments.centre / moments.scales, view.context_centre / view.context_scale]
        )
        is_rounded = moments.dtype == torch.float32 and offsets.abs().max() < _MOST_OFFSET
        options: Any = {"dtype": torch.float32 if is_rounded else torch.float64, "device": CPU}
        inputs = {"agents": torch.ones(3, len(self.columns), **options)}
        if self.context:
            inputs["context"] = torch.ones(len(self.context), **options)
        if has_masks:
            count = len(self._policy.actions.mask_labels)
            inputs["allowed"] = torch.ones(count, dtype=torch.bool, device=CPU)
        if self._schema and self._schema.layout.weight:
            inputs["weights"] = torch.ones(3, **options)
        if self._policy.horizon:
            inputs["steps_left"] = torch.ones(1, dtype=torch.int64, device=CPU)
        if memory := self._policy.memory:
            inputs["state"] = torch.zeros(memory.filter.width, dtype=torch.float64, device=CPU)
            inputs["taken"] = torch.zeros(1, dtype=torch.int64, device=CPU)
        return inputs

    def forward(
        self,
        agents: Tensor,
        context: Tensor | None = None,
        allowed: Tensor | None = None,
        weights: Tensor | None = None,
        steps_left: Tensor | None = None,
        state: Tensor | None = None,
        taken: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        function, agents = self._policy.function, agents.double()
        is_agent = torch.ones_like(agents[:, 0])
        if self._schema and not self._schema.keeps_empty_rows:
            is_agent = ((~agents.isnan()).double().sum(1) > 0).double()
        weights = is_agent if weights is None else weights.double()
        is_valid = (weights < 0).double().sum() == 0
        weights = weights.masked_fill(is_agent == 0, 0)
        context = agents.new_zeros(1, 0) if context is None else context.double()[None]
        if schema := self._schema:
            agents, context = _filled(agents, schema.state), _filled(context, schema.context)
            if schema.layout.size:
                context = torch.cat([context, weights.sum().log().view(1, 1)], dim=1)
        means = (weights / weights.sum())[None] @ _features(function.feature_map, agents)
        # A graph cannot raise an error, so an action of -1 stands for one.
        is_valid = is_valid & (weights.sum() > 0) & (means.sum() + context.sum()).isfinite()
        seen, memory = function.spec.view(means, context), self._policy.memory
        if memory and state is not None and taken is not None:
            known = taken.clamp(-1, len(self._policy.labels) - 1)
            is_valid = is_valid & (known == taken)[0] & state.sum().isfinite()
            known = torch.where(state.abs().sum() > 0, known, -1)
            beliefs = memory.filter(state[None], seen, is_agent.sum().view(1), known)
            points, bonuses = memory.filter.points(beliefs), memory.filter.bonuses(beliefs)
            q, shown = self._q(memory.function, points, steps_left, bonuses)
        else:
            q, shown = self._q(function, function.spec.points(seen), steps_left)
        if allowed is not None and self._needs is not None:
            allowed = ((~allowed).double()[None] @ self._needs)[0] == 0
        ranked = q if allowed is None else q.masked_fill(~allowed, -math.inf)
        is_valid = is_valid & (ranked.max() > -math.inf)
        if steps_left is not None and (horizon := self._policy.horizon):
            is_valid = is_valid & (steps_left[0] >= 1) & (steps_left[0] <= horizon)
        answer = shown, torch.where(is_valid, ranked.argmax(), -1)
        return answer if state is None else (*answer, torch.where(is_valid, beliefs[0], state))

    def _q(
        self,
        function: KernelFunction,
        points: Tensor,
        steps_left: Tensor | None,
        bonuses: Tensor | float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        """Before and after truncation."""
        bounds = self._policy.stage_bounds
        if steps_left is None or bounds is None:
            return (q := (function.at(points) + bonuses)[0]), q.clamp(*self._policy.bounds)
        stage = (steps_left - 1).clamp(0, len(bounds) - 1)
        q = next(function.in_stages(points, [stage]))[0]
        return q, q.maximum(bounds[stage][0, 0]).minimum(bounds[stage][0, 1])


def _filled(cells: Tensor, columns: Any) -> Tensor:
    """A table's features, as `Coded` makes them."""
    features = [cells[:, :0]]
    for k, column in enumerate(columns):
        values = cells[:, k : k + 1]
        features.append(values.masked_fill(values.isnan(), column.fill))
        if column.has_missing:
            features.append(values.isnan().double())
    return torch.cat(features, dim=1)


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
