"""Packet processing in user space on stock Linux: batches of packets, graphs and device tests.

with netslice.open("pcap:day.pcap") as port:
    for batch in port:
        print(len(batch), batch.length.sum())
"""

from ._batch import HEADERS, Batch, FiveTuple, Flows
from ._device_test import Verdict, device_test
from ._graph import Graph, run
from ._native import VERSION, Error
from ._port import Port, open

__version__: str = VERSION

__all__ = [
    "HEADERS",
    "Batch",
    "Error",
    "FiveTuple",
    "Flows",
    "Graph",
    "Port",
    "Verdict",
    "device_test",
    "open",
    "run",
]
