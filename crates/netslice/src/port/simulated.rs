//! The ports of a harness. The test is at the other end of the cable.

use super::classifier::PortFlows;
use super::{Arrival, Backend, Capabilities, Driver, Host, LARGE_BURST, LinkState, Opened};
use super::{Queue, QueueStats, RxSource, RxState, SliceResources};
use crate::base::error::OrExplain;
use crate::base::time::Clock;
use crate::flow_offload::{Modelled, RingProgress};
use crate::frame::{CountedPool, Frame, Offloads, PoolSize};
use crate::sys::waker::Waker;
use crate::{PortCounts, Result, Time};
use netslice_wire::{Mac, Offload, Packet, Segments};
use std::collections::VecDeque;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

/// The buffers that a NIC would keep on its RX ring.
const RX_RING: PoolSize = PoolSize { small: 256, large: 0 };

/// How a port of a [`Harness`](crate::Harness) behaves.
///
/// By default it is a wire with an MTU of 1,500: it cannot be back-pressured, and what it sends is
/// segmented and has finished checksums.
#[derive(Clone, Debug)]
#[must_use]
pub struct TestPort {
    mtu: usize,
    pub(crate) mac: Option<Mac>,
    pub(super) addresses: Vec<IpAddr>,
    pub(super) lossless: bool,
    offloads: Offloads,
}

impl Default for TestPort {
    fn default() -> Self {
        TestPort {
            mtu: 1500,
            mac: None,
            addresses: Vec::new(),
            lossless: false,
            offloads: Offloads::None,
        }
    }
}

impl TestPort {
    /// The default port.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the MTU. A longer packet that is sent to the port is dropped as `too_long`.
    pub fn mtu(self, mtu: usize) -> Self {
        TestPort { mtu, ..self }
    }

    /// Sets the Ethernet address that stages see in [`Context::mac`](crate::Context::mac).
    pub fn mac(self, mac: Mac) -> Self {
        TestPort { mac: Some(mac), ..self }
    }

    /// Adds an IP address that the host has on the device, as stages see it in
    /// [`PortInfo::addresses`](super::PortInfo::addresses).
    pub fn address(mut self, address: IpAddr) -> Self {
        self.addresses.push(address);
        self
    }

    /// Makes the port wait when the graph is congested, as a file or a pipe does.
    pub fn lossless(self) -> Self {
        TestPort { lossless: true, ..self }
    }

    /// Makes the port send super-frames and unfinished checksums as they are, as `packet:` does.
    pub fn super_frames(self) -> Self {
        TestPort { offloads: Offloads::SuperFrames, ..self }
    }
}

/// A frame on a cable.
pub struct TestFrame {
    pub bytes: Vec<u8>,
    pub offload: Offload,
    pub mark: u32,
    pub time: Time,
}

#[derive(Default)]
struct CableState {
    /// For each slice, the frames that it has yet to receive.
    rx: Vec<VecDeque<TestFrame>>,
    tx: Vec<TestFrame>,
    tx_stalled: bool,
}

/// What a port's queues share with the test.
pub struct Cable {
    pub(super) settings: TestPort,
    pub link: Arc<LinkState>,
    clock: Clock,
    state: Mutex<CableState>,
    kernel: OnceLock<KernelModel>,
}

/// What stands in for the kernel's programs, if a stage offloads flows.
struct KernelModel {
    flows: PortFlows,
    /// The ring of slice 0.
    first_ring: u32,
    /// By port.
    cables: Vec<Option<Weak<Cable>>>,
}

impl Cable {
    pub fn new(settings: TestPort, clock: Clock) -> Arc<Self> {
        let link = Arc::new(LinkState::unlimited());
        link.set_mtu(settings.mtu);
        Arc::new(Cable { settings, link, clock, state: Mutex::default(), kernel: OnceLock::new() })
    }

    fn state(&self) -> MutexGuard<'_, CableState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Puts a frame on the RX queue that its flow hashes to, as RSS would, unless its flow is offloaded.
    pub fn inject(&self, mut frame: TestFrame) {
        let queues = self.state().rx.len();
        let mut queue = 0;
        if queues > 1
            && let Ok(packet) = Packet::parse_offloaded(&frame.bytes[..], frame.offload)
        {
            queue = packet.flow().symmetric_hash() as usize % queues;
        }
        let Some(KernelModel { flows, first_ring, cables }) = self.kernel.get() else {
            return self.state().rx[queue].push_back(frame);
        };
        let ring = first_ring + queue as u32;
        match flows.table.model(flows.port, ring, &mut frame.bytes, frame.offload) {
            Modelled::ToStage => self.state().rx[queue].push_back(frame),
            Modelled::Ended => {}
            Modelled::Sent(port) => {
                if let Some(cable) = cables[port].as_ref().and_then(Weak::upgrade) {
                    cable.send_from_kernel(frame);
                }
            }
        }
    }

