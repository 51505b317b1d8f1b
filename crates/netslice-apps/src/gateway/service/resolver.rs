//! Finds each tunnel's outer addresses: the peer's by DNS, and ours by a route lookup.
//!
//! This has a thread of its own, since a DNS query can block for seconds.

use super::{host, spawn};
use crate::gateway::settings::{Site, TunnelSettings};
use crate::gateway::{Path, TunnelId};
use netslice::{Error, Result};
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

const REFRESH_INTERVAL: Duration = Duration::from_secs(30);
/// The interval while any tunnel fails to resolve.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// A tunnel and its path. A tunnel without `remote` has no path until its peer calls.
pub type Resolution = Result<(TunnelId, Option<Path>)>;

/// The handle of the thread, which ends when this is dropped.
pub struct Resolver {
    /// Starts a round at once, perhaps with other tunnels.
    reloads: Sender<Option<Lookups>>,
    pub results: Receiver<Resolution>,
}

/// The tunnels to resolve. Both vectors are in the order of the site's tunnels.
struct Lookups {
    site: Site,
    ids: Vec<TunnelId>,
    /// The address that each peer had at the last lookup.
    previous: Vec<Option<SocketAddr>>,
}

impl Resolver {
    /// Resolves every tunnel once, and then starts the thread.
    pub fn start(site: Site, ids: Vec<TunnelId>) -> Result<Self> {
        let (reloads, reload_receiver) = mpsc::channel::<Option<Lookups>>();
        let (result_sender, results) = mpsc::channel();
        let mut lookups = Lookups::new(site, ids);
        let mut pause = lookups.publish(&result_sender);
        spawn("locator", move || {
            loop {
                match reload_receiver.recv_timeout(pause) {
                    Ok(Some(reloaded)) => lookups = reloaded.following(&lookups),
                    Ok(None) | Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
                pause = lookups.publish(&result_sender);
            }
        })?;
        Ok(Resolver { reloads, results })
    }

    /// Switches to the tunnels of a reloaded file.
    pub fn reconfigure(&self, site: Site, ids: Vec<TunnelId>) {
        let _ = self.reloads.send(Some(Lookups::new(site, ids)));
    }

    /// Resolves every tunnel again now.
    pub fn refresh(&self) {
        let _ = self.reloads.send(None);
    }
}

impl Lookups {
    fn new(site: Site, ids: Vec<TunnelId>) -> Self {
        Lookups { site, previous: vec![None; ids.len()], ids }
    }

    /// Keeps the address that each name had before a reload, since a name may have several.
    fn following(mut self, old: &Lookups) -> Self {
        let name = |it: &TunnelSettings| it.remote.as_ref().map(|it| (it.host.clone(), it.port));
        let known = old.ids.iter().zip(&old.site.tunnels).zip(&old.previous);
        let known: HashMap<_, _> = known.map(|((id, it), at)| ((id, name(it)), *at)).collect();
        let tunnels = self.ids.iter().zip(&self.site.tunnels);
        self.previous = tunnels.map(|(id, it)| *known.get(&(id, name(it)))?).collect();
        self
    }

    /// Resolves every tunnel and sends the results. Returns the time until the next round.
    fn publish(&mut self, results: &Sender<Resolution>) -> Duration {
        let mut pause = REFRESH_INTERVAL;
        for resolution in self.resolve_all() {
            if resolution.is_err() {
                pause = RETRY_INTERVAL;
            }
            let _ = results.send(resolution);
        }
        pause
    }

    fn resolve_all(&mut self) -> Vec<Resolution> {
        let mut remotes = Vec::new();
        for (settings, previous) in self.site.tunnels.iter().zip(&mut self.previous) {
            let remote = resolve_peer(&self.site, settings, *previous);
            *previous = remote.clone().ok().flatten();
            remotes.push(remote);
        }
        let peers: Vec<_> = self.previous.iter().flatten().map(SocketAddr::ip).collect();
        let sources = match host::sources_towards(&self.site, &peers) {
            Ok(sources) => sources,
            Err(error) => return vec![Err(error)],
        };
        let mut resolutions = Vec::new();
        for ((settings, &id), remote) in self.site.tunnels.iter().zip(&self.ids).zip(remotes) {
            resolutions.push(match remote {
                Ok(Some(remote)) => {
                    path_to(remote, settings, &sources).map(|path| (id, Some(path)))
                }
                Ok(None) => Ok((id, None)),
                Err(error) => Err(error),
            });
        }
        resolutions
    }
}

/// The peer's address. The `previous` one is kept while it is among the answers, or there are none.
fn resolve_peer(
    site: &Site,
    settings: &TunnelSettings,
    previous: Option<SocketAddr>,
) -> Result<Option<SocketAddr>> {
    let Some(remote) = &settings.remote else { return Ok(None) };
    let is_usable = |answer: &SocketAddr| {
        let is_our_family = settings.local.is_none_or(|local| local.is_ipv4() == answer.is_ipv4());
        is_our_family && (remote.address().is_some() || site.may_have_peer_at(answer.ip()))
    };
    let answers = (remote.host.as_str(), remote.port).to_socket_addrs().into_iter().flatten();
    let preferred = answers.filter(is_usable).min_by_key(|answer| Some(*answer) != previous);
    match preferred.or(previous) {
        Some(address) => Ok(Some(address)),
        None => {
            Err(Error::new(&remote.host, "that name has no address outside the remote networks"))
        }
    }
}

/// Adds our address to `remote`.
fn path_to(
    remote: SocketAddr,
    settings: &TunnelSettings,
    sources: &BTreeMap<IpAddr, IpAddr>,
) -> Result<Path> {
    let local = match settings.local {
        Some(local) => local,
        None => source_for(remote, sources).map_err(|error| {
            Error::io(remote.ip(), "find our address towards it", &error)
                .fix("add a route, or `local`")
        })?,
    };
    Ok(Path { local, remote })
}

/// Our address towards `remote`. `sources` has it for peers that the gateway's own routes cover,
/// where the kernel would give the wrong answer.
pub fn source_for(remote: SocketAddr, sources: &BTreeMap<IpAddr, IpAddr>) -> io::Result<IpAddr> {
    if let Some(&source) = sources.get(&remote.ip()) {
        return Ok(source);
    }
    let any: IpAddr =
        if remote.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    // Connecting a UDP socket makes the kernel choose a source address, and sends nothing.
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(remote)?;
    Ok(socket.local_addr()?.ip())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::tests::pair::{Side, tunnel};
    use std::io::Write;

    #[test]
    fn a_reload_keeps_a_peers_address_unless_its_name_has_changed() {
        let id = Side::new(0, tunnel(0, |_| {}), false).id;
        let lookups = |name: &str| {
            let mut file = tempfile::NamedTempFile::new().unwrap();
            let text = format!(
                "lan = 'null:'\nwan = 'null:'\n[[tunnel]]\nremote = '{name}'\nencryption = 'none'
                 local_nets = '198.18.0.0/24'\nremote_nets = '198.19.0.0/24'"
            );
            file.write_all(text.as_bytes()).unwrap();
            Lookups::new(Site::load(file.path()).unwrap(), vec![id])
        };
        let address = "198.18.1.2:4500".parse().ok();
        let old = Lookups { previous: vec![address], ..lookups("one.example") };
        assert_eq!(lookups("one.example").following(&old).previous, [address]);
        assert_eq!(lookups("two.example").following(&old).previous, [None]);
    }
}
