//! The nftables chains and sets that carry out a [`DropRule`].

use super::{DropRule, OwnDatagrams, Traffic};
use crate::sys::netlink::{Expression, Transaction};
use netslice_wire::{neighbour, protocol};

/// The chain runs after source NAT, so that no other chain changes a packet that it has passed.
const POSTROUTING_PRIORITY: i32 = 400;
/// The chain runs before destination NAT, after which the output hook would still show the device
/// of the original route.
const OUTPUT_PRIORITY: i32 = -350;
/// The chain runs before connection tracking and destination NAT.
const PREROUTING_PRIORITY: i32 = -350;
/// The start of the names of the chains on the prerouting hook.
pub const PREROUTING: &str = "prerouting";
/// `IPS_SRC_NAT` and `IPS_DST_NAT`, each with the direction in which it rewrites the destination.
const REWRITTEN_DESTINATIONS: [(u32, u8); 2] = [(1 << 4, 1), (1 << 5, 0)];
const DHCP_SERVER_PORT: u16 = 67;
const DHCP_CLIENT_PORT: u16 = 68;
const NFT_META_OIFKIND: i32 = 27;
/// Loopback has this index in every namespace.
const LOOPBACK: u32 = 1;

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
            Expression::ICMP_TYPE,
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

fn accept_udp(transaction: &mut Transaction<'_>, chain: &str, conditions: &[Expression<'_>]) {
    let udp = [Expression::Meta(libc::NFT_META_L4PROTO), Expression::Equals(&[protocol::UDP])];
    let accept = [Expression::Verdict(libc::NF_ACCEPT)];
    transaction.add_rule(chain, &[&udp, conditions, &accept].concat());
}

fn accept_own(transaction: &mut Transaction<'_>, chain: &str, own: &Option<OwnDatagrams>) {
    let Some(OwnDatagrams { mark, ports }) = own else { return };
    for ports in ports {
        let conditions = [
            Expression::Meta(libc::NFT_META_MARK),
            Expression::Equals(&mark.to_ne_bytes()),
            Expression::SOURCE_PORT,
            Expression::AtLeast(&ports.start().to_be_bytes()),
            Expression::AtMost(&ports.end().to_be_bytes()),
        ];
        accept_udp(transaction, chain, &conditions);
    }
}

fn accept_translated(transaction: &mut Transaction<'_>, chain: &str) {
    for (status, direction) in REWRITTEN_DESTINATIONS {
        let rule = [
            Expression::Conntrack(libc::NFT_CT_STATUS),
            Expression::And(status),
            Expression::Differs(&[0; 4]),
            Expression::Conntrack(libc::NFT_CT_DIRECTION),
            Expression::Equals(&[direction]),
            Expression::Verdict(libc::NF_ACCEPT),
        ];
        transaction.add_rule(chain, &rule);
    }
}

fn accept_dhcp_answers(transaction: &mut Transaction<'_>, chain: &str) {
    let ports = [
        Expression::SOURCE_PORT,
        Expression::Equals(&DHCP_SERVER_PORT.to_be_bytes()),
        Expression::DESTINATION_PORT,
        Expression::Equals(&DHCP_CLIENT_PORT.to_be_bytes()),
    ];
    accept_udp(transaction, chain, &ports);
}

/// Writes the sets and chains of one [`DropRule`].
pub struct Chains<'a, 'table> {
    pub transaction: &'a mut Transaction<'table>,
    pub rule: &'a DropRule,
    /// The rule's place in the table, which makes its names unique.
    pub index: usize,
    pub priority_offset: i32,
}

