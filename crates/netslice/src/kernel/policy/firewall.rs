//! Firewall tables, in one form for nftables and legacy iptables, and whether they could affect
//! forwarded traffic.

use super::Transit;
use crate::sys::netlink::Link;
use std::collections::{BTreeMap, HashMap};

/// The deepest nesting of jumps that is followed. The kernel allows 16 in nftables, and no loops in
/// legacy iptables.
const MAX_DEPTH: usize = 64;

/// The packets that a table sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Family {
    /// IPv4.
    Ip,
    /// IPv6.
    Ip6,
    /// Both IPv4 and IPv6.
    Inet,
    /// All frames of some devices.
    Netdev,
}

/// The netfilter hook of a base chain.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hook {
    /// On arrival on these devices. A name that ends with `*` is a prefix.
    Ingress(Vec<String>),
    /// Before routing.
    Prerouting,
    /// For packets to the host.
    Input,
    /// For packets that are forwarded.
    Forward,
    /// For packets from the host.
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

    /// The hook for one of `NF_INET_*`, other than ingress.
    pub(crate) fn from_number(number: u32) -> Option<Hook> {
        let all = [Hook::Prerouting, Hook::Input, Hook::Forward, Hook::Output, Hook::Postrouting];
        all.get(number as usize).cloned()
    }
}

/// A table and its chains.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Table {
    /// Whether the table belongs to legacy iptables.
    pub is_legacy: bool,
    /// The table's family.
    pub family: Family,
    /// The table's name.
    pub name: String,
    /// The chains, by name.
    pub chains: BTreeMap<String, Chain>,
}

/// A list of rules.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Chain {
    /// The hook of a base chain, or `None` for a chain that is only jumped to.
    pub hook: Option<Hook>,
    /// Among the base chains of one hook, the lowest comes first. Legacy iptables gives none.
    pub priority: i32,
    /// Whether the chain's policy is to drop.
    pub drops: bool,
    /// The rules, in order.
    pub rules: Vec<Rule>,
}

/// One rule.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rule {
    /// The rule's handle in nftables, or its line number in legacy iptables.
    pub number: u64,
    /// The matches and actions, in order. A step is reached only if all earlier matches hold.
    pub steps: Vec<Step>,
}

/// One of a forwarded packet's two devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The input device.
    Input,
    /// The output device.
    Output,
}

/// How a rule names a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DevicePattern {
    /// By a prefix of the name. A full name ends with a zero byte.
    Name(Vec<u8>),
    /// By the interface index.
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
        /// Which device is tested.
        side: Side,
        /// The device has to match one of these patterns.
        among: Vec<DevicePattern>,
        /// Whether the device has to match none of them instead.
        negated: bool,
    },
    /// Matches packets to one of the host's own addresses.
    ToHost,
    /// Any other test of a packet, or a load for one.
    Match(Expression),
    /// Counts, logs or marks, and changes neither the packet nor its route.
    Record(Expression),
    /// Rejects, changes, copies or diverts the packet. An unknown expression also counts as this.
    Act(Expression),
    /// Ends the rule.
    Verdict(Verdict),
}

/// An expression of nftables, or a match or target of iptables, as the kernel gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Expression {
    /// The name, such as `payload` or `MASQUERADE`.
    pub name: String,
    /// The netlink attributes, or in legacy iptables the C structure.
    pub data: Vec<u8>,
}

/// What becomes of a packet that a rule has matched.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Verdict {
    /// The packet has passed this base chain.
    Accept,
    /// The packet is dropped.
    Drop,
    /// Evaluation continues after the last jump.
    Return,
    /// Evaluation continues in the named chain, and then returns.
    Jump(String),
    /// Evaluation continues in the named chain, and does not return.
    Goto(String),
}

impl Verdict {
    /// The chain that the verdict leads to.
    pub fn chain(&self) -> Option<&str> {
        match self {
            Verdict::Jump(chain) | Verdict::Goto(chain) => Some(chain),
            _ => None,
        }
    }
}

impl Table {
    /// Describes the first rule that could drop or change a packet between any two ports.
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
                    let mut traversal =
                        Traversal { table: self, hook, input, output, visited: HashMap::new() };
                    if let Err(rule) = traversal.base_chain(name, chain) {
                        let [from, to] =
                            [input, output].map(|port| port.map_or("a port", |link| &link.name));
                        return Some(format!("{rule}, from {from} to {to},"));
                    }
                }
            }
        }
        None
    }

    /// Names a chain in the notation of the tool that lists it.
    fn describe(&self, chain: &str) -> String {
        let family = format!("{:?}", self.family).to_lowercase();
        if self.is_legacy {
            format!("`{family}tables-legacy -t {} -L {chain}`", self.name)
        } else {
            format!("the nftables chain `{family} {} {chain}`", self.name)
        }
    }
}

/// The fate of the packets that enter a chain in which no rule can drop or change them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    AllAccepted,
    SomeReturn,
}

/// Follows all packets from one port to another through a table. `None` is a port without a device.
///
/// An error names the rule that could stop or change one of them.
struct Traversal<'a> {
    table: &'a Table,
    hook: &'a Hook,
    input: Option<&'a Link>,
    output: Option<&'a Link>,
    /// The outcome of each chain so far, so that a chain with many callers is evaluated once.
    visited: HashMap<&'a str, Outcome>,
}

impl<'a> Traversal<'a> {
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
        if let Some(&outcome) = self.visited.get(name) {
            return Ok(outcome);
        }
        let outcome = match self.table.chains.get(name) {
            Some(chain) if depth < MAX_DEPTH => self.rules(name, &chain.rules, depth)?,
            _ => return Err(self.table.describe(name)),
        };
        self.visited.insert(name, outcome);
        Ok(outcome)
    }

    fn rules(&mut self, chain: &str, rules: &'a [Rule], depth: usize) -> Result<Outcome, String> {
        let mut outcome = Outcome::AllAccepted;
        for rule in rules {
            let Some((step, matches_all)) = self.first_effect(rule) else { continue };
            let ends_chain = match step {
                Step::Verdict(Verdict::Accept) => true,
                Step::Verdict(Verdict::Return) => {
                    outcome = Outcome::SomeReturn;
                    true
                }
                Step::Verdict(Verdict::Jump(to)) => {
                    self.chain(to, depth + 1)? == Outcome::AllAccepted
                }
                Step::Verdict(Verdict::Goto(to)) => {
                    if self.chain(to, depth + 1)? == Outcome::SomeReturn {
                        outcome = Outcome::SomeReturn;
                    }
                    true
                }
                Step::Act(action) => return Err(self.describe_rule(rule, &action.name, chain)),
                _ => return Err(self.describe_rule(rule, "drop", chain)),
            };
            if matches_all && ends_chain {
                return Ok(outcome);
            }
        }
        Ok(Outcome::SomeReturn)
    }

    fn describe_rule(&self, rule: &Rule, action: &str, chain: &str) -> String {
        let kind = if self.table.is_legacy { "line" } else { "handle" };
        let chain = self.table.describe(chain);
        format!("the `{action}` rule at {kind} {} of {chain}", rule.number)
    }

    /// The rule's action or verdict, if any packets reach it, and whether all packets do.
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

    /// The device on one side of the packet, or `None` if the hook does not reliably know it.
    fn device(&self, side: Side) -> Option<Option<&Link>> {
        match (side, self.hook) {
            (Side::Input, Hook::Egress(_)) => None,
            (Side::Output, Hook::Ingress(_) | Hook::Prerouting) => None,
            (Side::Input, _) => Some(self.input),
            (Side::Output, _) => Some(self.output),
        }
    }
}
