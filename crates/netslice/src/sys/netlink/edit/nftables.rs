//! Messages to nftables (`linux/netfilter/nf_tables.h`), for tables of the `inet` family.

use crate::sys::netlink::{attribute, messages};
use crate::sys::packet::Instruction;
use netlink_packet_core::{
    NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NlasIterator,
    parse_string,
};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_NETFILTER};
use rustix::net::sockopt;
use std::io;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};

const SUBSYSTEM: u16 = libc::NFNL_SUBSYS_NFTABLES as u16;
const NETLINK_HEADER: usize = 16;
/// `struct nfgenmsg`.
const NETFILTER_HEADER: usize = 4;
const NESTED: u16 = 1 << 15;
/// An attribute's length has 16 bits, which limits the list in one message.
const RANGES_PER_MESSAGE: usize = 512;
/// Room for the news of the largest table. Lost news makes a gateway write its table again, so with
/// less, two gateways could keep each other doing that.
const NEWS_BUFFER: usize = 128 << 20;

/// The first attribute of every message names the table.
const TABLE: u16 = 1;
const TABLE_FLAGS: u16 = 2;
const TABLE_F_OWNER: u32 = 2;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_TYPE: u16 = 7;
const HOOK_NUMBER: u16 = 1;
const HOOK_PRIORITY: u16 = 2;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;
const SET_NAME: u16 = 2;
const SET_FLAGS: u16 = 3;
const SET_KEY_TYPE: u16 = 4;
const SET_KEY_LEN: u16 = 5;
const SET_ID: u16 = 10;
const SET_ELEMENTS: u16 = 3;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_FLAGS: u16 = 3;
const LIST_ENTRY: u16 = 1;
const DATA_VALUE: u16 = 1;
const DATA_VERDICT: u16 = 2;
const EXPRESSION_NAME: u16 = 1;
const EXPRESSION_DATA: u16 = 2;
const COUNTER_PACKETS: u16 = 2;
/// The types by which `nft list` shows a set's keys.
const TYPE_IPV4_ADDRESS: u32 = 7;
const TYPE_IPV6_ADDRESS: u32 = 8;

