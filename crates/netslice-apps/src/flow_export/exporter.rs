//! The records that wait to be exported, and the pace at which they leave.

use super::Settings;
use super::ipfix::{Encoder, Record};
use netslice::port::Backend;
use netslice::wire::Builder;
use netslice::{Context, Time};
use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

/// The most messages that leave at once. A collector's socket takes about 90 by default.
const BURST: u32 = 16;
/// A record waits this long for others to share its message.
const BATCHING_DELAY: Duration = Duration::from_millis(100);

/// Sends records on the stage's last output.
pub struct Exporter {
    output: usize,
    pending: VecDeque<Record>,
    encoder: Encoder,
    /// A datagram to the collector without a payload.
    headers: Vec<u8>,
    /// The time between two messages.
    gap: Duration,
    /// When the next message may leave, if any waits.
    due: Option<Time>,
    /// When the last message left.
    pub last_sent: Time,
}

impl Exporter {
    pub fn new(settings: &Settings, cx: &Context) -> Self {
        let output = cx.outputs().saturating_sub(1);
        // The socket fills in its own address and port.
        let source: IpAddr = match settings.collector.ip() {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let is_file = cx.port(output).is_some_and(|port| port.backend == Backend::Pcap);
        let per_second = settings.max_messages as u32;
        Exporter {
            output,
            // There is room for all flows to end at once, while as many records wait.
            pending: VecDeque::with_capacity(2 * settings.max_flows + Self::RESERVE),
            encoder: Encoder::new(settings.domain.wrapping_add(cx.replica() as u32)),
            headers: Builder::udp((source, 0).into(), settings.collector).build(),
            gap: if is_file { Duration::ZERO } else { Duration::from_secs(1) / per_second },
            due: None,
            last_sent: Time::default(),
        }
    }

    /// Room for the records of several batches, however small the table is.
    pub const RESERVE: usize = 16 << 10;

    /// How many more records can wait.
    #[inline]
    pub fn room(&self) -> usize {
        self.pending.capacity() - self.pending.len()
    }

    pub fn waiting(&self) -> usize {
        self.pending.len()
    }

    #[inline]
    pub fn add(&mut self, record: Record) {
        self.pending.push_back(record);
    }

    /// Sends the messages that are due, and sets the stage's timer. `clock` is the time of the traffic.
    #[inline]
    pub fn poll(&mut self, clock: Time, cx: &mut Context) {
        if self.pending.is_empty() {
            return;
        }
        let now = cx.now();
        let due = *self.due.get_or_insert(now + BATCHING_DELAY);
        if now < due {
            return cx.wake_at(due);
        }
        let room = cx.room(self.output).min(BURST as usize);
        let sent = self.send(room, clock, cx);
        let next = now + self.gap * sent as u32;
        self.due = (!self.pending.is_empty()).then_some(next);
        match self.due {
            Some(_) if room == 0 => cx.wake_on_room(self.output),
            Some(next) => cx.wake_at(next),
            None => {}
        }
    }

    /// Sends up to `most` messages at once, and returns how many it has sent.
    pub fn send(&mut self, most: usize, clock: Time, cx: &mut Context) -> usize {
        let before = self.pending.len();
        let mut sent = 0;
        while sent < most
            && !self.pending.is_empty()
            && let Some(mut frame) = cx.create(&self.headers)
        {
            let message = self.encoder.encode(&mut self.pending, clock);
            match frame.set_payload(message.len(), |payload| payload.copy_from_slice(message)) {
                Ok(()) => cx.send(self.output, frame),
                Err(error) => cx.discard(frame, error.reason()),
            }
            self.last_sent = cx.now();
            sent += 1;
        }
        if self.pending.is_empty() {
            // The ring starts again at its front, so that memory beyond what is needed stays untouched.
            self.pending.clear();
        }
        cx.count("records_exported", (before - self.pending.len()) as u64);
        sent
    }
}
