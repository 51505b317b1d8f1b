//! Decides whether new rules may replace those in use. No error in a file may cost a `drop` rule.
//!
//! A new rule that is merely unsupported is skipped, as at the start. Otherwise a rule feed would
//! stop updating.

use super::{Action, Rule, Rules, Skipped, text};
use netslice::{Error, Result};
use serde::Serialize;
use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

/// What a skipped rule was meant to do.
#[derive(Clone, Copy, PartialEq)]
pub enum Intent {
    /// The rule only alerts or passes, or another rule replaces it.
    Harmless,
    Drop,
    /// The line is too damaged to tell.
    Unknown,
}

/// What could still be read from a skipped rule.
pub struct SkippedInfo {
    pub intent: Intent,
    /// Whether the rule has a syntax error, and is not merely unsupported.
    is_damaged: bool,
    /// Each `sid` in the line. There are several if a lost line break has joined rules.
    pub sids: Vec<u32>,
    /// Identifies the skipped rule across reloads, even if it moves in the files.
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

/// Whether an option is well formed. A lost `;`, `:` or quote leaves a space in the name, or a
/// misplaced quote.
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

impl SkippedInfo {
    /// Examines a line that was refused for `keyword`.
    pub fn of_line(line: &str, keyword: &str) -> Self {
        let line = line.to_lowercase();
        let mut intent = match line.split_whitespace().next() {
            Some("alert" | "pass" | "log") => Intent::Harmless,
            Some("drop" | "sdrop" | "block") => Intent::Drop,
            Some(action) if action.starts_with("reject") => Intent::Drop,
            _ => Intent::Unknown,
        };
        let sid = |after: &str| {
            let value = after.trim_start().strip_prefix(':')?;
            text::integer(value.split([';', ')']).next()?).ok()
        };
        let sids: Vec<u32> = line.split("sid").skip(1).filter_map(sid).collect();
        let fingerprint = if sids.is_empty() { fingerprint(&line) } else { fingerprint(&sids) };
        if sids.len() > 1 && line.split(')').any(|part| part.trim_start().starts_with("drop ")) {
            intent = Intent::Drop;
        }
        let is_damaged = sids.len() != 1 || !is_well_formed(&line, keyword);
        SkippedInfo { intent, is_damaged, sids, fingerprint }
    }

    pub fn of_rule(rule: &Rule) -> Self {
        let intent = if rule.action == Action::Drop { Intent::Drop } else { Intent::Harmless };
        let sids = vec![rule.info.sid];
        SkippedInfo { intent, is_damaged: false, fingerprint: fingerprint(&sids), sids }
    }

    /// Describes a line of a plain list, or a rule that another replaces on purpose.
    pub fn none() -> Self {
        SkippedInfo {
            intent: Intent::Harmless,
            is_damaged: false,
            sids: Vec::new(),
            fingerprint: 0,
        }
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

/// What is kept of a rule set, to check the next reload against.
pub struct RuleSummary {
    pub counts: Counts,
    /// The `sid` of each rule that [decides a drop](Rules::deciding_drops).
    deciding: HashSet<u32>,
    /// The fingerprints of the skipped rules.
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
                let changes_tested = rule.changed().any(|name| tested.contains(&name));
                if (rule.action == Action::Drop || changes_tested) && ids.insert(rule.info.id()) {
                    tested.extend(rule.tested());
                }
            }
            if ids.len() == known {
                return ids;
            }
        }
    }
}

impl RuleSummary {
    pub fn of(rules: &Rules) -> Self {
        let skipped_info = || rules.skipped_with_info().map(|(_, skipped_info)| skipped_info);
        let counts = Counts {
            loaded: rules.loaded(),
            skipped: rules.skipped().len(),
            drop_loaded: rules.all().filter(|rule| rule.action == Action::Drop).count(),
            drop_skipped: skipped_info().filter(|it| it.intent == Intent::Drop).count(),
        };
        RuleSummary {
            counts,
            deciding: rules.deciding_drops().into_iter().map(|id| id as u32).collect(),
            skipped: skipped_info().map(|it| it.fingerprint).collect(),
        }
    }

    /// Fails if an error in `rules`, which `next` summarises, would lose a `drop` rule.
    pub fn check_successor(&self, next: &RuleSummary, rules: &Rules) -> Result<()> {
        let gone: HashSet<_> = self.deciding.difference(&next.deciding).collect();
        let has_drops = !self.deciding.is_empty() || !next.deciding.is_empty();
        for (Skipped { place, keyword, cause, .. }, skipped_info) in rules.skipped_with_info() {
            let is_new = !self.skipped.contains(&skipped_info.fingerprint);
            let was_deciding = skipped_info.sids.iter().any(|sid| gone.contains(sid));
            let may_hide_drop = match skipped_info.intent {
                Intent::Drop => is_new && skipped_info.is_damaged,
                Intent::Unknown => is_new && has_drops,
                // A file that is cut short ends in such a line.
                Intent::Harmless => is_new && keyword == "syntax" && !gone.is_empty(),
            };
            if was_deciding || may_hide_drop {
                let cause = format!("{keyword}: {cause}, so a drop rule could be lost");
                return Err(Error::new(place, cause).fix("mend that line, or comment it out"));
            }
        }
        Ok(())
    }
}
