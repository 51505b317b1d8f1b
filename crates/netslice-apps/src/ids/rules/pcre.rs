//! Translates `pcre` into the dialect of regex-automata, which matches in linear time. An expression
//! with back-references or look-around goes to fancy-regex, which backtracks up to a limit.

use super::text::{Parsed, negation, quoted};
use crate::common::app_layer::Buffer;
use fancy_regex::BytesMode;
use regex_automata::nfa::thompson::WhichCaptures;
use regex_automata::util::syntax;
use regex_automata::{Input, meta};
use std::fmt::Write;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// Each position at which a search starts counts too, so this has to be more than the longest buffer.
const MAX_BACKTRACKS: usize = 300_000;
const MAX_NFA_BYTES: usize = 4 << 20;
const DFA_CACHE_BYTES: usize = 256 << 10;
/// What PCRE means by `$` and `\Z`: the end, or a newline just before it.
const FINAL_NEWLINE: &str = r"(?:\n?\z)";

enum Engine {
    Linear(meta::Regex),
    Backtracking(fancy_regex::Regex),
}

/// An expression that is known to compile.
///
/// Compiled, one takes 30 KiB on average, and most rules never get past their contents. So the engine
/// is built again when it is first needed.
struct Expression {
    source: String,
    flags: String,
    is_possessive: bool,
    engine: OnceLock<Option<Box<Engine>>>,
}

impl Expression {
    fn compile(&self) -> Parsed<Engine> {
        if !self.is_possessive
            && let Some(regex) = linear(&self.source, &self.flags)
        {
            return Ok(Engine::Linear(regex));
        }
        backtracking(&self.source, &self.flags).map(Engine::Backtracking)
    }

    #[inline]
    fn engine(&self) -> Option<&Engine> {
        self.engine.get_or_init(|| self.compile().ok().map(Box::new)).as_deref()
    }
}

/// A `pcre`.
#[derive(Clone)]
pub struct Regex {
    expression: Arc<Expression>,
    pub negated: bool,
    pub relative: bool,
    pub is_anchored: bool,
    /// Whether the byte after a match may decide it.
    pub looks_ahead: bool,
}

/// A search has reached its limit of steps.
pub struct GaveUp;

impl Regex {
    #[inline]
    pub fn find(&self, text: &[u8], from: usize) -> Result<Option<Range<usize>>, GaveUp> {
        match self.expression.engine().ok_or(GaveUp)? {
            _ if from > text.len() => Ok(None),
            Engine::Linear(regex) => {
                Ok(regex.search(&Input::new(text).range(from..)).map(|it| it.range()))
            }
            Engine::Backtracking(regex) => match regex.find_from_pos(text, from) {
                Ok(found) => Ok(found.map(|it| it.start()..it.end())),
                Err(_) => Err(GaveUp),
            },
        }
    }
}

/// The expression of a `pcrexform`.
#[derive(Clone)]
pub struct Extractor(Arc<fancy_regex::Regex>);

impl PartialEq for Extractor {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

impl Extractor {
    pub fn new(source: &str) -> Parsed<Self> {
        Ok(Extractor(backtracking(&Translation::of(source, "")?.out, "")?.into()))
    }

    pub fn first_group<'a>(&self, text: &'a [u8]) -> Option<&'a [u8]> {
        let group = self.0.captures(text).ok()??.get(1)?;
        text.get(group.start()..group.end())
    }
}

struct Translation<'text> {
    rest: &'text [u8],
    out: String,
    in_class: bool,
    /// Whether `$` means the same in both dialects.
    keeps_dollar: bool,
    is_anchored: bool,
    looks_ahead: bool,
    /// Set by possessive repetition, which the linear engine would read as something else.
    is_possessive: bool,
}

impl<'text> Translation<'text> {
    fn of(source: &'text str, flags: &str) -> Parsed<Self> {
        let sets_lines = |(at, _): (usize, &str)| {
            source[at + 2..].chars().take_while(char::is_ascii_lowercase).any(|it| it == 'm')
        };
        let mut translation = Translation {
            rest: source.as_bytes(),
            out: String::new(),
            in_class: false,
            keeps_dollar: flags.contains(['m', 'E']) || source.match_indices("(?").any(sets_lines),
            is_anchored: flags.contains('A'),
            looks_ahead: source.contains("(?=") || source.contains("(?!"),
            is_possessive: false,
        };
        translation.run()?;
        if flags.contains('A') {
            translation.out = format!(r"\A(?:{})", translation.out);
        }
        Ok(translation)
    }

