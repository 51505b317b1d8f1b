//! Whether new rules may replace those in use: no error may cost a `drop` rule.

use super::{Action, Rule, Rules, Skipped, text};
use netslice::{Error, Result};
use serde::Serialize;
use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

/// What a skipped rule was meant to do.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// It only alerts or passes, or another rule stands in for it.
    Harmless,
    Drop,
    /// The line is too damaged to tell.
    Unknown,
}

/// What could be made out of a skipped rule.
pub struct Remains {
    pub purpose: Purpose,
    /// A lost line break joins several rules.
    sids: Vec<u32>,
    /// Tells it from other skipped rules, wherever in the files it moves.
    fingerprint: u64,
}

fn fingerprint(of: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    of.hash(&mut hasher);
    hasher.finish()
}

impl Remains {
    pub fn of_line(line: &str) -> Self {
        let line = line.to_lowercase();
        let purpose = match line.split_whitespace().next() {
            Some("alert" | "pass" | "log") => Purpose::Harmless,
            Some("drop" | "sdrop" | "block") => Purpose::Drop,
            Some(action) if action.starts_with("reject") => Purpose::Drop,
            _ => Purpose::Unknown,
        };
        let sid = |after: &str| {
            let value = after.trim_start().strip_prefix(':')?;
            text::integer(value.split([';', ')']).next()?).ok()
        };
        let sids: Vec<u32> = line.split("sid").skip(1).filter_map(sid).collect();
        let fingerprint = if sids.is_empty() { fingerprint(&line) } else { fingerprint(&sids) };
        Remains { purpose, sids, fingerprint }
    }

    pub fn of_rule(rule: &Rule) -> Self {
        let purpose = if rule.action == Action::Drop { Purpose::Drop } else { Purpose::Harmless };
        let sids = vec![rule.about.sid];
        Remains { purpose, fingerprint: fingerprint(&sids), sids }
    }

    /// For a line of a plain list, or a rule that another replaces on purpose.
    pub fn none() -> Self {
        Remains { purpose: Purpose::Harmless, sids: Vec::new(), fingerprint: 0 }
    }
}

/// How many rules there are.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Counts {
    pub loaded: usize,
    pub skipped: usize,
    pub drop_loaded: usize,
    pub drop_skipped: usize,
}

/// What is kept of a set of rules, to judge the next.
pub struct InUse {
    pub counts: Counts,
    /// The `sid` of each rule that [decides a drop](Rules::deciding_drops).
    deciding: HashSet<u32>,
    skipped: HashSet<u64>,
}

impl Rules {
    /// The IDs of the `drop` rules, and of those that change a flowbit which one of these tests.
    pub(in crate::ids) fn deciding_drops(&self) -> HashSet<u64> {
        let mut ids = HashSet::new();
        let mut tested = HashSet::new();
        loop {
            let known = ids.len();
            for rule in self.all() {
                let changes_tested = rule.bit_changes.iter().any(|(_, bit)| tested.contains(bit));
                if (rule.action == Action::Drop || changes_tested) && ids.insert(rule.about.id()) {
                    tested.extend(rule.bit_tests.iter().flat_map(|(_, bits)| bits).copied());
                }
            }
            if ids.len() == known {
                return ids;
            }
        }
    }
}

impl InUse {
    pub fn of(rules: &Rules) -> Self {
        let remains = || rules.skipped_with_remains().map(|(_, remains)| remains);
        let counts = Counts {
            loaded: rules.loaded(),
            skipped: rules.skipped().len(),
            drop_loaded: rules.all().filter(|rule| rule.action == Action::Drop).count(),
            drop_skipped: remains().filter(|it| it.purpose == Purpose::Drop).count(),
        };
        InUse {
            counts,
            deciding: rules.deciding_drops().into_iter().map(|id| id as u32).collect(),
            skipped: remains().map(|it| it.fingerprint).collect(),
        }
    }

    /// Fails if an error in `rules`, of which `next` is made, would lose a `drop` rule.
    pub fn check_successor(&self, next: &InUse, rules: &Rules) -> Result<()> {
        let gone: HashSet<_> = self.deciding.difference(&next.deciding).collect();
        let has_drops = !self.deciding.is_empty() || !next.deciding.is_empty();
        for (Skipped { place, keyword, cause, .. }, remains) in rules.skipped_with_remains() {
            let is_new = !self.skipped.contains(&remains.fingerprint);
            let loses_one = match remains.purpose {
                _ if remains.sids.iter().any(|sid| gone.contains(sid)) => true,
                Purpose::Drop => is_new,
                Purpose::Unknown => is_new && has_drops,
                // A file that is cut short ends in such a line.
                Purpose::Harmless => is_new && keyword == "syntax" && !gone.is_empty(),
            };
            if loses_one {
                let cause = format!("{keyword}: {cause}, so a drop rule could be lost");
                return Err(Error::new(place, cause).fix("mend that line, or comment it out"));
            }
        }
        Ok(())
    }
}
