//! The settings of an emulated link. Flags, graph keys and `ctl set` all come from [`KEYS`].

use crate::common::tool::limit;
use clap::{Arg, ArgMatches, Command};
use netslice::units::{self, Rate, si};
use netslice::{Error, Result};
use std::fmt;
use std::time::Duration;

const MAX_TIME: Duration = Duration::from_secs(3600);

/// An emulated link. The default is a perfect one.
#[derive(Clone, Debug, PartialEq, clap::Args)]
#[command(
    after_help = "Each value is for both directions. Two with a comma, such as --loss 1%,0, \
    are for the frames\nfrom the first port and for those from the second."
)]
#[non_exhaustive]
pub struct Settings {
    #[command(flatten)]
    pub(super) directions: BothDirections,

    /// The random seed, which decides the frames that are lost, reordered or damaged
    #[arg(long, value_name = "N", default_value = "1")]
    pub seed: u64,

    /// The most frames on their way in each direction; each takes 2.5 KiB
    #[arg(long, value_name = "FRAMES", default_value = "25k", value_parser = limit)]
    pub limit: usize,
}

impl Default for Settings {
    fn default() -> Self {
        netslice::graph::defaults()
    }
}

/// What one direction does to its frames. [`KEYS`] describes the fields and has their defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Impairments {
    pub delay: Duration,
    pub jitter: Duration,
    pub unordered: bool,
    pub rate: Option<Rate>,
    /// `None` follows the rate. See [`Impairments::queue`].
    pub queue: Option<Duration>,
    pub loss: f64,
    pub burst: u64,
    pub reorder: f64,
    pub reorder_by: Duration,
    pub duplicate: f64,
    pub corrupt: f64,
}

impl Impairments {
    /// How long a frame may wait for the bottleneck. On a slow link the default has room for a few
    /// frames, or the fragments of one datagram would crowd each other out.
    pub fn queue(&self) -> Duration {
        const USUAL: Duration = Duration::from_millis(50);
        const FRAMES: f64 = 4.0;
        const FRAME_BITS: f64 = 8.0 * 1518.0;
        let seconds = match self.rate {
            None => 0.0,
            Some(Rate::Packets(rate)) => FRAMES / rate,
            Some(Rate::Bits(rate)) => FRAMES * FRAME_BITS / rate,
        };
        let for_frames = || Duration::try_from_secs_f64(seconds).unwrap_or(MAX_TIME);
        self.queue.unwrap_or_else(|| for_frames().clamp(USUAL, MAX_TIME))
    }
}

/// A setting that each direction has, and that can change while the link runs.
struct Key {
    flag: &'static str,
    /// `None` for a switch.
    value_name: Option<&'static str>,
    help: &'static str,
    /// `None` leaves the impairment off.
    default: Option<&'static str>,
    read: fn(&mut Impairments, &str) -> Result<()>,
    /// Gives text that `read` takes.
    show: fn(&Impairments) -> String,
}

/// Declares the [`Key`] of a field of [`Impairments`], whose values are of a [`Value`] type.
macro_rules! key {
    ($field:ident, $flag:literal, $value:ty, $default:expr, $help:literal) => {
        Key {
            flag: $flag,
            value_name: <$value>::NAME,
            help: $help,
            default: $default,
            read: |impairments, text| {
                impairments.$field = <$value>::read(text)?;
                Ok(())
            },
            show: |impairments| <$value>::show(impairments.$field),
        }
    };
}

static KEYS: [Key; 11] = [
    key!(delay, "delay", Span, None, "The one-way delay"),
    key!(jitter, "jitter", Span, None, "Vary the delay evenly by up to this much, either way"),
    key!(unordered, "unordered", OnOff, None, "Let jitter change the order of frames"),
    key!(rate, "rate", Bottleneck, None, "The bottleneck, such as 100Mbit"),
    Key {
        flag: "queue",
        value_name: Span::NAME,
        help: "How long a frame may wait for the bottleneck [default: 50ms, or the time of 4 full frames]",
        default: None,
        read: |impairments, text| {
            impairments.queue = Some(Span::read(text)?);
            Ok(())
        },
        show: |impairments| Span::show(impairments.queue()),
    },
    key!(loss, "loss", Probability, None, "The frames to lose, such as 1%"),
    key!(burst, "burst", BurstLength, Some("1"), "Lose them this many in a row"),
    key!(
        reorder,
        "reorder",
        Probability,
        None,
        "The frames to hold back, so that others overtake them"
    ),
    key!(reorder_by, "reorder-by", Span, Some("3ms"), "For how long"),
    key!(duplicate, "duplicate", Probability, None, "The frames to deliver twice"),
    key!(corrupt, "corrupt", Probability, None, "The frames to flip a bit in"),
];

/// The keys that can change while the link runs.
pub(super) fn live_keys() -> [&'static str; KEYS.len()] {
    KEYS.each_ref().map(|key| key.flag)
}

impl Key {
    /// The name in a graph's file and for `ctl`.
    fn name(&self) -> String {
        self.flag.replace('-', "_")
    }

    fn arg(&'static self) -> Arg {
        // The value is checked here, so that an error names its flag or its line.
        let check = |text: &str| -> Result<String> {
            BothDirections::default().set(self, text)?;
            Ok(text.into())
        };
        let arg = Arg::new(self.flag).long(self.flag).help(self.help).value_parser(check);
        match self.value_name {
            Some(name) => arg.value_name(name).default_value(self.default),
            None => arg.num_args(0).default_missing_value("true"),
        }
    }
}

