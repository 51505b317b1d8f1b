//! Evaluates a rule's steps (`content`, `pcre`, `byte_test` and so on) on bytes of which more may
//! follow.
//!
//! A step that further bytes could overturn does not hold yet. A match is therefore final, however
//! the stream is segmented.

use super::window::BLOCK;
use crate::ids::rules::{
    Content, Field, Flags, Number, Operator, Origin, PacketTest, Regex, Step, VARIABLES,
};
use netslice::wire::{Packet, protocol};
use regex_automata::Input;

/// A rule's budget beyond one linear pass. Backtracking to later matches multiplies the steps, so
/// they need a limit.
const SPARE_STEPS: usize = 3000;
/// Searching this many bytes counts as a step.
const STRIDE: usize = 64;
/// The cost in steps of searching a stream's whole window.
const WINDOW_SEARCH: usize = 2 * BLOCK as usize / STRIDE;
/// How many contents of a rule memoise their failures.
const MEMOS: usize = 8;

/// What follows the inspected bytes.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum BufferEnd {
    /// More bytes may follow.
    Open,
    /// More bytes follow, but the window moves on, so these will not be seen together again.
    Cut,
    /// The packet or message ends here.
    Final,
}

/// The bytes that a rule is evaluated on.
#[derive(Clone, Copy)]
pub struct InspectedBytes<'a> {
    pub bytes: &'a [u8],
    /// How many bytes of the message precede `bytes`.
    pub before: i64,
    pub end: BufferEnd,
}

impl<'a> InspectedBytes<'a> {
    pub fn whole(bytes: &'a [u8]) -> Self {
        InspectedBytes { bytes, before: 0, end: BufferEnd::Final }
    }

    fn len(&self) -> i64 {
        self.bytes.len() as i64
    }

    fn clip(&self, at: i64) -> usize {
        at.clamp(0, self.len()) as usize
    }
}

/// The state of one rule's evaluation.
pub struct Evaluation {
    /// The values of `byte_extract`.
    variables: [u64; VARIABLES],
    /// The steps that are left.
    budget: usize,
    failures: [Option<Failure>; MEMOS],
}

/// A range in which a content need not be tried again, while the variables stay the same.
#[derive(Clone, Copy)]
struct Failure {
    /// The number of steps after the content, which identifies it.
    steps_after: usize,
    /// No match that starts in `from..to` lets those steps hold.
    from: usize,
    to: usize,
}

/// The cost of trying all of `steps` once at each of `len` bytes.
fn linear_pass(steps: &[Step], len: usize) -> usize {
    let is_search = |step: &&Step| matches!(step, Step::Content(_) | Step::Regex(_));
    // A first content goes on from its last match, so it reads each byte once.
    let is_content_first = matches!(steps.first(), Some(Step::Content(_)));
    let searches = steps.iter().filter(is_search).count() - usize::from(is_content_first);
    (len + 1).saturating_mul(steps.len() + 1 + searches * WINDOW_SEARCH)
}

/// Whether a step in `rest` is relative to the current cursor.
fn is_followed(rest: &[Step]) -> bool {
    rest.iter().take_while(|step| step.is_relative() || !step.moves_cursor()).any(Step::is_relative)
}

fn find(content: &Content, bytes: &[u8]) -> Option<usize> {
    let needle = content.finder.needle();
    if !content.nocase {
        return content.finder.find(bytes);
    }
    let mut starts =
        memchr::memchr2_iter(needle[0].to_ascii_lowercase(), needle[0].to_ascii_uppercase(), bytes);
    starts.find(|&at| {
        bytes.get(at..at + needle.len()).is_some_and(|there| there.eq_ignore_ascii_case(needle))
    })
}

/// Parses a number as `strtoull` does, and returns it with the count of bytes used.
fn text_number(bytes: &[u8], radix: u32) -> Option<(u64, usize)> {
    let text = bytes.trim_ascii_start();
    let (radix, digits) = match (radix, text) {
        (0 | 16, [b'0', b'x' | b'X', digits @ ..])
            if digits.first().is_some_and(u8::is_ascii_hexdigit) =>
        {
            (16, digits)
        }
        (0, [b'0', ..]) => (8, text),
        (0, _) => (10, text),
        _ => (radix, text),
    };
    let len = digits.iter().take_while(|&&byte| char::from(byte).is_digit(radix)).count();
    let value = u64::from_str_radix(str::from_utf8(&digits[..len]).ok()?, radix).ok()?;
    Some((value, bytes.len() - digits.len() + len))
}

impl Evaluation {
    pub fn new() -> Self {
        Evaluation { variables: [0; VARIABLES], budget: SPARE_STEPS, failures: [None; MEMOS] }
    }

    pub fn is_exhausted(&self) -> bool {
        self.budget == 0
    }

