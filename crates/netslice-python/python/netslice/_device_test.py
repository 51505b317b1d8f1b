"""Testing a device, as `netslice gen --sink` does."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from . import _native
from ._flags import to_words


@dataclass(frozen=True)
class Verdict:
    """What became of a test's traffic. It is true if the device has passed."""

    passed: bool
    reason: str | None
    """Why it has failed."""
    likely_cause: str | None
    """What to check, if nothing has arrived."""
    valid: bool
    """Whether the figures speak of the device, and not of the tester."""
    size: str
    offered: int
    delivered: int
    lost: int
    loss: float
    reordered: int
    duplicates: int
    offered_pps: float
    latency_p50_ns: int | None
    latency_p99_ns: int | None
    highest_rate: float | None
    """After a search, the highest rate that passed: in bits a second if `rate` was, and otherwise in packets."""
    reverse: Verdict | None
    """The other direction's figures, with `both_ways`."""
    sizes: tuple[Verdict, ...] = field(repr=False)
    """A verdict for each of `sizes`. This one is that of the first to fail, or else of the last."""
    report: dict[str, Any] = field(repr=False)
    """All that `--json` prints."""
    text: str = field(repr=False)
    """The summary, as the tool prints it."""

    def __bool__(self) -> bool:
        return self.passed


def _read(way: dict[str, Any], trial: dict[str, Any], text: str) -> Verdict:
    """Read one direction of a trial. The forward one is the trial itself."""
    latency = way["latency_ns"] or {}
    failure = trial["failed"] or {}
    return Verdict(
        passed=not failure,
        reason=failure.get("reason"),
        likely_cause=way.get("likely_cause"),
        valid=way["valid"],
        size=trial["size"],
        offered=way["offered"],
        delivered=way["delivered"],
        lost=way["lost"],
        loss=way["loss"],
        reordered=way["reordered"],
        duplicates=way["duplicates"],
        offered_pps=way["offered_pps"],
        latency_p50_ns=latency.get("p50"),
        latency_p99_ns=latency.get("p99"),
        highest_rate=trial.get("search", {}).get("rate"),
        reverse=_read(way["reverse"], trial, text) if "reverse" in way else None,
        sizes=tuple(_read(size, size, text) for size in way.get("sizes", [])),
        report=way,
        text=text,
    )


def device_test(port: str, sink: str, *, max_loss: float | str = 0, **flags: object) -> Verdict:
    """Send test traffic on `port`, receive it on `sink`, and judge what lies between.

    `flags` are those of `netslice gen`, such as `rate="1Mpps"`, `duration=5` or `both_ways=True`.
    """
    words = to_words({"sink": sink, "max_loss": max_loss, **flags})
    report_text, text = _native.device_test([*words, "--", port])
    report = json.loads(report_text)
    return _read(report, report, text)
