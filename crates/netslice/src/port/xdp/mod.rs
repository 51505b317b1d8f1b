//! `xdp:`, an AF_XDP socket for each queue of a device.
//!
//! Queue *q* belongs to slice *q* mod *slices*. XDP cannot duplicate a frame, so link-local control
//! traffic goes on to the host, and a small AF_PACKET socket on slice 0 picks up our copy.

mod attach;
#[cfg(test)]
mod model;
mod queue;
mod quirks;
mod umem;

pub use umem::Umems;

use super::classifier::{Classifier, Listener, Take};
use super::intake::Scope;
use super::packet::{Packet, PacketQueue, needs_net_raw};
use super::spec::XdpMode;
use super::{
    Backend, Device, Driver, Host, Intake, MissedCounter, Opened, PortSpec, Queue, Queues,
    SliceResources,
};
use crate::base::error::OrExplain;
use crate::frame::{PoolSize, SMALL_BUFFER, SMALL_FRAME};
use crate::sys::xsk::{BindFlags, Socket};
use crate::sys::{bpf::Hook, errno, ethtool, memory};
use crate::{Error, ErrorKind, Result};
use queue::{Setup, XdpQueue};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Receive buffers for one port of one slice, shared out among its queues.
const RECEIVE_BUDGET: usize = 2048;
const MIN_RECEIVE_RING: usize = 512;
/// Extra fill-ring buffers in zero-copy mode, through which the host's frames pass.
const HOST_RESERVE: usize = 1024;
const TRANSMIT_RING: usize = 1024;
/// The RX ring of the AF_PACKET socket for frames that the host gets too.
const COMPANION_RING: usize = 256;
const BUSY_POLL_BUDGET: u32 = 64;
/// The kernel frees a closed socket's queue and locked memory some time later.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);
/// An Ethernet header with two tags.
const LINK_HEADER: usize = 22;

/// The driver of `xdp:`.
pub struct Xdp {
    spec: PortSpec,
    device: Device,
    intake: Intake,
    classifier: Classifier,
    generic: bool,
    multi_buffer: bool,
    /// Whether zero-copy is still to be tried, or in use.
    zero_copy: bool,
    receive_queues: usize,
    transmit_queues: usize,
    /// The size of the NIC's own RX rings, or zero if that is unknown.
    nic_ring: usize,
    /// The queues that have had a socket of ours.
    bound: Vec<usize>,
    stamps: bool,
    notes: Vec<String>,
    missed_counters: Vec<MissedCounter>,
}

impl Xdp {
    /// Attaches the program, which passes everything to the host until the sockets are open.
    pub fn attach(packet: Packet, stamps: bool, host: &Host) -> Result<Self> {
        let Packet { spec, device, intake, .. } = &packet;
        if spec.mode == Some(XdpMode::ZeroCopy) && device.is_virtual() {
            return Err(no_zero_copy(spec, device).fix("leave out mode=zero-copy"));
        }
        let mut this = Xdp {
            classifier: Classifier::new(intake, &device.link, host),
            spec: spec.clone(),
            device: device.clone(),
            intake: intake.clone(),
            generic: spec.mode == Some(XdpMode::Generic),
            multi_buffer: device.link.mtu as usize + LINK_HEADER > SMALL_FRAME,
            zero_copy: matches!(spec.mode, None | Some(XdpMode::ZeroCopy)),
            receive_queues: 0,
            transmit_queues: 0,
            nic_ring: ethtool::receive_ring(&device.link.name).map_or(0, |(size, _)| size as usize),
            bound: Vec::new(),
            notes: Vec::new(),
            missed_counters: Vec::new(),
            stamps,
        };
        if this.zero_copy && device.is_virtual() {
            this.give_up_zero_copy(&no_zero_copy(spec, device));
        }
        let longest = device.link.mtu as usize + LINK_HEADER;
        if this.zero_copy
            && let Some(risk) = quirks::against_zero_copy(&device.driver, longest)
        {
            if spec.mode.is_none() {
                this.give_up_zero_copy(&Error::new(spec, risk).fix("mode=zero-copy insists"));
            } else {
                this.notes.push(risk);
            }
        }
        // Sending needs no program, except that zero-copy drivers set up their rings for one.
        if intake.receives() || this.zero_copy {
            match this.attach_program() {
                Err(error) if !intake.receives() && spec.mode.is_none() => {
                    this.give_up_zero_copy(&error)
                }
                attached => attached?,
            }
        }
        this.zero_copy &= !this.generic;
        // Attaching a program makes some drivers change their queues.
        (this.receive_queues, this.transmit_queues) = device.queues();
        Ok(this)
    }

    /// Whether the kernel took the program that stamps each frame.
    pub fn stamps(&self) -> bool {
        self.classifier.stamps()
    }

    fn give_up_zero_copy(&mut self, why: &Error) {
        self.zero_copy = false;
        self.notes.push(format!("zero-copy passed over: {}", why.explanation()));
    }

