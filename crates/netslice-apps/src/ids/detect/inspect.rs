//! The inspection of one packet: the rules for single packets, and the effects of any rule's match.

use super::compile::{CompiledRule, Prefilter, RuleSet};
use super::evaluate::{Evaluation, InspectedBytes, packet_holds};
use crate::ids::IdsShared;
use crate::ids::app_layer::{App, Buffer, Fields, dns};
use crate::ids::health::Limit;
use crate::ids::log::alert::Alert;
use crate::ids::rules::{Action, BitChange, Counting, Rule, Threshold};
use netslice::wire::{FlowKey, Packet, protocol};
use netslice::{Context, Time};
use std::ops::Range;

pub const LOG: usize = 0;
/// A flow's list of flowbits grows by this many entries.
const BITS_AT_ONCE: usize = 4;

/// The state that both directions of a flow share.
#[derive(Default)]
pub struct FlowState {
    /// The flowbits that are set, as hashes of their names.
    pub bits: Vec<u64>,
    pub app: Option<App>,
    pub is_established: bool,
    /// The action for the rest of the flow. Once it is set, the flow is no longer inspected.
    pub action: Option<Action>,
    /// Whether the flow is blocked because a part of it could not be inspected, and not for a
    /// match.
    pub is_uninspected: bool,
}

impl FlowState {
    pub fn block_uninspected(&mut self) {
        self.action = Some(Action::Drop);
        self.is_uninspected = true;
    }
}

/// Buffers that are reused for each packet, to avoid allocation.
#[derive(Default)]
pub struct Scratch {
    pub hits: Vec<(u32, Range<u64>)>,
    pub rules: Vec<u32>,
    pub text: Vec<u8>,
    pub fields: Fields,
}

/// The context in which one packet's rules are evaluated.
pub struct Inspection<'a> {
    pub shared: &'a IdsShared,
    pub set: &'a RuleSet,
    pub cx: &'a mut Context,
    pub state: &'a mut FlowState,
    /// The flow key in the direction of the inspected bytes.
    pub key: FlowKey,
    pub to_client: bool,
    pub time: Time,
    /// The verdict on this packet: `Pass` suppresses further alerts, and `Drop` stops the packet.
    pub verdict: Action,
    /// Whether the `Drop` is because the packet could not be inspected.
    pub has_given_up: bool,
}

/// The data in which a rule matched, for its alert.
#[derive(Clone, Copy)]
pub struct MatchData<'a> {
    pub payload: &'a [u8],
    pub fields: Option<&'a Fields>,
}

impl Prefilter {
    /// Appends the rules that may match `text`.
    #[inline]
    pub fn candidates(&self, text: &[u8], out: &mut Vec<u32>) {
        out.extend(&self.always);
        let Some(mpm) = &self.mpm else { return };
        mpm.scan(text, |id, _| {
            if out.last() != Some(&id) {
                out.push(id);
            }
        });
    }
}

impl RuleSet {
    /// Appends the rules that may match `fields`, and leaves `out` sorted and without duplicates.
    pub fn field_candidates(&self, fields: &Fields, out: &mut Vec<u32>) {
        for (buffer, prefilter) in &self.fields {
            if let Some(text) = fields.get(*buffer) {
                prefilter.candidates(text, out);
            }
        }
        out.sort_unstable();
        out.dedup();
    }
}

