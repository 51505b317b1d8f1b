//! Opening a set of ports and dividing them into slices.

use super::lane::{BACKLOG, Lane};
use super::plan::Request;
use super::tune::{self, Tuning};
use super::{CpuSet, Plan, Slice, topology};
use crate::error::OrExplain;
use crate::frame::{Pool, PoolSize, SMALL_FRAME};
use crate::port::{
    Candidate, Company, Device, Host, LARGE_BURST, Monitor, Port, PortInfo, PortSpec, Seat,
};
use crate::stage::Stock;
use crate::sys::memory;
use crate::sys::netlink::{Changes, Netlink};
use crate::sys::waker::Waker;
use crate::{Error, Needs, Offloads, Options, Replication, Result};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

const MAX_PORTS: usize = 1024;
/// For super-frames in hand and the segments cut from them. Two batches come on top, and a bridge on
/// `xdp:` then just fills ten huge pages.
const WORKING: PoolSize = PoolSize { small: 896, large: 24 };

/// How other threads reach the slices.
#[derive(Debug)]
pub(crate) struct Signals {
    pub wakers: Vec<Arc<Waker>>,
    /// Those of the threads without queues.
    workers: Mutex<Vec<Arc<Waker>>>,
    pub failure: OnceLock<Error>,
    /// Slices that have not begun to close their queues.
    pub open: AtomicUsize,
}

impl Signals {
    pub fn wake_all(&self) {
        let workers = self.workers.lock().unwrap_or_else(PoisonError::into_inner);
        self.wakers.iter().chain(&*workers).for_each(|waker| waker.wake());
    }

    pub fn add_worker(&self, waker: &Arc<Waker>) {
        self.workers.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::clone(waker));
    }

    /// Ends the run. The first failure is the one reported.
    pub fn fail(&self, error: Error) {
        let _ = self.failure.set(error);
        self.wake_all();
    }
}

/// What lives as long as any slice. The fields are dropped in this order.
pub(crate) struct Shared {
    _monitor: Option<Monitor>,
    /// A veth has NAPI threads to put back only while our program is attached.
    _steering: Tuning,
    pub ports: Arc<[Port]>,
    _queue_counts: Tuning,
    pub signals: Arc<Signals>,
    netlink: Option<Mutex<Netlink>>,
    pub plan: Plan,
    /// How many ports were named. Those for channels follow them.
    pub named: usize,
    never_waits: bool,
    /// For a thread without queues: its pool, and the longest frame in it.
    pub(super) spare_pool: (PoolSize, usize),
}

impl Shared {
    /// Whether frames from `port` are dropped, and not held back, when they cannot go on.
    pub fn is_lossy(&self, port: usize) -> bool {
        self.ports[port].is_wire || self.never_waits && self.ports[port].is_peer
    }

    pub fn missed_by_device(&self, port: &Port) -> u64 {
        let netlink = self
            .netlink
            .as_ref()
            .map(|netlink| netlink.lock().unwrap_or_else(PoisonError::into_inner));
        netlink.map_or(0, |mut netlink| port.missed_by_device(&mut netlink))
    }
}

/// A set of open ports, divided into slices. This is the way in for a loop of your own.
///
/// ```
/// use netslice::{Batch, Needs, Offloads, Options, Ports};
///
/// let specs = ["null:".parse()?, "null:".parse()?];
/// let mut ports = Ports::open(&specs, &Options::default(), &Needs::new())?;
/// let mut slice = ports.slice(0)?;
/// let mut batch = Batch::default();
/// slice.receive(0, &mut batch)?;
/// slice.send(1, &mut batch);
/// assert_eq!(slice.close().sent, Options::default().batch as u64);
/// # Ok::<(), netslice::Error>(())
/// ```
pub struct Ports {
    slices: Vec<Option<Slice>>,
    pub(crate) shared: Arc<Shared>,
}

