//! Has the host's neighbour advertisements say that it is a router (RFC 4861 §4.4).
//!
//! The kernel sets that flag only if it forwards itself. To turn on a device's `forwarding` would
//! delete the default routes that the host has learnt, and would outlast a `kill -9`.

use crate::sys::netlink::{Expression, Nftables, Transaction};
use crate::{Error, Result};
use netslice_wire::{neighbour, protocol};

/// The flag is set for as long as this exists.
#[derive(Debug)]
pub struct RouterFlag(#[expect(dead_code, reason = "closing it removes its table")] Nftables);

impl RouterFlag {
    /// For the device with this index.
    pub fn set_on(device: u32) -> Result<Self> {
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
            Expression::IcmpType,
            Expression::Equals(&[neighbour::ADVERTISEMENT]),
            Expression::IcmpFlags,
            Expression::Or([0x80, 0]),
            Expression::StoreIcmpFlags,
        ];
        transaction.add_rule("output", &rule);
        let add = || {
            let mut nftables = Nftables::open()?;
            nftables.commit(transaction).map(|()| RouterFlag(nftables))
        };
        add().map_err(|error| {
            Error::io("nftables", "set the Router flag in neighbour advertisements", &error).fix(
                "IPv6 hosts need a static default route, or netslice CAP_NET_ADMIN and nftables",
            )
        })
    }
}