    /// The queues that a slice opens, and the size of their receive rings.
    fn queues_of(&self, slice: usize, slices: usize) -> (Vec<usize>, usize) {
        let end = if self.intake.receives() {
            self.receive_queues
        } else {
            self.transmit_queues.min(slices)
        };
        let queues: Vec<_> = (slice..end).step_by(slices).collect();
        let even = (RECEIVE_BUDGET / queues.len().next_power_of_two()).max(MIN_RECEIVE_RING);
        (queues, self.spec.ring.unwrap_or(even))
    }

    /// How many buffers to keep on the fill ring, for an RX ring of size `ring`.
    ///
    /// A zero-copy driver needs our buffers for the host's frames too. It therefore gets some even
    /// if we only send, and more than the RX ring can absorb while we are stopped. A driver that
    /// cannot fill the NIC's ring would ask to be woken without end.
    fn fill_target(&self, ring: usize) -> usize {
        match self.zero_copy {
            true => (ring + ring.min(HOST_RESERVE)).max(self.nic_ring + MIN_RECEIVE_RING),
            false if self.intake.receives() => ring,
            false => 0,
        }
    }

    /// Opens a socket on `queue` in the best mode that is left. Only queue 0 may change the mode.
    fn socket(
        &mut self,
        resources: &mut SliceResources,
        queue: usize,
        ring: usize,
    ) -> Result<(Arc<Socket>, Box<dyn Queue>)> {
        loop {
            let bind_flags =
                BindFlags { zero_copy: self.zero_copy, multi_buffer: self.multi_buffer };
            let setup = Setup {
                receive_ring: self.fill_target(ring),
                transmit_ring: TRANSMIT_RING,
                receives: self.intake.receives(),
                bind_flags,
                busy_poll: self.spec.busy_poll,
                recognises_offloads: self.device.is_virtual(),
                stamped: self.classifier.stamps(),
            };
            let pool = &mut resources.pool;
            let umem_len = pool.buffers.size().small * SMALL_BUFFER;
            let limit = memory::raise_lock_limit();
            let mut open = |owner: Option<&Socket>| {
                let socket = Arc::new(Socket::open()?);
                if owner.is_none() {
                    socket.register(pool.buffers.region(), umem_len, SMALL_BUFFER)?;
                }
                let rings = socket.rings(
                    setup.receive_ring.max(ring).next_power_of_two() as u32,
                    ring as u32,
                    TRANSMIT_RING as u32,
                )?;
                let bind = || socket.bind(self.device.link.index, queue as u32, bind_flags, owner);
                let opened = XdpQueue::open(Arc::clone(&socket), rings, setup, pool, bind)?;
                Ok((socket, opened as Box<dyn Queue>))
            };
            let is_transient = |error: &io::Error| match errno(error) {
                libc::ENOBUFS => limit.is_none_or(|limit| limit >= umem_len as u64),
                other => other == libc::EBUSY,
            };
            let error =
                match retry_while(|| resources.umems.bind(bind_flags, &mut open), is_transient) {
                    Ok(bound) => return Ok(bound),
                    Err(error) => error,
                };
            let failure = self.explain(&error, queue, umem_len, limit);
            let about_mode = !matches!(errno(&error), libc::EPERM | libc::ENOBUFS | libc::EBUSY);
            if !about_mode || queue > 0 {
                return Err(failure);
            } else if self.zero_copy && self.spec.mode.is_none() {
                self.give_up_zero_copy(&failure);
            } else if self.multi_buffer && self.generic && errno(&error) == libc::EINVAL {
                self.multi_buffer = false;
                self.notes.push(format!("frames over {SMALL_FRAME} bytes need Linux 6.6"));
            } else {
                return Err(failure);
            }
        }
    }

