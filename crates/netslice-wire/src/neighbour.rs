//! Address resolution: ARP (RFC 826) and neighbour discovery (NDP, RFC 4861).

use crate::build::as_ipv6;
use crate::header::{Arp, Ethernet, Icmp, Ipv6};
use crate::{Mac, Packet, ether_type, protocol};
use std::net::{IpAddr, Ipv6Addr};

/// The ICMPv6 type that asks for a neighbour.
pub const SOLICITATION: u8 = 135;
/// The ICMPv6 type that answers.
pub const ADVERTISEMENT: u8 = 136;

const ADVERTISEMENT_LEN: usize = 32;
const ROUTER: u32 = 1 << 31;
const SOLICITED: u32 = 1 << 30;
const OVERRIDE: u32 = 1 << 29;
const SOURCE_MAC_OPTION: u8 = 1;
const TARGET_MAC_OPTION: u8 = 2;
/// The hop limit that proves that no router forwarded a message (RFC 4861 §7.1).
const ON_LINK: u8 = 255;

/// The length of the longest frame of [`write_request`].
pub const MAX_REQUEST_LEN: usize = Ethernet::LEN + Ipv6::LEN + ADVERTISEMENT_LEN;

/// Like [`write_request`], as a vector and optionally on a VLAN.
pub fn request(mac: Mac, source: Option<IpAddr>, target: IpAddr, vlan: Option<u16>) -> Vec<u8> {
    let mut room = [0; MAX_REQUEST_LEN];
    let (macs, rest) = write_request(mac, source, target, &mut room).split_at(2 * size_of::<Mac>());
    let tag = vlan.map(|id| [ether_type::VLAN.to_be_bytes(), (id & 0x0fff).to_be_bytes()]);
    [macs, tag.as_slice().as_flattened().as_flattened(), rest].concat()
}

/// Writes a frame from `mac` that asks who has `target`, and returns the part of `out` that it takes.
///
/// Without a `source` of the same family it asks as a station that has no address yet
/// (RFC 5227 §2.1.1, RFC 4862 §5.4.2), which leaves no entry in the neighbour's cache.
pub fn write_request(
    mac: Mac,
    source: Option<IpAddr>,
    target: IpAddr,
    out: &mut [u8; MAX_REQUEST_LEN],
) -> &[u8] {
    let mut link = *Ethernet::default().set_source(mac);
    let len = match (target, source) {
        (IpAddr::V4(target), source) => {
            let mut arp = *arp(Arp::REQUEST).set_sender_mac(mac).set_target_ip(target);
            if let Some(IpAddr::V4(source)) = source {
                arp.set_sender_ip(source);
            }
            link.set_destination(Mac::BROADCAST).set_ether_type(ether_type::ARP);
            concatenate(&[link.bytes(), arp.bytes()], out)
        }
        (IpAddr::V6(target), source) => {
            let (source, option) = match source {
                Some(IpAddr::V6(source)) => (source, [&[SOURCE_MAC_OPTION, 1][..], &mac.0]),
                _ => (Ipv6Addr::UNSPECIFIED, [&[][..]; 2]),
            };
            let target = target.octets();
            let [.., a, b, c] = target;
            let group = Ipv6Addr::from([0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, a, b, c]);
            link.set_destination(Mac([0x33, 0x33, 0xff, a, b, c])).set_ether_type(ether_type::IPV6);
            let icmp = *Icmp::default().set_kind(SOLICITATION);
            let payload_len = Icmp::LEN + target.len() + option[0].len() + option[1].len();
            let ip = discovery_header(source, group, payload_len);
            concatenate(
                &[link.bytes(), ip.bytes(), icmp.bytes(), &target, option[0], option[1]],
                out,
            )
        }
    };
    if let Ok(mut packet) = Packet::parse(&mut out[..len]) {
        packet.recompute_checksums();
    }
    &out[..len]
}

/// Writes `parts` one after another, and returns their length.
fn concatenate(parts: &[&[u8]], out: &mut [u8]) -> usize {
    out.iter_mut().zip(parts.iter().copied().flatten()).map(|(to, from)| *to = *from).count()
}

fn discovery_header(source: Ipv6Addr, destination: Ipv6Addr, payload_len: usize) -> Ipv6 {
    let mut ip = Ipv6::default();
    ip.set_version_class_label(6 << 28).set_payload_len(payload_len as u16);
    ip.set_next_header(protocol::ICMPV6).set_hop_limit(ON_LINK);
    *ip.set_source(source).set_destination(destination)
}

/// The address and station that `frame` announces, if it is an ARP reply or an advertisement.
pub fn answer(frame: &[u8]) -> Option<(IpAddr, Mac)> {
    if let (ether_type::ARP, offset) = Ethernet::skip_tags(frame)? {
        let arp = Arp::view(&frame[offset..]).filter(|arp| arp.operation() == Arp::REPLY)?;
        return Some((arp.sender_ip().into(), arp.sender_mac()));
    }
    let packet = discovery(frame, ADVERTISEMENT)?;
    let (&target, mut options) = packet.payload().split_first_chunk::<16>()?;
    while let [kind, words @ 1..=255, a, b, c, d, e, f, ..] = *options {
        if kind == TARGET_MAC_OPTION {
            return Some((target.into(), Mac([a, b, c, d, e, f])));
        }
        options = options.get(usize::from(words) * 8..)?;
    }
    Some((target.into(), Ethernet::view(frame)?.source()))
}

