"""Keyword arguments as the flags of the tools."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from decimal import Decimal


def _text(value: object) -> str:
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    # Python would write a small share with an exponent.
    return f"{Decimal(repr(value)):f}" if type(value) is float else str(value)


def to_words(flags: Mapping[str, object]) -> list[str]:
    """Turn `max_loss=0, search=True, sizes=[64, 512]` into the words of a command line."""
    words = []
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif isinstance(value, (list, tuple, range)):
            words.extend(f"{flag}={_text(each)}" for each in value)
        elif value is not None and value is not False:
            words.append(f"{flag}={_text(value)}")
    return words
