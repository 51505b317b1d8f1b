//! Graphs in TOML, and the registry of the stage types that they may name.

use super::section::{Entry, Secrecy, Section, Value, normalise};
use super::settings::{LINKS_FIRST, Settings};
use super::{Graph, Node, Reloader, Service, Services, StageFactory};
use crate::files::{decode_text, read_text};
use crate::port::Feed;
use crate::stage::CacheAligned;
use crate::{Error, PortSpec, Result, Stage};
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use toml::Spanned;

const VERSION: i64 = 1;
const MAX_FILE_MEBIBYTES: u64 = 4;

/// What a `[stages.NAME]` section turns into.
enum Element {
    Stage(StageFactory),
    Source(Box<PortSpec>),
}

/// The function that reads a section, by the section's `type`.
type Factories<T> = BTreeMap<String, Box<dyn Fn(&mut Settings) -> Result<T>>>;

/// A service's place in the file, and the types of the stages that use it.
struct ServiceUsers {
    span: Range<usize>,
    stage_kinds: Vec<String>,
    /// The names of the same stages.
    stage_names: Vec<String>,
}

/// The top level of a graph's file.
pub(super) struct Parts {
    pub file: Section,
    pub links: Vec<Spanned<String>>,
    pub ports: Vec<Entry>,
    pub services: Vec<Entry>,
    pub stages: Vec<Entry>,
}

impl Parts {
    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        let mut file = Section::parse(path, text, Secrecy::Public)?;
        file.get("version", |version| check_version(&path.display().to_string(), version))?;
        let links = file.spanned_list("links", |link| Ok(link.to_owned()))?;
        let ports = entries_of(&mut file, "ports")?;
        let services = entries_of(&mut file, "services")?;
        let stages = entries_of(&mut file, "stages")?;
        file.refuse_unknown_keys()?;
        Ok(Parts { file, links, ports, services, stages })
    }
}

pub(super) fn read_file(path: &Path) -> Result<String> {
    read_text(path, MAX_FILE_MEBIBYTES)
}

/// The types of stage that a graph's file may name.
///
/// ```
/// # use netslice::{Batch, Context, Stage, graph::Registry};
/// # struct Snip(usize);
/// # impl Stage for Snip {
/// #     fn process(&mut self, _: &mut Batch, _: &mut Context) {}
/// # }
/// let registry = Registry::new().stage("snip", |settings| {
///     let len = settings.get("len")?.unwrap_or(128);
///     Ok(move |_replica| Snip(len))
/// });
/// let text = r#"
///     links = ["in -> short"]
///     ports.in = "null:"
///     stages.short = { type = "snip", len = 96 }
/// "#;
/// let graph = registry.parse("example.toml".as_ref(), text)?;
/// # Ok::<(), netslice::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct Registry {
    stages: Factories<Element>,
    services: Factories<Box<dyn Service>>,
}

