//! The rules for one direction of a TCP stream.
//!
//! New bytes get one pass for all patterns. A rule whose pattern is there becomes a candidate, and is
//! tried on the window whenever that grows, until it matches or its pattern has slid out.

use super::apps::{App, Fields, Found, Reader, Role, dns};
use super::compile::{Compiled, RuleSet};
use super::evaluate::{End, Text};
use super::health::Limit;
use super::inspect::{Evidence, Inspection, Scratch};
use super::matcher::LONGEST;
use super::window::{BLOCK, Window};
use netslice::cache::prefetch;
use std::ops::Range;

const MAX_CANDIDATES: usize = 4096;
/// The floor of a rule that has matched in this block of this message.
const MUTED: u64 = u64::MAX;

#[derive(Clone, Copy)]
struct Candidate {
    rule: u32,
    /// Whether its pattern has been seen, and all that it asks of the data is that.
    is_proven: bool,
    id: u64,
    /// The end of its pattern's last occurrence.
    seen: u64,
    /// It does not see what is before this, since it has matched there.
    floor: u64,
}

#[derive(Default)]
pub struct Stream {
    pub window: Window,
    /// Where the message began. One lasts until the other side sends data.
    origin: u64,
    /// In the order of their rules.
    candidates: Vec<Candidate>,
    reader: Option<Box<Reader>>,
    /// What it has taken of the memory for streams.
    pub charged: usize,
}

impl Stream {
    /// Takes the memory that it has grown by. If the cap does not allow that, it forgets all it has.
    #[inline]
    pub fn settle(&mut self, inspection: &mut Inspection<'_>) {
        let reader = self.reader.as_ref().map_or(0, |reader| reader.memory());
        let used =
            self.window.memory() + self.candidates.capacity() * size_of::<Candidate>() + reader;
        if used <= self.charged {
            return;
        } else if inspection.shared.memory.take(used - self.charged) {
            self.charged = used;
            return;
        }
        inspection.give_up(Limit::StreamMemory, inspection.set.has_drops);
        inspection.shared.memory.give_back(self.charged);
        let window = Window::starting_at(self.window.end);
        *self = Stream { window, origin: self.origin, ..Stream::default() };
    }

    /// Starts to load its candidates, and the page that new bytes go to.
    #[inline]
    pub fn prefetch(&self) {
        self.window.prefetch(self.window.end.saturating_sub(LONGEST as u64), 64);
        self.candidates.iter().step_by(2).take(8).for_each(prefetch);
    }

    /// Follows its candidates into another set of rules.
    #[cold]
    pub fn renumber(&mut self, set: &RuleSet) {
        self.candidates.retain_mut(|it| {
            set.by_id
                .get(&it.id)
                .map(|&rule| {
                    it.rule = rule;
                    it.is_proven = false;
                })
                .is_some()
        });
        self.candidates.sort_unstable_by_key(|it| it.rule);
    }

    #[inline]
    fn candidate(&mut self, rule: u32, inspection: &mut Inspection<'_>) -> Option<&mut Candidate> {
        let all = &mut self.candidates;
        let Compiled { rule: source, decides_drop, .. } = &inspection.set.rules[rule as usize];
        let place = all.partition_point(|it| it.rule < rule);
        if all.get(place).is_none_or(|it| it.rule != rule) {
            if !inspection.concerns(source) {
                return None;
            } else if all.len() == MAX_CANDIDATES {
                inspection.give_up_on_rule(source, *decides_drop);
                return None;
            }
            all.insert(
                place,
                Candidate { rule, is_proven: false, id: source.about.id(), seen: 0, floor: 0 },
            );
        }
        all.get_mut(place)
    }

