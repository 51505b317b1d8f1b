//! The holder's end of channels: `share=` on one of its ports.
//!
//! The hub is a port of its own, which stages do not see. Whatever the shared port receives is
//! offered to the hub first, which takes the frames that a program's filter matches. This file
//! admits programs, and `hub_queue.rs` has the data path.

use super::hub_queue::{FilterGroup, HubQueue, Member};
use super::{MAX_REQUEST, RING, Reply, Request, Ring, VERSION, copy_link};
use crate::base::error::OrExplain;
use crate::frame::{Offloads, PoolSize};
use crate::port::peer::PeerLink;
use crate::port::peer::access::Access;
use crate::port::peer::pipe::{LARGE_WINDOW, LinkMemory, ZeroCopyLink};
use crate::port::peer::queue::QueueConfig;
use crate::port::peer::service::{self, Connection, Connector, HandshakeError};
use crate::port::{Backend, Driver, Host, Opened, PortSpec, SliceResources};
use crate::sys::local::{self, Listener, Received, Socket};
use crate::sys::memory::Region;
use crate::{Filter, Result};
use rustix::event::PollFlags;
use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

const DEFAULT_MODE: u32 = 0o600;
const MAX_PROGRAMS: usize = 64;
/// The limit for any one other user, each of whose links takes 2 MB of the holder's memory.
const MAX_OF_ANOTHER_USER: usize = 16;
/// A program with more slices than this, and than the holder, has some that get nothing.
const MAX_LINKS: usize = 8;

/// A program that is attached.
struct Program {
    sockets: Connection,
    group: Option<Arc<FilterGroup>>,
    user: Option<u32>,
}

/// The driver of the port that `share=` adds.
pub struct Hub {
    pub spec: PortSpec,
    /// Whether a slow program back-pressures the shared port.
    pub lossless: bool,
    pub holds_frames: bool,
}

impl Driver for Hub {
    fn buffers(&self, _: usize, _: usize) -> PoolSize {
        PoolSize { small: 8 * RING, large: 2 * LARGE_WINDOW }
    }

    fn open(self: Box<Self>, resources: &mut [SliceResources], _: &Host) -> Result<Opened> {
        let spec = self.spec.clone();
        let lossless = self.lossless;
        let listener = Listener::bind(
            Path::new(&spec.name),
            spec.peer.share_mode.unwrap_or(DEFAULT_MODE),
            spec.peer.share_group,
        );
        let listener = listener.or_explain(&spec, "listen there")?;
        local::refuse_descriptors(&listener);
        let config = QueueConfig {
            offloads: Offloads::SuperFrames,
            receives: true,
            lossless: false,
            ring: RING,
        };
        let wrap = |queue| HubQueue::new(queue, lossless);
        let opened = Opened::new(Backend::Share, "channels", "batch");
        service::open(opened, &spec, config, resources, wrap, move |connector| {
            self.serve(connector, &listener)
        })
    }
}

impl Hub {
    /// Accepts programs until the port closes. A client is served only once its request has come,
    /// so that a silent one blocks nobody.
    fn serve(&self, connector: &mut Connector<Member>, listener: &Listener) {
        connector.set_running(true);
        connector.report(Ok(()));
        let mut programs: Vec<Program> = Vec::new();
        let mut clients: VecDeque<Socket> = VecDeque::new();
        for serial in 0.. {
            // The clients come first, so that an index into `all` is also one into `clients`.
            let mut all: Vec<_> =
                clients.iter().map(|client| (client.as_fd(), PollFlags::IN)).collect();
            all.push((listener.as_fd(), PollFlags::IN));
            for program in &programs {
                all.extend(program.sockets.descriptors());
            }
            let Some(ready) = connector.wait(&all, None) else { return };
            programs.retain(|program| program.sockets.is_up());
            if let Some(client) = clients.remove(ready) {
                match self.admit(&client, &programs, serial) {
                    Ok((request, group)) => {
                        if let Ok(sockets) =
                            self.connect(connector, &client, &request, &group, serial)
                        {
                            programs.push(Program {
                                sockets,
                                group,
                                user: client.peer_user().ok(),
                            });
                        }
                    }
                    Err(refusal) => {
                        let reply = Reply { refusal: Some(refusal), ..Reply::default() };
                        let _ = client.send(&serde_json::to_vec(&reply).unwrap_or_default(), &[]);
                    }
                }
            }
            clients.extend(listener.accept());
            clients.drain(..clients.len().saturating_sub(MAX_PROGRAMS));
        }
    }