/// The impairments of the frames from input 0, and of those from input 1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct BothDirections(pub [Impairments; 2]);

impl BothDirections {
    /// `text` is one value for both directions, or two with a comma. After an error nothing has changed.
    fn set(&mut self, key: &Key, text: &str) -> Result<()> {
        let (forth, back) = text.split_once(',').unwrap_or((text, text));
        // `1,000` may be meant as a thousand.
        if key.flag == "burst" && text.contains(',') && back.starts_with('0') {
            return refuse(text, "that is ambiguous", "write a number without a comma");
        }
        let mut changed = self.0;
        (key.read)(&mut changed[0], forth.trim())?;
        (key.read)(&mut changed[1], back.trim())?;
        self.0 = changed;
        Ok(())
    }

    fn values(&self, key: &Key) -> [String; 2] {
        self.0.each_ref().map(key.show)
    }
}

impl clap::Args for BothDirections {
    fn augment_args(command: Command) -> Command {
        command.args(KEYS.iter().map(Key::arg))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for BothDirections {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut directions = Self::default();
        directions.update_from_arg_matches(matches)?;
        Ok(directions)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for key in &KEYS {
            if let Some(text) = matches.get_one::<String>(key.flag) {
                let invalid = |error| clap::Error::raw(clap::error::ErrorKind::InvalidValue, error);
                self.set(key, text).map_err(invalid)?;
            }
        }
        Ok(())
    }
}

impl Settings {
    /// Sets both directions, as in `set("delay", "50ms")`. With `"1%,0"` the first value is for the
    /// frames from input 0, and the second for those from input 1. After an error nothing has changed.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let name = key.to_lowercase().replace('-', "_");
        let Some(key) = KEYS.iter().find(|key| key.name() == name) else {
            let fix = format!("choose from {}", KEYS.each_ref().map(Key::name).join(", "));
            return refuse(&name, "a link has no such setting", &fix);
        };
        self.directions.set(key, value)
    }
}

/// A line for each key, with a value that `set` takes.
impl fmt::Display for Settings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for key in &KEYS {
            let [forth, back] = self.directions.values(key);
            if forth == back {
                writeln!(out, "{} {forth}", key.name())?;
            } else {
                writeln!(out, "{} {forth},{back}", key.name())?;
            }
        }
        Ok(())
    }
}

/// Each key with its two values, as `set` takes them: from the first port, and back.
impl serde::Serialize for Settings {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(KEYS.iter().map(|key| (key.name(), self.directions.values(key))))
    }
}

fn refuse<T>(text: &str, cause: &str, fix: &str) -> Result<T> {
    Err(Error::new(format!("`{text}`"), cause).fix(fix))
}

/// How one kind of value is written.
trait Value {
    type Parsed;
    /// The placeholder in `--help`, or `None` for a switch.
    const NAME: Option<&str>;
    fn read(text: &str) -> Result<Self::Parsed>;
    fn show(value: Self::Parsed) -> String;
}

struct Span;

impl Value for Span {
    type Parsed = Duration;
    const NAME: Option<&str> = Some("TIME");

    fn read(text: &str) -> Result<Duration> {
        let time = units::duration(text)?;
        if time > MAX_TIME {
            return refuse(text, "too long", "use up to an hour");
        }
        Ok(time)
    }

    fn show(time: Duration) -> String {
        format!("{}ms", time.as_nanos() as f64 / 1e6)
    }
}

struct OnOff;

impl Value for OnOff {
    type Parsed = bool;
    const NAME: Option<&str> = None;

    fn read(text: &str) -> Result<bool> {
        match text.to_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" => Ok(false),
            _ => refuse(text, "that is no switch", "use true or false"),
        }
    }

    fn show(is_on: bool) -> String {
        is_on.to_string()
    }
}

struct Bottleneck;

impl Value for Bottleneck {
    type Parsed = Option<Rate>;
    const NAME: Option<&str> = Some("RATE");

    fn read(text: &str) -> Result<Option<Rate>> {
        match text.to_lowercase().as_str() {
            "off" | "none" => Ok(None),
            _ => text.parse().map(Some),
        }
    }

    fn show(rate: Option<Rate>) -> String {
        match rate {
            None => "off".into(),
            Some(Rate::Packets(rate)) => si(rate, "pps").replace(' ', ""),
            Some(Rate::Bits(rate)) => si(rate, "bit").replace(' ', ""),
        }
    }
}

struct Probability;

impl Value for Probability {
    type Parsed = f64;
    const NAME: Option<&str> = Some("SHARE");

    fn read(text: &str) -> Result<f64> {
        units::fraction(text)
    }

    fn show(share: f64) -> String {
        format!("{}%", (share * 1e10).round() / 1e8)
    }
}

struct BurstLength;

impl Value for BurstLength {
    type Parsed = u64;
    const NAME: Option<&str> = Some("FRAMES");

    fn read(text: &str) -> Result<u64> {
        match units::count(text)? {
            0 => refuse(text, "a burst has at least one frame", "use 1 or more"),
            frames => Ok(frames),
        }
    }

    fn show(frames: u64) -> String {
        frames.to_string()
    }
}
