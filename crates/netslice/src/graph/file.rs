//! Graphs in TOML, and the registry of the stage types that they may name.

use super::settings::{LINKS_FIRST, Section, Settings, plain};
use super::{Graph, Maker, Node, Service, Services};
use crate::error::OrExplain;
use crate::port::Feed;
use crate::stage::Apart;
use crate::{Error, PortSpec, Result, Stage};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use toml::{Spanned, Value};

const VERSION: i64 = 1;
const MAX_FILE: u64 = 4 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: Option<Spanned<i64>>,
    #[serde(default)]
    links: Vec<Spanned<String>>,
    #[serde(default)]
    ports: Section,
    #[serde(default)]
    services: BTreeMap<Spanned<String>, Section>,
    #[serde(default)]
    stages: BTreeMap<Spanned<String>, Section>,
}

enum Made {
    Stage(Maker),
    Source(Box<PortSpec>),
}

/// By the name of the type.
type Factories<T> = BTreeMap<String, Box<dyn Fn(&mut Settings) -> Result<T>>>;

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
    stages: Factories<Made>,
    services: Factories<Box<dyn Service>>,
}

impl Registry {
    /// One without any type.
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
            Ok(Made::Stage(Box::new(move |replica| Box::new(Apart(make(replica))))))
        };
        self.stages.insert(plain(kind), Box::new(factory));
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
            Ok(Made::Source(Box::new(PortSpec::source(settings.name.get_ref(), run))))
        };
        self.stages.insert(plain(kind), Box::new(factory));
        self
    }

    /// Adds a type for `[services.NAME]`. Stages get at it with [`Settings::service`].
    pub fn service<S: Service>(
        mut self,
        kind: &str,
        read: impl Fn(&mut Settings) -> Result<S> + 'static,
    ) -> Self {
        self.services.insert(plain(kind), Box::new(move |settings| Ok(Box::new(read(settings)?))));
        self
    }

    /// Reads the graph in the file at `path`.
    pub fn load(&self, path: &Path) -> Result<Graph> {
        let mut bytes = Vec::new();
        let thing = path.display();
        let file = std::fs::File::open(path).or_explain(&thing, "open it")?;
        file.take(MAX_FILE + 1).read_to_end(&mut bytes).or_explain(&thing, "read it")?;
        if bytes.len() as u64 > MAX_FILE {
            return Err(Error::new(thing, "it is longer than any graph").fix("keep it under 4 MiB"));
        }
        let text = String::from_utf8(bytes)
            .map_err(|_| Error::new(thing, "it is not UTF-8 text").fix("save it as UTF-8"))?;
        self.parse(path, &text)
    }

    /// Reads the graph in `text`. `path` is for errors, and for the files that stages name.
    pub fn parse(&self, path: &Path, text: &str) -> Result<Graph> {
        let name = path.display().to_string();
        let text = text.trim_start_matches('\u{feff}');
        let at = |span, error: Error| error.at(&name, text, span);
        let file: File = toml::from_str(text).map_err(|error| {
            at(error.span().unwrap_or_default(), Error::new(&name, error.message().trim()))
        })?;
        if let Some(version) = file.version.filter(|version| *version.get_ref() != VERSION) {
            let error = Error::new(&name, format!("it is of version {}", version.get_ref()));
            return Err(at(
                version.span(),
                error.fix(format!("this netslice reads version {VERSION}")),
            ));
        }
        let mut graph = Graph { file: Some((name.clone(), text.into())), ..Graph::new() };
        for (port, value) in in_file_order(file.ports) {
            let spec = match value.get_ref() {
                Value::String(spec) => spec.parse(),
                _ if plain(port.get_ref()) == "links" => {
                    Err(Error::new("links", "it stands under [ports]").fix(LINKS_FIRST))
                }
                _ => {
                    Err(Error::new(port.get_ref(), "that is no port").fix("write it like \"eth0\""))
                }
            };
            let spec = spec.map_err(|error| at(value.span(), error))?;
            graph.ports.push((port.get_ref().clone(), spec, Some(port.span())));
        }
        let mut services = Services::default();
        let mut users = Vec::new();
        for (service, values) in in_file_order(file.services) {
            let mut settings = Settings::new(service, values, path, Services::default());
            let made = make(&self.services, &mut settings)
                .and_then(|(_, made)| settings.refuse_the_rest().map(|()| made));
            let made = made.map_err(|error| at(settings.span, error))?;
            users.push((settings.name.span(), Vec::new()));
            services.all.push((settings.name.into_inner(), made));
        }
        for (stage, values) in in_file_order(file.stages) {
            let mut settings = Settings::new(stage, values, path, services);
            let kind =
                self.add(&mut settings, &mut graph).map_err(|error| at(settings.span, error))?;
            settings.used.iter().for_each(|&service| users[service].1.push(kind.clone()));
            services = settings.services;
        }
        for ((_, service), (span, kinds)) in services.all.iter_mut().zip(users) {
            let ports = service.complete(&kinds).map_err(|error| at(span.clone(), error))?;
            graph
                .ports
                .extend(ports.into_iter().map(|(name, spec)| (name, spec, Some(span.clone()))));
        }
        graph.services = services;
        if file.links.is_empty() {
            return Err(
                Error::new(name, "it has no links").fix("start it with links = [\"a -> b\"]")
            );
        }
        graph.links =
            file.links.iter().map(|link| (link.get_ref().clone(), Some(link.span()))).collect();
        Ok(graph)
    }

    /// Returns the stage's type.
    fn add(&self, settings: &mut Settings, graph: &mut Graph) -> Result<String> {
        let name = settings.name.get_ref().clone();
        let span = Some(settings.name.span());
        let (kind, made) = make(&self.stages, settings)?;
        match made {
            Made::Source(spec) => graph.ports.push((name, *spec, span)),
            Made::Stage(make) => {
                let kind = kind.clone();
                let mapping = settings.mapping()?;
                graph.nodes.push(Node { name, kind, make, mapping, span })
            }
        }
        settings.refuse_the_rest().map(|()| kind)
    }
}

/// A section's type, and what that makes of it.
fn make<T>(factories: &Factories<T>, settings: &mut Settings) -> Result<(String, T)> {
    let kind = plain(&settings.require::<String>("type")?);
    let factory = factories.get(&kind).ok_or_else(|| {
        let known: Vec<_> = factories.keys().map(String::as_str).collect();
        Error::new(settings.name.get_ref(), format!("there is no type `{kind}`"))
            .fix(format!("choose from {}", known.join(", ")))
    })?;
    factory(settings).map(|made| (kind, made))
}

fn in_file_order<T>(section: BTreeMap<Spanned<String>, T>) -> Vec<(Spanned<String>, T)> {
    let mut entries: Vec<_> = section.into_iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    entries
}
