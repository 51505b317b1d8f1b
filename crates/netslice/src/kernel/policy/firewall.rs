//! Firewall tables, in one form for nftables and legacy iptables, and whether they touch transit.

use super::Transit;
use crate::sys::netlink::Link;
use std::collections::{BTreeMap, HashMap};

/// The kernel allows 16 nested jumps in nftables, and legacy iptables no loop.
const MAX_DEPTH: usize = 64;

/// The packets that a table sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Family {
    /// IPv4.
    Ip,
    /// IPv6.
    Ip6,
    /// Both.
    Inet,
    /// All frames of some devices.
    Netdev,
}

/// Where a base chain is called.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hook {
    /// On arrival on these devices. A name that ends with `*` is a prefix.
    Ingress(Vec<String>),
    /// Before routing.
    Prerouting,
    /// For the host itself.
    Input,
    /// For what is routed on.
    Forward,
    /// From the host itself.
    Output,
    /// After routing.
    Postrouting,
    /// On departure by these devices.
    Egress(Vec<String>),
}

impl Hook {
    pub(super) fn sees_transit(&self) -> bool {
        !matches!(self, Hook::Input | Hook::Output)
    }

    /// From one of `NF_INET_*` that has no devices.
    pub(super) fn from_number(number: u32) -> Option<Hook> {
        let all = [Hook::Prerouting, Hook::Input, Hook::Forward, Hook::Output, Hook::Postrouting];
        all.get(number as usize).cloned()
    }
}

/// A table and its chains.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Table {
    /// Whether it is one of legacy iptables.
    pub is_legacy: bool,
    /// Its family.
    pub family: Family,
    /// Its name.
    pub name: String,
    /// By their names.
    pub chains: BTreeMap<String, Chain>,
}

/// A list of rules.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Chain {
    /// `None` if only jumps lead here.
    pub hook: Option<Hook>,
    /// Among the base chains of one hook, the lowest comes first. Legacy iptables gives none.
    pub priority: i32,
    /// Whether its policy is to drop what no rule has accepted.
    pub drops: bool,
    /// In their order.
    pub rules: Vec<Rule>,
}

/// One rule.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rule {
    /// Its handle in nftables, or its line number in legacy iptables.
    pub number: u64,
    /// A step is taken only if all matches before it have held.
    pub steps: Vec<Step>,
}

/// One of a forwarded packet's two devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The one that it has arrived on.
    Input,
    /// The one that it leaves by.
    Output,
}

/// How a rule names a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DevicePattern {
    /// By the start of its name. A whole name ends with a zero byte.
    Name(Vec<u8>),
    /// By its index.
    Index(u32),
}

impl DevicePattern {
    fn matches(&self, device: &Link) -> bool {
        match self {
            DevicePattern::Name(start) => {
                let padded = device.name.bytes().chain(std::iter::repeat(0));
                start.iter().copied().eq(padded.take(start.len()))
            }
            DevicePattern::Index(index) => device.index == *index,
        }
    }
}

/// A part of a rule.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// Matches one of a packet's devices.
    Device {
        /// Which of the two.
        side: Side,
        /// It has to be one of these.
        among: Vec<DevicePattern>,
        /// Whether it has to be none of them instead.
        negated: bool,
    },
    /// Matches packets to one of the host's own addresses.
    ToHost,
    /// Any other test of a packet, or a load for one.
    Match(Expression),
    /// Counts, logs or marks, and leaves the packet and its way as they are.
    Record(Expression),
    /// Rejects, changes, copies or diverts the packet, or is not known.
    Act(Expression),
    /// Ends the rule.
    Verdict(Verdict),
}

/// An expression of nftables, or a match or target of iptables, as the kernel gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Expression {
    /// Such as `payload` or `MASQUERADE`.
    pub name: String,
    /// Its netlink attributes, or in legacy iptables its C structure.
    pub data: Vec<u8>,
}

/// What becomes of a packet that a rule has matched.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It has passed this base chain.
    Accept,
    /// It is dropped.
    Drop,
    /// It goes on after the last jump.
    Return,
    /// It goes through that chain, and comes back.
    Jump(String),
    /// It goes on in that chain.
    Goto(String),
}

impl Table {
    pub(super) fn first_that_applies(
        &self,
        devices: &[&Link],
        transit: &Transit,
    ) -> Option<String> {
        let mut ports: Vec<Option<&Link>> = devices.iter().copied().map(Some).collect();
        if transit.has_other_ports {
            ports.push(None);
        }
        for (name, chain) in &self.chains {
            let Some(hook) = &chain.hook else { continue };
            for &input in &ports {
                for &output in &ports {
                    let mut walk = Walk { table: self, hook, input, output, known: HashMap::new() };
                    if let Err(rule) = walk.base_chain(name, chain) {
                        let [from, to] =
                            [input, output].map(|it| it.map_or("a port", |it| &it.name));
                        return Some(format!("{rule}, from {from} to {to},"));
                    }
                }
            }
        }
        None
    }

