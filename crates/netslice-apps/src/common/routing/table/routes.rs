//! The writer of a routing table, which keeps the FIB in step with the RIB.

use super::fib::{Fib, LOOKAHEAD};
use super::rib::{Origin, Rank, Rib, RouteKey};
use super::target::{Interface, Neighbour, Snapshot, Target, Way};
use super::touched::Touched;
use super::trie::{Full, MAX_VALUE, Trie, TrieWriter, aligned};
use hashbrown::HashMap;
use netslice::flow_offload::OffloadedFlows;
use netslice::kernel::MAIN_TABLE;
use netslice::wire::{Mac, Prefix};
use netslice::{Error, Result, Table, cache};
use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;

/// A freed target number is reused only when this many others are free too. A packet that has just
/// looked the number up therefore does not get the next target's.
const REUSE_DELAY: usize = 1024;
/// The fewest changes that a large load commits at once.
const COMMIT_BATCH: usize = 4096;

/// Marks the target number of a route that the running reload has not seen yet.
const UNSEEN: u32 = 1 << 31;
/// Marks the target number of a route that stands for several of the kernel's. Those differ only in
/// what we do not read, such as their protocol.
const MERGED: u32 = 1 << 30;
const MARKS: u32 = UNSEEN | MERGED;

/// Where a new route goes among those of the same prefix and rank.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Position {
    First,
    Last,
    InPlaceOfFirst,
}

/// The result of [`Routes::remove_if`].
pub(super) struct Removal {
    pub removed: usize,
    /// How many routes of that prefix and rank remain.
    pub remaining: usize,
}

/// The most tables that are followed besides the main one. Each takes at least half a MiB.
const MAX_OTHER_TABLES: usize = 1024;
/// The position of the main table.
pub(super) const MAIN: usize = 0;

/// The routes of one table.
struct TableRoutes {
    /// Each value is a target number with [`MARKS`].
    rib: Rib,
    /// The prefixes that the next commit has to install again.
    changed: Vec<Prefix>,
    /// IPv4 and IPv6.
    tries: [TrieWriter; 2],
}

impl TableRoutes {
    fn new(tries: [TrieWriter; 2]) -> Self {
        TableRoutes { rib: Rib::default(), changed: Vec::new(), tries }
    }

    fn readers(&self) -> [Arc<Trie>; 2] {
        self.tries.each_ref().map(|writer| Arc::clone(&writer.trie))
    }
}

/// A routing table. One thread changes it, and that never holds up the [`Fib`]s that read it.
///
/// Changes take effect at [`commit`](Self::commit).
pub struct Routes {
    /// The main table, and then those of the kernel's others that have had a route. They share the targets.
    tables: Vec<TableRoutes>,
    /// The position of each of those others, by its number.
    positions: HashMap<u32, usize>,
    target_numbers: HashMap<Arc<Target>, u32>,
    /// How many routes lead to each target.
    reference_counts: Vec<u32>,
    /// Target numbers that no route has, oldest first.
    free_numbers: VecDeque<u32>,
    /// The snapshot that the next commit publishes.
    draft: Snapshot,
    is_published: bool,
    published: Table<Snapshot>,
    /// The kernel's routes of this protocol are left out.
    pub(crate) ignored_protocol: Option<u8>,
    /// Whether IPv4 multipath routes avoid the next hops that do not answer.
    pub(super) avoids_unresolved: bool,
    /// For each port, the addresses that came from us and not from the kernel.
    pub(super) added_addresses: Vec<Vec<(IpAddr, Prefix)>>,
    /// Whether the kernel's other tables, its VRFs and its routes for some sources count.
    pub(crate) obeys_policy: bool,
    /// The ports that have shared a multipath route with another port.
    pub(crate) redundant_ports: BTreeSet<usize>,
    /// A commit takes back those of these flows that it touches.
    pub(crate) offloaded: Option<OffloadedFlows>,
}

fn static_rank(metric: u32) -> Rank {
    Rank { origin: Origin::Static, metric }
}

