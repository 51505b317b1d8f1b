//! The compiled chains of one IP version, and their evaluation.

use super::audit::Audit;
use super::condition::{Reader, SlotTest, Unreadable, is_within};
use super::counters::ReplicaCounters;
use super::index::Index;
use super::limit::TokenBucket;
use super::log::{LogFormat, LogRecord, LogSender};
use super::packet::{ABSENT, Packet, Slot};
use super::sets::{Lookup, MAX_OPERANDS};
use netslice::Time;
use netslice::kernel::nftables::{Ranges, Rejection, RouteQuery, ct_state};
use std::cell::Cell;
use std::sync::Arc;

/// The kernel allows 16 jumps in a row, and no loop.
const MAX_DEPTH: usize = 64;

/// The places on a forwarded packet's way at which base chains run, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The prerouting hook, up to the priority of reassembly.
    BeforeReassembly,
    /// The same hook, up to that of connection tracking.
    BeforeTracking,
    /// The same hook, up to and including the chains of the type `nat`.
    BeforeTranslation,
    /// The rest of that hook.
    BeforeRouting,
    /// The forward hook, and then the postrouting hook.
    AfterRouting,
}

impl Phase {
    pub const COUNT: usize = 5;
    pub const PREROUTING: [Phase; 4] = [
        Phase::BeforeReassembly,
        Phase::BeforeTracking,
        Phase::BeforeTranslation,
        Phase::BeforeRouting,
    ];
}

/// What the rules have decided, other than to accept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Drop,
    Reject(Rejection),
    /// The packet has reached something that only the kernel can do.
    Kernel {
        /// The number of the rule.
        rule: u32,
        /// Whether that is a translation of its source.
        translates_source: bool,
    },
}

/// What rules can ask about the routes.
pub trait Routes {
    fn query(&self, query: RouteQuery, packet: &Packet<'_>) -> Result<u128, Unreadable>;

    /// The lower of the MTUs towards the packet's two ends.
    fn path_mtu(&self, packet: &Packet<'_>) -> usize;
}

/// All that rules use besides the packet.
pub struct Environment<'a> {
    pub now: Time,
    pub counters: &'a ReplicaCounters,
    pub routes: &'a dyn Routes,
    pub log: Option<&'a LogSender>,
    /// How many log lines have found their queue full.
    pub unlogged: &'a Cell<u64>,
    /// Set while the packet is the example for a flow that may be offloaded.
    pub audit: Option<&'a Audit>,
}

/// A verdict whose chain is a position in [`Program::chains`].
#[derive(Clone, Copy, Debug)]
pub enum Action {
    Accept,
    Drop,
    Return,
    Jump(usize),
    Goto(usize),
}

/// A compiled statement.
pub enum Step {
    Slot(SlotTest),
    Within(Reader, Ranges),
    InSet {
        key: Box<[Reader]>,
        set: Arc<Lookup>,
        negated: bool,
    },
    /// `actions` is indexed like the map's verdicts.
    Map {
        key: Box<[Reader]>,
        map: Arc<Lookup>,
        actions: Box<[Option<Action>]>,
        counts: bool,
    },
    Count,
    Limit(Arc<TokenBucket>),
    Log(Arc<LogFormat>),
    SetMark {
        slot: Slot,
        keep: u32,
        value: Reader,
    },
    ClampMss(Reader),
    Untrack,
    Act(Action),
    End(Outcome),
}

pub struct Rule {
    /// The number under which it is counted.
    pub number: u32,
    /// The tests that the rule begins with. They settle most packets.
    pub tests: Box<[SlotTest]>,
    pub steps: Box<[Step]>,
}

#[derive(Default)]
pub struct Chain {
    /// The rules that every packet is tested against, since an index would not spare any. A typical
    /// chain begins with one that accepts what is established.
    pub leading: Vec<Rule>,
    /// The other rules, with their index.
    pub indexed: Option<(Vec<Rule>, Index)>,
}

pub struct BaseChain {
    /// A position in [`Program::chains`].
    pub chain: usize,
    pub is_nat: bool,
    /// For a policy of `drop`, the number under which it is counted.
    pub drop_policy: Option<u32>,
}

/// The rules that packets of one IP version pass.
#[derive(Default)]
pub struct Program {
    pub(super) chains: Vec<Chain>,
    pub(super) phases: [Vec<BaseChain>; Phase::COUNT],
}

/// How the evaluation of a rule or a chain has ended.
#[derive(Clone, Copy)]
enum Flow {
    NextRule,
    Return,
    Accept,
    End(Outcome),
}

impl Program {
    pub fn is_empty(&self) -> bool {
        self.phases.iter().all(Vec::is_empty)
    }

    /// Runs the base chains of a phase. `Ok` means that all have accepted the packet.
    #[inline(always)]
    pub fn run(
        &self,
        phase: Phase,
        packet: &mut Packet<'_>,
        environment: &Environment<'_>,
    ) -> Result<(), Outcome> {
        for base in &self.phases[phase as usize] {
            if base.is_nat && !packet.is_first {
                continue;
            }
            let flow = match environment.audit {
                None => self.run_chain::<false>(base.chain, packet, environment, 0),
                Some(_) => self.run_chain::<true>(base.chain, packet, environment, 0),
            };
            match (flow, base.drop_policy) {
                (Flow::End(outcome), _) => return Err(outcome),
                (Flow::Accept, _) | (_, None) => {}
                (_, Some(number)) => {
                    environment.counters.count(number, packet[Slot::Length]);
                    return Err(Outcome::Drop);
                }
            }
        }
        Ok(())
    }

