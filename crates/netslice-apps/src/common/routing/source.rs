//! Where a router's table comes from: a file, the kernel, or the program itself.
//!
//! This is the control side, and the only part of an appliance that does I/O. It runs once before
//! the first frame, and from then on in threads of its own.

use super::follow::{Shared, read_kernel};
use super::gate::{Gate, objection, refusal};
use super::routes::{Fib, Routes};
use super::target::Interface;
use netslice::cli::{ReloadGuard, on_reload};
use netslice::kernel::policy::{PolicyMonitor, PolicyMonitorGuard, Transit};
use netslice::kernel::{Editor, Mirror, MirrorGuard, Prober};
use netslice::port::Intake;
use netslice::slice::CpuSet;
use netslice::{Context, Error, PortSpec, Result};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, OnceLock};

/// Requests to find a neighbour that may wait for the kernel.
const PROBES: usize = 1024;

/// The table of a stage that has started. Dropping it ends the control threads.
pub(super) struct Started {
    pub shared: Arc<Shared>,
    pub gate: Arc<Gate>,
    /// For new replicas, which must not wait for a reload.
    pub fib: Fib,
    pub probes: Probes,
    mirror: Option<MirrorGuard>,
    reload: Option<ReloadGuard>,
}

impl Drop for Started {
    fn drop(&mut self) {
        self.gate.stop();
    }
}

pub(super) type Probes = Option<SyncSender<(u32, IpAddr)>>;

/// The routing table that the replicas of a stage share. Clone it for each.
///
/// By default it follows the kernel for the ports that are devices. It refuses to start, and later
/// stops forwarding, while some of the [host's policy](netslice::kernel::policy) could apply.
#[derive(Clone)]
#[must_use]
pub struct Routing {
    file: Option<PathBuf>,
    beacon: Option<String>,
    ignored: Option<u8>,
    ignores_policy: bool,
    uses_host_addresses: bool,
    ports: Vec<PortSpec>,
    gate: Arc<Gate>,
    /// Those of the thread that made it, since a slice's are no place for reloads.
    cpus: Option<CpuSet>,
    /// The same for all replicas, so that they choose the same way for a flow.
    hasher: hashbrown::DefaultHashBuilder,
    started: Arc<OnceLock<Result<Started>>>,
    policy: Arc<OnceLock<Result<Option<PolicyMonitorGuard>>>>,
}

impl Default for Routing {
    fn default() -> Self {
        Routing {
            file: None,
            beacon: None,
            ignored: None,
            ignores_policy: false,
            uses_host_addresses: false,
            ports: Vec::new(),
            gate: Arc::new(Gate::new()),
            cpus: CpuSet::allowed().ok(),
            hasher: Default::default(),
            started: Arc::default(),
            policy: Arc::default(),
        }
    }
}

impl Routing {
    /// The kernel's routes, and no others.
    pub fn new() -> Self {
        Self::default()
    }

    /// By the settings `routes`, `beacon` and `ignore_host_policy` in a graph's file.
    pub fn read(settings: &mut netslice::graph::Settings) -> Result<Self> {
        let routing = Self::new().file(settings.path("routes")?).beacon(settings.get("beacon")?);
        Ok(routing.ignore_host_policy(settings.get("ignore_host_policy")?.unwrap_or(false)))
    }

