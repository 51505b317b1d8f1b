//! The structs of `netslice_offload`, and their translation.

use crate::boundary::{Failure, Outcome, require};
use crate::loan::DISCARDED;
use netslice::flow_offload::{Action, Flow, Forward, Report};
use netslice::wire::{FlowKey, Mac};
use std::ffi::{c_int, c_uint};
use std::net::{IpAddr, SocketAddr};

const DROP: c_int = 0;
const TO_HOST: c_int = 1;
const FORWARD: c_int = 2;

const NEW_MACS: c_uint = 1;
const LOWER_TTL: c_uint = 2;
const NEW_SOURCE: c_uint = 4;
const NEW_DESTINATION: c_uint = 8;

/// `struct netslice_flow`.
#[repr(C)]
pub struct CFlow {
    pub port: u32,
    version: u8,
    protocol: u8,
    ports: [u16; 2],
    addresses: [[u8; 16]; 2],
}

/// `struct netslice_report`.
#[repr(C)]
pub struct CReport {
    flow: CFlow,
    note: u64,
    packets: u64,
    bytes: u64,
    has_ended: c_int,
}

/// `struct netslice_action`.
#[repr(C)]
pub struct CAction {
    verdict: c_int,
    pub note: u64,
    output: c_uint,
    changes: c_uint,
    destination_mac: [u8; 6],
    source_mac: [u8; 6],
    ports: [u16; 2],
    addresses: [[u8; 16]; 2],
}

fn end(address: [u8; 16], port: u16, is_ipv6: bool) -> SocketAddr {
    let [a, b, c, d, ..] = address;
    if is_ipv6 { (address, port).into() } else { ([a, b, c, d], port).into() }
}

fn bytes(end: SocketAddr) -> [u8; 16] {
    match end.ip() {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    }
}

impl CFlow {
    pub fn key(&self) -> Outcome<FlowKey> {
        require(matches!(self.version, 4 | 6), "a flow's `version` is 4 or 6")?;
        let [source, destination] =
            [0, 1].map(|side| end(self.addresses[side], self.ports[side], self.version == 6));
        Ok(FlowKey::new(self.protocol, source, destination))
    }
}

impl From<&Report> for CReport {
    fn from(Report { flow, packets, bytes: length, end, .. }: &Report) -> Self {
        let ends = [flow.key().source(), flow.key().destination()];
        CReport {
            flow: CFlow {
                port: flow.port() as u32,
                version: if ends[0].is_ipv6() { 6 } else { 4 },
                protocol: flow.key().protocol(),
                ports: ends.map(|end| end.port()),
                addresses: ends.map(bytes),
            },
            note: flow.note(),
            packets: *packets,
            bytes: *length,
            has_ended: end.is_some().into(),
        }
    }
}

impl CAction {
    pub fn check(&self) -> Outcome<()> {
        let known_changes = NEW_MACS | LOWER_TTL | NEW_SOURCE | NEW_DESTINATION;
        if (DROP..=FORWARD).contains(&self.verdict) && self.changes & !known_changes == 0 {
            return Ok(());
        }
        Err(Failure::Misuse("the action's `verdict` or `changes` is unknown"))
    }

    pub fn for_flow(&self, flow: &Flow) -> Action {
        match self.verdict {
            DROP => Action::Drop(DISCARDED),
            TO_HOST => Action::Host,
            _ => Action::Forward(self.forward(flow.key().source().is_ipv6())),
        }
    }

    fn forward(&self, is_ipv6: bool) -> Forward {
        let new_end = |side: usize| end(self.addresses[side], self.ports[side], is_ipv6);
        let mut forward = Forward::by(self.output as usize);
        if self.changes & NEW_MACS != 0 {
            forward = forward.macs(Mac(self.source_mac), Mac(self.destination_mac));
        }
        if self.changes & LOWER_TTL != 0 {
            forward = forward.lower_ttl();
        }
        if self.changes & NEW_SOURCE != 0 {
            forward = forward.source(new_end(0));
        }
        if self.changes & NEW_DESTINATION != 0 {
            forward = forward.destination(new_end(1));
        }
        forward
    }
}
