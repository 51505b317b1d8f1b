//! A copy of some frames, with a row of their headers for each.

use netslice::Frame;
use netslice::wire::header::{Ethernet, Vlan};
use netslice::wire::{Offload, Packet, ether_type};
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use std::net::IpAddr;
use zerocopy::{Immutable, IntoBytes};

/// `HEADERS` in `_batch.py` has the same fields.
#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct Headers {
    time_ns: u64,
    pub src_ip: [u8; 16],
    pub dst_ip: [u8; 16],
    src_ip4: u32,
    dst_ip4: u32,
    length: u32,
    payload_offset: u32,
    payload_length: u32,
    ether_type: u16,
    vlan: u16,
    pub src_port: u16,
    pub dst_port: u16,
    pub ip_version: u8,
    pub protocol: u8,
    ttl: u8,
    traffic_class: u8,
    tcp_flags: u8,
    is_fragment: bool,
    padding: [u8; 6],
}

/// An address in the columns for both families, where IPv4 is mapped (RFC 4291 §2.5.5.2), and for IPv4 alone.
fn columns(address: IpAddr) -> ([u8; 16], u32) {
    match address {
        IpAddr::V4(address) => (address.to_ipv6_mapped().octets(), address.into()),
        IpAddr::V6(address) => (address.octets(), 0),
    }
}

impl Headers {
    #[inline]
    fn read(frame: &[u8], offload: Offload) -> Self {
        let mut row = Headers::default();
        let Some((kind, network)) = Ethernet::skip_tags(frame) else { return row };
        row.ether_type = kind;
        row.vlan = Vlan::view(&frame[Ethernet::LEN..network]).map_or(0, Vlan::id);
        let Ok(packet) = Packet::parse_offloaded(frame, offload) else { return row };
        (row.src_ip, row.src_ip4) = columns(packet.source());
        (row.dst_ip, row.dst_ip4) = columns(packet.destination());
        (row.src_port, row.dst_port) = packet.ports().unwrap_or_default();
        row.ip_version = if kind == ether_type::IPV6 { 6 } else { 4 };
        row.protocol = packet.protocol();
        row.ttl = packet.ttl();
        row.traffic_class = packet.traffic_class();
        row.tcp_flags = packet.tcp().map_or(0, |tcp| tcp.flags());
        row.is_fragment = packet.is_fragment();
        row.payload_offset = packet.payload_offset() as u32;
        row.payload_length = packet.payload().len() as u32;
        row
    }
}

#[pyclass(frozen, module = "netslice._native")]
#[derive(Default)]
pub struct Batch {
    /// The frames, back to back.
    bytes: Vec<u8>,
    ends: Vec<usize>,
    pub headers: Vec<Headers>,
}

impl Batch {
    /// Large enough that Python's own cost for a batch does not count, and small enough for the cache.
    const MAX_FRAMES: usize = 4096;
    const MAX_BYTES: usize = 1 << 20;

    pub fn is_full(&self) -> bool {
        self.ends.len() >= Self::MAX_FRAMES || self.bytes.len() >= Self::MAX_BYTES
    }

    /// Copies a frame in. Returns false for one that cannot be made into Ethernet.
    #[inline]
    pub fn push(&mut self, frame: &Frame) -> bool {
        let record = frame.record();
        let Some(translation) = record.link_type.to_ethernet(frame) else { return false };
        let start = self.bytes.len();
        self.bytes.extend(translation.header.iter().flatten());
        self.bytes.extend_from_slice(&frame[translation.skip..]);
        let offload = if translation.header.is_some() { Offload::NONE } else { frame.offload() };
        let mut row = Headers::read(&self.bytes[start..], offload);
        row.time_ns = record.unix_nanos;
        row.length = ((self.bytes.len() - start) as u32).saturating_add(record.missing);
        // A file's port has put zeros in the place of what the snap length cut off.
        self.bytes.truncate(self.bytes.len().saturating_sub(frame.zero_padding()).max(start));
        self.ends.push(self.bytes.len());
        self.headers.push(row);
        true
    }
}

#[pymethods]
impl Batch {
    fn __len__(&self) -> usize {
        self.ends.len()
    }

    fn frame<'py>(&self, py: Python<'py>, index: usize) -> PyResult<Bound<'py, PyBytes>> {
        let end = *self
            .ends
            .get(index)
            .ok_or_else(|| PyIndexError::new_err("the batch has no such frame"))?;
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        Ok(PyBytes::new(py, &self.bytes[start..end]))
    }

    fn frames<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyBytes>>> {
        (0..self.ends.len()).map(|index| self.frame(py, index)).collect()
    }

    fn headers<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, self.headers.as_bytes())
    }
}
