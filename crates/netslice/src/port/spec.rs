//! The one spelling of a port: `KIND:NAME[,key=value…]`.

use crate::{Error, Frame, Result, units};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::{fmt, str::FromStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// A bare device name.
    Best,
    Xdp,
    Packet,
    Null,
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

    fn new(text: &str, kind: Kind, name: &str) -> Self {
        PortSpec {
            text: text.into(),
            kind,
            name: name.into(),
            mode: None,
            ring: None,
            busy_poll: false,
            promiscuous: true,
            size: 64,
            flows: 1,
            frames: None,
        }
    }

    /// The network device that this port uses, if any.
    pub fn device(&self) -> Option<&str> {
        (self.kind != Kind::Null).then_some(&self.name)
    }

    fn keys(&self) -> &'static [&'static str] {
        match self.kind {
            Kind::Best | Kind::Packet => &["ring", "promisc"],
            Kind::Xdp => &["mode", "busy-poll", "ring", "promisc"],
            Kind::Null => &["size", "flows"],
        }
    }

    fn set(&mut self, option: &str) -> Result<()> {
        let (key, value) = option.split_once('=').unwrap_or((option, "on"));
        let (key, value) = (key.trim().to_lowercase().replace('_', "-"), value.trim());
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
        match self.keys().iter().find(|known| **known == key).copied() {
            Some("mode") => {
                let plain = |name: &str| name.to_lowercase().replace(['-', '_'], "");
                let mode = XdpMode::ALL.into_iter().find(|mode| plain(mode.name()) == plain(value));
                self.mode = Some(mode.ok_or_else(|| refuse("zero-copy, copy or generic"))?);
            }
            Some("ring") if value == "off" && self.kind == Kind::Packet => self.ring = Some(0),
            Some("ring") => {
                let ring = number(64..=1 << 18).ok().filter(|ring| ring.is_power_of_two());
                self.ring = Some(ring.ok_or_else(|| refuse("a power of two from 64 to 262144"))?);
            }
            Some("busy-poll") => self.busy_poll = switch()?,
            Some("promisc") => self.promiscuous = switch()?,
            Some("size") => self.size = number(64..=Frame::MAX_LEN.min(65_535))?,
            Some("flows") => self.flows = number(0..=1 << 20)?,
            _ => {
                let known = format!("this kind of port takes {}", self.keys().join(", "));
                return Err(Error::new(&text, format!("unknown option `{key}`")).fix(known));
            }
        }
        Ok(())
    }
}

impl FromStr for PortSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let mut parts = text.split(',').map(str::trim);
        let head = parts.next().unwrap_or_default();
        let (kind, name) = match head.split_once(':') {
            None => (Kind::Best, head),
            Some((kind, name)) => match kind.trim().to_lowercase().as_str() {
                "xdp" => (Kind::Xdp, name.trim()),
                "packet" => (Kind::Packet, name.trim()),
                "null" => (Kind::Null, ""),
                _ => {
                    return Err(Error::new(text, format!("unknown kind of port `{kind}`"))
                        .fix("use DEVICE, xdp:DEVICE, packet:DEVICE or null:"));
                }
            },
        };
        if kind != Kind::Null && (name.is_empty() || name.contains(['/', '\0', ' ', ':'])) {
            return Err(Error::new(format!("`{text}`"), "the device name is missing or invalid")
                .fix("write it like eth0 or xdp:eth0"));
        }
        let mut spec = PortSpec::new(text, kind, name);
        // `null:` has no name, so its first option may stand there.
        let first = head.split_once(':').map(|(_, rest)| rest).filter(|_| kind == Kind::Null);
        let options = first.filter(|rest| rest.contains('=')).into_iter().chain(parts);
        options.filter(|option| !option.is_empty()).try_for_each(|option| spec.set(option))?;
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
        for text in ["null:,size=1500", "null:size=1500", "null:a,size=1.5k"] {
            assert_eq!(text.parse::<PortSpec>().unwrap().size, 1500, "{text}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_fix() {
        for (text, expected) in [
            ("dpdk:eth0", "unknown kind of port `dpdk`; use DEVICE"),
            ("xdp:", "device name is missing"),
            ("", "device name is missing"),
            ("packet:eth0,mode=copy", "unknown option `mode`; this kind of port takes ring"),
            ("xdp:eth0,mode=fast", "use zero-copy, copy or generic"),
            ("eth0,ring=1000", "power of two"),
            ("null:,size=10", "use 64 to"),
        ] {
            let message = text.parse::<PortSpec>().unwrap_err().to_string();
            assert!(message.contains(expected), "{text}: {message}");
        }
    }
}
