//! Graphs: ports and stages joined by links. What a graph computes is separate from where it runs.

mod compiled;
mod declared;
mod dot;
mod file;
mod links;
mod placement;
mod reload;
mod section;
mod service;
mod settings;

pub use crate::options::{Mapping, Remap, Spread};
pub(crate) use compiled::{CompiledGraph, Target};
pub use declared::defaults;
pub use file::Registry;
pub(crate) use links::End;
#[cfg(test)]
pub(crate) use placement::assign_buckets;
pub(crate) use placement::{BucketOwners, GraphPlacement, MAX_REPLICAS, NodePlacement};
pub(crate) use reload::Reloader;
#[doc(hidden)]
pub use section::{Secrecy, Section};
pub use service::Service;
pub(crate) use service::Services;
pub use settings::Settings;

use crate::files::{FileUse, check_distinct};
use crate::slice::Plan;
use crate::stage::CacheAligned;
use crate::{Error, Options, PortSpec, Result, Stage};
use links::Edge;
use std::ops::Range;
use std::sync::Arc;

/// Makes the instance of a stage that is the given replica.
pub(crate) type StageFactory = Box<dyn FnMut(usize) -> Box<dyn Stage> + Send>;

/// Where a part of the graph stands in its file, if it came from one.
type Span = Option<Range<usize>>;

struct Node {
    name: String,
    kind: String,
    make: StageFactory,
    mapping: Mapping,
    /// Whether each output has to lead to a port.
    routes_by_ports: bool,
    span: Span,
}

/// Ports and stages, joined by links. `docs/graphs.md` describes links, mappings and the file form.
///
/// ```
/// use netslice::graph::{Graph, Mapping};
/// # use netslice::{Batch, Context, Options, Stage};
/// # struct Inspect;
/// # impl Stage for Inspect {
/// #     fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
/// #         cx.send_all(0, batch);
/// #     }
/// # }
///
/// let graph = Graph::new()
///     .port("in", "null:,flows=100".parse()?)
///     .port("out", "null:".parse()?)
///     .stage("inspect", |_replica| Inspect)
///     .link("in -> inspect -> out")
///     .map("inspect", Mapping::new().replicas(2));
///
/// let mut options = Options::default();
/// options.count = Some(10_000);
/// let finished = graph.start(&options)?.wait()?;
/// assert_eq!(finished.summary.account.sent, 10_000);
/// assert_eq!(finished.replicas::<Inspect>("inspect").count(), 2);
/// # Ok::<(), netslice::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct Graph {
    ports: Vec<(String, PortSpec, Span)>,
    nodes: Vec<Node>,
    links: Vec<(String, Span)>,
    remaps: Vec<Remap>,
    services: Services,
    /// Whether the graph is one stage, whose inputs and outputs are the ports in their order.
    is_single_stage: bool,
    /// The name and text of its file.
    file: Option<(String, String)>,
    /// `None` unless it was loaded from a file.
    pub(crate) reloader: Option<Reloader>,
}

/// A graph that has been checked, with the first replica of each stage.
pub(crate) struct Built {
    pub graph: Arc<CompiledGraph>,
    pub specs: Vec<PortSpec>,
    pub factories: Vec<StageFactory>,
    pub first_replicas: Vec<Box<dyn Stage>>,
    pub mappings: Vec<Mapping>,
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// One stage between `ports`, named after its type.
    pub(crate) fn single_stage<S: Stage>(
        ports: &[PortSpec],
        make: impl FnMut(usize) -> S + Send + 'static,
    ) -> Self {
        let mut graph = Graph { is_single_stage: true, ..Graph::new() };
        for spec in ports {
            graph = graph.port(&spec.to_string(), spec.clone());
        }
        graph.stage(&kind_of::<S>(), make)
    }

    /// Adds a port. It receives only if a link leaves it.
    pub fn port(mut self, name: &str, spec: PortSpec) -> Self {
        self.ports.push((name.into(), spec, None));
        self
    }

    /// Adds a stage. `make` is called with the index of each replica, also while the graph runs.
    pub fn stage<S: Stage>(
        mut self,
        name: &str,
        mut make: impl FnMut(usize) -> S + Send + 'static,
    ) -> Self {
        let make: StageFactory = Box::new(move |replica| Box::new(CacheAligned(make(replica))));
        let name = name.into();
        let kind = kind_of::<S>();
        let mapping = Mapping::new();
        self.nodes.push(Node { name, kind, make, mapping, routes_by_ports: false, span: None });
        self
    }

    /// Adds a service, which starts and stops with the run.
    pub fn service(mut self, name: &str, service: impl Service) -> Self {
        self.services.all.push((name.into(), Box::new(service)));
        self
    }

    /// Adds a chain of links, such as `"a -> b -> c"`, `"b.1 -> d"` or `"left <-> b <-> right"`.
    pub fn link(mut self, chain: &str) -> Self {
        self.links.push((chain.into(), None));
        self
    }

    /// Says where a stage runs, unless [`Options::mapping`] says otherwise. By default it is fused
    /// into each slice.
    pub fn map(mut self, stage: &str, mapping: Mapping) -> Self {
        self.remaps.push(Remap { stage: Some(stage.into()), mapping });
        self
    }

    pub(crate) fn specs(&self) -> Vec<PortSpec> {
        self.ports.iter().map(|(_, spec, _)| spec.clone()).collect()
    }

