//! Runs the rules on one direction of a TCP stream.
//!
//! New bytes get one pass of the multi-pattern matcher. A rule whose fast pattern occurs becomes a
//! candidate. It is evaluated on the window whenever that grows, until it matches or its pattern
//! has slid out.

use super::compile::{CompiledRule, RuleSet};
use super::inspect::{Inspection, Match, Scratch};
use super::mpm::LONGEST;
use super::prefilter::Haystack;
use super::transaction::Progress;
use super::window::{BLOCK, Window};
use crate::common::app_layer::{App, AppParser, Buffer, BufferEnd, Found, InspectedBytes, Role};
use crate::ids::health::Limit;
use crate::ids::rules::Scope;
use netslice::cache::prefetch;

const MAX_CANDIDATES: usize = 4096;
/// The `floor` of a rule that has already matched in this block of this message.
const ALREADY_MATCHED: u64 = u64::MAX;

/// A rule whose fast pattern has occurred in the window.
#[derive(Clone, Copy)]
struct Candidate {
    /// The rule's index in the current rule set.
    rule: u32,
    /// Whether the rule's conditions on the data are known to hold, as by its fast pattern alone.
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
    /// The rules that may not alert again before the next block, or the next request or response.
    alerted: Vec<u32>,
    parser: Option<Box<(AppParser, Progress)>>,
    /// The bytes that the stream has taken from the memcap.
    pub charged: usize,
    /// Whether it is only the payload of a reset.
    is_reset: bool,
}

/// Whether each message is a request or a response, in which a rule may alert anew.
fn has_short_messages(inspection: &Inspection<'_>) -> bool {
    matches!(inspection.state.phase.app, Some(App::Http | App::Dns))
}

impl Stream {
    /// Charges the stream's growth to the memcap. If the memcap is exhausted, discards the stream's
    /// state.
    #[inline]
    pub fn charge_memory(&mut self, inspection: &mut Inspection<'_>) {
        let parser = self.parser.as_ref().map_or(0, |it| it.0.memory() + it.1.memory());
        let used = self.window.memory()
            + self.candidates.capacity() * size_of::<Candidate>()
            + size_of_val(&self.alerted[..])
            + parser;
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
        self.alerted.clear();
        if let Some((parser, progress)) = self.parser.as_deref_mut() {
            progress.renumber(&mut parser.message.fields);
        }
    }

