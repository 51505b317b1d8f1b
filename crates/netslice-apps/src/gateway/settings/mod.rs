//! The site file, which describes one gateway: its ports and its tunnels.
//!
//! `docs/gateway.md` lists the keys.

mod ike_table;
mod inside;
pub mod key_file;
mod values;

pub(super) use inside::{Inside, RouteBased};

use super::{Control, DEFAULT_PORT, Features, Keying, Negotiated, PrivateKey, Tunnel};
use crate::common::esp::{Cipher, Keys};
use key_file::SecretFile;
use netslice::graph::{Secrecy, Section};
use netslice::wire::Prefix;
use netslice::{Error, PortSpec, Result, units};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use values::{parsed, unless_off};

/// The content of a site file.
#[derive(Clone)]
pub struct Site {
    /// The file's path. Only the folder is canonical, since the file may be a symbolic link to the
    /// current version.
    pub(super) path: PathBuf,
    pub(super) lan: PortSpec,
    pub(super) wan: PortSpec,
    /// Whether the WAN is a UDP socket, by the file or for lack of another way.
    pub(super) uses_socket: bool,
    /// With a LAN device, the name of the TAP by which the host itself uses the tunnels.
    pub(super) host_tap: Option<String>,
    pub(super) listen_port: u16,
    /// The TAP's addresses, each with its subnet.
    pub(super) addresses: Vec<(IpAddr, Prefix)>,
    /// Networks that the host may reach in the clear although a tunnel's selectors cover them.
    pub(super) bypass_nets: Vec<Prefix>,
    pub(super) tunnels: Vec<TunnelSettings>,
}

/// One `[[tunnel]]`: the part that [`Control`] takes, and the parts that need I/O.
#[derive(Clone)]
pub(super) struct TunnelSettings {
    pub tunnel: Tunnel,
    /// Our outer address.
    pub local: Option<IpAddr>,
    pub remote: Option<Endpoint>,
    /// Where a manually keyed tunnel stores its sequence numbers.
    pub state_file: Option<PathBuf>,
    pub route_based: Option<RouteBased>,
}

/// A peer's outer endpoint, as the file gives it.
#[derive(Clone)]
pub(super) struct Endpoint {
    /// An IP address or a DNS name.
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    /// The address, unless the file gives a name.
    pub fn address(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }
}

impl Site {
    /// Reads and checks the file at `path`, and the key files that it names.
    pub fn load(path: &Path) -> Result<Self> {
        let file = SecretFile::read(path)?;
        let mut top = Section::parse(path, &file.text(), Secrecy::HoldsKeys)?;
        top.get("version", values::version)?;
        let mut site = Site {
            path: with_canonical_folder(path).unwrap_or_else(|| path.into()),
            lan: top.require("lan", str::parse)?,
            wan: top.require("wan", str::parse)?,
            uses_socket: false,
            host_tap: None,
            listen_port: top.get("listen_port", values::listen_port)?.unwrap_or(DEFAULT_PORT),
            addresses: top.list("address", values::address)?,
            bypass_nets: top.list("bypass_nets", values::network)?,
            tunnels: Vec::new(),
        };
        let sections = top.sections("tunnel")?;
        top.refuse_unknown_keys()?;
        if site.lan.tap().is_none() && !site.addresses.is_empty() {
            return Err(Error::new(path.display(), "`address` is for a LAN that is a TAP")
                .fix("write lan = \"tap:NAME\", or leave it out"));
        }
        if sections.is_empty() {
            return Err(Error::new(path.display(), "it has no [[tunnel]]"));
        }
        for mut section in sections {
            let settings = site.read_tunnel(&mut section)?;
            settings.tunnel.check().map_err(|error| section.at_heading(error))?;
            site.check_ike(&settings).map_err(|error| section.at_heading(error))?;
            site.check_inside(&settings).map_err(|error| section.at_heading(error))?;
            site.tunnels.push(settings);
        }
        let has_manual_keys = site.tunnels.iter().any(|settings| settings.state_file.is_some());
        if has_manual_keys {
            file.require_private()?;
        }
        if site.wan.is_udp_socket() {
            site.use_socket()?;
        }
        Control::check(&site.control_tunnels())?;
        Ok(site)
    }

