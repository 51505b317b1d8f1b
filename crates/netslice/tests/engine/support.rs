//! Numbered frames, and stages that check them.

pub use netslice::graph::{Graph, Mapping, Spread};
pub use netslice::{
    Batch, Context, ErrorKind, Frame, Harness, Needs, Options, Replication, Stage, TestPort,
};
pub use std::time::Duration;

use netslice::wire::{Builder, FlowKey};
use netslice::{Buckets, FlowTable};
use std::ops::Range;

pub type Test = Result<(), Box<dyn std::error::Error>>;

/// The ports `in` and `out`, in a graph that has them in this order.
pub const IN: usize = 0;
pub const OUT: usize = 1;

pub fn options(slices: usize) -> Options {
    let mut options = Options::default();
    options.slices = Some(slices);
    options
}

/// A UDP frame whose source host is `flow`, and whose last four bytes are `number`.
pub fn numbered(number: u32, flow: u32) -> Vec<u8> {
    let [_, _, high, low] = flow.to_be_bytes();
    let udp = Builder::udp(([198, 18, high, low], 1).into(), ([198, 19, 0, 1], 2).into());
    let mut frame = udp.min_len(60).build();
    frame[56..].copy_from_slice(&number.to_be_bytes());
    frame
}

pub fn number(frame: &[u8]) -> u32 {
    u32::from_be_bytes(frame[56..60].try_into().unwrap())
}

/// Frame *n* is of flow *n* modulo `flows`.
pub fn traffic(numbers: Range<u32>, flows: u32) -> Vec<Vec<u8>> {
    numbers.map(|number| numbered(number, number % flows)).collect()
}

pub fn numbers(frames: Vec<Vec<u8>>) -> Vec<u32> {
    frames.iter().map(|frame| number(frame)).collect()
}

/// `in -> NAME -> out`
pub fn line<S: Stage>(name: &str, make: impl FnMut(usize) -> S + Send + 'static) -> Graph {
    Graph::new()
        .port("in", "eth0".parse().unwrap())
        .port("out", "eth1".parse().unwrap())
        .stage(name, make)
        .link(&format!("in -> {name} -> out"))
}

/// Starts a graph whose port `in` can be back-pressured.
pub fn start_lossless(graph: Graph, slices: usize) -> netslice::Result<Harness> {
    Harness::for_graph(graph, &options(slices), &[("in", TestPort::new().lossless())])
}

#[track_caller]
pub fn assert_has(text: impl ToString, part: &str) {
    assert!(text.to_string().contains(part), "no `{part}` in: {}", text.to_string());
}

/// Passes frames on, one way or both.
pub struct Wire;

impl Stage for Wire {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        cx.send_all(cx.opposite(), batch);
    }
}

/// Drops the multiples of 3, doubles the multiples of 5, and sends the multiples of 7 to output 1.
pub struct Sieve;

impl Sieve {
    /// What leaves by `output` for the frames below `count`.
    pub fn expected(count: u32, output: usize) -> Vec<u32> {
        let kept = (0..count).filter(|n| n % 3 != 0 && usize::from(n % 7 == 0) == output);
        kept.flat_map(|n| vec![n; 1 + usize::from(n % 5 == 0)]).collect()
    }
}

impl Stage for Sieve {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for frame in batch.drain() {
            let number = number(&frame);
            let output = usize::from(number.is_multiple_of(7));
            if number.is_multiple_of(3) {
                cx.discard(frame, "third");
                continue;
            }
            if number.is_multiple_of(5) {
                let copy = cx.duplicate(&frame).unwrap();
                cx.send(output, copy);
            }
            cx.send(output, frame);
        }
    }
}

/// Consumes frames, and keeps their numbers.
#[derive(Default)]
pub struct Recorder(pub Vec<u32>);

impl Stage for Recorder {
    fn needs(&self) -> Needs {
        Needs::new().replication(Replication::Never)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.0.extend(batch.iter().map(|frame| number(frame)));
        cx.consume_all(batch);
    }
}

/// Counts each flow's frames, and panics unless each is the next of its flow.
pub struct Meter {
    pub counts: FlowTable<FlowKey, u32>,
    pub flows: u32,
    pub key: fn(&mut Frame) -> u32,
}

impl Meter {
    pub fn new(flows: u32) -> Self {
        Meter {
            counts: FlowTable::new(flows as usize, Duration::MAX),
            flows,
            key: Frame::flow_hash,
        }
    }

    pub fn counts(&self) -> Vec<u32> {
        self.counts.iter().map(|(_, &count)| count).collect()
    }
}

impl Stage for Meter {
    fn needs(&self) -> Needs {
        Needs::new().replication(Replication::ByFlow(self.key))
    }

    fn flows(&mut self) -> Option<&mut dyn Buckets> {
        Some(&mut self.counts)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for frame in batch.iter_mut() {
            let flow = frame.packet().unwrap().flow();
            let count = self.counts.get_or_insert(frame.bucket(), flow, cx.now(), || 0).unwrap();
            assert_eq!(number(frame) / self.flows, *count, "out of order");
            *count += 1;
        }
        cx.send_all(0, batch);
    }
}

/// Sends numbered frames as fast as its output has room, and is done after `count`.
pub struct Generator {
    sent: u32,
    count: u32,
}

impl Generator {
    pub fn new(count: u32) -> Self {
        Generator { sent: 0, count }
    }
}

impl Stage for Generator {
    fn start(&mut self, cx: &mut Context) {
        cx.wake_on_room(0);
    }

    fn timer(&mut self, cx: &mut Context) {
        while self.sent < self.count && cx.room(0) > 0 {
            let Some(frame) = cx.create(&numbered(self.sent, self.sent % 10)) else { break };
            cx.send(0, frame);
            self.sent += 1;
        }
        if self.sent < self.count { cx.wake_on_room(0) } else { cx.done() }
    }

    fn process(&mut self, _: &mut Batch, _: &mut Context) {}
}
