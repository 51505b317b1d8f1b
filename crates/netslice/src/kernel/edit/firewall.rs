//! nftables tables that drop packets by destination, whatever the routes and policy rules say.

use crate::sys::errno;
use crate::sys::netlink::{Expression, Nftables, Transaction};
use crate::{Error, Result};
use netslice_wire::{neighbour, protocol};
use std::io;
use std::net::IpAddr;
use std::ops::RangeInclusive;

/// The chain runs after source NAT, so that no other chain changes a packet that it has passed.
const POSTROUTING_PRIORITY: i32 = 400;
/// The chain runs before destination NAT, after which the output hook would still show the device
/// of the original route.
const OUTPUT_PRIORITY: i32 = -350;
const NFT_META_OIFKIND: i32 = 27;
/// Loopback has this index in every namespace.
const LOOPBACK: u32 = 1;

/// The prefix of the names of a gateway's tables. Those tables keep the kernel from bypassing the
/// gateway, and do not count as the [host's policy](crate::kernel::policy).
pub const GATEWAY_TABLES: &str = "netslice-gateway-";

/// The packets that a [`DropRule`] looks at. Frames that are only bridged are never among them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Traffic {
    /// Everything that the kernel sends or forwards, except through loopback and through the
    /// devices of this [group](super::Editor::set_group). Neighbour discovery passes, as ARP does.
    LeavingExceptByGroup(u32),
    /// The packets that the kernel forwards from the device with this name.
    ForwardedFrom(String),
}

/// Drops some of the kernel's traffic, and counts it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DropRule {
    /// The packets that the rule examines.
    pub traffic: Traffic,
    /// The destinations to drop. The ranges must not overlap, and may be of both families.
    pub destinations: Vec<RangeInclusive<IpAddr>>,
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

fn explain(action: &str, error: &io::Error) -> Error {
    let failure = Error::io("nftables", action, error);
    match errno(error) {
        libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::EINVAL => {
            failure.fix("run `modprobe nf_tables`")
        }
        libc::EPERM => failure.fix("give netslice CAP_NET_ADMIN"),
        _ => failure,
    }
}

/// A device's name padded to `IFNAMSIZ`, as the kernel compares it.
fn padded(name: &str) -> Vec<u8> {
    let mut bytes = name.as_bytes().to_vec();
    bytes.resize(libc::IFNAMSIZ, 0);
    bytes
}

fn accept_neighbour_discovery(transaction: &mut Transaction<'_>, chain: &str) {
    for kind in [neighbour::SOLICITATION, neighbour::ADVERTISEMENT] {
        let rule = [
            Expression::Meta(libc::NFT_META_L4PROTO),
            Expression::Equals(&[protocol::ICMPV6]),
            Expression::IcmpType,
            Expression::Equals(&[kind]),
            Expression::Verdict(libc::NF_ACCEPT),
        ];
        transaction.add_rule(chain, &rule);
    }
}

/// With `br_netfilter`, frames that are only bridged pass the postrouting hook too. Unlike routed
/// packets they have no input device there, and unlike the host's own they have an Ethernet header.
fn accept_bridged(transaction: &mut Transaction<'_>, chain: &str) {
    let rule = [
        Expression::Meta(NFT_META_OIFKIND),
        Expression::Equals(&padded("bridge")),
        Expression::Meta(libc::NFT_META_IIF),
        Expression::Equals(&[0; 4]),
        Expression::EtherType,
        Expression::Differs(&[0; 2]),
        Expression::Verdict(libc::NF_ACCEPT),
    ];
    transaction.add_rule(chain, &rule);
}

impl DropRule {
    /// Adds the rule's sets and chains. They use the postrouting hook, which sees a packet's final
    /// output device even after a mark has rerouted it.
    fn add_chains(&self, transaction: &mut Transaction<'_>, index: usize, priority_offset: i32) {
        for ipv6 in [false, true] {
            let ranges = self.destinations.iter().filter(|range| range.start().is_ipv6() == ipv6);
            transaction.add_set(&set_name(index, ipv6), ipv6, &ranges.collect::<Vec<_>>());
        }
        let chain = format!("postrouting{index}");
        transaction.add_chain(
            &chain,
            libc::NF_INET_POST_ROUTING,
            POSTROUTING_PRIORITY + priority_offset,
        );
        match &self.traffic {
            Traffic::LeavingExceptByGroup(group) => {
                let group = group.to_ne_bytes();
                let other_group =
                    [Expression::Meta(libc::NFT_META_OIFGROUP), Expression::Differs(&group)];
                let loopback = LOOPBACK.to_ne_bytes();
                let not_loopback =
                    [Expression::Meta(libc::NFT_META_OIF), Expression::Differs(&loopback)];
                accept_neighbour_discovery(transaction, &chain);
                accept_bridged(transaction, &chain);
                add_drops(transaction, &chain, index, &[not_loopback, other_group].concat());

                // A local packet that encapsulates a frame, as VXLAN does, could be mistaken for a
                // bridged one.
                let chain = format!("output{index}");
                transaction.add_chain(
                    &chain,
                    libc::NF_INET_LOCAL_OUT,
                    OUTPUT_PRIORITY + priority_offset,
                );
                let kind = padded("bridge");
                let bridge = [Expression::Meta(NFT_META_OIFKIND), Expression::Equals(&kind)];
                accept_neighbour_discovery(transaction, &chain);
                add_drops(transaction, &chain, index, &[bridge, other_group].concat());
            }
            // The forward hook would show bridged frames as coming from their bridge.
            Traffic::ForwardedFrom(device) => {
                let name = padded(device);
                let devices = [Expression::Meta(libc::NFT_META_IIFNAME), Expression::Equals(&name)];
                add_drops(transaction, &chain, index, &devices);
            }
        }
    }
}

fn set_name(index: usize, ipv6: bool) -> String {
    format!("destinations{index}_ipv{}", if ipv6 { 6 } else { 4 })
}

/// Adds a rule for each family that matches `devices`, and then drops the destinations of the drop
/// rule `index`.
fn add_drops(
    transaction: &mut Transaction<'_>,
    chain: &str,
    index: usize,
    devices: &[Expression<'_>],
) {
    for ipv6 in [false, true] {
        let set = set_name(index, ipv6);
        let family = [if ipv6 { libc::NFPROTO_IPV6 } else { libc::NFPROTO_IPV4 } as u8];
        let destination = if ipv6 {
            Expression::Header { offset: 24, len: 16 }
        } else {
            Expression::Header { offset: 16, len: 4 }
        };
        let rest = [
            Expression::Meta(libc::NFT_META_NFPROTO),
            Expression::Equals(&family),
            destination,
            Expression::InSet(&set),
            Expression::Count,
            Expression::Verdict(libc::NF_DROP),
        ];
        transaction.add_rule(chain, &[devices, &rest].concat());
    }
}

/// The transaction that replaces `table` with one that has `rules`.
fn replacement<'a>(table: &'a str, lifetime: Lifetime, rules: &[DropRule]) -> Transaction<'a> {
    let is_owned = lifetime == Lifetime::Owned;
    let mut transaction = Transaction::deleting(table);
    transaction.add_table(is_owned);
    for (index, rule) in rules.iter().enumerate() {
        // An owned table comes second, so that a persistent one beside it counts every packet.
        rule.add_chains(&mut transaction, index, i32::from(is_owned));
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
    pub fn dropped(&mut self, table: &str) -> Result<u64> {
        let counters = self.0.counters(table).map_err(|error| explain("list the rules", &error))?;
        Ok(counters.into_iter().fold(0, u64::saturating_add))
    }
}
