//! The control side of a router, which does all of its I/O.
//!
//! It loads the table once before the first frame, from the kernel, a route file or the program.
//! From then on threads of its own keep the table up to date and watch the host's policy.

mod beside_nat;
mod connections;
mod follower;
mod policy;
mod sync;

pub use policy::ForwardingState;
pub use sync::SharedRoutes;

use super::datapath::Enforcer;
use super::policy::{HostPolicy, Role};
use super::{Fib, Interface, Routes, RoutingSettings};
use crate::common::firewall::tracker::Tracker;
use crate::common::firewall::{Compiler, Counters, LogSender};
use crate::common::offload::{OffloadMode, Offloader};
use follower::{Follower, Port, find_obstacle, list_devices};
use netslice::cli::{ReloadGuard, on_reload};
use netslice::kernel::conntrack::Conntrack;
use netslice::kernel::nftables::{Mirror, Ruleset};
use netslice::kernel::policy::{Policy, PolicyMonitor, PolicyMonitorGuard, Transit};
use netslice::kernel::{Editor, NetlinkMonitor, NetlinkMonitorGuard, Prober};
use netslice::port::{Backend, Intake};
use netslice::slice::CpuSet;
use netslice::{Context, Error, PortSpec, Result, Table};
use policy::Obstacle;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, OnceLock};
use sync::{dump_kernel, read_route_file};

/// How many requests to resolve a neighbour may wait for the kernel.
const MAX_PROBES: usize = 1024;
/// How many of the firewall's log lines may wait to be written.
const MAX_LOG_LINES: usize = 1024;

/// Takes the ifindex and the address of a neighbour that the kernel is to resolve.
pub type ProbeSender = SyncSender<(u32, IpAddr)>;

/// The running control side of a stage. Dropping it ends the control threads.
pub(super) struct ControlPlane {
    pub routes: Arc<SharedRoutes>,
    pub forwarding: Arc<ForwardingState>,
    /// New replicas clone this, since they must not wait for a reload to release `routes`.
    pub fib: Fib,
    /// `None` if no port is a device.
    pub probes: Option<ProbeSender>,
    monitor: Option<NetlinkMonitorGuard>,
    reload: Option<ReloadGuard>,
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        self.forwarding.stop();
    }
}

/// The threads that follow the host's policy. Dropping it ends them.
struct PolicyThreads {
    _monitor: PolicyMonitorGuard,
    log: LogSender,
}

/// The routing table that the replicas of a stage share. Clone it for each.
///
/// By default it follows the kernel for the ports that are devices: its routes, its nftables rules
/// and its policy rules. `docs/host-policy.md` says what becomes of the rest of the host's policy.
#[derive(Clone)]
#[must_use]
pub struct Routing {
    file: Option<PathBuf>,
    beacon: Option<String>,
    ignored_protocol: Option<u8>,
    ignores_policy: bool,
    pub(crate) offloader: Offloader,
    role: Role,
    uses_host_addresses: bool,
    /// The addresses that a NAT translates to, if they are not the host's.
    nat_addresses: Vec<IpAddr>,
    /// The ports that [`between`](Self::between) has named.
    ports: Vec<PortSpec>,
    forwarding: Arc<ForwardingState>,
    /// Where the control threads run: the CPUs of the thread that made this. They would otherwise
    /// inherit a slice's CPU, and a reload would compete with its packets.
    cpus: Option<CpuSet>,
    /// The same for all replicas, so that they choose the same next hop for a flow.
    hasher: hashbrown::DefaultHashBuilder,
    control: Arc<OnceLock<Result<ControlPlane>>>,
    policy_threads: Arc<OnceLock<Result<Option<PolicyThreads>>>>,
    policy: Table<HostPolicy>,
    counters: Counters,
}

impl Default for Routing {
    fn default() -> Self {
        Routing {
            file: None,
            beacon: None,
            ignored_protocol: None,
            ignores_policy: false,
            offloader: Offloader::new(OffloadMode::Auto),
            role: Role::Router,
            uses_host_addresses: false,
            nat_addresses: Vec::new(),
            ports: Vec::new(),
            forwarding: Arc::new(ForwardingState::new()),
            cpus: CpuSet::allowed().ok(),
            hasher: Default::default(),
            control: Arc::default(),
            policy_threads: Arc::default(),
            policy: Table::new(HostPolicy::default()),
            counters: Counters::default(),
        }
    }
}

impl Routing {
    /// The kernel's routes, and no others.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads the keys `routes`, `beacon` and `ignore_host_policy` of a graph's section.
    pub fn read(settings: &mut netslice::graph::Settings) -> Result<Self> {
        Ok(settings.parse::<RoutingSettings>()?.routing())
    }

