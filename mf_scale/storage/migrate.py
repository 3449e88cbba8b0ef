"""Bringing the tree of an older file up to the current format."""

from collections.abc import Callable

from mf_scale.storage import Tree
from mf_scale.storage.trees import digest

# In version 1, any of these options chose the backup on the log.
_FOR_THE_LOG = "inner", "outer", "rank", "ridge", "iterations"


def _to_version_2(tree: Tree) -> Tree:
    """Keys are named after their fields, and the backup is an option."""
    if tree["kind"] == "checkpoint":
        return _checkpoint(tree)
    if tree["kind"] == "Embedded":
        _rename(tree, vectors="summaries")
    holder = tree.get("summaries") or tree.get("fitted", {})
    if "agent_map" in holder.get("function", {}):
        _function(holder["function"])
    _schema(holder.get("function", holder).get("schema"))
    if tree["kind"] == "MeanFieldControl":
        _control(holder)
    if tree["kind"] == "MFFQI":
        _coverage(_rename(holder, experience="coverage")["coverage"])
        _backup(tree["options"], holder["settings"], holder["summary"])
    return tree


def _checkpoint(tree: Tree) -> Tree:
    content = tree["content"]
    if "the type of device" in tree["identity"]:
        return {"kind": "checkpoint", "outdated": "tuning" if "why" in content else "iteration"}
    if "costs" in tree["identity"]:
        return _control_checkpoint(tree)
    if "moment_map" in content:
        tree["content"] = {"maps": content, "checksum": digest(content)}
    # This checksum covers a table's schema, whose keys have changed. Each shard's agents are
    # still checked.
    return tree | {"unchecked": ["the data's populations"]}


def _control_checkpoint(tree: Tree) -> Tree:
    """Only the features and sums are kept. It knew its log by a few agents, so a fit checks the sums."""
    redone = {
        "calibration": "search for indices",
        "doubts": "regression on all steps",
        "planner": "planning",
    }
    for key, work in redone.items():
        if key in tree["content"]:
            return {"kind": "checkpoint", "outdated": work}
    return tree | {"unchecked": ["the data's cells"]}


def _control(policy: Tree) -> None:
    """Under a fixed logging rule, it followed that rule nine times in ten."""
    planned, planner = policy["planned"], policy["planned"]["planner"]
    del planner["agents"], planner["shares"]  # Logged agents, which only the planning needed.
    _indices(planner["model"])
    planner["model"]["quadratic"]["reward"] = "quadratic"
    actions, cap = len(planner["model"].pop("doubts")), planner.pop("cap")
    costs, planned["budget"] = (
        (cap["costs"].tolist(), cap["budget"]) if cap else ([0.0] * actions, None)
    )
    policy |= {
        "gamma": planner["gamma"],
        "limits": {"costs": costs, "eligible": [None] * actions, "budget": planned["budget"]},
        "leaving": None,
        "effects": None,
        "dtype": "float32",
        "own_share": 1.0 if planned.pop("variation")["shares"] >= 2.5 else 0.1,
        "bisections": 16,
    }


def _indices(model: Tree) -> None:
    """Each index had two links. Now each link has its own index."""
    coupling = model.pop("coupling")
    columns = (coupling[key] for key in ("weights", "shifts", "links", "ends", "strengths"))
    model["indices"] = [
        {"weights": weights, "shift": shift, "link": link, "ends": ends, "strength": strength}
        for weights, shift, links, ends, strength in zip(*columns, strict=True)
        for link in links
    ]


def _function(function: Tree) -> None:
    spec = _rename(function, agent_map="feature_map", space="spec")["spec"]
    spec["is_centred"] = not spec.pop("paper")
    view = _rename(spec, projection="view")["view"]
    if (gates := view.pop("gates", None)) is not None:
        view |= {"view": "gated", "gates": gates}


def _schema(schema: Tree | None) -> None:
    """Before this key, a row without any state was an agent if every column could be missing."""
    if schema is not None:
        could_be_empty = all(column["has_missing"] for column in schema["state"])
        schema["keeps_empty_rows"] = schema.get("keeps_empty_rows", True) and could_be_empty


def _coverage(coverage: Tree) -> None:
    _rename(coverage, traits="descriptors", summaries="statistics")
    _rename(coverage, habit="behaviour", witnesses="fingerprint")
    for name in ("statistics", "embeddings", "pairs"):
        _rename(coverage[name], reach="radius")


def _backup(options: Tree, settings: Tree, summary: Tree) -> None:
    used = "dynamics" if settings["view"] == "latent" else "log"
    settings["backup"] = summary["model"]["backup"] = used
    is_chosen = options["view"] == "auto" and any(options[k] != "auto" for k in _FOR_THE_LOG)
    options["backup"] = used if is_chosen else "auto"


def _rename(node: Tree, **new_names: str) -> Tree:
    for old, new in new_names.items():
        node[new] = node.pop(old)
    return node


# Entry k rewrites a tree of version k + 1 as one of version k + 2. The tree's "kind" says what it
# holds. To change the format, append a function here and run `python -m tests.saved.record`.
MIGRATIONS: list[Callable[[Tree], Tree]] = [_to_version_2]

FORMAT_VERSION = len(MIGRATIONS) + 1


def migrate(tree: Tree, version: int) -> Tree:
    for step in MIGRATIONS[version - 1 :]:
        tree = step(tree)
    return tree
