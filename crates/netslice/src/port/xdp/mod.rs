//! `xdp:`, an AF_XDP socket for each queue of a device.
//!
//! Queue *q* belongs to slice *q* mod *slices*. Slice 0 also has a small AF_PACKET socket, for the
//! frames of ours that go on into the stack. Those are link-local control traffic, which XDP cannot
//! duplicate, and the frames of queues that are added while we run.

mod attach;
#[cfg(test)]
mod model;
mod queue;
mod sizing;
mod socket;
mod stamps;
pub mod support;
mod umem;

pub use umem::Umems;

use super::classifier::{Classifier, Site, Take};
use super::features::TurnedOff;
use super::intake::Scope;
use super::packet::{Packet, PacketQueue};
use super::spec::XdpMode;
use super::{
    Backend, Device, Driver, Host, Intake, MissedCounter, Opened, PortSpec, Queue, Queues,
    SliceResources,
};
use crate::base::error::OrExplain;
use crate::frame::{PoolSize, SmallBuffers};
use crate::sys::bpf::{Hook, SocketMap};
use crate::sys::ethtool;
use crate::{Error, ErrorKind, Result};
use sizing::Sizing;
use std::sync::Arc;
use std::time::{Duration, Instant};
use support::{Facts, XdpSupport};

/// The RX ring of the AF_PACKET socket.
const COMPANION_RING: usize = 256;
/// The kernel frees a closed socket's queue and locked memory some time later.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

/// The driver of `xdp:`.
pub struct Xdp {
    spec: PortSpec,
    device: Device,
    intake: Intake,
    facts: Facts,
    classifier: Classifier,
    /// With `map=`, the map of the other program, which takes the place of our classifier.
    pinned_map: Option<SocketMap>,
    generic: bool,
    multi_buffer: bool,
    /// Whether zero-copy is still to be tried, or in use.
    zero_copy: bool,
    receive_queues: usize,
    transmit_queues: usize,
    /// The queues that have had a socket of ours.
    bound: Vec<usize>,
    turned_off: Vec<TurnedOff>,
    notes: Vec<String>,
    missed_counters: Vec<MissedCounter>,
}

impl Xdp {
    /// Attaches the program, which passes everything to the host until the sockets are open.
    pub fn attach(packet: Packet, stamps: bool, host: &Host) -> Result<Self> {
        let Packet { spec, device, intake, flows, .. } = packet;
        let facts = Facts::of(&device);
        let mut this = Xdp {
            classifier: Classifier::new(&intake, &device.link, host).with_flows(flows),
            pinned_map: None,
            generic: spec.mode == Some(XdpMode::Generic),
            multi_buffer: facts.needs_chains(),
            zero_copy: matches!(spec.mode, None | Some(XdpMode::ZeroCopy)),
            receive_queues: usize::MAX,
            transmit_queues: usize::MAX,
            bound: Vec::new(),
            turned_off: Vec::new(),
            notes: Vec::new(),
            missed_counters: Vec::new(),
            spec,
            device,
            intake,
            facts,
        };
        this.heed_support()?;
        if this.spec.map.is_some() {
            this.join_program()?;
        } else if this.intake.receives() {
            this.attach_program(stamps)?;
        } else if this.zero_copy {
            // Sending needs no program, except that zero-copy drivers set up their rings for one.
            if let Err(error) = this.attach_program(false) {
                this.give_up_zero_copy(error)?;
            }
        }
        this.zero_copy &= !this.generic;
        if this.spec.map.is_some() {
            this.classifier.give_up_flows("the device's XDP program is not ours");
        }
        if this.intake.receives() {
            this.keep_vlan_tags()?;
        }
        // Attaching a program makes some drivers change their queues.
        let (receive_queues, transmit_queues) = this.device.queues();
        this.receive_queues = this.receive_queues.min(receive_queues);
        this.transmit_queues = this.transmit_queues.min(transmit_queues);
        Ok(this)
    }

