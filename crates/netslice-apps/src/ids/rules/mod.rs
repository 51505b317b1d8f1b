//! Rules in the language of Snort 2 and Suricata. `docs/ids-rules.md` lists what is understood.

mod bytes;
mod classes;
mod conditions;
mod header;
mod load;
mod options;
mod pcre;
mod reload;
mod state;
mod text;
mod transform;

pub use conditions::{Flags, HeaderField, PacketTest};
pub use header::{AddressSet, Header};
pub use load::{Rules, Skipped};
pub use pcre::{GaveUp, Regex};
pub use reload::{Counts, RuleSummary};
pub use state::{BitChange, Change, FlowTest, HostBit, Hosts, Operand, Side};
pub use transform::{Transform, transformed};

use crate::common::app_layer::Buffer;
use memchr::memmem::Finder;
use std::sync::Arc;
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
    pub finder: Arc<Finder<'static>>,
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

impl Operator {
    #[inline]
    pub fn holds(self, left: u64, right: u64) -> bool {
        match self {
            Operator::Less => left < right,
            Operator::AtMost => left <= right,
            Operator::Equal => left == right,
            Operator::AtLeast => left >= right,
            Operator::Greater => left > right,
            Operator::And => left & right != 0,
            Operator::Xor => left ^ right != 0,
        }
    }
}

/// The operator of a `byte_math`.
#[derive(Clone, Copy)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    ShiftLeft,
    ShiftRight,
}

/// A `base64_decode`, with the steps on its `base64_data`.
#[derive(Clone)]
pub struct Base64 {
    pub len: usize,
    pub offset: usize,
    pub relative: bool,
    pub steps: Vec<Step>,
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
    Test {
        field: Field,
        operator: Operator,
        negated: bool,
        value: Number,
    },
    Jump {
        field: Field,
        from: Origin,
        after: i64,
    },
    /// A `byte_extract`, or with `then` a `byte_math`.
    Extract {
        field: Field,
        variable: usize,
        then: Option<(Arithmetic, Number)>,
    },
    DataAt {
        at: Number,
        relative: bool,
        negated: bool,
    },
    Size(Bounds),
    /// The whole buffer is a number.
    Value(Bounds),
    Base64(Base64),
}

impl Step {
    pub fn is_relative(&self) -> bool {
        match self {
            Step::Content(Content { relative, .. })
            | Step::Regex(Regex { relative, .. })
            | Step::Base64(Base64 { relative, .. })
            | Step::DataAt { relative, .. } => *relative,
            Step::Test { field, .. } | Step::Jump { field, .. } | Step::Extract { field, .. } => {
                field.relative
            }
            Step::Size(_) | Step::Value(_) => false,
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

/// The steps on one buffer.
#[derive(Clone)]
pub struct Chain {
    pub buffer: Buffer,
    pub transforms: Vec<Transform>,
    pub steps: Vec<Step>,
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
    /// Set by any `flow` keyword, which makes a rule look at each packet of a flow.
    pub has_flow_keyword: bool,
    pub chains: Vec<Chain>,
    pub flow_tests: Vec<FlowTest>,
    pub changes: Vec<Change>,
    /// Set by `noalert`.
    pub is_silent: bool,
    pub threshold: Option<Threshold>,
    /// The `detection_filter`.
    pub filter: Option<Threshold>,
    pub info: SignatureInfo,
}

impl Rule {
    /// The hashed names of the flowbits, integers and host bits that it tests.
    pub fn tested(&self) -> impl Iterator<Item = u64> {
        self.flow_tests.iter().flat_map(FlowTest::names)
    }

    pub fn changed(&self) -> impl Iterator<Item = u64> {
        self.changes.iter().map(Change::name)
    }

    pub fn payload_steps(&self) -> Option<&[Step]> {
        let chain = self.chains.iter().find(|chain| chain.buffer == Buffer::Payload)?;
        Some(&chain.steps)
    }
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
