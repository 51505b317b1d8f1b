//! Channels: programs without privilege that get their share of a port which another process holds.
//!
//! This is the program's end, `channel:`. The holder's is in `hub.rs`. A program of the holder's own
//! user borrows frames, as through a pipe. Any other gets copies in rings that hold nothing else.

mod hub;

pub use hub::{Hub, PASSED_ON};

use super::memif::{Copier, Ring};
use super::pipe::{self, LARGE_WINDOW, Lender, Shared};
use super::queue::Traits;
use super::service::{self, Agent, Connection, Failure};
use super::{Link, connect};
use crate::frame::Offloads;
use crate::frame::PoolSize;
use crate::port::Backend;
use crate::port::{Driver, Host, Opened, PortSpec, SliceResources};
use crate::sys::local::Socket;
use crate::sys::memory::Region;
use crate::{Filter, Result};
use serde::{Deserialize, Serialize};
use std::path::Path;
use std::sync::{Arc, Mutex};

const VERSION: u32 = pipe::VERSION;
const RING: usize = 512;
const MAX_REQUEST: usize = 128 << 10;

/// What a program asks for. It compiles its filter itself, so the holder parses no expression.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Request {
    version: u32,
    slices: usize,
    /// Classic BPF, or `None` for a program that only sends.
    filter: Option<Vec<(u16, u8, u8, u32)>>,
    in_turn: bool,
    inner: bool,
}

/// Unless it is a refusal, each link follows with its socket and its memory.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Reply {
    refusal: Option<String>,
    links: usize,
    lends: bool,
}

/// A link over two memif rings in `region`, which is the holder's.
fn copier(region: Region, is_holder: bool, socket: Arc<Socket>) -> Option<Box<dyn Link>> {
    let regions: Arc<[Region]> = [region].into();
    let [down, up] = [0, Ring::bytes(RING)].map(|offset| {
        if is_holder {
            Ring::create(&regions, offset, RING).ok()
        } else {
            Ring::of_client(&regions, 0, offset, RING)
        }
    });
    let (sending, receiving) = if is_holder { (down?, up?) } else { (up?, down?) };
    receiving.release(&regions).ok()?;
    let sending = Some(Arc::new(Mutex::new((sending, None))));
    Some(Box::new(Copier::new(regions, vec![(receiving, None)], sending, socket)))
}

pub struct Channel {
    pub spec: PortSpec,
    pub receives: bool,
    pub holds: bool,
}

impl Driver for Channel {
    fn buffers(&self, _: usize, _: usize) -> PoolSize {
        PoolSize { small: RING, large: LARGE_WINDOW }
    }

    fn open(self: Box<Self>, resources: &mut [SliceResources], _: &Host) -> Result<Opened> {
        let spec = self.spec.clone();
        let options = &self.spec.peer;
        let receives = self.receives && !options.inner;
        let filter = match spec.filter.as_deref() {
            Some(text) => Filter::new(text)?.without_loops()?,
            None => Filter::everything(),
        };
        let filter = receives.then(|| filter.instructions());
        let request = Request {
            version: VERSION,
            slices: resources.len(),
            filter,
            in_turn: options.in_turn,
            inner: options.inner,
        };
        let traits = Traits { offloads: Offloads::None, receives, waits: true, ring: RING };
        let opened =
            Opened::new(Backend::Channel, if options.inner { "inner" } else { "wire" }, "batch");
        let serve =
            move |agent: &mut Agent<()>| agent.keep_calling(|agent| self.call(agent, &request));
        service::open((opened, &spec), traits, resources, |queue| queue, serve)
    }
}

impl Channel {
    fn call(&self, agent: &mut Agent<()>, request: &Request) -> Result<Connection, Failure> {
        let socket = connect(agent, Path::new(&self.spec.name))?;
        // A holder that refuses us may not read this.
        let _ = socket.send(&serde_json::to_vec(request).unwrap_or_default(), &[]);
        let reply: Reply = match serde_json::from_slice(&agent.expect(&socket, 4096)?.0) {
            Ok(Reply { refusal: Some(refusal), .. }) => {
                return agent.refuse(
                    format!("the holder says: {}", refusal.escape_debug()),
                    "ask whoever runs it",
                );
            }
            Ok(reply @ Reply { links: 1.., .. }) => reply,
            _ => {
                return agent
                    .refuse("that socket offers no channels", "name the one given to share=");
            }
        };
        // Lending shows a peer our whole pool.
        if reply.lends && socket.peer_user()? != rustix::process::geteuid().as_raw() {
            return agent
                .refuse("the holder takes us for its own user", "run both in one user namespace");
        }
        let mut connection = Connection::default();
        let mut links = Vec::new();
        for _ in 0..reply.links.min(crate::sys::cpuset::CpuSet::LIMIT) {
            let [socket, memory] =
                agent.expect(&socket, 1)?.1.try_into().map_err(|_| Failure::Gone)?;
            let socket = Arc::new(Socket::from(socket));
            connection.0.push(Arc::clone(&socket));
            let link: Box<dyn Link> = if reply.lends {
                Box::new(Lender::new(
                    Shared::adopt(memory, RING)?,
                    true,
                    socket,
                    self.holds,
                    &agent.signals,
                ))
            } else {
                copier(Region::adopt(memory, 2 * Ring::bytes(RING), false)?, false, socket)
                    .ok_or(Failure::Gone)?
            };
            links.push((link, ()));
        }
        // The holder hangs up once its slices have the links, so "ready" means that the filter holds.
        let _ = agent.expect(&socket, 1);
        agent.attach(links);
        Ok(connection)
    }
}
