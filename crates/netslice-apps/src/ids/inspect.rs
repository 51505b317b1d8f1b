//! One packet's inspection: the rules for single packets, and what follows from any match.

use super::Shared;
use super::alert::Alert;
use super::apps::{App, Buffer, Fields, dns};
use super::compile::{Compiled, Group, RuleSet};
use super::evaluate::{Evaluation, Text, packet_holds};
use super::health::Limit;
use super::rules::{Action, BitChange, Counting, Rule, Threshold};
use netslice::wire::{FlowKey, Packet, protocol};
use netslice::{Context, Time};
use std::ops::Range;

pub const LOG: usize = 0;
const BITS_AT_ONCE: usize = 4;

/// What is known of a flow as a whole.
#[derive(Default)]
pub struct Facts {
    pub bits: Vec<u64>,
    pub app: Option<App>,
    pub is_established: bool,
    /// Once this is set, the flow is inspected no more.
    pub fate: Option<Action>,
    /// Whether it is dropped because a part of it could not be inspected, and not for a match.
    pub is_uninspected: bool,
}

impl Facts {
    pub fn block_uninspected(&mut self) {
        self.fate = Some(Action::Drop);
        self.is_uninspected = true;
    }
}

/// Buffers that are used again for each packet.
#[derive(Default)]
pub struct Scratch {
    pub hits: Vec<(u32, Range<u64>)>,
    pub rules: Vec<u32>,
    pub text: Vec<u8>,
    pub fields: Fields,
}

pub struct Inspection<'a> {
    pub shared: &'a Shared,
    pub set: &'a RuleSet,
    pub cx: &'a mut Context,
    pub facts: &'a mut Facts,
    /// The way that the inspected bytes go.
    pub key: FlowKey,
    pub to_client: bool,
    pub time: Time,
    /// Of this packet: `Pass` if it raises no more alerts, and `Drop` if it goes no further.
    pub verdict: Action,
    /// Whether that `Drop` is because it could not be inspected.
    pub has_given_up: bool,
}

/// What a match was found in, for its alert.
#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    pub payload: &'a [u8],
    pub fields: Option<&'a Fields>,
}

impl Group {
    /// Appends the rules that may match `text`.
    #[inline]
    pub fn candidates(&self, text: &[u8], out: &mut Vec<u32>) {
        out.extend(&self.always);
        self.matcher.iter().for_each(|matcher| {
            matcher.scan(text, |id, _| out.extend(Some(id).filter(|id| out.last() != Some(id))))
        });
    }
}

impl RuleSet {
    /// In their order, and each once.
    pub fn field_candidates(&self, fields: &Fields, out: &mut Vec<u32>) {
        for (buffer, group) in &self.fields {
            fields.get(*buffer).into_iter().for_each(|text| group.candidates(text, out));
        }
        out.sort_unstable();
        out.dedup();
    }
}

