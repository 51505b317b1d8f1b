//! The control side of a router, which does all of its I/O.
//!
//! It loads the table once before the first frame, from the kernel, a route file or the program.
//! From then on threads of its own keep the table up to date and watch the host's policy.

mod policy;
mod sync;

pub use policy::ForwardingState;
pub use sync::SharedRoutes;

use super::{Fib, Interface, Routes, RoutingSettings};
use netslice::cli::{ReloadGuard, on_reload};
use netslice::kernel::policy::{PolicyMonitor, PolicyMonitorGuard, Transit};
use netslice::kernel::{Editor, NetlinkMonitor, NetlinkMonitorGuard, Prober};
use netslice::port::Intake;
use netslice::slice::CpuSet;
use netslice::{Context, Error, PortSpec, Result};
use policy::{find_conflict, refusal};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, OnceLock};
use sync::{dump_kernel, read_route_file};

/// How many requests to resolve a neighbour may wait for the kernel.
const MAX_PROBES: usize = 1024;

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

/// The routing table that the replicas of a stage share. Clone it for each.
///
/// By default it follows the kernel for the ports that are devices. It refuses to start, and later
/// stops forwarding, while some of the [host's policy](netslice::kernel::policy) could apply.
#[derive(Clone)]
#[must_use]
pub struct Routing {
    file: Option<PathBuf>,
    beacon: Option<String>,
    ignored_protocol: Option<u8>,
    ignores_policy: bool,
    uses_host_addresses: bool,
    /// The ports that [`between`](Self::between) has named.
    ports: Vec<PortSpec>,
    forwarding: Arc<ForwardingState>,
    /// Where the control threads run: the CPUs of the thread that made this. They would otherwise
    /// inherit a slice's CPU, and a reload would compete with its packets.
    cpus: Option<CpuSet>,
    /// The same for all replicas, so that they choose the same next hop for a flow.
    hasher: hashbrown::DefaultHashBuilder,
    control: Arc<OnceLock<Result<ControlPlane>>>,
    policy: Arc<OnceLock<Result<Option<PolicyMonitorGuard>>>>,
}

impl Default for Routing {
    fn default() -> Self {
        Routing {
            file: None,
            beacon: None,
            ignored_protocol: None,
            ignores_policy: false,
            uses_host_addresses: false,
            ports: Vec::new(),
            forwarding: Arc::new(ForwardingState::new()),
            cpus: CpuSet::allowed().ok(),
            hasher: Default::default(),
            control: Arc::default(),
            policy: Arc::default(),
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
            routing.forwarding.start(None)?;
            Ok(control)
        });
        Routing { control: Arc::new(control.into()), ..routing }
    }

    /// Forwards whatever the host's firewalls, policy rules, IPsec policies and VRFs say.
    pub fn ignore_host_policy(self, ignores_policy: bool) -> Self {
        Routing { ignores_policy, ..self }
    }

    /// Says that forwarded traffic leaves with one of the host's addresses as its source, so that
    /// the rules for that address count too.
    pub fn using_host_addresses(self) -> Self {
        Routing { uses_host_addresses: true, ..self }
    }

    /// The intake of a router: untagged transit traffic, except while the host's policy could apply
    /// to it.
    pub fn intake(&self) -> Intake {
        Intake::transit().untagged().as_router().except_to(&self.forwarding.left_to_host)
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
        if !self.ignores_policy
            && !transit.devices.is_empty()
            && let Some(conflict) = find_conflict(&transit)
        {
            return Err(refusal(&conflict));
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
        self.policy.get_or_init(|| self.follow_policy(cx)).as_ref().map_err(Error::clone)?;
        self.control.get_or_init(|| self.start(cx)).as_ref().map_err(Error::clone)
    }

    /// Commits `routes`, and wraps them in a control plane that has no threads yet.
    fn control_plane(&self, routes: Routes) -> Result<ControlPlane> {
        let forwarding = Arc::clone(&self.forwarding);
        let fib = routes.fib();
        let enforced = (!self.ignores_policy).then(|| Arc::clone(&forwarding));
        let routes = Arc::new(SharedRoutes::new(routes, enforced));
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
        self.forwarding.start(self.beacon.as_deref())?;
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
        let mut monitor = has_devices.then(NetlinkMonitor::open).transpose()?;
        if let Some((monitor, _)) = &mut monitor {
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

    /// Refuses to start if the host's policy could apply, and otherwise starts a thread to watch it.
    fn follow_policy(&self, cx: &Context) -> Result<Option<PolicyMonitorGuard>> {
        let mut transit = self.transit()?;
        for output in 0..cx.outputs() {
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
        if self.ignores_policy || transit.devices.is_empty() {
            return Ok(None);
        }
        let (mut monitor, guard) =
            PolicyMonitor::open().map_err(|error| refusal(&error.to_string()))?;
        if let Some(conflict) = find_conflict(&transit) {
            return Err(refusal(&conflict));
        }
        let forwarding = Arc::clone(&self.forwarding);
        self.spawn("host policy", move || {
            while monitor.wait() {
                forwarding.set_policy(find_conflict(&transit));
            }
        })?;
        Ok(Some(guard))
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
