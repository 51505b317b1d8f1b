//! A site's file. `docs/gateway.md` has its keys.

use super::secrets::{self, Contents};
use super::section::{Section, Source, parsed};
use netslice::wire::Prefix;
use netslice::{Error, PortSpec, Result, units};
use netslice_apps::esp::{Cipher, Keys, Secret};
use netslice_apps::gateway::{
    Control, DEFAULT_PORT, Features, Keying, Negotiated, PrivateKey, SOURCE_PORTS, Tunnel,
};
use std::net::{IpAddr, SocketAddr};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

const VERSION: u32 = 1;

#[derive(Clone)]
pub struct Site {
    /// Its file. Only the folder is resolved, since the file may be a link to the current version.
    pub path: PathBuf,
    pub lan: PortSpec,
    pub wan: PortSpec,
    pub port: u16,
    /// Those of the TAP, each with its subnet.
    pub addresses: Vec<(IpAddr, Prefix)>,
    /// What the host may reach in the clear, within a remote network or a family that is held back.
    pub bypass_nets: Vec<Prefix>,
    pub links: Vec<Link>,
}

/// A tunnel, with what its control side leaves to us.
#[derive(Clone)]
pub struct Link {
    pub tunnel: Tunnel,
    pub local: Option<IpAddr>,
    /// An address or a name, and a port.
    pub remote: Option<(String, u16)>,
    pub state_file: Option<PathBuf>,
}

impl Site {
    pub fn load(path: &Path) -> Result<Self> {
        let contents = Contents::read(path)?;
        let mut top = Source { path, text: contents.text(path)? }.parse()?;
        top.get("version", |text| match parsed(text)? {
            VERSION => Ok(()),
            _ => Err(Error::new(text, format!("this netslice reads version {VERSION}"))),
        })?;
        let mut site = Site {
            path: in_real_folder(path).unwrap_or_else(|| path.into()),
            lan: top.require("lan", str::parse)?,
            wan: top.require("wan", str::parse)?,
            port: top.get("listen_port", listen_port)?.unwrap_or(DEFAULT_PORT),
            addresses: top.list("address", address)?,
            bypass_nets: top.list("bypass_nets", network)?,
            links: Vec::new(),
        };
        let sections = top.sections("tunnel")?;
        top.finish()?;
        if site.lan.tap().is_none() && !site.addresses.is_empty() {
            return Err(Error::new(path.display(), "`address` is for a LAN that is a TAP")
                .fix("write lan = \"tap:NAME\", or leave it out"));
        } else if sections.is_empty() {
            return Err(Error::new(path.display(), "it has no [[tunnel]]"));
        }
        for mut section in sections {
            let link = site.link(&mut section)?;
            Control::check(std::slice::from_ref(&link.tunnel)).map_err(|no| section.blame(no))?;
            site.links.push(link);
        }
        if site.links.iter().any(|link| link.state_file.is_some()) {
            contents.must_be_private(path)?;
        }
        Control::check(&site.tunnels()).map(|()| site)
    }

    pub fn tunnels(&self) -> Vec<Tunnel> {
        self.links.iter().map(|link| link.tunnel.clone()).collect()
    }

    fn link(&self, section: &mut Section<'_>) -> Result<Link> {
        let name = section.get("name", name)?;
        let local: Option<IpAddr> = section.get("local", parsed)?;
        let remote = section.get("remote", |text| remote(text, local, self.port))?;
        let mut local_nets = section.list("local_nets", network)?;
        let remote_nets = section.list("remote_nets", network)?;
        if local_nets.is_empty() {
            let is_carried = |own: &IpAddr| {
                remote_nets.iter().any(|net| net.network().is_ipv4() == own.is_ipv4())
            };
            let own = self.addresses.iter().map(|(address, _)| *address);
            local_nets.extend(own.filter(is_carried).map(Prefix::from));
        }
        for (key, nets) in [("remote_nets", &remote_nets), ("local_nets", &local_nets)] {
            nets.first().ok_or_else(|| section.lacks(key))?;
        }
        let (keying, state_file) = if section.get("encryption", is_encrypted)? == Some(false) {
            remote.as_ref().ok_or_else(|| section.lacks("remote"))?;
            let mut keys = Negotiated::unencrypted(&local_nets, &remote_nets);
            keys.spread_ports = section.get("spread_ports", switch)?.unwrap_or(keys.spread_ports);
            (Keying::Negotiated(keys), None)
        } else if let Some(manual) = section.section("manual")? {
            manual_keys(manual).map(|(keys, file)| (keys, Some(file)))?
        } else {
            (negotiated_keys(section)?, None)
        };
        // Not its place in the file, which changes when another is taken out.
        let name = name.unwrap_or_else(|| remote_nets[0].to_string());
        let mut tunnel = Tunnel::new(&name, local_nets, remote_nets, keying);
        tunnel.in_udp = section.get("encapsulation", is_udp)?.unwrap_or(tunnel.in_udp);
        tunnel.keepalive =
            section.get("keepalive", unless_off(seconds))?.unwrap_or(tunnel.keepalive);
        tunnel.mtu = section.get("mtu", parsed)?;
        tunnel.features = features(section)?;
        section.finish().map(|()| Link { tunnel, local, remote, state_file })
    }
}

