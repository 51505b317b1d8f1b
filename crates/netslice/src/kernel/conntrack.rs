//! The kernel's table of tracked connections (`linux/netfilter/nfnetlink_conntrack.h`).

use crate::Result;
use crate::base::error::OrExplain;
use crate::sys::netlink::nftables::attributes::{encode_nested, encode_u32};
use crate::sys::netlink::{Netlink, attribute, encode_attribute};
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, parse_ip};
use netlink_sys::protocols::NETLINK_NETFILTER;
use netslice_wire::{FlowKey, protocol};
use std::net::IpAddr;

const NEW: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8;
const GET: u16 = NEW | 1;

// `CTA_*`
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_INFO: u16 = 4;
const HELPER: u16 = 5;
const TIMEOUT: u16 = 7;
const MARK: u16 = 8;
const ZONE: u16 = 18;
// `CTA_TUPLE_*` and `CTA_PROTO_*`
const ADDRESSES: u16 = 1;
const TRANSPORT: u16 = 2;
const PROTOCOL: u16 = 1;
const PORTS: [u16; 2] = [2, 3];
// `CTA_PROTOINFO_*`
const TCP: u16 = 1;
const TCP_STATE: u16 = 1;
const TCP_FLAGS: [u16; 2] = [4, 5];
/// `IP_CT_TCP_FLAG_BE_LIBERAL` and `IP_CT_TCP_FLAG_SACK_PERM`.
const WITHOUT_WINDOW_CHECKS: u8 = 0x08 | 0x02;

/// The bits of [`Connection::status`] (`IPS_*`).
pub mod status {
    /// Both directions have been seen.
    pub const SEEN_REPLY: u32 = 1 << 1;
    /// The connection is in use, and is not evicted from a full table.
    pub const ASSURED: u32 = 1 << 2;
    /// The first packet has been let through.
    pub const CONFIRMED: u32 = 1 << 3;
    /// The source is translated.
    pub const SOURCE_NAT: u32 = 1 << 4;
    /// The destination is translated.
    pub const DESTINATION_NAT: u32 = 1 << 5;
}

/// One entry of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    /// The flow of the first packet. An ICMP query has its identifier as the source port, and its
    /// type and code as the destination port.
    pub original: FlowKey,
    /// The flow of the answers, which is the reverse of `original` unless it is translated.
    pub reply: FlowKey,
    /// The bits of [`status`].
    pub status: u32,
    /// The connection's mark.
    pub mark: u32,
    /// The seconds that the entry lasts without another packet.
    pub timeout: u32,
    /// One of `enum tcp_conntrack`, or zero for another protocol.
    pub tcp_state: u8,
    /// Whether it has a helper or a zone, which only the kernel can serve.
    pub is_special: bool,
}

/// The attribute numbers of an ICMP tuple's identifier, type and code.
fn icmp_attributes(protocol: u8) -> Option<[u16; 3]> {
    match protocol {
        protocol::ICMP => Some([4, 5, 6]),
        protocol::ICMPV6 => Some([7, 8, 9]),
        _ => None,
    }
}

/// The type of the reply to an ICMP query is the next one, but for that to an IPv4 echo.
fn reply_type(query: u8) -> u8 {
    if query == 8 { 0 } else { query.wrapping_add(1) }
}

fn decode_tuple(tuple: &[u8]) -> Option<FlowKey> {
    let addresses = attribute(tuple, ADDRESSES)?;
    let address = |ipv4: u16| {
        parse_ip(attribute(addresses, ipv4).or_else(|| attribute(addresses, ipv4 + 2))?).ok()
    };
    let transport = attribute(tuple, TRANSPORT)?;
    let byte = |kind| attribute(transport, kind)?.first().copied();
    let word = |kind| Some(u16::from_be_bytes(*attribute(transport, kind)?.first_chunk()?));
    let protocol = byte(PROTOCOL)?;
    let [from, to] = match icmp_attributes(protocol) {
        Some([id, kind, code]) => [word(id)?, u16::from_be_bytes([byte(kind)?, byte(code)?])],
        None => PORTS.map(|kind| word(kind).unwrap_or(0)),
    };
    Some(FlowKey::new(protocol, (address(1)?, from).into(), (address(2)?, to).into()))
}

