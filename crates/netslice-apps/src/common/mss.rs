//! TCP MSS clamping.

use netslice::Frame;
use netslice::wire::header::{Ipv4, Ipv6, Tcp};
use netslice::wire::{Packet, protocol};

/// Lowers the MSS option of a SYN to fit `mtu`, so that TCP does not depend on ICMP for PMTUD.
/// Returns `None` if nothing was changed.
#[cold]
pub fn clamp_mss(frame: &mut Frame, mtu: usize) -> Option<()> {
    let ip_header = if frame.packet().ok()?.ipv6().is_some() { Ipv6::LEN } else { Ipv4::LEN };
    lower_mss(frame, mtu.checked_sub(Tcp::LEN + ip_header)?.try_into().ok()?)
}

/// Like [`clamp_mss`], to the MSS itself.
#[cold]
pub fn lower_mss(frame: &mut Frame, new: u16) -> Option<()> {
    frame.packet_mut().ok()?.clamp_mss(new).then_some(())
}

#[inline]
pub fn is_syn(packet: &Packet<&[u8]>) -> bool {
    packet.protocol() == protocol::TCP
        && packet.tcp().is_some_and(|tcp| tcp.flags() & Tcp::SYN != 0)
}
