//! Runs the rules on one direction of a TCP stream.
//!
//! New bytes get one pass of the multi-pattern matcher. A rule whose fast pattern occurs becomes a
//! candidate. It is evaluated on the window whenever that grows, until it matches or its pattern
//! has slid out.

use super::compile::{CompiledRule, RuleSet};
use super::evaluate::{BufferEnd, InspectedBytes};
use super::inspect::{Inspection, MatchData, Scratch};
use super::mpm::LONGEST;
use super::window::{BLOCK, Window};
use crate::ids::app_layer::{App, AppParser, Found, Role, dns};
use crate::ids::health::Limit;
use netslice::cache::prefetch;
use std::ops::Range;

const MAX_CANDIDATES: usize = 4096;
/// The `floor` of a rule that has already matched in this block of this message.
const ALREADY_MATCHED: u64 = u64::MAX;

/// A rule whose fast pattern has occurred in the window.
#[derive(Clone, Copy)]
struct Candidate {
    /// The rule's index in the current rule set.
    rule: u32,
    /// Whether the fast pattern alone has satisfied the rule's conditions on the data.
    is_matched_by_mpm: bool,
    /// The rule's `gid` and `sid`, which outlast a reload.
    id: u64,
    /// The stream position at which the pattern's last occurrence ends.
    pattern_end: u64,
    /// The rule does not see the bytes before this position, since it has already matched there.
    floor: u64,
}

#[derive(Default)]
pub struct Stream {
    pub window: Window,
    /// The position at which the current message began. A message lasts until the other side sends
    /// data.
    message_start: u64,
    /// The candidates, sorted by rule index.
    candidates: Vec<Candidate>,
    parser: Option<Box<AppParser>>,
    /// The bytes that the stream has taken from the memcap.
    pub charged: usize,
}

impl Stream {
    /// Charges the stream's growth to the memcap. If the memcap is exhausted, discards the stream's
    /// state.
    #[inline]
    pub fn charge_memory(&mut self, inspection: &mut Inspection<'_>) {
        let parser = self.parser.as_ref().map_or(0, |parser| parser.memory());
        let used =
            self.window.memory() + self.candidates.capacity() * size_of::<Candidate>() + parser;
        if used <= self.charged {
            return;
        }
        if inspection.shared.memory.take(used - self.charged) {
            self.charged = used;
            return;
        }
        inspection.give_up(Limit::StreamMemory, inspection.set.has_drops);
        inspection.shared.memory.give_back(self.charged);
        let window = Window::starting_at(self.window.end);
        *self = Stream { window, message_start: self.message_start, ..Stream::default() };
    }

    /// Prefetches the candidates, and the part of the window that new bytes go to.
    #[inline]
    pub fn prefetch(&self) {
        self.window.prefetch(self.window.end.saturating_sub(LONGEST as u64), 64);
        self.candidates.iter().step_by(2).take(8).for_each(prefetch);
    }

    /// Maps the candidates to the indices of a reloaded rule set.
    #[cold]
    pub fn renumber(&mut self, set: &RuleSet) {
        self.candidates.retain_mut(|candidate| {
            let Some(&rule) = set.by_id.get(&candidate.id) else { return false };
            candidate.rule = rule;
            candidate.is_matched_by_mpm = false;
            true
        });
        self.candidates.sort_unstable_by_key(|it| it.rule);
    }

    /// Finds or adds the candidate for `rule`. Returns `None` if the rule's header does not match,
    /// or if there is no room.
    #[inline]
    fn candidate(&mut self, rule: u32, inspection: &mut Inspection<'_>) -> Option<&mut Candidate> {
        let all = &mut self.candidates;
        let CompiledRule { rule: source, decides_drop, .. } = &inspection.set.rules[rule as usize];
        let place = all.partition_point(|it| it.rule < rule);
        if all.get(place).is_none_or(|it| it.rule != rule) {
            if !inspection.header_matches(source) {
                return None;
            }
            if all.len() == MAX_CANDIDATES {
                inspection.give_up_on_rule(source, *decides_drop);
                return None;
            }
            all.insert(
                place,
                Candidate {
                    rule,
                    is_matched_by_mpm: false,
                    id: source.info.id(),
                    pattern_end: 0,
                    floor: 0,
                },
            );
        }
        all.get_mut(place)
    }

