"""Receiving from and sending on one port."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, SupportsBytes

from . import _native
from ._batch import Batch

if TYPE_CHECKING:
    from typing_extensions import Self, TypeAlias

    Frame: TypeAlias = "bytes | bytearray | memoryview | SupportsBytes"


def _to_bytes(frame: Any) -> bytes:
    # `bytes` would make zeros of a number.
    if not isinstance(frame, (bytes, bytearray, memoryview)) and not hasattr(frame, "__bytes__"):
        raise TypeError(f"a frame is bytes or a scapy packet, and not {type(frame).__name__}")
    return bytes(frame)


def _flatten(frames: Any) -> list[bytes]:
    if not isinstance(frames, Iterable) or isinstance(frames, (str, bytes, bytearray, memoryview)):
        return [_to_bytes(frames)]
    # A scapy packet is iterable too, and yields one packet for each value of its ranges.
    return [_to_bytes(frame) for frame in frames]


class Port:
    """An open port. Iterating gives batches that are not empty, until a file ends or `timeout` passes without one."""

    def __init__(self, name: str, *, take: bool = False, timeout: float | None = None) -> None:
        self._port = _native.Port(name, take)
        self.timeout = timeout

    @property
    def info(self) -> dict[str, Any]:
        """The back end and the mode that the port got."""
        info: dict[str, Any] = json.loads(self._port.info)
        return info

    @property
    def account(self) -> dict[str, Any]:
        """What has become of every packet. `missed` are those that found the ring full."""
        account: dict[str, Any] = json.loads(self._port.account())
        return account

    def receive(self, timeout: float | None = None) -> Batch:
        """Wait for frames. The batch is empty after `timeout` seconds. A file's end raises `EOFError`."""
        frames = self._port.receive(timeout)
        if frames is None:
            raise EOFError("the file has been read to its end")
        return Batch(frames)

    def send(self, frames: Frame | Iterable[Frame], timeout: float | None = None) -> int:
        """Send one Ethernet frame or many, each as bytes or a scapy packet.

        It waits while the port is full, and returns how many it has taken: fewer only after `timeout`.
        """
        return self._port.send(_flatten(frames), timeout)

    def fileno(self) -> int:
        """Return a descriptor for `select` or asyncio. When it is readable, call `receive(0)`."""
        return self._port.fileno()

    def close(self) -> None:
        """Send what is waiting, and close the port. Its account can still be read."""
        self._port.close()

    def __iter__(self) -> Iterator[Batch]:
        while frames := self._port.receive(self.timeout):
            yield Batch(frames)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open(name: str, *, take: bool = False, timeout: float | None = None) -> Port:
    """Open a port, such as "eth0", "xdp:eth0", "pipe:a" or "pcap:day.pcap".

    A device's bare name and `packet:` give copies of both directions. With `take`, they take what is
    not for the host, as `xdp:` always does. `timeout` ends a `for` loop after so many idle seconds.
    """
    return Port(name, take=take, timeout=timeout)
