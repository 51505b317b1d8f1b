//! Keeping a copy of the kernel's rule set.
//!
//! A table whose chains, rules or sets have changed is dumped again. The elements of a set are dumped
//! once and then follow the notifications, since a set may have a million and change all the time.

use super::objects::{TableBuilder, number, string};
use super::{MAX_ELEMENTS, MAX_RULES, Ruleset, Set, Table};
use crate::sys::netlink::nftables::attributes::{SET_NAME, TABLE_NAME};
use crate::sys::netlink::nftables::{Object, dump, generation, message_type};
use crate::sys::netlink::{Backlog, Netlink, Subscription, malformed};
use crate::sys::{errno, local};
use crate::{Error, Result};
use netlink_sys::protocols::NETLINK_NETFILTER;
use rustix::event::PollFlags;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

/// How long tables are read again while transactions keep changing them.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long the kernel may take to send the notifications of a transaction that is in force.
const NOTIFICATION_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a set is dumped while transactions keep interrupting that.
const SET_ATTEMPTS: usize = 5;
const GENERATION_ID: u16 = 1;
const NFT_MSG_DESTROYSETELEM: i32 = 30;

/// A table's family and name.
type TableKey = (u8, String);

/// A copy of the rule set of the network namespace that it was opened in.
#[derive(Debug)]
pub struct Mirror {
    /// `None` if the kernel has no nftables.
    kernel: Option<(Netlink, Subscription)>,
    copy: LocalCopy,
}

#[derive(Debug, Default)]
struct LocalCopy {
    ruleset: Ruleset,
    /// The tables to dump again.
    stale: BTreeSet<TableKey>,
    /// Whether the copy was ever complete, and has not missed a notification since.
    is_following: bool,
    /// The last transaction of which all notifications have been applied.
    generation: u32,
    is_in_transaction: bool,
    has_changed: bool,
}

impl Mirror {
    /// Subscribes to changes, which needs `CAP_NET_ADMIN`. The copy is empty until the first
    /// [`update`](Self::update).
    pub fn open() -> Result<Self> {
        let open = || {
            let mut netlink = Netlink::open_protocol(NETLINK_NETFILTER)?;
            let changes = Subscription::to_nftables()?;
            generation(&mut netlink)?;
            Ok((netlink, changes))
        };
        let is_absent = |error: &io::Error| {
            matches!(errno(error), libc::EPROTONOSUPPORT | libc::EINVAL | libc::EOPNOTSUPP)
        };
        let kernel = match open() {
            Ok(kernel) => Some(kernel),
            Err(error) if is_absent(&error) => None,
            Err(error) => return Err(crate::kernel::policy::unreadable("nftables", &error)),
        };
        Ok(Mirror { kernel, copy: LocalCopy::default() })
    }

    /// The rule set as of the last [`update`](Self::update), if that succeeded.
    pub fn ruleset(&self) -> &Ruleset {
        &self.copy.ruleset
    }

    /// Brings the copy to the state after one of the kernel's transactions, the latest or a later
    /// one. Returns whether it differs from that of the last successful call.
    pub fn update(&mut self) -> Result<bool> {
        let Some((netlink, changes)) = &mut self.kernel else { return Ok(false) };
        if let Err(error) = self.copy.update(netlink, changes) {
            self.copy.is_following = false;
            return Err(crate::kernel::policy::unreadable("nftables", &error));
        }
        self.copy.check_limits()?;
        Ok(std::mem::take(&mut self.copy.has_changed))
    }

    /// When an element of a set times out, which also calls for an [`update`](Self::update).
    pub fn next_expiry(&self) -> Option<Instant> {
        let sets = self.ruleset().tables().flat_map(|table| table.sets.values());
        sets.filter_map(|set| set.next_expiry).min()
    }

    /// Becomes readable when the kernel's rule set changes.
    pub(crate) fn changes(&self) -> Option<BorrowedFd<'_>> {
        self.kernel.as_ref().map(|(_, changes)| changes.as_fd())
    }
}

