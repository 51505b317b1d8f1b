//! Requests to nftables over nfnetlink (`linux/netfilter/nf_tables.h`).

pub mod attributes;
mod transaction;

pub use transaction::{Expression, Transaction};

use super::{Netlink, attribute, drain_notifications};
use crate::sys::packet::Instruction;
use attributes::{
    COUNTER_PACKETS, EXPRESSION_DATA, EXPRESSION_NAME, RULE_CHAIN, RULE_EXPRESSIONS, TABLE_NAME,
    encode_string,
};
use netlink_packet_core::{NLM_F_ACK, parse_string};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_NETFILTER};
use rustix::net::sockopt;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

const SUBSYSTEM: u16 = libc::NFNL_SUBSYS_NFTABLES as u16;
const INET: u8 = libc::NFPROTO_INET as u8;
/// The length of `struct nfgenmsg`.
const NETFILTER_HEADER: usize = 4;
/// The socket has room for the notifications of the largest table. An overrun makes a gateway
/// rewrite its table, so with less room two gateways could keep triggering each other.
const NOTIFICATION_BUFFER: usize = 128 << 20;

/// The netlink message type of one of `NFT_MSG_*`.
pub fn message_type(kind: i32) -> u16 {
    SUBSYSTEM << 8 | kind as u16
}

/// Puts a `struct nfgenmsg` before `attributes`. `family` is one of `NFPROTO_*`.
fn encode_payload(family: u8, attributes: &[u8]) -> Vec<u8> {
    let mut payload = vec![family, libc::NFNETLINK_V0 as u8];
    payload.extend(SUBSYSTEM.to_be_bytes());
    payload.extend(attributes);
    payload
}

/// A table, chain, rule or list of set elements from a dump.
pub struct Object {
    /// One of `NFPROTO_*`.
    pub family: u8,
    pub attributes: Vec<u8>,
}

/// Dumps the objects of a family, or of all families if it is zero. `kind` is one of
/// `NFT_MSG_GET*`, and `names` are the attributes that narrow the dump to a table or a set.
pub fn dump(
    netlink: &mut Netlink,
    kind: i32,
    family: u8,
    names: &[(u16, &str)],
) -> io::Result<Vec<Object>> {
    let filter: Vec<u8> =
        names.iter().flat_map(|&(kind, name)| encode_string(kind, name)).collect();
    let mut objects = Vec::new();
    for mut reply in netlink.dump_once(message_type(kind), &encode_payload(family, &filter))? {
        if reply.len() < NETFILTER_HEADER {
            return Err(super::malformed());
        }
        let attributes = reply.split_off(NETFILTER_HEADER);
        objects.push(Object { family: reply[0], attributes });
    }
    Ok(objects)
}

/// The number of the latest transaction that is in force.
pub fn generation(netlink: &mut Netlink) -> io::Result<u32> {
    const GENERATION_ID: u16 = 1;
    let kind = message_type(libc::NFT_MSG_GETGEN);
    let replies = netlink.request_raw(kind, NLM_F_ACK, &encode_payload(0, &[]))?;
    let id =
        replies.first().and_then(|reply| attribute(reply.get(NETFILTER_HEADER..)?, GENERATION_ID));
    id.and_then(|id| id.try_into().ok()).map(u32::from_be_bytes).ok_or_else(super::malformed)
}

/// A socket that edits the `inet` tables of the network namespace that it was opened in. The tables
/// that it adds as owned last until it is closed.
#[derive(Debug)]
pub struct Nftables(Netlink);

impl Nftables {
    pub fn open() -> io::Result<Self> {
        Netlink::open_for_batches(NETLINK_NETFILTER).map(Nftables)
    }

    pub fn commit(&mut self, mut transaction: Transaction<'_>) -> io::Result<()> {
        transaction.end();
        self.send_batch(transaction.as_bytes())
    }

