//! From the host's rule set to a [`Program`] for each IP version.

use super::condition::{Condition, DeviceInfo, Reader, Target};
use super::counters::Counters;
use super::index::{Bound, Index};
use super::limit::TokenBucket;
use super::listing::{RuleList, RuleNumbers};
use super::log::LogFormat;
use super::packet::Slot;
use super::program::{Action, BaseChain, Chain, Outcome, Phase, Program, Rule, Step};
use super::sets::Lookup;
use hashbrown::HashMap;
use netslice::kernel::nftables::{
    self, Field, Hook, Operand, Ranges, Ruleset, Set, Statement, Table, Verdict,
};
use netslice::kernel::policy::IpsecPolicy;
use netslice::wire::Prefix;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

/// A set of at most this many elements becomes ranges of its rule, which the chain's index can use.
const INLINE_ELEMENTS: usize = 32;
/// A chain of at most this many rules is walked without an index.
const UNINDEXED_RULES: usize = 6;

// The priorities at which the kernel's own hooks run.
const REASSEMBLY_PRIORITY: i32 = -400;
const TRACKING_PRIORITY: i32 = -200;
const DESTINATION_NAT_PRIORITY: i32 = -100;
const SOURCE_NAT_PRIORITY: i32 = 100;

/// The host's rules in the form that the data path reads.
#[derive(Default)]
pub struct Firewall {
    /// For IPv4 and for IPv6.
    pub programs: [Program; 2],
    /// For each IP version, whether the kernel tracks connections. Any rule can make it do so, also
    /// one for the host's own traffic.
    pub tracks: [bool; 2],
    /// Whether a helper may be expecting connections that the rules alone would not allow.
    pub has_helpers: bool,
    /// Whether the kernel has a rule for source NAT.
    pub translates_sources: bool,
    /// The addresses that the kernel's NAT gives to destinations, and those that it gives to sources.
    /// Replies to such connections look like new ones to us.
    pub translated: [Vec<RangeInclusive<IpAddr>>; 2],
    pub rules: RuleList,
}

/// Compiles one rule set after another, and keeps what has not changed: counters, limits and sets.
pub struct Compiler {
    /// The index of a device on which the stage translates IPv4 itself, as a `masquerade` rule asks.
    pub masquerades_on: Option<u32>,
    numbers: RuleNumbers,
    kept: Kept,
    /// Connections outlive the rule that has translated them, so these only grow.
    translated: [Vec<RangeInclusive<IpAddr>>; 2],
}

/// A compiled set, with the key that it was compiled for.
type KeptSet = (Vec<Operand>, Arc<Lookup>);

#[derive(Default)]
struct Kept {
    /// By the set's version. Different kinds of key read one set differently.
    sets: HashMap<u64, Vec<KeptSet>>,
    /// By the rule's number and the statement's position.
    limits: HashMap<(u32, usize), Arc<TokenBucket>>,
}

impl Compiler {
    pub fn new(counters: Counters) -> Self {
        Compiler {
            masquerades_on: None,
            numbers: RuleNumbers::new(counters),
            kept: Kept::default(),
            translated: Default::default(),
        }
    }

