"""Fixtures: a run folder, captures, and a namespace."""

import os
import subprocess
import sys

import pytest
from scapy.all import ARP, ICMP, IP, TCP, UDP, Dot1Q, Ether, IPv6, IPv6ExtHdrDestOpt, fragment, wrpcap

LINK = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")


def skip(lacking):
    if "CI" in os.environ:
        pytest.fail(f"it needs {lacking}")
    pytest.skip(f"it needs {lacking}")


@pytest.fixture(autouse=True)
def run_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NETSLICE_RUN_DIR", str(tmp_path))


@pytest.fixture
def packets():
    ipv4 = IP(src="198.18.0.1", dst="198.19.0.1", ttl=9, tos=184)
    ipv6 = IPv6(src="2001:db8::1", dst="2001:db8::2", hlim=7)
    made = [
        LINK / ipv4 / TCP(sport=1000, dport=80, flags="SA") / b"hello",
        LINK / Dot1Q(vlan=5) / ipv6 / IPv6ExtHdrDestOpt() / UDP(sport=5, dport=6) / (b"x" * 300),
        LINK / ARP(psrc="198.18.0.1", pdst="198.18.0.2", hwsrc=LINK.src),
        LINK / ipv4 / ICMP(),
        *fragment(LINK / ipv4 / UDP(sport=7, dport=8) / (b"y" * 2000)),
        LINK / ipv4 / TCP(sport=1000, dport=80),
    ]
    for number, packet in enumerate(made):
        packet.time = 1_700_000_000 + number
    return made


@pytest.fixture
def capture(tmp_path, packets):
    wrpcap(str(tmp_path / "day.pcap"), packets)
    return f"pcap:{tmp_path}/day.pcap"


@pytest.fixture
def corpus():
    return os.environ.get("NETSLICE_CORPUS") or skip("the corpus, in NETSLICE_CORPUS")


@pytest.fixture
def in_namespace(tmp_path):
    """Runs a script in a namespace of its own, where a veth joins eth0 and eth1. Returns its output."""
    if os.geteuid() != 0:
        skip("root")
    devices = (
        "echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6 && ip link add eth0 type veth peer name eth1"
        " && ip link set eth0 up && ip link set eth1 up"
        " && until [ $(ip link | grep -c 'state UP') = 2 ]; do sleep 0.01; done"
    )

    def run(script):
        command = ["unshare", "--net", "sh", "-c", devices + ' && exec "$0" -c "$1"', sys.executable, script]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=100, cwd=tmp_path, check=False)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    return run
