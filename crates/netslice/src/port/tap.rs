//! `tap:` and `host:`, each a multi-queue TAP device with offloads.
//!
//! For `host:eth0` the TAP is only a way in and out of the kernel. One TCX program redirects what
//! the stack sends on `eth0` to the TAP. Another makes what we write to the TAP arrive on `eth0`,
//! so the stack sees no other device. The skb mark tells both which frames have been through us.

use super::classifier::{Classifier, Take};
use super::{
    Arrival, Backend, Capabilities, Device, Driver, Host, Intake, LARGE_BURST, Opened, PortSpec,
    Queue, QueueStats, RxSource, RxState, SliceResources, virtio,
};
use crate::base::account::{PortCounts, reason};
use crate::base::error::OrExplain;
use crate::frame::{CountedPool, Offloads, SMALL_FRAME};
use crate::sys::{bpf::Hook, errno, netlink::Netlink, tap::Tap};
use crate::{Error, Frame, Result};
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

const DEFAULT_RING: usize = 2048;
const HOST_TAP: &str = "netslice%d";
const LARGEST_MTU: u32 = 65_521;

/// The driver of `tap:` and `host:`.
pub struct TapDevice {
    spec: PortSpec,
    intake: Intake,
    pub device: Device,
    /// For `host:`, the device whose stack side this is.
    wire: Option<Device>,
    /// The queue that created the device. All slices share it if the device has only one.
    first: Arc<Tap>,
    multi_queue: bool,
    /// A socket in the TAP's network namespace, if that is not ours.
    netlink: Option<Netlink>,
}

impl TapDevice {
    /// Creates the device, or attaches to one that exists, and brings it up.
    pub fn create(spec: &PortSpec, intake: &Intake, wire: Option<&Device>) -> Result<Self> {
        match &spec.namespace {
            Some(namespace) => namespace.run(|| Self::create_here(spec, intake, wire)),
            None => Self::create_here(spec, intake, wire),
        }
    }

    fn create_here(spec: &PortSpec, intake: &Intake, wire: Option<&Device>) -> Result<Self> {
        let name = if wire.is_some() { HOST_TAP } else { &spec.name };
        let mut netlink = Netlink::open().or_explain("netlink", "open a socket")?;
        let existed = netlink.link_named(name).is_ok();
        // A device that exists dictates whether it has several queues.
        let open =
            |multi_queue| Tap::open(name, multi_queue).map(|(tap, name)| (tap, name, multi_queue));
        let (first, name, multi_queue) =
            open(true).or_else(|_| open(false)).map_err(|error| explain(spec, &error))?;
        let device = Device::find(spec, &name, &mut netlink)?;
        if wire.is_some() {
            // With IPv6 on, the TAP would send neighbour discovery that seems to come from the
            // host.
            let _ = std::fs::write(format!("/proc/sys/net/ipv6/conf/{name}/disable_ipv6"), "1");
        }
        let ring = (!existed).then_some(spec.ring.unwrap_or(DEFAULT_RING) as u32);
        if !device.link.up {
            netlink
                .bring_up(device.link.index, ring, wire.map(|_| LARGEST_MTU))
                .or_explain(spec, "bring the device up")?;
        }
        let spec = spec.clone();
        let intake = intake.clone();
        let wire = wire.cloned();
        Ok(TapDevice {
            device: Device::find(&spec, &name, &mut netlink)?,
            netlink: spec.namespace.is_some().then_some(netlink),
            spec,
            intake,
            wire,
            first: Arc::new(first),
            multi_queue,
        })
    }

    fn open_queue(&self) -> Result<Tap> {
        let open = || {
            let opened = Tap::open(&self.device.link.name, true);
            opened.map(|(tap, _)| tap).map_err(|error| explain(&self.spec, &error))
        };
        match &self.spec.namespace {
            Some(namespace) => namespace.run(open),
            None => open(),
        }
    }

    /// A queue for all slices to write to, if the TAP is in another namespace. The kernel sends a
    /// flow to the queue that has last written it, unless that one is detached. So the flow stays
    /// on one queue and in order, whichever slices write it.
    fn open_shared_writer(&self, slices: usize) -> Result<Option<Arc<Tap>>> {
        if self.spec.namespace.is_none() || !self.multi_queue || slices == 1 {
            return Ok(None);
        }
        let writer = self.open_queue()?;
        writer.detach().or_explain(&self.spec, "detach a queue")?;
        Ok(Some(Arc::new(writer)))
    }

    fn queue(&self, slice: usize, writer: Option<&Arc<Tap>>) -> Result<TapQueue> {
        let tap = if slice > 0 && self.multi_queue {
            Arc::new(self.open_queue()?)
        } else {
            Arc::clone(&self.first)
        };
        let writer = Arc::clone(writer.unwrap_or(&tap));
        let receives = self.intake.receives() && (slice == 0 || self.multi_queue);
        let capacity = receives.then_some(self.spec.ring.unwrap_or(DEFAULT_RING));
        Ok(TapQueue { tap, writer, capacity, counts: PortCounts::default(), starved: false })
    }