impl Ports {
    /// Opens every queue of `specs`, in the calling thread's network namespace. The ports stay open
    /// until this and all slices are dropped. `count` and `duration` are left to the caller.
    pub fn open(specs: &[PortSpec], options: &Options, needs: &Needs) -> Result<Self> {
        let named = specs.len();
        let hubs = specs.iter().filter_map(PortSpec::hub);
        let specs: &[_] = &specs.iter().cloned().chain(hubs).collect::<Vec<_>>();
        let needs = &(named..specs.len())
            .fold(needs.clone(), |needs, hub| needs.intake_on(hub, Default::default()));
        let changes = has_devices(specs).then(Changes::subscribe).transpose();
        let changes = changes.or_explain("netlink", "follow the host's addresses")?;
        let Survey { mut netlink, devices, mut plan } = Survey::take(specs, options, needs)?;
        let host = netlink.as_mut().map(Host::read).transpose()?.unwrap_or_default();

        let mut queue_counts = Tuning::default();
        let mut steering = Tuning::default();
        let tuned = || devices.iter().flatten().filter(|_| options.tune);
        tuned().for_each(|device| queue_counts.set_queues(device, plan.slices.len()));
        let company = Company { specs, devices: &devices, needs, host: &host };
        let candidates = (0..specs.len()).map(|index| Candidate::choose(index, &company));
        let candidates = candidates.collect::<Result<Vec<_>>>()?;
        let wakers =
            plan.slices.iter().map(|_| Waker::new().map(Arc::new)).collect::<Result<_, _>>();
        let wakers = wakers.or_explain("netslice", "create an eventfd")?;
        let signals = Arc::new(Signals {
            wakers,
            failure: OnceLock::new(),
            workers: Mutex::default(),
            open: plan.slices.len().into(),
        });
        let (mut seats, spare_pool) = seats(&plan, &candidates, &company, options, &signals)?;
        let opened = candidates.into_iter().map(|candidate| candidate.open(&mut seats, &host));
        let (ports, queues): (Vec<_>, Vec<_>) = opened.collect::<Result<_>>()?;
        let stocks: Vec<_> = seats.into_iter().map(|seat| seat.stock).collect();
        tuned().for_each(|device| steering.steer(device, &plan));
        let stripping =
            ports.iter().filter(|port: &&Port| port.receives && port.info.backend == "xdp");
        let hardware =
            stripping.filter_map(|port| port.device.as_ref()).filter(|device| !device.is_virtual());
        hardware.for_each(|device| steering.keep_vlan_tags(device));
        plan.notes.extend(queue_counts.notes.iter().chain(&steering.notes).cloned());

        let ports: Arc<[Port]> = ports.into();
        if options.lock_memory {
            lock_memory()?;
        }
        let monitor = changes.map(|changes| monitor(&ports, changes, &signals)).transpose()?;
        let netlink = netlink.map(Mutex::new);
        let shared = Arc::new(Shared {
            _monitor: monitor,
            ports,
            _steering: steering,
            _queue_counts: queue_counts,
            signals,
            netlink,
            plan,
            named,
            never_waits: needs.never_waits,
            spare_pool,
        });

        let mut queues: Vec<_> = queues.into_iter().map(Vec::into_iter).collect();
        let slice = |(index, stock): (usize, Stock)| {
            let mut hubs = named..;
            let lane = |(port, queues): (usize, &mut std::vec::IntoIter<_>)| {
                let queues = queues.next().unwrap_or_default();
                let size = stock.pool.size();
                let mut lane = Lane::new(port, queues, &shared.ports[port], size, needs.unhurried);
                lane.patient = !(0..named).any(|port| shared.is_lossy(port));
                lane.hub = specs[port].hub().and_then(|_| hubs.next());
                lane
            };
            let lanes = queues.iter_mut().enumerate().map(lane).collect();
            let waker = Arc::clone(&shared.signals.wakers[index]);
            Some(Slice::new(index, lanes, stock, (options.batch, needs.offloads), waker, &shared))
        };
        let slices = stocks.into_iter().enumerate().map(slice).collect();
        Ok(Ports { slices, shared })
    }

    /// How the machine is divided. Traffic of a slice that nobody takes is missed.
    pub fn plan(&self) -> &Plan {
        &self.shared.plan
    }

    /// The path that each port got.
    pub fn info(&self) -> impl ExactSizeIterator<Item = &PortInfo> {
        self.shared.ports.iter().map(|port| &port.info)
    }

    /// Takes slice `index`, which can be done once. Move it to the thread that will run it.
    pub fn slice(&mut self, index: usize) -> Result<Slice> {
        let count = self.slices.len();
        self.slices.get_mut(index).and_then(Option::take).ok_or_else(|| {
            Error::new(format!("slice {index}"), "it does not exist or was taken before")
                .fix(format!("take each of the {count} slices once"))
        })
    }
}

impl Plan {
    /// The plan that [`Ports::open`] would follow. It opens nothing and needs no privilege.
    pub fn for_ports(specs: &[PortSpec], options: &Options, needs: &Needs) -> Result<Plan> {
        Ok(Survey::take(specs, options, needs)?.plan)
    }
}

fn has_devices(specs: &[PortSpec]) -> bool {
    specs.iter().any(PortSpec::is_in_kernel)
}

/// What can be found out without changing anything.
struct Survey {
    netlink: Option<Netlink>,
    devices: Vec<Option<Device>>,
    plan: Plan,
}