impl Routes {
    /// An empty table for these ports, which takes 64 MiB.
    pub fn new(interfaces: Vec<Interface>) -> Result<Self> {
        let added_addresses = vec![Vec::new(); interfaces.len()];
        // Target zero is "no route".
        let targets = vec![Arc::new(Target::Via(Vec::new()))];
        let mut routes = Routes {
            tables: vec![TableRoutes::new(TrieWriter::for_both_families()?)],
            positions: HashMap::new(),
            target_numbers: HashMap::new(),
            reference_counts: vec![1],
            free_numbers: VecDeque::new(),
            draft: Snapshot { interfaces, targets, ..Snapshot::default() },
            is_published: false,
            published: Table::new(Snapshot::default()),
            ignored_protocol: None,
            avoids_unresolved: false,
            added_addresses,
            obeys_policy: false,
            redundant_ports: BTreeSet::new(),
            offloaded: None,
        };
        routes.publish();
        Ok(routes)
    }

    /// A reader, for one thread.
    pub fn fib(&self) -> Fib {
        Fib { tries: self.tables[MAIN].readers(), snapshot: self.published.reader() }
    }

    /// Adds a static route, in place of any with that prefix and metric. It wins over the kernel's.
    pub fn add(&mut self, prefix: Prefix, metric: u32, target: Target) -> Result<()> {
        self.insert(MAIN, prefix, static_rank(metric), target, Position::InPlaceOfFirst)
    }

    /// Removes a route that was [added](Self::add), and returns whether there was one.
    pub fn remove(&mut self, prefix: Prefix, metric: u32) -> bool {
        self.remove_if(MAIN, prefix, static_rank(metric), |_| true).removed > 0
    }

    /// Adds a permanent neighbour.
    pub fn add_neighbour(&mut self, port: usize, address: IpAddr, mac: Mac) {
        let neighbour = Neighbour { mac, stale: false, permanent: true };
        self.edit().neighbours.insert((port, address), neighbour);
    }

    /// Gives a port an address, as the source of its ICMP errors, and a route to the subnet.
    pub fn add_address(&mut self, port: usize, address: IpAddr, subnet: Prefix) -> Result<()> {
        let Some(interface) = self.edit().interfaces.get_mut(port) else {
            return Err(Error::new(port, "there is no such port"));
        };
        if !interface.addresses.contains(&(address, subnet)) {
            interface.addresses.push((address, subnet));
            self.added_addresses[port].push((address, subnet));
        }
        self.add(address.into(), 0, Target::Host)?;
        if subnet != address.into() {
            self.add(subnet, 0, Target::Via(vec![Way::new(port, None)]))?;
        }
        Ok(())
    }

    /// The router's ports.
    pub fn interfaces(&self) -> &[Interface] {
        &self.draft.interfaces
    }

    /// How many routes there are.
    pub fn len(&self) -> usize {
        self.tables.iter().map(|table| table.rib.len()).sum()
    }

    /// Whether there are no routes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes of the tries that are in use.
    #[doc(hidden)]
    pub fn table_bytes(&self) -> usize {
        let roots = (4 << 24) + (4 << 16) + self.positions.len() * (8 << 16);
        let tries = self.tables.iter().flat_map(|table| &table.tries);
        roots + 1024 * tries.map(TrieWriter::groups).sum::<usize>()
    }

    pub(crate) fn has_other_tables(&self) -> bool {
        !self.positions.is_empty()
    }

    /// The position of one of the kernel's tables, unless there are too many.
    pub(super) fn position_of(&mut self, table: u32) -> Result<Option<usize>> {
        if table == MAIN_TABLE {
            return Ok(Some(MAIN));
        }
        if !self.positions.contains_key(&table) {
            if self.positions.len() == MAX_OTHER_TABLES {
                self.edit().lacks_tables = true;
                return Ok(None);
            }
            let new = TableRoutes::new([TrieWriter::new(16)?, TrieWriter::new(16)?]);
            self.edit().other_tables.insert(table, new.readers());
            self.positions.insert(table, self.tables.len());
            self.tables.push(new);
        }
        Ok(self.positions.get(&table).copied())
    }

    pub(super) fn draft(&self) -> &Snapshot {
        &self.draft
    }

    /// The draft, which the next commit will publish.
    pub(super) fn edit(&mut self) -> &mut Snapshot {
        self.is_published = false;
        &mut self.draft
    }