fn decode(entry: &[u8]) -> Option<Connection> {
    let number = |kind| Some(u32::from_be_bytes(*attribute(entry, kind)?.first_chunk()?));
    let tcp_state = || attribute(attribute(attribute(entry, PROTOCOL_INFO)?, TCP)?, TCP_STATE);
    let original = decode_tuple(attribute(entry, ORIGINAL)?)?;
    let mut reply = decode_tuple(attribute(entry, REPLY)?)?;
    if icmp_attributes(reply.protocol()).is_some() {
        let source = (reply.source().ip(), original.destination().port());
        let destination = (reply.destination().ip(), reply.source().port());
        reply = FlowKey::new(reply.protocol(), source.into(), destination.into());
    }
    Some(Connection {
        original,
        reply,
        status: number(STATUS)?,
        mark: number(MARK).unwrap_or(0),
        timeout: number(TIMEOUT).unwrap_or(0),
        tcp_state: tcp_state().and_then(|state| state.first().copied()).unwrap_or(0),
        is_special: attribute(entry, HELPER).is_some() || attribute(entry, ZONE).is_some(),
    })
}

/// Encodes the tuple of one `direction` of the connection that began with `original`.
fn encode_tuple(direction: u16, original: &FlowKey) -> Vec<u8> {
    let flow = if direction == ORIGINAL { *original } else { original.reversed() };
    let address = |ipv4: u16, address: IpAddr| match address {
        IpAddr::V4(address) => encode_attribute(ipv4, &address.octets()),
        IpAddr::V6(address) => encode_attribute(ipv4 + 2, &address.octets()),
    };
    let addresses = [address(1, flow.source().ip()), address(2, flow.destination().ip())];
    let mut transport = vec![encode_attribute(PROTOCOL, &[flow.protocol()])];
    if let Some([id, kind, code]) = icmp_attributes(flow.protocol()) {
        let [query, query_code] = original.destination().port().to_be_bytes();
        let sent = if direction == ORIGINAL { query } else { reply_type(query) };
        transport.push(encode_attribute(id, &original.source().port().to_be_bytes()));
        transport.push(encode_attribute(kind, &[sent]));
        transport.push(encode_attribute(code, &[query_code]));
    } else {
        transport.push(encode_attribute(PORTS[0], &flow.source().port().to_be_bytes()));
        transport.push(encode_attribute(PORTS[1], &flow.destination().port().to_be_bytes()));
    }
    let parts = [encode_nested(ADDRESSES, &addresses), encode_nested(TRANSPORT, &transport)];
    encode_nested(direction, &parts)
}

/// A socket to the tracker of the network namespace that it was opened in. It needs `CAP_NET_ADMIN`.
#[derive(Debug)]
pub struct Conntrack(Netlink);

impl Conntrack {
    /// Opens the socket.
    pub fn open() -> Result<Self> {
        let netlink = Netlink::open_protocol(NETLINK_NETFILTER);
        netlink.map(Conntrack).or_explain("netlink", "open a socket")
    }

    /// Calls `each` for every connection.
    pub fn list(&mut self, mut each: impl FnMut(Connection)) -> Result<()> {
        let decode_each = |entry: &[u8]| entry.get(4..).and_then(decode).map_or((), &mut each);
        let listed = self.0.dump_each(GET, &[0; 4], decode_each);
        listed.or_explain("the kernel's connections", "list them")
    }

    /// Adds an untranslated connection, whose TCP windows the kernel will not check, since it has not
    /// followed them. An entry that exists is updated if `replaces`, and otherwise is an error.
    pub fn add(&mut self, connection: &Connection, replaces: bool) -> Result<()> {
        let is_ipv6 = connection.original.source().is_ipv6();
        let family = if is_ipv6 { libc::AF_INET6 } else { libc::AF_INET };
        let kept = connection.status & (status::SEEN_REPLY | status::ASSURED);
        let mut message = vec![
            vec![family as u8, 0, 0, 0],
            encode_tuple(ORIGINAL, &connection.original),
            encode_tuple(REPLY, &connection.original),
            encode_u32(STATUS, kept | status::CONFIRMED),
            encode_u32(TIMEOUT, connection.timeout),
            encode_u32(MARK, connection.mark),
        ];
        if connection.original.protocol() == protocol::TCP {
            let mut tcp = vec![encode_attribute(TCP_STATE, &[connection.tcp_state])];
            tcp.extend(TCP_FLAGS.map(|kind| encode_attribute(kind, &[WITHOUT_WINDOW_CHECKS; 2])));
            message.push(encode_nested(PROTOCOL_INFO, &[encode_nested(TCP, &tcp)]));
        }
        let flags = NLM_F_ACK | NLM_F_CREATE | if replaces { 0 } else { NLM_F_EXCL };
        let added = self.0.request_raw(NEW, flags, &message.concat());
        added.map(drop).or_explain("the kernel's connections", "add one")
    }
}

/// A setting of the kernel's tracker, such as `max` for `net.netfilter.nf_conntrack_max`.
pub fn setting(name: &str) -> Option<u32> {
    super::sysctl(&format!("netfilter/nf_conntrack_{name}"))
}
