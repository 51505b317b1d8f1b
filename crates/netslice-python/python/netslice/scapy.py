"""A scapy socket on any netslice port."""

from __future__ import annotations

import select
import time
from collections import deque
from typing import Any

from scapy.layers.l2 import Ether
from scapy.packet import Packet
from scapy.supersocket import SuperSocket

from ._port import Port

__all__ = ["Socket"]


class Socket(SuperSocket):
    """Serves `sniff(opened_socket=...)`, `sendp(..., socket=...)` and its own `sr` and `sr1`."""

    desc = "read and write Ethernet frames on a netslice port"

    def __init__(self, port: str, *, take: bool = False) -> None:
        # The base class closes its objects when they go, also after a failure here.
        self.closed = True
        self.port = Port(port, take=take)
        self.closed = False
        self.iface = port
        self._waiting: deque[tuple[bytes, int]] = deque()
        self._has_ended = False

    def _is_ready(self, timeout: float | None = 0) -> bool:
        """Return whether there is a frame, or the end of a file, to report."""
        if not self._waiting and not self._has_ended:
            try:
                batch = self.port.receive(timeout)
                self._waiting.extend(zip(batch, batch.time_ns.tolist()))
            except EOFError:
                self._has_ended = True
        return bool(self._waiting) or self._has_ended

    def recv_raw(self, x: int = 0) -> tuple[type[Packet] | None, bytes | None, float | None]:
        """Wait for the next frame, and return its class, its bytes and its time."""
        self._is_ready(None)
        if not self._waiting:
            raise EOFError
        frame, time_ns = self._waiting.popleft()
        return Ether, frame, time_ns / 1_000_000_000

    def send(self, x: Packet) -> int:
        """Send one frame, and return its length."""
        frame = bytes(x)
        if isinstance(x, Packet):
            x.sent_time = time.time()
        self.port.send(frame)
        return len(frame)

    def fileno(self) -> int:
        return self.port.fileno()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.port.close()

    @staticmethod
    def select(sockets: list[Any], remain: float | None = None) -> list[Any]:
        """Return the sockets that have a frame. Ours may hold some that their descriptors do not show."""
        ours = [each for each in sockets if isinstance(each, Socket)]
        wait = 0 if any(each._is_ready() for each in ours) else remain
        readable, _, _ = select.select(sockets, [], [], wait if wait is None else max(wait, 0))
        others = [each for each in readable if each not in ours]
        return others + [each for each in ours if each._is_ready()]
