//! A site as a graph's service: what its stages share, and the control side that runs beside them.

use super::config::Site;
use super::driver::Driver;
use super::split::Stack;
use super::{Report, host};
use crate::run::{require_stages, stage_of};
use netslice::graph::{Registry, Service};
use netslice::{Error, Graph, Options, PortSpec, Result};
use netslice_apps::gateway::{Accelerate, Control, Gateway, Protect, Selectors, Split};
use netslice_apps::router::Routing;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use std::path::PathBuf;

pub struct SiteService {
    path: PathBuf,
    site: Site,
    gateway: Gateway,
    stack: Option<Stack>,
    quiet: bool,
    /// Until the driver has it.
    control: Option<Control>,
    driver: Option<Driver>,
    pub report: Report,
}

pub fn register(registry: Registry, quiet: bool) -> Registry {
    let gateway = ("gateway", |site: &SiteService| site.gateway.clone());
    let registry = stage_of(registry, gateway, "selectors", Selectors::new);
    let registry = stage_of(registry, gateway, "split", Split::new);
    let registry = stage_of(registry, gateway, "accelerate", Accelerate::new);
    stage_of(registry, gateway, "esp", Protect::new).service("gateway", move |keys| {
        let routing = Routing::read(keys)?.ignore_host_policy(true);
        let path = keys.path("site")?.map_or_else(|| keys.require("site"), Ok)?;
        SiteService::open(path, routing, quiet)
    })
}

impl SiteService {
    pub fn open(path: PathBuf, routing: Routing, quiet: bool) -> Result<Self> {
        // A core file would hold the keys.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)
            .map_err(|error| Error::io("the gateway", "forbid core files", &error.into()))?;
        let site = Site::load(&path)?;
        let (gateway, control) = Gateway::new(site.port, &routing.without(host::PROTOCOL));
        let stack = Stack::for_site(&site)?;
        let gateway = gateway
            .guarding(site.guards()?)
            .splitting(stack.as_ref().map(Stack::port).transpose()?);
        let (control, report) = (Some(control), Report::default());
        Ok(SiteService { path, site, gateway, stack, quiet, control, driver: None, report })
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

    fn start(&mut self, _: &Options) -> Result<()> {
        let Some(control) = self.control.take() else { return Ok(()) };
        let (path, site, parts) =
            (self.path.clone(), self.site.clone(), (&self.gateway, self.stack.clone()));
        Driver::start(path, site, parts, control, self.quiet)
            .map(|driver| self.driver = Some(driver))
    }

    fn stop(&mut self) -> Result<()> {
        self.driver
            .take()
            .map_or(Ok(()), |driver| driver.stop().map(|all| self.report.tunnels = all))
    }
}
