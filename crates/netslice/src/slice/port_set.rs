//! Opening the ports of a run, and dividing their queues among the slices.

use super::plan::Request;
use super::pools::PoolSizing;
use super::port_queues::PortQueues;
use super::tune::{self, Tuning};
use super::{CpuSet, Overflow, Plan, SliceIo, topology};
use crate::base::error::{OrExplain, describe};
use crate::base::time::Clock;
use crate::flow_offload::Table;
use crate::frame::CountedPool;
use crate::port::{Candidate, Device, Host, Intake, Monitor, Port, PortSpec, Queues};
use crate::port::{Requirements, RunPorts, SliceResources, TurnedOff};
use crate::sys::netlink::{Changes, Netlink};
use crate::sys::run_signals::RunSignals;
use crate::sys::{errno, memory};
use crate::{Error, Needs, Options, Replication, Result};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, PoisonError};

const MAX_PORTS: usize = 1024;

/// The ports to open, and how they will be used.
pub struct PortRequest<'a> {
    pub specs: &'a [PortSpec],
    pub options: &'a Options,
    pub needs: &'a Needs,
    /// For each port, the ports whose frames can reach it. `None` is for a loop of the user's own,
    /// which may send any frame anywhere.
    pub origins: Option<&'a [Vec<usize>]>,
    /// Buffers for the frames of one thread that are in rings to other threads.
    pub ring_buffers: usize,
    /// A virtual clock also means a virtual machine, which has every CPU.
    pub clock: Clock,
}

/// The open ports of a run, without their queues. The fields are dropped in this order.
pub struct PortSet {
    monitor: Mutex<Option<Monitor>>,
    /// A veth has NAPI threads to restore only while our XDP program is attached.
    _steering: Tuning,
    /// The named ports, and then the hubs of those that are shared.
    pub ports: Arc<[Port]>,
    /// A driver may refuse to turn LRO on beside an XDP program.
    _offloads: Vec<TurnedOff>,
    _queue_counts: Tuning,
    /// How many of the ports were named.
    pub named: usize,
    pub signals: Arc<RunSignals>,
    netlink: Option<Mutex<Netlink>>,
    pub plan: Plan,
    pub clock: Clock,
    pub(super) batch_size: usize,
    /// The capacity of every batch. It is that of the largest pool, so that no batch has to grow.
    pub batch_capacity: usize,
    pub(super) pools: PoolSizing,
    never_waits: bool,
    /// The offloaded flows, if a stage wants that and some port can have them.
    pub flows: Option<Arc<Table>>,
}

