//! Rules in the language of Snort 2 and Suricata. `docs/ids-rules.md` lists what is understood.

mod bytes;
mod classes;
mod header;
mod load;
mod options;
mod pcre;
mod reload;
mod text;

pub use header::Header;
pub use load::{Rules, Skipped};
pub use reload::{Counts, RuleSummary};

use super::app_layer::Buffer;
use memchr::memmem::Finder;
use std::time::Duration;

/// The most `byte_extract` variables in one rule.
pub const VARIABLES: usize = 8;

/// Why a rule is skipped.
pub struct SkipReason {
    /// The keyword, or other part of the rule, that the report groups it under.
    keyword: String,
    cause: String,
}

impl SkipReason {
    fn new(keyword: impl Into<String>, cause: impl Into<String>) -> Self {
        SkipReason { keyword: keyword.into(), cause: cause.into() }
    }
}

/// A rule's action. The variants are in order of evaluation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    Pass,
    Drop,
    #[default]
    Alert,
}

#[derive(Clone, Copy)]
pub enum Number {
    Is(i64),
    /// The index of a `byte_extract` variable.
    Variable(usize),
}

/// An inclusive range, or its complement.
#[derive(Clone, Copy)]
pub struct Bounds {
    least: i64,
    most: i64,
    negated: bool,
}

impl Bounds {
    #[inline]
    pub fn hold(self, value: usize) -> bool {
        (self.least..=self.most).contains(&(value as i64)) != self.negated
    }
}

/// A `content` with its modifiers.
#[derive(Clone)]
pub struct Content {
    pub finder: Box<Finder<'static>>,
    pub nocase: bool,
    pub negated: bool,
    /// Whether `start` and `len` are `distance` and `within`, and not `offset` and `depth`.
    pub relative: bool,
    pub start: Option<Number>,
    pub len: Option<Number>,
    /// Set by `endswith`.
    pub at_end: bool,
    /// Set by `fast_pattern`.
    pub is_fast: bool,
}

/// A `pcre`.
#[derive(Clone)]
pub struct Regex {
    pub regex: regex_automata::meta::Regex,
    pub negated: bool,
    pub relative: bool,
    pub is_anchored: bool,
    /// Whether the byte after a match may decide it.
    pub looks_ahead: bool,
}

/// Where and how `byte_test`, `byte_jump` and `byte_extract` read a number.
#[derive(Clone, Copy)]
pub struct Field {
    pub len: usize,
    pub offset: Number,
    pub relative: bool,
    pub little_endian: bool,
    /// The radix of a number that is written as text. With zero the prefix decides, as in C.
    pub radix: Option<u32>,
    pub mask: u64,
    pub multiplier: u64,
    pub align: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operator {
    Less,
    AtMost,
    Equal,
    AtLeast,
    Greater,
    And,
    Xor,
}

/// The position that a `byte_jump` counts from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Here,
    Start,
    End,
}

/// One condition on a buffer. Steps are evaluated in order, and share a cursor.
#[derive(Clone)]
pub enum Step {
    Content(Content),
    Regex(Regex),
    Test { field: Field, operator: Operator, negated: bool, value: Number },
    Jump { field: Field, from: Origin, after: i64 },
    Extract { field: Field, variable: usize },
    DataAt { at: Number, relative: bool, negated: bool },
    Size(Bounds),
}

impl Step {
    pub fn is_relative(&self) -> bool {
        match self {
            Step::Content(Content { relative, .. })
            | Step::Regex(Regex { relative, .. })
            | Step::DataAt { relative, .. } => *relative,
            Step::Test { field, .. } | Step::Jump { field, .. } | Step::Extract { field, .. } => {
                field.relative
            }
            Step::Size(_) => false,
        }
    }

    pub fn moves_cursor(&self) -> bool {
        match self {
            Step::Content(Content { negated, .. }) | Step::Regex(Regex { negated, .. }) => !negated,
            step => matches!(step, Step::Jump { .. } | Step::Extract { .. }),
        }
    }

    /// Whether the step is independent of where the data begins and ends.
    pub fn is_unanchored(&self) -> bool {
        match self {
            Step::Content(it) => {
                !it.negated && !it.at_end && (it.relative || it.start.or(it.len).is_none())
            }
            Step::Regex(it) => !it.negated && (it.relative || !it.is_anchored),
            Step::Jump { field, from, .. } => field.relative && *from == Origin::Here,
            Step::DataAt { relative, negated, .. } => *relative && !negated,
            step => step.is_relative(),
        }
    }
}

/// How `flags` compares the TCP flags.
#[derive(Clone, Copy)]
pub enum Flags {
    Exactly,
    All,
    Any,
    None,
}

/// A condition that applies only to a single packet.
#[derive(Clone, Copy)]
pub enum PacketTest {
    Size(Bounds),
    Ttl(Bounds),
    IcmpType(Bounds),
    IcmpCode(Bounds),
    Flags { how: Flags, flags: u8, ignored: u8 },
}

#[derive(Clone, Copy, PartialEq)]
pub enum BitChange {
    Set,
    Unset,
    Toggle,
}

/// The type of a `threshold`.
#[derive(Clone, Copy, PartialEq)]
pub enum Counting {
    Limit,
    /// The type `threshold`, which lets every nth match through.
    Every,
    Both,
    /// A `detection_filter`.
    Beyond,
}

/// Which addresses a threshold keeps separate counts for.
#[derive(Clone, Copy)]
pub struct Track {
    pub by_source: bool,
    pub by_destination: bool,
}

#[derive(Clone, Copy)]
pub struct Threshold {
    pub counting: Counting,
    pub track: Track,
    pub count: u64,
    pub period: Duration,
}

/// Whether a rule inspects TCP's single packets, its streams, or whichever suits its keywords.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Scope {
    #[default]
    Either,
    Packets,
    Streams,
}

#[derive(Clone, Default)]
pub struct Rule {
    pub action: Action,
    pub header: Header,
    pub scope: Scope,
    pub to_client: Option<bool>,
    pub established: Option<bool>,
    pub packet_tests: Vec<PacketTest>,
    /// The steps for each buffer.
    pub chains: Vec<(Buffer, Vec<Step>)>,
    /// The `isset` (true) and `isnotset` (false) tests. Each holds if any of its flowbits, given as
    /// hashes of their names, is in that state.
    pub bit_tests: Vec<(bool, Vec<u64>)>,
    pub bit_changes: Vec<(BitChange, u64)>,
    /// Set by `noalert`.
    pub is_silent: bool,
    pub threshold: Option<Threshold>,
    /// The `detection_filter`.
    pub filter: Option<Threshold>,
    pub info: SignatureInfo,
}

/// What an alert says about its rule.
#[derive(Clone, Default)]
pub struct SignatureInfo {
    pub gid: u32,
    pub sid: u32,
    pub rev: u32,
    pub message: String,
    pub category: String,
    pub severity: u8,
    pub metadata: Vec<(String, String)>,
}

impl SignatureInfo {
    /// The `gid` and `sid` as one number.
    pub fn id(&self) -> u64 {
        u64::from(self.gid) << 32 | u64::from(self.sid)
    }
}