fn in_real_folder(path: &Path) -> Option<PathBuf> {
    let folder = std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?;
    Some(folder.join(path.file_name()?))
}

fn features(section: &mut Section<'_>) -> Result<Features> {
    let mut features = Features::default();
    features.fec = section.get("fec", unless_off(str::parse))?.flatten();
    features.hold = section.get("hold", units::duration)?.unwrap_or(features.hold);
    features.dedup = section.get("dedup", unless_off(units::bytes))?.flatten();
    features.rate = section.get("rate", unless_off(bit_rate))?.flatten();
    features.split_tcp = section.get("split_tcp", switch)?.unwrap_or(false);
    Ok(features)
}

fn unless_off<T>(read: impl Fn(&str) -> Result<T>) -> impl Fn(&str) -> Result<Option<T>> {
    move |text| if switch(text) == Ok(false) { Ok(None) } else { read(text).map(Some) }
}

fn bit_rate(text: &str) -> Result<u64> {
    match text.parse()? {
        units::Rate::Bits(bits) => Ok(bits as u64),
        units::Rate::Packets(_) => {
            refuse(text, "a tunnel's rate is in bits", "write it like 100Mbit")
        }
    }
}

fn is_encrypted(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "esp" => Ok(true),
        "none" => Ok(false),
        _ => refuse(text, "that is no encryption", "use esp or none; `cipher` chooses the cipher"),
    }
}

fn negotiated_keys(section: &mut Section<'_>) -> Result<Keying> {
    let file = section.path("private_key_file")?;
    section.require("private_key_file", |text| match text.parse::<PrivateKey>() {
        Ok(_) => Err(Error::new("the value", "it is a key").fix("put it in a file, and name that")),
        Err(_) => Ok(()),
    })?;
    let peer = section.require("peer_public_key", str::parse)?;
    let mut keys = Negotiated::new(secrets::private_key(&file)?, peer);
    keys.cipher = section.get("cipher", str::parse)?.unwrap_or(keys.cipher);
    keys.rekey_time = section.get("rekey_time", seconds)?.unwrap_or(keys.rekey_time);
    keys.rekey_bytes = section.get("rekey_bytes", volume)?.unwrap_or(keys.rekey_bytes);
    keys.spread_ports = section.get("spread_ports", switch)?.unwrap_or(keys.spread_ports);
    Ok(Keying::Negotiated(keys))
}

fn manual_keys(mut manual: Section<'_>) -> Result<(Keying, PathBuf)> {
    let cipher = manual.get("cipher", str::parse)?.unwrap_or(Cipher::Aes128CbcSha256);
    let file = manual.path("state_file")?;
    let extended = manual.get("extended", switch)?;
    let mut direction = |name| {
        let mut section = manual.section(name)?.ok_or_else(|| manual.lacks(name))?;
        let spi = section.require("spi", spi)?;
        let key = section.require("key", hex)?;
        let auth_key = section.get("auth_key", hex)?.unwrap_or_default();
        let mut keys = Keys::new(spi, cipher, key, auth_key);
        keys.extended = extended.unwrap_or(false);
        section.finish().map(|()| keys)
    };
    let keying = Keying::Manual { outbound: direction("out")?, inbound: direction("in")? };
    manual.finish().map(|()| (keying, file))
}