    /// Rules out the modes that cannot work, without touching the device.
    fn heed_support(&mut self) -> Result<()> {
        let unsupported = |why| Error::new(&self.spec, why).with_kind(ErrorKind::Unsupported);
        match self.facts.support() {
            XdpSupport::ZeroCopy | XdpSupport::Unknown => Ok(()),
            XdpSupport::Unusable(why) if self.intake.receives() || self.multi_buffer => {
                Err(unsupported(why).fix(self.use_packet()))
            }
            XdpSupport::Generic(why) if self.intake.receives() && self.spec.map.is_none() => {
                self.give_up_native(unsupported(why))
            }
            XdpSupport::DoubtfulZeroCopy(why) if self.spec.mode == Some(XdpMode::ZeroCopy) => {
                self.notes.push(why);
                Ok(())
            }
            XdpSupport::Unusable(why)
            | XdpSupport::Generic(why)
            | XdpSupport::Copy(why)
            | XdpSupport::DoubtfulZeroCopy(why) => self.give_up_zero_copy(unsupported(why)),
        }
    }

    /// Whether the kernel took the program that stamps each frame.
    pub fn stamps(&self) -> bool {
        self.classifier.extras().stamps
    }

    /// Goes on in copy mode, unless `mode=` insists.
    fn give_up_zero_copy(&mut self, why: Error) -> Result<()> {
        if self.spec.mode == Some(XdpMode::ZeroCopy) {
            return Err(why.fix("leave out mode=zero-copy"));
        }
        if std::mem::take(&mut self.zero_copy) {
            self.notes.push(format!("zero-copy passed over: {}", why.explanation()));
        }
        Ok(())
    }

    fn use_packet(&self) -> String {
        format!("use packet:{}", self.device.link.name)
    }

    fn sizing(&self, slice: usize, slices: usize) -> Sizing {
        let receives = self.intake.receives();
        let end = if receives { self.receive_queues } else { self.transmit_queues.min(slices) };
        let queues = (slice..end).step_by(slices).collect();
        let nic_ring = ethtool::receive_ring(&self.device.link.name).map(|(size, _)| size as usize);
        match (self.zero_copy, receives) {
            (true, _) => Sizing::for_zero_copy(queues, self.spec.ring, nic_ring),
            (false, true) => Sizing::for_copy_mode(queues, self.spec.ring),
            (false, false) => Sizing { fill: 0, ..Sizing::for_copy_mode(queues, self.spec.ring) },
        }
    }

    fn open_slice(
        &mut self,
        resources: &mut SliceResources,
        slices: usize,
        into: &mut Vec<Box<dyn Queue>>,
    ) -> Result<()> {
        let _near = resources.cpus.visit();
        let slice = resources.index;
        let queues = self.sizing(slice, slices).queues;
        if queues.is_empty() || slice >= self.transmit_queues {
            into.push(Box::new(self.packet().sender()?));
            let note =
                format!("slice {slice} has no queue of its own, and sends through AF_PACKET");
            self.notes.push(note);
        }
        for (position, queue) in queues.into_iter().enumerate() {
            let (socket, opened) = self.open_socket(resources, slices, position, queue)?;
            into.push(opened);
            self.bound.push(queue);
            let watched = Arc::downgrade(&socket);
            self.missed_counters
                .push(Box::new(move || watched.upgrade().map_or(0, |socket| socket.missed())));
            if let Some(map) = self.pinned_map.as_ref().or(self.classifier.sockets()) {
                let inserted = map.insert(queue as u32, socket);
                inserted.or_explain(&self.spec, "steer a queue to its socket")?;
            }
        }
        Ok(())
    }

    /// The packet socket that holds promiscuous mode, and receives what is ours in the stack.
    fn companion(&mut self) -> Result<PacketQueue> {
        let packet = self.packet();
        if self.spec.map.is_some() {
            let queue = packet.sender()?;
            packet.hold_promiscuous(&queue)?;
            return Ok(queue);
        }
        let mut queue = packet.receiver()?;
        self.missed_counters.push(queue.listen(
            &self.spec,
            &mut self.classifier,
            Some(Site::Companion),
        )?);
        // As on `packet:`, this keeps the host from also getting those frames. Beside `host:` it
        // also clears the mark of what we hand to the stack, so there it is a must.
        match self.classifier.attach_tcx(&self.spec, Hook::TcxIngress, Take::Drop) {
            Err(error) if self.intake.scope == Scope::Everything => Err(error),
            _ => Ok(queue),
        }
    }