    /// Whether all the steps for one buffer hold.
    pub fn chain_holds(&mut self, steps: &[Step], text: InspectedBytes<'_>) -> bool {
        self.budget = SPARE_STEPS.saturating_add(linear_pass(steps, text.bytes.len()));
        self.failures = [None; MEMOS];
        self.holds(steps, text, 0)
    }

    fn charge_search(&mut self, len: usize) {
        self.budget = self.budget.saturating_sub(len / STRIDE);
    }

    fn value(&self, number: Number) -> i64 {
        match number {
            Number::Is(value) => value,
            Number::Variable(index) => self.variables[index] as i64,
        }
    }

    /// The value of `number`, clamped so that adding it to a position cannot overflow.
    fn distance(&self, number: Number) -> i64 {
        if let Number::Is(value) = number {
            value
        } else {
            (self.value(number) as u64).min(1 << 40) as i64
        }
    }

    /// Turns an offset that is relative to the cursor, or to the message's start, into an index.
    fn place(
        &self,
        number: Number,
        relative: bool,
        text: InspectedBytes<'_>,
        cursor: usize,
    ) -> i64 {
        self.distance(number) + if relative { cursor as i64 } else { -text.before }
    }

    /// Reads the number that `field` describes, and returns it with the position after it.
    fn read(&self, field: &Field, text: InspectedBytes<'_>, cursor: usize) -> Option<(u64, usize)> {
        let at = usize::try_from(self.place(field.offset, field.relative, text, cursor)).ok()?;
        let rest = text.bytes.get(at..)?;
        let (value, len) = match (field.radix, field.len) {
            (Some(radix), 0) => text_number(rest, radix)
                .filter(|it| it.1 < rest.len() || text.end == BufferEnd::Final)?,
            (Some(radix), len) => text_number(rest.get(..len)?, radix)?,
            (None, len) => {
                let bytes = rest.get(..len)?.iter();
                let join = |value: u64, byte: &u8| value << 8 | u64::from(*byte);
                let value = if field.little_endian {
                    bytes.rev().fold(0, join)
                } else {
                    bytes.fold(0, join)
                };
                (value, len)
            }
        };
        let value =
            ((value & field.mask) >> field.mask.trailing_zeros()).checked_mul(field.multiplier)?;
        Some((value.checked_next_multiple_of(field.align)?, at + len))
    }

    /// Whether `content` matches at some position from which `rest` holds too.
    fn content(
        &mut self,
        content: &Content,
        rest: &[Step],
        text: InspectedBytes<'_>,
        cursor: usize,
    ) -> bool {
        let len = content.finder.needle().len();
        let start =
            self.place(content.start.unwrap_or(Number::Is(0)), content.relative, text, cursor);
        let end = content.len.map(|len| start + self.distance(len));
        let mut from = text.clip(start);
        let to = text.clip(end.unwrap_or(i64::MAX));
        if content.at_end {
            from = from.max(text.bytes.len().saturating_sub(len));
        }
        let next = |from: usize| Some(from + find(content, text.bytes.get(from..to)?)?);
        if content.at_end && text.end != BufferEnd::Final {
            return false;
        }
        if content.negated {
            let is_all_there = match end {
                Some(end) => {
                    (end <= text.len() || text.end == BufferEnd::Final)
                        && (start >= 0 || text.before == 0)
                }
                None => text.end != BufferEnd::Open,
            };
            if !is_all_there || self.is_exhausted() {
                return false;
            }
            let found = next(from);
            self.charge_search(found.unwrap_or(to).saturating_sub(from));
            return found.is_none() && self.holds(rest, text, cursor);
        }
        let memo = rest.len() % MEMOS;
        let mut failure = Failure { steps_after: rest.len(), from, to: from };
        if let Some(known) = self.failures[memo]
            && known.steps_after == rest.len()
            && (known.from..=known.to).contains(&from)
        {
            failure = known;
            from = known.to;
        }
        while !self.is_exhausted() {
            let found = next(from);
            self.charge_search(found.unwrap_or(to).saturating_sub(from));
            let Some(at) = found else { break };
            if self.holds(rest, text, at + len) {
                return true;
            }
            if !is_followed(rest) {
                break;
            }
            from = at + 1;
        }
        failure.to = failure.to.max((to + 1).saturating_sub(len));
        self.failures[memo] = Some(failure);
        false
    }

