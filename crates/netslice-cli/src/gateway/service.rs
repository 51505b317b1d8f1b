//! A site as a graph's service: what its stages share, and the control side that runs beside them.

use super::config::Site;
use super::driver::Driver;
use super::host::Guards;
use super::numbers::StateFile;
use super::split::Stack;
use super::{Report, host};
use netslice::graph::{Registry, Service};
use netslice::{Error, Graph, Options, PortSpec, Result};
use netslice_apps::gateway::{Accelerate, Control, Gateway, Protect, Selectors, Split};
use netslice_apps::router::Routing;
use netslice_apps::services::{require_stages, stage_of};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use std::path::PathBuf;

pub struct SiteService {
    path: PathBuf,
    site: Site,
    gateway: Gateway,
    routing: Routing,
    stack: Option<Stack>,
    guards: Guards,
    /// Until the driver has it.
    control: Option<Control>,
    driver: Option<Driver>,
    pub report: Report,
}

pub fn register(registry: Registry) -> Registry {
    let gateway = ("gateway", |site: &SiteService| site.gateway.clone());
    let registry = stage_of(registry, gateway, "selectors", Selectors::new);
    let registry = stage_of(registry, gateway, "split", Split::new);
    let registry = stage_of(registry, gateway, "accelerate", Accelerate::new);
    stage_of(registry, gateway, "esp", Protect::new).service("gateway", |keys| {
        let routing = Routing::read(keys)?;
        let path = keys.path("site")?.map_or_else(|| keys.require("site"), Ok)?;
        SiteService::open(path, routing)
    })
}

impl SiteService {
    pub fn open(path: PathBuf, routing: Routing) -> Result<Self> {
        // A core file would hold the keys.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)
            .map_err(|error| Error::io("the gateway", "forbid core files", &error.into()))?;
        let site = Site::load(&path)?;
        let ports = [site.lan.clone(), site.wan.clone()];
        let mut routing = routing.without(host::PROTOCOL).between(&ports).using_host_addresses();
        if site.lan.device().is_none() {
            // The host has routed what comes through a TAP, by its own policy.
            routing = routing.ignore_host_policy(true);
        }
        let (gateway, control) = Gateway::new(site.port, &routing);
        let stack = Stack::for_site(&site)?;
        let guards = Guards::default();
        let gateway = gateway
            .guarding(guards.claims())
            .splitting(stack.as_ref().map(Stack::port).transpose()?);
        let control = Some(control);
        let report = Report::default();
        Ok(SiteService {
            path,
            site,
            gateway,
            routing,
            stack,
            guards,
            control,
            driver: None,
            report,
        })
    }

    pub fn tunnel_count(&self) -> usize {
        self.site.links.len()
    }

    /// The usual chain.
    pub fn into_graph(self) -> Graph {
        let Site { lan, wan, .. } = self.site.clone();
        self.gateway.graph(lan, wan, &self.site.tunnels()).service("gateway", self)
    }
}

impl Service for SiteService {
    fn complete(&mut self, stages: &[String]) -> Result<Vec<(String, PortSpec)>> {
        let accelerates = self.site.links.iter().any(|link| link.tunnel.features.accelerates());
        let mut needed = vec!["selectors", "esp"];
        needed.extend(accelerates.then_some("accelerate"));
        needed.extend(self.stack.as_ref().map(|_| "split"));
        require_stages(self.path.display(), &needed, stages)?;
        self.gateway.fix_stages(stages.iter().any(|kind| kind == "accelerate"));
        let mut ports =
            vec![("lan".into(), self.site.lan.clone()), ("wan".into(), self.site.wan.clone())];
        ports.extend(
            self.stack.as_ref().map(Stack::port).transpose()?.map(|port| ("stack".into(), port)),
        );
        Ok(ports)
    }

    /// It also runs before a reload, so what the site's own gateway holds is no reason to refuse.
    fn check(&mut self, _: &Options) -> Result<()> {
        self.site.check_privileges()?;
        for detour in self.site.check_host(&self.guards)? {
            log::warn!("{detour}");
        }
        self.routing.check()?;
        let may_be_running = self.site.may_be_running();
        if may_be_running {
            self.site.check_total_memory()?
        } else {
            self.site.check_memory(None)?
        }
        for path in self.site.links.iter().filter_map(|link| link.state_file.as_deref()) {
            StateFile::check(&StateFile::resolve(path)?, may_be_running)?;
        }
        Ok(())
    }

    fn start(&mut self, _: &Options) -> Result<()> {
        let Some(control) = self.control.take() else { return Ok(()) };
        let parts = (&self.gateway, self.guards.clone(), self.stack.clone());
        self.driver = Some(Driver::start(self.path.clone(), self.site.clone(), parts, control)?);
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        self.driver
            .take()
            .map_or(Ok(()), |driver| driver.stop().map(|all| self.report.tunnels = all))
    }
}