    /// Compiles for packets whose devices are numbers in `devices`. What an `ipsec` policy could
    /// apply to, in either direction, is left to the kernel.
    pub fn compile(
        &mut self,
        ruleset: &Ruleset,
        ipsec: &[IpsecPolicy],
        devices: &[DeviceInfo],
    ) -> Firewall {
        let rules = self.numbers.assign(ruleset, ipsec);
        let mut firewall = Firewall { rules, ..Firewall::default() };
        let old = std::mem::take(&mut self.kept);
        let shared_devices: Arc<[DeviceInfo]> = devices.into();
        for is_ipv6 in [false, true] {
            let mut builder = ProgramBuilder {
                target: Target { is_ipv6, devices },
                masquerades_on: self.masquerades_on.filter(|_| !is_ipv6),
                shared_devices: &shared_devices,
                numbers: &self.numbers,
                old: &old,
                kept: &mut self.kept,
                program: Program::default(),
                positions: HashMap::new(),
                pending: Vec::new(),
            };
            builder.add_ipsec(ipsec);
            builder.add_base_chains(ruleset);
            firewall.programs[usize::from(is_ipv6)] = builder.program;
        }
        for table in ruleset.tables() {
            let rules = || table.chains.values().flat_map(|chain| &chain.rules);
            for (tracks, is_ipv6) in firewall.tracks.iter_mut().zip([false, true]) {
                *tracks |= table.sees(is_ipv6) && rules().any(|rule| rule.needs_tracking);
            }
            let in_transit = table.transit_chains().flat_map(|(_, chain)| &chain.rules);
            for statement in in_transit.flat_map(|rule| &rule.statements) {
                firewall.has_helpers |= *statement == Statement::Helper;
                if let Statement::Translate(translation) = statement {
                    firewall.translates_sources |= translation.of_source;
                    let known = &mut self.translated[usize::from(translation.of_source)];
                    known.extend(translation.addresses.iter().cloned());
                }
            }
        }
        self.translated.iter_mut().for_each(merge_ranges);
        firewall.translated.clone_from(&self.translated);
        firewall
    }
}

/// Sorts ranges, and joins those that overlap.
fn merge_ranges<T: Ord + Copy>(ranges: &mut Vec<RangeInclusive<T>>) {
    ranges.sort_by_key(|range| *range.start());
    let mut merged: Vec<RangeInclusive<T>> = Vec::new();
    for range in ranges.drain(..) {
        match merged.last_mut().filter(|last| range.start() <= last.end()) {
            Some(last) => *last = *last.start()..=*last.end().max(range.end()),
            None => merged.push(range),
        }
    }
    *ranges = merged;
}

/// A rule while its statements are being compiled.
#[derive(Default)]
struct RuleBuilder {
    steps: Vec<Step>,
    bounds: Vec<Bound>,
    /// Whether a step so far does more than test. Later tests must then not keep the rule from running.
    has_effects: bool,
}

impl RuleBuilder {
    /// Returns false if the test can never hold.
    fn test(&mut self, (condition, bounds): (Condition, Vec<Bound>)) -> bool {
        match condition {
            Condition::Never => return false,
            Condition::Always => {}
            Condition::Slots(tests) => self.steps.extend(tests.into_iter().map(Step::Slot)),
            Condition::Within(reader, ranges) => self.steps.push(Step::Within(reader, ranges)),
        }
        if !self.has_effects {
            self.narrow(&bounds);
        }
        true
    }

    /// Adds the bounds of one more test. The index takes several on one field as alternatives, so a
    /// second test of a field can only narrow the first one's. That is how nft writes a range.
    fn narrow(&mut self, bounds: &[Bound]) {
        for new in bounds.chunk_by(|one, other| one.field == other.field) {
            let field = new[0].field;
            if self.bounds.iter().all(|old| old.field != field) {
                self.bounds.extend(new);
                continue;
            }
            let first = new.iter().map(|it| it.first).fold(u64::MAX, u64::min);
            let last = new.iter().map(|it| it.last).fold(0, u64::max);
            let overlaps =
                |old: &Bound| old.field == field && old.first <= last && first <= old.last;
            for old in self.bounds.iter_mut().filter(|old| overlaps(old)) {
                (old.first, old.last) = (old.first.max(first), old.last.min(last));
            }
        }
    }

    fn act(&mut self, step: Step) {
        self.has_effects = true;
        self.steps.push(step);
    }

    /// Returns `None` for a rule that does nothing.
    fn finish(self, number: u32) -> Option<(Rule, Vec<Bound>)> {
        let slot_test = |step: &Step| if let Step::Slot(test) = step { Some(*test) } else { None };
        let tests: Box<[_]> = self.steps.iter().map_while(slot_test).collect();
        let steps = self.steps.into_iter().skip(tests.len()).collect();
        self.has_effects.then_some((Rule { number, tests, steps }, self.bounds))
    }
}

