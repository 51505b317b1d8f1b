//! The inspection of one packet: the rules for single packets, and the effects of any rule's match.

use super::compile::{CompiledRule, Frequency, RuleSet};
use super::evaluate::Evaluation;
use super::header_filter::FlowHeader;
use super::packet_tests::{self, packet_holds};
use super::prefilter::{Haystack, Hits};
use super::state::{FlowState, Phase};
use super::transaction::Progress;
use crate::common::app_layer::{App, Buffer, Fields, InspectedBytes};
use crate::ids::IdsShared;
use crate::ids::health::Limit;
use crate::ids::log::alert::Alert;
use crate::ids::log::lines::Lines;
use crate::ids::log::record::Record;
use crate::ids::network::Layers;
use crate::ids::rules::{Action, Counting, Rule, Threshold};
use netslice::wire::{FlowKey, protocol};
use netslice::{Context, Time};

/// Buffers that are reused for each packet, to avoid allocation.
#[derive(Default)]
pub struct Scratch {
    pub hits: Hits,
    pub rules: Vec<u32>,
    /// The rules on streams that the packet has matched by itself.
    pub matched_segment: Vec<u32>,
    pub text: Vec<u8>,
    pub transformed: [Vec<u8>; 2],
    /// The buffers of a datagram, and its rules.
    pub datagram: (Fields, Progress),
}

/// The context in which one packet's rules are evaluated.
pub struct Inspection<'a> {
    pub shared: &'a IdsShared,
    pub set: &'a RuleSet,
    pub cx: &'a mut Context,
    pub lines: &'a mut Lines,
    pub state: &'a mut FlowState,
    /// The packet, unless the flow is ending without one.
    pub packet: Option<&'a Layers<'a>>,
    /// The flow key in the direction of the inspected bytes.
    pub key: FlowKey,
    pub header: FlowHeader,
    pub to_client: bool,
    pub time: Time,
    /// The verdict on this packet: `Pass` suppresses further alerts, and `Drop` stops the packet.
    pub verdict: Action,
    /// Whether the `Drop` is because the packet could not be inspected.
    pub has_given_up: bool,
}

/// How a rule has matched.
#[derive(Clone, Copy)]
pub struct Match<'a> {
    pub payload: &'a [u8],
    /// Whether `pass` or `drop` holds for the rest of the flow.
    pub is_lasting: bool,
    pub may_alert: bool,
}

/// What the rules for single packets know of a packet's place in its flow.
#[derive(Clone, Copy)]
pub struct Turn {
    pub phase: Phase,
    pub is_first: bool,
}

impl<'a> Inspection<'a> {
    /// Tests the conditions that are constant for one direction of a flow.
    #[inline(always)]
    pub fn header_matches(&self, index: u32) -> bool {
        let decided = self.set.header_filters[index as usize].decide(&self.header);
        decided.unwrap_or_else(|| self.set.rules[index as usize].rule.header.holds(&self.key))
    }

    /// The same for a rule that also must not be for another protocol than the flow's.
    #[inline(always)]
    pub fn may_apply(&self, index: u32) -> bool {
        let filter = &self.set.header_filters[index as usize];
        self.state.phase.app.is_none_or(|app| app == App::Unknown || filter.allows(app))
            && self.header_matches(index)
    }

    /// Whether anything needs the application-layer parsers.
    #[inline]
    pub fn reads_apps(&self) -> bool {
        let settings = &self.shared.settings;
        self.set.reads_apps || settings.bypass || !settings.events.is_empty()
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
        let reads_app = |index: u32| {
            let chains = &self.set.rules[index as usize].rule.chains;
            chains.iter().any(|chain| chain.buffer.app() == Some(app))
        };
        let may_hide_drop =
            self.set.app_drops.iter().any(|&index| reads_app(index) && self.header_matches(index));
        self.give_up(Limit::Heads, may_hide_drop);
    }

