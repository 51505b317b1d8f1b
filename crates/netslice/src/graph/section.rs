//! The one TOML reader, for graph files and for the gateway's site files.
//!
//! Keys match in any letter case, and `-` is the same as `_`. A value reaches its parser as text,
//! as it would from a command line. Every error shows the line that caused it.

use crate::{Error, Result};
use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use zeroize::Zeroizing;

/// Whether a file may hold cryptographic keys.
#[derive(Clone, Copy, PartialEq)]
pub enum Secrecy {
    /// Errors quote the file as it is.
    Public,
    /// Errors show stars in place of anything that could be a key.
    HoldsKeys,
}

/// The file that a [`Section`] is part of.
struct Source {
    path: PathBuf,
    text: Zeroizing<String>,
    secrecy: Secrecy,
}

/// A TOML value. All text is wiped when it is dropped, since it may be a key.
#[derive(Clone)]
pub(super) enum Value {
    Text(Zeroizing<String>),
    /// A number or a boolean, as the text that its parser gets.
    Literal(Zeroizing<String>),
    List(Vec<Spanned<Value>>),
    Table(Vec<Entry>),
    /// A value that no setting takes, with the name of its type.
    Unsupported(&'static str),
}

/// One `key = value` of a table.
#[derive(Clone)]
pub(super) struct Entry {
    pub key: Spanned<String>,
    pub value: Spanned<Value>,
}

/// The form in which keys and type names are compared.
pub(super) fn normalise(key: &str) -> String {
    key.trim().to_lowercase().replace('-', "_")
}

impl Source {
    /// Shows the line of `span` under `error`.
    fn locate(&self, span: Range<usize>, error: Error) -> Error {
        error.at(self.path.display(), &self.redact(&self.text), span)
    }

    fn redact(&self, text: &str) -> String {
        match self.secrecy {
            Secrecy::Public => text.into(),
            Secrecy::HoldsKeys => text.split_inclusive('\n').map(mask_keys).collect(),
        }
    }

    /// Refuses U+FFFD, which stands for bytes that could not be decoded, within `span`.
    /// The line is not quoted, because a damaged key could escape the masking.
    fn check_encoding(&self, span: Range<usize>) -> Result<()> {
        let text = self.text.get(span.clone()).unwrap_or_default();
        let Some(offset) = text.find(char::REPLACEMENT_CHARACTER) else { return Ok(()) };
        let line = 1 + self.text[..span.start + offset].matches('\n').count();
        Err(Error::new(self.path.display(), format!("line {line} is not UTF-8 text"))
            .fix("save it as UTF-8"))
    }

    /// The span of the whole line that has the byte `at`.
    fn line_around(&self, at: usize) -> Range<usize> {
        let (before, after) = self.text.as_bytes().split_at(at.min(self.text.len()));
        let start = before.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        let rest = after.iter().position(|&byte| byte == b'\n').unwrap_or(after.len());
        start..before.len() + rest
    }

    fn parse(&self) -> Result<Vec<Entry>> {
        // TOML allows no NUL. Quoting such a file could show a key with a NUL after each letter.
        if self.text.contains('\0') {
            return Err(Error::new(self.path.display(), "it is not text").fix("save it as UTF-8"));
        }
        match DeTable::parse(&self.text) {
            Ok(table) => self.convert_table(table.into_inner()),
            Err(error) => {
                let span = error.span().unwrap_or_default();
                let line = self.line_around(span.start);
                self.check_encoding(line.clone())?;
                let cause = self.redact(error.message().trim());
                let mut error = Error::new(self.path.display(), cause);
                if let Some(fix) = self.text.get(line).and_then(fix_for_look_alike) {
                    error = error.fix(fix);
                }
                Err(self.locate(span, error))
            }
        }
    }

    /// The entries of `table`, in the order of the file.
    fn convert_table(&self, table: DeTable<'_>) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for (key, value) in table {
            self.check_encoding(key.span())?;
            let key = Spanned::new(key.span(), key.into_inner().into_owned());
            entries.push(Entry { key, value: self.convert(value)? });
        }
        entries.sort_by_key(|entry| entry.key.span().start);
        Ok(entries)
    }

    fn convert(&self, value: Spanned<DeValue<'_>>) -> Result<Spanned<Value>> {
        fn literal(value: impl Display) -> Value {
            Value::Literal(value.to_string().into())
        }
        let span = value.span();
        let value = match value.into_inner() {
            DeValue::String(text) => {
                let text = Zeroizing::new(text.into_owned());
                self.check_encoding(span.clone())?;
                Value::Text(text)
            }
            DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
                .map_or(Value::Unsupported("number of that size"), literal),
            // A hexadecimal key without quotes can look like a float, and must not be rounded.
            DeValue::Float(number) if self.secrecy == Secrecy::HoldsKeys => {
                literal(number.as_str())
            }
            // `1e6` becomes `1000000`, which a parser of integers accepts too.
            DeValue::Float(number) => {
                number.as_str().parse::<f64>().map_or(Value::Unsupported("float"), literal)
            }
            DeValue::Boolean(switch) => literal(switch),
            DeValue::Datetime(_) => Value::Unsupported("datetime"),
            DeValue::Array(items) => {
                let items = items.into_iter().map(|item| self.convert(item));
                Value::List(items.collect::<Result<_>>()?)
            }
            DeValue::Table(table) => Value::Table(self.convert_table(table)?),
        };
        Ok(Spanned::new(span, value))
    }
}

