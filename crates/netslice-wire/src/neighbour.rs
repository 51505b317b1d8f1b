//! Finding a neighbour's Ethernet address: ARP (RFC 826) and neighbour discovery (RFC 4861).

use crate::build::link_header;
use crate::header::{Arp, Ethernet};
use crate::{Builder, Mac, Packet, ether_type, protocol};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The ICMPv6 type that asks for a neighbour.
pub const SOLICITATION: u8 = 135;
/// The ICMPv6 type that answers.
pub const ADVERTISEMENT: u8 = 136;

const SOURCE_MAC_OPTION: u8 = 1;
const TARGET_MAC_OPTION: u8 = 2;
/// Proves that no router forwarded the message (RFC 4861 §7.1).
const ON_LINK: u8 = 255;

/// A frame from `mac` that asks who has `target`, optionally on a VLAN.
///
/// Without a `source` of the same family it asks as a station that has no address yet
/// (RFC 5227 §2.1.1, RFC 4862 §5.4.2), which leaves no entry in the neighbour's cache.
pub fn request(mac: Mac, source: Option<IpAddr>, target: IpAddr, vlan: Option<u16>) -> Vec<u8> {
    match target {
        IpAddr::V4(target) => {
            let source = match source {
                Some(IpAddr::V4(source)) => source,
                _ => Ipv4Addr::UNSPECIFIED,
            };
            let mut arp = Arp::default();
            arp.set_hardware(1).set_protocol(ether_type::IPV4);
            arp.set_hardware_len(6).set_protocol_len(4).set_operation(Arp::REQUEST);
            arp.set_sender_mac(mac).set_sender_ip(source).set_target_ip(target);
            let mut frame = link_header((mac, Mac::BROADCAST), vlan.as_slice(), ether_type::ARP);
            frame.extend(arp.bytes());
            frame
        }
        IpAddr::V6(target) => {
            let [.., a, b, c] = target.octets();
            let group = Ipv6Addr::from([0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, a, b, c]);
            let source = source.filter(IpAddr::is_ipv6);
            let mut body = target.octets().to_vec();
            if source.is_some() {
                body.extend([SOURCE_MAC_OPTION, 1].into_iter().chain(mac.0));
            }
            let source = source.unwrap_or(Ipv6Addr::UNSPECIFIED.into());
            let builder = Builder::icmp(source, group.into(), SOLICITATION, 0, 0)
                .macs(mac, Mac([0x33, 0x33, 0xff, a, b, c]))
                .ttl(ON_LINK)
                .payload(&body);
            vlan.into_iter().fold(builder, |builder, id| builder.vlan(id, 0)).build()
        }
    }
}

/// The address and station that `frame` announces, if it is an ARP reply or an advertisement.
pub fn answer(frame: &[u8]) -> Option<(IpAddr, Mac)> {
    if let (ether_type::ARP, offset) = Ethernet::skip_tags(frame)? {
        let arp = Arp::view(&frame[offset..]).filter(|arp| arp.operation() == Arp::REPLY)?;
        return Some((arp.sender_ip().into(), arp.sender_mac()));
    }
    let packet = Packet::parse(frame).ok()?;
    if packet.protocol() != protocol::ICMPV6
        || packet.is_fragment()
        || packet.ttl() != ON_LINK
        || frame[packet.transport_offset()] != ADVERTISEMENT
    {
        return None;
    }
    let (&target, mut options) = packet.payload().split_first_chunk::<16>()?;
    while let [kind, words @ 1..=255, a, b, c, d, e, f, ..] = *options {
        if kind == TARGET_MAC_OPTION {
            return Some((target.into(), Mac([a, b, c, d, e, f])));
        }
        options = options.get(usize::from(words) * 8..)?;
    }
    Some((target.into(), Ethernet::view(frame)?.source()))
}
