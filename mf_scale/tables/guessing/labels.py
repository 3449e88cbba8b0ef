"""Recognises missing values and flags, and the different spellings of one label."""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime

from mf_scale.tables.guessing.dates import ISO_DATE
from mf_scale.tables.guessing.numbers import as_number, is_number

MISSING = ("", "na", "n/a", "nan", "null", "#n/a", "<na>", "nat")
NO_NUMBER = (*MISSING, "none", "-nan")  # "none" is not in MISSING because it is a common action.
# Spreadsheets write true and false in the user's language.
TRUTHS = {"true": True, "wahr": True, "vrai": True, "false": False, "falsch": False, "faux": False}
FLAGS = dict.fromkeys(("yes", "y", "t", "true", "1"), 1)
FLAGS |= dict.fromkeys(("no", "n", "f", "false", "0"), 0)
_WHOLE_SECONDS = re.compile(r"(\d\d:\d\d:\d\d)\.0+")


def canonical(text: str) -> str:
    """Return one spelling for equal values, such as 1 and 1.0, or a date and its midnight."""
    word = text.lower()
    if word in TRUTHS:
        return str(TRUTHS[word])
    # Identifiers such as 007 and 1e5 keep their form.
    if ("." in text or "e-" in word or "e+" in word) and is_number(text, "."):
        number = float(re.sub(r"[^\d.e+-]", "", word))
        return str(int(number)) if number.is_integer() else repr(number)
    if ISO_DATE.match(text):
        with suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(text + "-01" * (len(text) == len("2024-03")))
            return str(time.astimezone(UTC) if time.tzinfo else time).removesuffix(" 00:00:00")
    if match := _WHOLE_SECONDS.fullmatch(text):
        return match[1]
    return "0" if text == "-0" else unicodedata.normalize("NFC", text)


def is_word(label: str) -> bool:
    return label not in ("True", "False") and as_number(label) is None and not ISO_DATE.match(label)
