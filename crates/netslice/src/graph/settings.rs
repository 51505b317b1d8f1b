//! The keys of one section of a graph's file.

use super::{Mapping, Service, Services};
use crate::{Error, Result};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use toml::{Spanned, Value};

pub(super) type Section = BTreeMap<Spanned<String>, Spanned<Value>>;

pub(super) fn plain(key: &str) -> String {
    key.trim().to_lowercase().replace('-', "_")
}

/// The keys of one `[stages.NAME]` or `[services.NAME]`. Those that its type does not ask for are refused.
pub struct Settings {
    pub(super) name: Spanned<String>,
    values: Section,
    asked: Vec<String>,
    /// What was read last, which an error is taken to be about.
    pub(super) span: Range<usize>,
    folder: PathBuf,
    /// Those of the file, and the index of each that this section has asked for.
    pub(super) services: Services,
    pub(super) used: Vec<usize>,
}

impl Settings {
    pub(super) fn new(
        name: Spanned<String>,
        values: Section,
        file: &Path,
        services: Services,
    ) -> Self {
        let span = name.span();
        let folder = file.parent().unwrap_or(file).into();
        Settings { name, values, asked: Vec::new(), span, folder, services, used: Vec::new() }
    }

    /// The value of `key`, read as it would be on a command line.
    pub fn get<T: FromStr<Err: Display>>(&mut self, key: &str) -> Result<Option<T>> {
        self.get_with(key, |text| text.parse().map_err(|error| Error::new(key, error)))
    }

    /// Like [`get`](Self::get), but the key must be there.
    pub fn require<T: FromStr<Err: Display>>(&mut self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| {
            self.span = self.name.span();
            Error::new(self.name.get_ref(), format!("it has no `{key}`")).fix("add that")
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

    /// Like [`path`](Self::path), for a [`list`](Self::list).
    pub fn paths(&mut self, key: &str) -> Result<Vec<PathBuf>> {
        Ok(self.list::<PathBuf>(key)?.iter().map(|path| self.folder.join(path)).collect())
    }

    /// The service of type `T` that the key `service` names, or without that key the only one.
    /// `kind` is what the type is called in a file.
    pub fn service<T: Service>(&mut self, kind: &str) -> Result<&T> {
        let named = self.get::<String>("service")?;
        let stage = self.name.get_ref();
        let mut fitting = self.services.of_type().filter(|(_, name, _)| {
            named.as_ref().is_none_or(|named| named.eq_ignore_ascii_case(name))
        });
        match (fitting.next(), fitting.next()) {
            (Some((index, _, service)), None) => {
                self.used.push(index);
                Ok(service)
            }
            (Some(_), _) => {
                Err(Error::new(stage, format!("there are several services of type {kind}"))
                    .fix("name one with service = \"NAME\""))
            }
            _ => Err(Error::new(stage, "its service is missing").fix(format!(
                "add [services.{}] with type = \"{kind}\"",
                named.as_deref().unwrap_or(kind)
            ))),
        }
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

    pub(super) fn mapping(&mut self) -> Result<Mapping> {
        let cpus: Vec<crate::slice::CpuSet> = self.list("cpus")?;
        Ok(Mapping {
            cpus: (!cpus.is_empty()).then(|| cpus.iter().flat_map(|set| set.iter()).collect()),
            replicas: self.get("replicas")?,
            spread: self.get("spread")?,
        })
    }

    pub(super) fn refuse_the_rest(&mut self) -> Result<()> {
        let Some(key) = self.values.keys().find(|key| !self.asked.contains(&plain(key.get_ref())))
        else {
            return Ok(());
        };
        self.span = key.span();
        let fix = match plain(key.get_ref()).as_str() {
            "links" => LINKS_FIRST.into(),
            _ => format!("it takes {}", self.asked.join(", ")),
        };
        Err(Error::new(self.name.get_ref(), format!("unknown key `{}`", key.get_ref())).fix(fix))
    }
}

pub(super) const LINKS_FIRST: &str = "put `links` at the top of the file, before any [section]";