fn build_chain(rules: Vec<(Rule, Vec<Bound>)>) -> Chain {
    let (mut leading, bounds): (Vec<_>, Vec<_>) = rules.into_iter().unzip();
    let unbounded = bounds.iter().take_while(|bounds| bounds.is_empty()).count();
    if leading.len() - unbounded <= UNINDEXED_RULES {
        return Chain { leading, indexed: None };
    }
    let indexed = (leading.split_off(unbounded), Index::new(&bounds[unbounded..]));
    Chain { leading, indexed: Some(indexed) }
}

/// The phase and the place within it at which a base chain runs.
fn order_of(table: &Table, chain: &nftables::Chain) -> (Phase, impl Ord + use<>) {
    let priority = match (&chain.hook, chain.is_nat) {
        (Some(Hook::Prerouting), true) => DESTINATION_NAT_PRIORITY,
        (_, true) => SOURCE_NAT_PRIORITY,
        _ => chain.priority,
    };
    let phase = match priority {
        _ if chain.hook != Some(Hook::Prerouting) => Phase::AfterRouting,
        ..REASSEMBLY_PRIORITY => Phase::BeforeReassembly,
        REASSEMBLY_PRIORITY..TRACKING_PRIORITY => Phase::BeforeTracking,
        TRACKING_PRIORITY..=DESTINATION_NAT_PRIORITY => Phase::BeforeTranslation,
        _ => Phase::BeforeRouting,
    };
    // Of two chains with one priority, the kernel runs the newer first.
    let age = std::cmp::Reverse((table.handle, chain.handle));
    (phase, (chain.hook == Some(Hook::Postrouting), priority, chain.priority, age))
}

struct ProgramBuilder<'a> {
    target: Target<'a>,
    masquerades_on: Option<u32>,
    shared_devices: &'a Arc<[DeviceInfo]>,
    numbers: &'a RuleNumbers,
    old: &'a Kept,
    kept: &'a mut Kept,
    program: Program,
    /// Each chain's position in the program, by its table's handle and its own.
    positions: HashMap<(u64, u64), usize>,
    /// The chains that have a position and no rules yet.
    pending: Vec<(&'a Table, &'a nftables::Chain, usize)>,
}

impl<'a> ProgramBuilder<'a> {
    fn add_ipsec(&mut self, policies: &[IpsecPolicy]) {
        let (offsets, len) = if self.target.is_ipv6 { ([8, 24], 16) } else { ([12, 16], 4) };
        let within = |offset, prefix: Prefix| {
            let operand = Operand::new(Field::Network(offset), len);
            let first = match prefix.network() {
                IpAddr::V4(address) => address.to_bits().into(),
                IpAddr::V6(address) => address.to_bits(),
            };
            let last = first | operand.max().checked_shr(prefix.bits().into()).unwrap_or(0);
            self.target.condition(&operand, &vec![first..=last])
        };
        let mut rules = Vec::new();
        for policy in
            policies.iter().filter(|it| it.source.network().is_ipv6() == self.target.is_ipv6)
        {
            let number = self.numbers.of_ipsec(policy);
            for ends in [[policy.source, policy.destination], [policy.destination, policy.source]] {
                let mut rule = RuleBuilder::default();
                rule.test(within(offsets[0], ends[0]));
                rule.test(within(offsets[1], ends[1]));
                rule.act(Step::Count);
                rule.act(Step::End(Outcome::Kernel { rule: number, translates_source: false }));
                rules.extend(rule.finish(number));
            }
        }
        if !rules.is_empty() {
            let base =
                BaseChain { chain: self.program.chains.len(), is_nat: false, drop_policy: None };
            self.program.chains.push(build_chain(rules));
            self.program.phases[Phase::AfterRouting as usize].push(base);
        }
    }

