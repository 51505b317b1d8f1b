//! The one spelling of a port: `KIND:NAME[,key=value…]`.

use super::Cable;
use super::pcap::FileSpec;
use super::peer::PeerSpec;
use super::source::{Body, Feed};
use crate::files::FileUse;
use crate::{Error, Frame, Result, units};
use netslice_wire::capture::{Format, MAX_RECORD};
use std::net::IpAddr;
use std::num::NonZero;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, str::FromStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// A bare device name.
    Best,
    Xdp,
    Packet,
    Tap,
    Host,
    Pcap,
    Null,
    Pipe,
    Memif,
    Channel,
    /// The holder's end of the channels of another port.
    Share,
    Source,
    Simulated,
}

impl Kind {
    fn named(prefix: &str) -> Option<Self> {
        Some(match prefix.trim().to_lowercase().as_str() {
            "xdp" => Kind::Xdp,
            "packet" => Kind::Packet,
            "tap" => Kind::Tap,
            "host" => Kind::Host,
            "pcap" => Kind::Pcap,
            "null" => Kind::Null,
            "pipe" => Kind::Pipe,
            "memif" => Kind::Memif,
            "channel" => Kind::Channel,
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum XdpMode {
    ZeroCopy,
    Copy,
    Generic,
}

impl XdpMode {
    const ALL: [XdpMode; 3] = [XdpMode::ZeroCopy, XdpMode::Copy, XdpMode::Generic];

    pub fn name(self) -> &'static str {
        match self {
            XdpMode::ZeroCopy => "zero-copy",
            XdpMode::Copy => "copy",
            XdpMode::Generic => "generic",
        }
    }
}

/// The name of a port, such as `eth0`, `xdp:eth0,mode=copy` or `null:`. See `docs/ports.md`.
#[derive(Clone)]
pub struct PortSpec {
    text: String,
    pub(super) kind: Kind,
    pub(super) name: String,
    pub(super) mode: Option<XdpMode>,
    pub(super) ring: Option<usize>,
    pub(super) busy_poll: bool,
    pub(super) promiscuous: bool,
    pub(super) filter: Option<String>,
    pub(super) claim: Option<String>,
    pub(super) addresses: Vec<IpAddr>,
    pub(super) mac: Option<netslice_wire::Mac>,
    pub(super) file: FileSpec,
    pub(super) peer: PeerSpec,
    pub(super) source: Option<Body>,
    pub(super) cable: Option<Arc<Cable>>,
    pub(super) namespace: Option<crate::kernel::Namespace>,
    pub(super) size: usize,
    pub(super) flows: usize,
    pub(super) frames: Option<Arc<[Vec<u8>]>>,
}

impl PortSpec {
    /// A `null:` port that receives `frames`, in order and over and over. With none it is silent.
    pub fn null(frames: impl IntoIterator<Item = Vec<u8>>) -> Self {
        PortSpec {
            frames: Some(frames.into_iter().collect()),
            ..Self::new("null:", Kind::Null, "")
        }
    }

    /// A port that receives what `run` sends to its [`Feed`]. `run` gets a thread of its own, and may
    /// block. Like a file it loses nothing, and the run ends when it returns.
    ///
    /// ```
    /// let ten = netslice::PortSpec::source("ten", |feed| (0..10).try_for_each(|_| feed.send(&[0; 60])));
    /// let graph = netslice::Graph::new().port("ten", ten).port("out", "null:".parse()?);
    /// let finished = graph.link("ten -> out").start(&Default::default())?.wait()?;
    /// assert_eq!(finished.summary.account.sent, 10);
    /// # Ok::<(), netslice::Error>(())
    /// ```
    pub fn source(name: &str, run: impl FnOnce(&mut Feed) -> Result<()> + Send + 'static) -> Self {
        let source: Body = Arc::new(Mutex::new(Some(Box::new(run))));
        PortSpec { source: Some(source), ..Self::new(name, Kind::Source, name) }
    }

    /// A port of a harness that has no real counterpart.
    pub(crate) fn simulated(name: &str, cable: Arc<Cable>) -> Self {
        let mac = cable.settings.mac;
        PortSpec { cable: Some(cable), mac, ..Self::new(name, Kind::Simulated, name) }
    }

    /// The port of a harness that stands in for this one. It keeps its name, `filter=` and `addr=`.
    pub(crate) fn replaced_by(&self, cable: Arc<Cable>) -> Self {
        PortSpec {
            filter: self.filter.clone(),
            addresses: self.addresses.clone(),
            ..Self::simulated(&self.text, cable)
        }
    }

    /// The address of its `mac=`.
    pub(crate) fn mac(&self) -> Option<netslice_wire::Mac> {
        self.mac
    }

    /// The port for the channels that this one offers with `share=`.
    pub(crate) fn hub(&self) -> Option<Self> {
        let path = self.peer.share.as_ref()?.display().to_string();
        let peer = PeerSpec { share: None, ..self.peer.clone() };
        Some(PortSpec { peer, ..Self::new(&format!("share:{path}"), Kind::Share, &path) })
    }

    fn new(text: &str, kind: Kind, name: &str) -> Self {
        PortSpec {
            text: without_secret(text),
            kind,
            name: name.into(),
            mode: None,
            ring: None,
            busy_poll: false,
            promiscuous: true,
            filter: None,
            claim: None,
            addresses: Vec::new(),
            mac: None,
            file: FileSpec::default(),
            peer: PeerSpec::default(),
            source: None,
            cable: None,
            namespace: None,
            size: 64,
            flows: 1,
            frames: None,
        }
    }

    /// A `pcap:` port that reads `path`, whatever characters it has. `-` is a standard stream.
    pub fn pcap(path: impl Into<PathBuf>) -> Self {
        let file = FileSpec { path: path.into(), ..FileSpec::default() };
        PortSpec {
            file: file.clone(),
            ..Self::new(&format!("pcap:{}", file.path.display()), Kind::Pcap, "")
        }
    }

    /// Sets an option as `,key=value` would, but leaves the port's name as it is.
    pub fn with(mut self, key: &str, value: impl fmt::Display) -> Result<Self> {
        self.set(key, &value.to_string()).map(|()| self)
    }

    /// Has a `tap:` made in `namespace`. It then has one queue, and its MTU and state are not followed.
    pub fn inside(self, namespace: &crate::kernel::Namespace) -> Result<Self> {
        match self.kind {
            Kind::Tap => Ok(PortSpec { namespace: Some(namespace.clone()), ..self }),
            _ => Err(Error::new(&self, "only a tap: can be in another namespace")),
        }
    }

    /// Whether `text` starts with a kind of port, such as `xdp:`. A device's name, or one that another
    /// library gives a meaning to, does not.
    pub fn has_kind(text: &str) -> bool {
        text.split_once(':').is_some_and(|(kind, _)| Kind::named(kind).is_some())
    }

    /// The existing network device that this port uses, if any.
    pub fn device(&self) -> Option<&str> {
        matches!(self.kind, Kind::Best | Kind::Xdp | Kind::Packet | Kind::Host)
            .then_some(&self.name)
    }

    /// Whether it is a `packet:`.
    pub fn is_packet_socket(&self) -> bool {
        self.kind == Kind::Packet
    }

    /// The name of its TAP, if it is a `tap:`.
    pub fn tap(&self) -> Option<&str> {
        (self.kind == Kind::Tap).then_some(&self.name)
    }

    /// The expression of its `filter=`.
    pub fn filter(&self) -> Option<&str> {
        self.filter.as_deref()
    }

    /// Whether this port writes a capture to standard output.
    pub(crate) fn writes_standard_output(&self) -> bool {
        let standard = FileUse::standard_output("standard output");
        self.file.write && self.file.file_use(&self.text).check_beside(&standard).is_err()
    }

    /// The file that it reads or writes, if it is a `pcap:`.
    pub fn file_use(&self) -> Option<FileUse> {
        (self.kind == Kind::Pcap).then(|| self.file.file_use(&self.text))
    }

    pub(crate) fn is_in_kernel(&self) -> bool {
        self.device().is_some() || self.kind == Kind::Tap
    }

    /// Whether its frames come and go at a pace that is not ours.
    pub(crate) fn is_live(&self) -> bool {
        !matches!(self.kind, Kind::Pcap | Kind::Null)
    }

    /// Refuses two ports that would get in each other's way. `same_device` is known by index.
    pub(crate) fn check_beside(&self, earlier: &PortSpec, same_device: bool) -> Result<()> {
        if same_device && (self.kind == Kind::Host) == (earlier.kind == Kind::Host) {
            Err(Error::new(self, "the device is named twice").fix("name each one once"))
        } else if let (Some(ours), Some(theirs)) = (self.file_use(), earlier.file_use()) {
            ours.check_beside(&theirs)
        } else {
            Ok(())
        }
    }

    fn keys(&self) -> &'static [&'static str] {
        match self.kind {
            Kind::Best | Kind::Packet => &["ring", "promisc", "filter", "claim", "addr"],
            Kind::Xdp => &["mode", "busy-poll", "ring", "promisc", "filter", "claim", "addr"],
            Kind::Tap => &["ring", "filter", "addr"],
            Kind::Host => &["ring", "filter"],
            Kind::Pcap => &[
                "filter",
                "loop",
                "write",
                "format",
                "snap",
                "rotate-size",
                "rotate-count",
                "rotate-time",
                "keep",
            ],
            Kind::Null => &["size", "flows", "filter", "mac"],
            Kind::Pipe => &["ring", "filter", "addr", "mac"],
            Kind::Memif => &[
                "role", "id", "secret", "queues", "ring", "trusted", "user", "filter", "addr",
                "mac",
            ],
            Kind::Channel => &["filter", "spread", "inner", "user", "addr", "mac"],
            Kind::Share | Kind::Source | Kind::Simulated => &[],
        }
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let key = plain_key(key);
        let value = value.trim();
        let text = self.text.clone();
        let refuse = |wanted: &str| {
            Error::new(&text, format!("`{value}` is no value for {key}"))
                .fix(format!("use {wanted}"))
        };
        let number = |range: RangeInclusive<usize>| {
            let number = units::count(value).ok().and_then(|number| usize::try_from(number).ok());
            let wanted = format!("{} to {}", range.start(), range.end());
            number.filter(|number| range.contains(number)).ok_or_else(|| refuse(&wanted))
        };
        let switch = || match value.to_lowercase().as_str() {
            "on" | "yes" | "true" | "1" => Ok(true),
            "off" | "no" | "false" | "0" => Ok(false),
            _ => Err(refuse("on or off")),
        };
        match self.keys().iter().chain(&PeerSpec::SHARING).find(|known| **known == key).copied() {
            Some("mode") => {
                let plain = |name: &str| name.to_lowercase().replace(['-', '_'], "");
                let mode = XdpMode::ALL.into_iter().find(|mode| plain(mode.name()) == plain(value));
                self.mode = Some(mode.ok_or_else(|| refuse("zero-copy, copy or generic"))?);
            }
            Some("ring") if value == "off" && self.kind == Kind::Packet => self.ring = Some(0),
            Some("ring") if !self.is_in_kernel() => {
                let ring =
                    number(64..=PeerSpec::MAX_RING).ok().filter(|ring| ring.is_power_of_two());
                self.ring = Some(ring.ok_or_else(|| refuse("a power of two from 64 to 16384"))?);
            }
            Some("ring") => {
                let ring = number(64..=1 << 18).ok().filter(|ring| ring.is_power_of_two());
                self.ring = Some(ring.ok_or_else(|| refuse("a power of two from 64 to 262144"))?);
            }
            Some("filter") => self.filter = Some(value.into()).filter(|_| !value.is_empty()),
            Some("claim") if value.is_empty() => {
                return Err(refuse("a filter, such as udp port 53"));
            }
            Some("claim") => self.claim = Some(value.into()),
            Some("addr") => {
                self.addresses.push(value.parse().map_err(|_| refuse("an IP address"))?)
            }
            Some("mac") => {
                self.mac = Some(value.parse().map_err(|_| refuse("an Ethernet address"))?)
            }
            Some("write") => self.file.write = switch()?,
            Some("loop") => self.file.loops = Some(units::count(value)?),
            Some("format") => {
                self.file.format = Some(match value.to_lowercase().as_str() {
                    "pcap" => Format::Pcap,
                    "pcapng" => Format::Pcapng,
                    _ => return Err(refuse("pcap or pcapng")),
                });
            }
            Some("snap") => self.file.snap = Some(number(0..=MAX_RECORD)?).filter(|&snap| snap > 0),
            Some("rotate-size") => {
                let size =
                    units::bytes(value).ok().filter(|&size| size >= 1000).and_then(NonZero::new);
                self.file.rotate_size =
                    Some(size.ok_or_else(|| refuse("1kB or more, like 100MB"))?);
            }
            Some("rotate-count") => {
                self.file.rotate_count = NonZero::new(number(1..=usize::MAX)? as u64)
            }
            Some("rotate-time") => {
                let time =
                    units::seconds(value).ok().filter(|&time| time >= Duration::from_millis(10));
                self.file.rotate_time = Some(time.ok_or_else(|| refuse("10ms or more, like 1h"))?);
            }
            Some("keep") => self.file.keep = NonZero::new(number(1..=usize::MAX)? as u64),
            Some("busy-poll") => self.busy_poll = switch()?,
            Some("promisc") => self.promiscuous = switch()?,
            Some("size") => self.size = number(64..=Frame::MAX_LEN.min(65_535))?,
            Some("flows") => self.flows = number(0..=1 << 20)?,
            Some("secret") => self.peer.set(&key, value, None).map_err(|wanted| {
                Error::new(&text, "the secret is too long").fix(format!("use {wanted}"))
            })?,
            Some(key) => self.peer.set(key, value, switch().ok()).map_err(refuse)?,
            None => {
                let known = format!("this kind of port takes {} and share", self.keys().join(", "));
                return Err(Error::new(&text, format!("unknown option `{key}`")).fix(known));
            }
        }
        Ok(())
    }
}

fn plain_key(key: &str) -> String {
    key.trim().to_lowercase().replace('_', "-")
}

/// The name of a port appears in logs and metrics.
fn without_secret(text: &str) -> String {
    let hide =
        |part| if plain_key(key_and_value(part).0) == "secret" { "secret=…" } else { part };
    text.split(',')
        .enumerate()
        .map(|(n, part)| if n == 0 { part } else { hide(part) })
        .collect::<Vec<_>>()
        .join(",")
}

/// An option without a value is a switch that is on.
fn key_and_value(option: &str) -> (&str, &str) {
    option.split_once('=').unwrap_or((option, "on"))
}

impl FromStr for PortSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let (kind, rest) = match text.split_once(':').filter(|(kind, _)| !kind.contains(',')) {
            None => (Kind::Best, text),
            Some((kind, rest)) => (
                Kind::named(kind).ok_or_else(|| {
                    Error::new(text, format!("unknown kind of port `{kind}`"))
                        .fix("use DEVICE, xdp:, packet:, tap:, host:, pipe:, memif:, channel:, pcap: or null:")
                })?,
                rest,
            ),
        };
        let mut spec = PortSpec::new(text, kind, "");
        let parts: Vec<_> = rest.split(',').collect();
        let is_option =
            |part: &&&str| part.contains('=') || spec.keys().contains(&&*plain_key(part));
        let name_parts = match kind {
            // A file's name may have commas, and `null:` has no name.
            Kind::Pcap => 1 + parts[1..].iter().take_while(|part| !is_option(part)).count(),
            Kind::Null => usize::from(!parts[0].contains('=')),
            _ => 1,
        };
        let name = parts[..name_parts].join(",");
        let invalid = match kind {
            Kind::Null => false,
            Kind::Pcap => name.is_empty(),
            Kind::Pipe | Kind::Memif | Kind::Channel => {
                name.trim().is_empty() || name.contains('\0')
            }
            _ => {
                name.trim().is_empty()
                    || name.trim().contains(['/', '\0', ' ', ':'])
                    || kind == Kind::Tap && name.trim().len() > 15
            }
        };
        if invalid {
            return Err(Error::new(format!("`{text}`"), "the name is missing or invalid")
                .fix("write it like eth0, xdp:eth0, pipe:NAME or pcap:FILE"));
        }
        match kind {
            Kind::Pcap => spec.file.path = name.into(),
            _ => spec.name = name.trim().into(),
        }
        let options = parts[name_parts..].iter().filter(|option| !option.trim().is_empty());
        options
            .map(|option| key_and_value(option))
            .try_for_each(|(key, value)| spec.set(key, value))?;
        if !spec.file.write && spec.file.has_options_for_writing() {
            return Err(Error::new(text, "it has options for writing").fix("add `,write`"));
        }
        if spec.peer.share.is_none() && spec.peer.restricts_sharing() {
            return Err(Error::new(&spec, "it has options for sharing").fix("add `,share=PATH`"));
        }
        if spec.peer.inner && spec.filter.is_some() {
            return Err(
                Error::new(&spec, "the inner side receives nothing").fix("leave out filter=")
            );
        }
        Ok(spec)
    }
}