impl Registry {
    /// A registry without any type.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a type of stage. `read` takes its settings, and returns what makes each replica.
    pub fn stage<S: Stage, Make: FnMut(usize) -> S + Send + 'static>(
        mut self,
        kind: &str,
        read: impl Fn(&mut Settings) -> Result<Make> + 'static,
    ) -> Self {
        let factory = move |settings: &mut Settings| {
            let mut make = read(settings)?;
            Ok(Element::Stage(Box::new(move |replica| Box::new(CacheAligned(make(replica))))))
        };
        self.stages.insert(normalise(kind), Box::new(factory));
        self
    }

    /// Adds a type of source, which has a thread of its own. See [`PortSpec::source`].
    pub fn source<Run: FnOnce(&mut Feed) -> Result<()> + Send + 'static>(
        mut self,
        kind: &str,
        read: impl Fn(&mut Settings) -> Result<Run> + 'static,
    ) -> Self {
        let factory = move |settings: &mut Settings| {
            let run = read(settings)?;
            Ok(Element::Source(Box::new(PortSpec::source(settings.name.get_ref(), run))))
        };
        self.stages.insert(normalise(kind), Box::new(factory));
        self
    }

    /// Adds a type for `[services.NAME]`. Stages get at it with [`Settings::service`].
    pub fn service<S: Service>(
        mut self,
        kind: &str,
        read: impl Fn(&mut Settings) -> Result<S> + 'static,
    ) -> Self {
        let factory = move |settings: &mut Settings| -> Result<Box<dyn Service>> {
            Ok(Box::new(read(settings)?))
        };
        self.services.insert(normalise(kind), Box::new(factory));
        self
    }

    /// Reads the graph in the file at `path`.
    pub fn load(&self, path: &Path) -> Result<Graph> {
        let (graph, reloader) = self.read(path, &read_file(path)?)?;
        Ok(Graph { reloader: Some(reloader), ..graph })
    }

    /// Reads the graph in `text`. `path` is for errors, and for the files that stages name.
    pub fn parse(&self, path: &Path, text: &str) -> Result<Graph> {
        self.read(path, text).map(|(graph, _)| graph)
    }

    /// Adds a stage called `name` to `graph`. `keys` is what its section would hold in a file, with its `type`.
    pub fn add(&self, graph: &mut Graph, name: &str, keys: &str) -> Result<()> {
        let section = Section::parse(name.as_ref(), keys, Secrecy::Public)?;
        let mut settings =
            Settings::new(Spanned::new(0..0, name.into()), section, Services::default());
        // The graph stays as it is unless all keys are right.
        let mut added = Graph::new();
        settings.read_all(|settings| self.add_stage(settings, &mut added))?;
        graph.ports.extend(added.ports.into_iter().map(|(name, spec, _)| (name, spec, None)));
        graph.nodes.extend(added.nodes.into_iter().map(|node| Node { span: None, ..node }));
        Ok(())
    }

    fn read(&self, path: &Path, text: &str) -> Result<(Graph, Reloader)> {
        let name = path.display().to_string();
        let text = decode_text(text.as_bytes());
        let parts = Parts::parse(path, &text)?;
        let Parts { file, links, .. } = &parts;

        let mut graph = Graph { file: Some((name.clone(), text.into())), ..Graph::new() };
        for port in &parts.ports {
            let spec = parse_port(port).map_err(|error| file.locate(port.value.span(), error))?;
            graph.ports.push((port.key.get_ref().clone(), spec, Some(port.key.span())));
        }

        let mut services = Services::default();
        let mut users = Vec::new();
        for Entry { key, value } in parts.services.iter().cloned() {
            let section = file.child(key.get_ref(), value)?;
            let mut settings = Settings::new(key, section, Services::default());
            let (_, service) = settings.read_all(|settings| build(&self.services, settings))?;
            users.push(ServiceUsers {
                span: settings.name.span(),
                stage_kinds: Vec::new(),
                stage_names: Vec::new(),
            });
            services.all.push((settings.name.into_inner(), service));
        }

        let mut live_stages = Vec::new();
        for Entry { key, value } in parts.stages.iter().cloned() {
            let section = file.child(key.get_ref(), value)?;
            let mut settings = Settings::new(key, section, services);
            let kind = settings.read_all(|settings| self.add_stage(settings, &mut graph))?;
            for service in settings.used_services {
                users[service].stage_kinds.push(kind.clone());
                users[service].stage_names.push(settings.name.get_ref().clone());
            }
            live_stages.extend(settings.live_keys.map(|keys| (settings.name.into_inner(), keys)));
            services = settings.services;
        }

        let mut implied_links = Vec::new();
        for ((_, service), users) in services.all.iter_mut().zip(users) {
            let ServiceUsers { span, stage_kinds, stage_names } = users;
            let ports = service.complete(&stage_kinds);
            for (port, spec) in ports.map_err(|error| file.locate(span.clone(), error))? {
                graph.ports.push((port, spec, Some(span.clone())));
            }
            if let Some((kind, side, spec)) = service.implied_port()
                && let Some(index) = stage_kinds.iter().position(|used| used == kind)
            {
                let stage = &stage_names[index];
                let port = format!("{stage}_{side}");
                implied_links.push((format!("{stage}.{side} <-> {port}"), Some(span.clone())));
                graph.ports.push((port, spec, Some(span)));
            }
        }
        graph.services = services;

        if links.is_empty() {
            let error = Error::new(name, "it has no links");
            return Err(error.fix("start it with links = [\"a -> b\"]"));
        }
        graph.links =
            links.iter().map(|link| (link.get_ref().clone(), Some(link.span()))).collect();
        graph.links.append(&mut implied_links);
        Ok((graph, Reloader { path: path.into(), running: parts, stages: live_stages }))
    }

    /// Adds the stage or source that `settings` describe to `graph`, and returns its type.
    fn add_stage(&self, settings: &mut Settings, graph: &mut Graph) -> Result<String> {
        let name = settings.name.get_ref().clone();
        let span = Some(settings.name.span());
        let (kind, element) = build(&self.stages, settings)?;
        match element {
            Element::Source(spec) => graph.ports.push((name, *spec, span)),
            Element::Stage(make) => {
                let mapping = settings.mapping()?;
                let routes_by_ports = settings.routes_by_ports;
                let kind = kind.clone();
                graph.nodes.push(Node { name, kind, make, mapping, routes_by_ports, span });
            }
        }
        Ok(kind)
    }
}

fn check_version(file: &str, version: &str) -> Result<()> {
    if version.parse() == Ok(VERSION) {
        return Ok(());
    }
    Err(Error::new(file, format!("it is of version {version}"))
        .fix(format!("this netslice reads version {VERSION}")))
}

/// The entries of the table `[key]`, whose keys are names that the user chose.
fn entries_of(file: &mut Section, key: &str) -> Result<Vec<Entry>> {
    Ok(file.section(key)?.map(|section| section.entries).unwrap_or_default())
}

fn parse_port(Entry { key, value }: &Entry) -> Result<PortSpec> {
    if let Value::Text(spec) = value.get_ref() {
        spec.parse()
    } else if normalise(key.get_ref()) == "links" {
        Err(Error::new("links", "it stands under [ports]").fix(LINKS_FIRST))
    } else {
        Err(Error::new(key.get_ref(), "that is no port").fix("write it like \"eth0\""))
    }
}

/// Runs the factory for a section's `type`. Returns that type and what the factory made.
fn build<T>(factories: &Factories<T>, settings: &mut Settings) -> Result<(String, T)> {
    let kind = normalise(&settings.require::<String>("type")?);
    let Some(factory) = factories.get(&kind) else {
        let known: Vec<_> = factories.keys().map(String::as_str).collect();
        return Err(Error::new(settings.name.get_ref(), format!("there is no type `{kind}`"))
            .fix(format!("choose from {}", known.join(", "))));
    };
    Ok((kind, factory(settings)?))
}