/// Replaces whatever could be a key with stars: any long word of hexadecimal or Base64 digits, and
/// all quoted text on a line that mentions a key. Every byte keeps its offset, so spans stay valid.
fn mask_keys(line: &str) -> String {
    const LONGEST_HARMLESS_WORD: usize = 30;
    let is_key_digit = |letter: char| letter.is_ascii_alphanumeric() || "+/".contains(letter);
    let lowercase = Zeroizing::new(line.to_ascii_lowercase());
    let mentions_key = lowercase.matches("key").count() > lowercase.matches("key_file").count();

    let mut masked = String::with_capacity(line.len());
    let mut is_quoted = false;
    for word in line.split_inclusive(|letter| !is_key_digit(letter)) {
        let is_hidden = (mentions_key && is_quoted) || word.len() > LONGEST_HARMLESS_WORD;
        for letter in word.chars() {
            masked.push(if is_hidden && is_key_digit(letter) { '*' } else { letter });
        }
        is_quoted ^= word.ends_with(['"', '\'']);
    }
    masked
}

/// One table of a TOML file. It remembers the keys that were asked for, so that a misspelt key can
/// be refused with a list of the right ones.
pub struct Section {
    source: Arc<Source>,
    /// The table's heading.
    span: Range<usize>,
    pub(super) entries: Vec<Entry>,
    pub(super) known_keys: Vec<String>,
    /// The value that was read last, or the heading before any.
    pub(super) last_read: Range<usize>,
}

impl Section {
    /// The top table of the file at `path`, whose content is `text`.
    pub fn parse(path: &Path, text: &str, secrecy: Secrecy) -> Result<Self> {
        let source = Source { path: path.into(), text: text.to_owned().into(), secrecy };
        let entries = source.parse()?;
        Ok(Section::new(Arc::new(source), 0..0, entries))
    }

    fn new(source: Arc<Source>, span: Range<usize>, entries: Vec<Entry>) -> Self {
        Section { source, last_read: span.clone(), span, entries, known_keys: Vec::new() }
    }

    /// Shows the line of `span` under `error`.
    pub(super) fn locate(&self, span: Range<usize>, error: Error) -> Error {
        self.source.locate(span, error)
    }

    /// Shows the section's heading under `error`.
    pub fn at_heading(&self, error: Error) -> Error {
        self.locate(self.span.clone(), error)
    }

    /// Reads the value of a key that names a file.
    pub fn file_name(text: &str) -> Result<PathBuf> {
        if text.trim().is_empty() {
            Err(Error::new("a file's name", "it is empty"))
        } else {
            Ok(text.into())
        }
    }

