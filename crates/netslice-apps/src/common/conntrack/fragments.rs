//! Fragments in any order and without reassembly (RFC 4787 REQ-14).
//!
//! Only the first fragment has ports. What was decided about it is noted for the others, and those
//! that come before it wait.

use super::headers::{Fragment, Network};
use hashbrown::HashMap;
use netslice::{Batch, Context, Frame, Time};
use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

const MAX_DATAGRAMS: usize = 4096;
const TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_SMALL: usize = 1792;
const NO_FIRST_FRAGMENT: &str = "no_first_fragment";

/// What ties the fragments of a datagram together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Datagram {
    source: IpAddr,
    destination: IpAddr,
    id: u32,
    /// Zero in IPv6, where only the first fragment's counts (RFC 8200 §4.5).
    protocol: u8,
    side: usize,
}

impl Datagram {
    /// That of an Ethernet frame, if it is a fragment. Those from different `side`s never mix.
    pub fn of(frame: &[u8], side: usize) -> Option<Self> {
        let Network { source, destination, protocol, fragment, .. } = Network::of_frame(frame)?;
        let protocol = if source.is_ipv6() { 0 } else { protocol };
        Some(Datagram { source, destination, id: fragment?.id, protocol, side })
    }

    /// The one of so many replicas that has to see all its fragments. See [`Context::hand_to`].
    pub fn replica(&self, replicas: usize) -> usize {
        let low_bits = |address| match address {
            IpAddr::V4(address) => address.to_bits(),
            IpAddr::V6(address) => address.to_bits() as u32,
        };
        let hosts = low_bits(self.source) ^ low_bits(self.destination);
        (hosts.wrapping_mul(0x9e37_79b1) >> 16) as usize % replicas
    }
}

struct Known<Note> {
    note: Note,
    since: Time,
    /// Its bytes that have passed, and how many it has, once that is known.
    passed: usize,
    len: Option<usize>,
}

/// Lets later fragments follow their first. Each replica has its own.
///
/// `Note` is what was decided about the first. The function that `new` takes applies it to each.
pub struct Fragments<Note> {
    apply: fn(&Note, &mut Frame),
    known: HashMap<Datagram, Known<Note>>,
    /// These two are oldest first.
    order: VecDeque<(Datagram, Time)>,
    waiting: VecDeque<(Datagram, Time, Frame)>,
}

impl<Note> Fragments<Note> {
    /// The most frames that wait, which the stage has to add to [`Needs::holds`](netslice::Needs::holds).
    pub const MAX_WAITING: usize = 256;
    /// The most large ones among them, for [`Needs::holds_large`](netslice::Needs::holds_large).
    pub const MAX_LARGE: usize = 8;

    /// Knows of none yet.
    pub fn new(apply: fn(&Note, &mut Frame)) -> Self {
        Fragments {
            apply,
            known: HashMap::with_capacity(2 * MAX_DATAGRAMS),
            order: VecDeque::with_capacity(MAX_DATAGRAMS),
            waiting: VecDeque::with_capacity(Self::MAX_WAITING),
        }
    }

    /// Takes a first fragment that may pass, and appends it to `out` with those that have waited for it.
    pub fn first(
        &mut self,
        datagram: Datagram,
        note: Note,
        frame: Frame,
        out: &mut Batch,
        cx: &mut Context,
    ) {
        if self.order.len() == MAX_DATAGRAMS {
            self.forget_oldest();
        }
        self.order.push_back((datagram, cx.now()));
        self.known.insert(datagram, Known { note, since: cx.now(), passed: 0, len: None });
        let _ = self.pass(datagram, frame, out);
        for _ in 0..self.waiting.len() {
            let Some((other, since, frame)) = self.waiting.pop_front() else { break };
            let kept =
                if other == datagram { self.pass(other, frame, out).err() } else { Some(frame) };
            self.waiting.extend(kept.map(|frame| (other, since, frame)));
        }
        self.expire(cx.now(), cx);
    }

    /// Takes a later fragment, and appends it to `out` now or when its first has passed. If that does
    /// not happen within 2 s, it is dropped as `no_first_fragment`.
    pub fn later(&mut self, datagram: Datagram, frame: Frame, out: &mut Batch, cx: &mut Context) {
        let Err(frame) = self.pass(datagram, frame, out) else { return };
        let is_large = |frame: &Frame| frame.len() > LONGEST_SMALL;
        let large = self.waiting.iter().filter(|(.., frame)| is_large(frame));
        if is_large(&frame) && large.count() >= Self::MAX_LARGE {
            return cx.discard(frame, NO_FIRST_FRAGMENT);
        }
        if self.waiting.len() == Self::MAX_WAITING {
            self.drop_oldest(cx);
        }
        self.waiting.push_back((datagram, cx.now(), frame));
        self.expire(cx.now(), cx);
    }

    fn pass(&mut self, datagram: Datagram, mut frame: Frame, out: &mut Batch) -> Result<(), Frame> {
        let Some(known) = self.known.get_mut(&datagram) else { return Err(frame) };
        if let Some(Fragment { offset, len, is_last, .. }) =
            Network::of_frame(&frame).and_then(|network| network.fragment)
        {
            known.passed += len;
            if is_last {
                known.len = Some(offset + len);
            }
        }
        (self.apply)(&known.note, &mut frame);
        // The next datagram with this ID may be for another port.
        if known.len == Some(known.passed) {
            self.known.remove(&datagram);
        }
        out.push(frame);
        Ok(())
    }

    fn forget_oldest(&mut self) {
        if let Some((datagram, since)) = self.order.pop_front()
            && self.known.get(&datagram).is_some_and(|known| known.since == since)
        {
            self.known.remove(&datagram);
        }
    }

    fn drop_oldest(&mut self, cx: &mut Context) {
        if let Some((.., frame)) = self.waiting.pop_front() {
            cx.discard(frame, NO_FIRST_FRAGMENT);
        }
    }

    /// Gives up what is too old at `now`, and asks for the timer. Call it in the stage's timer.
    pub fn expire(&mut self, now: Time, cx: &mut Context) {
        while self.order.front().is_some_and(|(_, since)| now.since(*since) >= TIMEOUT) {
            self.forget_oldest();
        }
        while self.waiting.front().is_some_and(|(_, since, _)| now.since(*since) >= TIMEOUT) {
            self.drop_oldest(cx);
        }
        if let Some(&(_, since)) = self.order.front() {
            cx.wake_at(since + TIMEOUT);
        }
        if let Some(&(_, since, _)) = self.waiting.front() {
            cx.wake_at(since + TIMEOUT);
        }
    }
}