    /// Reads a client's request and finds its group. The error is the refusal to send back.
    fn admit(
        &self,
        client: &Socket,
        programs: &[Program],
        rank: u64,
    ) -> Result<(Request, Option<Arc<FilterGroup>>), String> {
        let options = &self.spec.peer;
        let access = Access {
            path: Path::new(&self.spec.name),
            owner: rustix::process::geteuid().as_raw(),
            users: &options.share_users,
            mode: options.share_mode.unwrap_or(DEFAULT_MODE),
            group: options.share_group,
        };
        let user = access.admit(client)?;
        let mut message = vec![0; MAX_REQUEST];
        let Received::Message(len, _) = client.receive(&mut message) else {
            return Err("the request is too long".into());
        };
        let request: Request = serde_json::from_slice(&message[..len]).unwrap_or_default();
        if request.version != VERSION {
            return Err(format!(
                "it speaks version {VERSION} of the layout, not {}",
                request.version
            ));
        }
        if programs.len() >= MAX_PROGRAMS {
            return Err(format!("it has {MAX_PROGRAMS} programs already"));
        }
        let theirs = programs.iter().filter(|program| program.user == Some(user)).count();
        if theirs >= MAX_OF_ANOTHER_USER && user != access.owner {
            return Err(format!("user {user} has {theirs} programs already"));
        }
        let Some(instructions) = &request.filter else { return Ok((request, None)) };
        let filter = Filter::from_instructions(instructions)
            .ok_or("the filter is too long, or has a loop")?;
        let same_filter = programs
            .iter()
            .filter(|program| program.user == Some(user))
            .filter_map(|program| program.group.as_ref())
            .find(|group| group.filter == filter);
        let group = match same_filter {
            Some(group) if group.round_robin != request.round_robin => {
                return Err("programs with that filter use the other spread".into());
            }
            Some(group) => Arc::clone(group),
            None => Arc::new(FilterGroup { rank, filter, round_robin: request.round_robin }),
        };
        Ok((request, Some(group)))
    }

    /// Creates the links of an admitted program, and sends it their sockets and memory.
    fn connect(
        &self,
        connector: &mut Connector<Member>,
        client: &Socket,
        request: &Request,
        group: &Option<Arc<FilterGroup>>,
        program: u64,
    ) -> Result<Connection, HandshakeError> {
        let lends = client.peer_user()? == rustix::process::geteuid().as_raw();
        let count = request.slices.min(MAX_LINKS).max(connector.slices());
        let reply = Reply { refusal: None, links: count, lends };
        client.send(&serde_json::to_vec(&reply).unwrap_or_default(), &[])?;
        let mut connection = Connection::default();
        let mut links = Vec::new();
        for _ in 0..count {
            let (ours, theirs) = Socket::pair()?;
            let ours = Arc::new(ours);
            connection.sockets.push(Arc::clone(&ours));
            let memory;
            let link: Box<dyn PeerLink> = if lends {
                let shared = LinkMemory::create(RING)?;
                memory = shared.region().file().try_clone_to_owned()?;
                Box::new(ZeroCopyLink::new(
                    shared,
                    false,
                    ours,
                    self.holds_frames,
                    &connector.signals,
                ))
            } else {
                local::refuse_descriptors(&ours);
                let region = Region::small(2 * Ring::bytes(RING))?;
                memory = region.file().try_clone_to_owned()?;
                copy_link(region, true, ours).ok_or(HandshakeError::Gone)?
            };
            client.send(&[0], &[theirs.as_fd(), memory.as_fd()])?;
            links.push((link, Member::new(program, group.clone(), request.inner)));
        }
        connector.attach(links);
        Ok(connection)
    }
}