    /// Makes candidates of the rules whose fast pattern ends in `piece`.
    #[inline]
    fn scan(
        &mut self,
        piece: &[u8],
        inspection: &mut Inspection<'_>,
        Scratch { hits, text, .. }: &mut Scratch,
    ) {
        let set = inspection.set;
        let at = self.window.end;
        hits.clear();
        if let Some(mpm) = &set.streams.mpm {
            let mut note = |rule: u32, from: u64, place: Range<usize>| {
                set.rules[rule as usize].prefetch();
                hits.push((rule, from + place.start as u64..from + place.end as u64));
            };
            let from = at.saturating_sub(LONGEST as u64 - 1).max(self.window.start);
            self.window.prefetch(from, piece.len());
            mpm.scan(piece, |rule, place| note(rule, at, place));

            // A second scan finds the patterns that span the old bytes and the new.
            let old = (at - from) as usize;
            let seam = &piece[..piece.len().min(LONGEST - 1)];
            text.clear();
            self.window.copy_since(from, text);
            text.extend_from_slice(seam);
            mpm.scan(text, |rule, place| {
                if place.start < old && place.end > old {
                    note(rule, from, place);
                }
            });
        }
        for (rule, place) in hits.drain(..) {
            set.rules[rule as usize].label.iter().step_by(64).for_each(prefetch);
            if let Some(candidate) = self.candidate(rule, inspection) {
                candidate.pattern_end = candidate.pattern_end.max(place.end);
                candidate.is_matched_by_mpm |=
                    set.rules[rule as usize].is_pattern_only && place.start >= candidate.floor;
            }
        }
        for &rule in &set.streams.always {
            if let Some(candidate) = self.candidate(rule, inspection) {
                candidate.pattern_end = at + piece.len() as u64;
            }
        }
    }