    /// A table that the program has filled. The kernel's routes are not followed.
    pub fn with_routes(routes: Routes) -> Self {
        let routing = Self::new();
        let control = routing.control_plane(routes).and_then(|control| {
            routing.forwarding.start(None, false)?;
            Ok(control)
        });
        Routing { control: Arc::new(control.into()), ..routing }
    }

    /// Forwards whatever the host's firewalls, policy rules, IPsec policies and VRFs say.
    pub fn ignore_host_policy(self, ignores_policy: bool) -> Self {
        Routing { ignores_policy, ..self }
    }

    /// Says where a [`Router`](crate::router::Router) or a NAT gives its flows to the kernel.
    pub fn offload(self, mode: OffloadMode) -> Self {
        Routing { offloader: Offloader::new(mode), ..self }
    }

    /// Makes a table [with routes of its own](Self::with_routes) obey `ruleset`, in which the interfaces'
    /// names are those of devices. It tracks up to `connections`.
    #[doc(hidden)]
    pub fn obey(&self, ruleset: &Ruleset, connections: usize) -> Result<()> {
        let port = |interface: &Interface| Port {
            name: interface.name.clone(),
            device: None,
            can_hand_back: false,
        };
        let ports: Vec<_> =
            self.update(|routes| Ok(routes.interfaces().iter().map(port).collect()))?;
        let devices = list_devices(&ports, self.role, &[]);
        let firewall = Compiler::new(self.counters.clone()).compile(ruleset, &[], &devices.infos);
        let tracker = Some(Arc::new(Tracker::new(connections)?));
        let policy = HostPolicy { firewall, devices, tracker, ..HostPolicy::default() };
        self.forwarding.change_policy(|| self.policy.publish(policy));
        Ok(())
    }

    /// Says what the stage does, if that is more or less than a router does.
    pub(crate) fn in_role(self, role: Role) -> Self {
        Routing { role, ..self }
    }

    /// Names a NAT's own addresses, so that the IPsec policies for them count.
    pub(crate) fn translating_to(self, nat_addresses: Vec<IpAddr>) -> Self {
        Routing { nat_addresses, ..self }
    }

    /// Says that forwarded traffic leaves with one of the host's addresses as its source, so that
    /// the rules for that address count too.
    pub fn using_host_addresses(self) -> Self {
        Routing { uses_host_addresses: true, ..self }
    }

    /// The intake of a router: untagged transit traffic, except while all of it is left to the kernel.
    pub fn intake(&self) -> Intake {
        let intake =
            Intake::transit().untagged().as_router().except_to(&self.forwarding.left_to_host);
        if self.ignores_policy { intake } else { intake.with_hand_back() }
    }

    /// Names the ports that traffic is forwarded between, for a stage that is not linked directly
    /// to all of them.
    pub fn between(self, ports: &[PortSpec]) -> Self {
        Routing { ports: ports.into(), ..self }
    }

    /// Fails if a start [between](Self::between) these ports would fail, because of the host's
    /// policy or a mistake in the route file.
    pub fn check(&self) -> Result<()> {
        let transit = self.transit()?;
        if !self.ignores_policy && !transit.devices.is_empty() {
            let read = || {
                Mirror::open()?.update()?;
                Ok(find_obstacle(&Policy::read_unmirrored()?, self.role, &transit))
            };
            read()
                .unwrap_or_else(|error: Error| Some(error.into()))
                .as_ref()
                .map_or(Ok(()), Obstacle::check)?;
        }
        if self.file.is_none() {
            return Ok(());
        }
        let interface = |port: &PortSpec| {
            let device = index_of(port)?;
            Ok(Interface { device, ..Interface::new(&port.to_string(), None, 0) })
        };
        self.load_file(self.ports.iter().map(interface).collect::<Result<_>>()?).map(drop)
    }

    /// Like [`check`](Self::check), for [`Stage::check`](netslice::Stage::check).
    pub fn check_outputs(&self, outputs: &[Option<&PortSpec>]) -> Result<()> {
        let port =
            |output: &Option<&PortSpec>| output.cloned().unwrap_or_else(|| PortSpec::null([]));
        self.clone().between(&outputs.iter().map(port).collect::<Vec<_>>()).check()
    }

    /// Adds the routes of this file, whose syntax is in `docs/router.md`. Where signals are
    /// [caught](netslice::cli::catch_signals), SIGHUP reads it again.
    pub fn file(self, file: Option<PathBuf>) -> Self {
        Routing { file, ..self }
    }

