//! Building a batch of changes to one nftables table of the `inet` family.

use super::attributes::*;
use super::{INET, encode_payload, message_type};
use crate::sys::netlink::message::{encode_attribute, encode_request};
use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE};
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::time::Duration;

/// An attribute's length has 16 bits, which limits the list in one message.
const RANGES_PER_MESSAGE: usize = 512;
/// The types by which `nft list` shows a set's keys.
const TYPE_IPV4_ADDRESS: u32 = 7;
const TYPE_IPV6_ADDRESS: u32 = 8;

/// One step of a rule. Each loads register 1, compares it, or ends the rule.
#[derive(Clone, Copy)]
pub enum Expression<'a> {
    /// Loads one of `NFT_META_*`.
    Meta(i32),
    /// Loads bytes of the IP header.
    Header {
        offset: u32,
        len: u32,
    },
    /// Loads the EtherType, or ends the rule for a packet that has no link-layer header yet.
    EtherType,
    /// Loads bytes of the header that follows the IP headers.
    Transport {
        offset: u32,
        len: u32,
    },
    /// Loads one of `NFT_CT_*`, or ends the rule for a packet that is not tracked.
    Conntrack(i32),
    /// Stores the two bytes of [`ICMP_FLAGS`](Self::ICMP_FLAGS), and updates the checksum.
    StoreIcmpFlags,
    /// Sets these bits in two bytes.
    Or([u8; 2]),
    /// Keeps only these bits of a 32-bit word in the host's byte order.
    And(u32),
    /// Keeps only these bits of one byte.
    AndByte(u8),
    Equals(&'a [u8]),
    /// Compares as a big-endian number.
    AtLeast(&'a [u8]),
    AtMost(&'a [u8]),
    Differs(&'a [u8]),
    InSet(&'a str),
    Count,
    /// Ends the rule with `NF_DROP` or `NF_ACCEPT`.
    Verdict(i32),
}

impl Expression<'_> {
    pub const ICMP_TYPE: Self = Expression::Transport { offset: 0, len: 1 };
    /// The two bytes after an ICMP header's checksum.
    pub const ICMP_FLAGS: Self = Expression::Transport { offset: 4, len: 2 };
    pub const SOURCE_PORT: Self = Expression::Transport { offset: 0, len: 2 };
    pub const DESTINATION_PORT: Self = Expression::Transport { offset: 2, len: 2 };

    /// Encodes the expression. The bare numbers are its `NFTA_*` attributes, which start at 1 for
    /// each type of expression.
    fn encode(self) -> Vec<u8> {
        let register = libc::NFT_REG_1 as u32;
        let compare = |operator: i32, value: &[u8]| {
            let value = encode_nested(3, &[encode_attribute(DATA_VALUE, value)]);
            vec![encode_u32(1, register), encode_u32(2, operator as u32), value]
        };
        let load = |base: i32, offset, len| {
            let base = encode_u32(2, base as u32);
            (
                "payload",
                vec![encode_u32(1, register), base, encode_u32(3, offset), encode_u32(4, len)],
            )
        };
        let mask_and_flip = |mask: &[u8], xor: &[u8]| {
            let data = vec![
                encode_u32(1, register),
                encode_u32(2, register),
                encode_u32(3, mask.len() as u32),
                encode_nested(4, &[encode_attribute(DATA_VALUE, mask)]),
                encode_nested(5, &[encode_attribute(DATA_VALUE, xor)]),
            ];
            ("bitwise", data)
        };
        let (name, data) = match self {
            Expression::Meta(key) => {
                ("meta", vec![encode_u32(1, register), encode_u32(2, key as u32)])
            }
            Expression::Header { offset, len } => {
                load(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, len)
            }
            Expression::EtherType => load(libc::NFT_PAYLOAD_LL_HEADER, 12, 2),
            Expression::Transport { offset, len } => {
                load(libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset, len)
            }
            Expression::Conntrack(key) => {
                ("ct", vec![encode_u32(1, register), encode_u32(2, key as u32)])
            }
            Expression::StoreIcmpFlags => {
                let base = encode_u32(2, libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32);
                let place = [base, encode_u32(3, 4), encode_u32(4, 2)];
                let checksum =
                    [encode_u32(6, libc::NFT_PAYLOAD_CSUM_INET as u32), encode_u32(7, 2)];
                ("payload", [&place[..], &[encode_u32(5, register)], &checksum].concat())
            }
            Expression::Or(bits) => mask_and_flip(&bits.map(|byte| !byte), &bits),
            Expression::And(mask) => mask_and_flip(&mask.to_ne_bytes(), &[0; 4]),
            Expression::AndByte(mask) => mask_and_flip(&[mask], &[0]),
            Expression::AtLeast(value) => ("cmp", compare(libc::NFT_CMP_GTE, value)),
            Expression::AtMost(value) => ("cmp", compare(libc::NFT_CMP_LTE, value)),
            Expression::Equals(value) => ("cmp", compare(libc::NFT_CMP_EQ, value)),
            Expression::Differs(value) => ("cmp", compare(libc::NFT_CMP_NEQ, value)),
            Expression::InSet(set) => {
                ("lookup", vec![encode_string(1, set), encode_u32(2, register)])
            }
            Expression::Count => ("counter", Vec::new()),
            Expression::Verdict(code) => {
                let verdict = encode_nested(DATA_VERDICT, &[encode_u32(1, code as u32)]);
                (
                    "immediate",
                    vec![encode_u32(1, libc::NFT_REG_VERDICT as u32), encode_nested(2, &[verdict])],
                )
            }
        };
        encode_nested(
            LIST_ENTRY,
            &[encode_string(EXPRESSION_NAME, name), encode_nested(EXPRESSION_DATA, &data)],
        )
    }
}

/// Encodes a range as two set elements: its first address, and the address after its last. A range
/// that reaches the end of the address space has only the first.
fn encode_interval(range: &RangeInclusive<IpAddr>) -> Vec<u8> {
    let element = |address: IpAddr, flags: i32| {
        let key = match address {
            IpAddr::V4(address) => encode_attribute(DATA_VALUE, &address.octets()),
            IpAddr::V6(address) => encode_attribute(DATA_VALUE, &address.octets()),
        };
        encode_nested(
            LIST_ENTRY,
            &[encode_nested(ELEMENT_KEY, &[key]), encode_u32(ELEMENT_FLAGS, flags as u32)],
        )
    };
    let after = match range.end() {
        IpAddr::V4(last) => last.to_bits().checked_add(1).map(|bits| IpAddr::V4(bits.into())),
        IpAddr::V6(last) => last.to_bits().checked_add(1).map(|bits| IpAddr::V6(bits.into())),
    };
    let mut elements = element(*range.start(), 0);
    if let Some(after) = after {
        elements.extend(element(after, libc::NFT_SET_ELEM_INTERVAL_END));
    }
    elements
}

fn batch_marker(kind: i32) -> Vec<u8> {
    encode_request(kind as u16, 0, &encode_payload(INET, &[]))
}

/// Changes to one table, which the kernel applies atomically.
pub struct Transaction<'a> {
    table: &'a str,
    messages: Vec<u8>,
    sets: u32,
}

impl<'a> Transaction<'a> {
    /// Starts a transaction that deletes the table. Creating the table first keeps the deletion
    /// from failing if there is none.
    pub fn deleting(table: &'a str) -> Self {
        let messages = batch_marker(libc::NFNL_MSG_BATCH_BEGIN);
        let mut transaction = Transaction { table, messages, sets: 0 };
        transaction.push(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE, &[]);
        transaction.push(libc::NFT_MSG_DELTABLE, 0, &[]);
        transaction
    }

    fn push(&mut self, kind: i32, flags: u16, attributes: &[Vec<u8>]) {
        let attributes = [encode_string(TABLE_NAME, self.table), attributes.concat()].concat();
        let payload = encode_payload(INET, &attributes);
        self.messages.extend(encode_request(message_type(kind), flags, &payload));
    }

    /// Ends the batch, so that the kernel commits it.
    pub(super) fn end(&mut self) {
        self.messages.extend(batch_marker(libc::NFNL_MSG_BATCH_END));
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.messages
    }

    /// Adds the table. An owned table is removed when its socket closes, and no other socket can
    /// change it.
    pub fn add_table(&mut self, is_owned: bool) {
        let flags = if is_owned { TABLE_F_OWNER } else { 0 };
        self.push(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE, &[encode_u32(TABLE_FLAGS, flags)]);
    }

    /// Adds a base chain on `hook`, which is one of `NF_INET_*`.
    pub fn add_chain(&mut self, name: &str, hook: i32, priority: i32) {
        let hook =
            [encode_u32(HOOK_NUMBER, hook as u32), encode_u32(HOOK_PRIORITY, priority as u32)];
        let chain = [
            encode_string(CHAIN_NAME, name),
            encode_nested(CHAIN_HOOK, &hook),
            encode_string(CHAIN_TYPE, "filter"),
        ];
        self.push(libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE, &chain);
    }

    /// Adds an interval set. The ranges must be of the given family, and must not overlap.
    pub fn add_set(&mut self, name: &str, ipv6: bool, ranges: &[&RangeInclusive<IpAddr>]) {
        self.sets += 1;
        let set = [
            encode_string(SET_NAME, name),
            encode_u32(SET_FLAGS, libc::NFT_SET_INTERVAL as u32),
            encode_u32(SET_KEY_TYPE, if ipv6 { TYPE_IPV6_ADDRESS } else { TYPE_IPV4_ADDRESS }),
            encode_u32(SET_KEY_LEN, if ipv6 { 16 } else { 4 }),
            encode_u32(SET_ID, self.sets),
        ];
        self.push(libc::NFT_MSG_NEWSET, NLM_F_CREATE, &set);
        for ranges in ranges.chunks(RANGES_PER_MESSAGE) {
            let elements: Vec<_> = ranges.iter().copied().map(encode_interval).collect();
            let list = [encode_string(SET_NAME, name), encode_nested(SET_ELEMENTS, &elements)];
            self.push(libc::NFT_MSG_NEWSETELEM, NLM_F_CREATE, &list);
        }
    }

    /// Adds a set from which the kernel removes its one `address` after `lifetime`.
    pub fn add_expiring_set(&mut self, name: &str, address: Ipv4Addr, lifetime: Duration) {
        const SET_TIMEOUT: u16 = 11;
        self.sets += 1;
        let set = [
            encode_string(SET_NAME, name),
            encode_u32(SET_FLAGS, libc::NFT_SET_TIMEOUT as u32),
            encode_u32(SET_KEY_TYPE, TYPE_IPV4_ADDRESS),
            encode_u32(SET_KEY_LEN, 4),
            encode_u32(SET_ID, self.sets),
            encode_attribute(SET_TIMEOUT, &(lifetime.as_millis() as u64).to_be_bytes()),
        ];
        self.push(libc::NFT_MSG_NEWSET, NLM_F_CREATE, &set);
        let key = encode_nested(ELEMENT_KEY, &[encode_attribute(DATA_VALUE, &address.octets())]);
        let elements = encode_nested(SET_ELEMENTS, &[encode_nested(LIST_ENTRY, &[key])]);
        let list = [encode_string(SET_NAME, name), elements];
        self.push(libc::NFT_MSG_NEWSETELEM, NLM_F_CREATE, &list);
    }

    pub fn add_rule(&mut self, chain: &str, expressions: &[Expression<'_>]) {
        let expressions: Vec<_> = expressions.iter().copied().map(Expression::encode).collect();
        let rule =
            [encode_string(RULE_CHAIN, chain), encode_nested(RULE_EXPRESSIONS, &expressions)];
        self.push(libc::NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_APPEND, &rule);
    }
}
