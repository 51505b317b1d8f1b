"""Batches of frames, and their headers as NumPy columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from . import _native

# `Headers` in batch.rs has the same fields.
HEADERS: np.dtype[np.void] = np.dtype(
    [
        ("time_ns", "u8"),
        ("src_ip", "(16,)u1"),
        ("dst_ip", "(16,)u1"),
        ("src_ip4", "u4"),
        ("dst_ip4", "u4"),
        ("length", "u4"),
        ("payload_offset", "u4"),
        ("payload_length", "u4"),
        ("ether_type", "u2"),
        ("vlan", "u2"),
        ("src_port", "u2"),
        ("dst_port", "u2"),
        ("ip_version", "u1"),
        ("protocol", "u1"),
        ("ttl", "u1"),
        ("traffic_class", "u1"),
        ("tcp_flags", "u1"),
        ("is_fragment", "?"),
    ],
    align=True,
)

Scalar = TypeVar("Scalar", bound=np.generic)


class _Column(Generic[Scalar]):
    """An attribute of `Batch` that is the field of its headers with the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, batch: Batch | None, owner: type) -> NDArray[Scalar]:
        column: Any = self if batch is None else batch.headers[self._name]
        return column  # type: ignore[no-any-return]


class Batch(Sequence[bytes]):
    """Ethernet frames as `bytes`, and a read-only array for each field of their headers.

    It is a copy, so it and its arrays may be kept after the port has closed.
    """

    time_ns = _Column[np.uint64]()
    """When it arrived or was recorded, in nanoseconds since the Unix epoch."""
    src_ip = _Column[np.uint8]()
    """The source as a row of 16 bytes. IPv4 is mapped, as in ::ffff:198.18.0.1."""
    dst_ip = _Column[np.uint8]()
    """The destination, in the same form."""
    src_ip4 = _Column[np.uint32]()
    """The source of IPv4 as a number, and otherwise 0."""
    dst_ip4 = _Column[np.uint32]()
    """The destination of IPv4 as a number, and otherwise 0."""
    length = _Column[np.uint32]()
    """The frame's length without the FCS, with what a snap length has cut off."""
    payload_offset = _Column[np.uint32]()
    """Where in the frame the transport header ends."""
    payload_length = _Column[np.uint32]()
    """The bytes after the transport header, without padding."""
    ether_type = _Column[np.uint16]()
    """The type behind any VLAN tags."""
    vlan = _Column[np.uint16]()
    """The outer VLAN, or 0."""
    src_port = _Column[np.uint16]()
    """Of TCP and UDP, and otherwise 0."""
    dst_port = _Column[np.uint16]()
    """Of TCP and UDP, and otherwise 0."""
    ip_version = _Column[np.uint8]()
    """4 or 6. It is 0 for a frame that is not well-formed IP, like the other columns of IP."""
    protocol = _Column[np.uint8]()
    """The IP protocol, behind any extension headers."""
    ttl = _Column[np.uint8]()
    """The TTL or hop limit."""
    traffic_class = _Column[np.uint8]()
    """DSCP and ECN."""
    tcp_flags = _Column[np.uint8]()
    """FIN is 1, SYN 2, RST 4, PSH 8 and ACK 16."""
    is_fragment = _Column[np.bool_]()
    """Whether it is a part of a datagram. Only the first part has ports."""

    def __init__(self, frames: _native.Batch) -> None:
        self._frames = frames
        self.headers: NDArray[np.void] = np.frombuffer(frames.headers(), HEADERS)
        """All columns, as one structured array."""

    def __len__(self) -> int:
        return len(self._frames)

    @overload
    def __getitem__(self, index: int) -> bytes: ...

    @overload
    def __getitem__(self, index: slice) -> list[bytes]: ...

    def __getitem__(self, index: int | slice) -> bytes | list[bytes]:
        if isinstance(index, slice):
            return [self._frames.frame(each) for each in range(len(self))[index]]
        return self._frames.frame(range(len(self))[index])

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._frames.frames())

    def __repr__(self) -> str:
        return f"<netslice.Batch of {len(self)} frames>"


class FiveTuple(NamedTuple):
    """One direction of a flow."""

    src_ip: str
    dst_ip: str
    protocol: int
    src_port: int
    dst_port: int


class Flows:
    """Counts the packets and bytes of each five-tuple, over any number of batches."""

    def __init__(self) -> None:
        self._numbers = _native.Flows()
        self._packets: NDArray[np.int64] = np.zeros(0, np.int64)
        self._bytes: NDArray[np.int64] = np.zeros(0, np.int64)

    def add(self, batch: Batch) -> NDArray[np.int64]:
        """Count a batch, and return the number of each frame's flow, for sums of your own.

        Flows are numbered from 1 as they appear. Frames that are not IP get 0.
        """
        numbers = np.frombuffer(self._numbers.index(batch._frames), np.int64)
        if len(self._numbers) > len(self._packets):
            self._packets = np.pad(self._packets, (0, len(self._numbers)))
            self._bytes = np.pad(self._bytes, (0, len(self._numbers)))
        np.add.at(self._packets, numbers, 1)
        np.add.at(self._bytes, numbers, batch.length.astype(np.int64))
        return numbers

    def __len__(self) -> int:
        return len(self._numbers) - 1

    def key(self, number: int) -> FiveTuple:
        """Return the flow that `add` has given this number."""
        key = self._numbers.key(number) if number > 0 else None
        if key is None:
            raise KeyError(number)
        return FiveTuple(*key)

    def packets(self) -> dict[FiveTuple, int]:
        """Return the frames of each flow."""
        return self._by_flow(self._packets)

    def bytes(self) -> dict[FiveTuple, int]:
        """Return the sum of `Batch.length` for each flow."""
        return self._by_flow(self._bytes)

    def _by_flow(self, sums: NDArray[np.int64]) -> dict[FiveTuple, int]:
        used = sums[1 : len(self._numbers)].tolist()
        return {self.key(number): total for number, total in enumerate(used, start=1)}