impl LocalCopy {
    fn update(&mut self, netlink: &mut Netlink, changes: &mut Subscription) -> io::Result<()> {
        let mut give_up_at = None;
        loop {
            self.follow(netlink, changes)?;
            let now = Instant::now();
            for set in self.ruleset.tables.values_mut().flat_map(|table| table.sets.values_mut()) {
                self.has_changed |= set.expire(now);
            }
            if self.is_following && self.stale.is_empty() {
                return Ok(());
            }
            if give_up_at.is_some_and(|deadline| now > deadline) {
                return Err(io::Error::other("they change faster than they can be read"));
            }
            // What is read here is consistent if the notifications up to now leave it alone.
            self.read_stale_tables(netlink)?;
            give_up_at.get_or_insert(Instant::now() + SETTLE_TIMEOUT);
        }
    }

    /// Applies the notifications of every transaction that is in force by now.
    fn follow(&mut self, netlink: &mut Netlink, changes: &mut Subscription) -> io::Result<()> {
        let latest = generation(netlink)?;
        loop {
            match changes.read(|kind, _, payload| self.apply(kind, payload)) {
                Backlog::Overrun => self.is_following = false,
                Backlog::Remaining => {}
                Backlog::Empty if !self.is_following => {
                    self.generation = latest;
                    self.is_in_transaction = false;
                    return Ok(());
                }
                Backlog::Empty => {
                    let is_behind = (self.generation.wrapping_sub(latest) as i32) < 0;
                    if !is_behind && !self.is_in_transaction {
                        return Ok(());
                    }
                    let readable = [(changes.as_fd(), PollFlags::IN)];
                    self.is_following =
                        local::wait(&readable, Some(NOTIFICATION_TIMEOUT)).is_some();
                }
            }
        }
    }

    fn apply(&mut self, kind: u16, payload: &[u8]) {
        let Some((&[family, ..], object)) = payload.split_first_chunk::<4>() else { return };
        let is = |wanted| kind == message_type(wanted);
        if is(libc::NFT_MSG_NEWGEN) {
            self.generation = number(object, GENERATION_ID).unwrap_or(self.generation);
            self.is_in_transaction = false;
            return;
        }
        // Named objects are not mirrored, and a quota that runs out is announced as one.
        if is(libc::NFT_MSG_NEWOBJ) {
            return;
        }
        let key = (family, string(object, TABLE_NAME).unwrap_or_default());
        let deletes_elements = is(libc::NFT_MSG_DELSETELEM) || is(NFT_MSG_DESTROYSETELEM);
        if !deletes_elements && !is(libc::NFT_MSG_NEWSETELEM) {
            self.stale.insert(key);
            return;
        }
        self.is_in_transaction = true;
        let Some(table) = self.ruleset.tables.get_mut(&key) else { return };
        let name = string(object, SET_NAME).unwrap_or_default();
        let Some(set) = table.sets.get_mut(&name) else { return };
        set.apply(object, deletes_elements);
        self.has_changed = true;
        // A new verdict may lead to a chain whose sets have not been read.
        if set.verdicts().next().is_some() {
            self.stale.insert(key);
        }
    }

    fn read_stale_tables(&mut self, netlink: &mut Netlink) -> io::Result<()> {
        let was_following = std::mem::replace(&mut self.is_following, true);
        if !was_following {
            self.ruleset.tables.clear();
            self.has_changed = true;
        }
        let stale = std::mem::take(&mut self.stale);
        let mut old: BTreeMap<_, _> =
            stale.iter().filter_map(|key| self.ruleset.tables.remove_entry(key)).collect();
        self.has_changed |= !old.is_empty();
        for Object { family, attributes } in dump(netlink, libc::NFT_MSG_GETTABLE, 0, &[])? {
            let Some(builder) = TableBuilder::new(family, &attributes) else { continue };
            let key = (family, builder.table.name.clone());
            if was_following && !stale.contains(&key) {
                continue;
            }
            let known = old.remove(&key).filter(|table| table.handle == builder.table.handle);
            let known_sets = known.map(|table| table.sets).unwrap_or_default();
            match read_table(netlink, family, builder, known_sets) {
                Ok(table) => _ = self.ruleset.tables.insert(key, table),
                // The table or one of its sets has just been deleted.
                Err(error) if errno(&error) == libc::ENOENT => _ = self.stale.insert(key),
                Err(error) => return Err(error),
            }
            self.has_changed = true;
        }
        Ok(())
    }