    fn literal(&mut self, byte: u8) {
        let _ = write!(self.out, r"\x{byte:02x}");
    }

    /// Consumes up to `most` digits, and returns their value.
    fn digits(&mut self, radix: u32, most: usize) -> u8 {
        let digits =
            self.rest.iter().take(most).map_while(|&byte| char::from(byte).to_digit(radix));
        let (value, count) =
            digits.fold((0, 0), |(value, count), digit| (value * radix + digit, count + 1));
        self.rest = &self.rest[count..];
        value as u8
    }

    fn escape(&mut self) -> Parsed<()> {
        let &byte = self.rest.split_off_first().ok_or("it ends with a `\\`")?;
        self.is_anchored |= byte == b'A';
        self.looks_ahead |= b"bBzZ".contains(&byte);
        match byte {
            b'x' if self.rest.first() != Some(&b'{') => {
                let value = self.digits(16, 2);
                self.literal(value);
            }
            b'0' => {
                let value = self.digits(8, 2);
                self.literal(value);
            }
            b'b' if self.in_class => self.literal(8),
            b'e' => self.literal(0x1b),
            b'h' => self.out += r"[\t\x20\xa0]",
            b'v' => self.out += r"[\n-\r\x85]",
            b'Z' => self.out += FINAL_NEWLINE,
            _ if b"AbBdDsSwWzafnrt".contains(&byte) => self.out.extend(['\\', byte.into()]),
            b'R' => self.out += r"(?:\r\n|[\n-\r\x85])",
            b'N' => self.out += r"[^\n]",
            b'Q' => {
                let len = memchr::memmem::find(self.rest, br"\E").unwrap_or(self.rest.len());
                let (text, rest) = self.rest.split_at(len);
                text.iter().for_each(|&byte| self.literal(byte));
                self.rest = rest.get(2..).unwrap_or_default();
            }
            b'1'..=b'7' if self.in_class => {
                let value = self.digits(8, 2);
                self.literal(value.wrapping_add((byte - b'0') << 6));
            }
            b'1'..=b'9' | b'k' | b'K' => self.out.extend(['\\', byte.into()]),
            _ if byte.is_ascii_alphanumeric() => {
                return Err(format!("`\\{}` is not supported", char::from(byte)));
            }
            _ => self.literal(byte),
        }
        Ok(())
    }

    /// The length of the rest of a repetition such as `{2,5}`. Any other `{` is a literal.
    fn count_len(&self) -> Option<usize> {
        let len = self.rest.iter().take(16).position(|&byte| byte == b'}')?;
        let is_count = self.rest[..len].iter().all(|byte| byte.is_ascii_digit() || *byte == b',');
        (is_count && self.rest[0].is_ascii_digit()).then_some(len + 1)
    }

    /// Copies `first` and the next `len` bytes unchanged.
    fn copy(&mut self, first: u8, len: usize) {
        let more = self.rest.split_off(..len).unwrap_or_default();
        self.out.extend([first].iter().chain(more).map(|&byte| char::from(byte)));
    }

    fn class_member(&mut self, byte: u8) {
        // The length of a POSIX class such as `[:alpha:]`, if one starts here.
        let posix_len = if self.rest.starts_with(b":") {
            self.rest.windows(2).take(10).position(|end| end == b":]")
        } else {
            None
        };
        // A `-` beside a class such as `\w` is no range.
        let is_class =
            |text: &[u8]| matches!(text, [b'\\', b'd' | b'D' | b's' | b'S' | b'w' | b'W', ..]);
        let last = &self.out.as_bytes()[self.out.len().saturating_sub(2)..];
        match (byte, posix_len) {
            (b']', _) => {
                self.in_class = false;
                self.out.push(']');
            }
            (b'[', Some(len)) => self.copy(byte, len + 2),
            (b'-', _) if !is_class(last) && !is_class(self.rest) && !last.ends_with(b"-") => {
                self.out.push('-')
            }
            _ => self.literal(byte),
        }
    }

