//! Reading one table of a TOML file, with errors that show their line but never a key.

use super::secrets::masked;
use netslice::{Error, Result};
use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

#[derive(Clone, Copy)]
pub struct Source<'text> {
    pub path: &'text Path,
    pub text: &'text str,
}

impl<'text> Source<'text> {
    fn error(self, span: Range<usize>, error: Error) -> Error {
        error.at(self.path.display(), &masked(self.text), span)
    }

    pub fn parse(self) -> Result<Section<'text>> {
        let table = DeTable::parse(self.text).map_err(|error| {
            let cause = Error::new(self.path.display(), masked(error.message().trim()));
            self.error(error.span().unwrap_or_default(), cause)
        })?;
        Ok(Section { source: self, span: 0..0, table: table.into_inner(), asked: Vec::new() })
    }
}

/// Keys that nobody asks for are refused by [`finish`](Self::finish).
pub struct Section<'text> {
    source: Source<'text>,
    span: Range<usize>,
    table: DeTable<'text>,
    asked: Vec<&'static str>,
}

fn plain(key: &str) -> String {
    key.trim().to_lowercase().replace('-', "_")
}

pub fn parsed<T: FromStr<Err: Display>>(text: &str) -> Result<T> {
    text.parse().map_err(|error| Error::new(format!("`{text}`"), error))
}

impl<'text> Section<'text> {
    /// Shows the section's first line under `error`.
    pub fn blame(&self, error: Error) -> Error {
        self.source.error(self.span.clone(), error)
    }

    fn values(&mut self, key: &'static str) -> Result<Vec<Spanned<DeValue<'text>>>> {
        self.asked.extend((!self.asked.contains(&key)).then_some(key));
        let mut found = self.table.iter().filter(|(known, _)| plain(known.get_ref()) == key);
        match (found.next(), found.next()) {
            (None, _) => Ok(Vec::new()),
            (_, Some((again, _))) => {
                Err(self.source.error(again.span(), Error::new(key, "it is set twice")))
            }
            (Some((_, value)), None) => Ok(match value.get_ref() {
                DeValue::Array(values) => values.to_vec(),
                _ => vec![value.clone()],
            }),
        }
    }

    /// The values of `key`, which may be a list, one value or absent.
    pub fn list<T>(
        &mut self,
        key: &'static str,
        read: impl Fn(&str) -> Result<T>,
    ) -> Result<Vec<T>> {
        let source = self.source;
        let one = |value: Spanned<DeValue<'_>>| {
            let outcome = match value.get_ref() {
                DeValue::String(text) => read(text.trim()),
                DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
                    .map_err(|error| Error::new("the number", error))
                    .and_then(|number| read(&number.to_string())),
                DeValue::Float(number) => read(number.as_str()),
                DeValue::Boolean(switch) => read(&switch.to_string()),
                _ => Err(Error::new("the value", "it is neither text nor a number")),
            };
            let hidden = |error: Error| Error::new(key, masked(&error.to_string()));
            outcome.map_err(|error| source.error(value.span(), hidden(error)))
        };
        self.values(key)?.into_iter().map(one).collect()
    }

    fn only<T>(&self, key: &str, mut values: Vec<T>) -> Result<Option<T>> {
        match values.len() {
            0 | 1 => Ok(values.pop()),
            _ => Err(self.blame(Error::new(key, "it is a list").fix("give one value"))),
        }
    }

    pub fn get<T>(
        &mut self,
        key: &'static str,
        read: impl Fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        let values = self.list(key, read)?;
        self.only(key, values)
    }

    pub fn lacks(&self, key: &str) -> Error {
        // A misspelt key is the likelier cause, and has a line to show.
        let near = |known: &str| {
            !self.asked.contains(&known) && known.get(..3).is_some_and(|it| key.starts_with(it))
        };
        let similar = self.table.keys().find(|known| near(&plain(known.get_ref())));
        let error = Error::new(self.source.path.display(), format!("`{key}` is missing here"));
        self.source.error(similar.map_or(self.span.clone(), Spanned::span), error)
    }

    pub fn require<T>(&mut self, key: &'static str, read: impl Fn(&str) -> Result<T>) -> Result<T> {
        self.get(key, read)?.ok_or_else(|| self.lacks(key))
    }

    /// It is relative to the file.
    pub fn path(&mut self, key: &'static str) -> Result<PathBuf> {
        let folder = self.source.path.parent().unwrap_or(self.source.path);
        self.require(key, |text| Ok(folder.join(text)))
    }

    pub fn sections(&mut self, key: &'static str) -> Result<Vec<Self>> {
        let source = self.source;
        let section = |value: Spanned<DeValue<'text>>| match (value.span(), value.into_inner()) {
            (span, DeValue::Table(table)) => Ok(Section { source, span, table, asked: Vec::new() }),
            (span, _) => Err(source.error(span, Error::new(key, "it is not a table"))),
        };
        self.values(key)?.into_iter().map(section).collect()
    }

    pub fn section(&mut self, key: &'static str) -> Result<Option<Self>> {
        let sections = self.sections(key)?;
        self.only(key, sections)
    }

    pub fn finish(&self) -> Result<()> {
        let is_known = |key: &str| self.asked.contains(&plain(key).as_str());
        self.table.keys().find(|key| !is_known(key.get_ref())).map_or(Ok(()), |key| {
            let error = Error::new(format!("`{}`", masked(key.get_ref())), "it is unknown here");
            Err(self.source.error(key.span(), error.fix(format!("use {}", self.asked.join(", ")))))
        })
    }
}
