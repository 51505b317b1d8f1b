//! Writing a test packet: copy a template, fill in the flow and the stamp, and add those to
//! precomputed checksums.

use super::Traffic;
use crate::common::test_traffic::Stamp;
use netslice::wire::header::{Ipv4, Ipv6, Udp};
use netslice::wire::{Builder, Mac, checksum, protocol};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

const SHORTEST: usize = 60;

/// Source port, destination port, source and destination.
pub type Tuple = [u128; 4];

#[derive(Clone, Debug)]
pub struct Template {
    bytes: Vec<u8>,
    ipv6: bool,
    /// The offset of the IP header.
    network: usize,
    /// The sums with addresses, ports and stamp all zero.
    ip_sum: u64,
    udp_sum: u64,
}

impl Template {
    pub fn new(traffic: &Traffic, len: usize, device: Option<Mac>) -> Self {
        let ipv6 = traffic.is_ipv6();
        let nobody: IpAddr =
            if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let builder = Builder::udp((nobody, 0).into(), (nobody, 0).into());
        let bytes = traffic.frame(builder, 0, device).min_len(len).build();
        let network = 14 + 4 * traffic.tags.len();
        let udp_len = len - network - if ipv6 { Ipv6::LEN } else { Ipv4::LEN };
        Template {
            ip_sum: Ipv4::view(&bytes[network..]).map_or(0, |ip| (!ip.checksum()).into()),
            // The length counts in the pseudo-header and in the header.
            udp_sum: u64::from(protocol::UDP) + 2 * udp_len as u64,
            bytes,
            ipv6,
            network,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// A finished packet of one flow, from which its later packets are quick to write. Only untagged
    /// IPv4 frames of the minimum size have one.
    #[inline]
    pub fn pattern(&self, tuple: &Tuple, stamp: Stamp) -> Option<Pattern> {
        if self.len() != SHORTEST || self.network != 14 || self.ipv6 {
            return None;
        }
        let mut bytes = [0; SHORTEST];
        self.write(&mut bytes, tuple, Stamp { sequence: 0, ..stamp });
        Some(Pattern { bytes, sum: (!u16::from_be_bytes([bytes[40], bytes[41]])).into() })
    }

    /// `frame` must be [`len`](Self::len) bytes long.
    #[inline(always)]
    pub fn write(&self, frame: &mut [u8], &[from_port, to_port, from, to]: &Tuple, stamp: Stamp) {
        match (<&mut [u8; SHORTEST]>::try_from(&mut *frame), self.bytes.first_chunk()) {
            // A copy of known length is a few moves, and not a call.
            (Ok(frame), Some(bytes)) => *frame = *bytes,
            _ => frame.copy_from_slice(&self.bytes),
        }
        let (ip, addresses, ip_len) = if self.ipv6 {
            (&mut frame[self.network..], words(from) + words(to), Ipv6::LEN)
        } else {
            (&mut frame[self.network..], from as u32 as u64 + to as u32 as u64, Ipv4::LEN)
        };
        if self.ipv6
            && let Some(ip) = Ipv6::view_mut(ip)
        {
            ip.set_source(from.into()).set_destination(to.into());
        } else if let Some(ip) = Ipv4::view_mut(ip) {
            ip.set_source((from as u32).into()).set_destination((to as u32).into());
            ip.set_checksum(!checksum::fold(self.ip_sum + addresses));
        }
        let (udp, payload) = ip[ip_len..].split_at_mut(Udp::LEN);
        if let (Some(udp), Some(payload)) = (Udp::view_mut(udp), payload.first_chunk_mut()) {
            stamp.write(payload);
            let sum = self.udp_sum + addresses + (from_port + to_port) as u64 + stamp.sum();
            udp.set_source_port(from_port as u16).set_destination_port(to_port as u16);
            udp.set_checksum(checksum::nonzero(!checksum::fold(sum)));
        }
    }
}

/// A packet with the sequence number zero, and its UDP sum.
pub struct Pattern {
    bytes: [u8; SHORTEST],
    sum: u64,
}

impl Pattern {
    #[inline(always)]
    pub fn write(&self, frame: &mut [u8], sequence: u32) {
        if let Some(frame) = frame.first_chunk_mut() {
            *frame = self.bytes;
            let checksum = checksum::nonzero(!checksum::fold(self.sum + u64::from(sequence)));
            frame[40..42].copy_from_slice(&checksum.to_be_bytes());
            frame[42 + Stamp::SEQUENCE..][..4].copy_from_slice(&sequence.to_be_bytes());
        }
    }
}

/// The sum of an IPv6 address's 32-bit words.
#[inline]
fn words(address: u128) -> u64 {
    (0..4).map(|word| u64::from((address >> (32 * word)) as u32)).sum()
}
