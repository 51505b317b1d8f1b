//! Passes traffic between two ports, and has the kernel drop each flow that sends too fast.
//!
//!     cargo run --release --example flood_filter -- eth0 eth1

use netslice::flow_offload::{Action, Flow, Report};
use netslice::wire::FlowKey;
use netslice::{
    Batch, Bucket, Buckets, Context, FlowTable, Frame, Needs, Replication, Stage, Time,
};
use std::time::Duration;

/// The most packets that a flow may send in a second.
const LIMIT: u64 = 10_000;
const SECOND: Duration = Duration::from_secs(1);

struct FloodFilter {
    /// When each flow's present second began, and its packets since then.
    rates: FlowTable<FlowKey, (Time, u64)>,
}

impl Stage for FloodFilter {
    fn needs(&self) -> Needs {
        Needs::new().flow_offload().replication(Replication::ByFlow(Frame::flow_hash))
    }

    fn flows(&mut self) -> Option<&mut dyn Buckets> {
        Some(&mut self.rates)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let now = cx.now();
        for mut frame in batch.drain() {
            let bucket = Bucket::of(frame.flow_hash());
            if let Some(flow) = Flow::of(&frame)
                && let Some(rate) = self.rates.get_or_insert(bucket, flow.key(), now, || (now, 0))
            {
                let (since, packets) = *rate;
                *rate = if now.since(since) < SECOND { (since, packets + 1) } else { (now, 1) };
                if rate.1 == LIMIT + 1 {
                    cx.offload(flow, Action::Drop("flood"));
                }
                if rate.1 > LIMIT {
                    cx.discard(frame, "flood");
                    continue;
                }
            }
            cx.send(cx.opposite(), frame);
        }
        self.rates.expire(now, |_, _| {});
    }

    /// A report covers about a second, so a flow that has calmed down may pass again.
    fn offloaded(&mut self, report: &Report, cx: &mut Context) {
        if report.packets <= LIMIT && report.end.is_none() {
            cx.take_back(&report.flow);
        }
    }
}

fn flood_filter() -> FloodFilter {
    FloodFilter { rates: FlowTable::new(100_000, 2 * SECOND) }
}

fn main() -> std::process::ExitCode {
    netslice::main(|_slice| flood_filter())
}

#[cfg(test)]
mod tests {
    use super::*;
    use netslice::{Harness, wire::Builder};

    #[test]
    fn a_flood_is_dropped_in_the_kernel_until_it_calms_down() {
        let from = |port| Builder::udp(([198, 18, 0, 1], port).into(), ([198, 19, 0, 1], 9).into());
        let (flood, other) = (from(1).build(), from(2).build());
        let mut harness = Harness::new(flood_filter(), 2);
        harness.push_batch(0, &vec![&flood; LIMIT as usize + 1]);
        assert_eq!(harness.take(1).len() as u64, LIMIT);
        for _ in 0..3 {
            harness.push_batch(0, &vec![&flood; 2 * LIMIT as usize]);
            harness.push(0, &other);
            harness.advance(SECOND);
        }
        assert_eq!(harness.take(1), [&other[..]; 3]);
        assert_eq!(harness.account().offloaded.dropped, 6 * LIMIT);
        assert_eq!(harness.dropped("flood"), 6 * LIMIT + 1);

        harness.push(0, &flood);
        harness.advance(SECOND);
        harness.push(0, &flood);
        assert_eq!(harness.take(1), [flood]);
    }
}
