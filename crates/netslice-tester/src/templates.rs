//! `--template`: reading the packets to imitate.

use crate::Frontend;
use netslice::{Batch, Error, Needs, Offloads, Options, PortSpec, Ports, Result};
use netslice_apps::generator::Captured;
use std::collections::HashSet;

/// Each takes a frame's worth of memory in each slice.
const MAX_TEMPLATES: usize = 10_000;

pub fn read(file: &PortSpec, frontend: &dyn Frontend) -> Result<Vec<Captured>> {
    let mut options = Options::default();
    options.slices = Some(1);
    let needs = Needs::new().offloads(Offloads::SuperFrames);
    let mut slice = Ports::open(std::slice::from_ref(file), &options, &needs)?.slice(0)?;
    let mut templates = Vec::new();
    let mut batch = Batch::default();
    let mut packets = 0;
    while !slice.has_ended() && templates.len() <= MAX_TEMPLATES {
        if slice.receive(0, &mut batch)? == 0 && !slice.has_ended() {
            slice.wait(Some(std::time::Duration::from_millis(10)))?;
        }
        packets += batch.len();
        templates.extend(batch.iter().filter_map(Captured::of));
        slice.context().consume_all(&mut batch);
    }
    slice.check()?;
    if templates.len() > MAX_TEMPLATES {
        return Err(Error::new(file, "it has over 10,000 packets to imitate")
            .fix("take its start, with netslice capture pcap:FILE --count 10000 -w SHORT"));
    }
    if templates.is_empty() {
        return Err(Error::new(file, "it has no UDP or TCP packet to imitate"));
    }
    if packets > templates.len() {
        let others = packets - templates.len();
        frontend.progress(&format!("{file}: {others} of {packets} packets are fragments or neither UDP nor TCP, and are left out"));
    }
    Ok(templates)
}

/// Refuses flows to the host's own addresses. The host would get their packets, and the device be blamed.
pub fn check_not_for_host(file: &PortSpec, templates: &[Captured], both_ways: bool) -> Result<()> {
    let devices = netslice::kernel::devices()?;
    let own: HashSet<_> =
        devices.iter().flat_map(|device| &device.addresses).map(|it| it.0).collect();
    let flows = templates.iter().map(Captured::flow);
    let ends = flows.flat_map(|flow| [Some(flow.destination()), both_ways.then(|| flow.source())]);
    match ends.flatten().find(|end| own.contains(&end.ip())) {
        None => Ok(()),
        Some(end) => Err(Error::new(
            file,
            format!("its packets would go to this host's own address {}", end.ip()),
        )
        .fix("give them others, with netslice replay FILE pcap:NEW,write --map")),
    }
}