    /// Notes the patterns that end in `piece`.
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
        if let Some(matcher) = &set.streams.matcher {
            let mut note = |rule: u32, from: u64, place: Range<usize>| {
                set.rules[rule as usize].prefetch();
                hits.push((rule, from + place.start as u64..from + place.end as u64));
            };
            let from = at.saturating_sub(LONGEST as u64 - 1).max(self.window.start);
            self.window.prefetch(from, piece.len());
            matcher.scan(piece, |rule, place| note(rule, at, place));

            let old = (at - from) as usize;
            let seam = &piece[..piece.len().min(LONGEST - 1)];
            text.clear();
            self.window.since(from).into_iter().chain([seam]).for_each(|part| text.extend(part));
            matcher.scan(text, |rule, place| {
                if place.start < old && place.end > old {
                    note(rule, from, place);
                }
            });
        }
        for (rule, place) in hits.drain(..) {
            set.rules[rule as usize].label.iter().step_by(64).for_each(prefetch);
            if let Some(candidate) = self.candidate(rule, inspection) {
                candidate.seen = candidate.seen.max(place.end);
                candidate.is_proven |=
                    set.rules[rule as usize].is_plain && place.start >= candidate.floor;
            }
        }
        for &rule in &set.streams.always {
            self.candidate(rule, inspection)
                .into_iter()
                .for_each(|it| it.seen = at + piece.len() as u64);
        }
    }

    /// Tries the candidates on the window with `piece` after it.
    #[inline]
    fn evaluate(
        &mut self,
        piece: &[u8],
        end: End,
        inspection: &mut Inspection<'_>,
        Scratch { text, .. }: &mut Scratch,
    ) {
        let set = inspection.set;
        let last = self.window.end + piece.len() as u64;
        let base = self.window.base(last);
        let fields = self.reader.as_ref().map(|reader| &reader.kept);
        let mut is_assembled = false;
        let mut may_go_on = true;
        // A match that changes a flowbit may be what an earlier candidate was waiting for.
        while std::mem::take(&mut may_go_on) {
            for candidate in
                self.candidates.iter_mut().filter(|it| it.floor < last && it.seen > it.floor)
            {
                let compiled @ Compiled { rule, floats, has_fields, .. } =
                    &set.rules[candidate.rule as usize];
                let mut holds_from = |from: u64, inspection: &mut Inspection<'_>| {
                    if !std::mem::replace(&mut is_assembled, true) {
                        text.clear();
                        self.window
                            .since(base)
                            .into_iter()
                            .chain([piece])
                            .for_each(|part| text.extend_from_slice(part));
                    }
                    let bytes = text.get((from - base) as usize..).unwrap_or_default();
                    let before = from.saturating_sub(self.origin) as i64;
                    from < last
                        && inspection.data_holds(
                            compiled,
                            Some(Text { bytes, before, end }),
                            fields,
                        )
                };
                let first = base.max(candidate.floor);
                let from = if *floats { first } else { first.max(self.origin) };
                if inspection.is_ripe(rule) && (candidate.is_proven || holds_from(from, inspection))
                {
                    candidate.floor = MUTED;
                    candidate.is_proven = false;
                    inspection.fire(
                        compiled,
                        Evidence { payload: piece, fields: fields.filter(|_| *has_fields) },
                        true,
                        true,
                    );
                    may_go_on |= !rule.bit_changes.is_empty();
                }
            }
        }
    }

    /// Rules that have matched may match again, in what follows.
    fn unmute(&mut self, base: u64, set: &RuleSet) {
        let end = self.window.end;
        self.candidates.retain_mut(|it| {
            let has_matched = it.floor == MUTED;
            it.floor = if has_matched { end } else { it.floor };
            it.is_proven &= it.seen > base;
            it.seen.max(it.floor) > base && !(has_matched && set.rules[it.rule as usize].has_fields)
        });
    }

    #[inline]
    fn slide(&mut self, inspection: &mut Inspection<'_>, scratch: &mut Scratch) {
        let base = self.window.base(self.window.end + 1);
        if self.origin < base && self.window.base(self.window.end) < base {
            self.evaluate(&[], End::Cut, inspection, scratch);
        }
        self.unmute(base, inspection.set);
    }

    /// The flow has changed.
    pub fn try_again(&mut self, inspection: &mut Inspection<'_>, scratch: &mut Scratch) {
        self.evaluate(&[], End::Open, inspection, scratch);
    }

    /// Decides what depends on where the message ends.
    pub fn end_message(&mut self, inspection: &mut Inspection<'_>, scratch: &mut Scratch) {
        if self.origin < self.window.end {
            self.evaluate(&[], End::Final, inspection, scratch);
            self.unmute(self.window.base(self.window.end), inspection.set);
            self.candidates
                .retain(|it| it.floor > 0 || inspection.set.rules[it.rule as usize].floats);
            // A flowbit that is set later says nothing about this message.
            for it in self
                .candidates
                .iter_mut()
                .filter(|it| !inspection.is_ripe(&inspection.set.rules[it.rule as usize].rule))
            {
                it.floor = self.window.end;
                it.is_proven = false;
            }
            self.origin = self.window.end;
            self.reader.iter_mut().for_each(|reader| reader.begin_message(inspection.to_client));
        }
    }

    /// Nothing before it is seen together with what follows.
    #[cold]
    pub fn skip_gap(&mut self, inspection: &mut Inspection<'_>, scratch: &mut Scratch) {
        let is_within_message = self.origin < self.window.end;
        self.evaluate(&[], End::Cut, inspection, scratch);
        self.candidates.clear();
        // Far enough on that no rule takes it for the start of a message.
        self.window.end += if is_within_message { 2 * BLOCK } else { 0 };
        self.window.start = self.window.end;
        self.reader.iter_mut().filter(|_| is_within_message).for_each(|reader| reader.lose_track());
        inspection.cx.count("stream_gaps", 1);
    }

    /// Makes candidates of the rules whose buffers match. They may still wait for the flow or the stream.
    fn take_unit(
        &mut self,
        app: App,
        end: u64,
        inspection: &mut Inspection<'_>,
        Scratch { rules, fields, .. }: &mut Scratch,
    ) {
        let set = inspection.set;
        inspection.facts.app.get_or_insert(app);
        self.candidates.retain(|it| !set.rules[it.rule as usize].has_fields);
        rules.clear();
        set.field_candidates(fields, rules);
        rules.retain(|&index| {
            let compiled = &set.rules[index as usize];
            inspection.concerns(&compiled.rule)
                && inspection.data_holds(compiled, None, Some(fields))
        });
        let kept =
            self.reader.as_mut().map(|reader| &mut reader.kept).filter(|_| !rules.is_empty());
        let Some(kept): Option<&mut Fields> = kept else { return };

        fields.copy_to(kept);
        rules.iter().for_each(|&rule| {
            self.candidate(rule, inspection).into_iter().for_each(|it| it.seen = end)
        });
    }

    /// Returns how much of `piece` to go on with: up to the end of a head, if there is one.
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
            self.reader.get_or_insert_default().read(piece, role, &mut scratch.fields);
        match found {
            Found::Nothing => {}
            Found::Unit(app) | Found::Part(app) => {
                if matches!(found, Found::Part(_)) {
                    inspection.give_up_on_rest(app);
                }
                // The rules that wait with the head before get their last try.
                if self
                    .candidates
                    .iter()
                    .any(|it| inspection.set.rules[it.rule as usize].has_fields)
                {
                    self.evaluate(&piece[..taken], End::Open, inspection, scratch);
                }
                self.take_unit(app, self.window.end + taken as u64, inspection, scratch);
            }
        }
        taken
    }

    #[inline]
    pub fn take(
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
            if inspection.set.reads_apps {
                len = self.read_apps(&bytes[..len], inspection, scratch);
            }
            let piece;
            (piece, bytes) = bytes.split_at(len);
            self.scan(piece, inspection, scratch);
            self.evaluate(piece, End::Open, inspection, scratch);
            self.window.push(piece);
        }
    }
}
