//! A small reassembly queue for authenticated traffic, such as ESP.
//!
//! It does not compare overlapping fragments, because the ICV rejects a datagram that was joined
//! wrongly.

use super::{Fragment, HeldFragment, join};
use netslice::wire::header::{Ethernet, Ipv6};
use netslice::wire::{ether_type, protocol};
use netslice::{Context, Frame, Time};
use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

/// The most fragments that wait in one queue.
pub const MAX_FRAGMENTS: usize = 256;
/// The most of those that may need a large buffer.
pub const MAX_LARGE: usize = 8;
const MAX_SMALL_LEN: usize = 1792;
const REASSEMBLY_TIMEOUT: Duration = Duration::from_secs(1);

/// The fields that the fragments of one datagram share: the source, the ID and the protocol.
fn datagram_key(fragment: &Fragment) -> (IpAddr, u32, u8) {
    (fragment.source, fragment.id, fragment.protocol)
}

struct Queued {
    fragment: HeldFragment,
    arrived: Time,
}

/// The fragments that wait for the rest of their datagrams, oldest first.
pub struct Reassembly(VecDeque<Queued>);

impl Reassembly {
    pub fn new() -> Self {
        Reassembly(VecDeque::with_capacity(MAX_FRAGMENTS))
    }

    /// Parses an untagged frame, whose data is taken to reach to its end. In IPv6 the Fragment
    /// header must come first. Returns `None` for a frame that is not a fragment.
    #[inline]
    pub fn parse(frame: &[u8]) -> Option<Fragment> {
        let mut fragment = if Ethernet::view(frame)?.ether_type() == ether_type::IPV4 {
            Fragment::of_ipv4(frame, Ethernet::LEN)?
        } else if Ipv6::view(&frame[Ethernet::LEN..])?.next_header() == protocol::IPV6_FRAGMENT {
            Fragment::of_ipv6(frame, Ethernet::LEN, Ethernet::LEN + Ipv6::LEN)?
        } else {
            return None;
        };
        if fragment.data.start > frame.len() {
            return None;
        }
        fragment.data.end = frame.len();
        Some(fragment)
    }

    /// Queues a fragment. If that completes its datagram, returns the datagram and the IP length of
    /// its longest fragment.
    pub fn add(
        &mut self,
        header: Fragment,
        frame: Frame,
        cx: &mut Context,
    ) -> Option<(Frame, usize)> {
        while !self.has_room_for(&frame) {
            self.drop_oldest(cx);
        }
        let key = datagram_key(&header);
        let fragment = HeldFragment { header, frame };
        self.0.push_back(Queued { fragment, arrived: cx.now() });
        cx.wake_at(cx.now() + REASSEMBLY_TIMEOUT);

        let all = self.0.iter().map(|queued| &queued.fragment);
        let own = all.filter(|held| datagram_key(&held.header) == key);
        let last = own.clone().find(|held| held.header.is_last)?;
        let len = last.header.span().end;
        let received: usize = own.clone().map(|held| held.header.data.len()).sum();
        if received < len {
            return None;
        }
        let longest = own.clone().map(|held| held.frame.len() - Ethernet::LEN).max()?;
        let is_consistent =
            received == len && own.clone().all(|held| held.header.span().end <= len);
        let whole = match own.clone().find(|held| held.header.offset == 0) {
            Some(first) if is_consistent => join(first, own, len, &first.frame, cx),
            _ => None,
        };

        // One turn of the queue takes this datagram out, and keeps the others in order.
        for _ in 0..self.0.len() {
            let queued = self.0.pop_front()?;
            if datagram_key(&queued.fragment.header) != key {
                self.0.push_back(queued);
            } else if whole.is_some() {
                cx.consume(queued.fragment.frame);
            } else {
                cx.discard(queued.fragment.frame, "bad_fragment");
            }
        }
        Some((whole?, longest))
    }

    fn has_room_for(&self, frame: &Frame) -> bool {
        let is_large = |frame: &Frame| frame.len() > MAX_SMALL_LEN;
        let large = self.0.iter().filter(|queued| is_large(&queued.fragment.frame));
        self.0.len() < MAX_FRAGMENTS && (!is_large(frame) || large.count() < MAX_LARGE)
    }

    fn drop_oldest(&mut self, cx: &mut Context) {
        if let Some(oldest) = self.0.pop_front() {
            cx.discard(oldest.fragment.frame, "incomplete");
        }
    }

    /// Drops the fragments that have timed out at `now`, and sets the timer for the next.
    pub fn expire(&mut self, now: Time, cx: &mut Context) {
        while let Some(oldest) = self.0.front() {
            if now.since(oldest.arrived) < REASSEMBLY_TIMEOUT {
                return cx.wake_at(oldest.arrived + REASSEMBLY_TIMEOUT);
            }
            self.drop_oldest(cx);
        }
    }
}