fn bytes(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = 4 + value.len();
    let mut encoded = [&(len as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    encoded.resize(len.next_multiple_of(4), 0);
    encoded
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    bytes(kind, &value.to_be_bytes())
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    bytes(kind, &[value.as_bytes(), &[0]].concat())
}

fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    bytes(kind | NESTED, &attributes.concat())
}

fn message(kind: u16, flags: u16, attributes: &[u8]) -> Vec<u8> {
    let len = NETLINK_HEADER + NETFILTER_HEADER + attributes.len();
    let mut message = Vec::with_capacity(len);
    message.extend((len as u32).to_ne_bytes());
    message.extend(kind.to_ne_bytes());
    message.extend((NLM_F_REQUEST | flags).to_ne_bytes());
    message.resize(NETLINK_HEADER, 0);
    message.extend([libc::NFPROTO_INET as u8, libc::NFNETLINK_V0 as u8]);
    message.extend(SUBSYSTEM.to_be_bytes());
    message.extend(attributes);
    message
}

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
    /// Loads the first byte after the IP headers.
    IcmpType,
    /// Loads the two bytes after an ICMP header's checksum.
    IcmpFlags,
    /// Writes them back, and mends the checksum.
    StoreIcmpFlags,
    /// Sets these bits in two bytes.
    Or([u8; 2]),
    Equals(&'a [u8]),
    Differs(&'a [u8]),
    InSet(&'a str),
    Count,
    /// `NF_DROP` or `NF_ACCEPT`.
    Verdict(i32),
}

impl Expression<'_> {
    /// Every expression numbers its attributes from 1, in the order that they have here.
    fn encode(self) -> Vec<u8> {
        let register = libc::NFT_REG_1 as u32;
        let compare = |operator: i32, value: &[u8]| {
            let value = nested(3, &[bytes(DATA_VALUE, value)]);
            vec![number(1, register), number(2, operator as u32), value]
        };
        let load = |base: i32, offset, len| {
            let base = number(2, base as u32);
            ("payload", vec![number(1, register), base, number(3, offset), number(4, len)])
        };
        let (name, data) = match self {
            Expression::Meta(key) => ("meta", vec![number(1, register), number(2, key as u32)]),
            Expression::Header { offset, len } => {
                load(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, len)
            }
            Expression::EtherType => load(libc::NFT_PAYLOAD_LL_HEADER, 12, 2),
            Expression::IcmpType => load(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, 1),
            Expression::IcmpFlags => load(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 4, 2),
            Expression::StoreIcmpFlags => {
                let base = number(2, libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32);
                let place = [base, number(3, 4), number(4, 2)];
                let checksum = [number(6, libc::NFT_PAYLOAD_CSUM_INET as u32), number(7, 2)];
                ("payload", [&place[..], &[number(5, register)], &checksum].concat())
            }
            Expression::Or(bits) => {
                let mask = nested(4, &[bytes(DATA_VALUE, &bits.map(|byte| !byte))]);
                let xor = nested(5, &[bytes(DATA_VALUE, &bits)]);
                ("bitwise", vec![number(1, register), number(2, register), number(3, 2), mask, xor])
            }
            Expression::Equals(value) => ("cmp", compare(libc::NFT_CMP_EQ, value)),
            Expression::Differs(value) => ("cmp", compare(libc::NFT_CMP_NEQ, value)),
            Expression::InSet(set) => ("lookup", vec![text(1, set), number(2, register)]),
            Expression::Count => ("counter", Vec::new()),
            Expression::Verdict(code) => {
                let verdict = nested(DATA_VERDICT, &[number(1, code as u32)]);
                ("immediate", vec![number(1, libc::NFT_REG_VERDICT as u32), nested(2, &[verdict])])
            }
        };
        nested(LIST_ENTRY, &[text(EXPRESSION_NAME, name), nested(EXPRESSION_DATA, &data)])
    }
}

/// The first address of a range, and the one after its last unless there is none.
fn interval(range: &RangeInclusive<IpAddr>) -> Vec<u8> {
    let element = |address: IpAddr, flags: i32| {
        let key = match address {
            IpAddr::V4(address) => bytes(DATA_VALUE, &address.octets()),
            IpAddr::V6(address) => bytes(DATA_VALUE, &address.octets()),
        };
        nested(LIST_ENTRY, &[nested(ELEMENT_KEY, &[key]), number(ELEMENT_FLAGS, flags as u32)])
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

/// Changes to one table, which the kernel makes all at once or not at all.
pub struct Transaction<'a> {
    table: &'a str,
    messages: Vec<u8>,
    sets: u32,
}

impl<'a> Transaction<'a> {
    /// Begins by deleting the table, if it is there.
    pub fn deleting(table: &'a str) -> Self {
        let messages = message(libc::NFNL_MSG_BATCH_BEGIN as u16, 0, &[]);
        let mut transaction = Transaction { table, messages, sets: 0 };
        transaction.push(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE, &[]);
        transaction.push(libc::NFT_MSG_DELTABLE, 0, &[]);
        transaction
    }

    fn push(&mut self, kind: i32, flags: u16, attributes: &[Vec<u8>]) {
        let attributes = [text(TABLE, self.table), attributes.concat()].concat();
        self.messages.extend(message(SUBSYSTEM << 8 | kind as u16, flags, &attributes));
    }

    pub fn add_table(&mut self, is_owned: bool) {
        let flags = if is_owned { TABLE_F_OWNER } else { 0 };
        self.push(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE, &[number(TABLE_FLAGS, flags)]);
    }

    /// `hook` is one of `NF_INET_*`.
    pub fn add_chain(&mut self, name: &str, hook: i32, priority: i32) {
        let hook = [number(HOOK_NUMBER, hook as u32), number(HOOK_PRIORITY, priority as u32)];
        let chain = [text(CHAIN_NAME, name), nested(CHAIN_HOOK, &hook), text(CHAIN_TYPE, "filter")];
        self.push(libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE, &chain);
    }

    /// The ranges are of that family, and do not overlap.
    pub fn add_set(&mut self, name: &str, ipv6: bool, ranges: &[&RangeInclusive<IpAddr>]) {
        self.sets += 1;
        let set = [
            text(SET_NAME, name),
            number(SET_FLAGS, libc::NFT_SET_INTERVAL as u32),
            number(SET_KEY_TYPE, if ipv6 { TYPE_IPV6_ADDRESS } else { TYPE_IPV4_ADDRESS }),
            number(SET_KEY_LEN, if ipv6 { 16 } else { 4 }),
            number(SET_ID, self.sets),
        ];
        self.push(libc::NFT_MSG_NEWSET, NLM_F_CREATE, &set);
        for ranges in ranges.chunks(RANGES_PER_MESSAGE) {
            let elements: Vec<_> = ranges.iter().copied().map(interval).collect();
            let list = [text(SET_NAME, name), nested(SET_ELEMENTS, &elements)];
            self.push(libc::NFT_MSG_NEWSETELEM, NLM_F_CREATE, &list);
        }
    }

    pub fn add_rule(&mut self, chain: &str, expressions: &[Expression<'_>]) {
        let expressions: Vec<_> = expressions.iter().copied().map(Expression::encode).collect();
        let rule = [text(RULE_CHAIN, chain), nested(RULE_EXPRESSIONS, &expressions)];
        self.push(libc::NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_APPEND, &rule);
    }
}

/// Speaks to the network namespace that it was opened in, and owns the tables that it adds as owned.
#[derive(Debug)]
pub struct Nftables(Socket);

impl Nftables {
    pub fn open() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_NETFILTER)?;
        socket.bind_auto()?;
        socket.set_cap_ack(true)?;
        socket.set_non_blocking(true)?;
        Ok(Nftables(socket))
    }

    pub fn commit(&mut self, mut transaction: Transaction<'_>) -> io::Result<()> {
        transaction.messages.extend(message(libc::NFNL_MSG_BATCH_END as u16, 0, &[]));
        self.try_out(transaction)
    }

    /// The kernel checks a batch that has no end, and then undoes it.
    pub fn try_out(&mut self, transaction: Transaction<'_>) -> io::Result<()> {
        let room = transaction.messages.len().max(1 << 16);
        sockopt::set_socket_send_buffer_size_force(&self.0, room)
            .or_else(|_| sockopt::set_socket_send_buffer_size(&self.0, room))?;
        self.exchange(&transaction.messages).map(drop)
    }

    /// Subscribes to the changes that others make from now on.
    pub fn changes_by_others(&self) -> io::Result<TableChanges> {
        let mut own = SocketAddr::new(0, 0);
        self.0.get_address(&mut own)?;
        let socket = Nftables::open()?.0;
        crate::sys::socket::set_filter(&socket, &without_sender(own.port_number()))?;
        sockopt::set_socket_recv_buffer_size_force(&socket, NEWS_BUFFER)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, NEWS_BUFFER))?;
        socket.add_membership(libc::NFNLGRP_NFTABLES as u32)?;
        Ok(TableChanges(socket))
    }

    pub fn table_names(&mut self) -> io::Result<Vec<String>> {
        let tables = self.dump(libc::NFT_MSG_GETTABLE, &[])?;
        Ok(tables.iter().filter_map(|table| parse_string(attribute(table, TABLE)?).ok()).collect())
    }

    /// The packets that each rule of a table has counted.
    pub fn counters(&mut self, table: &str) -> io::Result<Vec<u64>> {
        let rules = self.dump(libc::NFT_MSG_GETRULE, &text(TABLE, table))?;
        Ok(rules.iter().filter_map(|rule| counted_packets(rule)).collect())
    }

    fn dump(&mut self, kind: i32, filter: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.exchange(&message(SUBSYSTEM << 8 | kind as u16, NLM_F_DUMP, filter))
    }

    /// Returns the attributes of each reply. The kernel answers within the calls that send and
    /// receive, so an empty socket means that there is no more.
    fn exchange(&mut self, request: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.0.send(request, 0)?;
        let mut replies = Vec::new();
        let mut first_error = None;
        loop {
            let datagram = match self.0.recv_from_full() {
                Ok((datagram, _)) => datagram,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    first_error.get_or_insert(error);
                    continue;
                }
                Err(error) => return Err(error),
            };
            for reply in messages(&datagram) {
                let payload = reply.payload();
                if ![NLMSG_ERROR, NLMSG_DONE].contains(&reply.message_type()) {
                    replies.extend(payload.get(NETFILTER_HEADER..).map(<[u8]>::to_vec));
                } else if let Some(code @ ..0) =
                    payload.first_chunk().copied().map(i32::from_ne_bytes)
                {
                    first_error.get_or_insert(io::Error::from_raw_os_error(code.saturating_neg()));
                }
            }
        }
        first_error.map_or(Ok(replies), Err)
    }
}

