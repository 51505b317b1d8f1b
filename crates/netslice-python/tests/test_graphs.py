"""Graphs and device tests."""

import netslice
import pytest

COUNTED = """
links = ["source -> both", "both.0 -> end", "both.1 -> out"]
ports.out = "null:"
stages.both = { type = "tee" }
stages.source = { type = "gen", count = 1000 }
stages.end = { type = "sink" }
"""

LINK = """
links = ["a <-> link <-> b"]
ports = { a = "pipe:a", b = "pipe:b" }
stages.link = { type = "wan" }
"""


def test_a_graph_runs_to_its_count_and_reports_its_sink(tmp_path):
    path = tmp_path / "graph.toml"
    path.write_text(COUNTED)
    with netslice.run(path, slices=1) as graph:
        assert graph.wait(60)
        assert graph.stats()["sent"] == 1000
    assert graph.stop()["sinks"]["end"]["test_packets"] == 1000


def test_wrong_graphs_and_flags_are_named():
    with pytest.raises(netslice.Error, match="there is no type `wna`"):
        netslice.run(toml=LINK.replace("wan", "wna"))
    with pytest.raises(netslice.Error, match="--druation"):
        netslice.run(toml=LINK, druation=1)
    with pytest.raises(netslice.Error, match="packets or bits"):
        netslice.device_test("null:", "null:", rate=5)


def test_a_verdict_follows_the_device_and_its_counters(tmp_path):
    def judge(**flags):
        return netslice.device_test("pipe:a", "pipe:b", count=200, drain="1s", **flags)

    with netslice.run(toml=LINK, duration=100) as device:
        verdict = judge(both_ways=True, sizes=[64, "imix"], plot=tmp_path / "plot.svg")
        assert verdict, verdict.text
        assert [(each.size, each.delivered, each.reverse.delivered) for each in verdict.sizes] == [
            ("64", 200, 200),
            ("imix", 200, 200),
        ]
        assert 0 < verdict.latency_p50_ns <= verdict.latency_p99_ns
        assert "passed" in (tmp_path / "plot.svg").read_text()

        device.command("set", "loss", "20%")
        verdict = judge(max_loss=0.00001)
        assert (bool(verdict), verdict.reason) == (False, "too many packets were lost")
        assert device.stats()["dropped"] == {"lost": verdict.lost}
        assert judge(max_loss="90%").passed