    /// Makes the WAN a UDP socket. Negotiated tunnels then use UDP whatever they would prefer.
    pub(super) fn use_socket(&mut self) -> Result<()> {
        self.uses_socket = true;
        for TunnelSettings { tunnel, .. } in &mut self.tunnels {
            if !tunnel.in_udp && tunnel.is_manual() {
                let cause = format!("{} is used as a UDP socket, which has no bare ESP", self.wan);
                return Err(Error::new(&tunnel.name, cause).fix(
                    "write encapsulation = \"udp\" at both ends, or use an Ethernet WAN with CAP_BPF",
                ));
            }
            tunnel.in_udp = true;
            if let Keying::Ike(ike) = &mut tunnel.keying {
                ike.requires_udp = true;
            }
        }
        Ok(())
    }

    /// The tunnels in the form that [`Control::configure`] takes.
    pub(super) fn control_tunnels(&self) -> Vec<Tunnel> {
        self.tunnels.iter().map(|settings| settings.tunnel.clone()).collect()
    }

    pub(super) fn inside(&self) -> impl Iterator<Item = &Inside> {
        self.tunnels.iter().flat_map(|settings| &settings.route_based).flat_map(|it| &it.inside)
    }

    /// Refuses a new route-based tunnel that the kernel's routes could not lead to.
    fn check_inside(&self, new: &TunnelSettings) -> Result<()> {
        let Some(route_based) = &new.route_based else { return Ok(()) };
        let refuse = |cause: &str, fix: &str| Err(Error::new(&new.tunnel.name, cause).fix(fix));
        if self.lan.tap().is_none() || new.tunnel.features.split_tcp {
            return refuse(
                "`inside` needs a LAN that is a TAP, and no split_tcp",
                "write lan = \"tap:NAME\", and let the kernel forward to that",
            );
        }
        let has = |nets: &[Prefix], address| nets.iter().any(|net| net.contains(address));
        let is_carried = |it: &Inside| {
            has(&new.tunnel.local_nets, it.address) && has(&new.tunnel.remote_nets, it.peer)
        };
        if !route_based.inside.iter().all(is_carried) {
            return refuse(
                "its selectors leave out the inside addresses",
                "add the inside subnet to local_nets and remote_nets, or leave both out",
            );
        }
        let is_taken = |ours: &Inside| {
            self.inside()
                .any(|old| old.subnet.contains(ours.peer) || ours.subnet.contains(old.peer))
        };
        if route_based.inside.iter().any(is_taken) {
            return refuse("another tunnel has its inside subnet", "give each its own");
        }
        Ok(())
    }

    /// The TAP's addresses in the families that `remote_nets` have.
    fn default_local_nets(&self, remote_nets: &[Prefix]) -> Vec<Prefix> {
        let is_carried =
            |own: &IpAddr| remote_nets.iter().any(|net| net.network().is_ipv4() == own.is_ipv4());
        let addresses = self.addresses.iter().map(|(address, _)| *address);
        addresses.filter(is_carried).map(Prefix::from).collect()
    }

    fn read_tunnel(&self, section: &mut Section) -> Result<TunnelSettings> {
        let name = section.get("name", values::name)?;
        let local: Option<IpAddr> = section.get("local", parsed)?;
        let remote =
            section.get("remote", |text| values::endpoint(text, local, self.listen_port))?;
        let mut local_nets = section.list("local_nets", values::network)?;
        let mut remote_nets = section.list("remote_nets", values::network)?;
        let route_based = RouteBased::read(section)?;
        if let Some(route_based) = &route_based {
            for nets in [&mut local_nets, &mut remote_nets].into_iter().filter(|it| it.is_empty()) {
                *nets = route_based.default_selectors();
            }
        }
        if local_nets.is_empty() {
            local_nets = self.default_local_nets(&remote_nets);
        }
        if remote_nets.is_empty() {
            return Err(section.missing("remote_nets"));
        }
        if local_nets.is_empty() {
            return Err(section.missing("local_nets"));
        }

        let is_encrypted = section.get("encryption", values::is_encrypted)?.unwrap_or(true);
        let mut state_file = None;
        let keying = if !is_encrypted {
            if remote.is_none() {
                return Err(section.missing("remote"));
            }
            let mut keys = Negotiated::unencrypted(&local_nets, &remote_nets);
            keys.spread_ports =
                section.get("spread_ports", values::switch)?.unwrap_or(keys.spread_ports);
            Keying::Negotiated(keys)
        } else if let Some(table) = section.section("ike")? {
            Keying::Ike(ike_table::read(table, section)?)
        } else if let Some(manual) = section.section("manual")? {
            let (keying, path) = read_manual_keys(manual)?;
            state_file = Some(path);
            keying
        } else {
            Keying::Negotiated(read_negotiated_keys(section)?)
        };

        // An index would make a poor default, since it changes when another tunnel is removed.
        let first_net = route_based.as_ref().map_or(remote_nets[0], |it| it.inside[0].subnet);
        let name = name.unwrap_or_else(|| first_net.to_string());
        let mut tunnel = Tunnel::new(&name, local_nets, remote_nets, keying);
        tunnel.is_route_based = route_based.is_some();
        tunnel.in_udp = section.get("encapsulation", values::is_udp)?.unwrap_or(tunnel.in_udp);
        tunnel.keepalive =
            section.get("keepalive", unless_off(values::seconds))?.unwrap_or(tunnel.keepalive);
        tunnel.mtu = section.get("mtu", parsed)?;
        tunnel.features = read_features(section)?;
        section.refuse_unknown_keys()?;
        Ok(TunnelSettings { tunnel, local, remote, state_file, route_based })
    }
}