    fn run(&mut self) -> Parsed<()> {
        while let Some(&byte) = self.rest.split_off_first() {
            let mut repeats = b"*+?".contains(&byte) && !self.in_class;
            match (byte, self.count_len()) {
                (b'\\', _) => self.escape()?,
                _ if self.in_class => self.class_member(byte),
                (b'[', _) => {
                    self.copy(byte, self.rest.starts_with(b"^").into());
                    if let Some(rest) = self.rest.strip_prefix(b"]") {
                        self.literal(b']');
                        self.rest = rest;
                    }
                    self.in_class = true;
                }
                (b'{', Some(len)) => {
                    repeats = true;
                    self.copy(byte, len);
                }
                (b'{' | b'}' | 0x80.., _) => self.literal(byte),
                (b'$', _) => {
                    self.looks_ahead = true;
                    self.out += if self.keeps_dollar { "$" } else { FINAL_NEWLINE };
                }
                _ => {
                    self.is_anchored |= byte == b'^';
                    self.copy(byte, 0);
                }
            }
            self.is_possessive |= repeats && self.rest.starts_with(b"+");
        }
        Ok(())
    }
}

fn linear(source: &str, flags: &str) -> Option<meta::Regex> {
    let has = |flag| flags.contains(flag);
    let dialect = syntax::Config::new()
        .unicode(false)
        .utf8(false)
        .nest_limit(50)
        .case_insensitive(has('i'))
        .dot_matches_new_line(has('s'))
        .multi_line(has('m'))
        .ignore_whitespace(has('x'))
        .swap_greed(has('G'));
    let limits = meta::Config::new()
        .utf8_empty(false)
        .nfa_size_limit(Some(MAX_NFA_BYTES))
        .hybrid_cache_capacity(DFA_CACHE_BYTES)
        .onepass(false)
        .dfa(false)
        // A prefilter takes kilobytes, and the rule's contents have done its work.
        .auto_prefilter(false)
        .which_captures(WhichCaptures::Implicit);
    meta::Builder::new().syntax(dialect).configure(limits).build(source).ok()
}

fn backtracking(source: &str, flags: &str) -> Parsed<fancy_regex::Regex> {
    let has = |flag| flags.contains(flag);
    let greed = if has('G') { "(?U)" } else { "" };
    fancy_regex::RegexBuilder::new(&format!("{greed}{source}"))
        .bytes_mode(BytesMode::Ascii)
        .case_insensitive(has('i'))
        .dot_matches_new_line(has('s'))
        .multi_line(has('m'))
        .ignore_whitespace(has('x'))
        .backtrack_limit(MAX_BACKTRACKS)
        .delegate_size_limit(MAX_NFA_BYTES)
        .delegate_dfa_size_limit(DFA_CACHE_BYTES)
        .build()
        .map_err(|error| error.to_string())
}

/// Compiles the value of a `pcre` option. Also returns the buffer that one of its flags names.
pub fn parse(value: &str) -> Parsed<(Regex, Option<Buffer>)> {
    let (negated, value) = negation(value);
    let parts = quoted(value)?.strip_prefix('/').and_then(|rest| rest.rsplit_once('/'));
    let (source, flags) = parts
        .filter(|it| !it.0.contains(char::REPLACEMENT_CHARACTER))
        .ok_or("write it like \"/expression/flags\", in UTF-8")?;
    // Names for the groups may follow, which only matter to Suricata's log.
    let flags = flags.split(',').next().unwrap_or_default().trim();
    let mut buffer = None;
    for flag in flags.chars().filter(|flag| !"ismxAEGRBO".contains(*flag)) {
        buffer = Some(Buffer::of_flag(flag).ok_or(format!("its flag `{flag}` is not supported"))?);
    }
    let Translation { out, is_anchored, looks_ahead, is_possessive, .. } =
        Translation::of(source, flags)?;
    let expression =
        Expression { source: out, flags: flags.into(), is_possessive, engine: OnceLock::new() };
    expression.compile()?;
    let relative = flags.contains('R');
    let expression = Arc::new(expression);
    Ok((Regex { expression, negated, relative, is_anchored, looks_ahead }, buffer))
}
