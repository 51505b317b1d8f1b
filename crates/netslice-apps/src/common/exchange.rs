//! Tells a finished exchange of datagrams, such as a DNS lookup, from a stream that has paused.

use crate::common::eviction::EvictionCost;

/// A resolver sends a few queries from one port. More packets than this make a stream.
const MAX_COUNTED: u16 = 6;
const COUNT_MASK: u16 = 7;
const REPLY_SHIFT: u32 = 3;
const ANSWERED: u16 = 1 << 6;
const STREAM: u16 = 1 << 7;
/// Some request was of a protocol that may send more than one reply.
const OPEN_ENDED: u16 = 1 << 8;

/// In a full table, a flow of a few packets may be evicted after this many idle seconds.
pub const BRIEF_IDLE: u32 = 30;
/// The same for a stream of datagrams (RFC 4787 REQ-5).
const STREAM_IDLE: u32 = 120;
/// An entry lasts up to this many seconds beyond its timeout, so that few packets write to it.
pub const SLACK: u32 = 8;

/// The seconds since an entry was last written, worked out from its expiry time and its timeout.
pub fn idle_time(expires: u32, timeout: u32, now: u32) -> u32 {
    now.saturating_sub(expires.saturating_sub(timeout + SLACK.min(timeout)))
}

/// Counts the first requests and replies of a flow, in nine bits. The value of an answered stream no
/// longer changes, so that the stream's packets need not write to their entry.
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
        if self.0 & STREAM != 0 {
            return self;
        }
        match (self.0 >> shift) & COUNT_MASK {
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
    pub fn eviction_cost(self, idle: u32) -> EvictionCost {
        let limit = if self.is_stream() { STREAM_IDLE + SLACK } else { BRIEF_IDLE };
        if idle >= limit {
            return EvictionCost::Finished;
        }
        let requests = self.0 & COUNT_MASK;
        let replies = (self.0 >> REPLY_SHIFT) & COUNT_MASK;
        let is_all_answered = replies >= requests;
        match (self.is_stream(), self.is_answered()) {
            (true, true) => EvictionCost::Established,
            (false, false) => EvictionCost::Unanswered,
            (false, true) if is_all_answered && self.0 & OPEN_ENDED == 0 => EvictionCost::Finished,
            _ => EvictionCost::Brief,
        }
    }
}