    fn run_chain<const AUDITS: bool>(
        &self,
        chain: usize,
        packet: &mut Packet<'_>,
        environment: &Environment<'_>,
        depth: usize,
    ) -> Flow {
        if depth > MAX_DEPTH {
            return Flow::End(Outcome::Drop);
        }
        let Chain { leading, indexed } = &self.chains[chain];
        for rule in leading {
            match self.run_rule::<AUDITS>(rule, packet, environment, depth) {
                Flow::NextRule => {}
                flow => return flow,
            }
        }
        let Some((rules, index)) = indexed else { return Flow::Return };
        let mut from = 0;
        while let Some(candidate) = index.next(&packet.fields, from) {
            match self.run_rule::<AUDITS>(&rules[candidate], packet, environment, depth) {
                Flow::NextRule => from = candidate + 1,
                flow => return flow,
            }
        }
        Flow::Return
    }

    #[inline(always)]
    fn run_rule<const AUDITS: bool>(
        &self,
        rule: &Rule,
        packet: &mut Packet<'_>,
        environment: &Environment<'_>,
        depth: usize,
    ) -> Flow {
        if AUDITS && let Some(audit) = environment.audit {
            audit.examine(rule, packet, environment);
        }
        if !rule.tests.iter().all(|test| test.holds(packet)) {
            return Flow::NextRule;
        }
        for step in &rule.steps {
            let action = match step {
                Step::Count => {
                    environment.counters.count(rule.number, packet[Slot::Length]);
                    continue;
                }
                Step::Act(action) => *action,
                Step::End(outcome) => return Flow::End(*outcome),
                _ => match step.run(rule.number, packet, environment) {
                    Ok(Some(action)) => action,
                    Ok(None) => continue,
                    Err(Unreadable::Absent) => return Flow::NextRule,
                    Err(Unreadable::Unknown) => {
                        return Flow::End(Outcome::Kernel {
                            rule: rule.number,
                            translates_source: false,
                        });
                    }
                },
            };
            return match action {
                Action::Accept => Flow::Accept,
                Action::Drop => Flow::End(Outcome::Drop),
                Action::Return => Flow::Return,
                Action::Goto(chain) => {
                    self.run_chain::<AUDITS>(chain, packet, environment, depth + 1)
                }
                Action::Jump(chain) => {
                    match self.run_chain::<AUDITS>(chain, packet, environment, depth + 1) {
                        Flow::Return => Flow::NextRule,
                        flow => flow,
                    }
                }
            };
        }
        Flow::NextRule
    }
}

#[inline]
pub(super) fn find(
    key: &[Reader],
    set: &Lookup,
    packet: &Packet<'_>,
    environment: &Environment<'_>,
) -> Result<Option<usize>, Unreadable> {
    if let [only] = key {
        return Ok(set.find(&[only.read(packet, environment)?]));
    }
    let mut values = [0; MAX_OPERANDS];
    for (value, reader) in values.iter_mut().zip(key) {
        *value = reader.read(packet, environment)?;
    }
    Ok(set.find(&values[..key.len()]))
}

impl Step {
    /// Runs a step of the rule `number`. A test that fails ends the rule as an absent field does.
    #[inline(never)]
    pub(super) fn run(
        &self,
        number: u32,
        packet: &mut Packet<'_>,
        environment: &Environment<'_>,
    ) -> Result<Option<Action>, Unreadable> {
        let mut holds = true;
        match self {
            Step::Slot(test) => holds = test.holds(packet),
            Step::Within(reader, ranges) => {
                holds = is_within(ranges, reader.read(packet, environment)?)
            }
            Step::InSet { key, set, negated } => {
                holds = find(key, set, packet, environment)?.is_some() != *negated;
            }
            Step::Map { key, map, actions, counts } => {
                let element = find(key, map, packet, environment)?.ok_or(Unreadable::Absent)?;
                if *counts {
                    environment.counters.count(number, packet[Slot::Length]);
                }
                return Ok(actions[element]);
            }
            Step::Limit(bucket) => holds = bucket.matches(packet[Slot::Length], environment.now),
            Step::Log(format) => {
                if environment
                    .log
                    .is_some_and(|log| log.try_send(LogRecord::new(format, packet)).is_err())
                {
                    environment.unlogged.set(environment.unlogged.get() + 1);
                }
            }
            // A packet without a connection has no such mark to set, or to restore.
            Step::SetMark { slot, .. } if packet[*slot] == ABSENT => {}
            Step::SetMark { slot, keep, value } => {
                let value = value.read(packet, environment)? as u64;
                packet[*slot] = packet[*slot] & u64::from(*keep) ^ value;
            }
            Step::ClampMss(mss) => {
                let mss = mss.read(packet, environment)?.try_into().unwrap_or(u16::MAX);
                packet.mss = Some(packet.mss.map_or(mss, |earlier| earlier.min(mss)));
            }
            Step::Untrack if packet[Slot::Status] == ABSENT => {
                packet[Slot::State] = ct_state::UNTRACKED.into();
            }
            Step::Untrack | Step::Count | Step::Act(_) | Step::End(_) => {}
        }
        if holds { Ok(None) } else { Err(Unreadable::Absent) }
    }
}
