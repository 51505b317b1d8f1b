//! The counters that the data path writes. They are plain fields, because one thread owns each set.

use super::account::Account;
use std::collections::BTreeMap;

/// Counts by name, such as drops by reason.
///
/// The names are a few string constants, so a search compares addresses and not text.
pub struct NamedCounts(Vec<(&'static str, u64)>);

impl Default for NamedCounts {
    fn default() -> Self {
        NamedCounts(Vec::with_capacity(128))
    }
}

impl NamedCounts {
    #[inline]
    pub fn add(&mut self, name: &'static str, count: u64) {
        match self.0.iter_mut().find(|(known, _)| std::ptr::eq(*known, name)) {
            Some((_, total)) => *total += count,
            None => self.0.push((name, count)),
        }
    }

    pub fn total_except(&self, excluded: &str) -> u64 {
        self.0.iter().filter(|(name, _)| *name != excluded).map(|(_, count)| count).sum()
    }

    /// The counts that are not zero. Equal names at different addresses are merged here.
    fn totals(&self) -> BTreeMap<String, u64> {
        let mut totals = BTreeMap::new();
        for (name, count) in self.0.iter().filter(|(_, count)| *count > 0) {
            *totals.entry((*name).to_owned()).or_default() += count;
        }
        totals
    }
}

/// What one replica of a stage has done with frames, or the runtime itself on one thread.
#[derive(Default)]
#[repr(align(128))]
pub struct Counters {
    pub created: u64,
    pub consumed: u64,
    pub copied: u64,
    pub dropped: NamedCounts,
    /// What was counted with `Context::count`.
    pub custom: NamedCounts,
}

impl Counters {
    /// These counts as a part of the packet account. The ports supply the other terms.
    pub fn account(&self) -> Account {
        Account {
            created: self.created,
            consumed: self.consumed,
            dropped: self.dropped.totals(),
            copied: self.copied,
            counters: self.custom.totals(),
            ..Account::default()
        }
    }
}
