//! Reading a graph's file again while it runs, and giving its stages the settings that have changed.
//!
//! The new file is compared with the old one key by key, and no stage or service is made again. All
//! changes are checked before the first is applied.

use super::file::{Parts, read_file};
use super::section::{Entry, Value, normalise};
use super::{Services, Settings};
use crate::{Error, Result};
use std::path::PathBuf;

const RESTART: &str = "check the file with --check, and restart";
const MAPPING_KEYS: [&str; 3] = ["cpus", "replicas", "spread"];

/// Applies settings that have been checked.
pub(super) type Change = Box<dyn FnOnce() -> Result<()>>;
/// Reads and checks a stage's new settings.
pub(super) type Prepare = Box<dyn Fn(&mut Settings) -> Result<Change> + Send>;

/// The keys of a stage that can change while it runs. See [`Settings::on_reload`].
pub(super) struct LiveKeys {
    pub keys: Vec<String>,
    pub prepare: Prepare,
}

/// The file that a running graph came from.
pub(crate) struct Reloader {
    pub path: PathBuf,
    /// The file as it was when it was last taken.
    pub(super) running: Parts,
    /// By the name of the stage.
    pub(super) stages: Vec<(String, LiveKeys)>,
}

impl Reloader {
    /// Returns the names of the stages whose settings have changed.
    pub fn reload(&mut self) -> Result<Vec<String>> {
        let new = Parts::parse(&self.path, &read_file(&self.path)?)?;
        self.refuse_other_structure(&new)?;
        let mut changes = Vec::new();
        for stage in &new.stages {
            if let Some(change) = self.prepare(&new, stage)? {
                changes.push((stage.key.get_ref().clone(), change));
            }
        }
        let mut names = Vec::new();
        for (name, change) in changes {
            change()?;
            names.push(name);
        }
        self.running = new;
        Ok(names)
    }

    /// Refuses a change to anything but the keys of the stages.
    fn refuse_other_structure(&self, new: &Parts) -> Result<()> {
        let old = &self.running;
        let chains = |parts: &Parts| -> Vec<String> {
            parts.links.iter().map(|link| link.get_ref().to_lowercase().replace(' ', "")).collect()
        };
        if chains(old) != chains(new) {
            return Err(Error::new(self.path.display(), "its links have changed").fix(RESTART));
        }
        let is_in = |entry: &Entry, entries| find(entries, entry).is_some();
        let added_or_removed = |old, new| {
            let mut all = <[Entry]>::iter(old).chain(new);
            all.find(|entry| !is_in(entry, old) || !is_in(entry, new))
        };
        let changed = [
            ("port", differences(&old.ports, &new.ports).first().copied()),
            ("service", differences(&old.services, &new.services).first().copied()),
            ("stage", added_or_removed(&old.stages, &new.stages)),
        ];
        for (kind, entry) in changed {
            let Some(entry) = entry else { continue };
            let thing = format!("the {kind} `{}`", entry.key.get_ref());
            let cause = format!("it is not the same in {} as at the start", self.path.display());
            return Err(Error::new(thing, cause).fix(RESTART));
        }
        Ok(())
    }

    /// The change for one stage of the `new` file, unless its keys are as they were.
    fn prepare(&self, new: &Parts, stage: &Entry) -> Result<Option<Change>> {
        let name = stage.key.get_ref();
        let section = new.file.child(name, stage.value.clone())?;
        let old_keys = match find(&self.running.stages, stage).map(|old| old.value.get_ref()) {
            Some(Value::Table(entries)) => &entries[..],
            _ => &[],
        };
        let changed = differences(old_keys, &section.entries);
        if changed.is_empty() {
            return Ok(None);
        }
        let live = self.stages.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        let live = live.map(|(_, live)| live);
        let live_keys = live.map_or(&[][..], |live| &live.keys);
        let is_fixed = |entry: &&Entry| !live_keys.contains(&normalise(entry.key.get_ref()));
        if let Some(fixed) = changed.into_iter().find(is_fixed) {
            let place = find(&section.entries, fixed).unwrap_or(stage).key.span();
            return Err(new.file.locate(place, fixed_key(name, fixed.key.get_ref(), live_keys)));
        }
        let Some(live) = live else { return Ok(None) };
        let mut settings = Settings::new(stage.key.clone(), section, Services::default());
        settings.read(&live.prepare).map(Some)
    }
}

fn fixed_key(stage: &str, key: &str, live_keys: &[String]) -> Error {
    let error = Error::new(stage, format!("a reload cannot change `{key}`"));
    if MAPPING_KEYS.contains(&normalise(key).as_str()) {
        error.fix(format!("use `netslice ctl map {stage}`, or restart"))
    } else if live_keys.is_empty() {
        error.fix(RESTART)
    } else {
        error.fix(format!("it can change {}; for the rest, {RESTART}", live_keys.join(", ")))
    }
}

/// The entry that has the key of `wanted`.
fn find<'a>(entries: &'a [Entry], wanted: &Entry) -> Option<&'a Entry> {
    let wanted = normalise(wanted.key.get_ref());
    entries.iter().find(|entry| normalise(entry.key.get_ref()) == wanted)
}

/// The entries that only one of the tables has, or has with that value.
fn differences<'a>(old: &'a [Entry], new: &'a [Entry]) -> Vec<&'a Entry> {
    let is_among = |entries, entry: &Entry| {
        find(entries, entry).is_some_and(|it| is_same(it.value.get_ref(), entry.value.get_ref()))
    };
    let changed = new.iter().filter(|entry| !is_among(old, entry));
    changed.chain(old.iter().filter(|entry| find(new, entry).is_none())).collect()
}

/// Whether a reader of settings would get the same from both.
fn is_same(left: &Value, right: &Value) -> bool {
    match (left, right) {
        (Value::Text(left) | Value::Literal(left), Value::Text(right) | Value::Literal(right)) => {
            left.trim() == right.trim()
        }
        (Value::Table(left), Value::Table(right)) => differences(left, right).is_empty(),
        (Value::List(left), Value::List(right)) => {
            let mut pairs = left.iter().zip(right);
            left.len() == right.len() && pairs.all(|(a, b)| is_same(a.get_ref(), b.get_ref()))
        }
        (Value::List(list), single) | (single, Value::List(list)) => {
            matches!(&list[..], [only] if is_same(only.get_ref(), single))
        }
        _ => false,
    }
}
