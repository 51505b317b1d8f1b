//! Graphs in TOML, and the registry of the stage types that they may name.

use super::{Graph, Maker, Mapping, Node};
use crate::error::OrExplain;
use crate::port::Feed;
use crate::stage::Apart;
use crate::{Error, PortSpec, Result, Stage};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use toml::{Spanned, Value};

const VERSION: i64 = 1;
const MAX_FILE: u64 = 4 << 20;

type Section = BTreeMap<Spanned<String>, Spanned<Value>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: Option<Spanned<i64>>,
    #[serde(default)]
    links: Vec<Spanned<String>>,
    #[serde(default)]
    ports: Section,
    #[serde(default)]
    stages: BTreeMap<Spanned<String>, Section>,
}

fn plain(key: &str) -> String {
    key.trim().to_lowercase().replace('-', "_")
}

/// The keys of one `[stages.NAME]`. Those that its type does not ask for are refused.
pub struct Settings {
    stage: Spanned<String>,
    values: Section,
    asked: Vec<String>,
    /// What was read last, which an error is taken to be about.
    span: Range<usize>,
    folder: PathBuf,
}

impl Settings {
    /// The value of `key`, read as it would be on a command line.
    pub fn get<T: FromStr<Err: Display>>(&mut self, key: &str) -> Result<Option<T>> {
        self.get_with(key, |text| text.parse().map_err(|error| Error::new(key, error)))
    }

    /// Like [`get`](Self::get), but the key must be there.
    pub fn require<T: FromStr<Err: Display>>(&mut self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| {
            self.span = self.stage.span();
            Error::new(self.stage.get_ref(), format!("it has no `{key}`")).fix("add that")
        })
    }

    /// Like [`get`](Self::get) with a reader of your own, such as [`units::count`](crate::units::count).
    pub fn get_with<T>(
        &mut self,
        key: &str,
        read: impl Fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        let mut values = self.list_with(key, read)?;
        match values.len() {
            0 | 1 => Ok(values.pop()),
            _ => Err(Error::new(key, "it is a list").fix("give one value")),
        }
    }

    /// The values of `key`, which may be a list, one value or absent.
    pub fn list<T: FromStr<Err: Display>>(&mut self, key: &str) -> Result<Vec<T>> {
        self.list_with(key, |text| text.parse().map_err(|error| Error::new(key, error)))
    }

    /// The value of `key` as a path, which is relative to the graph's file.
    pub fn path(&mut self, key: &str) -> Result<Option<PathBuf>> {
        Ok(self.get::<PathBuf>(key)?.map(|path| self.folder.join(path)))
    }

    fn list_with<T>(&mut self, key: &str, read: impl Fn(&str) -> Result<T>) -> Result<Vec<T>> {
        self.asked.push(plain(key));
        let mut found =
            self.values.iter().filter(|(known, _)| plain(known.get_ref()) == plain(key));
        let Some((_, value)) = found.next() else { return Ok(Vec::new()) };
        self.span = value.span();
        if found.next().is_some() {
            return Err(Error::new(key, "it is set twice").fix("keep one"));
        }
        let one = |value: &Value| match value {
            Value::String(text) => read(text.trim()),
            Value::Integer(number) => read(&number.to_string()),
            Value::Float(number) => read(&number.to_string()),
            Value::Boolean(switch) => read(&switch.to_string()),
            other => Err(Error::new(key, format!("it cannot be a {}", other.type_str()))
                .fix("give text in quotes, or a number")),
        };
        match value.get_ref() {
            Value::Array(values) => values.iter().map(one).collect(),
            value => Ok(vec![one(value)?]),
        }
    }

    fn mapping(&mut self) -> Result<Mapping> {
        let cpus: Vec<crate::slice::CpuSet> = self.list("cpus")?;
        Ok(Mapping {
            cpus: (!cpus.is_empty()).then(|| cpus.iter().flat_map(|set| set.iter()).collect()),
            replicas: self.get("replicas")?,
            spread: self.get("spread")?,
        })
    }

    fn refuse_the_rest(&mut self) -> Result<()> {
        let Some(key) = self.values.keys().find(|key| !self.asked.contains(&plain(key.get_ref())))
        else {
            return Ok(());
        };
        self.span = key.span();
        let fix = match plain(key.get_ref()).as_str() {
            "links" => LINKS_FIRST.into(),
            _ => format!("it takes {}", self.asked.join(", ")),
        };
        Err(Error::new(self.stage.get_ref(), format!("unknown key `{}`", key.get_ref())).fix(fix))
    }
}

const LINKS_FIRST: &str = "put `links` at the top of the file, before any [section]";

enum Made {
    Stage(Maker),
    Source(Box<PortSpec>),
}

type Factory = Box<dyn Fn(&mut Settings) -> Result<Made>>;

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
pub struct Registry(BTreeMap<String, Factory>);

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
        self.0.insert(plain(kind), Box::new(factory));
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
            Ok(Made::Source(Box::new(PortSpec::source(settings.stage.get_ref(), run))))
        };
        self.0.insert(plain(kind), Box::new(factory));
        self
    }

    /// Reads the graph in the file at `path`.
    pub fn load(&self, path: &Path) -> Result<Graph> {
        let (mut bytes, thing) = (Vec::new(), path.display());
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
        let (name, text) = (path.display().to_string(), text.trim_start_matches('\u{feff}'));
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
        for (stage, values) in in_file_order(file.stages) {
            let (span, folder) = (stage.span(), path.parent().unwrap_or(path).into());
            let mut settings = Settings { stage, values, asked: Vec::new(), span, folder };
            self.add(&mut settings, &mut graph).map_err(|error| at(settings.span, error))?;
        }
        if file.links.is_empty() {
            return Err(
                Error::new(name, "it has no links").fix("start it with links = [\"a -> b\"]")
            );
        }
        graph.links =
            file.links.iter().map(|link| (link.get_ref().clone(), Some(link.span()))).collect();
        Ok(graph)
    }

    fn add(&self, settings: &mut Settings, graph: &mut Graph) -> Result<()> {
        let kind = plain(&settings.require::<String>("type")?);
        let factory = self.0.get(&kind).ok_or_else(|| {
            let known: Vec<_> = self.0.keys().map(String::as_str).collect();
            Error::new(settings.stage.get_ref(), format!("there is no type `{kind}`"))
                .fix(format!("choose from {}", known.join(", ")))
        })?;
        let (name, span) = (settings.stage.get_ref().clone(), Some(settings.stage.span()));
        match factory(settings)? {
            Made::Source(spec) => graph.ports.push((name, *spec, span)),
            Made::Stage(make) => {
                graph.nodes.push(Node { name, kind, make, mapping: settings.mapping()?, span })
            }
        }
        settings.refuse_the_rest()
    }
}

fn in_file_order<T>(section: BTreeMap<Spanned<String>, T>) -> Vec<(Spanned<String>, T)> {
    let mut entries: Vec<_> = section.into_iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    entries
}
