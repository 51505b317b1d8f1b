//! The numbers under which rules are counted, and the list that `ctl rules` shows.

use super::counters::Counters;
use hashbrown::HashMap;
use netslice::kernel::nftables::{Ruleset, Table};
use netslice::kernel::policy::IpsecPolicy;
use serde::Serialize;
use std::fmt;
use std::time::{Duration, Instant};

/// The last report of an offloaded flow comes well within this time.
const RETIREMENT: Duration = Duration::from_secs(3);

/// What identifies a rule from one rule set to the next.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Identity {
    /// The handle of a table, and that of one of its rules or base chains.
    Handles(u64, u64),
    Ipsec(String),
}

#[derive(Clone, Copy)]
struct Assignment {
    number: u32,
    /// What earlier rules had counted under the number.
    counted_before: [u64; 2],
}

/// A line of `ctl rules`.
#[derive(Clone, Serialize)]
pub struct RuleLine {
    /// The family and the name, or `xfrm`.
    pub table: String,
    pub chain: String,
    /// `None` for a chain's policy.
    handle: Option<u64>,
    comment: Option<String>,
    /// What only the kernel can do for the packets that reach it.
    pub left_to_kernel: Option<String>,
    packets: u64,
    bytes: u64,
    #[serde(skip)]
    assignment: Assignment,
}

impl RuleLine {
    /// Names the rule as `nft -a list ruleset` does.
    pub fn name(&self) -> String {
        let place = format!("{} {}", self.table, self.chain).escape_debug().to_string();
        match self.handle {
            Some(handle) => format!("{place} handle {handle}"),
            None => place,
        }
    }
}

impl fmt::Display for RuleLine {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} packets {} bytes {}", self.name(), self.packets, self.bytes)?;
        if let Some(comment) = &self.comment {
            write!(out, " {comment:?}")?;
        }
        match &self.left_to_kernel {
            Some(cause) => write!(out, " left to the kernel: {}", cause.escape_debug()),
            None => Ok(()),
        }
    }
}

/// The rules that forwarded packets can reach.
#[derive(Default)]
pub struct RuleList {
    lines: Vec<RuleLine>,
    counters: Counters,
}

impl RuleList {
    /// The rules without their counts.
    pub fn iter(&self) -> impl Iterator<Item = &RuleLine> {
        self.lines.iter()
    }

    pub fn with_number(&self, number: u32) -> Option<&RuleLine> {
        self.lines.iter().find(|line| line.assignment.number == number)
    }

    /// One of the rules, with what it has counted by now.
    pub fn counted(&self, line: &RuleLine) -> RuleLine {
        let Assignment { number, counted_before } = line.assignment;
        let [packets, bytes] = self.counters.total(number);
        RuleLine {
            packets: packets - counted_before[0],
            bytes: bytes - counted_before[1],
            ..line.clone()
        }
    }
}

/// Gives each rule a number for as long as the rule exists.
pub struct RuleNumbers {
    counters: Counters,
    assigned: HashMap<Identity, Assignment>,
    /// The numbers of removed rules, and since when. A batch or an offloaded flow may still count under them.
    retired: Vec<(u32, Instant)>,
    free: Vec<u32>,
    next: u32,
}

impl RuleNumbers {
    pub fn new(counters: Counters) -> Self {
        RuleNumbers {
            counters,
            assigned: HashMap::new(),
            retired: Vec::new(),
            free: Vec::new(),
            next: 0,
        }
    }

    /// Numbers the rules of a new rule set.
    pub fn assign(&mut self, ruleset: &Ruleset, ipsec: &[IpsecPolicy]) -> RuleList {
        let mut old = std::mem::take(&mut self.assigned);
        let mut line = |identity: Identity, table: &str, chain: &str| {
            let known = self.assigned.get(&identity).copied().or_else(|| old.remove(&identity));
            let assignment = known.unwrap_or_else(|| self.take_number());
            self.assigned.insert(identity, assignment);
            RuleLine {
                table: table.into(),
                chain: chain.into(),
                handle: None,
                comment: None,
                left_to_kernel: None,
                packets: 0,
                bytes: 0,
                assignment,
            }
        };
        let mut lines = Vec::new();
        for policy in ipsec {
            let plain = line(Identity::Ipsec(policy.to_string()), "xfrm", &policy.to_string());
            lines.push(RuleLine { left_to_kernel: Some("IPsec".into()), ..plain });
        }
        for table in ruleset.tables() {
            let table_name = table.to_string();
            for (name, chain) in table.transit_chains() {
                let mut line =
                    |handle| line(Identity::Handles(table.handle, handle), &table_name, name);
                for rule in &chain.rules {
                    let cause = rule.statements.iter().find_map(|it| table.kernel_only(it));
                    lines.push(RuleLine {
                        handle: Some(rule.handle),
                        comment: rule.comment.clone(),
                        left_to_kernel: cause.map(String::from),
                        ..line(rule.handle)
                    });
                }
                if chain.drops && chain.sees_transit() {
                    lines.push(RuleLine {
                        comment: Some("policy drop".into()),
                        ..line(chain.handle)
                    });
                }
            }
        }
        let rested = self.retired.extract_if(.., |(_, since)| since.elapsed() > RETIREMENT);
        self.free.extend(rested.map(|(number, _)| number));
        self.retired.extend(old.values().map(|assignment| (assignment.number, Instant::now())));
        RuleList { lines, counters: self.counters.clone() }
    }

    fn take_number(&mut self) -> Assignment {
        let number = self.free.pop().unwrap_or(self.next);
        self.next = self.next.max(number + 1);
        Assignment { number, counted_before: self.counters.total(number) }
    }

    /// The number of a rule, or of a base chain's policy.
    pub fn of(&self, table: &Table, handle: u64) -> u32 {
        self.number(&Identity::Handles(table.handle, handle))
    }

    pub fn of_ipsec(&self, policy: &IpsecPolicy) -> u32 {
        self.number(&Identity::Ipsec(policy.to_string()))
    }

    fn number(&self, identity: &Identity) -> u32 {
        self.assigned.get(identity).map_or(u32::MAX, |assignment| assignment.number)
    }
}
