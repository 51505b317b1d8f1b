//! An nftables table that keeps the host from refusing packets for some ports, for a while.

use super::firewall::{Firewall, explain};
use crate::Result;
use crate::sys::netlink::{Expression, Transaction};
use netslice_wire::{header::Tcp, protocol};
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::time::Duration;

const CHAIN: &str = "output";
const SET: &str = "address";
/// The chain runs before connection tracking, which would take a reset for the connection's end.
const PRIORITY: i32 = -350;
const DESTINATION_UNREACHABLE: u8 = 3;
const SOURCE_ADDRESS: Expression = Expression::Header { offset: 12, len: 4 };
const TCP_FLAGS: Expression = Expression::Transport { offset: 13, len: 1 };
/// These two are in the packet that an ICMP error quotes, if its IP header has no options.
const QUOTED_PROTOCOL: Expression = Expression::Transport { offset: 8 + 9, len: 1 };
const QUOTED_DESTINATION_PORT: Expression = Expression::Transport { offset: 8 + 20 + 2, len: 2 };

/// Ports of one of the host's addresses, for which it sends no TCP reset and no ICMP "destination
/// unreachable". The host's own servers on those ports work as ever.
#[derive(Clone, Debug)]
pub struct QuietPorts {
    /// The host's address.
    pub address: Ipv4Addr,
    /// Each range with its IP protocol, which is TCP or UDP.
    pub ports: Vec<(u8, RangeInclusive<u16>)>,
    /// After this time the table has no effect.
    pub lifetime: Duration,
}

impl QuietPorts {
    fn write(&self, transaction: &mut Transaction<'_>) {
        transaction.add_table(false);
        transaction.add_expiring_set(SET, self.address, self.lifetime);
        transaction.add_chain(CHAIN, libc::NF_INET_LOCAL_OUT, PRIORITY);
        let from_address = [
            Expression::Meta(libc::NFT_META_NFPROTO),
            Expression::Equals(&[libc::NFPROTO_IPV4 as u8]),
            SOURCE_ADDRESS,
            Expression::InSet(SET),
        ];
        for (number, ports) in &self.ports {
            let within_and_drop = [
                Expression::AtLeast(&ports.start().to_be_bytes()),
                Expression::AtMost(&ports.end().to_be_bytes()),
                Expression::Count,
                Expression::Verdict(libc::NF_DROP),
            ];
            let unreachable = [
                Expression::Meta(libc::NFT_META_L4PROTO),
                Expression::Equals(&[protocol::ICMP]),
                Expression::ICMP_TYPE,
                Expression::Equals(&[DESTINATION_UNREACHABLE]),
                QUOTED_PROTOCOL,
                Expression::Equals(&[*number]),
                QUOTED_DESTINATION_PORT,
            ];
            let rule = [&from_address[..], &unreachable, &within_and_drop].concat();
            transaction.add_rule(CHAIN, &rule);
            if *number != protocol::TCP {
                continue;
            }
            let reset = [
                Expression::Meta(libc::NFT_META_L4PROTO),
                Expression::Equals(&[protocol::TCP]),
                TCP_FLAGS,
                Expression::AndByte(Tcp::RST),
                Expression::Differs(&[0]),
                Expression::SOURCE_PORT,
            ];
            transaction.add_rule(CHAIN, &[&from_address[..], &reset, &within_and_drop].concat());
        }
    }
}

impl Firewall {
    /// Adds a table for `quiet` that outlasts this process, or replaces the one with that name.
    pub fn put_quiet_ports(&mut self, table: &str, quiet: &QuietPorts) -> Result<()> {
        let mut transaction = Transaction::deleting(table);
        quiet.write(&mut transaction);
        let outcome = self.0.commit(transaction);
        outcome.map_err(|error| explain(&format!("add the table {table}"), &error))
    }
}
