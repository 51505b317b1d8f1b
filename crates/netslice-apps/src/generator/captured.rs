//! Test packets that imitate those of a capture: the same flows, sizes and markings, with the stamp as
//! their payload.

use super::{Tag, Traffic};
use crate::common::test_traffic::Stamp;
use netslice::Frame;
use netslice::wire::header::{Ethernet, Ipv4, Ipv6, Tcp, Udp, Vlan};
use netslice::wire::{Builder, FlowKey, Mac, Packet, checksum};

/// A capture on a host has super-frames, so a longer packet is cut to this.
const LONGEST_PACKET: usize = 1500;

/// What is kept of a captured packet.
#[derive(Clone, Debug)]
pub struct Captured {
    pub(super) flow: FlowKey,
    pub(super) tags: Vec<Tag>,
    /// With the options of the original counted in.
    pub(super) payload_len: usize,
    tcp: Option<Tcp>,
    ttl: u8,
    traffic_class: u8,
}

impl Captured {
    /// Returns `None` unless the Ethernet `frame` is UDP or TCP, and no fragment.
    pub fn of(frame: &Frame) -> Option<Self> {
        let packet = frame.packet().ok().filter(|it| it.ports().is_some() && !it.is_fragment())?;
        let tags =
            frame[Ethernet::LEN..packet.network_offset()].chunks(Vlan::LEN).filter_map(Vlan::view);
        let mut captured = Captured {
            flow: packet.flow(),
            tags: tags.map(|tag| Tag { id: tag.id(), priority: tag.priority() }).collect(),
            payload_len: 0,
            tcp: packet.tcp().copied(),
            ttl: packet.ttl(),
            traffic_class: packet.traffic_class(),
        };
        let len = packet.payload_offset() + packet.payload().len() - packet.network_offset();
        captured.payload_len = len.min(LONGEST_PACKET).saturating_sub(captured.headers_len());
        Some(captured)
    }

    /// Its addresses and ports.
    pub fn flow(&self) -> FlowKey {
        self.flow
    }

    pub(super) fn is_tcp(&self) -> bool {
        self.tcp.is_some()
    }

    /// Of IP and the transport, without options.
    pub(super) fn headers_len(&self) -> usize {
        let ip = if self.flow.source().is_ipv6() { Ipv6::LEN } else { Ipv4::LEN };
        ip + if self.is_tcp() { Tcp::LEN } else { Udp::LEN }
    }

    pub(super) fn least_payload(&self) -> usize {
        if self.is_tcp() { Stamp::LEN_IN_TCP } else { Stamp::LEN }
    }
}

/// A finished frame, but for its stamp.
#[derive(Clone, Debug)]
pub(super) struct Prepared {
    bytes: Vec<u8>,
    payload_at: usize,
    checksum_at: usize,
}

impl Prepared {
    /// Makes a frame of `len` bytes from template `index`.
    pub fn new(traffic: &Traffic, index: usize, len: usize, device: Option<Mac>) -> Self {
        let captured = &traffic.templates[index];
        let flow = if traffic.is_reverse { captured.flow.reversed() } else { captured.flow };
        let payload_at = traffic.headers_len(index);
        let (packet, checksum_at) = match captured.tcp {
            Some(tcp) => {
                let segment = Builder::tcp(flow.source(), flow.destination(), tcp.flags());
                (
                    segment.sequence(tcp.sequence(), tcp.acknowledgment()),
                    payload_at - Tcp::LEN + Tcp::CHECKSUM_AT,
                )
            }
            None => (
                Builder::udp(flow.source(), flow.destination()),
                payload_at - Udp::LEN + Udp::CHECKSUM_AT,
            ),
        };
        let mut bytes = traffic.frame(packet.ttl(captured.ttl), index, device).min_len(len).build();
        if let Ok(mut packet) = Packet::parse(&mut bytes[..]) {
            packet.set_traffic_class(captured.traffic_class);
        }
        Prepared { bytes, payload_at, checksum_at }
    }

    #[inline]
    pub fn write(&self, frame: &mut [u8], stamp: Stamp) {
        frame.copy_from_slice(&self.bytes);
        if let Some(payload) = frame[self.payload_at..].first_chunk_mut() {
            stamp.write(payload);
        }
        if let Some(field) = frame[self.checksum_at..].first_chunk_mut() {
            let sum = u64::from(!u16::from_be_bytes(*field)) + stamp.sum();
            // In TCP, all ones is as right as zero.
            *field = checksum::nonzero(!checksum::fold(sum)).to_be_bytes();
        }
    }
}