    /// Validates a transaction, as `nft --check` does: the kernel rolls back a batch that has no end.
    pub fn check(&mut self, transaction: Transaction<'_>) -> io::Result<()> {
        self.send_batch(transaction.as_bytes())
    }

    fn send_batch(&mut self, batch: &[u8]) -> io::Result<()> {
        // A batch has to fit in one datagram.
        let room = batch.len().max(1 << 16);
        sockopt::set_socket_send_buffer_size_force(&self.0.socket, room)
            .or_else(|_| sockopt::set_socket_send_buffer_size(&self.0.socket, room))?;
        Ok(self.0.exchange(batch, |_, _| {})?)
    }

    /// Subscribes to the changes that others make from now on.
    pub fn changes_by_others(&self) -> io::Result<TableChanges> {
        let mut own = SocketAddr::new(0, 0);
        self.0.socket.get_address(&mut own)?;
        let socket = Nftables::open()?.0.socket;
        crate::sys::socket::set_filter(&socket, &without_sender(own.port_number()))?;
        sockopt::set_socket_recv_buffer_size_force(&socket, NOTIFICATION_BUFFER)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, NOTIFICATION_BUFFER))?;
        socket.add_membership(libc::NFNLGRP_NFTABLES as u32)?;
        Ok(TableChanges(socket))
    }

    pub fn table_names(&mut self) -> io::Result<Vec<String>> {
        let tables = dump(&mut self.0, libc::NFT_MSG_GETTABLE, INET, &[])?;
        let name = |table: &Object| parse_string(attribute(&table.attributes, TABLE_NAME)?).ok();
        Ok(tables.iter().filter_map(name).collect())
    }

    /// The packets that each rule of a table has counted, with the name of its chain.
    pub fn counters(&mut self, table: &str) -> io::Result<Vec<(Vec<u8>, u64)>> {
        let rules = dump(&mut self.0, libc::NFT_MSG_GETRULE, INET, &[(TABLE_NAME, table)])?;
        let counted =
            |rule: &[u8]| Some((attribute(rule, RULE_CHAIN)?.into(), counted_packets(rule)?));
        Ok(rules.iter().filter_map(|rule| counted(&rule.attributes)).collect())
    }
}

/// A socket filter that drops the notifications caused by the netlink port `port`. Those of our own
/// large sets would overrun the socket.
fn without_sender(port: u32) -> [Instruction; 4] {
    const SENDER: u32 = 12;
    let plain = |code: u32, k| Instruction { code: code as u16, if_true: 0, if_false: 0, k };
    [
        // Classic BPF loads in network byte order, but netlink uses the host's.
        plain(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, SENDER),
        Instruction { if_true: 1, ..plain(libc::BPF_JMP | libc::BPF_JEQ, port.to_be()) },
        plain(libc::BPF_RET, u32::MAX),
        plain(libc::BPF_RET, 0),
    ]
}

/// A subscription that becomes readable when a table changes.
#[derive(Debug)]
pub struct TableChanges(Socket);

impl TableChanges {
    /// Discards the waiting notifications. Returns whether any was about `table`, or was lost.
    pub fn take_any_of(&self, table: &str) -> bool {
        let name = [table.as_bytes(), &[0]].concat();
        drain_notifications(&self.0, |_, payload| {
            let attributes = payload.get(NETFILTER_HEADER..).unwrap_or_default();
            attribute(attributes, TABLE_NAME) == Some(&name[..])
        })
    }
}

impl AsFd for TableChanges {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn counted_packets(rule: &[u8]) -> Option<u64> {
    let (_, counter) = super::attributes(attribute(rule, RULE_EXPRESSIONS)?)
        .find(|(_, expression)| attribute(expression, EXPRESSION_NAME) == Some(b"counter\0"))?;
    let packets = attribute(attribute(counter, EXPRESSION_DATA)?, COUNTER_PACKETS)?;
    Some(u64::from_be_bytes(packets.try_into().ok()?))
}