impl fmt::Display for PortSpec {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&self.text)
    }
}

impl fmt::Debug for PortSpec {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.text, out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_are_read_as_typed() {
        let spec: PortSpec =
            "XDP:eth0, Mode=ZeroCopy ,busy_poll,ring=4096,promisc=off,".parse().unwrap();
        assert_eq!((spec.kind, spec.device()), (Kind::Xdp, Some("eth0")));
        assert_eq!((spec.mode, spec.ring), (Some(XdpMode::ZeroCopy), Some(4096)));
        assert!(spec.busy_poll && !spec.promiscuous);
        let spec: PortSpec =
            "eth0,filter=ip6 host 2001:db8::1 and ip6[6]=17,addr=::2,addr=::3".parse().unwrap();
        assert_eq!(
            (spec.filter.unwrap().as_str(), spec.addresses.len()),
            ("ip6 host 2001:db8::1 and ip6[6]=17", 2)
        );
        let file = "pcap:12:00, monday.pcap,Write,snap=96".parse::<PortSpec>().unwrap().file;
        assert_eq!(
            (file.path.to_str(), file.write, file.snap),
            (Some("12:00, monday.pcap"), true, Some(96))
        );
        for text in ["null:,size=1500", "null:size=1500", "null:a,size=1.5k"] {
            assert_eq!(text.parse::<PortSpec>().unwrap().size, 1500, "{text}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_fix() {
        for (text, expected) in [
            ("dpdk:eth0", "unknown kind of port `dpdk`; use DEVICE"),
            ("xdp:", "name is missing"),
            ("", "name is missing"),
            ("packet:eth0,mode=copy", "unknown option `mode`; this kind of port takes ring"),
            ("xdp:eth0,mode=fast", "use zero-copy, copy or generic"),
            ("pcap:a,snap=96", "add `,write`"),
            ("eth0,addr=198.18.0.1/24", "use an IP address"),
            ("eth0,ring=1000", "power of two"),
            ("null:,size=10", "use 64 to"),
        ] {
            let message = text.parse::<PortSpec>().unwrap_err().to_string();
            assert!(message.contains(expected), "{text}: {message}");
        }
    }
}
