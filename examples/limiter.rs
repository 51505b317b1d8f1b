//! A bump in the wire that lets one host open only so many TCP connections a second to another.
//! `docs/tutorial.md` builds it step by step.
//!
//!     cargo run --release --example limiter -- eth0 eth1

use netslice::wire::{FlowKey, header::Tcp};
use netslice::{Batch, Context, Frame, Needs, Offloads, Replication, Stage};
use std::collections::HashMap;
use std::time::Duration;

const PER_SECOND: u32 = 100;
const MAX_PAIRS: usize = 50_000;

#[derive(Default)]
struct Limiter {
    attempts: HashMap<FlowKey, u32>,
}

/// The two hosts, if this frame opens a connection.
fn opens(frame: &Frame) -> Option<FlowKey> {
    let packet = frame.packet().ok()?;
    (packet.tcp()?.flags() & (Tcp::SYN | Tcp::ACK) == Tcp::SYN).then(|| packet.flow().hosts())
}

impl Limiter {
    fn admit(&mut self, hosts: FlowKey) -> Result<(), &'static str> {
        if self.attempts.len() == MAX_PAIRS && !self.attempts.contains_key(&hosts) {
            return Err("table_full");
        }
        let attempts = self.attempts.entry(hosts).or_default();
        *attempts = attempts.saturating_add(1);
        if *attempts <= PER_SECOND { Ok(()) } else { Err("too_many_connections") }
    }
}

impl Stage for Limiter {
    fn needs(&self) -> Needs {
        Needs::new()
            .offloads(Offloads::SuperFrames)
            .replication(Replication::ByFlow(Frame::flow_hash))
    }

    fn start(&mut self, _: &mut Context) {
        self.attempts.reserve(MAX_PAIRS);
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for frame in batch.drain() {
            match opens(&frame).map_or(Ok(()), |hosts| self.admit(hosts)) {
                Ok(()) => cx.send(cx.opposite(), frame),
                Err(reason) => cx.discard(frame, reason),
            }
        }
        if !self.attempts.is_empty() {
            cx.wake_at(cx.now() + Duration::from_secs(1));
        }
    }

    fn timer(&mut self, _: &mut Context) {
        self.attempts.clear();
    }
}

fn main() -> std::process::ExitCode {
    netslice::main(|_slice| Limiter::default())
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
        let mut harness = Harness::new(Limiter::default(), 2);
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
    fn the_tutorial_quotes_this_file() {
        let squeeze = |text: &str| text.split_whitespace().collect::<String>();
        let source = squeeze(include_str!("limiter.rs"));
        let blocks = include_str!("../docs/tutorial.md").split("```rust").skip(1);
        let quoted = |block: &&str| source.contains(&squeeze(block.split("```").next().unwrap()));
        assert_eq!(blocks.map(|block| quoted(&block)).collect::<Vec<_>>(), [true; 6]);
    }
}