    /// The error for a socket that failed to open. `len` is the size of the UMEM, and `limit` is
    /// memlock.
    fn explain(&self, error: &io::Error, queue: usize, len: usize, limit: Option<u64>) -> Error {
        let spec = &self.spec;
        let name = &self.device.link.name;
        match errno(error) {
            libc::EPERM => needs_net_raw(spec),
            libc::EAFNOSUPPORT => Error::new(spec, "the kernel was built without AF_XDP")
                .with_kind(ErrorKind::Unsupported)
                .fix(format!("use packet:{name}")),
            libc::ENOBUFS => {
                let needed = len >> 10;
                let allowed = limit.unwrap_or(u64::MAX) >> 10;
                let cause = format!(
                    "a slice locks {needed} KiB, and the memlock limit is {allowed} KiB in all"
                );
                Error::new(spec, cause)
                    .with_kind(ErrorKind::OutOfResources)
                    .fix("raise it with `ulimit -l`, or grant CAP_IPC_LOCK")
            }
            libc::EBUSY => Error::new(spec, format!("queue {queue} has another AF_XDP socket"))
                .with_kind(ErrorKind::Busy)
                .fix(format!("stop the program that holds it, or use packet:{name}")),
            libc::EOPNOTSUPP if self.zero_copy => no_zero_copy(spec, &self.device),
            libc::EINVAL if self.multi_buffer && !self.zero_copy => {
                Error::new(spec, format!("an MTU of {} needs Linux 6.6", self.device.link.mtu))
                    .with_kind(ErrorKind::Unsupported)
                    .fix(format!("use packet:{name}"))
            }
            _ => Error::io(spec, format!("bind to queue {queue}"), error),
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
        let (queues, ring) = self.queues_of(slice, slices);
        if queues.is_empty() || slice >= self.transmit_queues {
            into.push(Box::new(self.packet().sender()?));
            let note =
                format!("slice {slice} has no queue of its own, and sends through AF_PACKET");
            self.notes.push(note);
        }
        for queue in queues {
            let (socket, opened) = self.socket(resources, queue, ring)?;
            into.push(opened);
            self.bound.push(queue);
            if self.spec.busy_poll {
                let enabled = socket.prefer_busy_poll(BUSY_POLL_BUDGET);
                enabled.or_explain(&self.spec, "busy-poll, which needs CAP_NET_ADMIN")?;
            }
            let watched = Arc::downgrade(&socket);
            self.missed_counters
                .push(Box::new(move || watched.upgrade().map_or(0, |socket| socket.missed())));
            let steered = self.classifier.steer(queue as u32, socket);
            steered.or_explain(&self.spec, "steer a queue to its socket")?;
        }
        if slice == 0 && self.intake.receives() {
            into.push(Box::new(self.companion()?));
        }
        Ok(())
    }

    /// The packet socket that holds promiscuous mode and receives what the host gets too.
    fn companion(&mut self) -> Result<PacketQueue> {
        let packet = self.packet();
        if !self.classifier.shares() {
            let queue = packet.sender()?;
            packet.hold_promiscuous(&queue)?;
            return Ok(queue);
        }
        let mut queue = packet.receiver()?;
        self.missed_counters.push(queue.listen(&self.spec, &self.classifier, Listener::Shared)?);
        Ok(queue)
    }

    /// Closes the sockets, and waits until their queues can be bound again. Until then the NIC may
    /// still write to the UMEM.
    fn await_release(self, region: &memory::Region) {
        drop(self.classifier);
        for queue in self.bound {
            let bind = || {
                let socket = Socket::open()?;
                socket.register(region, rustix::param::page_size(), SMALL_BUFFER)?;
                let _rings = socket.rings(1, 1, 1)?;
                let bind_flags = BindFlags { zero_copy: false, multi_buffer: self.multi_buffer };
                socket.bind(self.device.link.index, queue as u32, bind_flags, None)
            };
            let _ = retry_while(bind, |error| errno(error) == libc::EBUSY);
        }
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
        }
    }
}

impl Driver for Xdp {
    fn buffers(&self, slice: usize, slices: usize) -> PoolSize {
        let (queues, ring) = self.queues_of(slice, slices);
        let receiving = queues.len() * self.fill_target(ring);
        PoolSize { small: receiving + TRANSMIT_RING, large: 0 }
    }

    fn open(mut self: Box<Self>, resources: &mut [SliceResources], host: &Host) -> Result<Opened> {
        // What `host:` hands to the stack arrives on this device again. It enters after the native
        // XDP hook, so only its mark has to be cleared. Generic XDP would take it a second time.
        let mut unmarker = None;
        if self.intake.scope == Scope::Everything && self.generic {
            return Err(Error::new(&self.spec, "generic XDP cannot work beside host:")
                .with_kind(ErrorKind::Unsupported)
                .fix(format!("use packet:{}", self.device.link.name)));
        } else if self.intake.scope == Scope::Everything {
            let classifier =
                unmarker.insert(Classifier::new(&Intake::nothing(), &self.device.link, host));
            classifier.attach_tcx(&self.spec, Hook::TcxIngress, Take::Drop)?;
        }
        let slices = resources.len();
        let mut queues: Vec<Vec<_>> = resources.iter().map(|_| Vec::new()).collect();
        let mut places = resources.iter_mut().zip(&mut queues);
        if let Err(error) =
            places.try_for_each(|(resources, into)| self.open_slice(resources, slices, into))
        {
            // The pools live on if there is a fallback.
            for (resources, queues) in resources.iter_mut().zip(queues) {
                for queue in queues {
                    queue.close("", &mut resources.pool);
                }
            }
            self.await_release(resources[0].pool.buffers.region());
            return Err(error);
        }
        let mode = match (self.generic, self.zero_copy) {
            (true, _) => XdpMode::Generic,
            (_, true) => XdpMode::ZeroCopy,
            _ => XdpMode::Copy,
        };
        Ok(Opened {
            backend: Backend::Xdp,
            mode: mode.name(),
            queue_count: (0..slices).map(|slice| self.queues_of(slice, slices).0.len()).sum(),
            notes: self.notes,
            queues: queues.into_iter().map(Queues::Plain).collect(),
            time_source: if self.classifier.stamps() { "kernel" } else { "batch" },
            classifiers: [self.classifier].into_iter().chain(unmarker).collect(),
            missed_counters: self.missed_counters,
            ..Opened::default()
        })
    }
}

fn no_zero_copy(spec: &PortSpec, device: &Device) -> Error {
    Error::new(spec, format!("the driver {} has no zero-copy mode", device.driver))
        .with_kind(ErrorKind::Unsupported)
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
