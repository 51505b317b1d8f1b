//! The small stages that graphs are put together with.

mod limit;
mod settings;

pub use limit::RateLimit;

use crate::common::live;
use crate::common::reassembly::Reassembler;
use netslice::graph::{Registry, Settings};
use netslice::{Batch, Context, Filter, Needs, Offloads, Stage, TableReader};
use settings::FilterSettings;

/// Adds these stages as types for graph files. They have no subcommands.
pub(crate) fn register(registry: Registry) -> Registry {
    registry
        .stage("filter", |keys| {
            let settings = live::follow(keys, &["match"], Settings::parse)?;
            Ok(move |_| ReloadedSelect(settings.clone()))
        })
        .stage("count", |_| Ok(|_| Count))
        .stage("defragment", |_| Ok(|_| Reassembler::default()))
        .stage("tee", |_| Ok(|_| Tee))
        .stage("flow_hash", |_| Ok(|_| FlowHash))
        .stage("rate_limit", |keys| {
            let settings = live::follow(keys, &["rate", "burst"], Settings::parse)?;
            Ok(move |_| RateLimit::following(settings.clone()))
        })
}

fn any_offloads() -> Needs {
    Needs::new().offloads(Offloads::SuperFrames)
}

/// Sends the frames that match to output 0, and the others to output 1, if there is one.
#[derive(Clone, Debug)]
pub struct Select(pub Filter);

impl Stage for Select {
    fn needs(&self) -> Needs {
        select_needs()
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        select(&self.0, batch, cx);
    }
}

/// A [`Select`] whose filter follows a graph's file.
struct ReloadedSelect(TableReader<FilterSettings>);

impl Stage for ReloadedSelect {
    fn needs(&self) -> Needs {
        select_needs()
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        select(&self.0.current().filter, batch, cx);
    }
}

fn select_needs() -> Needs {
    any_offloads().inputs(1..=1).outputs(1..=2)
}

#[inline]
fn select(filter: &Filter, batch: &mut Batch, cx: &mut Context) {
    for frame in batch.extract(|frame| !filter.accepts(frame)) {
        if cx.outputs() > 1 { cx.send(1, frame) } else { cx.discard(frame, "filtered") }
    }
    cx.send_all(0, batch);
}

/// Counts `packets` and `bytes`, and passes them on. Without an output it consumes them.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Count;

impl Stage for Count {
    fn needs(&self) -> Needs {
        any_offloads().inputs(1..=2).outputs(0..=2)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        cx.count("packets", batch.len() as u64);
        cx.count("bytes", batch.iter().map(|frame| frame.len() as u64).sum());
        if cx.outputs() == 0 { cx.consume_all(batch) } else { cx.send_all(cx.opposite(), batch) }
    }
}

/// Sends each frame to output 0, and a copy of it to every other.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Tee;

impl Stage for Tee {
    fn needs(&self) -> Needs {
        // Super-frames are segmented first, since a pool has few of the large buffers to copy them to.
        Needs::new().offloads(Offloads::Checksums).inputs(1..=1).outputs(1..=usize::MAX).holds(2048)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for output in 1..cx.outputs() {
            for frame in batch.iter() {
                match cx.duplicate(frame) {
                    Some(copy) => cx.send(output, copy),
                    None => cx.count_lost_copy(),
                }
            }
        }
        cx.send_all(0, batch);
    }
}

/// Spreads flows over its outputs by a symmetric hash. Both directions of a flow, and its fragments,
/// take the same output.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct FlowHash;

impl Stage for FlowHash {
    fn needs(&self) -> Needs {
        any_offloads().inputs(1..=1).outputs(1..=usize::MAX)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for mut frame in batch.drain() {
            // This uses the hash's high bits, since later stages choose their replica by the low bits.
            let output = (u64::from(frame.flow_hash()) * cx.outputs() as u64) >> 32;
            cx.send(output as usize, frame);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use netslice::{Harness, wire::Builder};

    fn udp(from: u8, to: u8, port: u16) -> Vec<u8> {
        Builder::udp(([198, 18, 0, from], 1).into(), ([198, 18, 0, to], port).into()).build()
    }

    #[test]
    fn a_filter_drops_what_has_nowhere_to_go() {
        let frames = [udp(1, 2, 53), udp(1, 2, 54)];
        let filter = Filter::new("port 53").unwrap();
        let [mut one, mut two] =
            [1, 2].map(|outputs| Harness::new(Select(filter.clone()), outputs));
        one.push_batch(0, &frames);
        two.push_batch(0, &frames);
        assert_eq!((one.take(0), one.dropped("filtered")), (frames[..1].to_vec(), 1));
        assert_eq!([two.take(0), two.take(1)].concat(), frames);
    }

    #[test]
    fn both_directions_of_a_flow_leave_by_one_output() {
        let mut harness = Harness::new(FlowHash, 3);
        for host in 1..=90 {
            harness.push_batch(0, &[udp(0, host, 7), udp(host, 0, 8)]);
        }
        for frames in (0..3).map(|output| harness.take(output)) {
            assert!(frames.len() > 30 && frames.chunks(2).all(|two| two[0][33] == two[1][29]));
        }
    }
}