    /// The kernel finishes in software what a device cannot.
    fn send_from_kernel(&self, TestFrame { mut bytes, mut offload, .. }: TestFrame) {
        let sent = |bytes, offload| TestFrame { bytes, offload, mark: 0, time: self.clock.now() };
        if self.settings.offloads == Offloads::SuperFrames {
            return self.state().tx.push(sent(bytes, offload));
        }
        if let Ok(segments) = Segments::new(&bytes, offload) {
            for index in 0..segments.count() {
                let mut segment = vec![0; segments.len_of(index)];
                segments.write(index, &mut segment);
                self.state().tx.push(sent(segment, Offload::NONE));
            }
            return;
        }
        offload = offload.finish(&mut bytes).unwrap_or(offload);
        self.state().tx.push(sent(bytes, offload));
    }

    pub fn take_transmitted(&self) -> Vec<TestFrame> {
        std::mem::take(&mut self.state().tx)
    }

    pub fn set_tx_stalled(&self, stalled: bool) {
        self.state().tx_stalled = stalled;
    }
}

pub struct Simulated {
    pub cable: Arc<Cable>,
    pub flows: Option<PortFlows>,
    /// Those of all ports, for the flows that are forwarded.
    pub cables: Vec<Option<Weak<Cable>>>,
}

impl Driver for Simulated {
    fn buffers(&self, _: usize, _: usize) -> PoolSize {
        RX_RING
    }

    fn open(self: Box<Self>, resources: &mut [SliceResources], _: &Host) -> Result<Opened> {
        let Simulated { cable, flows, cables } = *self;
        if let Some(flows) = flows {
            let first_ring = flows.table.add_rings(resources.len());
            let first_ring = first_ring.or_explain("the harness", "model offloaded flows")?;
            cable.kernel.get_or_init(|| KernelModel { flows, first_ring, cables });
        }
        cable.state().rx.resize_with(resources.len(), VecDeque::new);
        let queue = |slice: &SliceResources| SimulatedQueue {
            cable: Arc::clone(&cable),
            slice: slice.index,
            waker: Arc::clone(&slice.signals.wakers[slice.index]),
            counts: PortCounts::default(),
            progress: cable.kernel.get().map(|model| {
                let ring = model.first_ring + slice.index as u32;
                RingProgress::new(&model.flows.table, ring, usize::MAX)
            }),
        };
        let mode = if cable.settings.lossless { "lossless" } else { "wire" };
        let mut opened = Opened::new(Backend::Simulated, mode, "batch");
        opened.state = Some(Arc::clone(&cable.link));
        Ok(opened.with_one_queue_each(resources.iter().map(queue).collect()))
    }
}

struct SimulatedQueue {
    cable: Arc<Cable>,
    slice: usize,
    /// A wire has to name a descriptor, although a harness never sleeps on it.
    waker: Arc<Waker>,
    counts: PortCounts,
    progress: Option<RingProgress>,
}

impl Queue for SimulatedQueue {
    fn capabilities(&self) -> Capabilities {
        Capabilities::new(self.cable.settings.offloads)
    }

    fn receive(
        &mut self,
        limit: usize,
        arrival: Arrival,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
    ) {
        let ring = &mut self.cable.state().rx[self.slice];
        let first = out.len();
        let waiting = ring.len();
        let mut large = 0;
        while out.len() - first < limit && large < LARGE_BURST {
            let Some(next) = ring.pop_front() else { break };
            let Some(mut frame) = pool.buffers.alloc(next.bytes.len()) else {
                // The frames of this batch may free their buffers before the next call.
                let can_wait = self.cable.settings.lossless || out.len() > first;
                if can_wait && next.bytes.len() <= pool.buffers.longest() {
                    ring.push_front(next);
                    break;
                }
                self.counts.missed += 1;
                continue;
            };
            frame.copy_from_slice(&next.bytes);
            frame.set_origin(arrival.port, next.time);
            frame.set_offload(next.offload);
            frame.set_mark(next.mark);
            large += usize::from(frame.is_large());
            self.counts.count_received(frame.len());
            out.push(frame);
        }
        if let Some(progress) = &mut self.progress {
            progress.advance(waiting - ring.len(), ring.is_empty(), arrival.time, || 0);
        }
    }

    fn progress(&mut self) -> Option<&mut RingProgress> {
        self.progress.as_mut()
    }

    fn transmit(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) -> usize {
        let mut cable = self.cable.state();
        if cable.tx_stalled {
            return 0;
        }
        for frame in frames.drain(..) {
            self.counts.count_sent(frame.len());
            cable.tx.push(TestFrame {
                bytes: frame.to_vec(),
                offload: frame.offload(),
                mark: frame.mark(),
                time: self.cable.clock.now(),
            });
            pool.buffers.free(frame);
        }
        0
    }

    fn rx_state(&self) -> RxState<'_> {
        let waiting = self.cable.state().rx[self.slice].len();
        if self.cable.settings.lossless {
            return RxSource::OnDemand { ready: waiting > 0 }.into();
        }
        RxSource::Wire { readable: self.waker.as_fd(), capacity: waiting }.into()
    }

    fn stats(&mut self) -> QueueStats {
        self.counts.into()
    }

    fn close(mut self: Box<Self>, _: &'static str, _: &mut CountedPool) -> PortCounts {
        let unread = std::mem::take(&mut self.cable.state().rx[self.slice]);
        // The sender of a lossless port still has its frames, like the rest of a file.
        if !self.cable.settings.lossless {
            self.counts.missed += unread.len() as u64;
        }
        self.counts
    }
}