/// Parses `frame` if it is an on-link NDP message of type `kind`.
fn discovery(frame: &[u8], kind: u8) -> Option<Packet<&[u8]>> {
    Packet::parse(frame).ok().filter(|packet| {
        packet.protocol() == protocol::ICMPV6
            && packet.ttl() == ON_LINK
            && !packet.is_fragment()
            && frame[packet.transport_offset()] == kind
    })
}

/// An ARP request or a neighbour solicitation, which can be answered without allocating.
#[derive(Clone, Copy, Debug)]
pub struct Question<'frame> {
    /// The Ethernet header with its VLAN tags.
    link: &'frame [u8],
    asker_mac: Mac,
    asker_ip: IpAddr,
    target: IpAddr,
}

impl<'frame> Question<'frame> {
    /// The question in `frame`, if it is one.
    pub fn read(frame: &'frame [u8]) -> Option<Self> {
        let (kind, offset) = Ethernet::skip_tags(frame)?;
        let link = &frame[..offset];
        if kind == ether_type::ARP {
            let arp = Arp::view(&frame[offset..]).filter(|arp| arp.operation() == Arp::REQUEST)?;
            return Some(Question {
                link,
                asker_mac: arp.sender_mac(),
                asker_ip: arp.sender_ip().into(),
                target: arp.target_ip().into(),
            });
        }
        let packet = discovery(frame, SOLICITATION).filter(|packet| packet.ipv6().is_some())?;
        let target = IpAddr::from(*packet.payload().first_chunk::<16>()?);
        Some(Question {
            link,
            asker_mac: Ethernet::view(frame)?.source(),
            asker_ip: packet.source(),
            target,
        })
    }

    /// The address asked about.
    pub fn target(&self) -> IpAddr {
        self.target
    }

    /// The address and the station that ask.
    pub fn asker(&self) -> (IpAddr, Mac) {
        (self.asker_ip, self.asker_mac)
    }

    /// The length of the answer.
    pub fn answer_len(&self) -> usize {
        self.link.len()
            + if self.target.is_ipv4() { Arp::LEN } else { Ipv6::LEN + ADVERTISEMENT_LEN }
    }

    /// Writes the answer that the target is at `mac`, on the VLAN that the question came on.
    ///
    /// # Panics
    /// If `out` is not [`answer_len`](Self::answer_len) bytes long.
    pub fn write_answer(&self, mac: Mac, out: &mut [u8]) {
        self.write(mac, 0, out);
    }

    /// Like [`write_answer`](Self::write_answer), for a target that is a router (RFC 4861 §4.4).
    pub fn write_router_answer(&self, mac: Mac, out: &mut [u8]) {
        self.write(mac, ROUTER, out);
    }

    fn write(&self, mac: Mac, role: u32, out: &mut [u8]) {
        let (link, body) = out.split_at_mut(self.link.len());
        link.copy_from_slice(self.link);
        link[..6].copy_from_slice(&self.asker_mac.0);
        link[6..12].copy_from_slice(&mac.0);
        if let (IpAddr::V4(asker), IpAddr::V4(target)) = (self.asker_ip, self.target) {
            let mut arp = arp(Arp::REPLY);
            arp.set_sender_mac(mac)
                .set_sender_ip(target)
                .set_target_mac(self.asker_mac)
                .set_target_ip(asker);
            return body.copy_from_slice(arp.bytes());
        }
        // A sender without an address is answered at the all-nodes group (RFC 4861 §7.2.4).
        let (to, flags) = match as_ipv6(self.asker_ip) {
            Ipv6Addr::UNSPECIFIED => {
                link[..6].copy_from_slice(&[0x33, 0x33, 0, 0, 0, 1]);
                (Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1), OVERRIDE)
            }
            asker => (asker, SOLICITED | OVERRIDE),
        };
        let target = as_ipv6(self.target);
        let ip = discovery_header(target, to, ADVERTISEMENT_LEN);
        let icmp = *Icmp::default().set_kind(ADVERTISEMENT).set_rest(role | flags);
        let parts = [ip.bytes(), icmp.bytes(), &target.octets(), &[TARGET_MAC_OPTION, 1], &mac.0];
        concatenate(&parts, body);
        if let Ok(mut packet) = Packet::parse(out) {
            packet.recompute_checksums();
        }
    }
}

fn arp(operation: u16) -> Arp {
    let mut arp = Arp::default();
    arp.set_hardware(1).set_protocol(ether_type::IPV4).set_hardware_len(6).set_protocol_len(4);
    *arp.set_operation(operation)
}