impl Chains<'_, '_> {
    pub fn write(&mut self) {
        let rule = self.rule;
        for ipv6 in [false, true] {
            let ranges = rule.addresses.iter().filter(|range| range.start().is_ipv6() == ipv6);
            self.transaction.add_set(&self.set_name(ipv6), ipv6, &ranges.collect::<Vec<_>>());
        }
        match &rule.traffic {
            Traffic::LeavingExceptByGroup(group, own) => self.write_leaving(*group, own),
            // The forward hook would show bridged frames as coming from their bridge.
            Traffic::ForwardedFrom(device) | Traffic::UntranslatedFrom(device) => {
                let chain = self.add_postrouting_chain();
                // The host's own neighbour discovery has its device as the input device too.
                accept_neighbour_discovery(self.transaction, &chain);
                if matches!(rule.traffic, Traffic::UntranslatedFrom(_)) {
                    accept_translated(self.transaction, &chain);
                }
                self.add_drops_from(&chain, device);
            }
            Traffic::Arriving(device, ports) | Traffic::ArrivingBySource(device, ports) => {
                let hook = libc::NF_INET_PRE_ROUTING;
                let chain = self.add_chain(PREROUTING, hook, PREROUTING_PRIORITY);
                for port in ports {
                    let port =
                        [Expression::DESTINATION_PORT, Expression::Equals(&port.to_be_bytes())];
                    accept_udp(self.transaction, &chain, &port);
                }
                accept_neighbour_discovery(self.transaction, &chain);
                if self.is_by_source() {
                    accept_dhcp_answers(self.transaction, &chain);
                }
                self.add_drops_from(&chain, device);
            }
        }
    }

    fn write_leaving(&mut self, group: u32, own: &Option<OwnDatagrams>) {
        let group = group.to_ne_bytes();
        let other_group = [Expression::Meta(libc::NFT_META_OIFGROUP), Expression::Differs(&group)];
        let loopback = LOOPBACK.to_ne_bytes();
        let not_loopback = [Expression::Meta(libc::NFT_META_OIF), Expression::Differs(&loopback)];
        let chain = self.add_postrouting_chain();
        accept_own(self.transaction, &chain, own);
        accept_neighbour_discovery(self.transaction, &chain);
        accept_bridged(self.transaction, &chain);
        self.add_drops(&chain, &[not_loopback, other_group].concat());

        // A local packet that encapsulates a frame, as VXLAN does, could be mistaken for a bridged
        // one.
        let chain = self.add_chain("output", libc::NF_INET_LOCAL_OUT, OUTPUT_PRIORITY);
        let kind = padded("bridge");
        let bridge = [Expression::Meta(NFT_META_OIFKIND), Expression::Equals(&kind)];
        accept_own(self.transaction, &chain, own);
        accept_neighbour_discovery(self.transaction, &chain);
        self.add_drops(&chain, &[bridge, other_group].concat());
    }

    /// The postrouting hook sees a packet's final output device, even after a mark has rerouted it.
    fn add_postrouting_chain(&mut self) -> String {
        self.add_chain("postrouting", libc::NF_INET_POST_ROUTING, POSTROUTING_PRIORITY)
    }

    /// Returns the chain's name.
    fn add_chain(&mut self, hook_name: &str, hook: i32, priority: i32) -> String {
        let chain = format!("{hook_name}{}", self.index);
        self.transaction.add_chain(&chain, hook, priority + self.priority_offset);
        chain
    }

    fn is_by_source(&self) -> bool {
        matches!(self.rule.traffic, Traffic::ArrivingBySource(..))
    }

    fn set_name(&self, ipv6: bool) -> String {
        let role = if self.is_by_source() { "sources" } else { "destinations" };
        format!("{role}{}_ipv{}", self.index, if ipv6 { 6 } else { 4 })
    }

    fn add_drops_from(&mut self, chain: &str, device: &str) {
        let name = padded(device);
        self.add_drops(
            chain,
            &[Expression::Meta(libc::NFT_META_IIFNAME), Expression::Equals(&name)],
        );
    }

    /// Adds a rule for each family that matches `devices`, and then drops the rule's addresses.
    fn add_drops(&mut self, chain: &str, devices: &[Expression<'_>]) {
        for ipv6 in [false, true] {
            let set = self.set_name(ipv6);
            let family = [if ipv6 { libc::NFPROTO_IPV6 } else { libc::NFPROTO_IPV4 } as u8];
            let (source_offset, len) = if ipv6 { (8, 16) } else { (12, 4) };
            let offset = if self.is_by_source() { source_offset } else { source_offset + len };
            let rest = [
                Expression::Meta(libc::NFT_META_NFPROTO),
                Expression::Equals(&family),
                Expression::Header { offset, len },
                Expression::InSet(&set),
                Expression::Count,
                Expression::Verdict(libc::NF_DROP),
            ];
            self.transaction.add_rule(chain, &[devices, &rest].concat());
        }
    }
}