    /// Whether `regex` matches at some position from which `rest` holds too.
    fn regex(
        &mut self,
        regex: &Regex,
        rest: &[Step],
        text: InspectedBytes<'_>,
        cursor: usize,
    ) -> bool {
        let base = if regex.relative { cursor } else { 0 };
        // With a byte before the search, `^` knows that this is not the start.
        let mut from = usize::from(!regex.relative && regex.is_anchored && text.before > 0);
        let bytes = &text.bytes[base..];
        let next = |from: usize| {
            if from > bytes.len() {
                return None;
            }
            regex.regex.search(&Input::new(bytes).range(from..))
        };
        if regex.negated {
            let is_all_there = text.end != BufferEnd::Open && from == 0;
            if !is_all_there || self.is_exhausted() {
                return false;
            }
            let found = next(from);
            self.charge_search(found.map_or(bytes.len(), |it| it.end()));
            return found.is_none() && self.holds(rest, text, cursor);
        }
        let may_change = text.end != BufferEnd::Final && (regex.looks_ahead || is_followed(rest));
        while !self.is_exhausted() {
            let found = next(from);
            self.charge_search(found.map_or(bytes.len(), |it| it.end()).saturating_sub(from));
            let Some(found) = found else { break };
            if may_change && found.end() == bytes.len() {
                return false;
            }
            match self.holds(rest, text, base + found.end()) {
                false if is_followed(rest) => from = found.start() + 1,
                holds => return holds,
            }
        }
        false
    }

    /// Applies a step that needs no backtracking. Returns the new cursor, or `None` if the step
    /// fails.
    fn apply(&mut self, step: &Step, text: InspectedBytes<'_>, cursor: usize) -> Option<usize> {
        match *step {
            Step::Test { ref field, operator, negated, value } => {
                let ours = self.read(field, text, cursor)?.0;
                let value = self.value(value) as u64;
                let holds = match operator {
                    Operator::Less => ours < value,
                    Operator::AtMost => ours <= value,
                    Operator::Equal => ours == value,
                    Operator::AtLeast => ours >= value,
                    Operator::Greater => ours > value,
                    Operator::And => ours & value != 0,
                    Operator::Xor => ours ^ value != 0,
                };
                (holds != negated).then_some(cursor)
            }
            Step::Jump { field, from, after } => {
                // A jump that reads no bytes has the value 0, even with `string`.
                let radix = if field.len > 0 { field.radix } else { None };
                let (value, end) = self.read(&Field { radix, ..field }, text, cursor)?;
                let origin = match from {
                    Origin::Here => end as i64,
                    Origin::Start => -text.before,
                    Origin::End => (text.end == BufferEnd::Final).then_some(text.len())?,
                };
                usize::try_from(origin + value.min(1 << 40) as i64 + after)
                    .ok()
                    .filter(|&to| to <= text.bytes.len())
            }
            Step::Extract { ref field, variable } => {
                let (value, end) = self.read(field, text, cursor)?;
                if std::mem::replace(&mut self.variables[variable], value) != value {
                    self.failures = [None; MEMOS];
                }
                Some(end)
            }
            Step::DataAt { at, relative, negated } => {
                // As in Suricata, a relative `isdataat` is a count of bytes, and any other is an index.
                let is_there =
                    self.place(at, relative, text, cursor) < text.len() + i64::from(relative);
                (is_there != negated && (is_there || text.end == BufferEnd::Final))
                    .then_some(cursor)
            }
            Step::Size(bounds) => bounds.hold(text.bytes.len()).then_some(cursor),
            Step::Content(_) | Step::Regex(_) => None,
        }
    }

    fn holds(&mut self, steps: &[Step], text: InspectedBytes<'_>, cursor: usize) -> bool {
        self.budget = self.budget.saturating_sub(1);
        match steps.split_first() {
            None => true,
            Some((Step::Content(content), rest)) => self.content(content, rest, text, cursor),
            Some((Step::Regex(regex), rest)) => self.regex(regex, rest, text, cursor),
            Some((step, rest)) => {
                self.apply(step, text, cursor).is_some_and(|cursor| self.holds(rest, text, cursor))
            }
        }
    }
}

/// Tests a condition on a single packet's headers or size.
pub fn packet_holds(test: PacketTest, packet: &Packet<&[u8]>, frame: &[u8]) -> bool {
    let is_icmp = [protocol::ICMP, protocol::ICMPV6].contains(&packet.protocol());
    let icmp = |at: usize| {
        if !is_icmp {
            return None;
        }
        frame.get(packet.transport_offset() + at).map(|&byte| usize::from(byte))
    };
    match test {
        PacketTest::Size(bounds) => bounds.hold(packet.payload().len()),
        PacketTest::Ttl(bounds) => bounds.hold(packet.ttl().into()),
        PacketTest::IcmpType(bounds) => icmp(0).is_some_and(|kind| bounds.hold(kind)),
        PacketTest::IcmpCode(bounds) => icmp(1).is_some_and(|code| bounds.hold(code)),
        PacketTest::Flags { how, flags, ignored } => {
            packet.tcp().map(|tcp| tcp.flags() & !ignored).is_some_and(|set| match how {
                Flags::Exactly => set == flags & !ignored,
                Flags::All => set & flags == flags & !ignored,
                Flags::Any => set & flags != 0,
                Flags::None => set & flags != flags & !ignored || (flags == 0 && set != 0),
            })
        }
    }
}