    fn add_base_chains(&mut self, ruleset: &'a Ruleset) {
        let mut bases = Vec::new();
        for table in ruleset.tables().filter(|table| table.sees(self.target.is_ipv6)) {
            let matters = |chain: &&nftables::Chain| {
                chain.sees_transit() && (chain.drops || !chain.rules.is_empty())
            };
            bases.extend(table.chains.values().filter(matters).map(|chain| (table, chain)));
        }
        bases.sort_by_key(|(table, chain)| order_of(table, chain).1);
        for (table, chain) in bases {
            let base = BaseChain {
                chain: self.position_of(table, chain),
                is_nat: chain.is_nat,
                drop_policy: chain.drops.then(|| self.numbers.of(table, chain.handle)),
            };
            self.program.phases[order_of(table, chain).0 as usize].push(base);
        }
        while let Some((table, chain, position)) = self.pending.pop() {
            let mut rules = Vec::new();
            for rule in &chain.rules {
                let own = self.masquerades_on.and_then(|device| rule.masquerade_as_accept(device));
                rules.extend(own.and_then(|own| self.rule(table, &own)));
                rules.extend(self.rule(table, rule));
            }
            self.program.chains[position] = build_chain(rules);
        }
    }

    fn position_of(&mut self, table: &'a Table, chain: &'a nftables::Chain) -> usize {
        *self.positions.entry((table.handle, chain.handle)).or_insert_with(|| {
            self.pending.push((table, chain, self.program.chains.len()));
            self.program.chains.push(Chain::default());
            self.program.chains.len() - 1
        })
    }

    fn action(&mut self, table: &'a Table, verdict: &Verdict) -> Action {
        let chain = verdict.chain().and_then(|name| table.chains.get(name));
        match (verdict, chain.map(|chain| self.position_of(table, chain))) {
            (Verdict::Accept, _) => Action::Accept,
            (Verdict::Return, _) => Action::Return,
            (Verdict::Jump(_), Some(chain)) => Action::Jump(chain),
            (Verdict::Goto(_), Some(chain)) => Action::Goto(chain),
            _ => Action::Drop,
        }
    }

    fn lookup(&mut self, set: &Set, key: &[Operand]) -> (Box<[Reader]>, Arc<Lookup>) {
        let find = |kept: &Kept| {
            let mut known = kept.sets.get(&set.version)?.iter();
            known.find(|(other, _)| other == key).map(|(_, lookup)| Arc::clone(lookup))
        };
        let lookup = find(self.kept).unwrap_or_else(|| {
            let lookup = find(self.old).unwrap_or_else(|| Arc::new(Lookup::new(set, key)));
            self.kept.sets.entry(set.version).or_default().push((key.into(), Arc::clone(&lookup)));
            lookup
        });
        (key.iter().map(|operand| self.target.reader(operand)).collect(), lookup)
    }

    fn limit(&mut self, place: (u32, usize), limit: nftables::Limit) -> Arc<TokenBucket> {
        let old = self.old.limits.get(&place).filter(|bucket| bucket.limit == limit).cloned();
        let bucket = self.kept.limits.entry(place);
        Arc::clone(
            bucket.or_insert_with(|| old.unwrap_or_else(|| Arc::new(TokenBucket::new(limit)))),
        )
    }

    /// The ranges of a set that is small enough to become a part of its rule.
    fn inline_ranges(set: &Set, key: &[Operand], negated: bool) -> Option<Ranges> {
        let [operand] = key else { return None };
        if set.len() > INLINE_ELEMENTS || set.catch_all().is_some() {
            return None;
        }
        let mut ranges = Ranges::new();
        set.for_each(key, |element, _| {
            ranges.extend(element.iter().filter(|it| !it.is_empty()).cloned())
        });
        merge_ranges(&mut ranges);
        Some(if negated { operand.complement(&ranges) } else { ranges })
    }

