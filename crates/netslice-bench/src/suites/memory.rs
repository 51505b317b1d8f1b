//! Packet rates between in-memory ports, where no kernel hides our own cost.

use super::{BATCH_SIZES, sum_over_both_cpus};
use crate::peers::dpdk::{self, TESTPMD};
use crate::programs::{sent_rate, start};
use crate::{Rig, Row};
use std::io;

/// Mpps in both directions together. Every frame is taken from the pool, is written, has its MAC
/// addresses read and exchanged, and is freed.
fn bridge(rig: &Rig, flags: &str) -> io::Result<f64> {
    let arguments = format!("bridge null: null: --swap-macs --duration {:?} {flags}", rig.window);
    sent_rate(start(None, &arguments)?)
}

pub fn null() -> Vec<Row> {
    vec![
        Row::in_memory("64 B in memory, one core", "Mpps")
            .with("netslice bridge null: null: --swap-macs", &[], |rig| {
                bridge(rig, &format!("--cpus {}", rig.cpu))
            })
            .with("testpmd mac, null devices", &[TESTPMD], dpdk::in_memory_rate)
            .ratio_at_least(2.5),
    ]
}

pub fn scaling() -> Vec<Row> {
    vec![
        Row::in_memory("64 B in memory, two cores", "Mpps")
            .with("one process, two slices", &[], |rig| {
                bridge(rig, &format!("--slices 2 --cpus {}", rig.both_cpus()))
            })
            .with("two processes, one slice each", &[], |rig| {
                sum_over_both_cpus(rig, |cpu| bridge(rig, &format!("--cpus {cpu}")))
            })
            .ratio_at_least(0.95),
    ]
}

pub fn batch() -> Row {
    let mut row = Row::in_memory("bridge null: null: --swap-macs, 64 B", "Mpps");
    for batch in BATCH_SIZES {
        row = row.with(format!("--batch {batch}"), &[], move |rig| {
            bridge(rig, &format!("--cpus {} --batch {batch}", rig.cpu))
        });
    }
    row
}
