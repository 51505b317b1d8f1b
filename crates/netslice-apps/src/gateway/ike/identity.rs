//! The identity of an end (§3.5).

use super::message::{Malformed, Parsed, Reader};
use netslice::{Error, Result};
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

const IPV4: u8 = 1;
const NAME: u8 = 2;
const EMAIL: u8 = 3;
const IPV6: u8 = 5;
const KEY_ID: u8 = 11;
/// The type and three reserved bytes come before the data.
const HEADER_LEN: usize = 4;
const LONGEST: usize = 255;
const KEY_ID_PREFIX: &str = "keyid:";

/// An address, a domain name, an e-mail address or a key ID.
///
/// It is kept as the body of its payload, since authentication covers exactly those bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity(Vec<u8>);

impl Identity {
    fn new(kind: u8, data: &[u8]) -> Self {
        Identity([&[kind, 0, 0, 0], data].concat())
    }

    pub(super) fn parse(body: Reader<'_>) -> Parsed<Self> {
        if body.0.len() < HEADER_LEN { Err(Malformed::Syntax) } else { Ok(Identity(body.0.into())) }
    }

    pub(super) fn body(&self) -> &[u8] {
        &self.0
    }

    fn kind(&self) -> u8 {
        self.0[0]
    }

    fn data(&self) -> &[u8] {
        &self.0[HEADER_LEN..]
    }

    /// Whether both name the same end.
    pub(crate) fn matches(&self, other: &Identity) -> bool {
        match self.kind() {
            kind if kind != other.kind() => false,
            NAME | EMAIL => self.data().eq_ignore_ascii_case(other.data()),
            _ => self.data() == other.data(),
        }
    }
}

impl From<IpAddr> for Identity {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Identity::new(IPV4, &address.octets()),
            IpAddr::V6(address) => Identity::new(IPV6, &address.octets()),
        }
    }
}

impl FromStr for Identity {
    type Err = Error;

    /// As in strongSwan, a leading `@` makes a name of what follows.
    fn from_str(text: &str) -> Result<Self> {
        if let Ok(address) = text.parse::<IpAddr>() {
            return Ok(address.into());
        }
        let (kind, data) = match (text.strip_prefix(KEY_ID_PREFIX), text.strip_prefix('@')) {
            (Some(data), _) => (KEY_ID, data),
            (_, Some(data)) => (NAME, data),
            _ if text.contains('@') => (EMAIL, text),
            _ => (NAME, text),
        };
        let is_allowed = |letter: char| letter.is_ascii_graphic() && !"=%*".contains(letter);
        if !(1..=LONGEST).contains(&data.len()) || !data.chars().all(is_allowed) {
            return Err(Error::new(format!("`{text}`"), "that is no identity")
                .fix("use an address, a name, an e-mail address, or keyid:TEXT"));
        }
        Ok(Identity::new(kind, data.as_bytes()))
    }
}

/// Shows it as the site file would have it, in printable ASCII.
impl fmt::Display for Identity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let data = self.data();
        let text = data[..data.len().min(LONGEST)].escape_ascii();
        match (self.kind(), <[u8; 4]>::try_from(data), <[u8; 16]>::try_from(data)) {
            (IPV4, Ok(octets), _) => IpAddr::from(octets).fmt(out),
            (IPV6, _, Ok(octets)) => IpAddr::from(octets).fmt(out),
            (NAME, ..) => write!(out, "@{text}"),
            (EMAIL, ..) => text.fmt(out),
            (KEY_ID, ..) => write!(out, "{KEY_ID_PREFIX}{text}"),
            (kind, ..) => write!(out, "{text} of type {kind}"),
        }
    }
}