    fn check_limits(&self) -> Result<()> {
        let chains = self.ruleset.tables().flat_map(|table| table.chains.values());
        let sets = self.ruleset.tables().flat_map(|table| table.sets.values());
        for (what, count, limit) in [
            ("rules", chains.map(|chain| chain.rules.len()).sum::<usize>(), MAX_RULES),
            ("elements in sets", sets.map(Set::len).sum(), MAX_ELEMENTS),
        ] {
            if count > limit {
                let cause = format!("it has {count} {what}, and netslice follows up to {limit}");
                return Err(Error::new("the host's nftables rule set", cause));
            }
        }
        Ok(())
    }
}

/// Dumps a table. The elements of `known_sets` are up to date, unless a set has been replaced.
fn read_table(
    netlink: &mut Netlink,
    family: u8,
    mut builder: TableBuilder,
    mut known_sets: BTreeMap<String, Set>,
) -> io::Result<Table> {
    type Add = fn(&mut TableBuilder, &[u8]) -> Option<()>;
    let name = builder.table.name.clone();
    let parts: [(i32, Add); 3] = [
        (libc::NFT_MSG_GETCHAIN, TableBuilder::add_chain),
        (libc::NFT_MSG_GETSET, TableBuilder::add_set),
        (libc::NFT_MSG_GETRULE, TableBuilder::add_rule),
    ];
    for (kind, add) in parts {
        for object in dump(netlink, kind, family, &[(TABLE_NAME, &name)])? {
            // The kernel does not narrow a dump of chains to one table.
            if string(&object.attributes, TABLE_NAME).as_ref() == Some(&name) {
                add(&mut builder, &object.attributes).ok_or_else(malformed)?;
            }
        }
    }

    // A verdict map can lead to further chains, and those to further sets.
    let TableBuilder { mut table, mut declared_sets, .. } = builder;
    loop {
        let rules = table.transit_chains().flat_map(|(_, chain)| &chain.rules);
        let named = rules.flat_map(|rule| &rule.statements).filter_map(|it| it.set());
        let needed: Vec<_> = named.filter_map(|set| declared_sets.remove_entry(set)).collect();
        if needed.is_empty() {
            return Ok(table);
        }
        for (set_name, mut set) in needed {
            match known_sets.remove(&set_name) {
                _ if set.is_opaque => {}
                Some(known) if known.handle == set.handle && !known.is_opaque => set = known,
                _ => read_elements(netlink, family, [&name, &set_name], &mut set)?,
            }
            table.sets.insert(set_name, set);
        }
    }
}

/// A dump that a transaction interrupts can lack elements that nobody has touched, so it is repeated.
fn read_elements(
    netlink: &mut Netlink,
    family: u8,
    [table, name]: [&str; 2],
    set: &mut Set,
) -> io::Result<()> {
    for _ in 0..SET_ATTEMPTS {
        let before = generation(netlink)?;
        let names = [(TABLE_NAME, table), (SET_NAME, name)];
        for list in dump(netlink, libc::NFT_MSG_GETSETELEM, family, &names)? {
            set.apply(&list.attributes, false);
        }
        if generation(netlink)? == before {
            return Ok(());
        }
        set.clear();
    }
    set.is_opaque = true;
    Ok(())
}
