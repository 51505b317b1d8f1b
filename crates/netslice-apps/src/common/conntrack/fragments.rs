//! Fragments in any order and without reassembly (RFC 4787 REQ-14).
//!
//! Only the first fragment has ports. The decision about it is recorded for the later fragments, and
//! any of those that arrive before it are held.

use super::headers::{Fragment, Network};
use crate::common::hold_queue::HoldQueue;
use hashbrown::HashMap;
use netslice::{Batch, Context, Frame, Time};
use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

const MAX_DATAGRAMS: usize = 4096;
const TIMEOUT: Duration = Duration::from_secs(2);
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
    /// The datagram of an Ethernet frame, if that is a fragment. Fragments from different `side`s
    /// never belong together.
    pub fn of(frame: &[u8], side: usize) -> Option<Self> {
        let Network { source, destination, protocol, fragment, .. } = Network::of_frame(frame)?;
        let protocol = if source.is_ipv6() { 0 } else { protocol };
        Some(Datagram { source, destination, id: fragment?.id, protocol, side })
    }

    /// Which of `replicas` must see all fragments of this datagram. See [`Context::hand_to`].
    pub fn replica(&self, replicas: usize) -> usize {
        let low_bits = |address| match address {
            IpAddr::V4(address) => address.to_bits(),
            IpAddr::V6(address) => address.to_bits() as u32,
        };
        let hosts = low_bits(self.source) ^ low_bits(self.destination);
        (hosts.wrapping_mul(0x9e37_79b1) >> 16) as usize % replicas
    }
}

/// A datagram whose first fragment has passed.
struct Accepted<Note> {
    note: Note,
    since: Time,
    bytes_passed: usize,
    /// The datagram's length, which its last fragment gives.
    len: Option<usize>,
}

/// A datagram, and when one of its fragments arrived.
#[derive(Clone, Copy)]
struct Arrival {
    datagram: Datagram,
    time: Time,
}

/// The datagrams whose later fragments may pass.
struct AcceptedDatagrams<Note> {
    apply: fn(&Note, &mut Frame),
    by_datagram: HashMap<Datagram, Accepted<Note>>,
    /// The first fragments, oldest first.
    order: VecDeque<Arrival>,
}

impl<Note> AcceptedDatagrams<Note> {
    /// Appends a fragment to `out` if its datagram is accepted, and otherwise gives it back.
    fn pass(&mut self, datagram: Datagram, mut frame: Frame, out: &mut Batch) -> Result<(), Frame> {
        let Some(accepted) = self.by_datagram.get_mut(&datagram) else { return Err(frame) };
        if let Some(Fragment { offset, len, is_last, .. }) =
            Network::of_frame(&frame).and_then(|network| network.fragment)
        {
            accepted.bytes_passed += len;
            if is_last {
                accepted.len = Some(offset + len);
            }
        }
        (self.apply)(&accepted.note, &mut frame);
        // The next datagram with this ID may be for another port.
        if accepted.len == Some(accepted.bytes_passed) {
            self.by_datagram.remove(&datagram);
        }
        out.push(frame);
        Ok(())
    }

    fn forget_oldest(&mut self) {
        if let Some(Arrival { datagram, time }) = self.order.pop_front()
            && self.by_datagram.get(&datagram).is_some_and(|accepted| accepted.since == time)
        {
            self.by_datagram.remove(&datagram);
        }
    }
}

/// Lets later fragments follow their first. Each replica has its own.
///
/// `Note` is the decision about a first fragment, such as the address to translate it to.
pub struct Fragments<Note> {
    accepted: AcceptedDatagrams<Note>,
    waiting: HoldQueue<Arrival>,
}

impl<Note> Fragments<Note> {
    /// The most frames that wait, which the stage has to add to [`Needs::holds`](netslice::Needs::holds).
    pub const MAX_WAITING: usize = 256;
    /// The most large frames among them, for [`Needs::holds_large`](netslice::Needs::holds_large).
    pub const MAX_LARGE: usize = 8;

    /// `apply` is called for each fragment that passes, with the note of its datagram.
    pub fn new(apply: fn(&Note, &mut Frame)) -> Self {
        let accepted = AcceptedDatagrams {
            apply,
            by_datagram: HashMap::with_capacity(2 * MAX_DATAGRAMS),
            order: VecDeque::with_capacity(MAX_DATAGRAMS),
        };
        Fragments { accepted, waiting: HoldQueue::new(Self::MAX_WAITING, Self::MAX_LARGE) }
    }

    /// Takes a first fragment that may pass, and appends it to `out` with those that waited for it.
    pub fn first(
        &mut self,
        datagram: Datagram,
        note: Note,
        frame: Frame,
        out: &mut Batch,
        cx: &mut Context,
    ) {
        let accepted = &mut self.accepted;
        if accepted.order.len() == MAX_DATAGRAMS {
            accepted.forget_oldest();
        }
        accepted.order.push_back(Arrival { datagram, time: cx.now() });
        let entry = Accepted { note, since: cx.now(), bytes_passed: 0, len: None };
        accepted.by_datagram.insert(datagram, entry);
        let _ = accepted.pass(datagram, frame, out);
        self.waiting.offer_each(|arrival, frame| {
            if arrival.datagram != datagram {
                return Err(frame);
            }
            accepted.pass(datagram, frame, out)
        });
        self.expire(cx.now(), cx);
    }

    /// Takes a later fragment, and appends it to `out` now or when its first has passed. If that does
    /// not happen within 2 s, the fragment is dropped as `no_first_fragment`.
    pub fn later(&mut self, datagram: Datagram, frame: Frame, out: &mut Batch, cx: &mut Context) {
        let Err(frame) = self.accepted.pass(datagram, frame, out) else { return };
        if self.waiting.is_full() && !self.waiting.exceeds_large_limit(&frame) {
            self.drop_oldest(cx);
        }
        match self.waiting.push(Arrival { datagram, time: cx.now() }, frame) {
            Ok(()) => self.expire(cx.now(), cx),
            Err(frame) => cx.discard(frame, NO_FIRST_FRAGMENT),
        }
    }

    fn drop_oldest(&mut self, cx: &mut Context) {
        if let Some((_, frame)) = self.waiting.pop() {
            cx.discard(frame, NO_FIRST_FRAGMENT);
        }
    }

    /// Drops what is too old at `now`, and sets the stage's timer. Call it when that timer fires.
    pub fn expire(&mut self, now: Time, cx: &mut Context) {
        let has_expired = |arrival: &Arrival| now.since(arrival.time) >= TIMEOUT;
        while self.accepted.order.front().is_some_and(has_expired) {
            self.accepted.forget_oldest();
        }
        while self.waiting.oldest().is_some_and(has_expired) {
            self.drop_oldest(cx);
        }
        if let Some(oldest) = self.accepted.order.front() {
            cx.wake_at(oldest.time + TIMEOUT);
        }
        if let Some(oldest) = self.waiting.oldest() {
            cx.wake_at(oldest.time + TIMEOUT);
        }
    }
}
