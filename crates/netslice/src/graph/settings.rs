//! The keys of one stage or service in a graph file.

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
}

impl Settings {
    pub(super) fn new(name: Spanned<String>, mut section: Section, services: Services) -> Self {
        section.last_read = name.span();
        Settings { name, section, services, used_services: Vec::new() }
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
        Ok(self.get::<PathBuf>(key)?.map(|path| self.section.resolve_path(path)))
    }

    /// Like [`path`](Self::path), for a [`list`](Self::list).
    pub fn paths(&mut self, key: &str) -> Result<Vec<PathBuf>> {
        Ok(self.list::<PathBuf>(key)?.iter().map(|path| self.section.resolve_path(path)).collect())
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

    /// Reads the keys that every stage has, which say where it runs.
    pub(super) fn mapping(&mut self) -> Result<Mapping> {
        let cpus: Vec<crate::slice::CpuSet> = self.list("cpus")?;
        Ok(Mapping {
            cpus: (!cpus.is_empty()).then(|| cpus.iter().flat_map(|set| set.iter()).collect()),
            replicas: self.get("replicas")?,
            spread: self.get("spread")?,
        })
    }

    /// Runs `read`, and then refuses any key that it did not ask for. An error from `read` is shown
    /// at the value that was read last, which is its likeliest cause.
    pub(super) fn read_all<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = read(self);
        let section = &self.section;
        let value = outcome.map_err(|error| section.locate(section.last_read.clone(), error))?;
        let Some(key) = section.unknown_keys().next() else { return Ok(value) };
        let fix = match normalise(key.get_ref()).as_str() {
            "links" => LINKS_FIRST.into(),
            _ => format!("it takes {}", section.known_keys.join(", ")),
        };
        let error = Error::new(self.name.get_ref(), format!("unknown key `{}`", key.get_ref()));
        Err(section.locate(key.span(), error.fix(fix)))
    }
}