    /// Tests the rule's conditions on the payload and on the packet's headers.
    pub fn data_holds(&mut self, compiled: &CompiledRule, payload: InspectedBytes<'_>) -> bool {
        let mut evaluation = Evaluation::new();
        let mut chains = compiled.rule.chains.iter().filter(|chain| !chain.buffer.is_field());
        let holds = chains.all(|chain| {
            let header =
                || packet_tests::header(chain.buffer, self.packet?).map(InspectedBytes::whole);
            let text = if chain.buffer == Buffer::Payload { Some(payload) } else { header() };
            text.is_some_and(|text| {
                !text.bytes.is_empty() && evaluation.chain_holds(&chain.steps, text)
            })
        });
        if !holds && evaluation.is_exhausted() {
            self.give_up_on_rule(&compiled.rule, compiled.decides_drop);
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

    /// The start of an event about the flow `key`, at this packet.
    pub fn record(&self, key: FlowKey) -> Record<'a> {
        let icmp = self
            .packet
            .and_then(packet_tests::icmp_header)
            .and_then(|it| it.first_chunk().copied());
        Record {
            packet: self.packet,
            app: self.state.phase.app,
            icmp,
            ..Record::new(key, self.time)
        }
    }

    /// Applies a match: changes flowbits, sets the verdict and sends the alert.
    pub fn apply_match(&mut self, compiled: &CompiledRule, found: Match<'_>) {
        let rule = &compiled.rule;
        if self.verdict == Action::Pass {
            return;
        }
        let is_repeat = !found.may_alert && compiled.frequency != Frequency::EachPacket;
        let changes = if is_repeat { &[] } else { &rule.changes[..] };
        for &change in changes {
            if !self.apply_change(change) {
                self.give_up(Limit::StreamMemory, compiled.decides_drop);
            }
        }
        if rule.filter.is_some_and(|filter| !self.passes_threshold(rule, filter)) {
            return;
        }
        let is_blocked = rule.action == Action::Drop && self.shared.is_inline();
        if is_blocked || (rule.action == Action::Pass && self.verdict != Action::Drop) {
            self.verdict = rule.action;
            if found.is_lasting {
                self.state.action.get_or_insert(rule.action);
            }
        }
        if found.may_alert
            && rule.action != Action::Pass
            && !rule.is_silent
            && rule.threshold.is_none_or(|it| self.passes_threshold(rule, it))
        {
            self.alert(compiled, found.payload, is_blocked);
        }
    }

    fn alert(&mut self, compiled: &CompiledRule, payload: &[u8], is_blocked: bool) {
        let settings = &self.shared.settings;
        let mut alert = Alert::new(self.record(self.key), &compiled.label);
        self.state.has_alerted = true;
        alert.is_blocked = is_blocked;
        alert.to_client = Some(self.to_client);
        alert.traffic = Some(&self.state.traffic).filter(|it| it.packets != [0; 2]);
        alert.summary = self.state.transactions.current(self.to_client);
        alert.has_fields = compiled.has_fields;
        alert.payload = settings.payload.then_some(payload);
        if settings.packet {
            alert.packet = self.packet.map(|packet| packet.frame);
        }
        alert.send(settings.alert_format(), self.lines, self.cx);
    }

    /// Runs the rules for single packets that `is_due` selects.
    #[inline]
    pub fn packet(
        &mut self,
        mut turn: Turn,
        is_due: impl Fn(&CompiledRule) -> bool,
        scratch: &mut Scratch,
    ) {
        let Some(packet) = self.packet else { return };
        let set = self.set;
        let is_tcp = packet.key.protocol() == protocol::TCP;
        let payload = if self.state.is_encrypted { &[] } else { packet.payload };
        scratch.rules.clear();
        if packet.key.protocol() == protocol::UDP && self.reads_apps() {
            self.read_datagram(payload, scratch);
            turn.phase.app = self.state.phase.app;
        }
        let Scratch { rules, hits, matched_segment, .. } = scratch;
        let direction = usize::from(self.to_client);
        let prefilter = if is_tcp { &set.segments[direction] } else { &set.datagrams };
        hits.list.clear();
        prefilter.scan(Haystack::at(0, payload), |rule| self.may_apply(rule), hits);
        rules.extend(hits.rules());
        rules.sort_unstable();
        let announced = std::mem::replace(&mut self.state.announced[direction], turn.phase.app);
        for &index in rules.iter() {
            let compiled @ CompiledRule { rule, .. } = &set.rules[index as usize];
            if self.header_matches(index)
                && is_due(compiled)
                && self.flow_state_matches(rule, turn.phase)
                && rule.packet_tests.iter().all(|&test| packet_holds(test, packet))
                && self.data_holds(compiled, InspectedBytes::whole(payload))
            {
                let may_alert = match compiled.frequency {
                    Frequency::EachPacket => true,
                    Frequency::OncePerDirection => turn.is_first,
                    Frequency::OncePerProtocol => announced != turn.phase.app,
                };
                self.apply_match(
                    compiled,
                    Match { payload, is_lasting: compiled.tries_segments && is_tcp, may_alert },
                );
                matched_segment.extend(compiled.tries_segments.then_some(index));
            }
        }
    }
}
