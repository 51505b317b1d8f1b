//! A generator of UDP test traffic, with sequence numbers and timestamps for the [sink](crate::sink).

mod captured;
mod cursor;
mod pace;
mod settings;
mod template;

pub use crate::common::ranges::{Addresses, UdpPorts};
pub use crate::common::test_traffic::DEFAULT_PORT;
pub use captured::Captured;
pub use pace::Pace;
pub use settings::{Size, Tag, Traffic};

use crate::common::FCS;
use crate::common::schedule::{Lateness, Schedule};
use crate::common::test_traffic::{RunPlan, Sent, Stamp};
use captured::Prepared;
use cursor::FlowCursor;
use netslice::graph::Registry;
use netslice::port::Intake;
use netslice::units::Rate;
use netslice::wire::header::{Ethernet, Vlan};
use netslice::{Batch, Context, Error, Frame, Needs, Result, Stage};
use template::Template;

const OUTPUT: usize = 0;
/// How many buffers ahead to prefetch, since a buffer may be in the cache of the core that read it last.
const LOOKAHEAD: usize = 12;

/// Sends [`Traffic`] on output 0, never faster than the port takes it. Each slice has its own flows.
#[derive(Clone, Debug)]
pub struct Generator {
    traffic: Traffic,
    /// The lengths of successive frames, without the FCS.
    lengths: Vec<usize>,
    /// One for each length.
    templates: Vec<Template>,
    next_template: usize,
    /// With templates from a capture, these take their place: one for each flow.
    captured: Vec<Prepared>,
    rate: Option<Rate>,
    /// Over all replicas.
    flows: u32,
    cursor: FlowCursor,
    /// How many packets this replica has yet to send.
    left: u64,
    schedule: Option<Schedule>,
    lateness: Option<Lateness>,
    scratch: Scratch,
}

