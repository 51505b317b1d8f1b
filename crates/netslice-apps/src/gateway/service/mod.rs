//! All of the gateway's I/O, as a graph's [`Service`].
//!
//! | Module | Does |
//! |---|---|
//! | `driver` | Runs the control plane on a thread, and reloads the site file |
//! | `resolver` | Finds the outer addresses of each tunnel |
//! | `readdress` | Moves tunnels to the WAN's new address |
//! | `state_file` | Stores the sequence numbers of manually keyed SAs |
//! | `host` | Installs the routes and firewall rules that keep traffic from bypassing the tunnels |
//! | `split_tcp` | Runs the TCP proxy in a network namespace |

mod driver;
mod host;
mod readdress;
mod resolver;
mod split_tcp;
mod state_file;

pub use host::{Removed, take_down};

use super::settings::Site;
use super::{Accelerate, Control, Gateway, Protect, Report, Selectors, Split};
use crate::common::routing::{Role, Routing};
use crate::common::services::{require_stages, stage_of};
use driver::Driver;
use host::ClearTextFilter;
use netslice::graph::{Registry, Service};
use netslice::slice::CpuSet;
use netslice::{Error, Graph, Options, PortSpec, Result};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use split_tcp::Stack;
use state_file::StateFile;
use std::path::PathBuf;
use std::thread::JoinHandle;

/// Adds the service type `gateway` and its stage types: `selectors`, `split`, `accelerate` and
/// `esp`.
pub fn register(registry: Registry) -> Registry {
    let gateway = ("gateway", |site: &SiteService| site.gateway.clone());
    let registry = stage_of(registry, gateway, "selectors", Selectors::new);
    let registry = stage_of(registry, gateway, "split", Split::new);
    let registry = stage_of(registry, gateway, "accelerate", Accelerate::new);
    let registry = stage_of(registry, gateway, "esp", Protect::new);
    registry.service("gateway", |settings| {
        let routing = Routing::read(settings)?;
        let path = match settings.path("site")? {
            Some(path) => path,
            // This fails, with the usual message for a missing key.
            None => settings.require("site")?,
        };
        SiteService::open(path, routing)
    })
}

/// The gateway of one site file: the state that its stages share, and its control plane.
pub struct SiteService {
    /// The site file as the user named it, which a reload reads again.
    path: PathBuf,
    site: Site,
    /// The WAN's port, as the graph opens it.
    wan: PortSpec,
    /// The TAP by which the host itself uses the tunnels, if the LAN is a device.
    host_port: Option<PortSpec>,
    gateway: Gateway,
    routing: Routing,
    stack: Option<Stack>,
    filter: ClearTextFilter,
    /// The control plane, until the driver takes it at the start.
    control: Option<Control>,
    driver: Option<Driver>,
    report: Report,
}

impl SiteService {
    /// Reads the site file at `path`. It also turns off the process's core dumps, which would hold
    /// the keys.
    pub fn open(path: PathBuf, routing: Routing) -> Result<Self> {
        set_dumpable_behavior(DumpableBehavior::NotDumpable)
            .map_err(|error| Error::io("the gateway", "forbid core files", &error.into()))?;
        let mut site = Site::load(&path)?;
        site.choose_ports()?;
        let wan = site.wan_port()?;
        let mut routing =
            routing.without(host::ROUTE_PROTOCOL).in_role(Role::Tunnel { wan: super::WAN });
        routing = routing.between(&[site.lan.clone(), wan.clone()]);
        // The kernel itself applies the host's policy to what a socket sends and receives.
        if !site.uses_socket {
            routing = routing.using_host_addresses();
        }
        if site.lan.device().is_none() {
            // The host has already applied its policy to what it routes into a TAP.
            routing = routing.ignore_host_policy(true);
        }
        let (mut gateway, control) = Gateway::new(site.listen_port, &routing);
        let stack = Stack::for_site(&site)?;
        let filter = ClearTextFilter::default();
        gateway.clear_text_claims = filter.claims();
        gateway.stack_port = stack.as_ref().map(Stack::port).transpose()?;
        Ok(SiteService {
            path,
            wan,
            host_port: site.host_port()?,
            site,
            gateway,
            routing,
            stack,
            filter,
            control: Some(control),
            driver: None,
            report: Report::default(),
        })
    }