    /// In the words of the tool that lists it.
    fn describe(&self, chain: &str) -> String {
        let family = format!("{:?}", self.family).to_lowercase();
        if self.is_legacy {
            format!("`{family}tables-legacy -t {} -L {chain}`", self.name)
        } else {
            format!("the nftables chain `{family} {} {chain}`", self.name)
        }
    }
}

/// What becomes of the packets that enter a chain in which nothing can stop them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    AllAccepted,
    SomeReturn,
}

/// Follows all packets from one port to another through a table. `None` is a port without a device.
///
/// An error names the rule that could stop or change one of them.
struct Walk<'a> {
    table: &'a Table,
    hook: &'a Hook,
    input: Option<&'a Link>,
    output: Option<&'a Link>,
    /// Many rules may jump to one chain, which is followed once.
    known: HashMap<&'a str, Outcome>,
}

impl<'a> Walk<'a> {
    fn base_chain(&mut self, name: &'a str, chain: &Chain) -> Result<(), String> {
        let is_among = |device: Option<&Link>, names: &[String]| {
            let Some(device) = device else { return false };
            names.iter().any(|name| match name.strip_suffix('*') {
                Some(start) => device.name.starts_with(start),
                None => device.name == *name,
            })
        };
        let is_called = match self.hook {
            Hook::Input | Hook::Output => false,
            Hook::Ingress(names) => is_among(self.input, names),
            Hook::Egress(names) => is_among(self.output, names),
            _ => self.input.is_some() || self.output.is_some(),
        };
        if is_called && self.chain(name, 0)? == Outcome::SomeReturn && chain.drops {
            return Err(format!("`policy drop` of {}", self.table.describe(name)));
        }
        Ok(())
    }

    fn chain(&mut self, name: &'a str, depth: usize) -> Result<Outcome, String> {
        if let Some(&outcome) = self.known.get(name) {
            return Ok(outcome);
        }
        let outcome = match self.table.chains.get(name) {
            Some(chain) if depth < MAX_DEPTH => self.rules(name, &chain.rules, depth)?,
            _ => return Err(self.table.describe(name)),
        };
        self.known.insert(name, outcome);
        Ok(outcome)
    }

    fn rules(&mut self, chain: &str, rules: &'a [Rule], depth: usize) -> Result<Outcome, String> {
        let mut outcome = Outcome::AllAccepted;
        for rule in rules {
            let Some((step, matches_all)) = self.first_effect(rule) else { continue };
            let (some_return, ends_chain) = match step {
                Step::Verdict(Verdict::Accept) => (false, true),
                Step::Verdict(Verdict::Return) => (true, true),
                Step::Verdict(Verdict::Jump(to)) => {
                    (false, self.chain(to, depth + 1)? == Outcome::AllAccepted)
                }
                Step::Verdict(Verdict::Goto(to)) => {
                    (self.chain(to, depth + 1)? == Outcome::SomeReturn, true)
                }
                Step::Act(action) => return Err(self.name(rule, &action.name, chain)),
                _ => return Err(self.name(rule, "drop", chain)),
            };
            if some_return {
                outcome = Outcome::SomeReturn;
            }
            if matches_all && ends_chain {
                return Ok(outcome);
            }
        }
        Ok(Outcome::SomeReturn)
    }

    fn name(&self, rule: &Rule, action: &str, chain: &str) -> String {
        let kind = if self.table.is_legacy { "line" } else { "handle" };
        let chain = self.table.describe(chain);
        format!("the `{action}` rule at {kind} {} of {chain}", rule.number)
    }

    /// The action or verdict that some packets reach, and whether all do.
    fn first_effect(&self, rule: &'a Rule) -> Option<(&'a Step, bool)> {
        let mut matches_all = true;
        for step in &rule.steps {
            let holds = match step {
                Step::Device { side, among, negated } => self.device(*side).map(|device| {
                    let is_among = |device| among.iter().any(|pattern| pattern.matches(device));
                    device.is_some_and(is_among) != *negated
                }),
                Step::ToHost => Some(false),
                Step::Match(_) => None,
                Step::Record(_) => Some(true),
                Step::Act(_) | Step::Verdict(_) => return Some((step, matches_all)),
            };
            match holds {
                Some(false) => return None,
                Some(true) => {}
                None => matches_all = false,
            }
        }
        None
    }

    /// `None` where the hook does not see that device for certain.
    fn device(&self, side: Side) -> Option<Option<&Link>> {
        match (side, self.hook) {
            (Side::Input, Hook::Egress(_)) => None,
            (Side::Output, Hook::Ingress(_) | Hook::Prerouting) => None,
            (Side::Input, _) => Some(self.input),
            (Side::Output, _) => Some(self.output),
        }
    }
}