impl Inspection<'_> {
    /// The conditions that never change for one direction of a flow.
    #[inline]
    pub fn concerns(&self, rule: &Rule) -> bool {
        rule.to_client.is_none_or(|it| it == self.to_client) && rule.header.holds(&self.key)
    }

    /// Those that do.
    #[inline]
    pub fn is_ripe(&self, rule: &Rule) -> bool {
        let Facts { bits, app, is_established, .. } = &*self.facts;
        rule.established.is_none_or(|it| it == *is_established)
            && rule.header.app.is_none_or(|it| Some(it) == *app)
            && rule
                .bit_tests
                .iter()
                .all(|(wanted, any)| any.iter().any(|bit| bits.contains(bit) == *wanted))
    }

    /// Counts a limit that has cut the inspection short. If that `may_hide_drop`, the packet goes no
    /// further, and nor does its connection, unless the detector fails open.
    #[cold]
    pub fn give_up(&mut self, limit: Limit, may_hide_drop: bool) {
        self.shared.count(limit, self.cx);
        if may_hide_drop && self.shared.settings.fails_closed() && self.verdict == Action::Alert {
            self.verdict = Action::Drop;
            self.has_given_up = true;
            if self.key.protocol() == protocol::TCP {
                self.facts.block_uninspected();
            }
        }
    }

    #[cold]
    pub fn give_up_on_rule(&mut self, rule: &Rule, decides_drop: bool) {
        self.shared.health.limits.note_given_up(rule.about.id());
        self.give_up(Limit::Steps, decides_drop);
    }

    /// For a head, greeting or query of which only the start was read.
    #[cold]
    pub fn give_up_on_rest(&mut self, app: App) {
        let mut rules =
            self.set.app_drops.iter().map(|&index| &self.set.rules[index as usize].rule);
        let reads_app =
            |rule: &Rule| rule.chains.iter().any(|(buffer, _)| buffer.app() == Some(app));
        let may_hide_drop = rules.any(|rule| reads_app(rule) && self.concerns(rule));
        self.give_up(Limit::Heads, may_hide_drop);
    }

    /// Without a payload, its steps are left out.
    pub fn data_holds(
        &mut self,
        Compiled { rule, decides_drop, .. }: &Compiled,
        payload: Option<Text<'_>>,
        fields: Option<&Fields>,
    ) -> bool {
        let mut evaluation = Evaluation::new();
        let holds = rule.chains.iter().all(|(buffer, steps)| match buffer {
            Buffer::Payload => payload.is_none_or(|text| evaluation.chain_holds(steps, text)),
            _ => fields
                .and_then(|it| it.get(*buffer))
                .is_some_and(|bytes| evaluation.chain_holds(steps, Text::whole(bytes))),
        });
        if !holds && evaluation.is_exhausted() {
            self.give_up_on_rule(rule, *decides_drop);
        }
        holds
    }

    #[cold]
    fn counts(
        &mut self,
        rule: &Rule,
        Threshold { counting, by, count, period }: Threshold,
    ) -> bool {
        let hosts =
            [by[0].then(|| self.key.source().ip()), by[1].then(|| self.key.destination().ip())];
        let id = rule.about.id() ^ u64::from(counting == Counting::Beyond) << 63;
        let updated = self.shared.thresholds.update((id, hosts), self.time, period, |seen| {
            *seen += 1;
            *seen
        });
        if updated.has_evicted {
            self.shared.count(Limit::Thresholds, self.cx);
        }
        let seen = updated.result;
        match counting {
            Counting::Limit => seen <= count,
            Counting::Every => seen.is_multiple_of(count),
            Counting::Both => seen == count,
            Counting::Beyond => seen > count,
        }
    }

    fn change_bit(&mut self, change: BitChange, bit: u64, decides_drop: bool) {
        let bits = &mut self.facts.bits;
        match (bits.iter().position(|&it| it == bit), change) {
            (Some(at), BitChange::Unset | BitChange::Toggle) => _ = bits.swap_remove(at),
            (None, BitChange::Set | BitChange::Toggle) => {
                if bits.len() == bits.capacity() {
                    if !self.shared.memory.take(BITS_AT_ONCE * size_of::<u64>()) {
                        return self.give_up(Limit::StreamMemory, decides_drop);
                    }
                    bits.reserve_exact(BITS_AT_ONCE);
                }
                bits.push(bit);
            }
            _ => {}
        }
    }

    /// `is_lasting` says whether `pass` or `drop` holds for the rest of the flow.
    #[inline]
    pub fn fire(
        &mut self,
        Compiled { rule, label, decides_drop, .. }: &Compiled,
        evidence: Evidence<'_>,
        is_lasting: bool,
        may_alert: bool,
    ) {
        if self.verdict == Action::Pass {
            return;
        }
        rule.bit_changes
            .iter()
            .for_each(|&(change, bit)| self.change_bit(change, bit, *decides_drop));
        if rule.filter.is_some_and(|filter| !self.counts(rule, filter)) {
            return;
        }
        let is_blocked = rule.action == Action::Drop && self.shared.is_inline();
        if is_blocked || rule.action == Action::Pass && self.verdict != Action::Drop {
            self.verdict = rule.action;
            self.facts.fate = self.facts.fate.or(is_lasting.then_some(rule.action));
        }
        if may_alert
            && rule.action != Action::Pass
            && !rule.is_silent
            && rule.threshold.is_none_or(|it| self.counts(rule, it))
        {
            let mut alert = Alert::new(self.key, self.time, label);
            alert.is_blocked = is_blocked;
            alert.to_client = Some(self.to_client);
            alert.app = self.facts.app;
            alert.fields = evidence.fields;
            alert.payload = self.shared.settings.payload.then_some(evidence.payload);
            alert.send(LOG, self.cx);
        }
    }

    #[inline]
    pub fn packet(
        &mut self,
        packet: &Packet<&[u8]>,
        frame: &[u8],
        is_first: bool,
        is_due: impl Fn(&Rule) -> bool,
        scratch: &mut Scratch,
    ) {
        let set = self.set;
        let payload = packet.payload();
        let is_tcp = packet.protocol() == protocol::TCP;
        let Scratch { rules, fields, .. } = scratch;
        let is_dns = |(from, to)| {
            !is_tcp
                && payload.len() >= dns::HEADER
                && (dns::PORTS.contains(&from) || dns::PORTS.contains(&to))
        };
        let mut questions = (set.reads_apps && packet.ports().is_some_and(is_dns))
            .then(|| dns::Questions::of(payload));
        self.facts.app = self.facts.app.or(questions.as_ref().map(|_| App::Dns));
        rules.clear();
        if is_tcp { &set.segments } else { &set.datagrams }.candidates(payload, rules);
        loop {
            let has_question = questions.as_mut().is_some_and(|it| it.next(payload, fields));
            if has_question {
                set.field_candidates(fields, rules);
            } else if rules.is_empty() {
                break;
            }
            rules.sort_unstable();
            rules.dedup();
            let evidence = Evidence { payload, fields: has_question.then_some(fields) };
            for compiled @ Compiled { rule, is_bare, .. } in
                rules.drain(..).map(|index| &set.rules[index as usize])
            {
                if is_due(rule)
                    && self.concerns(rule)
                    && self.is_ripe(rule)
                    && rule.packet_tests.iter().all(|&test| packet_holds(test, packet, frame))
                    && self.data_holds(compiled, Some(Text::whole(payload)), evidence.fields)
                {
                    self.fire(compiled, evidence, false, is_first || !is_bare);
                }
            }
        }
        if questions.is_some_and(|it| it.has_unread()) {
            self.give_up_on_rest(App::Dns);
        }
    }
}
