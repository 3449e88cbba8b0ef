"""Splits cells such as `(3, 4)` or `[0.1 0.5 0.2]` into an agent's columns, or into agents."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_scale.data.schema import Layout, places_in
from mf_scale.tables.formats.cells import Block, Cells, DecimalMark
from mf_scale.tables.guessing.labels import OR_CATEGORICAL

# The brackets may follow a type's name, as in Float64[1, 2]. (5) and (0, 5] are no lists.
_LIST = r"(?s)^\s*(array|tensor|c|Any|Int\d+|Float\d+)?(\[.*\]|\(.*[\s,;].*\)|\{.*\})\s*$"
_HAS_WORDS = r"(?i)[\[({\s,;|][\"']?[a-z]"
_NOT_WORDS = r"(?i)np\.\w+|dtype=[\w.]+|\b(nan|na|null|none|missing|true|false)\b"
# These remove what NumPy prints around a number and around an array, and then the brackets.
_WRAPPERS = (
    (r"np\.\w+\(([^()]*)\)", r"\1"),
    (r"(?:array|tensor)\((\[[^()]*\])[^()]*\)", r"\1"),
    (r"^\s*\w*[\[({]\s*|[\s,]*[\])}]\s*$", ""),
)
# Each is a sign, the gap between items, and what replaces it. Only the last one whose sign a cell
# shows counts there, so that 1,5 cannot quietly become two numbers.
_BAR_AND_NESTING = (r"\|", r"\s*\|\s*", "{}"), (r"^\w*[\[(]", r"([\])])[\s,;|]+", r"\1{}")
_SEPARATORS = (
    (r"\s", r"\s+", "{}"),
    (",", r"\s*,\s*", "{}"),
    (";", r"\s*;\s*", "{}"),
    *_BAR_AND_NESTING,
    ("^[\"']", "([\"'])[\\s,;|]+([\"'])", r"\1{}\2"),
)
_MARK = "\x1f"


def number_list_width(cells: Cells) -> int:
    """Return the longest list's length if most cells hold lists of numbers, and 0 otherwise."""
    if not _are_lists(cells):
        return 0
    if _matches(pc.replace_substring_regex(cells.values, _NOT_WORDS, "0"), _HAS_WORDS).any():
        return 0
    return int(_split(cells)[1].max())


def as_columns(block: Block, layout: Layout) -> Block:
    """Add a column for each place in the lists that `layout.widths` announces."""
    for name, width in zip(layout.state, layout.widths, strict=False):
        if not width:
            continue
        items, lengths = _split(cells := block[name])
        if (is_wrong := (lengths != width) & (lengths > 0)).any():
            raise cells.error(
                is_wrong.argmax(),
                f"does not have {width} items, as other lists in the column do; give "
                f"lists='agents' if each item is an agent{OR_CATEGORICAL}.",
            )
        firsts = np.cumsum(lengths) - lengths
        for place, column in enumerate(places_in(name, width)):
            values = items.take(pa.array(firsts + place, mask=lengths == 0))
            block = block | {column: _of_items(cells, values, layout)}
    return block


def as_agents(block: Block, layout: Layout) -> Block:
    """Give each item of the lists in the state and weight columns its own row."""
    names = [*layout.state, *filter(None, [layout.weight])]
    split = {name: _split(block[name]) for name in names if _are_lists(block[name])}
    if not split:
        return block
    first, (_, lengths) = next(iter(split.items()))
    rows = np.arange(len(lengths)).repeat(lengths.clip(min=1))  # An empty list keeps its row.
    places = pa.array(np.cumsum(lengths[rows] > 0) - 1, mask=lengths[rows] == 0)
    result = {name: cells.take(rows) for name, cells in block.items()}
    for name, (items, own) in split.items():
        if (own != lengths).any():
            problem = f"is not as long as the list in column {first!r}; give one item per agent."
            raise block[name].error((own != lengths).argmax(), problem)
        result[name] = _of_items(result[name], items.take(places), layout)
    return result


def _are_lists(cells: Cells) -> bool:
    if not cells.is_text or cells.is_categorical:
        return False
    return 2 * _matches(cells.values, _LIST).sum() > cells.is_given().sum()


def _split(cells: Cells) -> tuple[pa.Array, np.ndarray]:
    """Return all the items, and each cell's count of them. An inner list is one item."""
    texts = cells.values.cast(pa.string())
    is_list = _matches(texts, _LIST)
    if (is_wrong := cells.is_given() & ~is_list).any():
        problem = f"is not a list, as the column's other cells are; correct it{OR_CATEGORICAL}."
        raise cells.error(is_wrong.argmax(), problem)
    inner = pc.if_else(is_list, texts, "")
    for pattern, kept in _WRAPPERS:
        inner = pc.replace_substring_regex(inner, pattern, kept)
    marked = inner
    for sign, pattern, kept in _BAR_AND_NESTING if cells.is_typed_list else _SEPARATORS:
        if (has_sign := _matches(inner, sign)).any():
            split = pc.replace_substring_regex(inner, pattern, kept.format(_MARK))
            marked = pc.if_else(has_sign, split, marked)
    lists = pc.split_pattern(pc.if_else(pc.equal(marked, ""), None, marked), _MARK)
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
    return pc.utf8_trim(lists.flatten(), "\"'"), lengths


def _of_items(cells: Cells, items: pa.Array, layout: Layout) -> Cells:
    point = DecimalMark(cells.part, (), ".")  # Programs write these lists, in any language alike.
    return replace(cells, values=items, decimal_mark=point).without(layout.missing)


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(texts, pattern).fill_null(False))
