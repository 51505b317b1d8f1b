//! Sets the Router flag in the host's neighbour advertisements (RFC 4861 §4.4).
//!
//! The kernel sets that flag only if it forwards itself. To turn on a device's `forwarding` would
//! delete the default routes that the host has learnt, and would outlast a `kill -9`.

use super::PortSpec;
use super::classifier::{Change, Classifier};
use crate::sys::netlink::{Expression, Link, Nftables, Transaction};
use crate::{Error, Result};
use netslice_wire::{neighbour, protocol};

/// The flag is set for as long as this exists.
#[derive(Debug)]
#[expect(dead_code, reason = "dropping either takes it out of the kernel")]
pub enum RouterFlag {
    /// A TCX program leaves the host's rule set alone, but needs Linux 6.6 and `CAP_BPF`.
    Tcx(Classifier),
    /// The fallback is an nftables table that the kernel deletes when our socket closes.
    Table(Nftables),
}

impl RouterFlag {
    pub fn set_on(spec: &PortSpec, link: &Link) -> Result<Self> {
        match Classifier::for_egress(spec, link, Change::SetRouterFlag) {
            Ok(program) => Ok(RouterFlag::Tcx(program)),
            Err(_) => Self::add_table(link.index),
        }
    }

    fn add_table(device: u32) -> Result<Self> {
        let table = format!("netslice-router-{device}-{}", std::process::id());
        let index = device.to_ne_bytes();
        let mut transaction = Transaction::deleting(&table);
        transaction.add_table(true);
        transaction.add_chain("output", libc::NF_INET_LOCAL_OUT, 0);
        let rule = [
            Expression::Meta(libc::NFT_META_OIF),
            Expression::Equals(&index),
            Expression::Meta(libc::NFT_META_L4PROTO),
            Expression::Equals(&[protocol::ICMPV6]),
            Expression::ICMP_TYPE,
            Expression::Equals(&[neighbour::ADVERTISEMENT]),
            Expression::ICMP_FLAGS,
            Expression::Or([0x80, 0]),
            Expression::StoreIcmpFlags,
        ];
        transaction.add_rule("output", &rule);
        let committed = Nftables::open().and_then(|mut nftables| {
            nftables.commit(transaction)?;
            Ok(RouterFlag::Table(nftables))
        });
        committed.map_err(|error| {
            Error::io("nftables", "set the Router flag in neighbour advertisements", &error).fix(
                "IPv6 hosts need a static default route, or netslice CAP_NET_ADMIN and nftables",
            )
        })
    }
}
