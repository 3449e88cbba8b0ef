"""What evaluation needs from a policy, and the policies that need no fitting."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from torch import Tensor

from mf_scale.data.actions import ActionSet
from mf_scale.data.arrays import as_numbers, to_numpy
from mf_scale.data.labels import Constant, plain_action
from mf_scale.data.levers import Levers
from mf_scale.data.populations import Populations
from mf_scale.data.spaces import to_row
from mf_scale.data.store import Store
from mf_scale.dynamics.memory import Memory
from mf_scale.errors import InputError
from mf_scale.evaluation.data import EvaluationData
from mf_scale.model.encoding import Encoding
from mf_scale.model.spec import Hyperparameters
from mf_scale.policy.greedy import Decisions
from mf_scale.runtime.blocks import clip_offsets
from mf_scale.runtime.sampling import distinct

Method = TypeVar("Method")
GetLabels = Callable[[], np.ndarray | None]

CROSS_FITTED = ", cross-fitted as the model has seen this log"
_AGENTS_AT_ONCE = 2**21


class Remembering(NamedTuple):
    """A policy with memory, and how it sees a log.

    Attributes:
        seen: its own coordinates of each transition's state.
        is_same: (its actions, the log's) flags for which are which.
    """

    memory: Memory
    seen: Tensor
    is_same: np.ndarray


@dataclass(frozen=True, eq=False)
class Table:
    """A row of probabilities for each population. Many share one, so it holds their numbers.

    If the policy `has_memory`, a row is what it would do after that population's logged history.
    """

    picked: np.ndarray
    rows: np.ndarray
    has_memory: bool = False

    def __getitem__(self, numbers: np.ndarray) -> np.ndarray:
        return self.rows[self.picked[numbers]]


@dataclass(frozen=True, eq=False)
class Choices:
    """What a policy would do at each logged population.

    Attributes:
        tables: (populations, A) probabilities of the logged actions. A row adds up to less than 1
            where the policy takes an action that the log lacks. A cross-fitted policy has a table
            for each fold, the logging policy has none, and any other has one.
        note: added to the name of the method.
        whole: the table of a cross-fitted policy's own fit, on all the folds.
        tuned: hyperparameters that suit this log, if the policy has some. They spare a new tuning.
        controller: the policy itself, if it has a memory and so must be run.
        later: its choices at the steps after the first, if they depend on the steps that are left.
    """

    tables: list[Table]
    note: str = ""
    doubts: list[str] = field(default_factory=list)
    tuned: Hyperparameters | None = None
    whole: Table | None = None
    controller: Remembering | None = None
    later: list["Choices"] = field(default_factory=list)

    def in_time(self, steps: int) -> list["Choices"]:
        return [self, *self.later] if self.later else [self] * steps

    @property
    def own(self) -> Table:
        return self.tables[0] if self.whole is None else self.whole

    def at(self, numbers: np.ndarray, folds: np.ndarray | int) -> np.ndarray:
        result = self.tables[0][numbers]
        for fold, table in enumerate(self.tables[1:], 1):
            result = np.where(np.equal(folds, fold)[..., None], table[numbers], result)
        return result


class Policy(Protocol):
    """A model offers one through a method `__policy__`. Only a model has more than a name."""

    name: str
    gamma: float | None = None
    outliers: str = "refuse"
    horizon: int | None = None
    encoding: Encoding | None = None
    levers: Levers | None = None

    def choices(self, data: EvaluationData) -> Choices:
        """What it would do on a log."""

    def actor(self, labels: GetLabels, rng: np.random.Generator) -> Any:
        """An object with `actions_` and `predict`, for a simulator whose actions are `labels()`.

        They are None if it has levers.
        """


class _Marker(Enum):
    """Stands for whoever chose the logged actions, as a policy or a baseline in `mf.evaluate`.

    Example:
        >>> log = mf.envs.make("herding").sample(100, 50)
        >>> print(np.isclose(mf.evaluate(mf.LOGGED, log, gamma=0).value, log.rewards.mean()))
        True
    """

    LOGGED = "the logging policy"

    def __repr__(self) -> str:
        return "mf.LOGGED"


LOGGED, AS_LOGGED = _Marker.LOGGED, Choices([])


class Logged(Policy):
    name = LOGGED.value

    def choices(self, data: EvaluationData) -> Choices:
        return AS_LOGGED

    def actor(self, labels: GetLabels, rng: np.random.Generator) -> Any:
        raise InputError("a simulator has no logging policy; evaluate mf.LOGGED on a log.")


class ConstantPolicy(Policy):
    def __init__(self, constant: Constant) -> None:
        self.label = label = constant.label
        self.name = f"always {getattr(label, 'tolist', lambda: label)()!r}"

    def choices(self, data: EvaluationData) -> Choices:
        row = np.arange(len(data.labels)) == self.place_in(data.actions)
        picked = np.broadcast_to(0, len(data.summaries.sizes))
        return _unmasked(self, Table(picked, row[None]), data)

    def actor(self, labels: GetLabels, rng: np.random.Generator) -> Any:
        known = labels()
        action = self.label if known is None else known[self.place_in(ActionSet(known))]
        return _Actor(known, lambda populations: [action] * len(populations), rng)

    def place_in(self, actions: ActionSet) -> int:
        if (place := actions.place_of(label := plain_action(self.label))) < 0:
            raise InputError(f"there is no action {label!r}; give {actions.on_offer}.")
        return place


class FunctionPolicy(Policy):
    name = "the given function"

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def choices(self, data: EvaluationData) -> Choices:
        if not isinstance(store := data.source, Store):
            raise InputError(
                "a function needs the agents, which an embedded batch no longer has; give the log "
                "itself."
            )
        is_plain = store.schema is None and store.allowed is None and not store.context.size
        is_plain = is_plain and store.sizes.min() == store.sizes.max()
        answers = []
        for _, part in store.parts:
            first = 0
            while first < len(part):
                reach = slice(part.offsets[first], part.offsets[first] + _AGENTS_AT_ONCE)
                count = max(len(clip_offsets(part.offsets, reach)[1]) - 2, 1)
                block = part[first : (first := first + count)]
                is_dense = is_plain and block.weights is None
                given = block.values.reshape(len(block), -1, block.width) if is_dense else block
                answers.append(as_probabilities(self.function(given), len(block), data.actions))
        return _unmasked(self, Table(np.arange(len(store)), np.concatenate(answers)), data)

    def actor(self, labels: GetLabels, rng: np.random.Generator) -> Any:
        return _Actor(labels(), self.function, rng)


def stands_for_its_model(method: Method) -> Method:
    """Evaluate `model.method` as the model itself, which can tell whether it has seen a log."""
    method.stands_for_its_model = True  # type: ignore[attr-defined]
    return method


def as_policy(given: Any, argument: str = "policy") -> Policy:
    if isinstance(given, type):
        raise InputError(
            f"{argument} is the class {given.__name__} itself; give an instance, such as "
            "mf.Constant(label) or mf.MFFQI(gamma).fit(data)."
        )
    if hasattr(given, "stands_for_its_model"):
        given = getattr(given, "__self__", given)
    if hasattr(type(given), "__policy__"):  # A wrapper that forwards attributes is not the model.
        return given.__policy__()
    if isinstance(given, Constant):
        return ConstantPolicy(given)
    if given is LOGGED:
        return Logged()
    if callable(given):
        return FunctionPolicy(given)
    raise InputError(
        f"{argument} is a {type(given).__name__}; give a fitted model, mf.Constant(label), "
        "mf.LOGGED or a function."
    )


@dataclass(frozen=True, eq=False)
class _Actor:
    """Gives a function a model's interface, so that a simulator passes it context and masks too."""

    actions_: np.ndarray | None
    function: Callable[[Any], Any]
    rng: np.random.Generator

    def predict(self, agents: np.ndarray, context: Any = None, allowed: Any = None) -> np.ndarray:
        is_plain = context is None and allowed is None
        given = agents if is_plain else Populations(agents, context=context, allowed=allowed)
        answer = self.function(given)
        if self.actions_ is None:
            return np.array([to_row(each) for each in getattr(answer, "action", answer)])
        below = as_probabilities(answer, len(agents), ActionSet(self.actions_)).cumsum(axis=1)
        draws = self.rng.random((len(agents), 1)) * below[:, -1:]
        return self.actions_[(draws < below).argmax(axis=1)]


def _unmasked(policy: Policy, table: Table, data: EvaluationData) -> Choices:
    """A constant or a function is not held to the masks. If it breaks them, that is a doubt."""
    if data.allowed is None:
        return Choices([table])
    numbers = distinct(data.steps.state, data.steps.next_state[~data.steps.terminal])
    forbidden = (table[numbers] * ~data.allowed[numbers]).sum(axis=1)
    if forbidden.max() < 1e-6:
        return Choices([table])
    share = f"{forbidden.mean():.0%}" if forbidden.mean() >= 0.01 else "under 1%"
    doubt = f"For {share} of the populations, {policy.name} takes an action that is not allowed."
    return Choices([table], doubts=[doubt])


def as_probabilities(
    answer: Any, count: int, actions: ActionSet, unit: str = "population"
) -> np.ndarray:
    """(count, A), from a function's probabilities, labels, rows of levers or `Decisions`."""
    labels = actions.region_labels
    try:
        answer = to_numpy(answer.action if isinstance(answer, Decisions) else answer)
    except ValueError:
        raise InputError(
            f"the policy gave rows of different lengths; give a label for each {unit}, or a "
            f"probability for each of {labels.tolist()}."
        ) from None
    if actions.levers:
        if answer.shape[:1] != (count,):
            raise InputError(
                f"the policy gave shape {answer.shape} for {count:,} populations; give a row for each."
            )
        rows = to_numpy(as_numbers("the policy's answer", answer))
        return actions.places(rows)[:, None] == np.arange(len(actions))
    if answer.shape == (count,) or (answer.shape == (count, 1) and len(labels) > 1):
        chosen = actions.places(answer := answer.ravel())[:, None] == np.arange(len(labels))
        if not (is_known := chosen.any(axis=1)).all():
            raise InputError(
                f"the policy chose {answer.tolist()[is_known.argmin()]!r}; give one of {labels.tolist()}."
            )
        return chosen.astype(np.float64)
    if answer.shape != (count, len(labels)):
        raise InputError(
            f"the policy gave shape {answer.shape} for {count:,} {unit}s; give a label for each, "
            f"or a probability for each of {labels.tolist()}."
        )
    table = to_numpy(as_numbers("the policy's answer", answer)).astype(np.float64)
    if not (is_valid := (table >= 0).all(axis=1) & (np.abs(table.sum(axis=1) - 1) < 1e-3)).all():
        raise InputError(
            f"the policy gave {table[is_valid.argmin()].tolist()}; give probabilities that add up to 1."
        )
    return table / table.sum(axis=1, keepdims=True)
