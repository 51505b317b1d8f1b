"""Keyword arguments as the flags of the tools."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from decimal import Decimal

# The tools take these only in percent, while Python's are fractions like `Verdict.loss`.
_SHARES = ("max_loss", "max_reordered", "max_duplicates")


def _text(name: str, value: object) -> str:
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if not isinstance(value, (int, float)):
        return str(value)
    # Python would write a small number with an exponent.
    number = Decimal(str(value))
    return f"{100 * number:f}%" if name in _SHARES else f"{number:f}"


def to_words(flags: Mapping[str, object]) -> list[str]:
    """Turn `max_loss=0, search=True, sizes=[64, 512]` into the words of a command line."""
    words = []
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif isinstance(value, (list, tuple, range)):
            words.extend(f"{flag}={_text(name, each)}" for each in value)
        elif value is not None and value is not False:
            words.append(f"{flag}={_text(name, value)}")
    return words