fn with_canonical_folder(path: &Path) -> Option<PathBuf> {
    let folder = std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?;
    Some(folder.join(path.file_name()?))
}

fn read_features(section: &mut Section) -> Result<Features> {
    Ok(Features {
        fec: section.get("fec", unless_off(str::parse))?.flatten(),
        hold: section.get("hold", values::hold)?.flatten(),
        dedup: section.get("dedup", unless_off(units::bytes))?.flatten(),
        rate: section.get("rate", unless_off(values::bit_rate))?.flatten(),
        split_tcp: section.get("split_tcp", values::switch)?.unwrap_or(false),
    })
}

fn read_negotiated_keys(section: &mut Section) -> Result<Negotiated> {
    // A key that was pasted here would appear in the error about a missing file.
    let key_path =
        section.require("private_key_file", |text| match text.parse::<PrivateKey>() {
            Ok(_) => {
                Err(Error::new("the value", "it is a key").fix("put it in a file, and name that"))
            }
            Err(_) => Section::file_name(text),
        })?;
    let peer_key = section.require("peer_public_key", str::parse)?;
    let private_key = key_file::read(&section.resolve_path(key_path))?;
    let mut keys = Negotiated::new(private_key, peer_key);
    keys.cipher = section.get("cipher", str::parse)?.unwrap_or(keys.cipher);
    keys.rekey_time = section.get("rekey_time", values::seconds)?.unwrap_or(keys.rekey_time);
    keys.rekey_bytes = section.get("rekey_bytes", values::volume)?.unwrap_or(keys.rekey_bytes);
    keys.spread_ports = section.get("spread_ports", values::switch)?.unwrap_or(keys.spread_ports);
    Ok(keys)
}

/// Reads `[tunnel.manual]`. Returns the keys and the path of the state file.
fn read_manual_keys(mut manual: Section) -> Result<(Keying, PathBuf)> {
    let cipher = manual.get("cipher", str::parse)?.unwrap_or(Cipher::Aes128CbcSha256);
    let state_file = manual.require("state_file", Section::file_name)?;
    let extended = manual.get("extended", values::switch)?.unwrap_or(false);
    let outbound = read_manual_sa(&mut manual, "out", cipher, extended)?;
    let inbound = read_manual_sa(&mut manual, "in", cipher, extended)?;
    manual.refuse_unknown_keys()?;
    Ok((Keying::Manual { outbound, inbound }, manual.resolve_path(state_file)))
}

fn read_manual_sa(
    manual: &mut Section,
    direction: &str,
    cipher: Cipher,
    extended: bool,
) -> Result<Keys> {
    let mut section = manual.section(direction)?.ok_or_else(|| manual.missing(direction))?;
    let spi = section.require("spi", values::spi)?;
    let key = section.require("key", values::hex_key)?;
    let auth_key = section.get("auth_key", values::hex_key)?.unwrap_or_default();
    section.refuse_unknown_keys()?;
    Ok(Keys { spi, cipher, key, auth_key, extended })
}
