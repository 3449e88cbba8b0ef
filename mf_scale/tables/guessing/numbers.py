"""Recognises numbers in text, and guesses whether a file writes one and a half as 1.5 or 1,5."""

import re
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_scale.errors import InputError

_OTHER = {".": ",", ",": "."}
_SPACERS = " '\u2019\xa0\u202f"  # These can separate thousands with either decimal mark.
_AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
NUMBER = {
    mark: re.compile(
        rf"^[+-]?(([1-9]\d{{0,2}}([{other}{_SPACERS}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)"
        r"([eE][+-]?\d+)?$",
        re.ASCII,
    )
    for mark, other in _OTHER.items()
}


def is_number(text: str) -> bool:
    return any(pattern.match(text) for pattern in NUMBER.values())


def is_fraction(text: str) -> bool:
    """Return whether the text is like 1.1 or 1.10, which may be two names for different things."""
    return bool(re.fullmatch(r"[+-]?\d+\.\d*[1-9]0*", text))


def as_number(label: str) -> int | float | None:
    if not NUMBER["."].match(label) or not re.fullmatch(r"[\d.eE+-]{1,400}", label):
        return None
    if label.lstrip("+-").isdigit():
        return int(label) if abs(int(label)) < 2**63 else None
    return float(label) if np.isfinite(float(label)) else None


def with_point(text: str) -> str:
    """Rewrite a number that has a decimal comma with a point. Other text is unchanged."""
    if "," in text and NUMBER[","].match(text):
        return re.sub(r"[^\d,eE+-]", "", text).replace(",", ".")
    return text


def trimmed(texts: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.utf8_trim_whitespace(texts), "\u2212", "-")


def to_floats(texts: pa.Array, mark: str) -> np.ndarray:
    """Parse trimmed texts, giving NaN for those that are not numbers."""
    numbers = pc.if_else(pc.match_substring_regex(texts, NUMBER[mark].pattern), texts, None)
    ungrouped = pc.replace_substring_regex(numbers, f"[{_OTHER[mark]}{_SPACERS}]", "")
    floats = pc.replace_substring(ungrouped, mark, ".").cast(pa.float64())
    return floats.to_numpy(zero_copy_only=False, writable=True)


def depends_on_mark(texts: pa.Array) -> bool:
    pattern = rf"^\s*[+\x{{2212}}-]?[\d{_SPACERS}]*[.,][\d.,]*([eE][+-]?\d+)?\s*$"
    return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())


def guess_decimal_mark(
    blocks: Iterable[tuple[np.ndarray, list[pa.Array]]],
    names: list[str],
    delimiter: str | None,
    locate: Callable[[int], str],
) -> str:
    """Return the mark that most cells use in the first block that shows one, else the usual one."""
    ambiguous: dict[str, str] = {}
    for rows, arrays in blocks:
        votes = dict.fromkeys(_OTHER, 0)
        for name, array in zip(names, arrays, strict=True):
            if not pa.types.is_string(array.type):
                continue
            texts = trimmed(array)
            fits = {m: pc.match_substring_regex(texts, NUMBER[m].pattern) for m in _OTHER}
            is_ambiguous = pc.match_substring_regex(texts, _AMBIGUOUS)
            for mark, other in _OTHER.items():
                votes[mark] += pc.sum(pc.and_not(fits[mark], fits[other])).as_py() or 0
                has_mark = pc.and_(is_ambiguous, pc.match_substring(texts, mark))
                if (k := pc.index(has_mark, True).as_py()) >= 0:
                    cell = f"{locate(rows[k])}, column {name!r}: {texts[k].as_py()!r}"
                    ambiguous.setdefault(mark, cell)
        if any(votes.values()):
            return max(votes, key=votes.__getitem__)
    usual = "," if delimiter == ";" else "."
    if (other := _OTHER[usual]) in ambiguous:
        raise InputError(
            f"{ambiguous[other]} is ambiguous, as no cell shows whether {other!r} marks decimals or "
            "thousands; give decimal='.' or decimal=','."
        )
    return usual
