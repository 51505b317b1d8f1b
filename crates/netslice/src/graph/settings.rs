//! The keys of one stage or service in a graph file.

use super::reload::{Change, LiveKeys};
use super::section::{Section, normalise};
use super::{Mapping, Service, Services};
use crate::{Error, Result};
use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;
use toml::Spanned;

/// The fix for `links` below a heading, where TOML makes it a key of that table.
pub(super) const LINKS_FIRST: &str = "put `links` at the top of the file, before any [section]";

/// The keys of one `[stages.NAME]` or `[services.NAME]`. A key that the section's type does not ask
/// for is refused.
pub struct Settings {
    pub(super) name: Spanned<String>,
    section: Section,
    /// The file's services, which are lent to each stage's settings in turn.
    pub(super) services: Services,
    /// The index of each service that this stage has asked for.
    pub(super) used_services: Vec<usize>,
    pub(super) live_keys: Option<LiveKeys>,
    pub(super) routes_by_ports: bool,
}

impl Settings {
    pub(super) fn new(name: Spanned<String>, mut section: Section, services: Services) -> Self {
        section.last_read = name.span();
        Settings {
            name,
            section,
            services,
            used_services: Vec::new(),
            live_keys: None,
            routes_by_ports: false,
        }
    }

    /// The value of `key`, read as it would be on a command line.
    pub fn get<T: FromStr<Err: Display>>(&mut self, key: &str) -> Result<Option<T>> {
        self.get_with(key, |text| text.parse().map_err(|error| Error::new(key, error)))
    }

    /// Like [`get`](Self::get), but the key must be there.
    pub fn require<T: FromStr<Err: Display>>(&mut self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| {
            self.section.last_read = self.name.span();
            Error::new(self.name.get_ref(), format!("it has no `{key}`")).fix("add that")
        })
    }

    /// Like [`get`](Self::get) with a reader of your own, such as
    /// [`units::count`](crate::units::count).
    pub fn get_with<T>(
        &mut self,
        key: &str,
        read: impl Fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        self.section.get(key, read)
    }

    /// The values of `key`, which may be a list, one value or absent.
    pub fn list<T: FromStr<Err: Display>>(&mut self, key: &str) -> Result<Vec<T>> {
        self.section.list(key, |text| text.parse().map_err(|error| Error::new(key, error)))
    }

    /// The value of `key` as a path, which is relative to the graph's file.
    pub fn path(&mut self, key: &str) -> Result<Option<PathBuf>> {
        Ok(self.get_with(key, Section::file_name)?.map(|path| self.section.resolve_path(path)))
    }

    /// Like [`path`](Self::path), for a [`list`](Self::list).
    pub fn paths(&mut self, key: &str) -> Result<Vec<PathBuf>> {
        Ok(self
            .section
            .list(key, Section::file_name)?
            .iter()
            .map(|path| self.section.resolve_path(path))
            .collect())
    }

    /// The service of type `T` that the key `service` names, or without that key the only one.
    /// `kind` is what the type is called in a file.
    pub fn service<T: Service>(&mut self, kind: &str) -> Result<&T> {
        let named = self.get::<String>("service")?;
        let stage = self.name.get_ref();
        let mut candidates = self.services.of_type().filter(|(_, name, _)| {
            named.as_ref().is_none_or(|named| named.eq_ignore_ascii_case(name))
        });
        let Some((index, _, service)) = candidates.next() else {
            let name = named.as_deref().unwrap_or(kind);
            return Err(Error::new(stage, "its service is missing")
                .fix(format!("add [services.{name}] with type = \"{kind}\"")));
        };
        if candidates.next().is_some() {
            return Err(Error::new(stage, format!("there are several services of type {kind}"))
                .fix("name one with service = \"NAME\""));
        }
        self.used_services.push(index);
        Ok(service)
    }

    /// Lets SIGHUP change these `keys` of the stage while it runs.
    ///
    /// When one of them has changed, `prepare` reads and checks the new section, on a thread of its
    /// own. What it returns is called only if the whole file is accepted. A [`Table`](crate::Table)
    /// brings the new value to every replica.
    ///
    /// ```
    /// # use netslice::{Batch, Context, Stage, Table, TableReader, graph::Registry};
    /// # struct Snip(TableReader<usize>);
    /// # impl Stage for Snip {
    /// #     fn process(&mut self, _: &mut Batch, _: &mut Context) {}
    /// # }
    /// let registry = Registry::new().stage("snip", |settings| {
    ///     let len = Table::new(settings.require::<usize>("len")?);
    ///     let reader = len.reader();
    ///     settings.on_reload(&["len"], move |settings| {
    ///         let new = settings.require("len")?;
    ///         let len = len.clone();
    ///         Ok(move || {
    ///             len.publish(new);
    ///             Ok(())
    ///         })
    ///     });
    ///     Ok(move |_replica| Snip(reader.clone()))
    /// });
    /// ```
    pub fn on_reload<Apply: FnOnce() -> Result<()> + 'static>(
        &mut self,
        keys: &[&str],
        prepare: impl Fn(&mut Settings) -> Result<Apply> + Send + 'static,
    ) {
        self.live_keys = Some(LiveKeys {
            keys: keys.iter().map(|key| normalise(key)).collect(),
            prepare: Box::new(move |settings| Ok(Box::new(prepare(settings)?) as Change)),
        });
    }

    /// Says that the stage finds its outputs by their ports, as a router does with the kernel's
    /// routes. A graph in which one of them leads to no port is refused.
    #[doc(hidden)]
    pub fn routes_by_ports(&mut self) {
        self.routes_by_ports = true;
    }

    /// Reads the keys that every stage has, which say where it runs.
    pub(super) fn mapping(&mut self) -> Result<Mapping> {
        let cpus: Vec<crate::slice::CpuSet> = self.list("cpus")?;
        Ok(Mapping {
            cpus: (!cpus.is_empty()).then(|| cpus.iter().flat_map(|set| set.iter()).collect()),
            replicas: self.get("replicas")?,
            spread: self.get("spread")?,
        })
    }

    /// Runs `read`. Its error is shown at the value that was read last, which is the likeliest cause.
    pub(super) fn read<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        read(self).map_err(|error| self.section.locate(self.section.last_read.clone(), error))
    }

    /// Like [`read`](Self::read), and then refuses any key that was not asked for.
    pub(super) fn read_all<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let value = self.read(read)?;
        let section = &self.section;
        let Some(key) = section.unknown_keys().next() else { return Ok(value) };
        let fix = match normalise(key.get_ref()).as_str() {
            "links" => LINKS_FIRST.into(),
            _ => format!("it takes {}", section.known_keys.join(", ")),
        };
        let error = Error::new(self.name.get_ref(), format!("unknown key `{}`", key.get_ref()));
        Err(section.locate(key.span(), error.fix(fix)))
    }
}
