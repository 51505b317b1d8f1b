//! nftables tables that drop packets by address, whatever the routes and policy rules say.

use super::chains::{Chains, PREROUTING};
use crate::sys::errno;
use crate::sys::netlink::{Nftables, Transaction};
use crate::{Error, Result};
use std::io;
use std::net::IpAddr;
use std::ops::RangeInclusive;

/// The prefix of the names of a gateway's tables. Those tables keep the kernel from bypassing the
/// gateway, and do not count as the [host's policy](crate::kernel::policy).
pub const GATEWAY_TABLES: &str = "netslice-gateway-";

/// The packets that a [`DropRule`] looks at. Frames that are only bridged are never among them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Traffic {
    /// Everything that the kernel sends or forwards, except through loopback and through the
    /// devices of this [group](super::Editor::set_group). Neighbour discovery passes, as ARP does.
    LeavingExceptByGroup(u32, Option<OwnDatagrams>),
    /// The packets that the kernel forwards from the device with this name.
    ForwardedFrom(String),
    /// The same, except for those whose destination the kernel's NAT has rewritten. They were
    /// addressed to the host.
    UntranslatedFrom(String),
    /// The packets that arrive on the device with this name, except for UDP to these ports and for
    /// neighbour discovery.
    Arriving(String, Vec<u16>),
    /// The same by their source, and also except for DHCP answers.
    ArrivingBySource(String, Vec<u16>),
}

/// The datagrams of a `udp:` port, which a [`DropRule`] lets leave.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnDatagrams {
    /// Their firewall mark, which only a privileged program can set.
    pub mark: u32,
    /// Their source ports.
    pub ports: Vec<RangeInclusive<u16>>,
}

/// Drops some of the kernel's traffic, and counts it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DropRule {
    /// The packets that the rule examines.
    pub traffic: Traffic,
    /// The destinations to drop, or for [`Traffic::ArrivingBySource`] the sources. The ranges must
    /// not overlap, and may be of both families.
    pub addresses: Vec<RangeInclusive<IpAddr>>,
}

/// The packets that a table has dropped.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dropped {
    /// Those that the kernel was sending or forwarding.
    pub leaving: u64,
    /// Those that were arriving.
    pub arriving: u64,
}

/// How long a table lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// The table lasts as long as its [`Firewall`]. Nothing else can change it, not even
    /// `nft flush ruleset`.
    Owned,
    /// The table lasts until it is removed, which any administrator can do.
    Persistent,
}

/// Edits `inet` tables of the network namespace that it was opened in. It needs `CAP_NET_ADMIN`.
#[derive(Debug)]
pub struct Firewall(pub(super) Nftables);

pub(super) fn explain(action: &str, error: &io::Error) -> Error {
    let failure = Error::io("nftables", action, error);
    match errno(error) {
        libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::EINVAL => {
            failure.fix("run `modprobe nf_tables`")
        }
        libc::EPERM => failure.fix("give netslice CAP_NET_ADMIN"),
        _ => failure,
    }
}

/// The transaction that replaces `table` with one that has `rules`.
fn replacement<'a>(table: &'a str, lifetime: Lifetime, rules: &[DropRule]) -> Transaction<'a> {
    let is_owned = lifetime == Lifetime::Owned;
    let mut transaction = Transaction::deleting(table);
    transaction.add_table(is_owned);
    for (index, rule) in rules.iter().enumerate() {
        // An owned table comes second, so that a persistent one beside it counts every packet.
        let priority_offset = i32::from(is_owned);
        Chains { transaction: &mut transaction, rule, index, priority_offset }.write();
    }
    transaction
}

impl Firewall {
    /// Opens a socket in the calling thread's network namespace.
    pub fn open() -> Result<Self> {
        Nftables::open().map(Firewall).map_err(|error| explain("open a socket", &error))
    }

    /// Adds a table, or atomically replaces the one with that name.
    pub fn put(&mut self, table: &str, lifetime: Lifetime, rules: &[DropRule]) -> Result<()> {
        let outcome = self.0.commit(replacement(table, lifetime, rules));
        outcome.map_err(|error| explain(&format!("add the table {table}"), &error))
    }

    /// Fails if [`put`](Self::put) would, and changes nothing.
    pub fn check(&mut self, table: &str, lifetime: Lifetime, rules: &[DropRule]) -> Result<()> {
        let outcome = self.0.check(replacement(table, lifetime, rules));
        outcome.map_err(|error| explain(&format!("add the table {table}"), &error))
    }

    /// Removes a table, if it is there.
    pub fn remove(&mut self, table: &str) -> Result<()> {
        let outcome = self.0.commit(Transaction::deleting(table));
        outcome.map_err(|error| explain(&format!("remove the table {table}"), &error))
    }

    /// The names of all `inet` tables.
    pub fn tables(&mut self) -> Result<Vec<String>> {
        self.0.table_names().map_err(|error| explain("list the tables", &error))
    }

    /// The packets that a table has dropped since it was [put](Self::put) there.
    pub fn dropped(&mut self, table: &str) -> Result<Dropped> {
        let counters = self.0.counters(table).map_err(|error| explain("list the rules", &error))?;
        let mut dropped = Dropped::default();
        for (chain, count) in counters {
            let is_arriving = chain.starts_with(PREROUTING.as_bytes());
            let total = if is_arriving { &mut dropped.arriving } else { &mut dropped.leaving };
            *total = total.saturating_add(count);
        }
        Ok(dropped)
    }
}