    /// A table that the program has filled. The kernel's routes are not followed.
    pub fn with_routes(routes: Routes) -> Self {
        let routing = Self::new();
        let started = routing.share(routes).and_then(|it| routing.gate.start(None).map(|()| it));
        Routing { started: Arc::new(started.into()), ..routing }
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

    /// Transit traffic for a router. It stays with the host while the host's policy could apply.
    pub fn intake(&self) -> Intake {
        Intake::transit().as_router().except_to(&self.gate.left_to_host)
    }

    /// Says that traffic goes between these ports, for a stage that may not see them all behind its
    /// outputs.
    pub fn between(self, ports: &[PortSpec]) -> Self {
        Routing { ports: ports.into(), ..self }
    }

    /// Refuses what a start [between](Self::between) its ports would: the host's policy, or a
    /// mistake in the file.
    pub fn check(&self) -> Result<()> {
        let transit = self.transit()?;
        if !self.ignores_policy
            && !transit.devices.is_empty()
            && let Some(objection) = objection(&transit)
        {
            return Err(refusal(&objection));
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

    /// Also the routes of this file, if there is one. `docs/router.md` has its form. Where signals are
    /// [caught](netslice::cli::catch_signals), SIGHUP reads it again.
    pub fn file(self, file: Option<PathBuf>) -> Self {
        Routing { file, ..self }
    }

    /// Creates a device of this name, if there is one, once the table is complete and for as long as
    /// traffic is forwarded. See [`Beacon`](netslice::kernel::Beacon).
    pub fn beacon(self, beacon: Option<String>) -> Self {
        Routing { beacon, ..self }
    }

    /// Leaves out the kernel's routes that have this [protocol](netslice::kernel::Route::protocol).
    pub fn without(self, protocol: u8) -> Self {
        Routing { ignored: Some(protocol), ..self }
    }

    /// Changes the table of a stage that has started. Call it from a thread that may wait.
    pub fn update<T>(&self, edit: impl FnOnce(&mut Routes) -> Result<T>) -> Result<T> {
        let started =
            self.started.get().ok_or_else(|| Error::new("the router", "it has not started"))?;
        started.as_ref().map_err(Error::clone)?.shared.change(edit)
    }

    pub(super) fn hasher(&self) -> hashbrown::DefaultHashBuilder {
        self.hasher.clone()
    }

    /// The first call loads the table, for the ports of `cx`.
    pub(super) fn attach(&self, cx: &Context) -> Result<&Started> {
        // First, so that a refusal need not wait for a large table.
        self.policy.get_or_init(|| self.follow_policy(cx)).as_ref().map_err(Error::clone)?;
        self.started.get_or_init(|| self.start(cx)).as_ref().map_err(Error::clone)
    }

    fn share(&self, routes: Routes) -> Result<Started> {
        let gate = Arc::clone(&self.gate);
        let fib = routes.fib();
        let shared =
            Arc::new(Shared::new(routes, (!self.ignores_policy).then(|| Arc::clone(&gate))));
        shared.change(|_| Ok(()))?;
        Ok(Started { shared, gate, fib, probes: None, mirror: None, reload: None })
    }

    fn start(&self, cx: &Context) -> Result<Started> {
        // Before the table is loaded, so that an early SIGHUP is not taken for SIGTERM.
        let (requests, reloads) = mpsc::sync_channel(1);
        let reload = self.file.is_some().then(|| on_reload(move || _ = requests.try_send(())));
        let interface = |output| match cx.port(output) {
            Some(port) => Interface {
                device: port.device,
                ..Interface::new(&port.port, port.mac, cx.mtu(output))
            },
            None => Interface::new(&output.to_string(), None, cx.mtu(output)),
        };
        let (routes, mirror) = self.load_file((0..cx.outputs()).map(interface).collect())?;
        let has_devices = mirror.is_some();
        let (mirror, guard) = mirror.unzip();
        let mut started = self.share(routes)?;
        started.reload = reload;
        started.mirror = guard;
        if let Some(mirror) = mirror {
            started.probes = Some(self.follow_kernel(&started.shared, mirror)?);
        }
        if let Some(path) = self.file.clone() {
            let shared = Arc::clone(&started.shared);
            self.spawn("route file", move || {
                reloads.iter().for_each(|()| shared.read_file_again(&path, has_devices));
            })?;
        }
        self.gate.start(self.beacon.as_deref())?;
        Ok(started)
    }

    /// A table with the ports' addresses and the file's routes. There is a mirror if a port is a device.
    fn load_file(
        &self,
        interfaces: Vec<Interface>,
    ) -> Result<(Routes, Option<(Mirror, MirrorGuard)>)> {
        let has_devices = interfaces.iter().any(|one| one.device.is_some());
        let mut routes = Routes::new(interfaces)?;
        routes.ignored = self.ignored;
        let mut mirror = has_devices.then(Mirror::open).transpose()?;
        if let Some((mirror, _)) = &mut mirror {
            routes.follow_devices(&mirror.devices()?);
        }
        if let Some(path) = &self.file {
            let file = std::fs::File::open(path)
                .map_err(|error| Error::io(path.display(), "open it", &error))?;
            routes.load(&path.display().to_string(), std::io::BufReader::new(file))?;
        }
        Ok((routes, mirror))
    }

    /// The traffic between the ports that were named.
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

    fn follow_policy(&self, cx: &Context) -> Result<Option<PolicyMonitorGuard>> {
        let mut transit = self.transit()?;
        for output in 0..cx.outputs() {
            match cx.port(output).and_then(|port| port.device) {
                Some(device) => transit.devices.push(device),
                None => transit.has_other_ports |= self.ports.is_empty(),
            }
            let shared = cx.port(output).filter(|port| !port.exclusive);
            transit.seen_by_host.extend(shared.and_then(|port| port.device));
        }
        if self.ignores_policy || transit.devices.is_empty() {
            return Ok(None);
        }
        let (mut monitor, guard) =
            PolicyMonitor::open().map_err(|error| refusal(&error.to_string()))?;
        if let Some(objection) = objection(&transit) {
            return Err(refusal(&objection));
        }
        let gate = Arc::clone(&self.gate);
        self.spawn("host policy", move || {
            while monitor.wait() {
                gate.set_policy(objection(&transit));
            }
        })?;
        Ok(Some(guard))
    }

    /// Returns where to ask for neighbours.
    fn follow_kernel(
        &self,
        shared: &Arc<Shared>,
        mut mirror: Mirror,
    ) -> Result<SyncSender<(u32, IpAddr)>> {
        let devices = shared.change(|routes| read_kernel(routes, &mut mirror))?;
        let table = Arc::clone(shared);
        self.spawn("routes", move || table.follow_kernel(mirror, devices))?;

        let mut prober = Prober::open()?;
        let (probes, requests) = mpsc::sync_channel(PROBES);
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

/// The index of a port's device, if it has one.
fn index_of(port: &PortSpec) -> Result<Option<u32>> {
    port.device().map(|name| Editor::open(0)?.device(name)).transpose()
}
