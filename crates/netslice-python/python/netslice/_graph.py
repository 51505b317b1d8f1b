"""Running a graph of the built-in stages."""

from __future__ import annotations

import json
from os import PathLike
from typing import TYPE_CHECKING, Any

from . import _native
from ._flags import to_words

if TYPE_CHECKING:
    from typing_extensions import Self

# A run that gives no sample is ending, or has a thread that is stuck.
_ENDING_SECONDS = 30


class Graph:
    """A graph that runs on threads of its own, where `netslice ctl` and `top` see it. `run` starts one."""

    def __init__(self, graph: _native.Graph) -> None:
        self._graph = graph
        self._summary: str | None = None

    def stats(self) -> dict[str, Any]:
        """Return the counters so far, as `netslice ctl stats --json` does, or the last ones once it has ended."""
        sample = self._graph.stats()
        if sample is None and not self.wait(_ENDING_SECONDS):
            raise _native.Error("the graph: it does not answer")
        stats: dict[str, Any] = json.loads(sample) if sample else self.stop()
        return stats

    def command(self, *words: str, stage: str | None = None) -> list[str]:
        """Give a command of `netslice ctl` to the stage that has it, and return its replicas' answers."""
        return self._graph.command(stage, list(words))

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the run to end by itself, and return whether it has."""
        return self._graph.wait(timeout)

    def stop(self) -> dict[str, Any]:
        """End the run, and return its summary. A failure that has cut it short is raised, once."""
        if self._summary is None:
            self._summary, failure = self._graph.stop()
            if failure is not None:
                raise _native.Error(failure)
        summary: dict[str, Any] = json.loads(self._summary)
        return summary

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def run(path: str | PathLike[str] | None = None, *, toml: str | None = None, **flags: object) -> Graph:
    """Start the graph in a file, or in the text `toml`. `flags` are those of every tool, such as `duration=5`."""
    if (path is None) == (toml is None):
        raise TypeError("give either the path of a graph's file, or toml=TEXT")
    return Graph(_native.Graph(path or "toml", toml, to_words(flags)))
