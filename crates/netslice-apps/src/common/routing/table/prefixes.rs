//! The router's longest-prefix match, for values of the caller's own.

use super::trie::{MAX_VALUE, Trie, TrieWriter, aligned};
use hashbrown::HashMap;
use netslice::wire::Prefix;
use netslice::{Error, Result};
use std::net::IpAddr;
use std::sync::Arc;

/// Maps IPv4 and IPv6 prefixes to numbers. Changing it never holds up its [`PrefixReader`]s.
///
/// ```
/// let mut table = netslice_apps::router::PrefixTable::new();
/// table.insert("198.18.0.0/15".parse()?, 1)?;
/// table.insert("198.18.7.0/25".parse()?, 2)?;
/// let reader = table.reader();
/// let host = "198.18.7.1".parse()?;
/// assert_eq!(reader.lookup(host), 2);
/// table.remove("198.18.7.0/25".parse()?)?;
/// assert_eq!(reader.lookup(host), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct PrefixTable {
    values: HashMap<Prefix, u32>,
    tries: [TrieWriter; 2],
}

/// The reading side of a [`PrefixTable`], for any number of threads.
#[derive(Clone)]
pub struct PrefixReader([Arc<Trie>; 2]);

impl PrefixReader {
    /// The value of the longest prefix that covers `address`, or zero.
    #[inline]
    pub fn lookup(&self, address: IpAddr) -> u32 {
        self.0[usize::from(address.is_ipv6())].lookup(aligned(address))
    }
}

impl Default for PrefixTable {
    fn default() -> Self {
        Self::try_new().unwrap_or_else(|error| panic!("{error}"))
    }
}

impl PrefixTable {
    /// An empty table, which takes 64 MiB.
    ///
    /// # Panics
    /// If there is not that much memory.
    pub fn new() -> Self {
        Self::default()
    }

    /// Like [`new`](Self::new), with an error in place of the panic.
    pub fn try_new() -> Result<Self> {
        Ok(PrefixTable { values: HashMap::new(), tries: TrieWriter::for_both_families()? })
    }

    /// A reader that sees all later changes.
    pub fn reader(&self) -> PrefixReader {
        PrefixReader(self.tries.each_ref().map(|writer| Arc::clone(&writer.trie)))
    }

    /// Adds a prefix, or changes its value, which is from 1 to 8,388,607.
    pub fn insert(&mut self, prefix: Prefix, value: u32) -> Result<()> {
        if !(1..=MAX_VALUE).contains(&value) {
            return Err(
                Error::new(value, "that is out of range").fix(format!("use 1 to {MAX_VALUE}"))
            );
        }
        let inserted = self.trie(prefix).insert(aligned(prefix.network()), prefix.bits(), value);
        inserted.map_err(|_| full(prefix))?;
        self.values.insert(prefix, value);
        Ok(())
    }

    /// Removes a prefix, and returns whether it was there.
    pub fn remove(&mut self, prefix: Prefix) -> Result<bool> {
        if self.values.remove(&prefix).is_none() {
            return Ok(false);
        }
        let at = |bits| Some((bits, *self.values.get(&Prefix::new(prefix.network(), bits)?)?));
        let parent = (0..prefix.bits()).rev().find_map(at);
        let removed = self.trie(prefix).remove(aligned(prefix.network()), prefix.bits(), parent);
        removed.map_err(|_| full(prefix))?;
        Ok(true)
    }

    fn trie(&mut self, prefix: Prefix) -> &mut TrieWriter {
        &mut self.tries[usize::from(prefix.network().is_ipv6())]
    }
}

fn full(prefix: Prefix) -> Error {
    Error::new(prefix, "the table is full")
}