    /// A path that the file gives, which is relative to the file's folder.
    pub fn resolve_path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.source.path.parent().unwrap_or(&self.source.path).join(path)
    }

    /// The items of a list, a single value as a list of one, or nothing if `key` is absent.
    fn values(&mut self, key: &str) -> Result<Vec<Spanned<Value>>> {
        let wanted = normalise(key);
        if !self.known_keys.contains(&wanted) {
            self.known_keys.push(wanted.clone());
        }
        let mut found = self.entries.iter().filter(|it| normalise(it.key.get_ref()) == wanted);
        let Some(Entry { value, .. }) = found.next() else { return Ok(Vec::new()) };
        self.last_read = value.span();
        if let Some(repeat) = found.next() {
            let error = Error::new(key, "it is set twice").fix("keep one");
            return Err(self.locate(repeat.key.span(), error));
        }
        match value.get_ref() {
            Value::List(items) => Ok(items.clone()),
            _ => Ok(vec![value.clone()]),
        }
    }

    fn parse_value<T>(
        &self,
        key: &str,
        value: &Value,
        parse: impl Fn(&str) -> Result<T>,
    ) -> Result<T> {
        let wrong_type = match value {
            Value::Text(text) | Value::Literal(text) => {
                return parse(text.trim()).map_err(|error| match self.source.secrecy {
                    Secrecy::Public => error,
                    // The parser's message may quote the value.
                    Secrecy::HoldsKeys => Error::new(key, self.source.redact(&error.to_string())),
                });
            }
            Value::List(_) => "list of lists",
            Value::Table(_) => "table",
            Value::Unsupported(name) => name,
        };
        Err(Error::new(key, format!("it cannot be a {wrong_type}"))
            .fix("give text in quotes, or a number"))
    }

    fn at_most_one<T>(&self, key: &str, mut values: Vec<T>) -> Result<Option<T>> {
        if values.len() > 1 {
            let error = Error::new(key, "it is a list").fix("give one value");
            return Err(self.locate(self.last_read.clone(), error));
        }
        Ok(values.pop())
    }

    /// The values of `key`, which may be a list, one value or absent.
    pub fn list<T>(&mut self, key: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Vec<T>> {
        let values = self.spanned_list(key, parse)?;
        Ok(values.into_iter().map(Spanned::into_inner).collect())
    }

    /// Like [`list`](Self::list), with each value's place in the file.
    pub(super) fn spanned_list<T>(
        &mut self,
        key: &str,
        parse: impl Fn(&str) -> Result<T>,
    ) -> Result<Vec<Spanned<T>>> {
        let mut parsed = Vec::new();
        for value in self.values(key)? {
            match self.parse_value(key, value.get_ref(), &parse) {
                Ok(item) => parsed.push(Spanned::new(value.span(), item)),
                Err(error) => return Err(self.locate(value.span(), error)),
            }
        }
        Ok(parsed)
    }

    /// The one value of `key`, if the key is there.
    pub fn get<T>(&mut self, key: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
        let values = self.list(key, parse)?;
        self.at_most_one(key, values)
    }

    /// The one value of `key`, which must be there.
    pub fn require<T>(&mut self, key: &str, parse: impl Fn(&str) -> Result<T>) -> Result<T> {
        self.get(key, parse)?.ok_or_else(|| self.missing(key))
    }

    /// The error for an absent `key`. It points at a key that starts alike, if there is one, since
    /// that is probably a misspelling.
    pub fn missing(&self, key: &str) -> Error {
        let starts_alike = |other: &&Spanned<String>| {
            normalise(other.get_ref()).get(..3).is_some_and(|start| key.starts_with(start))
        };
        let span = self.unknown_keys().find(starts_alike).map_or(self.span.clone(), Spanned::span);
        let cause = format!("`{key}` is missing here");
        self.locate(span, Error::new(self.source.path.display(), cause))
    }

    /// Opens `value`, which must be a table, as the section `name`.
    pub(super) fn child(&self, name: &str, value: Spanned<Value>) -> Result<Section> {
        let span = value.span();
        match value.into_inner() {
            Value::Table(entries) => Ok(Section::new(Arc::clone(&self.source), span, entries)),
            _ => Err(self.locate(span, Error::new(name, "it is not a table"))),
        }
    }

    /// The tables of `[[key]]`, or the one table of `[key]`.
    pub fn sections(&mut self, key: &str) -> Result<Vec<Section>> {
        let values = self.values(key)?;
        values.into_iter().map(|value| self.child(key, value)).collect()
    }

    /// The table `[key]`, if it is there.
    pub fn section(&mut self, key: &str) -> Result<Option<Section>> {
        let sections = self.sections(key)?;
        self.at_most_one(key, sections)
    }

    /// The keys that nobody has asked for yet.
    pub(super) fn unknown_keys(&self) -> impl Iterator<Item = &Spanned<String>> {
        let keys = self.entries.iter().map(|entry| &entry.key);
        keys.filter(|key| !self.known_keys.contains(&normalise(key.get_ref())))
    }

    /// Refuses a key that nobody has asked for. Call it after reading all keys.
    pub fn refuse_unknown_keys(&self) -> Result<()> {
        let Some(key) = self.unknown_keys().next() else { return Ok(()) };
        let name = format!("`{}`", self.source.redact(key.get_ref()));
        let error = Error::new(name, "it is unknown here")
            .fix(format!("use {}", self.known_keys.join(", ")));
        Err(self.locate(key.span(), error))
    }
}

/// Text from a web page or a word processor can have characters that only look like TOML's own.
fn fix_for_look_alike(line: &str) -> Option<&'static str> {
    line.chars().find_map(|letter| match letter {
        '\u{a0}' | '\u{2000}'..='\u{200d}' | '\u{202f}' | '\u{2060}' | '\u{3000}' | '\u{feff}' => {
            Some("the line has a no-break or other special space, so type its spaces again")
        }
        '\u{2018}'..='\u{201f}' => Some("the line has typographic quotes, so type straight ones"),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_syntax_error_names_characters_that_only_look_right() {
        let message = |text: &str| {
            let outcome = Section::parse(Path::new("site.toml"), text, Secrecy::HoldsKeys);
            outcome.err().map(|error| error.to_string()).unwrap_or_default()
        };
        for text in ["lan =\u{a0}'eth0'", "\u{a0}lan = 'eth0'", "lan\u{200b} = 'eth0'"] {
            assert!(message(text).contains("special space"), "{text}: {}", message(text));
        }
        for text in ["lan = \u{201c}eth0\u{201d}", "lan = \"eth0\u{201d}\nwan = 'eth1'"] {
            assert!(message(text).contains("typographic quotes"), "{text}: {}", message(text));
        }
        assert_eq!(message("name = '\u{201c}a\u{a0}b\u{201d}'"), "");
        let on_another_line = message("# a\u{a0}comment\nlan = eth0");
        assert!(on_another_line.contains("site.toml:2") && !on_another_line.contains("special"));
    }
}