    /// Creates a device of this name once the table is complete, and keeps it for as long as
    /// traffic is forwarded.
    pub fn beacon(self, beacon: Option<String>) -> Self {
        Routing { beacon, ..self }
    }

    /// Leaves out the kernel's routes that have this [protocol](netslice::kernel::Route::protocol).
    pub fn without(self, protocol: u8) -> Self {
        Routing { ignored_protocol: Some(protocol), ..self }
    }

    /// Changes the table of a stage that has started. Call it from a thread that may wait.
    pub fn update<T>(&self, edit: impl FnOnce(&mut Routes) -> Result<T>) -> Result<T> {
        match self.control.get() {
            Some(Ok(control)) => control.routes.change(edit),
            Some(Err(error)) => Err(error.clone()),
            None => Err(Error::new("the router", "it has not started")),
        }
    }

    pub(super) fn ecmp_hasher(&self) -> hashbrown::DefaultHashBuilder {
        self.hasher.clone()
    }

    /// Each replica calls this. The first call loads the table, for the ports of `cx`.
    pub(super) fn attach(&self, cx: &Context) -> Result<&ControlPlane> {
        // The policy comes first, so that a refusal need not wait for a large table.
        self.policy_threads
            .get_or_init(|| self.follow_policy(cx))
            .as_ref()
            .map_err(Error::clone)?;
        let control = self.control.get_or_init(|| self.start(cx)).as_ref().map_err(Error::clone)?;
        if let Some(flows) = cx.offloaded_flows()
            && self.forwarding.offloaded.set(flows.clone()).is_ok()
        {
            control.routes.change(|routes| {
                routes.offloaded = Some(flows.clone());
                Ok(())
            })?;
        }
        Ok(control)
    }

    /// A replica's part in the host's policy. Call it after [`attach`](Self::attach).
    pub(super) fn enforcer(&self, cx: &Context) -> Enforcer {
        let threads = self.policy_threads.get().and_then(|threads| threads.as_ref().ok()?.as_ref());
        let log = threads.map(|threads| threads.log.clone());
        let hands_back = (0..cx.outputs()).any(|output| cx.can_hand_back(output));
        let conntrack = if hands_back { Conntrack::open().ok() } else { None };
        Enforcer::new(self.role, self.policy.reader(), self.counters.for_replica(), log, conntrack)
    }

    /// Commits `routes`, and wraps them in a control plane that has no threads yet.
    fn control_plane(&self, routes: Routes) -> Result<ControlPlane> {
        let forwarding = Arc::clone(&self.forwarding);
        let fib = routes.fib();
        let routes = Arc::new(SharedRoutes::new(routes));
        routes.change(|_| Ok(()))?;
        Ok(ControlPlane { routes, forwarding, fib, probes: None, monitor: None, reload: None })
    }

    fn start(&self, cx: &Context) -> Result<ControlPlane> {
        // SIGHUP is claimed before the table is loaded, so that an early one does not end the run.
        let (requests, reloads) = mpsc::sync_channel(1);
        let reload = self.file.is_some().then(|| on_reload(move || _ = requests.try_send(())));
        let interface = |output| match cx.port(output) {
            Some(port) => Interface {
                device: port.device,
                ..Interface::new(&port.port, port.mac, cx.mtu(output))
            },
            None => Interface::new(&output.to_string(), None, cx.mtu(output)),
        };
        let (routes, monitor) = self.load_file((0..cx.outputs()).map(interface).collect())?;
        let has_devices = monitor.is_some();
        let mut control = self.control_plane(routes)?;
        control.reload = reload;
        if let Some((monitor, guard)) = monitor {
            control.monitor = Some(guard);
            control.probes = Some(self.follow_kernel(&control.routes, monitor)?);
        }
        if let Some(path) = self.file.clone() {
            let routes = Arc::clone(&control.routes);
            self.spawn("route file", move || {
                for () in reloads {
                    routes.reload_file(&path, has_devices);
                }
            })?;
        }
        self.forwarding.start(self.beacon.as_deref(), self.role == Role::Router)?;
        Ok(control)
    }

    /// A table with the ports' addresses and the file's routes, and a netlink monitor if a port is
    /// a device.
    fn load_file(
        &self,
        interfaces: Vec<Interface>,
    ) -> Result<(Routes, Option<(NetlinkMonitor, NetlinkMonitorGuard)>)> {
        let has_devices = interfaces.iter().any(|interface| interface.device.is_some());
        let mut routes = Routes::new(interfaces)?;
        routes.ignored_protocol = self.ignored_protocol;
        routes.obeys_policy = !self.ignores_policy;
        let mut monitor = has_devices.then(NetlinkMonitor::open).transpose()?;
        if let Some((monitor, _)) = &mut monitor {
            if routes.obeys_policy && self.role.routes_like_the_kernel() {
                monitor.follow_all_tables();
            }
            routes.apply_devices(&monitor.devices()?);
        }
        if let Some(path) = &self.file {
            routes.load(&path.display().to_string(), &read_route_file(path)?)?;
        }
        Ok((routes, monitor))
    }

