//! ICMPv6 Packet Too Big messages about the tunnels' outer packets.
//!
//! Anybody can send such a message. So it counts only if it quotes the SPI and sequence number of a
//! packet that we have sent (RFC 8201 §4), which an off-path attacker cannot know.

use crate::common::esp;
use crate::common::reassembly::FRAGMENT_HEADER;
use crate::gateway::inner::LEAST_IPV6_MTU;
use crate::gateway::shared::{GatewayView, TunnelView};
use netslice::wire::header::{Ipv6, Udp};
use netslice::wire::{Packet, protocol};
use std::sync::atomic::Ordering::Relaxed;

const PACKET_TOO_BIG: u8 = 2;

/// The SPI and the sequence number of a quoted packet, or of its first fragment.
fn esp_header(quote: &[u8]) -> Option<(u32, u32)> {
    let mut next_header = Ipv6::view(quote)?.next_header();
    let mut rest = quote.get(Ipv6::LEN..)?;
    if next_header == protocol::IPV6_FRAGMENT {
        let (&[next, _, high, low, ..], after) = rest.split_first_chunk::<FRAGMENT_HEADER>()?;
        let offset = u16::from_be_bytes([high, low]) >> 3;
        if offset != 0 {
            return None;
        }
        next_header = next;
        rest = after;
    }
    let header = match next_header {
        protocol::UDP => rest.get(Udp::LEN..)?,
        esp::PROTOCOL => rest,
        _ => return None,
    };
    let header = u64::from_be_bytes(*header.first_chunk()?);
    Some(((header >> 32) as u32, header as u32))
}

/// Lowers the PMTU of the tunnel that the message is about. Returns `None` if the message is not
/// valid.
#[cold]
pub fn apply(packet: &Packet<&[u8]>, frame: &[u8], view: &GatewayView) -> Option<()> {
    let &[kind, _, _, _, mtu @ ..] = frame.get(packet.transport_offset()..)?.first_chunk::<8>()?;
    let mtu = u32::from_be_bytes(mtu) as usize;
    if kind != PACKET_TOO_BIG || mtu < LEAST_IPV6_MTU || !packet.checksums_are_valid() {
        return None;
    }
    let quoted = Ipv6::view(packet.payload())?;
    let (spi, number) = esp_header(packet.payload())?;
    let has_sent_it = |tunnel: &&TunnelView| {
        let Some(path) = tunnel.path else { return false };
        let Some(session) = &tunnel.sending else { return false };
        path.local == quoted.source()
            && path.remote.ip() == quoted.destination()
            && tunnel.children.iter().chain([session]).any(|it| it.has_sent(spi, number))
    };
    view.tunnels.values().find(has_sent_it)?.observed.outbound_mtu.store(mtu, Relaxed);
    Some(())
}
