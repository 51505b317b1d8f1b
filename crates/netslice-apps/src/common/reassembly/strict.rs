//! A reassembly queue for traffic that anyone may have sent. It refuses overlaps, and keeps the fragments.

use super::{Fragment, HeldFragment, join_with_options};
use crate::common::delay_line::SMALL_FRAME;
use netslice::{Batch, Context, Frame, Time};
use std::time::Duration;

/// Linux waits as long for IPv4.
const TIMEOUT: Duration = Duration::from_secs(30);
/// The drop reason of the fragments of a datagram that overlap, or do not fit together.
pub const BAD_FRAGMENT: &str = "bad_fragment";
const INCOMPLETE: &str = "incomplete";

struct Waiting<Note> {
    fragment: HeldFragment,
    side: u64,
    note: Note,
    arrived: Time,
}

/// The fragments that wait for the rest of their datagrams, oldest first. Each has a `Note` of the caller's.
pub struct StrictQueue<Note>(Vec<Waiting<Note>>);

/// Whether two fragments are of one datagram. In IPv6 the protocol is not a part of its identity.
fn is_sibling(one: &Fragment, other: &Fragment) -> bool {
    (one.source, one.destination, one.id) == (other.source, other.destination, other.id)
        && (one.source.is_ipv6() || one.protocol == other.protocol)
}

impl<Note: Copy> StrictQueue<Note> {
    pub const MAX_FRAGMENTS: usize = 256;
    /// The most large buffers, of which one is for the whole datagram.
    pub const MAX_LARGE: usize = 17;

    pub fn new() -> Self {
        StrictQueue(Vec::with_capacity(Self::MAX_FRAGMENTS))
    }

    /// Takes a fragment. If it completes its datagram, that is returned with the note of its first
    /// fragment, and its fragments are appended to `released` in the order in which they came.
    /// Fragments from different `side`s never belong together.
    pub fn add(
        &mut self,
        header: Fragment,
        (side, note): (u64, Note),
        frame: Frame,
        released: &mut Batch,
        cx: &mut Context,
    ) -> Option<(Frame, Note)> {
        while let Some(oldest) = self.in_the_way_of(&frame) {
            cx.discard(self.0.remove(oldest).fragment.frame, INCOMPLETE);
        }
        // An atomic fragment has nothing to do with others of its identification (RFC 6946 §4).
        let side = if header.is_atomic() { u64::MAX } else { side };
        let is_own = |other: &Waiting<Note>| {
            other.side == side && is_sibling(&other.fragment.header, &header)
        };
        let others = || self.0.iter().filter(|it| is_own(it)).map(|it| &it.fragment.header);
        let span = header.span();
        if others().any(|other| other.span() == span) {
            cx.discard(frame, BAD_FRAGMENT);
            return None;
        }
        // An overlap ends the whole datagram (RFC 5722), since the receiver might resolve it otherwise.
        let conflicts = |other: &Fragment| {
            let overlaps = other.span().start < span.end && span.start < other.span().end;
            let ends_early = |last: &Fragment, end| last.is_last && last.span().end < end;
            overlaps || ends_early(other, span.end) || ends_early(&header, other.span().end)
        };
        let is_sound = !span.is_empty() && header.fits(frame.len()) && !others().any(conflicts);
        let received: usize = others().chain([&header]).map(|it| it.data.len()).sum();
        let len = others().chain([&header]).find(|it| it.is_last).map(|last| last.span().end);

        let fragment = HeldFragment { header: header.clone(), frame };
        self.0.push(Waiting { fragment, side, note, arrived: cx.now() });
        if is_sound && len != Some(received) {
            cx.wake_at(cx.now() + TIMEOUT);
            return None;
        }
        let all = self.0.iter().filter(|it| is_own(it));
        let first =
            if is_sound { all.clone().find(|it| it.fragment.header.offset == 0) } else { None };
        let whole = first.and_then(|first| {
            let fragments = all.map(|it| &it.fragment);
            Some((join_with_options(&first.fragment, fragments, received, cx)?, first.note))
        });
        for Waiting { fragment, .. } in self.0.extract_if(.., |it| is_own(it)) {
            match whole {
                Some(_) => released.push(fragment.frame),
                None => cx.discard(fragment.frame, BAD_FRAGMENT),
            }
        }
        whole
    }

    /// Moves the fragments whose note `is_moving` to another queue.
    pub fn move_to(&mut self, other: &mut Self, is_moving: impl Fn(Note) -> bool) {
        other.0.extend(self.0.extract_if(.., |it| is_moving(it.note)));
        other.0.sort_by_key(|it| it.arrived);
    }

    /// The fragment that has to go before `frame` can wait, if any has to.
    fn in_the_way_of(&self, frame: &Frame) -> Option<usize> {
        let is_large = |it: &Waiting<Note>| it.fragment.frame.len() > SMALL_FRAME;
        if frame.len() > SMALL_FRAME
            && self.0.iter().filter(|it| is_large(it)).count() + 1 >= Self::MAX_LARGE
        {
            return self.0.iter().position(is_large);
        }
        (self.0.len() >= Self::MAX_FRAGMENTS).then_some(0)
    }

    /// Drops the fragments that have timed out at `now`, and sets the timer for the next.
    pub fn expire(&mut self, now: Time, cx: &mut Context) {
        let expired = self.0.partition_point(|it| now.since(it.arrived) >= TIMEOUT);
        for Waiting { fragment, .. } in self.0.drain(..expired) {
            cx.discard(fragment.frame, INCOMPLETE);
        }
        if let Some(oldest) = self.0.first() {
            cx.wake_at(oldest.arrived + TIMEOUT);
        }
    }
}
