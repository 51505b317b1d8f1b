//! TCP MSS clamping.

use netslice::Frame;
use netslice::wire::header::{Ipv4, Ipv6, Tcp};
use netslice::wire::{Packet, checksum, protocol};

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
    let packet = frame.packet().ok()?;
    let transport = packet.transport_offset();
    let end = packet.payload_offset();
    let mut at = transport + Tcp::LEN;
    // Option 1 is a NOP, and option 2 is the MSS.
    let old = loop {
        at += match *frame.get(at..end)? {
            [1, ..] => 1,
            [2, 4, high, low, ..] => break u16::from_be_bytes([high, low]),
            [1..=255, len @ 2..=255, ..] => len.into(),
            _ => return None,
        };
    };
    if new >= old {
        return None;
    }
    frame[at + 2..at + 4].copy_from_slice(&new.to_be_bytes());
    if frame.offload().checksum().is_none() {
        // A word at an odd offset enters the checksum with its bytes swapped.
        let swapped =
            |word: u16| if (at - transport).is_multiple_of(2) { word } else { word.swap_bytes() };
        let tcp = Tcp::view_mut(&mut frame[transport..])?;
        tcp.set_checksum(checksum::update(tcp.checksum(), swapped(old), swapped(new)));
    }
    Some(())
}

#[inline]
pub fn is_syn(packet: &Packet<&[u8]>) -> bool {
    packet.protocol() == protocol::TCP
        && packet.tcp().is_some_and(|tcp| tcp.flags() & Tcp::SYN != 0)
}