    /// Evaluates the candidates on the window followed by `piece`.
    #[inline]
    fn evaluate(
        &mut self,
        piece: &[u8],
        end: BufferEnd,
        inspection: &mut Inspection<'_>,
        Scratch { text, .. }: &mut Scratch,
    ) {
        let set = inspection.set;
        let last = self.window.end + piece.len() as u64;
        let base = self.window.base(last);
        let fields = self.parser.as_ref().map(|parser| &parser.kept);
        let mut is_assembled = false;
        let mut needs_another_pass = true;
        // A match that changes a flowbit may be what an earlier candidate was waiting for.
        while std::mem::take(&mut needs_another_pass) {
            for candidate in
                self.candidates.iter_mut().filter(|it| it.floor < last && it.pattern_end > it.floor)
            {
                let compiled @ CompiledRule { rule, is_unanchored, has_fields, .. } =
                    &set.rules[candidate.rule as usize];
                let mut holds_from = |from: u64, inspection: &mut Inspection<'_>| {
                    // The window is copied into one slice only when a rule needs it.
                    if !is_assembled {
                        is_assembled = true;
                        text.clear();
                        self.window.copy_since(base, text);
                        text.extend_from_slice(piece);
                    }
                    let bytes = text.get((from - base) as usize..).unwrap_or_default();
                    let before = from.saturating_sub(self.message_start) as i64;
                    from < last
                        && inspection.data_holds(
                            compiled,
                            Some(InspectedBytes { bytes, before, end }),
                            fields,
                        )
                };
                let first = base.max(candidate.floor);
                let from = if *is_unanchored { first } else { first.max(self.message_start) };
                if inspection.flow_state_matches(rule)
                    && (candidate.is_matched_by_mpm || holds_from(from, inspection))
                {
                    candidate.floor = ALREADY_MATCHED;
                    candidate.is_matched_by_mpm = false;
                    let fields = if *has_fields { fields } else { None };
                    inspection.apply_match(
                        compiled,
                        MatchData { payload: piece, fields },
                        true,
                        true,
                    );
                    needs_another_pass |= !rule.bit_changes.is_empty();
                }
            }
        }
    }

    /// Lets rules that have matched match again in later bytes, and drops the candidates before
    /// `base`.
    fn rearm(&mut self, base: u64, set: &RuleSet) {
        let end = self.window.end;
        self.candidates.retain_mut(|it| {
            let has_matched = it.floor == ALREADY_MATCHED;
            if has_matched {
                it.floor = end;
            }
            it.is_matched_by_mpm &= it.pattern_end > base;
            it.pattern_end.max(it.floor) > base
                && !(has_matched && set.rules[it.rule as usize].has_fields)
        });
    }

    /// Moves the window on by one block, after deciding the rules that wait on the bytes that
    /// leave.
    #[inline]
    fn slide(&mut self, inspection: &mut Inspection<'_>, scratch: &mut Scratch) {
        let base = self.window.base(self.window.end + 1);
        if self.message_start < base && self.window.base(self.window.end) < base {
            self.evaluate(&[], BufferEnd::Cut, inspection, scratch);
        }
        self.rearm(base, inspection.set);
    }

    /// Evaluates the candidates again after the flow's state has changed.
    pub fn try_again(&mut self, inspection: &mut Inspection<'_>, scratch: &mut Scratch) {
        self.evaluate(&[], BufferEnd::Open, inspection, scratch);
    }

    /// Ends the current message, and decides the rules that depend on where it ends.
    pub fn end_message(&mut self, inspection: &mut Inspection<'_>, scratch: &mut Scratch) {
        if self.message_start < self.window.end {
            self.evaluate(&[], BufferEnd::Final, inspection, scratch);
            self.rearm(self.window.base(self.window.end), inspection.set);
            self.candidates
                .retain(|it| it.floor > 0 || inspection.set.rules[it.rule as usize].is_unanchored);
            // A flowbit that is set later says nothing about this message.
            for it in self.candidates.iter_mut().filter(|it| {
                !inspection.flow_state_matches(&inspection.set.rules[it.rule as usize].rule)
            }) {
                it.floor = self.window.end;
                it.is_matched_by_mpm = false;
            }
            self.message_start = self.window.end;
            if let Some(parser) = &mut self.parser {
                parser.begin_message(inspection.to_client);
            }
        }
    }

    /// Skips missing bytes. No rule sees the bytes before the gap together with those after it.
    #[cold]
    pub fn skip_gap(&mut self, inspection: &mut Inspection<'_>, scratch: &mut Scratch) {
        let is_within_message = self.message_start < self.window.end;
        self.evaluate(&[], BufferEnd::Cut, inspection, scratch);
        self.candidates.clear();
        if is_within_message {
            // Jump far enough that no rule takes the next byte for the start of a message.
            self.window.end += 2 * BLOCK;
            if let Some(parser) = &mut self.parser {
                parser.lose_track();
            }
        }
        self.window.start = self.window.end;
        inspection.cx.count("stream_gaps", 1);
    }

    /// Makes candidates of the rules that match the buffers of a parsed HTTP head, DNS query or
    /// ClientHello. They may still wait for conditions on the flow or the payload.
    fn add_buffer_candidates(
        &mut self,
        app: App,
        end: u64,
        inspection: &mut Inspection<'_>,
        Scratch { rules, fields, .. }: &mut Scratch,
    ) {
        let set = inspection.set;
        inspection.state.app.get_or_insert(app);
        self.candidates.retain(|it| !set.rules[it.rule as usize].has_fields);
        rules.clear();
        set.field_candidates(fields, rules);
        rules.retain(|&index| {
            let compiled = &set.rules[index as usize];
            inspection.header_matches(&compiled.rule)
                && inspection.data_holds(compiled, None, Some(fields))
        });
        if rules.is_empty() {
            return;
        }
        let Some(parser) = &mut self.parser else { return };
        fields.copy_to(&mut parser.kept);
        for &rule in rules.iter() {
            if let Some(candidate) = self.candidate(rule, inspection) {
                candidate.pattern_end = end;
            }
        }
    }

    /// Feeds `piece` to the application-layer parser. Returns how many bytes that took, which is
    /// fewer if a head ends within `piece`.
    fn read_apps(
        &mut self,
        piece: &[u8],
        inspection: &mut Inspection<'_>,
        scratch: &mut Scratch,
    ) -> usize {
        let server = if inspection.to_client {
            inspection.key.source()
        } else {
            inspection.key.destination()
        };
        let role = Role { is_server: inspection.to_client, is_dns: server.port() == dns::PORTS[0] };
        let (taken, found) =
            self.parser.get_or_insert_default().read(piece, role, &mut scratch.fields);
        match found {
            Found::Nothing => {}
            Found::Unit(app) | Found::Part(app) => {
                if matches!(found, Found::Part(_)) {
                    inspection.give_up_on_rest(app);
                }
                // The candidates of the previous head get their last try.
                if self
                    .candidates
                    .iter()
                    .any(|it| inspection.set.rules[it.rule as usize].has_fields)
                {
                    self.evaluate(&piece[..taken], BufferEnd::Open, inspection, scratch);
                }
                self.add_buffer_candidates(
                    app,
                    self.window.end + taken as u64,
                    inspection,
                    scratch,
                );
            }
        }
        taken
    }

    /// Appends in-order bytes to the stream, and inspects them block by block.
    #[inline]
    pub fn append(
        &mut self,
        mut bytes: &[u8],
        inspection: &mut Inspection<'_>,
        scratch: &mut Scratch,
    ) {
        while !bytes.is_empty() {
            let filled = self.window.end % BLOCK;
            if filled == 0 && !self.candidates.is_empty() {
                self.slide(inspection, scratch);
            }
            let mut len = bytes.len().min((BLOCK - filled) as usize);
            if inspection.set.reads_apps || inspection.shared.settings.bypass {
                len = self.read_apps(&bytes[..len], inspection, scratch);
            }
            let piece;
            (piece, bytes) = bytes.split_at(len);
            self.scan(piece, inspection, scratch);
            self.evaluate(piece, BufferEnd::Open, inspection, scratch);
            self.window.push(piece);
        }
    }
}
