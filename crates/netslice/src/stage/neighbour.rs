//! Finding one neighbour's Ethernet address, by ARP or neighbour discovery.

use super::Context;
use crate::frame::SMALL_FRAME;
use crate::{Batch, Frame, Time};
use netslice_wire::Mac;
use netslice_wire::header::Ethernet;
use netslice_wire::neighbour::{self, Question};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

// These three are the defaults of RFC 4861 §10.
/// An answer is trusted for this long. After that it is still used while we ask again.
const REACHABLE_TIME: Duration = Duration::from_secs(30);
const RETRANSMIT_TIME: Duration = Duration::from_secs(1);
const MAX_REQUESTS: u32 = 3;
/// How soon a replica with waiting frames first looks whether another has had the answer.
const FIRST_POLL: Duration = Duration::from_micros(100);
const NO_NEIGHBOUR: &str = "no_neighbour";

/// What all replicas know. An answer may arrive on any of them.
#[derive(Debug, Default)]
struct Shared {
    /// The Ethernet address in the low six bytes, or zero while it is unknown.
    mac: AtomicU64,
    /// When the neighbour last answered, in nanoseconds.
    confirmed: AtomicU64,
    /// When it was last given up for not answering.
    failed: AtomicU64,
}

/// A round of requests that has had no answer yet.
#[derive(Clone, Copy, Debug)]
struct Asking {
    since: Time,
    requests: u32,
}

/// A station on the link of one output, such as a tunnel's far end or the router that leads to it.
///
/// It asks for the station's Ethernet address when there is something to send, and holds frames until
/// the answer comes. Clone it for each replica, and they share the answer. The stage needs
/// [`Intake::with_neighbour_messages`](crate::port::Intake::with_neighbour_messages), and has to
/// [hold](crate::Needs::holds) [`MAX_WAITING`](Self::MAX_WAITING) frames. `docs/endpoint.md` has an example.
#[derive(Debug)]
pub struct Neighbour {
    output: usize,
    own_address: IpAddr,
    address: IpAddr,
    shared: Arc<Shared>,
    asking: Option<Asking>,
    waiting: Batch,
}

impl Clone for Neighbour {
    fn clone(&self) -> Self {
        let shared = Arc::clone(&self.shared);
        Neighbour { shared, ..Self::new(self.output, self.own_address, self.address) }
    }
}

impl Neighbour {
    /// The most frames that wait for an answer. More are dropped as `no_neighbour`.
    pub const MAX_WAITING: usize = 64;
    /// The most large frames among them, for [`Needs::holds_large`](crate::Needs::holds_large).
    pub const MAX_LARGE: usize = 4;

    /// The station with `address` on the link of `output`. Our requests come from `own_address`.
    pub fn new(output: usize, own_address: IpAddr, address: IpAddr) -> Self {
        let waiting = Batch::with_capacity(Self::MAX_WAITING);
        Neighbour { output, own_address, address, shared: Arc::default(), asking: None, waiting }
    }

    /// The station's IP address.
    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// The station's Ethernet address, if that is known.
    #[inline]
    pub fn mac(&self) -> Option<Mac> {
        let [_, _, mac @ ..] = self.shared.mac.load(Relaxed).to_be_bytes();
        (mac != [0; 6]).then_some(Mac(mac))
    }

    /// Whether the last round of requests has gone unanswered.
    pub fn has_failed(&self) -> bool {
        self.shared.failed.load(Relaxed) > self.shared.confirmed.load(Relaxed)
    }

    fn confirmed(&self) -> Time {
        Time::from_nanos(self.shared.confirmed.load(Relaxed))
    }

    /// Takes ARP and neighbour discovery out of a batch that has come from the station's link, and learns
    /// from them.
    #[inline]
    pub fn learn(&mut self, batch: &mut Batch, cx: &mut Context) {
        let mut has_learned = false;
        for frame in batch.extract(|frame| sender_of(frame).is_some()) {
            if let Some((address, Mac([a, b, c, d, e, f]))) = sender_of(&frame)
                && address == self.address
                && a & 1 == 0
            {
                self.shared.mac.store(u64::from_be_bytes([0, 0, a, b, c, d, e, f]), Relaxed);
                self.shared.confirmed.store(cx.now().as_nanos(), Relaxed);
                has_learned = true;
            }
            cx.consume(frame);
        }
        if has_learned {
            self.timer(cx);
        }
    }

