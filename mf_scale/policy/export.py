"""A policy as one ONNX graph, from a population's raw values to its action."""

import math
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from mf_scale.model.function import KernelFunction
from mf_scale.model.onnx import categories_of, require_fourier, viewed, write_graph
from mf_scale.policy.greedy import GreedyPolicy
from mf_scale.runtime.devices import CPU
from mf_scale.storage.files import PathLike

_MOST_OFFSET = 1e3  # In a column's scales. Further from zero, float32 inputs would lose its detail.


def export_policy(policy: GreedyPolicy, has_masks: bool, path: PathLike) -> None:
    require_fourier(policy.function)
    graph, schema = _Graph(deepcopy(policy.to(CPU))), policy.schema
    described = {
        "columns": graph.columns,
        "context": graph.context,
        "actions": policy.labels.tolist(),
        "levers": policy.levers and policy.levers.names,
        "allowed": policy.actions.mask_labels.tolist(),
    }
    described |= categories_of((*schema.state, *schema.context) if schema else ())
    outputs = ["q", "action", "next_state"] if policy.memory else ["q", "action"]
    write_graph(graph, graph.example_inputs(has_masks), outputs, described, path)


class _Graph(torch.nn.Module):
    """A graph cannot raise an error, so an action of -1 stands for one."""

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
        function, memory = self._policy.function, self._policy.memory
        seen, size, is_valid = viewed(function, agents, context, weights)
        if memory and state is not None and taken is not None:
            known = taken.clamp(-1, len(self._policy.labels) - 1)
            is_valid = is_valid & (known == taken)[0] & state.sum().isfinite()
            known = torch.where(state.abs().sum() > 0, known, -1)
            beliefs = memory.filter(state[None], seen, size, known)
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
