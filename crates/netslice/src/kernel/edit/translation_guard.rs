//! A table that keeps the kernel from forwarding IPv4 past a NAT in user space.

use super::firewall::explain;
use crate::Result;
use crate::kernel::conntrack::status;
use crate::sys::netlink::{Expression, Nftables, Transaction};

/// After the kernel's own source NAT, which has the priority 100.
const PRIORITY: i32 = 300;
const CHAIN: &str = "postrouting";

/// While this exists, the kernel drops the IPv4 that it would forward from an inside device to an
/// outside one without translating its source. The table ends with the process.
#[derive(Debug)]
pub struct TranslationGuard(#[expect(dead_code, reason = "the socket owns the table")] Nftables);

impl TranslationGuard {
    /// Adds the table `netslice-nat-{name}`, for the devices with these indices.
    pub fn add(name: &str, inside: &[u32], outside: &[u32]) -> Result<Self> {
        let table = format!("netslice-nat-{name}");
        let mut transaction = Transaction::deleting(&table);
        transaction.add_table(true);
        transaction.add_chain(CHAIN, libc::NF_INET_POST_ROUTING, PRIORITY);
        let translated = [
            Expression::Conntrack(libc::NFT_CT_STATUS),
            Expression::And(status::SOURCE_NAT),
            Expression::Differs(&[0; 4]),
            Expression::Verdict(libc::NF_ACCEPT),
        ];
        transaction.add_rule(CHAIN, &translated);
        for (input, output) in inside.iter().flat_map(|i| outside.iter().map(move |o| (i, o))) {
            let untranslated = [
                Expression::Meta(libc::NFT_META_OIF),
                Expression::Equals(&output.to_ne_bytes()),
                Expression::Meta(libc::NFT_META_IIF),
                Expression::Equals(&input.to_ne_bytes()),
                Expression::Meta(libc::NFT_META_NFPROTO),
                Expression::Equals(&[libc::NFPROTO_IPV4 as u8]),
                Expression::Count,
                Expression::Verdict(libc::NF_DROP),
            ];
            transaction.add_rule(CHAIN, &untranslated);
        }
        let added = Nftables::open().and_then(|mut nftables| {
            nftables.commit(transaction)?;
            Ok(TranslationGuard(nftables))
        });
        added.map_err(|error| explain(&format!("add the table {table}"), &error))
    }
}