    /// Takes a reference to `target`, and returns its number.
    fn intern(&mut self, target: Target) -> Result<u32> {
        if let Some(&number) = self.target_numbers.get(&target) {
            self.reference_counts[number as usize] += 1;
            return Ok(number);
        }
        if let Target::Via(hops) = &target
            && hops.iter().any(|hop| hop.port != hops[0].port)
        {
            self.redundant_ports.extend(hops.iter().map(|hop| hop.port));
        }
        let target = Arc::new(target);
        let number = if self.free_numbers.len() > REUSE_DELAY
            && let Some(number) = self.free_numbers.pop_front()
        {
            self.reference_counts[number as usize] = 1;
            self.edit().targets[number as usize] = Arc::clone(&target);
            number
        } else {
            let number = self.reference_counts.len() as u32;
            if number > MAX_VALUE {
                let cause = format!("they have more than {MAX_VALUE} different next hops");
                return Err(Error::new("the routes", cause));
            }
            self.reference_counts.push(1);
            self.edit().targets.push(Arc::clone(&target));
            number
        };
        self.target_numbers.insert(target, number);
        Ok(number)
    }

    /// Removes a route, and releases its reference to its target.
    fn remove_key(&mut self, table: usize, key: RouteKey) {
        let Some(marked) = self.tables[table].rib.remove(key) else { return };
        let number = marked & !MARKS;
        self.tables[table].changed.push(key.prefix);
        self.reference_counts[number as usize] -= 1;
        if self.reference_counts[number as usize] == 0 {
            self.target_numbers.remove(&self.draft.targets[number as usize]);
            self.free_numbers.push_back(number);
        }
    }

    fn target_of(&self, number: u32) -> &Target {
        &self.draft.targets[(number & !MARKS) as usize]
    }

    pub(super) fn insert(
        &mut self,
        table: usize,
        prefix: Prefix,
        rank: Rank,
        target: Target,
        position: Position,
    ) -> Result<()> {
        if !self.tables[table].rib.reserve(prefix) {
            return Err(Error::new("the routing table", "cannot get memory for another route"));
        }
        let replaces = position == Position::InPlaceOfFirst;
        let equals: Vec<_> = self.tables[table].rib.between(prefix, rank, rank).collect();
        // A replacement is compared only with the route that it replaces.
        let compared = if replaces { 1 } else { equals.len() };
        let duplicate =
            equals.iter().take(compared).find(|(_, number)| *self.target_of(*number) == target);
        let is_before_a_seen_route = |key: RouteKey| {
            equals.iter().any(|&(other, number)| other > key && number & UNSEEN == 0)
        };
        let number = match duplicate.copied() {
            None => self.intern(target)?,
            Some((key, number)) if number & UNSEEN == 0 => {
                self.tables[table].rib.insert(key, if replaces { number } else { number | MERGED });
                return Ok(());
            }
            // A reload lists routes in their order, so this one has moved behind the other.
            Some((key, number)) if is_before_a_seen_route(key) => {
                self.tables[table].rib.remove(key);
                number & !MARKS
            }
            Some((key, number)) => {
                self.tables[table].rib.insert(key, number & !MARKS);
                return Ok(());
            }
        };
        let order = match (position, equals.first(), equals.last()) {
            (Position::First, Some((first, _)), _) => first.order.saturating_sub(1),
            (Position::Last, _, Some((last, _))) => last.order.saturating_add(1),
            (_, first, _) => first.map_or(0, |(first, _)| first.order),
        };
        let key = RouteKey { prefix, rank, order };
        self.remove_key(table, key);
        self.tables[table].rib.insert(key, number);
        self.tables[table].changed.push(prefix);
        Ok(())
    }

    /// Whether a route of this prefix and rank stands for several of the kernel's.
    pub(super) fn is_merged(&self, table: usize, prefix: Prefix, rank: Rank) -> bool {
        self.tables[table].rib.between(prefix, rank, rank).any(|(_, number)| number & MERGED != 0)
    }

    /// Removes the routes of this prefix and rank whose target `select` picks.
    pub(super) fn remove_if(
        &mut self,
        table: usize,
        prefix: Prefix,
        rank: Rank,
        select: impl Fn(&Target) -> bool,
    ) -> Removal {
        let equals = self.tables[table].rib.between(prefix, rank, rank);
        let (selected, others): (Vec<_>, Vec<_>) =
            equals.partition(|&(_, number)| select(self.target_of(number)));
        for &(key, _) in &selected {
            self.remove_key(table, key);
        }
        Removal { removed: selected.len(), remaining: others.len() }
    }

