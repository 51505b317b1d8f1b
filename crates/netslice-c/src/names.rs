//! The names of counters, drop reasons and commands. The runtime wants them to last for ever.

use crate::boundary::{Outcome, Text, require};
use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

const MAX_INTERNED: usize = 10_000;
const MAX_NAMES: usize = 64;
const MAX_NAME_LEN: usize = 32;

/// The one copy of `text` that is kept until the program ends.
pub fn intern(text: &str) -> Outcome<&'static str> {
    static ALL: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = all.get(text) {
        return Ok(known);
    }
    require(all.len() < MAX_INTERNED, "the program has used too many names")?;
    let kept = &*String::from(text).leak();
    all.insert(kept);
    Ok(kept)
}

/// The names that one replica has used. Only the first use of each takes a lock.
#[derive(Default)]
pub struct Names(Vec<&'static str>);

impl Names {
    #[inline]
    pub fn get(&mut self, name: &Text) -> Outcome<&'static str> {
        let name = name.get()?;
        if let Some(known) = self.0.iter().find(|known| **known == name) {
            return Ok(known);
        }
        let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
        require(
            is_plain && (1..=MAX_NAME_LEN).contains(&name.len()),
            "a name has 1 to 32 of a-z, 0-9 and _",
        )?;
        require(self.0.len() < MAX_NAMES, "a stage has at most 64 names")?;
        let kept = intern(name)?;
        self.0.push(kept);
        Ok(kept)
    }
}