    /// Attaches the two programs that put us between the host's stack and `wire`.
    fn divert(&self, wire: &Device, host: &Host) -> Result<Vec<Classifier>> {
        let mut from_host = Classifier::new(&self.intake, &wire.link, host);
        let mut to_host = Classifier::new(&Intake::everything(), &self.device.link, host);
        to_host.attach_tcx(&self.spec, Hook::TcxIngress, Take::ArriveOn(wire.link.index))?;
        from_host.attach_tcx(&self.spec, Hook::TcxEgress, Take::LeaveBy(self.device.link.index))?;
        Ok(vec![from_host, to_host])
    }
}

fn explain(spec: &PortSpec, error: &io::Error) -> Error {
    let failure = Error::io(spec, "open a TAP device", error);
    match errno(error) {
        libc::EPERM | libc::EACCES => {
            failure.fix("it needs CAP_NET_ADMIN and access to /dev/net/tun")
        }
        libc::EINVAL => {
            failure.fix("use the name of a TAP, or one that is free and under 16 bytes")
        }
        libc::EBUSY => failure.fix("stop the program that has it open"),
        libc::ENOENT | libc::ENODEV => failure.fix("run `modprobe tun`"),
        _ => failure,
    }
}

impl Driver for TapDevice {
    fn open(self: Box<Self>, resources: &mut [SliceResources], host: &Host) -> Result<Opened> {
        let writer = self.open_shared_writer(resources.len())?;
        let queues = (0..resources.len()).map(|slice| self.queue(slice, writer.as_ref()));
        let queues = queues.collect::<Result<Vec<_>>>()?;
        let mode = if self.multi_queue { "multi-queue" } else { "single-queue" };
        let backend = if self.wire.is_some() { Backend::Host } else { Backend::Tap };
        let mut opened = Opened::new(backend, mode, "batch");
        if let Some(wire) = &self.wire {
            opened.classifiers = self.divert(wire, host)?;
        }
        match self.netlink.map(Mutex::new) {
            None => opened.tap = Some(self.device),
            Some(netlink) => {
                let index = self.device.link.index;
                let link = move || netlink.lock().ok()?.link(index).ok();
                opened.missed_elsewhere =
                    Some(Box::new(move || link().unwrap_or_default().statistics.transmit_dropped));
            }
        }
        Ok(opened.with_one_queue_each(queues))
    }
}

#[repr(align(128))]
struct TapQueue {
    tap: Arc<Tap>,
    /// The queue to write to, which is usually the same.
    writer: Arc<Tap>,
    /// The size of the RX ring, or `None` if the queue only sends.
    capacity: Option<usize>,
    counts: PortCounts,
    starved: bool,
}

impl Queue for TapQueue {
    fn receive(
        &mut self,
        limit: usize,
        arrival: Arrival,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
    ) {
        if self.capacity.is_none() {
            return;
        }
        let mut large_count = 0;
        for _ in 0..limit {
            // The length is not known beforehand, so a small buffer overflows into a large one.
            let buffers = [SMALL_FRAME, Frame::MAX_LEN].map(|len| pool.buffers.alloc(len));
            self.starved = buffers.iter().any(Option::is_none);
            let [Some(mut small), Some(mut large)] = buffers else {
                for spare in buffers.into_iter().flatten() {
                    pool.buffers.free(spare);
                }
                return;
            };
            let read = self.tap.read(&mut small, &mut large[SMALL_FRAME..]);
            let (mut frame, spare) = match read {
                Ok((_, len)) if len > SMALL_FRAME => {
                    large[..SMALL_FRAME].copy_from_slice(&small);
                    large_count += 1;
                    (large, small)
                }
                _ => (small, large),
            };
            pool.buffers.free(spare);
            let Ok((header, len)) = read else { return pool.buffers.free(frame) };
            self.counts.count_received(len);
            if len >= Frame::MAX_LEN {
                pool.discard(frame, reason::TOO_LONG);
            } else {
                frame.truncate(len);
                frame.set_offload(virtio::offload(header));
                frame.set_origin(arrival.port, arrival.time);
                out.push(frame);
            }
            if large_count == LARGE_BURST {
                return;
            }
        }
    }

    fn transmit(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) -> usize {
        virtio::send(frames, pool, &mut self.counts, |frames| {
            self.writer.write(virtio::header(&frames[0]), &frames[0]).map(|()| 1)
        });
        0
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::new(Offloads::SuperFrames)
    }

    fn rx_state(&self) -> RxState<'_> {
        let source = match self.capacity {
            Some(capacity) => RxSource::Wire { readable: self.tap.as_fd(), capacity },
            None => RxSource::TxOnly,
        };
        RxState { source, starved: self.starved }
    }

    fn stats(&mut self) -> QueueStats {
        self.counts.into()
    }
}