    /// Each port with its name, for the harness to replace.
    pub(crate) fn ports_mut(&mut self) -> impl Iterator<Item = (&str, &mut PortSpec)> {
        self.ports.iter_mut().map(|(name, spec, _)| (name.as_str(), spec))
    }

    /// The name of a service that would change the host's network configuration, if there is one.
    pub(crate) fn service_that_configures_host(&self) -> Option<&str> {
        let (name, _) = self.services.all.iter().find(|(_, service)| service.configures_host())?;
        Some(name)
    }

    /// Finds what [`start`](Self::start) would refuse, without opening a port. Returns a line for
    /// each stage that says where it would run.
    pub fn check(mut self, options: &Options) -> Result<Vec<String>> {
        self.edges()?;
        self.check_files()?;
        for (_, service) in &mut self.services.all {
            service.check(options)?;
        }
        let Built { graph, specs, first_replicas, mappings, .. } = self.build(options)?;
        let plan = Plan::for_ports(&specs, options, &graph.port_needs())?;
        for (stage, node) in first_replicas.iter().zip(&graph.nodes) {
            let port_of = |&edge: &usize| specs.get(graph.port_beyond(edge)?);
            stage.check(&node.edges.iter().map(port_of).collect::<Vec<_>>())?;
        }
        let placement = GraphPlacement::new(&graph, &mappings, &plan)?;
        Ok((0..graph.nodes.len()).map(|node| placement.describe(&graph, node)).collect())
    }

    /// The graph in Graphviz's language. Its devices need not exist.
    pub fn dot(self, options: &Options) -> Result<String> {
        Ok(dot::draw(&self.build(options)?))
    }

    fn check_files(&self) -> Result<()> {
        let own = self.file.iter().map(|(path, _)| FileUse::read("the graph's file", path));
        let of_ports = self.ports.iter().filter_map(|(_, spec, _)| spec.file_use());
        let of_services = self.services.all.iter().flat_map(|(_, service)| service.files());
        check_distinct(&own.chain(of_ports).chain(of_services).collect::<Vec<_>>())
    }

    fn locate(&self, span: &Span, error: Error) -> Error {
        match (&self.file, span) {
            (Some((path, text)), Some(span)) => error.at(path, text, span.clone()),
            _ => error,
        }
    }

    fn edges(&self) -> Result<Vec<Edge>> {
        if !self.is_single_stage {
            links::check_names(self)?;
            return links::resolve(self);
        }
        let mut edges = Vec::new();
        for port in 0..self.ports.len() {
            edges.push(Edge { from: End::Port(port), to: End::Stage(0, port) });
            edges.push(Edge { from: End::Stage(0, port), to: End::Port(port) });
        }
        Ok(edges)
    }

    pub(crate) fn start_services(&mut self, options: &Options) -> Result<Services> {
        // The links are checked first, so that a mistake in them leaves no file behind.
        self.edges()?;
        self.check_files()?;
        self.services.start(options)?;
        Ok(std::mem::take(&mut self.services))
    }

    pub(crate) fn build(mut self, options: &Options) -> Result<Built> {
        let edges = self.edges()?;
        let first_replicas: Vec<_> = self.nodes.iter_mut().map(|node| (node.make)(0)).collect();
        let needs: Vec<_> = first_replicas.iter().map(|stage| stage.needs()).collect();
        for Remap { stage, mapping } in self.remaps.iter().chain(&options.mapping) {
            let names = self.nodes.iter().map(|node| node.name.as_str());
            let named = stage.as_ref().map(|stage| find_stage(names, stage)).transpose()?;
            for (index, node) in self.nodes.iter_mut().enumerate() {
                if named.map_or(!needs[index].stays_in_slices, |named| named == index) {
                    node.mapping = mapping.clone();
                    // An error in this mapping is not about the file.
                    node.span = None;
                }
            }
        }
        let graph = CompiledGraph::new(&self, &edges, needs.into_iter())?;
        for (node, compiled) in self.nodes.iter().zip(&graph.nodes) {
            let checked = placement::check_mapping(&node.mapping, compiled);
            checked.map_err(|error| self.locate(&node.span, error))?;
            if node.routes_by_ports {
                let checked = graph.check_leads_to_ports(compiled);
                checked.map_err(|error| self.locate(&node.span, error))?;
            }
        }
        let specs = self.specs();
        let (factories, mappings) =
            self.nodes.into_iter().map(|node| (node.make, node.mapping)).unzip();
        Ok(Built { graph: Arc::new(graph), specs, factories, first_replicas, mappings })
    }
}

/// The index of `name` among the `names` of the stages.
pub(crate) fn find_stage<'a>(
    names: impl Iterator<Item = &'a str> + Clone,
    name: &str,
) -> Result<usize> {
    // A stage that runs alone is named after its type, with `_` where its subcommand has `-`.
    let position = |name: &str| names.clone().position(|known| known.eq_ignore_ascii_case(name));
    position(name).or_else(|| position(&name.replace('-', "_"))).ok_or_else(|| {
        Error::new(format!("`{name}`"), "there is no such stage")
            .fix(format!("choose from {}", names.collect::<Vec<_>>().join(", ")))
    })
}

/// `rate_limit` for `some::path::RateLimit<T>`.
fn kind_of<S>() -> String {
    let path = std::any::type_name::<S>().split('<').next().unwrap_or_default();
    let mut name = String::new();
    for letter in path.rsplit("::").next().unwrap_or_default().chars() {
        if letter.is_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.extend(letter.to_lowercase());
    }
    name
}
