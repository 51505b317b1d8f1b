//! Device queries for `doctor`, and an internal measurement for the benchmarks. This is not a
//! stable interface.

use crate::Result;
use crate::base::error::OrExplain;
use crate::port::{Device, GAUGE_PREFIX, resets_link_for_xdp, support};
use crate::slice::CpuSet;
use crate::sys::netlink::{self, Netlink};
use crate::sys::{ethtool, waker::Waker};
use std::collections::BTreeMap;
use std::io::Read;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use crate::sys::{ethtool::speed, unacknowledged};
pub use netlink::Statistics;
pub use support::XdpSupport;

const REPLY_TIMEOUT: Duration = Duration::from_millis(500);

/// A snapshot of a device's settings and counters.
#[derive(Clone, Debug, Default)]
pub struct Nic {
    pub name: String,
    pub driver: String,
    pub is_virtual: bool,
    pub is_ethernet: bool,
    pub running: bool,
    pub queues: usize,
    pub sysfs: Option<PathBuf>,
    pub node: Option<usize>,
    pub statistics: Statistics,
    pub driver_statistics: BTreeMap<String, u64>,
    /// The current and the maximum size of the RX ring.
    pub ring: Option<(u32, u32)>,
    /// The RX interrupt coalescing time in microseconds, and whether it is adaptive.
    pub coalescing: Option<(u32, bool)>,
    pub xdp: XdpSupport,
    pub xdp_resets_link: bool,
    pub xdp_program: Option<u32>,
    /// The frames that each netslice port on the device has missed, by process ID and port number.
    /// The count is `None` if the port does not answer.
    pub rings: BTreeMap<(u32, u32), Option<u64>>,
}

impl Nic {
    pub fn read(name: &str) -> Result<Self> {
        let mut netlink = Netlink::open().or_explain("netlink", "open a socket")?;
        let device = Device::find(&name, name, &mut netlink)?;
        let Device { link, driver, .. } = &device;
        Ok(Nic {
            name: link.name.clone(),
            driver: driver.clone(),
            is_virtual: device.is_virtual(),
            is_ethernet: link.layer == netlink_packet_route::link::LinkLayerType::Ether,
            running: link.running,
            queues: device.queues().0,
            sysfs: device.sysfs(),
            node: device.numa_node(),
            statistics: device.statistics(link),
            driver_statistics: ethtool::statistics(&link.name).into_iter().flatten().collect(),
            ring: ethtool::receive_ring(&link.name),
            coalescing: ethtool::coalescing(&link.name),
            xdp: support::Facts::of(&device).support(),
            xdp_resets_link: resets_link_for_xdp(driver),
            xdp_program: link.xdp_program,
            rings: missed_by_port(link.index),
        })
    }
}

/// The IRQ and queue number of each queue interrupt of the device in the sysfs folder `device`.
pub fn queue_interrupts(proc: &Path, device: &Path) -> Vec<(usize, usize)> {
    crate::slice::queue_interrupts(proc, device)
}

fn missed_by_port(device: u32) -> BTreeMap<(u32, u32), Option<u64>> {
    let table = std::fs::read("/proc/thread-self/net/unix").unwrap_or_default();
    let prefix = format!("{GAUGE_PREFIX}{device}/");
    let table = String::from_utf8_lossy(&table);
    let names: std::collections::BTreeSet<_> =
        table.lines().filter_map(|row| row.rsplit_once(" @")).map(|(_, name)| name).collect();
    let entry = |name: &str| {
        let (process, number) = name.strip_prefix(&prefix)?.split_once('/')?;
        Some(((process.parse().ok()?, number.parse().ok()?), read_missed(name)))
    };
    names.into_iter().filter_map(entry).collect()
}

/// Reads a port's count of missed frames from its abstract socket.
fn read_missed(name: &str) -> Option<u64> {
    let port = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()?;
    let mut answer = String::new();
    port.set_read_timeout(Some(REPLY_TIMEOUT)).ok()?;
    port.take(32).read_to_string(&mut answer).ok()?;
    answer.trim().parse().ok()
}

/// Measures the nanoseconds that both ends of an edge between two threads spend on one frame.
///
/// Frames go round two edges in batches, so each thread writes and reads each frame once, with the
/// calls that a turn of the engine makes.
pub fn edge_nanoseconds(cpus: [usize; 2], batch: usize, window: Duration) -> Result<f64> {
    use crate::engine::{Doorbell, RingConsumer, RingProducer, ring};
    use crate::frame::{Frame, Pool, PoolSize};
    const RING: usize = 1024;
    let mut pool = Pool::new(PoolSize { small: RING, large: 0 }, 0, None)
        .or_explain("bench", "allocate a pool")?;
    let doorbell = || {
        Waker::new()
            .map(|waker| Doorbell::new(waker.into()))
            .or_explain("bench", "create an eventfd")
    };
    let (mut outbound, arriving) = ring(RING, &doorbell()?);
    let (inbound, returning) = ring(RING, &doorbell()?);
    pool.take_many(RING, &mut outbound.backlog);
    let circulate = |cpu, mut consumer: RingConsumer<Frame>, mut producer: RingProducer<Frame>| {
        CpuSet::from_iter([cpu]).pin()?;
        let started = Instant::now();
        while started.elapsed() < window {
            for _ in 0..1000 {
                consumer.dequeue(batch, &mut producer.backlog);
                producer.end_turn();
            }
        }
        Ok(started.elapsed().as_secs_f64() * 1e9 / consumer.dequeued as f64)
    };
    std::thread::scope(|scope| {
        let ends = [(cpus[0], returning, outbound), (cpus[1], arriving, inbound)];
        let threads = ends.map(|(cpu, consumer, producer)| {
            scope.spawn(move || circulate(cpu, consumer, producer))
        });
        let mut slowest: f64 = 0.0;
        for thread in threads {
            slowest = slowest.max(thread.join().unwrap_or(Ok(f64::NAN))?);
        }
        Ok(slowest)
    })
}