    /// Mark and sweep: lets `load` insert all routes of these origins, and then removes those that
    /// it did not insert.
    pub(crate) fn reload(
        &mut self,
        origins: &[Origin],
        load: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        for (origin, number) in self.tables.iter_mut().flat_map(|table| table.rib.numbers_mut()) {
            *number &= !UNSEEN;
            if origins.contains(&origin) {
                *number |= UNSEEN;
            }
        }
        load(self)?;
        for table in 0..self.tables.len() {
            let gone: Vec<_> =
                self.tables[table].rib.iter().filter(|(_, number)| number & UNSEEN != 0).collect();
            for (key, _) in gone {
                self.remove_key(table, key);
            }
        }
        Ok(())
    }

    /// The target number of the prefix's best route, leaving out routes whose next hops are all dead.
    fn best(&self, table: usize, prefix: Prefix) -> Option<u32> {
        let is_dead =
            |number| matches!(self.target_of(number), Target::Via(hops) if hops.is_empty());
        let routes = self.tables[table].rib.between(prefix, Rank::BEST, Rank::WORST);
        routes.map(|(_, number)| number & !MARKS).find(|&number| !is_dead(number))
    }

    fn publish(&mut self) {
        let draft = &mut self.draft;
        draft.version += 1;
        let adjacency = |target: &Arc<Target>| draft.adjacency(target).unwrap_or_default();
        self.published.publish(Snapshot {
            adjacencies: draft.targets.iter().map(adjacency).collect(),
            targets: draft.targets.clone(),
            neighbours: draft.neighbours.clone(),
            unresolved: draft.unresolved.clone(),
            interfaces: draft.interfaces.clone(),
            other_addresses: draft.other_addresses.clone(),
            other_tables: draft.other_tables.clone(),
            lacks_tables: draft.lacks_tables,
            version: draft.version,
        });
        self.is_published = true;
    }

    /// Touches what a commit needs for these prefixes, so that the cache misses overlap.
    fn prefetch<'a>(&self, table: usize, prefixes: impl Iterator<Item = &'a Prefix>) {
        for &prefix in prefixes {
            let trie = &self.tables[table].tries[usize::from(prefix.network().is_ipv6())].trie;
            cache::prefetch(trie.root_entry((aligned(prefix.network()) >> 96) as u32));
            std::hint::black_box(self.tables[table].rib.best(prefix).is_some());
        }
    }

    /// Writes a prefix's best route to its trie, or else that of the longest prefix that covers it.
    fn install(&mut self, table: usize, prefix: Prefix) -> Result<(), Full> {
        let network = prefix.network();
        let family = usize::from(network.is_ipv6());
        if let Some(number) = self.best(table, prefix) {
            return self.tables[table].tries[family].insert(
                aligned(network),
                prefix.bits(),
                number,
            );
        }
        let covering = |len: u8| Some((len, self.best(table, Prefix::new(network, len)?)?));
        let parent = (0..prefix.bits()).rev().find_map(covering);
        self.tables[table].tries[family].remove(aligned(network), prefix.bits(), parent)
    }

    /// Shows the changes to the readers. Fails if the long prefixes need more than 1 GiB.
    pub fn commit(&mut self) -> Result<()> {
        let Some(flows) = self.offloaded.clone() else { return self.show_changes() };
        let changed = self.tables.iter().flat_map(|table| table.changed.iter().copied());
        let touched = Touched::new(self.published.reader().current(), &self.draft, changed);
        if touched.is_empty() {
            return self.show_changes();
        }
        flows.change(|flow, action| touched.includes(flow, action), || self.show_changes())
    }

    fn show_changes(&mut self) -> Result<()> {
        // The snapshot goes first, so that a reader which finds a new number also finds its target.
        if !self.is_published {
            self.publish();
        }
        let mut outcome = Ok(());
        for table in 0..self.tables.len() {
            let changed = std::mem::take(&mut self.tables[table].changed);
            for chunk in changed.chunks(LOOKAHEAD) {
                self.prefetch(table, chunk.iter());
                for &prefix in chunk {
                    outcome = outcome.and(self.install(table, prefix));
                }
            }
        }
        outcome.map_err(|Full| {
            Error::new("the routes", "their long prefixes take more than 1 GiB, or than is free")
                .fix("aggregate them")
        })
    }

    /// Commits if enough changes have gathered, so that a large load needs little memory.
    pub(super) fn commit_if_due(&mut self, table: usize) -> Result<()> {
        // A commit copies all targets, so it must cover at least as many changes.
        if self.tables[table].changed.len() < COMMIT_BATCH.max(self.reference_counts.len()) {
            return Ok(());
        }
        self.commit()
    }
}
