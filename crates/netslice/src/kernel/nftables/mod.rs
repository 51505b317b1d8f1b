//! The host's nftables rule set, in a form that a stage can evaluate.
//!
//! The kernel keeps a rule as a program for a small register machine. Here it is a list of
//! [`Statement`]s about a packet's [`Field`]s, whether `nft` or `iptables-nft` wrote it. Whatever has
//! no such form becomes [`Statement::Unknown`], so that no rule is skipped.
//!
//! ```no_run
//! let mut mirror = netslice::kernel::nftables::Mirror::open()?;
//! mirror.update()?;
//! for table in mirror.ruleset().tables() {
//!     println!("{table} has {} chains", table.chains.len());
//! }
//! # Ok::<(), netslice::Error>(())
//! ```

mod expressions;
mod mirror;
mod objects;
mod set;
mod statement;
mod xtables;

pub use super::policy::{Family, Hook, Side, Verdict};
pub use mirror::Mirror;
#[doc(hidden)]
pub use objects::decode_messages;
pub use set::Set;
pub use statement::{
    DeviceKey, Field, Limit, Operand, Ranges, Rejection, RouteQuery, RouteResult, Statement,
    Translation, ct_state,
};

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

/// The most rules in all tables together.
pub const MAX_RULES: usize = 250_000;
/// The most elements in all the sets that forwarded packets are looked up in. A range counts twice.
pub const MAX_ELEMENTS: usize = 4_000_000;

/// The `ip`, `ip6` and `inet` tables of a network namespace, between two transactions.
#[derive(Debug, Default)]
pub struct Ruleset {
    /// By the family's number and the table's name.
    tables: BTreeMap<(u8, String), Table>,
}

impl Ruleset {
    /// The tables, but for those that netslice makes.
    pub fn tables(&self) -> impl Iterator<Item = &Table> {
        self.tables.values()
    }
}

/// A table with its chains and sets.
#[derive(Debug)]
#[non_exhaustive]
pub struct Table {
    /// The packets that the table sees.
    pub family: Family,
    /// The table's name.
    pub name: String,
    /// A table that was created later has a higher handle.
    pub handle: u64,
    /// The chains, by name. Those of a dormant table have no hooks.
    pub chains: BTreeMap<String, Chain>,
    /// The sets and maps that the [transit chains](Self::transit_chains) refer to, by name.
    pub sets: BTreeMap<String, Set>,
}

/// A list of rules.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Chain {
    /// A chain that was created later has a higher handle.
    pub handle: u64,
    /// The hook of a base chain.
    pub hook: Option<Hook>,
    /// Among the base chains of one hook, the lowest comes first.
    pub priority: i32,
    /// Whether this is a base chain of the type `nat`, which sees only a connection's first packet.
    pub is_nat: bool,
    /// Whether the chain's policy is to drop.
    pub drops: bool,
    /// The rules, in order.
    pub rules: Vec<Rule>,
}

/// One rule.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Rule {
    /// The handle that `nft -a list ruleset` shows.
    pub handle: u64,
    /// The rule's comment.
    pub comment: Option<String>,
    /// Whether the rule makes the kernel track connections, and so reassemble fragments.
    pub needs_tracking: bool,
    /// The name of the set that the rule adds to or deletes from.
    pub updated_set: Option<String>,
    /// A statement is reached only if all earlier tests hold.
    pub statements: Vec<Statement>,
}

impl Rule {
    /// For a rule that masquerades, one that accepts in its place what leaves by the device with this
    /// index. It is for a program that translates those packets itself.
    pub fn masquerade_as_accept(&self, device: u32) -> Option<Rule> {
        let position = self.statements.iter().position(|statement| {
            matches!(statement, Statement::Translate(it) if it.name.eq_ignore_ascii_case("masquerade"))
        })?;
        let output = Operand::in_host_order(Field::Device(Side::Output, DeviceKey::Index), 4);
        let mut statements = vec![output.test(vec![device.into()..=device.into()], false)];
        statements.extend_from_slice(&self.statements[..position]);
        statements.push(Statement::Verdict(Verdict::Accept));
        Some(Rule { handle: self.handle, statements, ..Rule::default() })
    }
}

impl Chain {
    /// Whether this is a base chain that forwarded packets pass.
    pub fn sees_transit(&self) -> bool {
        matches!(self.hook, Some(Hook::Prerouting | Hook::Forward | Hook::Postrouting))
    }
}

impl Table {
    /// Whether the table sees IPv6, or else IPv4.
    pub fn sees(&self, ipv6: bool) -> bool {
        self.family != if ipv6 { Family::Ip } else { Family::Ip6 }
    }

    /// The chains that a forwarded packet can reach, with their names.
    pub fn transit_chains(&self) -> impl Iterator<Item = (&str, &Chain)> {
        let bases = self.chains.iter().filter(|(_, chain)| chain.sees_transit());
        let mut pending: Vec<&str> = bases.map(|(name, _)| name.as_str()).collect();
        let mut reached = BTreeSet::new();
        while let Some(name) = pending.pop() {
            let Some(chain) = self.chains.get(name).filter(|_| reached.insert(name)) else {
                continue;
            };
            for statement in chain.rules.iter().flat_map(|rule| &rule.statements) {
                match statement {
                    Statement::Verdict(verdict) => pending.extend(verdict.chain()),
                    Statement::VerdictMap { set, .. } => {
                        let verdicts = self.sets.get(set).into_iter().flat_map(Set::verdicts);
                        pending.extend(verdicts.filter_map(Verdict::chain));
                    }
                    _ => {}
                }
            }
        }
        reached.into_iter().map(|name| (name, &self.chains[name]))
    }

    /// Names what only the kernel can do in `statement`, if there is any such thing.
    pub fn kernel_only<'a>(&self, statement: &'a Statement) -> Option<&'a str> {
        match statement {
            Statement::Unknown(name) => Some(name),
            Statement::Helper => Some("helper"),
            Statement::Translate(translation) => Some(&translation.name),
            _ => {
                let set = self.sets.get(statement.set()?);
                set.is_none_or(|set| set.is_opaque).then_some("dynamic set")
            }
        }
    }
}

/// Writes the family and the name, as in `inet filter`.
impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", format!("{:?}", self.family).to_lowercase(), self.name)
    }
}
