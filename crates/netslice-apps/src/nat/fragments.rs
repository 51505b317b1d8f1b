//! Fragments through a NAT, in any order and without reassembly (RFC 4787 REQ-14).
//!
//! Only the first fragment has ports. What was done to it is noted for the others, and those that
//! come before it wait.

use super::packet::{End, set_address, set_id};
use hashbrown::HashMap;
use netslice::wire::header::{Ethernet, Ipv4};
use netslice::{Batch, Context, Frame, Time};
use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::time::Duration;

pub const MAX_WAITING: usize = 256;
const MAX_DATAGRAMS: usize = 4096;
const PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_SMALL: usize = 1792;
pub const MAX_LARGE: usize = 8;

/// What ties the fragments of a datagram together.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Datagram {
    addresses: [Ipv4Addr; 2],
    id: u16,
    protocol: u8,
    from_outside: bool,
}

impl Datagram {
    pub fn of(ip: &Ipv4, from_outside: bool) -> Self {
        Datagram {
            addresses: [ip.source(), ip.destination()],
            id: ip.id(),
            protocol: ip.protocol(),
            from_outside,
        }
    }
}

struct Translated {
    to: Datagram,
    since: Time,
    /// Its bytes that have passed, and how many it has, once that is known.
    passed: usize,
    len: Option<usize>,
}

pub struct Fragments {
    known: HashMap<Datagram, Translated>,
    /// These two are oldest first.
    order: VecDeque<(Datagram, Time)>,
    waiting: VecDeque<(Datagram, Time, Frame)>,
}

fn header(frame: &[u8]) -> Ipv4 {
    frame.get(Ethernet::LEN..).and_then(Ipv4::view).copied().unwrap_or_default()
}

impl Fragments {
    pub fn new() -> Self {
        Fragments {
            known: HashMap::with_capacity(2 * MAX_DATAGRAMS),
            order: VecDeque::with_capacity(MAX_DATAGRAMS),
            waiting: VecDeque::with_capacity(MAX_WAITING),
        }
    }

    /// Takes a first fragment that has been translated from `was`, and appends it to `out` with
    /// those that have waited for it.
    pub fn first(&mut self, was: Datagram, frame: Frame, now: Time, out: &mut Batch) {
        if self.order.len() == MAX_DATAGRAMS {
            self.forget_oldest();
        }
        self.order.push_back((was, now));
        self.known.insert(
            was,
            Translated {
                to: Datagram::of(&header(&frame), was.from_outside),
                since: now,
                passed: 0,
                len: None,
            },
        );
        let _ = self.pass(was, frame, out);
        for _ in 0..self.waiting.len() {
            let Some((datagram, since, frame)) = self.waiting.pop_front() else { break };
            let frame =
                if datagram == was { self.pass(was, frame, out).err() } else { Some(frame) };
            self.waiting.extend(frame.map(|frame| (datagram, since, frame)));
        }
    }

    pub fn later(&mut self, datagram: Datagram, frame: Frame, out: &mut Batch, cx: &mut Context) {
        let Err(frame) = self.pass(datagram, frame, out) else { return };
        let is_large = |frame: &Frame| frame.len() > LONGEST_SMALL;
        if is_large(&frame)
            && self.waiting.iter().filter(|(.., frame)| is_large(frame)).count() >= MAX_LARGE
        {
            return cx.discard(frame, "no_first_fragment");
        }
        if let Some((.., oldest)) =
            (self.waiting.len() == MAX_WAITING).then(|| self.waiting.pop_front()).flatten()
        {
            cx.discard(oldest, "no_first_fragment");
        }
        self.waiting.push_back((datagram, cx.now(), frame));
    }

    fn pass(&mut self, datagram: Datagram, mut frame: Frame, out: &mut Batch) -> Result<(), Frame> {
        let Some(known) = self.known.get_mut(&datagram) else { return Err(frame) };
        let (ip, len) = (header(&frame), frame.len().saturating_sub(Ethernet::LEN));
        let packet = &mut frame[Ethernet::LEN..];
        set_address(End::Source, known.to.addresses[0], packet);
        set_address(End::Destination, known.to.addresses[1], packet);
        set_id(known.to.id, packet);
        known.passed += len.saturating_sub(ip.header_len());
        if ip.fragment() & Ipv4::MORE_FRAGMENTS == 0 {
            known.len = Some(ip.fragment_offset() + len.saturating_sub(ip.header_len()));
        }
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

    /// Gives up what is too old at `now`, and asks for the timer.
    pub fn expire(&mut self, now: Time, cx: &mut Context) {
        while self.order.front().is_some_and(|(_, since)| now.since(*since) >= PATIENCE) {
            self.forget_oldest();
        }
        while self.waiting.front().is_some_and(|(_, since, _)| now.since(*since) >= PATIENCE) {
            self.waiting
                .pop_front()
                .into_iter()
                .for_each(|(.., frame)| cx.discard(frame, "no_first_fragment"));
        }
        let oldest = self
            .order
            .front()
            .map(|(_, since)| *since)
            .into_iter()
            .chain(self.waiting.front().map(|(_, since, _)| *since));
        oldest.for_each(|since| cx.wake_at(since + PATIENCE));
    }
}