    fn open_queues(
        &mut self,
        resources: &mut [SliceResources],
        queues: &mut [Vec<Box<dyn Queue>>],
    ) -> Result<()> {
        let slices = resources.len();
        for (resources, into) in resources.iter_mut().zip(&mut *queues) {
            self.open_slice(resources, slices, into)?;
        }
        if self.intake.receives() {
            let _near = resources[0].cpus.visit();
            queues[0].push(Box::new(self.companion()?));
        }
        Ok(())
    }

    fn packet(&self) -> Packet {
        let mut spec = self.spec.clone();
        spec.ring = Some(COMPANION_RING);
        let device = self.device.clone();
        Packet {
            spec,
            device,
            intake: self.intake.clone(),
            unhurried: false,
            may_block_ring: false,
            flows: None,
        }
    }

    fn time_source(&self) -> &'static str {
        let extras = self.classifier.extras();
        if extras.nic_time.is_some() && ethtool::stamps_all_frames(&self.device.link.name) {
            "nic"
        } else if extras.stamps {
            "kernel"
        } else {
            "batch"
        }
    }
}

impl Driver for Xdp {
    fn buffers(&self, slice: usize, slices: usize) -> PoolSize {
        PoolSize { small: self.sizing(slice, slices).buffers(), large: 0 }
    }

    fn small_buffers(&self) -> SmallBuffers {
        self.facts.chunks(self.zero_copy)
    }

    fn open(mut self: Box<Self>, resources: &mut [SliceResources], _: &Host) -> Result<Opened> {
        // What `host:` hands to the stack arrives on this device again. It enters after the native
        // XDP hook, but generic XDP would take it a second time.
        if self.intake.scope == Scope::Everything && self.generic {
            return Err(Error::new(&self.spec, "generic XDP cannot work beside host:")
                .with_kind(ErrorKind::Unsupported)
                .fix(self.use_packet()));
        }
        let mut queues: Vec<Vec<_>> = resources.iter().map(|_| Vec::new()).collect();
        if let Err(error) = self.open_queues(resources, &mut queues) {
            // The pools live on if there is a fallback.
            for (resources, queues) in resources.iter_mut().zip(queues) {
                for queue in queues {
                    queue.close("", &mut resources.pool);
                }
            }
            self.await_release(resources[0].pool.buffers.region());
            return Err(error);
        }
        if self.generic && !self.multi_buffer && self.intake.receives() {
            self.prevent_super_frames();
        }
        let mode = match (self.generic, self.zero_copy) {
            (true, _) => XdpMode::Generic,
            (_, true) => XdpMode::ZeroCopy,
            _ => XdpMode::Copy,
        };
        if self.zero_copy && self.intake.receives() && self.receive_queues > self.transmit_queues {
            let first = self.transmit_queues;
            self.notes.push(format!("the queues from {first} on only receive, and get copy mode"));
        }
        Ok(Opened {
            backend: Backend::Xdp,
            mode: mode.name(),
            queue_count: self.bound.len(),
            time_source: self.time_source(),
            notes: self.notes,
            queues: queues.into_iter().map(Queues::Plain).collect(),
            classifiers: vec![self.classifier],
            missed_counters: self.missed_counters,
            turned_off: self.turned_off,
            ..Opened::default()
        })
    }
}

/// Repeats `attempt` for up to [`RELEASE_TIMEOUT`], as long as its error is transient.
fn retry_while<T, E>(
    mut attempt: impl FnMut() -> Result<T, E>,
    is_transient: impl Fn(&E) -> bool,
) -> Result<T, E> {
    let started = Instant::now();
    loop {
        match attempt() {
            Err(error) if is_transient(&error) && started.elapsed() < RELEASE_TIMEOUT => {
                std::thread::sleep(Duration::from_millis(5));
            }
            result => return result,
        }
    }
}