/// A socket filter, since the news of our own large sets would overrun the socket.
fn without_sender(port: u32) -> [Instruction; 4] {
    const SENDER: u32 = 12;
    let plain = |code: u32, k| Instruction { code: code as u16, if_true: 0, if_false: 0, k };
    [
        // The filter reads in network order what netlink has in the host's.
        plain(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, SENDER),
        Instruction { if_true: 1, ..plain(libc::BPF_JMP | libc::BPF_JEQ, port.to_be()) },
        plain(libc::BPF_RET, u32::MAX),
        plain(libc::BPF_RET, 0),
    ]
}

/// Becomes readable when a table changes.
#[derive(Debug)]
pub struct TableChanges(Socket);

impl TableChanges {
    /// Forgets the news. Returns whether any was about this table, or was lost.
    pub fn take_any_of(&self, table: &str) -> bool {
        let name = [table.as_bytes(), &[0]].concat();
        let mut has_any = false;
        loop {
            let datagram = match self.0.recv_from_full() {
                Ok((datagram, _)) => datagram,
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    has_any = true;
                    continue;
                }
                Err(_) => return has_any,
            };
            for news in messages(&datagram) {
                let attributes = news.payload().get(NETFILTER_HEADER..).unwrap_or_default();
                has_any |= attribute(attributes, TABLE) == Some(&name[..]);
            }
        }
    }
}

impl AsFd for TableChanges {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn counted_packets(rule: &[u8]) -> Option<u64> {
    let mut expressions =
        NlasIterator::new(attribute(rule, RULE_EXPRESSIONS)?).map_while(Result::ok);
    let counter =
        expressions.find(|it| attribute(it.value(), EXPRESSION_NAME) == Some(b"counter\0"))?;
    let packets = attribute(attribute(counter.value(), EXPRESSION_DATA)?, COUNTER_PACKETS)?;
    Some(u64::from_be_bytes(packets.try_into().ok()?))
}
