//! A bump in the wire that lets one host open only so many TCP connections a second to another.
//! `docs/tutorial.md` builds it step by step.
//!
//!     cargo run --release --example limiter -- eth0 eth1

use netslice::wire::{FlowKey, header::Tcp};
use netslice::{Batch, Buckets, Context, FlowLimit, FlowTable, Frame, Time};
use netslice::{Needs, Offloads, Replication, Stage};
use std::time::Duration;

const PER_SECOND: u32 = 100;
const SECOND: Duration = Duration::from_secs(1);
const MAX_PAIRS: usize = 50_000;

/// The attempts of one host to reach another, in the second that began at `since`.
struct Attempts {
    since: Time,
    count: u32,
}

struct Limiter {
    pairs: FlowTable<FlowKey, Attempts>,
}

/// The two hosts, if this frame opens a connection.
fn opens(frame: &Frame) -> Option<FlowKey> {
    let packet = frame.packet().ok()?;
    (packet.tcp()?.flags() & (Tcp::SYN | Tcp::ACK) == Tcp::SYN).then(|| packet.flow().hosts())
}

impl Limiter {
    fn new(limit: &FlowLimit) -> Self {
        Limiter { pairs: FlowTable::with_limit(limit, SECOND) }
    }

    fn admit(&mut self, frame: &mut Frame, now: Time) -> Result<(), &'static str> {
        let Some(hosts) = opens(frame) else { return Ok(()) };
        let none = || Attempts { since: now, count: 0 };
        let attempts = self.pairs.get_or_insert(frame.bucket(), hosts, now, none);
        let attempts = attempts.ok_or("table_full")?;
        if now.since(attempts.since) >= SECOND {
            *attempts = none();
        }
        attempts.count = attempts.count.saturating_add(1);
        if attempts.count <= PER_SECOND { Ok(()) } else { Err("too_many_connections") }
    }
}

impl Stage for Limiter {
    fn needs(&self) -> Needs {
        Needs::new()
            .offloads(Offloads::SuperFrames)
            .replication(Replication::ByFlow(Frame::flow_hash))
    }

    fn flows(&mut self) -> Option<&mut dyn Buckets> {
        Some(&mut self.pairs)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for mut frame in batch.drain() {
            match self.admit(&mut frame, cx.now()) {
                Ok(()) => cx.send(cx.opposite(), frame),
                Err(reason) => cx.discard(frame, reason),
            }
        }
        self.timer(cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        let next = self.pairs.expire(cx.now(), |_hosts, _attempts| {});
        cx.wake_at(next);
    }
}

fn main() -> std::process::ExitCode {
    let limit = FlowLimit::new(MAX_PAIRS);
    netslice::main(move |_replica| Limiter::new(&limit))
}

#[cfg(test)]
mod tests {
    use super::*;
    use netslice::{Harness, wire::Builder};

    fn syn(port: u16) -> Vec<u8> {
        Builder::tcp(([198, 18, 0, 1], port).into(), ([198, 19, 0, 1], 80).into(), Tcp::SYN).build()
    }

    #[test]
    fn the_limit_holds_for_a_second() {
        let mut harness = Harness::new(Limiter::new(&FlowLimit::new(MAX_PAIRS)), 2);
        (0..150).for_each(|port| harness.push(0, &syn(port)));
        assert_eq!(harness.take(1).len(), 100);
        assert_eq!(harness.dropped("too_many_connections"), 50);

        harness.advance(Duration::from_millis(999));
        harness.push(0, &syn(1000));
        harness.advance(Duration::from_millis(1));
        harness.push(0, &syn(1001));
        assert_eq!(harness.take(1), [syn(1001)]);
        assert!(harness.account().balanced());
    }

    #[test]
    fn the_limit_holds_while_the_stage_is_scaled() -> netslice::Result<()> {
        use netslice::{Graph, Options, graph::Mapping};
        let limit = FlowLimit::new(MAX_PAIRS);
        let graph = Graph::new().port("a", "eth0".parse()?).port("b", "eth1".parse()?);
        let graph = graph.stage("limiter", move |_| Limiter::new(&limit));
        let graph = graph.link("a <-> limiter <-> b");
        let mut harness = Harness::for_graph(graph, &Options::default(), &[])?;
        for replicas in 1..=5 {
            harness.remap("limiter", Mapping::new().replicas(replicas))?;
            (0..30).for_each(|port| harness.push(0, &syn(port)));
        }
        assert_eq!(harness.take(1).len(), 100);
        Ok(())
    }

    #[test]
    fn the_tutorial_quotes_this_file() {
        let squeeze = |text: &str| text.split_whitespace().collect::<String>();
        let source = squeeze(include_str!("limiter.rs"));
        let blocks = include_str!("../docs/tutorial.md").split("```rust").skip(1);
        let quoted = |block: &&str| source.contains(&squeeze(block.split("```").next().unwrap()));
        assert_eq!(blocks.map(|block| quoted(&block)).collect::<Vec<_>>(), [true; 6]);
    }
}