/// A batch that is empty between calls, so that its clone can be a new batch.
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
        let cursor = FlowCursor::new(dimensions, 0..flows, traffic.is_reverse);
        let templates = Vec::new();
        Ok(Generator {
            rate: traffic.resolved_rate()?,
            captured: Vec::new(),
            traffic,
            lengths,
            templates,
            next_template: 0,
            flows,
            cursor,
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

    /// What a sink in the same process is to expect.
    #[doc(hidden)]
    pub fn plan(&self) -> RunPlan {
        let [sources, destinations, ..] = self.cursor.dimensions;
        let ports = if self.traffic.is_reverse { sources } else { destinations };
        let payload_len = |(index, len)| len - self.traffic.headers_len(index);
        let mut payload_lens: Vec<_> = self.lengths.iter().enumerate().map(payload_len).collect();
        payload_lens.sort_unstable();
        payload_lens.dedup();
        RunPlan {
            run: self.traffic.run,
            flows: self.flows,
            ports: ports.as_ports(),
            only_to: self.traffic.is_reverse.then(|| self.traffic.first_destination()),
            has_tcp: self.traffic.templates.iter().any(Captured::is_tcp),
            payload_lens,
        }
    }

    /// What this replica has sent so far.
    #[doc(hidden)]
    pub fn sent(&self) -> Sent {
        Sent {
            all_flows: self.flows,
            own_flows: self.cursor.flows.clone(),
            next_flow: self.cursor.flow,
            next_sequence: self.cursor.round,
            lateness: self.lateness,
        }
    }

    /// The fast path, for unpaced frames of one size.
    fn send_at_once(&mut self, count: u64, cx: &mut Context) {
        let template = &self.templates[0];
        let run = self.traffic.run;
        let now = cx.now();
        cx.alloc_many(template.len(), count as usize, &mut self.scratch.0);
        let frames = &mut self.scratch.0[..];
        let cursor = &mut self.cursor;
        frames.iter().take(LOOKAHEAD).for_each(Frame::prefetch_to_write);
        let stamp = |cursor: &FlowCursor| Stamp::new(run, cursor.flow, cursor.round as u32, now);
        let prefetch = |frames: &[Frame], index: usize| {
            if let Some(later) = frames.get(index + LOOKAHEAD) {
                later.prefetch_to_write();
            }
        };
        if cursor.flows.len() == 1
            && let Some(pattern) = template.pattern(&cursor.tuple, stamp(cursor))
        {
            let first = cursor.round as u32;
            for index in 0..frames.len() {
                prefetch(frames, index);
                pattern.write(&mut frames[index], first.wrapping_add(index as u32));
            }
            cursor.round += frames.len() as u64;
        } else {
            for index in 0..frames.len() {
                prefetch(frames, index);
                template.write(&mut frames[index], &cursor.tuple, stamp(cursor));
                cursor.advance();
            }
        }
        self.left -= self.scratch.0.len() as u64;
        cx.send_all(OUTPUT, &mut self.scratch.0);
    }

    /// Sends up to `count` frames, as far as they are due.
    fn send_one_by_one(&mut self, count: u64, cx: &mut Context) {
        let now = cx.now();
        for _ in 0..count {
            let len = self.next_len();
            let cursor = &mut self.cursor;
            if let Some(schedule) = &mut self.schedule
                && schedule.due(now, len) > now
            {
                break;
            }
            let Some(mut frame) = cx.alloc(len) else { break };
            let stamp = Stamp::new(self.traffic.run, cursor.flow, cursor.round as u32, now);
            match self.captured.get(cursor.flow as usize) {
                Some(captured) => captured.write(&mut frame, stamp),
                None => self.templates[self.next_template].write(&mut frame, &cursor.tuple, stamp),
            }
            cursor.advance();
            cx.send(OUTPUT, frame);
            if let Some(schedule) = &mut self.schedule {
                schedule.sent(len);
            }
            self.next_template += 1;
            if self.next_template >= self.templates.len() {
                self.next_template = 0;
            }
            self.left -= 1;
        }
    }

    /// The length of the next frame.
    #[inline]
    fn next_len(&self) -> usize {
        let index =
            if self.captured.is_empty() { self.next_template } else { self.cursor.flow as usize };
        self.lengths.get(index).copied().unwrap_or(0)
    }

    fn check_mtu(&self, mtu: usize) -> Result<()> {
        for (index, &len) in self.lengths.iter().enumerate() {
            let link = Ethernet::LEN + Vlan::LEN * self.traffic.tags_of(index).len().min(2);
            if len > link + mtu {
                let error =
                    Error::new(format!("--size {}", len + FCS), format!("the port's MTU is {mtu}"));
                return Err(
                    error.fix(format!("use {} or less, or raise the MTU", link + mtu + FCS))
                );
            }
        }
        Ok(())
    }

    /// Sends what is due, and sets the stage's timer. Returns whether all packets have been sent.
    #[doc(hidden)]
    pub fn send_due(&mut self, cx: &mut Context) -> bool {
        let now = cx.now();
        let room = cx.room(OUTPUT) as u64;
        match (&self.templates[..], &self.schedule) {
            ([_], None) => self.send_at_once(room.min(self.left), cx),
            _ => self.send_one_by_one(room.min(self.left), cx),
        }
        let len = self.next_len();
        let due = match &mut self.schedule {
            Some(schedule) if room > 0 => schedule.due(now, len),
            _ => now,
        };
        if self.left == 0 {
            self.finish(cx);
        } else if due > now {
            cx.wake_at(due);
        } else {
            cx.wake_on_room(OUTPUT);
        }
        self.left == 0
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
        let mac = cx.mac(OUTPUT);
        if self.traffic.templates.is_empty() {
            let template = |&len| Template::new(&self.traffic, len, mac);
            self.templates = self.lengths.iter().map(template).collect();
        } else {
            let prepare = |(index, &len)| Prepared::new(&self.traffic, index, len, mac);
            self.captured = self.lengths.iter().enumerate().map(prepare).collect();
        }

        let flows = u64::from(self.flows);
        let bound = |slice: usize| (flows * slice as u64).div_ceil(cx.replicas() as u64);
        let first = bound(cx.replica());
        let end = bound(cx.replica() + 1);
        self.cursor = FlowCursor::new(
            self.cursor.dimensions,
            first as u32..end as u32,
            self.traffic.is_reverse,
        );
        // Packet n of the whole run belongs to flow n mod flows.
        let share =
            |count: u64| count / flows * (end - first) + (count % flows).clamp(first, end) - first;
        self.left = if first == end { 0 } else { self.traffic.count.map_or(u64::MAX, share) };
        let fraction = (end - first) as f64 / flows as f64;
        let phase = cx.replica() as f64 / cx.replicas() as f64;
        self.schedule = self.rate.map(|rate| Schedule::new(rate, fraction, phase));
        cx.wake_at(cx.now());
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for frame in batch.drain() {
            cx.consume(frame);
        }
    }

    fn timer(&mut self, cx: &mut Context) {
        if self.send_due(cx) {
            cx.done();
        }
    }

    fn finish(&mut self, cx: &mut Context) {
        if self.lateness.is_none()
            && let Some(schedule) = &mut self.schedule
        {
            self.lateness = Some(schedule.lateness(cx.now()));
        }
    }
}

/// Adds the type `gen` for graph files.
pub(crate) fn register(registry: Registry) -> Registry {
    registry.stage("gen", |keys| {
        let mut traffic: Traffic = keys.parse()?;
        traffic.count = keys.get_with("count", netslice::units::count)?;
        let generator = Generator::new(traffic)?;
        Ok(move |_| generator.clone())
    })
}