    /// Describes the traffic between the named ports, for checking it against the host's policy.
    fn transit(&self) -> Result<Transit> {
        let mut transit = Transit::default();
        transit.uses_host_addresses = self.uses_host_addresses;
        for port in &self.ports {
            match index_of(port)? {
                Some(device) => transit.devices.push(device),
                None => transit.has_other_ports = true,
            }
        }
        Ok(transit)
    }

    /// Compiles the host's policy and starts the threads that follow it, or refuses to start.
    fn follow_policy(&self, cx: &Context) -> Result<Option<PolicyThreads>> {
        let mut transit = self.transit()?;
        let mut ports = Vec::new();
        for output in 0..cx.outputs() {
            let info = cx.port(output);
            let named = self.ports.get(output).map(index_of).transpose()?.flatten();
            ports.push(Port {
                name: info.map_or(output.to_string(), |info| info.port.clone()),
                device: info.and_then(|info| info.device).or(named),
                can_hand_back: cx.can_hand_back(output),
            });
            match cx.port(output).and_then(|port| port.device) {
                Some(device) => transit.devices.push(device),
                None => transit.has_other_ports |= self.ports.is_empty(),
            }
            if let Some(port) = cx.port(output)
                && let Some(device) = port.device
                && !port.exclusive
            {
                transit.seen_by_host.push(device);
            }
        }
        // Filtering is all that a firewall is for, so it needs no device to read the rules.
        let is_live =
            |output| cx.port(output).is_some_and(|port| port.backend != Backend::Simulated);
        let is_firewall = self.role == Role::Wire && (0..cx.outputs()).any(is_live);
        if self.ignores_policy || (transit.devices.is_empty() && !is_firewall) {
            return Ok(None);
        }
        self.forwarding.connections.set_clock(cx.now());
        let open = || {
            let (monitor, guard) = PolicyMonitor::open()?;
            let mut compiler = Compiler::new(self.counters.clone());
            if let Role::Nat { outside } = self.role {
                compiler.masquerades_on = cx.port(outside).and_then(|port| port.device);
            }
            let forwarding = Arc::clone(&self.forwarding);
            let follower = Follower::new(
                self.role,
                transit,
                ports,
                compiler,
                self.policy.clone(),
                forwarding,
            )?;
            Ok((follower, monitor, guard))
        };
        let (mut follower, monitor, guard) =
            open().map_err(|error: Error| Obstacle::from(error).refusal())?;
        follower.nat_addresses.clone_from(&self.nat_addresses);
        follower.update(true);
        self.forwarding.obstacle().as_ref().map_or(Ok(()), Obstacle::check)?;

        self.spawn("host policy", move || follower.run(monitor))?;
        self.spawn("connections", self.forwarding.connections_thread())?;
        let (log, records) = mpsc::sync_channel(MAX_LOG_LINES);
        self.spawn("firewall log", move || {
            records.iter().for_each(|record| log::info!("{record}"))
        })?;
        Ok(Some(PolicyThreads { _monitor: guard, log }))
    }

    /// Loads the kernel's table, and starts the threads that follow it and that probe neighbours.
    fn follow_kernel(
        &self,
        shared: &Arc<SharedRoutes>,
        mut monitor: NetlinkMonitor,
    ) -> Result<ProbeSender> {
        let devices = shared.change(|routes| dump_kernel(routes, &mut monitor))?;
        let table = Arc::clone(shared);
        self.spawn("routes", move || table.follow_kernel(monitor, devices))?;

        let mut prober = Prober::open()?;
        let (probes, requests) = mpsc::sync_channel(MAX_PROBES);
        let table = Arc::clone(shared);
        self.spawn("neighbours", move || {
            for (device, address) in requests {
                if let Err(error) = prober.probe(device, address) {
                    table.report().last_error = Some(error);
                }
            }
        })?;
        Ok(probes)
    }

    fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let cpus = self.cpus.clone();
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
            let _ = cpus.as_ref().map(CpuSet::pin);
            work();
        });
        thread.map(drop).map_err(|error| Error::io("the router", "start a thread", &error))
    }
}

/// The ifindex of a port's device, if it has one.
fn index_of(port: &PortSpec) -> Result<Option<u32>> {
    port.device().map(|name| Editor::open(0)?.device(name)).transpose()
}
