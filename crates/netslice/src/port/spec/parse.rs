//! Parsing the name of a port and its options.

use super::{Kind, PortSpec, XdpMode};
use crate::port::peer::PeerSpec;
use crate::{Error, Frame, Result, units};
use netslice_wire::capture::{Format, MAX_RECORD};
use std::num::NonZero;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

/// The longest name of a network device: `IFNAMSIZ`, less the NUL.
const MAX_DEVICE_NAME: usize = 15;

impl Kind {
    pub(super) fn named(prefix: &str) -> Option<Self> {
        Some(match prefix.trim().to_lowercase().as_str() {
            "xdp" => Kind::Xdp,
            "packet" => Kind::Packet,
            "tap" => Kind::Tap,
            "host" => Kind::Host,
            "udp" => Kind::Udp,
            "pcap" => Kind::Pcap,
            "null" => Kind::Null,
            "pipe" => Kind::Pipe,
            "memif" => Kind::Memif,
            "channel" => Kind::Channel,
            _ => return None,
        })
    }
}

impl PortSpec {
    /// The options that this kind of port takes, besides those for sharing.
    fn keys(&self) -> &'static [&'static str] {
        match self.kind {
            Kind::Best | Kind::Packet => &["ring", "promisc", "filter", "claim", "addr"],
            Kind::Xdp => {
                &["mode", "busy-poll", "map", "ring", "promisc", "filter", "claim", "addr"]
            }
            Kind::Tap => &["ring", "filter", "addr"],
            Kind::Host => &["ring", "filter"],
            Kind::Udp => &["port", "more-ports", "second-port", "mark", "filter"],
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

    pub(super) fn set(&mut self, key: &str, value: &str) -> Result<()> {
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
            Some("filter") => self.filter = (!value.is_empty()).then(|| value.into()),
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
            Some("port") => self.udp.port = Some(number(1..=u16::MAX.into())? as u16),
            Some("more-ports") => self.udp.more_ports = number(0..=255)? as u16,
            Some("second-port") => self.udp.second_port = Some(number(1..=u16::MAX.into())? as u16),
            Some("mark") => self.udp.mark = Some(number(1..=u32::MAX as usize)? as u32),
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
            Some("map") if !value.contains('/') || value.contains('\0') => {
                return Err(refuse("the path of a pinned XSKMAP, such as /sys/fs/bpf/xsks_map"));
            }
            Some("map") => self.map = Some(value.into()),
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

/// Masks the value of `secret=`, since the name of a port appears in logs and metrics.
pub(super) fn without_secret(text: &str) -> String {
    let mut parts: Vec<_> = text.split(',').collect();
    for option in parts.iter_mut().skip(1) {
        let (key, _) = key_and_value(option);
        if plain_key(key) == "secret" {
            *option = "secret=…";
        }
    }
    parts.join(",")
}

/// An option without a value is a switch that is on.
fn key_and_value(option: &str) -> (&str, &str) {
    option.split_once('=').unwrap_or((option, "on"))
}

impl FromStr for PortSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let (kind, rest) = split_kind(text)?;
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
        if !is_valid_name(kind, &name) {
            return Err(Error::new(format!("`{text}`"), "the name is missing or invalid")
                .fix("write it like eth0, xdp:eth0, pipe:NAME or pcap:FILE"));
        }
        match kind {
            Kind::Pcap => spec.file.path = name.into(),
            _ => spec.name = name.trim().into(),
        }
        for option in &parts[name_parts..] {
            if !option.trim().is_empty() {
                let (key, value) = key_and_value(option);
                spec.set(key, value)?;
            }
        }
        if !spec.file.write && spec.file.has_options_for_writing() {
            return Err(Error::new(text, "it has options for writing").fix("add `,write`"));
        }
        if spec.peer.share.is_none() && spec.peer.restricts_sharing() {
            return Err(Error::new(&spec, "it has options for sharing").fix("add `,share=PATH`"));
        }
        if spec.map.is_some() && spec.claim.is_some() {
            return Err(Error::new(&spec, "the program that owns the map decides what is taken")
                .fix("leave out claim="));
        }
        if spec.peer.inner && spec.filter.is_some() {
            return Err(
                Error::new(&spec, "the inner side receives nothing").fix("leave out filter=")
            );
        }
        Ok(spec)
    }
}

/// The kind of a port, and the text after its prefix. A colon inside an option is no prefix.
fn split_kind(text: &str) -> Result<(Kind, &str)> {
    let (prefix, rest) = match text.split_once(':') {
        Some((prefix, rest)) if !prefix.contains(',') => (prefix, rest),
        _ => return Ok((Kind::Best, text)),
    };
    let Some(kind) = Kind::named(prefix) else {
        let fix =
            "use DEVICE, xdp:, packet:, tap:, host:, udp:, pipe:, memif:, channel:, pcap: or null:";
        return Err(Error::new(text, format!("unknown kind of port `{prefix}`")).fix(fix));
    };
    Ok((kind, rest))
}

fn is_valid_name(kind: Kind, name: &str) -> bool {
    let trimmed = name.trim();
    match kind {
        Kind::Null => true,
        Kind::Pcap => !name.is_empty(),
        Kind::Pipe | Kind::Memif | Kind::Channel => !trimmed.is_empty() && !name.contains('\0'),
        Kind::Tap if trimmed.len() > MAX_DEVICE_NAME => false,
        _ => !trimmed.is_empty() && !trimmed.contains(['/', '\0', ' ', ':']),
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
            ("xdp:eth0,map", "use the path of a pinned XSKMAP"),
            ("xdp:eth0,map=/sys/fs/bpf/m,claim=udp", "leave out claim="),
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