impl Inspection<'_> {
    /// Tests the conditions that are constant for one direction of a flow.
    #[inline]
    pub fn header_matches(&self, rule: &Rule) -> bool {
        rule.to_client.is_none_or(|it| it == self.to_client) && rule.header.holds(&self.key)
    }

    /// Tests the conditions that change during a flow: `established`, the protocol and the
    /// flowbits.
    #[inline]
    pub fn flow_state_matches(&self, rule: &Rule) -> bool {
        let FlowState { bits, app, is_established, .. } = &*self.state;
        rule.established.is_none_or(|it| it == *is_established)
            && rule.header.app.is_none_or(|it| Some(it) == *app)
            && rule
                .bit_tests
                .iter()
                .all(|(wanted, any)| any.iter().any(|bit| bits.contains(bit) == *wanted))
    }

    /// Counts a limit that has cut the inspection short. If a `drop` rule may have been missed and
    /// the detector fails closed, drops the packet and blocks its connection.
    #[cold]
    pub fn give_up(&mut self, limit: Limit, may_hide_drop: bool) {
        self.shared.count(limit, self.cx);
        if may_hide_drop && self.shared.settings.fails_closed() && self.verdict == Action::Alert {
            self.verdict = Action::Drop;
            self.has_given_up = true;
            if self.key.protocol() == protocol::TCP {
                self.state.block_uninspected();
            }
        }
    }

    #[cold]
    pub fn give_up_on_rule(&mut self, rule: &Rule, decides_drop: bool) {
        self.shared.health.limits.note_given_up(rule.info.id());
        self.give_up(Limit::Steps, decides_drop);
    }

    /// Gives up on an HTTP head, TLS ClientHello or DNS query of which only the start was parsed.
    #[cold]
    pub fn give_up_on_rest(&mut self, app: App) {
        let mut rules =
            self.set.app_drops.iter().map(|&index| &self.set.rules[index as usize].rule);
        let reads_app =
            |rule: &Rule| rule.chains.iter().any(|(buffer, _)| buffer.app() == Some(app));
        let may_hide_drop = rules.any(|rule| reads_app(rule) && self.header_matches(rule));
        self.give_up(Limit::Heads, may_hide_drop);
    }

    /// Tests the rule's conditions on the payload and the buffers. If `payload` is `None`, the
    /// conditions on it are skipped.
    pub fn data_holds(
        &mut self,
        CompiledRule { rule, decides_drop, .. }: &CompiledRule,
        payload: Option<InspectedBytes<'_>>,
        fields: Option<&Fields>,
    ) -> bool {
        let mut evaluation = Evaluation::new();
        let holds = rule.chains.iter().all(|(buffer, steps)| match buffer {
            Buffer::Payload => payload.is_none_or(|text| evaluation.chain_holds(steps, text)),
            _ => fields
                .and_then(|it| it.get(*buffer))
                .is_some_and(|bytes| evaluation.chain_holds(steps, InspectedBytes::whole(bytes))),
        });
        if !holds && evaluation.is_exhausted() {
            self.give_up_on_rule(rule, *decides_drop);
        }
        holds
    }

    /// Counts a match towards a threshold, and returns whether the threshold lets it through.
    #[cold]
    fn passes_threshold(
        &mut self,
        rule: &Rule,
        Threshold { counting, track, count, period }: Threshold,
    ) -> bool {
        let hosts = [
            track.by_source.then(|| self.key.source().ip()),
            track.by_destination.then(|| self.key.destination().ip()),
        ];
        // The top bit separates the count of a rule's `detection_filter` from that of its `threshold`.
        let id = rule.info.id() ^ (u64::from(counting == Counting::Beyond) << 63);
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
        let bits = &mut self.state.bits;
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

    /// Applies a match: changes flowbits, sets the verdict and sends the alert. `is_lasting` says
    /// whether `pass` or `drop` holds for the rest of the flow.
    #[inline]
    pub fn apply_match(
        &mut self,
        CompiledRule { rule, label, decides_drop, .. }: &CompiledRule,
        match_data: MatchData<'_>,
        is_lasting: bool,
        may_alert: bool,
    ) {
        if self.verdict == Action::Pass {
            return;
        }
        for &(change, bit) in &rule.bit_changes {
            self.change_bit(change, bit, *decides_drop);
        }
        if rule.filter.is_some_and(|filter| !self.passes_threshold(rule, filter)) {
            return;
        }
        let is_blocked = rule.action == Action::Drop && self.shared.is_inline();
        if is_blocked || (rule.action == Action::Pass && self.verdict != Action::Drop) {
            self.verdict = rule.action;
            if is_lasting {
                self.state.action.get_or_insert(rule.action);
            }
        }
        if may_alert
            && rule.action != Action::Pass
            && !rule.is_silent
            && rule.threshold.is_none_or(|it| self.passes_threshold(rule, it))
        {
            let mut alert = Alert::new(self.key, self.time, label);
            alert.is_blocked = is_blocked;
            alert.to_client = Some(self.to_client);
            alert.app = self.state.app;
            alert.fields = match_data.fields;
            alert.payload = self.shared.settings.payload.then_some(match_data.payload);
            alert.send(LOG, self.cx);
        }
    }

    /// Runs the rules for single packets that `is_due` selects. `is_first` says whether this is the
    /// first packet of its direction.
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
        if questions.is_some() {
            self.state.app.get_or_insert(App::Dns);
        }
        rules.clear();
        let prefilter = if is_tcp { &set.segments } else { &set.datagrams };
        prefilter.candidates(payload, rules);
        // Each DNS question adds candidates, and gets a turn of its own.
        loop {
            let has_question = questions.as_mut().is_some_and(|it| it.next(payload, fields));
            if has_question {
                set.field_candidates(fields, rules);
            } else if rules.is_empty() {
                break;
            }
            rules.sort_unstable();
            rules.dedup();
            let match_data = MatchData { payload, fields: has_question.then_some(fields) };
            for compiled @ CompiledRule { rule, is_header_only, .. } in
                rules.drain(..).map(|index| &set.rules[index as usize])
            {
                if is_due(rule)
                    && self.header_matches(rule)
                    && self.flow_state_matches(rule)
                    && rule.packet_tests.iter().all(|&test| packet_holds(test, packet, frame))
                    && self.data_holds(
                        compiled,
                        Some(InspectedBytes::whole(payload)),
                        match_data.fields,
                    )
                {
                    self.apply_match(compiled, match_data, false, is_first || !is_header_only);
                }
            }
        }
        if questions.is_some_and(|it| it.has_unread()) {
            self.give_up_on_rest(App::Dns);
        }
    }
}