    /// Gives the frames of `batch` their Ethernet addresses, and sends them to the station, now or once it
    /// has answered.
    #[inline]
    pub fn send(&mut self, batch: &mut Batch, cx: &mut Context) {
        if batch.is_empty() {
            return;
        }
        let mac = self.mac();
        if self.asking.is_none() && (mac.is_none() || cx.now() > self.confirmed() + REACHABLE_TIME)
        {
            self.asking = Some(Asking { since: cx.now(), requests: 0 });
            self.timer(cx);
        }
        let Some(mac) = mac else { return self.hold(batch, cx) };
        send_to(mac, self.output, &mut self.waiting, cx);
        send_to(mac, self.output, batch, cx);
    }

    #[cold]
    fn hold(&mut self, batch: &mut Batch, cx: &mut Context) {
        let is_large = |frame: &Frame| frame.len() > SMALL_FRAME;
        for frame in batch.drain() {
            let large = || self.waiting.iter().filter(|frame| is_large(frame)).count();
            let is_full = self.waiting.len() == Self::MAX_WAITING
                || (is_large(&frame) && large() == Self::MAX_LARGE);
            if is_full { cx.discard(frame, NO_NEIGHBOUR) } else { self.waiting.push(frame) }
        }
    }

    /// Repeats a request, and sends or gives up the frames that wait. Call it from [`Stage::timer`](crate::Stage::timer).
    pub fn timer(&mut self, cx: &mut Context) {
        if let Some(mac) = self.mac() {
            send_to(mac, self.output, &mut self.waiting, cx);
        }
        let Some(Asking { since, mut requests }) = self.asking.take() else { return };
        if self.confirmed() >= since && self.mac().is_some() {
            return;
        }
        let now = cx.now();
        if now >= since + RETRANSMIT_TIME * requests {
            if requests == MAX_REQUESTS {
                self.shared.mac.store(0, Relaxed);
                self.shared.failed.store(now.as_nanos(), Relaxed);
                return self.finish(cx);
            }
            self.ask(cx);
            requests += 1;
        }
        self.asking = Some(Asking { since, requests });
        cx.wake_at(since + RETRANSMIT_TIME * requests);
        if self.mac().is_none() && cx.replicas() > 1 {
            cx.wake_at(now + now.since(since).max(FIRST_POLL));
        }
    }

    fn ask(&self, cx: &mut Context) {
        let mac = cx.mac(self.output).unwrap_or_default();
        let mut room = [0; neighbour::MAX_REQUEST_LEN];
        match cx.create(neighbour::write_request(
            mac,
            Some(self.own_address),
            self.address,
            &mut room,
        )) {
            Some(request) => cx.send(self.output, request),
            None => cx.count_lost_copy(),
        }
    }

    /// Drops the frames that still wait. Call it from [`Stage::finish`](crate::Stage::finish).
    pub fn finish(&mut self, cx: &mut Context) {
        cx.discard_all(&mut self.waiting, NO_NEIGHBOUR);
    }
}

/// Who has sent `frame`, if it is ARP or neighbour discovery.
#[inline]
fn sender_of(frame: &[u8]) -> Option<(IpAddr, Mac)> {
    let is_ipv4 = frame.get(12..14) == Some(&[8, 0]);
    if is_ipv4 {
        return None;
    }
    neighbour::answer(frame).or_else(|| Some(Question::read(frame)?.asker()))
}

#[inline]
fn send_to(mac: Mac, output: usize, frames: &mut Batch, cx: &mut Context) {
    let own = cx.mac(output).unwrap_or_default();
    for link in frames.iter_mut().filter_map(|frame| Ethernet::view_mut(frame)) {
        link.set_destination(mac).set_source(own);
    }
    // Moving the frames one by one leaves each batch its own capacity.
    frames.drain().for_each(|frame| cx.send(output, frame));
}
