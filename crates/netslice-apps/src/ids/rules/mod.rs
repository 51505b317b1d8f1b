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
pub use reload::{Counts, InUse};

use super::apps::Buffer;
use memchr::memmem::Finder;
use std::time::Duration;

pub const VARIABLES: usize = 8;

/// Why a rule is skipped: the keyword to count it under, and the cause.
type Refusal = (String, String);

/// In the order in which they are tried.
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
    /// From `byte_extract`.
    Variable(usize),
}

/// A range, or all but that.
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

#[derive(Clone)]
pub struct Content {
    pub finder: Box<Finder<'static>>,
    pub nocase: bool,
    pub negated: bool,
    /// Whether `start` and `len` are `distance` and `within`, and not `offset` and `depth`.
    pub relative: bool,
    pub start: Option<Number>,
    pub len: Option<Number>,
    pub at_end: bool,
    pub is_fast: bool,
}

#[derive(Clone)]
pub struct Regex {
    pub regex: regex_automata::meta::Regex,
    pub negated: bool,
    pub relative: bool,
    pub is_anchored: bool,
    /// Whether the byte after a match may decide it.
    pub looks_ahead: bool,
}

/// A number in the data.
#[derive(Clone, Copy)]
pub struct Field {
    pub len: usize,
    pub offset: Number,
    pub relative: bool,
    pub little_endian: bool,
    /// If it is text. Zero goes by its prefix, as in C.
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

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Here,
    Start,
    End,
}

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

    /// Whether it cares neither where the data begins nor where it ends.
    pub fn floats(&self) -> bool {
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

#[derive(Clone, Copy)]
pub enum Flags {
    Exactly,
    All,
    Any,
    None,
}

/// What only a single packet has.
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

#[derive(Clone, Copy, PartialEq)]
pub enum Counting {
    Limit,
    Every,
    Both,
    /// A `detection_filter`.
    Beyond,
}

#[derive(Clone, Copy)]
pub struct Threshold {
    pub counting: Counting,
    /// Whether the source and the destination each have their own count.
    pub by: [bool; 2],
    pub count: u64,
    pub period: Duration,
}

/// What a rule sees of TCP.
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
    /// One of these bits, by the hashes of their names, has to be set or unset.
    pub bit_tests: Vec<(bool, Vec<u64>)>,
    pub bit_changes: Vec<(BitChange, u64)>,
    pub is_silent: bool,
    pub threshold: Option<Threshold>,
    pub filter: Option<Threshold>,
    pub about: About,
}

/// What an alert says of its rule.
#[derive(Clone, Default)]
pub struct About {
    pub gid: u32,
    pub sid: u32,
    pub rev: u32,
    pub message: String,
    pub category: String,
    pub severity: u8,
    pub metadata: Vec<(String, String)>,
}

impl About {
    pub fn id(&self) -> u64 {
        u64::from(self.gid) << 32 | u64::from(self.sid)
    }
}
