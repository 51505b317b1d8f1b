//! What a link does to its frames. Flags, a graph's file and `ctl` all set it by the same names.

use netslice::units::{self, Rate, si};
use netslice::{Error, Result};
use std::fmt;
use std::time::Duration;

const LONGEST: Duration = Duration::from_secs(3600);

/// One direction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Way {
    pub delay: Duration,
    pub jitter: Duration,
    pub unordered: bool,
    pub rate: Option<Rate>,
    pub queue: Duration,
    pub loss: f64,
    pub burst: u64,
    pub reorder: f64,
    pub reorder_by: Duration,
    pub duplicate: f64,
    pub corrupt: f64,
}

/// A link. It starts as a perfect one.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    pub(super) ways: [Way; 2],
    /// Chooses the frames that things happen to.
    pub seed: u64,
    /// The most frames that are on their way in each direction.
    pub limit: usize,
}

impl Default for Settings {
    fn default() -> Self {
        let way = Way {
            delay: Duration::ZERO,
            jitter: Duration::ZERO,
            unordered: false,
            rate: None,
            queue: Duration::from_millis(50),
            loss: 0.0,
            burst: 1,
            reorder: 0.0,
            reorder_by: Duration::from_millis(3),
            duplicate: 0.0,
            corrupt: 0.0,
        };
        Settings { ways: [way; 2], seed: 1, limit: 25_000 }
    }
}

fn refuse<T>(text: &str, cause: &str, fix: &str) -> Result<T> {
    Err(Error::new(format!("`{text}`"), cause).fix(fix))
}

fn time(text: &str) -> Result<Duration> {
    match units::duration(text)? {
        time if time <= LONGEST => Ok(time),
        _ => refuse(text, "too long", "use up to an hour"),
    }
}

impl Way {
    fn set(&mut self, key: &str, text: &str) -> Result<()> {
        let word = text.to_lowercase();
        match (key, word.as_str()) {
            ("delay", _) => self.delay = time(text)?,
            ("jitter", _) => self.jitter = time(text)?,
            ("unordered", "true" | "yes" | "on") => self.unordered = true,
            ("unordered", "false" | "no" | "off") => self.unordered = false,
            ("unordered", _) => return refuse(text, "that is no switch", "use true or false"),
            ("rate", "off" | "none") => self.rate = None,
            ("rate", _) => self.rate = Some(text.parse()?),
            ("queue", _) => self.queue = time(text)?,
            ("loss", _) => self.loss = units::fraction(text)?,
            ("burst", _) => match units::count(text)? {
                0 => return refuse(text, "a burst has at least one frame", "use 1 or more"),
                frames => self.burst = frames,
            },
            ("reorder", _) => self.reorder = units::fraction(text)?,
            ("reorder_by", _) => self.reorder_by = time(text)?,
            ("duplicate", _) => self.duplicate = units::fraction(text)?,
            ("corrupt", _) => self.corrupt = units::fraction(text)?,
            _ => {
                let fix = format!("choose from {}", Settings::KEYS.join(", "));
                return refuse(key, "a link has no such setting", &fix);
            }
        }
        Ok(())
    }

    /// In the order of [`Settings::KEYS`].
    fn values(&self) -> [String; Settings::KEYS.len()] {
        let time = |time: Duration| format!("{}ms", time.as_nanos() as f64 / 1e6);
        let share = |share: f64| format!("{}%", (share * 1e10).round() / 1e8);
        let rate = |rate| match rate {
            Rate::Packets(rate) => si(rate, "pps").replace(' ', ""),
            Rate::Bits(rate) => si(rate, "bit").replace(' ', ""),
        };
        [
            time(self.delay),
            time(self.jitter),
            self.unordered.to_string(),
            self.rate.map_or("off".into(), rate),
            time(self.queue),
            share(self.loss),
            self.burst.to_string(),
            share(self.reorder),
            time(self.reorder_by),
            share(self.duplicate),
            share(self.corrupt),
        ]
    }
}

impl Settings {
    /// The names that [`set`](Self::set) takes. `docs/wan.md` explains them.
    pub(crate) const KEYS: &[&str] = &[
        "delay",
        "jitter",
        "unordered",
        "rate",
        "queue",
        "loss",
        "burst",
        "reorder",
        "reorder_by",
        "duplicate",
        "corrupt",
    ];

    /// Sets both directions, as in `set("delay", "50ms")`. With `"1%,0"` the first value is for the
    /// frames from input 0, and the second for those from input 1. After an error nothing has changed.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let key = key.to_lowercase().replace('-', "_");
        let mut ways = self.ways;
        let (forth, back) = value.split_once(',').unwrap_or((value, value));
        if key == "burst" && value.contains(',') && back.starts_with('0') {
            return refuse(value, "that is ambiguous", "write a number without a comma");
        }
        ways[0].set(&key, forth.trim())?;
        ways[1].set(&key, back.trim())?;
        self.ways = ways;
        Ok(())
    }
}

/// A line for each key, with a value that `set` takes.
impl fmt::Display for Settings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [forth, back] = self.ways.map(|way| way.values());
        Self::KEYS.iter().zip(forth.iter().zip(&back)).try_for_each(|(key, (forth, back))| {
            if forth == back {
                writeln!(out, "{key} {forth}")
            } else {
                writeln!(out, "{key} {forth},{back}")
            }
        })
    }
}

/// Each key with its two values, as `set` takes them: from the first port, and back.
impl serde::Serialize for Settings {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let [forth, back] = self.ways.map(|way| way.values());
        serializer.collect_map(Self::KEYS.iter().zip(forth.iter().zip(&back)))
    }
}
