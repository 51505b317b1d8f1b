//! Tells a finished exchange of datagrams, such as a DNS lookup, from a stream that has paused.

use crate::common::shares::Worth;

/// A resolver sends a few queries from one port. More packets than this make a stream.
const MAX_COUNTED: u16 = 6;
const COUNT_MASK: u16 = 7;
const REPLY_SHIFT: u32 = 3;
const ANSWERED: u16 = 1 << 6;
const STREAM: u16 = 1 << 7;
/// Some request was of a protocol that may send more than one reply.
const OPEN_ENDED: u16 = 1 << 8;

/// When a table is short of room, an entry that has been idle for this many seconds may give way:
/// one of a few packets, and a stream of datagrams (RFC 4787 REQ-5).
pub const BRIEF_IDLE: u32 = 30;
const STREAM_IDLE: u32 = 120;
/// An entry lasts up to this much longer than it must, so that few of its packets write to it.
pub const SLACK: u32 = 8;

/// The seconds since an entry was written, which then got `lasts` and its slack to live.
pub fn idle_time(ends: u32, lasts: u32, now: u32) -> u32 {
    now.saturating_sub(ends.saturating_sub(lasts + SLACK.min(lasts)))
}

/// The first requests and replies of a flow, in nine bits. Once it is an answered stream it does not
/// change, so that its packets need not write to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exchange(pub u16);

impl Exchange {
    /// DNS and NTP answer each request once (RFC 4787 REQ-5a).
    #[inline(always)]
    pub fn is_query_port(port: u16) -> bool {
        port == 53 || port == 123
    }

    #[inline(always)]
    fn counted(self, shift: u32) -> Self {
        match self.0 >> shift & COUNT_MASK {
            _ if self.0 & STREAM != 0 => self,
            MAX_COUNTED => Exchange(self.0 | STREAM),
            _ => Exchange(self.0 + (1 << shift)),
        }
    }

    #[inline(always)]
    pub fn after_request(self, is_query: bool) -> Self {
        Exchange(self.counted(0).0 | if is_query { 0 } else { OPEN_ENDED })
    }

    #[inline(always)]
    pub fn after_reply(self) -> Self {
        Exchange(self.counted(REPLY_SHIFT).0 | ANSWERED)
    }

    pub fn is_answered(self) -> bool {
        self.0 & ANSWERED != 0
    }

    fn is_stream(self) -> bool {
        self.0 & STREAM != 0
    }

    /// `idle` is from [`idle_time`].
    pub fn worth(self, idle: u32) -> Worth {
        let limit = if self.is_stream() { STREAM_IDLE + SLACK } else { BRIEF_IDLE };
        if idle >= limit {
            return Worth::Finished;
        }
        let is_all_answered = self.0 >> REPLY_SHIFT & COUNT_MASK >= self.0 & COUNT_MASK;
        match (self.is_stream(), self.is_answered()) {
            (true, true) => Worth::Established,
            (false, false) => Worth::Unanswered,
            (false, true) if is_all_answered && self.0 & OPEN_ENDED == 0 => Worth::Finished,
            _ => Worth::Brief,
        }
    }
}
