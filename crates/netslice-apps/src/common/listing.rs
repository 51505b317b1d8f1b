//! The answer to a command that lists things.

use serde::ser::{Serialize, SerializeMap, Serializer};
use std::fmt;

/// A line for each entry as text, and one named array in JSON.
pub struct Listing<T> {
    name: &'static str,
    entries: Vec<T>,
}

impl<T> Listing<T> {
    pub fn new(name: &'static str, entries: impl IntoIterator<Item = T>) -> Self {
        Listing { name, entries: entries.into_iter().collect() }
    }
}

impl<T: fmt::Display> fmt::Display for Listing<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.entries.iter().try_for_each(|entry| writeln!(out, "{entry}"))
    }
}

impl<T: Serialize> Serialize for Listing<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_map(Some(1))?;
        fields.serialize_entry(self.name, &self.entries)?;
        fields.end()
    }
}
