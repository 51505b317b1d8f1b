//! A generator of UDP test traffic, with sequence numbers and timestamps for the [sink](crate::sink).

mod span;
mod template;
mod traffic;
mod turns;

pub use span::{Addresses, UdpPorts};
pub use traffic::{DEFAULT_PORT, Size, Tag, Traffic};

use crate::common::{FCS, schedule::Schedule, stamp::Stamp};
use netslice::port::Intake;
use netslice::wire::header::{Ethernet, Vlan};
use netslice::{Batch, Context, Error, Frame, Needs, Result, Stage};
use std::time::Duration;
use template::Template;
use turns::Turns;

const OUTPUT: usize = 0;
/// A buffer may have to be fetched from the core that read it. That overlaps with writing this many.
const LOOKAHEAD: usize = 12;

/// Sends [`Traffic`] on output 0, never faster than the port takes it. Each slice has its own flows.
#[derive(Clone, Debug)]
pub struct Generator {
    traffic: Traffic,
    lengths: Vec<usize>,
    templates: Vec<Template>,
    next_template: usize,
    flows: u32,
    turns: Turns,
    left: u64,
    schedule: Option<Schedule>,
    lateness: Option<(Duration, Duration)>,
    scratch: Scratch,
}

/// Empty between two calls, so a copy is a new one.
#[derive(Debug)]
struct Scratch(Batch);

impl Default for Scratch {
    fn default() -> Self {
        Scratch(Batch::with_capacity(512))
    }
}

impl Clone for Scratch {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Generator {
    /// Checks the description. Clone the result for each slice.
    pub fn new(traffic: Traffic) -> Result<Self> {
        let lengths = traffic.lengths()?;
        let (dimensions, flows) = traffic.dimensions()?;
        let turns = Turns::new(dimensions, 0..flows);
        let templates = Vec::new();
        Ok(Generator {
            traffic,
            lengths,
            templates,
            next_template: 0,
            flows,
            turns,
            left: 0,
            schedule: None,
            lateness: None,
            scratch: Scratch::default(),
        })
    }

    /// How many flows there are, over all slices.
    pub fn flows(&self) -> usize {
        self.flows as usize
    }

    pub(crate) fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    /// The lengths that its UDP payloads have.
    pub(crate) fn payload_lens(&self) -> Vec<usize> {
        self.lengths.iter().map(|len| len - self.traffic.headers_len()).collect()
    }

    /// How many packets this instance has made.
    pub(crate) fn made(&self) -> u64 {
        let Turns { flows, flow, round, .. } = &self.turns;
        round * flows.len() as u64 + u64::from(flow - flows.start)
    }

    /// Whether this instance has made packet `number` of the whole run.
    pub(crate) fn has_made(&self, number: u64) -> bool {
        let round = number / u64::from(self.flows);
        let flow = (number % u64::from(self.flows)) as u32;
        self.turns.flows.contains(&flow) && (round, flow) < (self.turns.round, self.turns.flow)
    }

    /// A number above all that it has made.
    pub(crate) fn end_of_numbers(&self) -> u64 {
        self.turns.round * u64::from(self.flows) + u64::from(self.turns.flow)
    }

    /// For a paced run that has ended: how far behind it was, and how long it took.
    pub(crate) fn lateness(&self) -> Option<(Duration, Duration)> {
        self.lateness
    }

    /// For unpaced frames of one size.
    fn send_at_once(&mut self, count: u64, cx: &mut Context) {
        let template = &self.templates[0];
        let run = self.traffic.run;
        let now = cx.now();
        cx.alloc_many(template.len(), count as usize, &mut self.scratch.0);
        let frames = &mut self.scratch.0[..];
        let turns = &mut self.turns;
        frames.iter().take(LOOKAHEAD).for_each(Frame::prefetch_to_write);
        let stamp = |turns: &Turns| Stamp::new(run, turns.flow, turns.round as u32, now);
        let pattern =
            (turns.flows.len() == 1).then(|| template.pattern(&turns.tuple, stamp(turns)));
        let fetch =
            |frames: &[Frame], index| frames.get(index + LOOKAHEAD).map(Frame::prefetch_to_write);
        if let Some(pattern) = pattern.flatten() {
            let first = turns.round as u32;
            for index in 0..frames.len() {
                fetch(frames, index);
                pattern.write(&mut frames[index], first.wrapping_add(index as u32));
            }
            turns.round += frames.len() as u64;
        } else {
            for index in 0..frames.len() {
                fetch(frames, index);
                template.write(&mut frames[index], &turns.tuple, stamp(turns));
                turns.advance();
            }
        }
        self.left -= self.scratch.0.len() as u64;
        cx.send_all(OUTPUT, &mut self.scratch.0);
    }