    /// Finds or adds the candidate for `rule`. Returns `None` if the rule's header does not match,
    /// or if there is no room.
    #[inline]
    fn candidate(&mut self, rule: u32, inspection: &mut Inspection<'_>) -> Option<&mut Candidate> {
        let all = &mut self.candidates;
        let CompiledRule { rule: source, decides_drop, .. } = &inspection.set.rules[rule as usize];
        let place = all.partition_point(|it| it.rule < rule);
        if all.get(place).is_none_or(|it| it.rule != rule) {
            if !inspection.may_apply(rule) || (self.is_reset && source.scope == Scope::Streams) {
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
        // The last old bytes come along, for the patterns that begin in them.
        let from = at.saturating_sub(LONGEST as u64 - 1).max(self.window.start);
        text.clear();
        self.window.copy_since(from, text);
        let old = text.len();
        text.extend_from_slice(piece);
        let haystack =
            Haystack { bytes: text, old, position: from as i64 - self.message_start as i64 };
        hits.list.clear();
        let prefilter = &set.streams[usize::from(inspection.to_client)];
        prefilter.scan(haystack, |rule| inspection.may_apply(rule), hits);
        for (rule, place) in &hits.list {
            if let Some(candidate) = self.candidate(*rule, inspection) {
                candidate.pattern_end = candidate.pattern_end.max(from + place.end as u64);
                let is_new = from + place.start as u64 >= candidate.floor;
                candidate.is_matched_by_mpm |= is_new && set.rules[*rule as usize].is_pattern_only;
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
                        && inspection.data_holds(compiled, InspectedBytes { bytes, before, end })
                };
                let first = base.max(candidate.floor);
                let from = if *is_unanchored { first } else { first.max(self.message_start) };
                if inspection.flow_state_matches(rule, inspection.state.phase)
                    && (candidate.is_matched_by_mpm || holds_from(from, inspection))
                {
                    candidate.floor = ALREADY_MATCHED;
                    candidate.is_matched_by_mpm = false;
                    let may_alert = *has_fields || !self.alerted.contains(&candidate.rule);
                    self.alerted.extend((may_alert && !has_fields).then_some(candidate.rule));
                    inspection.apply_match(
                        compiled,
                        Match { payload: piece, is_lasting: true, may_alert },
                    );
                    needs_another_pass |= !rule.changes.is_empty();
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
        self.alerted.clear();
    }

    /// Takes the rules that a segment has matched by itself. As in Suricata, a passive detector lets the
    /// stream alert again only in its first message, and in those of HTTP and DNS.
    #[inline]
    pub fn note_segment_matches(&mut self, rules: &[u32], inspection: &Inspection<'_>) {
        let alerts_again = self.message_start == 0 || has_short_messages(inspection);
        if inspection.shared.is_inline() || !alerts_again {
            for rule in rules {
                if !self.alerted.contains(rule) {
                    self.alerted.push(*rule);
                }
            }
        }
    }

    /// Evaluates the candidates again after the flow's state has changed.
    pub fn try_again(&mut self, inspection: &mut Inspection<'_>, scratch: &mut Scratch) {
        self.evaluate(&[], BufferEnd::Open, inspection, scratch);
    }

    /// Called when the other end sends data.
    #[inline]
    pub fn end_turn(&mut self, inspection: &mut Inspection<'_>, scratch: &mut Scratch) {
        if self.message_start < self.window.end {
            self.tell_parser(AppParser::end_turn, inspection, scratch);
            self.end_message(inspection, scratch);
        }
    }

    /// Called when no more bytes will come.
    pub fn end(&mut self, inspection: &mut Inspection<'_>, scratch: &mut Scratch) {
        self.tell_parser(|parser, role| parser.finish(BufferEnd::Final, role), inspection, scratch);
        self.end_message(inspection, scratch);
    }

    /// Ends the current message, and decides the rules that depend on where it ends.
    fn end_message(&mut self, inspection: &mut Inspection<'_>, scratch: &mut Scratch) {
        if self.message_start < self.window.end {
            self.evaluate(&[], BufferEnd::Final, inspection, scratch);
            self.rearm(self.window.base(self.window.end), inspection.set);
            self.candidates
                .retain(|it| it.floor > 0 || inspection.set.rules[it.rule as usize].is_unanchored);
            // A flowbit that is set later says nothing about this message.
            for it in self.candidates.iter_mut().filter(|it| {
                !inspection.flow_state_matches(
                    &inspection.set.rules[it.rule as usize].rule,
                    inspection.state.phase,
                )
            }) {
                it.floor = self.window.end;
                it.is_matched_by_mpm = false;
            }
            self.message_start = self.window.end;
            if has_short_messages(inspection) {
                self.alerted.clear();
            }
        }
    }

    /// Skips missing bytes. No rule sees the bytes before the gap together with those after it.
    #[cold]
    pub fn skip_gap(&mut self, inspection: &mut Inspection<'_>, scratch: &mut Scratch) {
        let is_within_message = self.message_start < self.window.end;
        self.tell_parser(|parser, role| parser.finish(BufferEnd::Cut, role), inspection, scratch);
        self.evaluate(&[], BufferEnd::Cut, inspection, scratch);
        self.candidates.clear();
        self.alerted.clear();
        if is_within_message {
            // Jump far enough that no rule takes the next byte for the start of a message.
            self.window.end += 2 * BLOCK;
        } else {
            self.tell_parser(AppParser::end_turn, inspection, scratch);
        }
        self.window.start = self.window.end;
        inspection.cx.count("stream_gaps", 1);
    }

    /// Makes candidates of the rules whose buffers match what the parser has found in `piece`. They may
    /// still wait for conditions on the flow or the payload.
    fn take_found(
        &mut self,
        found: Found,
        piece: &[u8],
        inspection: &mut Inspection<'_>,
        scratch: &mut Scratch,
    ) {
        let set = inspection.set;
        let has_fields = |it: &Candidate| set.rules[it.rule as usize].has_fields;
        if found.begins.is_some() && self.candidates.iter().any(has_fields) {
            // The candidates of the previous transaction get their last try.
            self.evaluate(piece, BufferEnd::Open, inspection, scratch);
            self.candidates.retain(|it| !has_fields(it));
        }
        let Some(mut reading) = self.parser.take() else { return };
        let (message, progress) = (&mut reading.0.message, &mut reading.1);
        let raw = message.collected.get(2..).unwrap_or_default();
        inspection.take_found(found, (&mut message.fields, progress), raw, scratch);
        let end = self.window.end + piece.len() as u64;
        for &rule in &scratch.rules {
            let compiled = &set.rules[rule as usize];
            // By the end of a body, most of its message has left the window.
            let kept = [Buffer::RawHead, Buffer::RequestBody, Buffer::FileData].into_iter();
            let mut kept = kept.flat_map(|it| message.fields.all(it));
            let holds = |text| {
                inspection.data_holds(compiled, InspectedBytes { end: BufferEnd::Open, ..text })
            };
            let is_matched = compiled.rule.payload_steps().is_none()
                || (compiled.has_late_fields && kept.any(holds));
            if let Some(candidate) = self.candidate(rule, inspection) {
                *candidate = Candidate {
                    pattern_end: end,
                    floor: 0,
                    is_matched_by_mpm: is_matched,
                    ..*candidate
                };
            }
        }
        inspection.conclude(found, message.body_len);
        self.parser = Some(reading);
    }

    /// Tells the parser of something other than new bytes.
    fn tell_parser(
        &mut self,
        tell: impl FnOnce(&mut AppParser, Role) -> Found,
        inspection: &mut Inspection<'_>,
        scratch: &mut Scratch,
    ) {
        let Some((parser, _)) = self.parser.as_deref_mut() else { return };
        let found = tell(parser, inspection.role());
        if found.is_anything() {
            self.take_found(found, &[], inspection, scratch);
            self.evaluate(&[], BufferEnd::Open, inspection, scratch);
        }
    }

    /// Feeds `piece` to the application-layer parser. Returns how many bytes that took, which is
    /// fewer if it finds something within `piece`.
    fn read_apps(
        &mut self,
        piece: &[u8],
        inspection: &mut Inspection<'_>,
        scratch: &mut Scratch,
    ) -> usize {
        let (parser, _) = &mut **self.parser.get_or_insert_default();
        parser.message.fields.wanted = inspection.set.wanted;
        let (taken, found) = parser.read(piece, inspection.role());
        let app = parser.message.app.take();
        if found.is_anything() {
            self.take_found(found, &piece[..taken], inspection, scratch);
        }
        // A head that asks for HTTP/2 is itself still HTTP/1.
        if app == Some(App::Http2) {
            self.evaluate(&piece[..taken], BufferEnd::Open, inspection, scratch);
        }
        app.into_iter().for_each(|app| inspection.recognise(app));
        taken
    }

    /// Inspects a segment that has no place in its stream. No application ever gets the data of a reset.
    #[cold]
    pub fn inspect_apart(
        payload: &[u8],
        is_reset: bool,
        inspection: &mut Inspection<'_>,
        scratch: &mut Scratch,
    ) {
        let mut stream = Stream { is_reset, ..Stream::default() };
        stream.append(payload, inspection, scratch);
        stream.end(inspection, scratch);
    }

    /// Appends in-order bytes to the stream, and inspects them block by block.
    #[inline]
    pub fn append(
        &mut self,
        mut bytes: &[u8],
        inspection: &mut Inspection<'_>,
        scratch: &mut Scratch,
    ) {
        while !bytes.is_empty() && !inspection.state.is_encrypted {
            let filled = self.window.end % BLOCK;
            if filled == 0 && self.window.end > 0 {
                self.slide(inspection, scratch);
            }
            let mut len = bytes.len().min((BLOCK - filled) as usize);
            if inspection.reads_apps() && !self.is_reset {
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