impl PortSet {
    /// Opens every queue, in the calling thread's network namespace. Returns the I/O of each slice too.
    pub fn open(request: &PortRequest<'_>) -> Result<(Arc<Self>, Vec<SliceIo>)> {
        let PortRequest { options, needs, .. } = *request;
        let named = request.specs.len();
        let mut specs = request.specs.to_vec();
        let mut requirements: Vec<_> = (0..named).map(|port| needs.requirements(port)).collect();
        for hub in request.specs.iter().filter_map(PortSpec::hub) {
            requirements.push(Requirements { intake: Intake::default(), ..needs.requirements(0) });
            specs.push(hub);
        }

        // The subscription comes before the first look at the host, so that no change is missed.
        let changes = has_devices(&specs).then(Changes::subscribe).transpose();
        let changes = changes.or_explain("netlink", "follow the host's addresses")?;
        let Survey { mut netlink, devices, mut plan } =
            Survey::take(&specs, options, needs, &request.clock)?;
        let host = netlink.as_mut().map(Host::read).transpose()?.unwrap_or_default();
        let slices = plan.slices.len();

        let mut queue_counts = Tuning::default();
        if options.tune {
            for device in queue_owners(&devices) {
                queue_counts.set_queues(device, slices);
                queue_counts.make_rss_symmetric(device);
            }
        }
        let flows = flow_table(request, &specs);
        let run = RunPorts {
            specs: &specs,
            devices: &devices,
            requirements: &requirements,
            host: &host,
            flows: flows.as_ref(),
        };
        let candidates = (0..specs.len()).map(|port| Candidate::choose(port, &run));
        let candidates = candidates.collect::<Result<Vec<_>>>()?;

        let signals =
            Arc::new(RunSignals::new(slices).or_explain("netslice", "create an eventfd")?);
        let pools = PoolSizing::new(request, &candidates, &devices, slices);
        let mut resources = Vec::new();
        for slice in &plan.slices {
            let pool = pools.slice_pool(slice, &candidates)?;
            resources.push(SliceResources::new(
                slice.index,
                slice.u_peer.clone(),
                pool,
                Arc::clone(&signals),
            ));
        }
        let opened = candidates.into_iter().map(|candidate| candidate.open(&mut resources, &host));
        let (mut ports, queues): (Vec<Port>, Vec<Vec<Queues>>) = opened.collect::<Result<_>>()?;
        let slice_pools: Vec<_> = resources.into_iter().map(|slice| slice.pool).collect();
        let offloads = ports.iter_mut().flat_map(|port| port.turned_off.drain(..)).collect();
        let ports: Arc<[Port]> = ports.into();

        // This needs the queues to be open.
        let mut steering = Tuning::default();
        if options.tune {
            queue_owners(&devices).for_each(|device| steering.steer(device, &plan));
        }
        plan.notes.extend(queue_counts.notes.iter().chain(&steering.notes).cloned());
        if options.lock_memory {
            lock_memory()?;
        }
        let can_offload = ports.iter().any(|port| port.info.flow_offload);
        let flows = flows.and_then(Result::ok).filter(|_| can_offload);
        let monitor = |changes| monitor(&ports, changes, &signals, flows.clone());
        let port_set = Arc::new(PortSet {
            monitor: changes.map(monitor).transpose()?.into(),
            flows,
            _steering: steering,
            ports,
            _offloads: offloads,
            _queue_counts: queue_counts,
            named,
            signals,
            netlink: netlink.map(Mutex::new),
            plan,
            clock: request.clock.clone(),
            batch_size: options.batch,
            batch_capacity: slice_pools
                .iter()
                .map(|pool| pool.buffers.size().frames())
                .max()
                .unwrap_or(0),
            pools,
            never_waits: needs.never_waits,
        });
        let slices = port_set.divide(request, queues, slice_pools);
        Ok((port_set, slices))
    }

    /// Gives each slice its pool, and its part of `queues`, which is by port and then by slice.
    fn divide(
        self: &Arc<Self>,
        request: &PortRequest<'_>,
        queues: Vec<Vec<Queues>>,
        pools: Vec<CountedPool>,
    ) -> Vec<SliceIo> {
        let mut by_slice: Vec<Vec<PortQueues>> = pools.iter().map(|_| Vec::new()).collect();
        let mut hubs = self.named..;
        for (index, (port, queues)) in self.ports.iter().zip(queues).enumerate() {
            let is_shared = request.specs.get(index).is_some_and(|spec| spec.hub().is_some());
            let hub = if is_shared { hubs.next() } else { None };
            let overflow = match request.origins.and_then(|origins| origins.get(index)) {
                // Programs also send through a shared port, and the graph cannot hold them back.
                Some(_) if is_shared => Overflow::TailDrop,
                Some(origins) => self.overflow(origins.iter().copied()),
                None => self.overflow(0..self.named),
            };
            for (slice, queues) in by_slice.iter_mut().zip(queues) {
                let mut queues =
                    PortQueues::new(index, port, queues, overflow, self.batch_capacity);
                queues.hub = hub;
                queues.rx_waits_for_tx |= request.needs.unhurried;
                queues.is_lossless_peer =
                    port.is_peer && self.overflow([index]) == Overflow::Lossless;
                slice.push(queues);
            }
        }
        let mut slices = Vec::new();
        for ((ports, pool), waker) in by_slice.into_iter().zip(pools).zip(&self.signals.wakers) {
            slices.push(SliceIo::new(self, ports, pool, Arc::clone(waker)));
        }
        slices
    }