    fn send_one_by_one(&mut self, count: u64, cx: &mut Context) {
        let now = cx.now();
        for _ in 0..count {
            let template = &self.templates[self.next_template];
            let turns = &mut self.turns;
            if self
                .schedule
                .as_mut()
                .is_some_and(|schedule| schedule.due(now, template.len()) > now)
            {
                break;
            }
            let Some(mut frame) = cx.alloc(template.len()) else { break };
            template.write(
                &mut frame,
                &turns.tuple,
                Stamp::new(self.traffic.run, turns.flow, turns.round as u32, now),
            );
            turns.advance();
            cx.send(OUTPUT, frame);
            self.schedule.iter_mut().for_each(|schedule| schedule.sent(template.len()));
            self.next_template = if self.next_template + 1 == self.templates.len() {
                0
            } else {
                self.next_template + 1
            };
            self.left -= 1;
        }
    }

    fn check_mtu(&self, mtu: usize) -> Result<()> {
        let link = Ethernet::LEN + Vlan::LEN * self.traffic.tags.len().min(2);
        match self.lengths.iter().find(|&&len| len > link + mtu) {
            None => Ok(()),
            Some(len) => {
                Err(Error::new(format!("--size {}", len + FCS), format!("the port's MTU is {mtu}"))
                    .fix(format!("use {} or less, or raise the MTU", link + mtu + FCS)))
            }
        }
    }
}

impl Stage for Generator {
    fn needs(&self) -> Needs {
        Needs::new()
            .intake_on(OUTPUT, Intake::nothing())
            .small_packets()
            .stays_in_slices()
            .outputs(1..=1)
    }

    fn start(&mut self, cx: &mut Context) {
        if let Err(error) = self.check_mtu(cx.mtu(OUTPUT)) {
            return cx.fail(error);
        }
        let template = |&len| Template::new(&self.traffic, len, cx.mac(OUTPUT));
        self.templates = self.lengths.iter().map(template).collect();

        let flows = u64::from(self.flows);
        let bound = |slice: usize| (flows * slice as u64).div_ceil(cx.replicas() as u64);
        let first = bound(cx.replica());
        let end = bound(cx.replica() + 1);
        self.turns = Turns::new(self.turns.dimensions, first as u32..end as u32);
        // Packet n of the whole run belongs to flow n mod flows.
        let share =
            |count: u64| count / flows * (end - first) + (count % flows).clamp(first, end) - first;
        self.left = if first == end { 0 } else { self.traffic.count.map_or(u64::MAX, share) };
        let fraction = (end - first) as f64 / flows as f64;
        let phase = cx.replica() as f64 / cx.replicas() as f64;
        self.schedule = self.traffic.rate.map(|rate| Schedule::new(rate, fraction, phase));
        cx.wake_at(cx.now());
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        batch.drain().for_each(|frame| cx.consume(frame));
    }

    fn timer(&mut self, cx: &mut Context) {
        let now = cx.now();
        let room = cx.room(OUTPUT) as u64;
        match (&self.templates[..], &self.schedule) {
            ([_], None) => self.send_at_once(room.min(self.left), cx),
            _ => self.send_one_by_one(room.min(self.left), cx),
        }
        let len = self.templates[self.next_template].len();
        match self.schedule.as_mut().filter(|_| room > 0).map(|schedule| schedule.due(now, len)) {
            _ if self.left == 0 => {
                self.finish(cx);
                cx.done();
            }
            Some(due) if due > now => cx.wake_at(due),
            _ => cx.wake_on_room(OUTPUT),
        }
    }

    fn finish(&mut self, cx: &mut Context) {
        self.lateness =
            self.lateness.or(self.schedule.as_mut().map(|schedule| schedule.lateness(cx.now())));
    }
}