    /// How many tunnels the file had when it was opened.
    pub fn tunnel_count(&self) -> usize {
        self.site.tunnels.len()
    }

    /// The state of each tunnel at the end of the run. It is empty until then.
    pub fn report(&self) -> &Report {
        &self.report
    }

    fn needs_accelerate(&self) -> bool {
        self.site.tunnels.iter().any(|settings| settings.tunnel.features.accelerates())
    }

    /// The graph of `netslice gateway`: the stages that the tunnels need, in a chain between the
    /// site's two ports.
    pub fn into_graph(self) -> Graph {
        let accelerates = self.needs_accelerate();
        self.gateway.set_optional_stages(accelerates);

        let gateway = self.gateway.clone();
        let mut graph = Graph::new()
            .port("lan", self.site.lan.clone())
            .port("wan", self.wan.clone())
            .stage("selectors", move |_| Selectors::new(&gateway));
        let mut chain = String::from("lan <-> selectors");
        if let Some(port) = self.host_port.clone() {
            graph = graph.link("lan <-> selectors.0");
            graph = graph.port("host", port).link("selectors.2 <-> host");
            chain = "selectors.1".into();
        }
        if let Some(port) = self.gateway.stack_port.clone() {
            let gateway = self.gateway.clone();
            graph = graph.port("stack", port).stage("split", move |_| Split::new(&gateway));
            graph = graph.link(&format!("{chain} <-> split.0")).link("split.2 <-> stack");
            chain = "split.1".into();
        }
        if accelerates {
            let gateway = self.gateway.clone();
            graph = graph.stage("accelerate", move |_| Accelerate::new(&gateway));
            chain += " <-> accelerate";
        }
        let gateway = self.gateway.clone();
        graph
            .stage("esp", move |_| Protect::new(&gateway))
            .link(&format!("{chain} <-> esp <-> wan"))
            .service("gateway", self)
    }
}

impl Service for SiteService {
    fn configures_host(&self) -> bool {
        true
    }

    fn complete(&mut self, stages: &[String]) -> Result<Vec<(String, PortSpec)>> {
        let mut needed = vec!["selectors", "esp"];
        let mut ports =
            vec![("lan".into(), self.site.lan.clone()), ("wan".into(), self.wan.clone())];
        if self.needs_accelerate() {
            needed.push("accelerate");
        }
        if let Some(stack) = &self.stack {
            needed.push("split");
            ports.push(("stack".into(), stack.port()?));
        }
        require_stages(self.path.display(), &needed, stages)?;
        self.gateway.set_optional_stages(stages.iter().any(|kind| kind == "accelerate"));
        Ok(ports)
    }

    fn implied_port(&self) -> Option<(&'static str, usize, PortSpec)> {
        Some(("selectors", Selectors::HOST, self.host_port.clone()?))
    }

    /// Users also check a file before a reload, so memory and locks that this site's own running
    /// gateway holds are no reason to refuse.
    fn check(&mut self, _: &Options) -> Result<()> {
        self.site.check_privileges()?;
        for detour in self.site.check_host(&self.filter)? {
            log::warn!("{detour}");
        }
        self.routing.check()?;
        let may_be_running = self.site.may_be_running();
        if may_be_running {
            self.site.check_total_memory()?;
        } else {
            self.site.check_memory(None)?;
        }
        for path in self.site.tunnels.iter().filter_map(|settings| settings.state_file.as_deref()) {
            StateFile::check(&StateFile::resolve(path)?, may_be_running)?;
        }
        Ok(())
    }

    fn start(&mut self, options: &Options) -> Result<()> {
        if let Some(control) = self.control.take() {
            let cpus = options.cpus.clone().map_or_else(CpuSet::allowed, Ok)?;
            self.driver = Some(Driver::start(self, control, cpus)?);
        }
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        if let Some(driver) = self.driver.take() {
            self.report = driver.stop()?;
        }
        Ok(())
    }
}

/// Starts one of the service's threads.
fn spawn<T: Send + 'static>(
    name: &str,
    run: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(run);
    thread.map_err(|error| Error::io("the gateway", "start a thread", &error))
}

fn crc32(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}

/// The CRC-32 of `bytes`, as eight hexadecimal digits.
fn crc32_hex(bytes: &[u8]) -> String {
    format!("{:08x}", crc32(bytes))
}