impl Survey {
    fn take(specs: &[PortSpec], options: &Options, needs: &Needs) -> Result<Self> {
        options.check()?;
        if !(1..=MAX_PORTS).contains(&specs.len()) {
            return Err(Error::new("ports", format!("{} were named", specs.len()))
                .fix(format!("name 1 to {MAX_PORTS}")));
        }
        let netlink = has_devices(specs).then(Netlink::open).transpose();
        let mut netlink = netlink.or_explain("netlink", "open a socket")?;
        let mut devices: Vec<Option<Device>> = Vec::new();
        for spec in specs {
            let found = spec.device().zip(netlink.as_mut());
            let device =
                found.map(|(name, netlink)| Device::find(spec, name, netlink)).transpose()?;
            let index = device.as_ref().map(|device| device.link.index);
            for (earlier, its) in specs.iter().zip(&devices) {
                spec.check_beside(
                    earlier,
                    its.as_ref().is_some_and(|its| Some(its.link.index) == index),
                )?;
            }
            devices.push(device);
        }

        let slices = match (needs.replication, options.slices) {
            (Replication::Never, Some(count @ 2..)) => {
                return Err(Error::new(
                    format!("--slices {count}"),
                    "this stage cannot be replicated",
                )
                .fix("use one slice"));
            }
            (Replication::Never, _) => Some(1),
            (_, slices) => slices,
        };
        let queues = |device: &Device| {
            options.tune.then(|| tune::max_queues(device)).flatten().unwrap_or(device.queues().0)
        };
        let hardware = devices.iter().flatten().any(|device| !device.is_virtual());
        let request = Request {
            queues: devices.iter().map(|device| device.as_ref().map(queues)).collect(),
            slices,
            placement: options.placement,
            node: devices.iter().flatten().find_map(Device::numa_node),
            pins: hardware || options.tune || options.cpus.is_some(),
        };
        let plan = Plan::make(&topology::read("/sys".as_ref(), &usable_cpus(options)?), &request)?;
        Ok(Survey { netlink, devices, plan })
    }
}

pub(crate) fn usable_cpus(options: &Options) -> Result<CpuSet> {
    let allowed = CpuSet::allowed()?;
    match &options.cpus {
        None => Ok(allowed),
        Some(cpus) if !cpus.is_empty() && cpus.iter().all(|cpu| allowed.contains(cpu)) => {
            Ok(cpus.clone())
        }
        Some(cpus) => Err(Error::new(format!("--cpus {cpus}"), "this process may not run there")
            .fix(format!("choose from {allowed}"))),
    }
}

fn seats<'plan>(
    plan: &'plan Plan,
    ports: &[Candidate],
    &Company { devices, needs, .. }: &Company<'_>,
    options: &Options,
    signals: &Arc<Signals>,
) -> Result<(Vec<Seat<'plan>>, (PoolSize, usize))> {
    let slices = plan.slices.len();
    // No ring between two threads has fewer than 256 places.
    let crossing = if needs.in_transit > 0 { needs.in_transit.max(256 * slices) } else { 0 };
    let longest = ports.iter().map(Candidate::longest_frame).max().unwrap_or(0);
    // With jumbo frames, each segment of a super-frame takes a large buffer.
    let mtus = devices.iter().flatten().map(|device| device.link.mtu as usize);
    let segments = mtus.filter(|&mtu| mtu > SMALL_FRAME).min().map_or(0, |mtu| longest / mtu + 1);
    let from_wire =
        (0..ports.len()).any(|port| devices[port].is_some() && needs.intake_of(port).receives());
    let cut_at_once =
        if needs.offloads < Offloads::SuperFrames && from_wire { LARGE_BURST } else { 1 };
    let own = WORKING
        + needs.held
        + PoolSize { small: 2 * options.batch + crossing, large: cut_at_once * segments };
    let seat = |plan: &'plan super::SlicePlan| {
        let size =
            ports.iter().fold(own, |size, port| size + BACKLOG + port.buffers(plan.index, slices));
        let _near = plan.visit();
        let action = format!("allocate a pool of {} buffers", size.frames());
        let pool = Pool::new(size, longest, plan.node)
            .or_explain(format!("slice {}", plan.index), &action)?;
        Ok(Seat::new(plan, Stock::new(pool), Arc::clone(signals)))
    };
    Ok((plan.slices.iter().map(seat).collect::<Result<_>>()?, (own + BACKLOG, longest)))
}

fn monitor(ports: &Arc<[Port]>, changes: Changes, signals: &Arc<Signals>) -> Result<Monitor> {
    let signals = Arc::clone(signals);
    Monitor::spawn(Arc::clone(ports), changes, move |news| match news {
        // A TAP of ours goes away with its last queue, which is no failure.
        Err(error) if signals.open.load(Ordering::SeqCst) > 0 => signals.fail(error),
        _ => signals.wake_all(),
    })
}

fn lock_memory() -> Result<()> {
    let limit = memory::raise_lock_limit();
    memory::lock_all().map_err(|error| {
        let limit = limit.map_or("unlimited".into(), |bytes| format!("{} KiB", bytes >> 10));
        Error::io("--lock-memory", "lock the process's memory", &error).fix(format!(
            "raise the memlock limit ({limit}) with `ulimit -l`, or grant CAP_IPC_LOCK"
        ))
    })
}