fn refuse<T>(text: &str, cause: &str, fix: &str) -> Result<T> {
    Err(Error::new(format!("`{text}`"), cause).fix(fix))
}

fn name(text: &str) -> Result<String> {
    let is_plain = |letter: char| letter.is_alphanumeric() || "-_.".contains(letter);
    if (1..=64).contains(&text.len()) && text.chars().all(is_plain) {
        Ok(text.into())
    } else {
        refuse(text, "that is no name", "use up to 64 letters, digits, - _ and .")
    }
}

fn listen_port(text: &str) -> Result<u16> {
    match text.parse() {
        Ok(port @ 1..) if port <= u16::MAX - (SOURCE_PORTS - 1) => Ok(port),
        _ => refuse(text, "that is no port to listen on", "use 1 to 65520"),
    }
}

fn address(text: &str) -> Result<(IpAddr, Prefix)> {
    let subnet = parsed(text)?;
    Ok((parsed(text.split('/').next().unwrap_or(text))?, subnet))
}

fn network(text: &str) -> Result<Prefix> {
    match address(text)? {
        (address, net) if address == net.network() => Ok(net),
        (_, net) => refuse(text, "it has bits beyond its length", &format!("write {net}")),
    }
}

fn remote(text: &str, local: Option<IpAddr>, port: u16) -> Result<(String, u16)> {
    let bare = text.trim_start_matches('[').trim_end_matches(']');
    let literal = text.parse().ok().or_else(|| Some(SocketAddr::new(bare.parse().ok()?, port)));
    let (host, port) = match (literal, text.split_once(':')) {
        (Some(end), _) if local.is_some_and(|local| local.is_ipv4() != end.is_ipv4()) => {
            return refuse(text, "it is of another family than `local`", "use one for both");
        }
        (Some(end), _)
            if end.ip().is_unspecified() || end.ip().is_multicast() || end.port() == 0 =>
        {
            return refuse(text, "no peer can be there", "leave `remote` out to wait for the peer");
        }
        (Some(end), _) => return Ok((end.ip().to_string(), end.port())),
        (None, Some((host, port))) => (host, parsed::<NonZero<u16>>(port)?.get()),
        (None, None) => (text, port),
    };
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    let last_label = host.trim_end_matches('.').rsplit('.').next().unwrap_or(host);
    if host.chars().all(is_plain) && last_label.contains(char::is_alphabetic) {
        Ok((host.into(), port))
    } else {
        refuse(text, "that is no address or name", "write it like 198.18.1.2:4500")
    }
}

fn is_udp(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "udp" => Ok(true),
        "esp" | "none" => Ok(false),
        _ => refuse(text, "that is no encapsulation", "use udp or esp"),
    }
}

fn switch(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => refuse(text, "that is no switch", "use true or false"),
    }
}

fn seconds(text: &str) -> Result<Duration> {
    match units::seconds(text)? {
        time if time >= Duration::from_secs(1) => Ok(time),
        _ => refuse(text, "too short", "use 1s or more"),
    }
}

fn volume(text: &str) -> Result<u64> {
    match units::bytes(text)? {
        bytes @ 1_000_000.. => Ok(bytes),
        _ => refuse(text, "too little", "use 1MB or more"),
    }
}

fn without_0x(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"))
}

fn spi(text: &str) -> Result<u32> {
    let number = without_0x(text).map_or(text.parse(), |digits| u32::from_str_radix(digits, 16));
    number.or_else(|_| refuse(text, "that is no SPI", "write it like 0x1001"))
}

fn hex(text: &str) -> Result<Secret> {
    let digits = without_0x(text).unwrap_or(text).as_bytes();
    let digit = |at: usize| char::from(*digits.get(at)?).to_digit(16).map(|value| value as u8);
    let fill = |bytes: &mut [u8]| {
        let each = |(at, byte): (usize, &mut u8)| {
            digit(2 * at).zip(digit(2 * at + 1)).map(|(high, low)| *byte = high << 4 | low)
        };
        bytes.iter_mut().enumerate().try_for_each(each).ok_or(())
    };
    Secret::filled(digits.len().div_ceil(2), fill)
        .map_err(|()| Error::new("the value", "it is not pairs of hexadecimal digits, in quotes"))
}
