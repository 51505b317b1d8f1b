//! The detector's settings. Each field is a flag of `netslice ids` and a key of a graph's service.

use crate::common::offload::OffloadMode;
use clap::{Args, FromArgMatches};
use netslice::{Error, Result, units};
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// How the detector is attached to the traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// The detector reads from a file or another program, and waits for a slow log.
    #[default]
    Offline,
    /// The detector gets copies of all that a device receives and sends: a passive IDS.
    Watch,
    /// The detector forwards between two ports, and can drop: an IPS.
    Inline,
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_lowercase().as_str() {
            "watch" => Ok(Mode::Watch),
            "inline" => Ok(Mode::Inline),
            "offline" => Ok(Mode::Offline),
            other => Err(Error::new(format!("`{other}`"), "that is no mode")
                .fix("use watch, inline or offline")),
        }
    }
}

/// How alerts are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Format {
    /// JSON lines, as in Suricata's eve.json
    #[value(alias = "json")]
    Eve,
    /// One line of text
    #[value(alias = "fast")]
    Text,
}

/// What can be logged besides alerts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Event {
    /// Each flow, when it ends
    Flow,
    /// Each DNS query and answer
    Dns,
    /// Each HTTP request, with its response
    Http,
    /// Each TLS handshake
    Tls,
}

/// The settings of a detector. Start from the default, and set fields.
#[derive(Clone, Debug, Args)]
#[non_exhaustive]
pub struct Settings {
    /// How the detector is attached. This has no flag, because the tool's ports decide it.
    #[arg(skip)]
    pub mode: Mode,

    /// A file of Snort or Suricata rules, also as .gz or .tar.gz, or a folder of *.rules; SIGHUP reads them again
    #[arg(long, value_name = "FILE", required_unless_present = "patterns")]
    pub rules: Vec<PathBuf>,

    /// A file with one signature in each line, such as GET|20|/secret
    #[arg(long, value_name = "FILE")]
    pub patterns: Vec<PathBuf>,

    /// Set a variable, as in HOME_NET=[10.0.0.0/8,192.168.0.0/16]
    #[allow(rustdoc::broken_intra_doc_links, reason = "the brackets are part of the help")]
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    pub var: Vec<(String, String)>,

    /// Append alerts to this file, which SIGHUP opens again [default: standard output]
    #[arg(long, value_name = "FILE")]
    pub alerts: Option<PathBuf>,

    /// Send alerts to syslog, or with --syslog=SOCKET to that one
    #[arg(long, value_name = "SOCKET", conflicts_with = "alerts")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "/dev/log")]
    pub syslog: Option<PathBuf>,

    /// [default: eve with --alerts, --packet or --events, else text]
    #[arg(long, value_enum)]
    pub format: Option<Format>,

    /// Rename the file to FILE.1, and so on, before it passes this size
    #[arg(long, value_name = "SIZE", requires = "alerts", value_parser = units::bytes)]
    pub rotate_size: Option<u64>,

    /// How many renamed files to keep [default: all]
    #[arg(long, value_name = "N", requires = "rotate_size")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub keep: Option<u32>,

    /// Show the packet's payload in each alert: 256 bytes as text, and in EVE 4 KiB in base64
    #[arg(long)]
    pub payload: bool,

    /// Add the packet to each EVE alert, in base64
    #[arg(long)]
    pub packet: bool,

    /// Also log these events, in EVE
    #[arg(long, value_enum, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    pub events: Vec<Event>,

    /// Leave out packets with a wrong checksum; inline they are dropped in any case
    #[arg(long)]
    pub verify_checksums: bool,

    /// Do not look for port scans
    #[arg(long)]
    pub no_port_scans: bool,

    /// The most flows that each replica follows
    #[arg(long, value_name = "N", default_value = "400k", value_parser = units::count)]
    pub max_flows: u64,

    /// The most memory for the recent bytes of all streams
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = units::bytes)]
    pub stream_memory: u64,

    /// Inline, pass what cannot be inspected, and do not drop it
    #[arg(long)]
    pub fail_open: bool,

    /// Inline, let the kernel forward the rest of a flow that a rule has passed, or that TLS encrypts
    #[arg(long)]
    pub bypass: bool,

    /// Inline, whether the kernel may take over the flows that are blocked or bypassed
    #[arg(long, value_enum, value_name = "WHERE", default_value = "auto", ignore_case = true)]
    pub offload: OffloadMode,
}

fn assignment(text: &str) -> Result<(String, String)> {
    let Some((name, value)) = text.split_once('=') else {
        return Err(Error::new(format!("`{text}`"), "it has no `=`")
            .fix("write it like HOME_NET=10.0.0.0/8"));
    };
    Ok((name.into(), value.into()))
}

impl Default for Settings {
    /// The defaults of the flags, with no rule files.
    fn default() -> Self {
        let command = Self::augment_args(clap::Command::new("ids")).ignore_errors(true);
        Self::from_arg_matches(&command.get_matches_from(["ids"])).expect("the defaults are valid")
    }
}

impl Settings {
    /// Whether traffic that cannot be inspected is dropped.
    #[inline]
    pub(super) fn fails_closed(&self) -> bool {
        self.mode == Mode::Inline && !self.fail_open
    }

    pub(super) fn alert_format(&self) -> Format {
        let needs_eve = self.packet || !self.events.is_empty();
        let default = if self.alerts.is_some() || needs_eve { Format::Eve } else { Format::Text };
        self.format.unwrap_or(default)
    }

    /// The file for alerts, unless they go to syslog or to standard output, which `-` names.
    pub(super) fn alert_file(&self) -> Option<&Path> {
        self.alerts.as_deref().filter(|path| *path != Path::new("-"))
    }
}
