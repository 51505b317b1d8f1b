//! The ports of a harness. The test is at the other end of the cable.

use super::{Arrival, Backend, Capabilities, Driver, Host, LARGE_BURST, LinkState, Opened};
use super::{Queue, QueueStats, RxSource, RxState, SliceResources};
use crate::base::time::Clock;
use crate::frame::{CountedPool, Frame, Offloads, PoolSize};
use crate::sys::waker::Waker;
use crate::{PortCounts, Result, Time};
use netslice_wire::{Mac, Offload, Packet};
use std::collections::VecDeque;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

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
}

impl Cable {
    pub fn new(settings: TestPort, clock: Clock) -> Arc<Self> {
        let link = Arc::new(LinkState::unlimited());
        link.set_mtu(settings.mtu);
        Arc::new(Cable { settings, link, clock, state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, CableState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Puts a frame on the RX queue that its flow hashes to, as RSS would.
    pub fn inject(&self, frame: TestFrame) {
        let queues = &mut self.state().rx;
        let mut queue = 0;
        if queues.len() > 1
            && let Ok(packet) = Packet::parse_offloaded(&frame.bytes[..], frame.offload)
        {
            queue = packet.flow().symmetric_hash() as usize % queues.len();
        }
        queues[queue].push_back(frame);
    }

    pub fn take_transmitted(&self) -> Vec<TestFrame> {
        std::mem::take(&mut self.state().tx)
    }

    pub fn set_tx_stalled(&self, stalled: bool) {
        self.state().tx_stalled = stalled;
    }
}

pub struct Simulated(pub Arc<Cable>);

impl Driver for Simulated {
    fn buffers(&self, _: usize, _: usize) -> PoolSize {
        RX_RING
    }

    fn open(self: Box<Self>, resources: &mut [SliceResources], _: &Host) -> Result<Opened> {
        let cable = self.0;
        cable.state().rx.resize_with(resources.len(), VecDeque::new);
        let queue = |slice: &SliceResources| SimulatedQueue {
            cable: Arc::clone(&cable),
            slice: slice.index,
            waker: Arc::clone(&slice.signals.wakers[slice.index]),
            counts: PortCounts::default(),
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
        let mut large = 0;
        while out.len() - first < limit && large < LARGE_BURST {
            let Some(next) = ring.pop_front() else { break };
            let Some(mut frame) = pool.buffers.alloc(next.bytes.len()) else {
                // The frames of this batch may free their buffers before the next call.
                let can_wait = self.cable.settings.lossless || out.len() > first;
                if can_wait && next.bytes.len() <= pool.buffers.longest() {
                    return ring.push_front(next);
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
