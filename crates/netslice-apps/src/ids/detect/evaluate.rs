//! Evaluates a rule's steps (`content`, `pcre`, `byte_test` and so on) on bytes of which more may
//! follow.
//!
//! A step that further bytes could overturn does not hold yet. A match is therefore final, however
//! the stream is segmented.

use super::window::BLOCK;
use crate::common::app_layer::encoding::base64_prefix;
use crate::common::app_layer::{BufferEnd, InspectedBytes};
use crate::ids::rules::{
    Arithmetic, Base64, Content, Field, GaveUp, Number, Origin, Regex, Step, VARIABLES,
};

/// A rule's budget beyond one linear pass. Backtracking to later matches multiplies the steps, so
/// they need a limit.
const SPARE_STEPS: usize = 3000;
/// Searching this many bytes counts as a step.
const STRIDE: usize = 64;
/// The cost in steps of searching a stream's whole window.
const WINDOW_SEARCH: usize = 2 * BLOCK as usize / STRIDE;
/// How many contents of a rule memoise their failures.
const MEMOS: usize = 8;

/// After this many occurrences of a content have failed, it is worth asking whether any could hold.
const FAILURES_BEFORE_DOUBT: usize = 4;

impl InspectedBytes<'_> {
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

#[inline]
pub fn find(content: &Content, bytes: &[u8]) -> Option<usize> {
    let needle = content.finder.needle();
    if bytes.len() <= needle.len() {
        let is_equal =
            if content.nocase { bytes.eq_ignore_ascii_case(needle) } else { bytes == needle };
        return is_equal.then_some(0);
    }
    if !content.nocase {
        return content.finder.find(bytes);
    }
    // The search is for a byte that the needle has only once, if there is one, since that is rare in text.
    let is_single = |at: &usize| memchr::memchr_iter(needle[*at], needle).nth(1).is_none();
    let offset = (0..needle.len().min(8)).find(is_single).unwrap_or(0);
    let byte = needle[offset];
    let mut starts = memchr::memchr2_iter(
        byte.to_ascii_lowercase(),
        byte.to_ascii_uppercase(),
        &bytes[offset..],
    );
    starts.find(|&at| {
        bytes.get(at..at + needle.len()).is_some_and(|there| there.eq_ignore_ascii_case(needle))
    })
}

/// Whether `bytes` lack one of the contents that `steps` need.
fn lacks_a_content(steps: &[Step], bytes: &[u8]) -> bool {
    steps
        .iter()
        .any(|step| matches!(step, Step::Content(it) if !it.negated && find(it, bytes).is_none()))
}

fn calculate(left: u64, arithmetic: Arithmetic, right: u64) -> Option<u64> {
    let shift = u32::try_from(right).unwrap_or(u32::MAX);
    Some(match arithmetic {
        Arithmetic::Add => left.wrapping_add(right),
        Arithmetic::Subtract => left.wrapping_sub(right),
        Arithmetic::Multiply => left.wrapping_mul(right),
        Arithmetic::Divide => left.checked_div(right)?,
        Arithmetic::ShiftLeft => left.checked_shl(shift).unwrap_or(0),
        Arithmetic::ShiftRight => left.checked_shr(shift).unwrap_or(0),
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
        let mut attempts = 0;
        while !self.is_exhausted() {
            let found = next(from);
            self.charge_search(found.unwrap_or(to).saturating_sub(from));
            let Some(at) = found else { break };
            if self.holds(rest, text, at + len) {
                return true;
            }
            attempts += 1;
            let is_doubtful = attempts == FAILURES_BEFORE_DOUBT && content.len.is_none();
            if !is_followed(rest) || (is_doubtful && lacks_a_content(rest, text.bytes)) {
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
        if regex.negated {
            let is_all_there = text.end != BufferEnd::Open && from == 0;
            return is_all_there
                && !self.is_exhausted()
                && self.search(regex, bytes, from).is_none()
                && !self.is_exhausted()
                && self.holds(rest, text, cursor);
        }
        let may_change = text.end != BufferEnd::Final && (regex.looks_ahead || is_followed(rest));
        while !self.is_exhausted() {
            let Some(found) = self.search(regex, bytes, from) else { break };
            if may_change && found.end == bytes.len() {
                return false;
            }
            match self.holds(rest, text, base + found.end) {
                false if is_followed(rest) => from = found.start + 1,
                holds => return holds,
            }
        }
        false
    }

    fn search(
        &mut self,
        regex: &Regex,
        bytes: &[u8],
        from: usize,
    ) -> Option<std::ops::Range<usize>> {
        let found = regex.find(bytes, from).unwrap_or_else(|GaveUp| {
            self.budget = 0;
            None
        });
        self.charge_search(found.as_ref().map_or(bytes.len(), |it| it.end).saturating_sub(from));
        found
    }

    /// Whether the steps on `base64_data` hold.
    #[cold]
    fn base64_holds(&mut self, decode: &Base64, text: InspectedBytes<'_>, cursor: usize) -> bool {
        let start = self.place(Number::Is(decode.offset as i64), decode.relative, text, cursor);
        let rest = usize::try_from(start).ok().and_then(|start| text.bytes.get(start..));
        let rest = rest.unwrap_or_default();
        let mut decoded = Vec::new();
        base64_prefix(rest.iter().copied().take(decode.len), &mut decoded);
        self.charge_search(decoded.len() * 8);
        let is_whole = text.end == BufferEnd::Final || (decoded.len() + 3) * 4 / 3 < rest.len();
        let end = if is_whole { BufferEnd::Final } else { BufferEnd::Open };
        // What is known of failures is about the other bytes.
        let failures = std::mem::take(&mut self.failures);
        let holds = !decoded.is_empty()
            && self.holds(&decode.steps, InspectedBytes { bytes: &decoded, before: 0, end }, 0);
        self.failures = failures;
        holds
    }

    /// Applies a step that needs no backtracking. Returns the new cursor, or `None` if the step
    /// fails.
    fn apply(&mut self, step: &Step, text: InspectedBytes<'_>, cursor: usize) -> Option<usize> {
        match *step {
            Step::Test { ref field, operator, negated, value } => {
                let ours = self.read(field, text, cursor)?.0;
                let value = self.value(value) as u64;
                let holds = operator.holds(ours, value);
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
                // A jump to before the start of the message ends at its start.
                let to = (origin + value.min(1 << 40) as i64 + after).max(-text.before);
                usize::try_from(to).ok().filter(|&to| to <= text.bytes.len())
            }
            Step::Extract { ref field, variable, then } => {
                let (mut value, end) = self.read(field, text, cursor)?;
                if let Some((arithmetic, operand)) = then {
                    value = calculate(value, arithmetic, self.value(operand) as u64)?;
                }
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
            Step::Size(bounds) => {
                (text.end != BufferEnd::Open && bounds.hold(text.bytes.len())).then_some(cursor)
            }
            Step::Value(bounds) => {
                let value =
                    text.bytes.iter().fold(0, |value, &byte| value << 8 | usize::from(byte));
                bounds.hold(value).then_some(cursor)
            }
            Step::Base64(ref decode) => self.base64_holds(decode, text, cursor).then_some(cursor),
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
