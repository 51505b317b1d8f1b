//! Parsers for the values in a site file.

use super::Endpoint;
use crate::common::esp::Secret;
use crate::gateway::SOURCE_PORTS;
use netslice::wire::Prefix;
use netslice::{Error, Result, units};
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZero;
use std::str::FromStr;
use std::time::Duration;

const VERSION: u32 = 1;

fn refuse<T>(text: &str, cause: &str, fix: &str) -> Result<T> {
    Err(Error::new(format!("`{text}`"), cause).fix(fix))
}

/// Parses with `FromStr`, and quotes the text in the error.
pub fn parsed<T: FromStr<Err: Display>>(text: &str) -> Result<T> {
    text.parse().map_err(|error| Error::new(format!("`{text}`"), error))
}

/// Extends `parse` to read `off`, `false`, `no` and `0` as `None`.
pub fn unless_off<T>(parse: impl Fn(&str) -> Result<T>) -> impl Fn(&str) -> Result<Option<T>> {
    move |text| if switch(text) == Ok(false) { Ok(None) } else { parse(text).map(Some) }
}

pub fn version(text: &str) -> Result<()> {
    match parsed(text)? {
        VERSION => Ok(()),
        _ => Err(Error::new(text, format!("this netslice reads version {VERSION}"))),
    }
}

pub fn switch(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => refuse(text, "that is no switch", "use true or false"),
    }
}

pub fn is_encrypted(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "esp" => Ok(true),
        "none" => Ok(false),
        _ => refuse(text, "that is no encryption", "use esp or none; `cipher` chooses the cipher"),
    }
}

pub fn is_udp(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "udp" => Ok(true),
        "esp" | "none" => Ok(false),
        _ => refuse(text, "that is no encapsulation", "use udp or esp"),
    }
}

pub fn name(text: &str) -> Result<String> {
    let is_allowed = |letter: char| letter.is_alphanumeric() || "-_.".contains(letter);
    if (1..=64).contains(&text.len()) && text.chars().all(is_allowed) {
        Ok(text.into())
    } else {
        refuse(text, "that is no name", "use up to 64 letters, digits, - _ and .")
    }
}

/// A UDP port that leaves room above it for the other source ports.
pub fn listen_port(text: &str) -> Result<u16> {
    match text.parse() {
        Ok(port @ 1..) if port <= u16::MAX - (SOURCE_PORTS - 1) => Ok(port),
        _ => refuse(text, "that is no port to listen on", "use 1 to 65520"),
    }
}

/// An interface address and its subnet, such as `10.9.0.1/24`.
pub fn address(text: &str) -> Result<(IpAddr, Prefix)> {
    let subnet = parsed(text)?;
    let address = parsed(text.split('/').next().unwrap_or(text))?;
    Ok((address, subnet))
}

/// A prefix without host bits.
pub fn network(text: &str) -> Result<Prefix> {
    let (address, net) = address(text)?;
    if address != net.network() {
        return refuse(text, "it has bits beyond its length", &format!("write {net}"));
    }
    Ok(net)
}

/// An address or a DNS name, with an optional port. An address must be of `local`'s family.
pub fn endpoint(text: &str, local: Option<IpAddr>, default_port: u16) -> Result<Endpoint> {
    if let Some(peer) = socket_address(text, default_port) {
        if local.is_some_and(|local| local.is_ipv4() != peer.is_ipv4()) {
            return refuse(text, "it is of another family than `local`", "use one for both");
        }
        if peer.ip().is_unspecified() || peer.ip().is_multicast() || peer.port() == 0 {
            return refuse(text, "no peer can be there", "leave `remote` out to wait for the peer");
        }
        return Ok(Endpoint { host: peer.ip().to_string(), port: peer.port() });
    }
    let (host, port) = match text.split_once(':') {
        Some((host, port)) => (host, parsed::<NonZero<u16>>(port)?.get()),
        None => (text, default_port),
    };
    if !is_dns_name(host) {
        return refuse(text, "that is no address or name", "write it like 198.18.1.2:4500");
    }
    Ok(Endpoint { host: host.into(), port })
}

fn socket_address(text: &str, default_port: u16) -> Option<SocketAddr> {
    if let Ok(with_port) = text.parse() {
        return Some(with_port);
    }
    let address = text.trim_start_matches('[').trim_end_matches(']').parse().ok()?;
    Some(SocketAddr::new(address, default_port))
}

/// The last label must have a letter, so that a mistyped IPv4 address is not looked up as a name.
fn is_dns_name(host: &str) -> bool {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    let last_label = host.trim_end_matches('.').rsplit('.').next().unwrap_or(host);
    host.chars().all(is_allowed) && last_label.contains(char::is_alphabetic)
}

pub fn bit_rate(text: &str) -> Result<u64> {
    match text.parse()? {
        units::Rate::Bits(bits) => Ok(bits as u64),
        units::Rate::Packets(_) => {
            refuse(text, "a tunnel's rate is in bits", "write it like 100Mbit")
        }
    }
}

pub fn seconds(text: &str) -> Result<Duration> {
    let time = units::seconds(text)?;
    if time < Duration::from_secs(1) {
        return refuse(text, "too short", "use 1s or more");
    }
    Ok(time)
}

/// A time, or `auto` for none.
pub fn hold(text: &str) -> Result<Option<Duration>> {
    if text.eq_ignore_ascii_case("auto") { Ok(None) } else { units::duration(text).map(Some) }
}

pub fn volume(text: &str) -> Result<u64> {
    let bytes = units::bytes(text)?;
    if bytes < 1_000_000 {
        return refuse(text, "too little", "use 1MB or more");
    }
    Ok(bytes)
}

fn strip_0x(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"))
}

pub fn spi(text: &str) -> Result<u32> {
    let number = match strip_0x(text) {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => text.parse(),
    };
    number.or_else(|_| refuse(text, "that is no SPI", "write it like 0x1001"))
}

/// Decodes straight into a [`Secret`], so that no copy of the key is left behind.
pub fn hex_key(text: &str) -> Result<Secret> {
    let digits = strip_0x(text).unwrap_or(text).as_bytes();
    let digit = |at: usize| {
        let value = digits.get(at).and_then(|&digit| char::from(digit).to_digit(16));
        value.ok_or_else(|| {
            Error::new("the value", "it is not pairs of hexadecimal digits, in quotes")
        })
    };
    Secret::filled(digits.len().div_ceil(2), |key| {
        for (at, byte) in key.iter_mut().enumerate() {
            *byte = (digit(2 * at)? << 4 | digit(2 * at + 1)?) as u8;
        }
        Ok(())
    })
}
