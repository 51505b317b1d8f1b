//! Finding where the peers are, and from which of our addresses they are reached. It has a thread of
//! its own, since a name server may take its time.

use super::config::{Link, Site};
use super::host;
use netslice::{Error, Result};
use netslice_apps::gateway::{Path, TunnelId};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

/// Between looks: while all is well, and while it is not.
const PAUSES: [Duration; 2] = [Duration::from_secs(30), Duration::from_secs(2)];

pub type Found = Result<(TunnelId, Option<Path>)>;

pub struct Locator {
    sites: Sender<(Site, Vec<TunnelId>)>,
    pub found: Receiver<Found>,
}

/// An address that a name has had is kept while it is among the answers, or there are none.
fn resolve(site: &Site, link: &Link, known: Option<SocketAddr>) -> Result<Option<SocketAddr>> {
    let Some((host, port)) = &link.remote else { return Ok(None) };
    let fits = |end: &SocketAddr| link.local.is_none_or(|local| local.is_ipv4() == end.is_ipv4());
    let all = (host.as_str(), *port).to_socket_addrs().into_iter().flatten().filter(fits);
    let all = all.filter(|end| host.parse::<IpAddr>().is_ok() || site.may_have_peer_at(end.ip()));
    let best = all.min_by_key(|end| Some(*end) != known).or(known);
    best.map(Some)
        .ok_or_else(|| Error::new(host, "that name has no address outside the remote networks"))
}

/// `source` is our address, if our own routes keep the kernel from knowing it.
fn path(link: &Link, remote: SocketAddr, source: Option<IpAddr>) -> Result<Path> {
    // Connecting a UDP socket sends nothing.
    let ask_kernel = || {
        let any: IpAddr = if remote.is_ipv4() { [0; 4].into() } else { [0u8; 16].into() };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(remote).and_then(|()| socket.local_addr()).map(|local| local.ip())
    };
    let local = link.local.or(source).map_or_else(ask_kernel, Ok).map_err(|error| {
        Error::io(remote.ip(), "find our address towards it", &error).fix("add a route, or `local`")
    })?;
    Ok(Path { local, remote })
}

fn locate(site: &Site, ids: &[TunnelId], known: &mut Vec<Option<SocketAddr>>) -> Vec<Found> {
    known.resize(ids.len(), None);
    let remotes: Vec<_> =
        site.links.iter().zip(&*known).map(|(it, &old)| resolve(site, it, old)).collect();
    *known = remotes.iter().map(|remote| remote.clone().ok().flatten()).collect();
    let peers: Vec<_> = known.iter().flatten().map(SocketAddr::ip).collect();
    let sources = match host::sources_towards(site, &peers) {
        Ok(sources) => sources,
        Err(error) => return vec![Err(error)],
    };
    let each = |((link, &id), remote): ((_, _), Result<Option<SocketAddr>>)| {
        let Some(remote) = remote? else { return Ok((id, None)) };
        Ok((id, Some(path(link, remote, sources.get(&remote.ip()).copied())?)))
    };
    site.links.iter().zip(ids).zip(remotes).map(each).collect()
}

impl Locator {
    /// Returns after its first look.
    pub fn start(mut site: Site, mut ids: Vec<TunnelId>) -> Result<Self> {
        let (sites, news) = mpsc::channel();
        let (report, found) = mpsc::channel();
        let mut known = Vec::new();
        let look = move |site: &Site, ids: &[TunnelId], known: &mut Vec<_>| {
            let all = locate(site, ids, known);
            let pause = PAUSES[usize::from(all.iter().any(Result::is_err))];
            all.into_iter().for_each(|one| _ = report.send(one));
            pause
        };
        let mut pause = look(&site, &ids, &mut known);
        let work = move || {
            loop {
                match news.recv_timeout(pause) {
                    Ok(new) => {
                        (site, ids) = new;
                        known = Vec::new();
                    }
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
                pause = look(&site, &ids, &mut known);
            }
        };
        let thread = std::thread::Builder::new().name("locator".into()).spawn(work);
        thread.map_err(|error| Error::io("the gateway", "start a thread", &error))?;
        Ok(Locator { sites, found })
    }

    pub fn follow(&self, site: Site, ids: Vec<TunnelId>) {
        let _ = self.sites.send((site, ids));
    }
}