    fn rule(&mut self, table: &'a Table, source: &nftables::Rule) -> Option<(Rule, Vec<Bound>)> {
        let number = self.numbers.of(table, source.handle);
        let mut rule = RuleBuilder::default();
        // A rule is counted at its first `counter`, or else once all of its tests have held.
        let mut is_counted = false;
        for (position, statement) in source.statements.iter().enumerate() {
            let set = statement.set().and_then(|name| table.sets.get(name));
            let step = match (statement, set) {
                _ if table.kernel_only(statement).is_some() => {
                    let translates_source =
                        matches!(statement, Statement::Translate(it) if it.of_source);
                    Step::End(Outcome::Kernel { rule: number, translates_source })
                }
                (Statement::Test { operand, ranges }, _) => {
                    if !rule.test(self.target.condition(operand, ranges)) {
                        return rule.finish(number);
                    }
                    continue;
                }
                (Statement::InSet { key, negated, .. }, Some(set)) => {
                    if let Some(ranges) = Self::inline_ranges(set, key, *negated) {
                        if !rule.test(self.target.condition(&key[0], &ranges)) {
                            return rule.finish(number);
                        }
                    } else {
                        let (key, set) = self.lookup(set, key);
                        rule.steps.push(Step::InSet { key, set, negated: *negated });
                    }
                    continue;
                }
                (Statement::VerdictMap { key, .. }, Some(set)) => {
                    let (key, map) = self.lookup(set, key);
                    let action =
                        |verdict: &Option<Verdict>| Some(self.action(table, verdict.as_ref()?));
                    let actions = map.verdicts.iter().map(action).collect();
                    Step::Map {
                        key,
                        map,
                        actions,
                        counts: !std::mem::replace(&mut is_counted, true),
                    }
                }
                (Statement::Count, _) if std::mem::replace(&mut is_counted, true) => continue,
                _ => self.plain_step(table, statement, (number, position)),
            };
            let is_last = matches!(step, Step::Act(_) | Step::End(_));
            if is_last && !is_counted {
                rule.act(Step::Count);
            }
            rule.act(step);
            if is_last {
                return rule.finish(number);
            }
        }
        if !is_counted {
            rule.act(Step::Count);
        }
        rule.finish(number)
    }

    /// The step for a statement that neither tests a field nor reads a set.
    fn plain_step(&mut self, table: &'a Table, statement: &Statement, place: (u32, usize)) -> Step {
        let set_mark = |slot, keep: &u32, value| Step::SetMark {
            slot,
            keep: *keep,
            value: self.target.reader(value),
        };
        match statement {
            Statement::Count => Step::Count,
            Statement::Limit(limit) => Step::Limit(self.limit(place, *limit)),
            Statement::Log(prefix) => {
                let devices = Arc::clone(self.shared_devices);
                Step::Log(Arc::new(LogFormat { prefix: prefix.clone(), devices }))
            }
            Statement::SetMark { keep, value } => set_mark(Slot::Mark, keep, value),
            Statement::SetConnectionMark { keep, value } => {
                set_mark(Slot::ConnectionMark, keep, value)
            }
            Statement::ClampMss(mss) => Step::ClampMss(self.target.reader(mss)),
            Statement::Untrack => Step::Untrack,
            Statement::Reject(rejection) => Step::End(Outcome::Reject(*rejection)),
            Statement::Verdict(verdict) => Step::Act(self.action(table, verdict)),
            _ => Step::End(Outcome::Kernel { rule: place.0, translates_source: false }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_comparisons_of_one_field_make_one_range() {
        let mut rule = RuleBuilder::default();
        rule.narrow(&[Bound { field: 6, first: 80, last: 65_535 }]);
        rule.narrow(&[Bound { field: 6, first: 0, last: 90 }]);
        assert!(matches!(rule.bounds[..], [Bound { field: 6, first: 80, last: 90 }]));
    }
}
