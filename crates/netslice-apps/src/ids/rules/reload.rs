//! Whether new rules may replace those in use: no error may cost a `drop` rule.
//!
//! A new rule that is only unsupported is skipped, as at the start, or a feed would stop updating.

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
    /// Whether it has a syntax error, and is not just unsupported.
    is_damaged: bool,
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

/// Whether a line that was refused for `keyword` has the form of a rule.
fn is_well_formed(line: &str, keyword: &str) -> bool {
    let Some((header, options)) = line.split_once('(') else { return false };
    // Snort 3 may leave out the addresses and ports.
    let has_header = matches!(text::split_outside(header, char::is_whitespace).len(), 2 | 7);
    let options = text::options(options);
    let mut refused = options.iter().filter(|(name, _)| name == keyword);
    keyword != "syntax" && has_header && refused.all(|(name, value)| is_one_option(name, value))
}

/// A lost `;`, `:` or quote leaves a space in the name, or a quote in the wrong place.
fn is_one_option(name: &str, value: &str) -> bool {
    if !name.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter)) {
        return false;
    }
    let value = text::negation(value).1.replace("\\\\", "").replace("\\\"", "");
    match value.split('"').collect::<Vec<_>>()[..] {
        [_] => !matches!(name, "content" | "msg" | "pcre"),
        // Snort 3 has modifiers after a comma.
        ["", _, after] => after.is_empty() || after.trim_start().starts_with(','),
        // An expression may have bare quotes inside.
        ["", .., ""] => name == "pcre",
        _ => false,
    }
}

impl Remains {
    /// For a line that was refused for `keyword`.
    pub fn of_line(line: &str, keyword: &str) -> Self {
        let line = line.to_lowercase();
        let mut purpose = match line.split_whitespace().next() {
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
        if sids.len() > 1 && line.split(')').any(|part| part.trim_start().starts_with("drop ")) {
            purpose = Purpose::Drop;
        }
        let is_damaged = sids.len() != 1 || !is_well_formed(&line, keyword);
        Remains { purpose, is_damaged, sids, fingerprint }
    }

    pub fn of_rule(rule: &Rule) -> Self {
        let purpose = if rule.action == Action::Drop { Purpose::Drop } else { Purpose::Harmless };
        let sids = vec![rule.about.sid];
        Remains { purpose, is_damaged: false, fingerprint: fingerprint(&sids), sids }
    }

    /// For a line of a plain list, or a rule that another replaces on purpose.
    pub fn none() -> Self {
        Remains { purpose: Purpose::Harmless, is_damaged: false, sids: Vec::new(), fingerprint: 0 }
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
                Purpose::Drop => is_new && remains.is_damaged,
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
