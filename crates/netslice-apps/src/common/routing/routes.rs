//! All routes, and keeping the tries and the snapshot in step with them.

use super::ranked::{Key, Origin, Ranked};
use super::target::{Interface, Neighbour, Snapshot, Target};
use super::trie::{MAX_VALUE, Trie, TrieWriter};
use hashbrown::HashMap;
use netslice::wire::{Mac, Prefix};
use netslice::{Error, Result, Table, TableReader, cache};
use std::collections::{BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

/// A target's number is used again only when this many others wait, so that a packet which has just
/// looked it up does not get the next one's.
const COOLING: usize = 1024;
const LOOKAHEAD: usize = 32;

#[inline]
pub(super) fn aligned(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// How a route stands to those with its prefix and metric.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Position {
    First,
    Last,
    InPlaceOfFirst,
}

/// The reading side of [`Routes`].
#[derive(Clone)]
pub struct Fib {
    pub(super) tries: [Arc<Trie>; 2],
    pub(super) snapshot: TableReader<Snapshot>,
}

impl Fib {
    /// Writes the number of each address's target to `targets`, or zero where there is no route.
    #[inline]
    pub fn lookup_ipv4(&self, addresses: &[Ipv4Addr], targets: &mut [u32]) {
        let trie = &*self.tries[0];
        addresses
            .iter()
            .take(LOOKAHEAD)
            .for_each(|address| cache::prefetch(trie.start(address.to_bits())));
        for (index, (address, target)) in addresses.iter().zip(targets).enumerate() {
            addresses
                .get(index + LOOKAHEAD)
                .inspect(|later| cache::prefetch(trie.start(later.to_bits())));
            *target = trie.lookup(u128::from(address.to_bits()) << 96);
        }
    }

    /// The number of one address's target.
    #[inline]
    pub fn lookup(&self, address: IpAddr) -> u32 {
        self.tries[usize::from(address.is_ipv6())].lookup(aligned(address))
    }

    /// The target that a lookup has just given the number of.
    pub fn target(&mut self, number: u32) -> Option<&Target> {
        self.snapshot
            .current()
            .targets
            .get(number as usize)
            .filter(|_| number != 0)
            .map(|target| &**target)
    }
}

/// A routing table. One thread changes it, and that never holds up the [`Fib`]s that read it.
///
/// Changes take effect at [`commit`](Self::commit).
pub struct Routes {
    /// With the target's number, and [`MARKS`].
    all: Ranked,
    changed: Vec<Prefix>,
    tries: [TrieWriter; 2],
    numbers: HashMap<Arc<Target>, u32>,
    /// How many routes lead to each target.
    uses: Vec<u32>,
    unused: VecDeque<u32>,
    next: Snapshot,
    is_published: bool,
    published: Table<Snapshot>,
    /// The protocol of the kernel's routes that are left out.
    pub(super) ignored: Option<u8>,
    /// For each port, the addresses that it has from us and not from the kernel.
    pub(super) added_addresses: Vec<Vec<(IpAddr, Prefix)>>,
    /// One of the kernel's routes that go by more than the destination, which we cannot follow.
    pub(super) selective: Option<String>,
    /// The ports that a route has had together with another one.
    pub(super) redundant: BTreeSet<usize>,
}

/// A reload has not seen the route yet.
const UNSEEN: u32 = 1 << 31;
/// It stands for several of the kernel's, which differ in what we do not read, such as the protocol.
const SEVERAL: u32 = 1 << 30;
const MARKS: u32 = UNSEEN | SEVERAL;

impl Routes {
    /// An empty table for these ports. It takes 64 MiB.
    pub fn new(interfaces: Vec<Interface>) -> Result<Self> {
        let added_addresses = vec![Vec::new(); interfaces.len()];
        let next = Snapshot {
            interfaces,
            targets: vec![Arc::new(Target::Via(Vec::new()))],
            ..Snapshot::default()
        };
        let mut routes = Routes {
            all: Ranked::default(),
            changed: Vec::new(),
            tries: TrieWriter::for_both_families()?,
            numbers: HashMap::new(),
            uses: vec![1],
            unused: VecDeque::new(),
            is_published: false,
            published: Table::new(Snapshot::default()),
            ignored: None,
            added_addresses,
            selective: None,
            redundant: BTreeSet::new(),
            next,
        };
        routes.publish();
        Ok(routes)
    }

    /// A reader, for one thread.
    pub fn fib(&self) -> Fib {
        Fib {
            tries: self.tries.each_ref().map(|writer| Arc::clone(&writer.trie)),
            snapshot: self.published.reader(),
        }
    }

    /// Adds a route, in place of any with that prefix and metric. It wins over the kernel's.
    pub fn add(&mut self, prefix: Prefix, metric: u32, target: Target) -> Result<()> {
        self.put(prefix, (Origin::Static, metric), target, Position::InPlaceOfFirst)
    }

    /// Takes out a route that was [added](Self::add), and returns whether there was one.
    pub fn remove(&mut self, prefix: Prefix, metric: u32) -> bool {
        self.take_if(prefix, (Origin::Static, metric), |_| true).0 > 0
    }

    /// Says where a neighbour is, for good.
    pub fn add_neighbour(&mut self, port: usize, address: IpAddr, mac: Mac) {
        self.edit()
            .neighbours
            .insert((port, address), Neighbour { mac, stale: false, fixed: true });
    }

    /// Gives a port an address, for the errors that it sends, and a route to its subnet.
    pub fn add_address(&mut self, port: usize, address: IpAddr, subnet: Prefix) -> Result<()> {
        let interface = self
            .edit()
            .interfaces
            .get_mut(port)
            .ok_or_else(|| Error::new(port, "there is no such port"))?;
        if !interface.addresses.contains(&(address, subnet)) {
            interface.addresses.push((address, subnet));
            self.added_addresses[port].push((address, subnet));
        }
        self.put(address.into(), (Origin::Static, 0), Target::Host, Position::InPlaceOfFirst)?;
        let on_link = Target::Via(vec![super::Way::new(port, None)]);
        if subnet == address.into() { Ok(()) } else { self.add(subnet, 0, on_link) }
    }

    /// The ports.
    pub fn interfaces(&self) -> &[Interface] {
        &self.next.interfaces
    }

    /// How many routes there are.
    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes of the lookup tables that are in use.
    #[doc(hidden)]
    pub fn table_bytes(&self) -> usize {
        (4 << 24) + (4 << 16) + 1024 * self.tries.iter().map(TrieWriter::groups).sum::<usize>()
    }

    pub(super) fn snapshot(&self) -> &Snapshot {
        &self.next
    }

    pub(super) fn edit(&mut self) -> &mut Snapshot {
        self.is_published = false;
        &mut self.next
    }

    fn number_of(&mut self, target: Target) -> Result<u32> {
        if let Some(&number) = self.numbers.get(&target) {
            self.uses[number as usize] += 1;
            return Ok(number);
        }
        if let Target::Via(ways) = &target
            && ways.iter().any(|way| way.port != ways[0].port)
        {
            self.redundant.extend(ways.iter().map(|way| way.port));
        }
        let target = Arc::new(target);
        let fresh = self.uses.len() as u32;
        let number = if self.unused.len() > COOLING { self.unused.pop_front() } else { None }
            .unwrap_or(fresh);
        if number > MAX_VALUE {
            return Err(Error::new(
                "the routes",
                format!("they have more than {MAX_VALUE} different next hops"),
            ));
        }
        self.uses.resize(self.uses.len().max(number as usize + 1), 0);
        self.uses[number as usize] = 1;
        let targets = &mut self.edit().targets;
        targets.resize(targets.len().max(number as usize + 1), Arc::clone(&target));
        targets[number as usize] = Arc::clone(&target);
        self.numbers.insert(target, number);
        Ok(number)
    }

    fn take(&mut self, key: Key) {
        let Some(number) = self.all.remove(key).map(|number| number & !MARKS) else { return };
        self.changed.push(key.0);
        self.uses[number as usize] -= 1;
        if self.uses[number as usize] == 0 {
            self.numbers.remove(&self.next.targets[number as usize]);
            self.unused.push_back(number);
        }
    }

    fn target_of(&self, number: u32) -> &Target {
        &self.next.targets[(number & !MARKS) as usize]
    }

    pub(super) fn put(
        &mut self,
        prefix: Prefix,
        rank: (Origin, u32),
        target: Target,
        position: Position,
    ) -> Result<()> {
        if !self.all.reserve(prefix) {
            return Err(Error::new("the routing table", "cannot get memory for another route"));
        }
        let others: Vec<_> = self.all.between(prefix, rank, rank).collect();
        let same = others.iter().find(|(_, number)| *self.target_of(*number) == target);
        let same = same.filter(|same| position != Position::InPlaceOfFirst || **same == others[0]);
        let number = match same.copied() {
            None => self.number_of(target)?,
            Some((key, number)) if number & UNSEEN == 0 => {
                let several = if position == Position::InPlaceOfFirst { 0 } else { SEVERAL };
                self.all.insert(key, number | several);
                return Ok(());
            }
            // A reload shows them in their order.
            Some((key, number)) if others.iter().any(|one| one.0 > key && one.1 & UNSEEN == 0) => {
                self.all.remove(key);
                number & !MARKS
            }
            Some((key, number)) => {
                self.all.insert(key, number & !MARKS);
                return Ok(());
            }
        };
        let order = match (position, others.first(), others.last()) {
            (Position::First, Some((first, _)), _) => first.3.saturating_sub(1),
            (Position::Last, _, Some((last, _))) => last.3.saturating_add(1),
            (_, first, _) => first.map_or(0, |(first, _)| first.3),
        };
        let key = (prefix, rank.0, rank.1, order);
        self.take(key);
        self.all.insert(key, number);
        self.changed.push(key.0);
        Ok(())
    }

    /// Whether a route of this prefix and rank stands for several of the kernel's.
    pub(super) fn is_ambiguous(&self, prefix: Prefix, rank: (Origin, u32)) -> bool {
        self.all.between(prefix, rank, rank).any(|(_, number)| number & SEVERAL != 0)
    }

    /// Takes out the routes of this prefix and rank that `select` picks. Returns how many it took,
    /// and how many are left.
    pub(super) fn take_if(
        &mut self,
        prefix: Prefix,
        rank: (Origin, u32),
        select: impl Fn(&Target) -> bool,
    ) -> (usize, usize) {
        let equals = self
            .all
            .between(prefix, rank, rank)
            .map(|(key, number)| (key, select(self.target_of(number))));
        let (taken, left): (Vec<_>, Vec<_>) = equals.partition(|(_, selected)| *selected);
        taken.iter().for_each(|(key, _)| self.take(*key));
        (taken.len(), left.len())
    }

    /// Lets `load` [put](Self::put) all routes of these origins, and then takes out those that it
    /// has not.
    pub(super) fn reload(
        &mut self,
        origins: &[Origin],
        load: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        for (origin, number) in self.all.numbers() {
            *number &= !UNSEEN;
            if origins.contains(&origin) {
                *number |= UNSEEN;
            }
        }
        load(self)?;
        let gone: Vec<_> = self.all.iter().filter(|(_, number)| number & UNSEEN != 0).collect();
        gone.into_iter().for_each(|(key, _)| self.take(key));
        Ok(())
    }

    fn best(&self, prefix: Prefix) -> Option<u32> {
        let all = self.all.between(prefix, (Origin::Local, 0), (Origin::Kernel, u32::MAX));
        let is_alive =
            |number: &u32| !matches!(self.target_of(*number), Target::Via(ways) if ways.is_empty());
        all.map(|(_, number)| number & !MARKS).find(is_alive)
    }

    fn publish(&mut self) {
        let next = &mut self.next;
        next.version += 1;
        self.published.publish(Snapshot {
            shortcuts: next
                .targets
                .iter()
                .map(|target| next.shortcut(target).unwrap_or_default())
                .collect(),
            targets: next.targets.clone(),
            neighbours: next.neighbours.clone(),
            interfaces: next.interfaces.clone(),
            other_addresses: next.other_addresses.clone(),
            version: next.version,
        });
        self.is_published = true;
    }

    /// Reads what a commit needs for these prefixes, so that the waits for memory overlap.
    fn fetch<'a>(&self, prefixes: impl Iterator<Item = &'a Prefix>) {
        for &prefix in prefixes {
            let trie = &self.tries[usize::from(prefix.network().is_ipv6())].trie;
            cache::prefetch(trie.start((aligned(prefix.network()) >> 96) as u32));
            std::hint::black_box(self.all.best(prefix).is_some());
        }
    }

    /// Shows the changes to the readers. It fails if a million groups do not hold the long prefixes.
    pub fn commit(&mut self) -> Result<()> {
        // First, so that a reader which finds a new number also finds its target.
        if !self.is_published {
            self.publish();
        }
        let mut outcome = Ok(());
        let changed = std::mem::take(&mut self.changed);
        for (index, &prefix) in changed.iter().enumerate() {
            if index % LOOKAHEAD == 0 {
                self.fetch(changed[index..].iter().take(LOOKAHEAD));
            }
            let network = prefix.network();
            let len = prefix.bits();
            let parent = |len: u8| Some((len, self.best(Prefix::new(network, len)?)?));
            let best = self.best(prefix).ok_or_else(|| (0..len).rev().find_map(parent));
            let trie = &mut self.tries[usize::from(network.is_ipv6())];
            outcome = outcome.and(match best {
                Ok(number) => trie.insert(aligned(network), len, number),
                Err(parent) => trie.remove(aligned(network), len, parent),
            });
        }
        outcome.map_err(|_| {
            Error::new("the routes", "their long prefixes take more than 1 GiB, or than is free")
                .fix("aggregate them")
        })
    }

    /// Commits if enough has gathered, so that a large load needs little memory.
    pub(super) fn commit_now_and_then(&mut self) -> Result<()> {
        if self.changed.len() >= 4096.max(self.uses.len()) { self.commit() } else { Ok(()) }
    }
}
