//! Finds the IP header behind VLAN tags, MPLS labels, PPPoE and SNAP.

use netslice::wire::header::{Ethernet, Ipv4, Ipv6, Vlan};
use netslice::wire::{checksum, ether_type};

/// The TPIDs that switches used for an outer tag before 802.1ad.
const OLD_SERVICE_TAGS: [u16; 3] = [0x9100, 0x9200, 0x9300];
const MPLS: u16 = 0x8847;
const MPLS_MULTICAST: u16 = 0x8848;
const MPLS_LABEL_LEN: usize = 4;
const PPPOE_SESSION: u16 = 0x8864;
const PPPOE_LEN: usize = 6;
const PPP_IPV4: u8 = 0x21;
const PPP_IPV6: u8 = 0x57;
/// A type field up to this value is a length, and LLC follows (IEEE 802.3 §3.2.6).
const MAX_LENGTH: u16 = 1500;
/// LLC and SNAP, before an EtherType (RFC 1042 and IEEE 802.1H).
const SNAP: [[u8; 6]; 2] = [[0xaa, 0xaa, 3, 0, 0, 0], [0xaa, 0xaa, 3, 0, 0, 0xf8]];
/// The length of LLC and SNAP with the EtherType.
const SNAP_LEN: usize = 8;
/// Ethernet pads a shorter payload to this length.
const SHORTEST_PAYLOAD: usize = 46;

/// Where a frame's IP header is.
pub struct IpHeader {
    pub offset: usize,
    /// Whether the destination MAC follows from the IP destination, and not from a label or session.
    pub is_addressed_by_ip: bool,
    /// Whether the bytes could also be the Ethernet header of an MPLS pseudowire.
    pub is_doubtful: bool,
}

/// Whether an EtherType announces a VLAN tag.
pub fn is_tag(kind: u16) -> bool {
    matches!(kind, ether_type::VLAN | ether_type::SERVICE_VLAN) || OLD_SERVICE_TAGS.contains(&kind)
}

pub fn find_ip(frame: &[u8]) -> Option<IpHeader> {
    let word = |at: usize| Some(u16::from_be_bytes(*frame.get(at..)?.first_chunk()?));
    let encapsulated = |offset| IpHeader { offset, is_addressed_by_ip: false, is_doubtful: false };
    let mut offset = Ethernet::LEN;
    loop {
        match word(offset - 2)? {
            ether_type::IPV4 | ether_type::IPV6 => {
                return Some(IpHeader { offset, is_addressed_by_ip: true, is_doubtful: false });
            }
            MPLS | MPLS_MULTICAST => return behind_labels(frame, offset),
            PPPOE_SESSION => return behind_ppp(frame, offset + PPPOE_LEN).map(encapsulated),
            kind if is_tag(kind) => offset += Vlan::LEN,
            ..=MAX_LENGTH if SNAP.iter().any(|snap| frame[offset..].starts_with(snap)) => {
                offset += SNAP_LEN
            }
            _ => return None,
        }
    }
}

/// Like [`find_ip`], but it also looks into an Ethernet pseudowire (RFC 4448), with or without its
/// control word.
pub fn find_ip_through_pseudowire(frame: &[u8]) -> Option<usize> {
    const CONTROL_WORD_LEN: usize = 4;
    let outer = find_ip(frame);
    let inner = || {
        let (MPLS | MPLS_MULTICAST, labels) = Ethernet::skip_tags(frame)? else { return None };
        let payload = end_of_labels(frame, labels)?;
        let has_control_word = frame.get(payload)? >> 4 == 0;
        let starts = [has_control_word.then_some(payload + CONTROL_WORD_LEN), Some(payload)];
        starts.into_iter().flatten().find_map(|at| Some(at + find_ip(frame.get(at..)?)?.offset))
    };
    match outer {
        Some(ip) if !ip.is_doubtful => Some(ip.offset),
        _ => inner().or(outer.map(|ip| ip.offset)),
    }
}

/// Finds IP behind PPP's protocol field, which may be compressed to one byte (RFC 1661 §6.5).
fn behind_ppp(frame: &[u8], offset: usize) -> Option<usize> {
    match frame.get(offset..)? {
        [0, PPP_IPV4 | PPP_IPV6, ..] => Some(offset + 2),
        [PPP_IPV4 | PPP_IPV6, ..] => Some(offset + 1),
        _ => None,
    }
}

fn end_of_labels(frame: &[u8], offset: usize) -> Option<usize> {
    let labels = frame.get(offset..)?.as_chunks::<MPLS_LABEL_LEN>().0;
    let bottom = labels.iter().position(|label| label[2] & 1 != 0)?;
    Some(offset + (bottom + 1) * MPLS_LABEL_LEN)
}

fn behind_labels(frame: &[u8], offset: usize) -> Option<IpHeader> {
    let offset = end_of_labels(frame, offset)?;
    // MPLS does not name its payload, and a pseudowire's MAC may begin with 4 or 6 (RFC 4928 §2).
    let payload = &frame[offset..];
    let fills_payload = |len: usize| {
        len == payload.len() || (len < payload.len() && payload.len() <= SHORTEST_PAYLOAD)
    };
    let is_doubtful = match payload.first()? >> 4 {
        4 => {
            let ip = Ipv4::view(payload)?;
            let has_right_checksum = checksum::sum(payload.get(..ip.header_len())?) == 0xffff;
            !has_right_checksum && !fills_payload(ip.total_len().into())
        }
        6 => !fills_payload(Ipv6::LEN + usize::from(Ipv6::view(payload)?.payload_len())),
        _ => return None,
    };
    Some(IpHeader { offset, is_addressed_by_ip: false, is_doubtful })
}
