"""What the Python benchmarks run: python_loads.py totals|flood LIBRARY SOURCE [SECONDS], or --version."""

from __future__ import annotations

import hashlib
import importlib.metadata
import itertools
import json
import resource
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

Totals = dict[Any, int]


def totals_with_netslice(path: str) -> Callable[[], Totals]:
    import netslice

    def work() -> Totals:
        flows = netslice.Flows()
        with netslice.open(f"pcap:{path}") as port:
            for batch in port:
                flows.add(batch)
        return flows.bytes()

    return work


def totals_with_dpkt(path: str) -> Callable[[], Totals]:
    import dpkt

    def text(address: bytes) -> str:
        return socket.inet_ntop(socket.AF_INET if len(address) == 4 else socket.AF_INET6, address)

    def work() -> Totals:
        totals: Counter[tuple[bytes, bytes, int, int, int]] = Counter()
        with open(path, "rb") as file:
            for _, frame in dpkt.pcap.Reader(file):
                ip = dpkt.ethernet.Ethernet(frame).data
                totals[ip.src, ip.dst, ip.p, ip.data.sport, ip.data.dport] += len(frame)
        return {(text(key[0]), text(key[1]), *key[2:]): total for key, total in totals.items()}

    return work


def totals_with_scapy(path: str) -> Callable[[], Totals]:
    from scapy.config import conf
    from scapy.layers.inet import IP, TCP, UDP
    from scapy.layers.inet6 import IPv6
    from scapy.layers.l2 import Ether
    from scapy.utils import PcapReader

    # Scapy is at its best when it dissects only the layers that are needed.
    conf.layers.filter([Ether, IP, IPv6, TCP, UDP])

    def work() -> Totals:
        totals: Counter[tuple[str, str, int, int, int]] = Counter()
        for packet in PcapReader(path):
            ip = packet.payload
            protocol = ip.proto if isinstance(ip, IP) else ip.nh
            totals[ip.src, ip.dst, protocol, ip.payload.sport, ip.payload.dport] += packet.wirelen or 0
        return totals

    return work


def totals(library: str, path: str) -> dict[str, Any]:
    """Add up the bytes of each five-tuple. The time leaves out the imports."""
    prepare = {"netslice": totals_with_netslice, "dpkt": totals_with_dpkt, "scapy": totals_with_scapy}
    work = prepare[library](path)
    started = time.perf_counter()
    found = work()
    seconds = time.perf_counter() - started
    peak_mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    lines = sorted(" ".join(map(str, (*key, total))) for key, total in found.items())
    digest = hashlib.sha256("".join(line + "\n" for line in lines).encode()).hexdigest()
    return {"seconds": seconds, "peak_mebibytes": peak_mebibytes, "digest": digest}


def announce() -> None:
    print("ready", file=sys.stderr, flush=True)


def flood_with_netslice(port_name: str) -> dict[str, Any]:
    """Read the destination port of each packet, until the flood has ended."""
    import netslice

    with netslice.open(port_name, timeout=1) as port:
        announce()
        first = port.receive()
        started = last = time.perf_counter()
        read = 0
        for batch in itertools.chain([first], port):
            read += int((batch.dst_port == 9).sum())
            last = time.perf_counter()
        return {"read": read, "seconds": last - started, "missed": port.account["missed"]}


def flood_with_scapy(device: str, seconds: float) -> dict[str, Any]:
    from scapy.config import conf
    from scapy.layers.inet import IP, UDP
    from scapy.layers.l2 import Ether
    from scapy.sendrecv import sniff

    conf.layers.filter([Ether, IP, UDP])
    times: list[float] = []

    def note(packet: Any) -> None:
        if getattr(packet, "dport", 0) == 9:
            times.append(time.perf_counter())

    sniff(iface=device, prn=note, store=False, timeout=seconds, started_callback=announce)
    return {"read": len(times), "seconds": times[-1] - times[0]}


def main(words: list[str]) -> None:
    if words == ["--version"]:
        print("Python", sys.version.split()[0])
        for name in ("netslice", "numpy", "dpkt", "scapy"):
            print(name, importlib.metadata.version(name))
    elif words[0] == "totals":
        print(json.dumps(totals(words[1], words[2])))
    elif words[1] == "netslice":
        print(json.dumps(flood_with_netslice(words[2])))
    else:
        print(json.dumps(flood_with_scapy(words[2], float(words[3]))))


if __name__ == "__main__":
    main(sys.argv[1:])