    #[inline]
    pub fn slices(&self) -> usize {
        self.plan.slices.len()
    }

    /// The policy of a backlog that frames from the ports `origins` can reach.
    pub fn overflow(&self, origins: impl IntoIterator<Item = usize>) -> Overflow {
        let of_port = |port: usize| Overflow::of_port(&self.ports[port], self.never_waits);
        Overflow::of_all(origins.into_iter().map(of_port))
    }

    /// Takes back the offloaded flows that leave by a link which has changed.
    pub fn follow_links(&self) {
        follow_links(&self.ports, self.flows.as_deref());
    }

    /// In a child of `fork`, starts a monitor thread in place of the parent's.
    pub fn restart_monitor(&self) -> Result<()> {
        let mut current = self.monitor.lock().unwrap_or_else(PoisonError::into_inner);
        // Dropping it would wait for a thread that this process does not have.
        let Some(_parents) = current.take().map(std::mem::ManuallyDrop::new) else { return Ok(()) };
        let changes = Changes::subscribe().or_explain("netlink", "open a socket")?;
        Monitor::catch_up(&self.ports)?;
        *current = Some(monitor(&self.ports, changes, &self.signals, self.flows.clone())?);
        Ok(())
    }

    pub fn missed_by_device(&self, port: &Port) -> u64 {
        let Some(netlink) = &self.netlink else { return 0 };
        port.missed_by_device(&mut netlink.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Plan {
    /// The plan that [`Ports::open`](super::Ports::open) would follow. It opens nothing and needs no privilege.
    pub fn for_ports(specs: &[PortSpec], options: &Options, needs: &Needs) -> Result<Plan> {
        let Survey { devices, mut plan, .. } = Survey::take(specs, options, needs, &Clock::System)?;
        for nic in queue_owners(&devices).filter(|device| !device.is_virtual()) {
            if rx_queues(nic, options) > 1 && plan.slices.len() > 1 {
                plan.notes.push(tune::describe_rss(nic, options.tune));
            }
        }
        Ok(plan)
    }
}

fn has_devices(specs: &[PortSpec]) -> bool {
    specs.iter().any(PortSpec::is_in_kernel)
}

/// What can be found out about the ports without changing anything.
struct Survey {
    netlink: Option<Netlink>,
    devices: Vec<Option<Device>>,
    plan: Plan,
}

impl Survey {
    fn take(specs: &[PortSpec], options: &Options, needs: &Needs, clock: &Clock) -> Result<Self> {
        options.check()?;
        // A harness may have no port, for a stage that only has timers and commands.
        if specs.len() > MAX_PORTS || (specs.is_empty() && !clock.is_virtual()) {
            return Err(Error::new("ports", format!("{} were named", specs.len()))
                .fix(format!("name 1 to {MAX_PORTS}")));
        }
        let netlink = has_devices(specs).then(Netlink::open).transpose();
        let mut netlink = netlink.or_explain("netlink", "open a socket")?;
        let devices = find_devices(specs, netlink.as_mut())?;
        let slices = wanted_slices(options, needs)?;
        let plan = if clock.is_virtual() {
            let cpus = options.usable_cpus((0..CpuSet::LIMIT).collect())?;
            Plan::simulated(specs.len(), slices.unwrap_or(1), cpus)
        } else {
            let cpus = topology::read("/sys".as_ref(), &options.usable_cpus(CpuSet::allowed()?)?);
            Plan::make(&cpus, &plan_request(&devices, slices, options))?
        };
        Ok(Survey { netlink, devices, plan })
    }
}

/// The device of each port that has one. Ports that would get in each other's way are refused.
fn find_devices(
    specs: &[PortSpec],
    mut netlink: Option<&mut Netlink>,
) -> Result<Vec<Option<Device>>> {
    let index_of = |device: &Option<Device>| device.as_ref().map(|device| device.link.index);
    let mut devices = Vec::new();
    for spec in specs {
        let device = match (spec.device(), &mut netlink) {
            (Some(name), Some(netlink)) => Some(Device::find(spec, name, netlink)?),
            _ => None,
        };
        for (earlier, its_device) in specs.iter().zip(&devices) {
            let is_same_device = device.is_some() && index_of(&device) == index_of(its_device);
            spec.check_beside(earlier, is_same_device)?;
        }
        devices.push(device);
    }
    Ok(devices)
}

/// The number of slices, unless it is left to the plan.
fn wanted_slices(options: &Options, needs: &Needs) -> Result<Option<usize>> {
    match (needs.replication, options.slices) {
        (Replication::Never, Some(count @ 2..)) => {
            Err(Error::new(format!("--slices {count}"), "this stage cannot be replicated")
                .fix("use one slice"))
        }
        (Replication::Never, _) => Ok(Some(1)),
        (_, slices) => Ok(slices),
    }
}

/// How many RX queues a device will have.
fn rx_queues(device: &Device, options: &Options) -> usize {
    let after_tuning = if options.tune { tune::max_queues(device) } else { None };
    after_tuning.unwrap_or(device.queues().0)
}

fn plan_request(devices: &[Option<Device>], slices: Option<usize>, options: &Options) -> Request {
    let queues_of = |device: &Device| {
        tune::queue_owners(device).into_iter().map(|owner| rx_queues(owner, options)).max()
    };
    let has_hardware = devices.iter().flatten().any(|device| !device.nics().is_empty());
    Request {
        queues: devices.iter().map(|device| device.as_ref().and_then(queues_of)).collect(),
        // This is the number of our CPUs, or the cgroup's quota if that is less.
        cpu_quota: std::thread::available_parallelism().ok().map(usize::from),
        slices,
        placement: options.placement,
        node: devices.iter().flatten().find_map(Device::numa_node),
        pins: has_hardware || options.tune || options.cpus.is_some(),
    }
}

/// The devices whose queues serve the ports, each once.
fn queue_owners(devices: &[Option<Device>]) -> impl Iterator<Item = &Device> {
    let owners = devices.iter().flatten().flat_map(tune::queue_owners);
    owners.map(|owner| (owner.link.index, owner)).collect::<BTreeMap<_, _>>().into_values()
}

/// The table of offloaded flows if a stage wants one, or why there can be none.
fn flow_table(request: &PortRequest<'_>, specs: &[PortSpec]) -> Option<Result<Arc<Table>, String>> {
    let is_model = request.clock.is_virtual();
    // A loop of the user's own would not say how far it has got.
    let has_stages = request.origins.is_some();
    if !request.needs.flow_offload || !has_stages || !(is_model || has_devices(specs)) {
        return None;
    }
    if request.options.count.is_some() {
        return Some(Err("--count has to see every packet".into()));
    }
    Some(Table::new(specs.len(), is_model).map_err(|error| match errno(&error) {
        libc::EPERM => "it needs CAP_BPF, outside any user namespace".into(),
        _ => format!("the kernel refuses its maps: {}", describe(&error)),
    }))
}

fn follow_links(ports: &[Port], flows: Option<&Table>) {
    let Some(flows) = flows else { return };
    for (index, port) in ports.iter().enumerate() {
        flows.follow_link(index, (port.state.running(), port.state.mtu()));
    }
}

fn monitor(
    ports: &Arc<[Port]>,
    changes: Changes,
    signals: &Arc<RunSignals>,
    flows: Option<Arc<Table>>,
) -> Result<Monitor> {
    let signals = Arc::clone(signals);
    let watched = Arc::clone(ports);
    Monitor::spawn(Arc::clone(ports), changes, move |change| match change {
        // A TAP of ours goes away with its last queue, which is no failure.
        Err(error) if signals.open_slices.load(Ordering::SeqCst) > 0 => signals.fail(error),
        _ => {
            follow_links(&watched, flows.as_deref());
            signals.wake_all();
        }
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
